//! The trace that a capture writes, which the other hosts of its job may write too.

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, bail};
use tracer_store::roster::{self, Entry, Membership};
use tracer_store::writer::Attempt;

use super::options::Options;

/// How long a folder that another host has just made may lack its entry.
const CREATION: Duration = Duration::from_secs(2);

/// What a capture knows of its job before it starts.
pub enum Claim {
    /// A command. It is known to be distributed, or may only turn out to be.
    Launch {
        is_distributed: bool,
        rank: Option<u32>,
    },
    /// The ranks of running processes, if all have one.
    Attach(Option<Vec<u32>>),
}

pub struct Output<'a> {
    options: &'a Options,
    pub membership: Membership,
    pub host: String,
    /// Whether another capture made the trace.
    pub is_guest: bool,
}

impl<'a> Output<'a> {
    /// An existing trace is joined only by another part of the same job.
    pub fn open(options: &'a Options, claim: &Claim) -> Result<Self> {
        let (folder, uname) = (&options.output, nix::sys::utsname::uname()?);
        let host = uname.nodename().to_string_lossy().into_owned();
        let writers = match &options.store {
            Some(store) => store.is_taken()?.then(|| store.writers()).transpose()?,
            None => create(folder, claim)?,
        };
        if let Some(writers) = &writers {
            let is_new = |&rank: &u32| !writers.is_empty() && part_names(options, rank).is_empty();
            let is_welcome = match claim {
                Claim::Launch {
                    is_distributed,
                    rank,
                } => {
                    let is_peer =
                        |it: &Entry| it.is_running() && (*is_distributed || it.host != host);
                    writers.iter().any(is_peer) || rank.as_ref().is_some_and(is_new)
                }
                Claim::Attach(ranks) => ranks.as_ref().is_some_and(|it| it.iter().all(is_new)),
            };
            if !is_welcome {
                bail!(
                    "{} already exists: choose another path with -o, or remove it",
                    options.shown_output()
                );
            }
        }
        Ok(Self {
            options,
            membership: Membership::enter(folder, host.clone())?,
            host,
            is_guest: writers.is_some(),
        })
    }

    /// `own` is what this capture knows of the rank's earlier processes.
    pub fn attempt(&self, rank: u32, own: Attempt) -> Attempt {
        let tag = self.membership.tag.clone();
        let names = part_names(self.options, rank);
        Attempt { tag, ..own }.after(names.iter().map(String::as_str))
    }
}

/// Returns the writers of a folder that exists already.
fn create(folder: &Path, claim: &Claim) -> Result<Option<Vec<Entry>>> {
    match fs::create_dir(folder) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        made => {
            let remedy = || {
                format!(
                    "cannot create {}: choose another path with -o",
                    folder.display()
                )
            };
            return made.map(|()| None).with_context(remedy);
        }
    }
    let writers = || roster::read(folder).unwrap_or_default();
    let may_race = matches!(
        claim,
        Claim::Launch {
            is_distributed: true,
            ..
        } | Claim::Attach(Some(_))
    );
    if may_race && writers().is_empty() {
        thread::sleep(CREATION);
    }
    Ok(Some(writers()))
}

fn part_names(options: &Options, rank: u32) -> Vec<String> {
    match &options.store {
        // A store that is down must not keep a worker from being traced.
        Some(store) => store
            .names_in(&Attempt::folder(rank as i32))
            .unwrap_or_default(),
        None => Attempt::part_names(&options.output, rank as i32),
    }
}
