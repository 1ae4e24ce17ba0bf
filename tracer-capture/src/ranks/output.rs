//! The trace that a capture writes, which the other hosts of its job may write too.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tracer_store::lockstep::Track;
use tracer_store::registry::{self, Entry};
use tracer_store::writer::Attempt;
use tracer_store::{Error, Folder, Manifest, Registration};

use crate::caller::Caller;
use crate::options::Options;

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

/// What the trace's other captures show of their steps.
#[derive(Default)]
pub struct ForeignSteps {
    /// The earliest first, each with whether it is on this host.
    pub tracks: Vec<(Track, bool)>,
    /// Whether one that runs has shown none yet.
    pub has_silent: bool,
}

pub struct Output<'a> {
    options: &'a Options,
    pub registration: Registration,
    pub host: String,
    /// Whether another capture made the trace.
    pub is_guest: bool,
    /// Whether it took root to make the folder, and so takes root to remove it.
    is_roots: bool,
}

impl<'a> Output<'a> {
    /// An existing trace is joined only by another part of the same job.
    pub fn open(options: &'a Options, claim: &Claim) -> Result<Self> {
        let (folder, uname) = (&options.output, nix::sys::utsname::uname()?);
        let host = uname.nodename().to_string_lossy().into_owned();
        let taken = || {
            let shown = options.shown_output();
            anyhow!("{shown} already exists: choose another path with -o, or remove it")
        };
        let cannot = |what| {
            format!(
                "cannot {what} {}: choose another path with -o",
                folder.display()
            )
        };
        let stored = match &options.store {
            Some(store) => store.is_taken()?.then(|| store.writers()).transpose()?,
            None => None,
        };
        let (made, is_roots) = match create(folder) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => (None, false),
            made => made
                .map(|(it, is_roots)| (Some(it), is_roots))
                .with_context(|| cannot("create"))?,
        };
        let writers = stored.or_else(|| made.is_none().then(|| writers_of(folder, claim)));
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
                made.inspect(Folder::remove_all);
                return Err(taken());
            }
        }
        let trace = match made {
            Some(made) => made,
            None => {
                let found = Folder::open(folder).with_context(|| cannot("join"))?;
                // Its owner could read all that we record.
                if !found.is_ours().unwrap_or(false) {
                    return Err(anyhow!("it is another user's").context(cannot("join")));
                }
                if let Err(newer @ Error::NewerVersion { .. }) = Manifest::read(folder) {
                    return Err(newer.into());
                }
                found
            }
        };
        let trace = Arc::new(trace);
        let registration = Registration::enter(Arc::clone(&trace), host.clone());
        if registration.is_err() && writers.is_none() {
            trace.remove_all();
        }
        Ok(Self {
            options,
            registration: registration?,
            host,
            is_guest: writers.is_some(),
            is_roots,
        })
    }

    /// For a capture that has stored nothing.
    pub fn withdraw(self) {
        let withdraw = || {
            self.registration.withdraw();
            Ok(())
        };
        let _ = match Caller::get().filter(|_| self.is_roots) {
            Some(caller) => caller.as_root(withdraw),
            None => withdraw(),
        };
    }

    /// `own` is what this capture knows of the rank's earlier processes.
    pub fn attempt(&self, rank: u32, own: Attempt) -> Attempt {
        let tag = self.registration.tag.clone();
        let mut names = part_names(self.options, rank);
        // A store may still have those that we have moved.
        names.retain(|it| !it.contains(&tag));
        Attempt { tag, ..own }.after(names.iter().map(String::as_str))
    }

    pub fn foreign_steps(&self) -> ForeignSteps {
        let mut writers = match &self.options.store {
            Some(store) => store.writers_at_hand().unwrap_or_default(),
            None => registry::read(&self.options.output).unwrap_or_default(),
        };
        writers.retain(|it| !self.registration.is_own(it));
        let has_silent = writers
            .iter()
            .any(|it| it.is_running() && it.steps.is_none());
        let tracks = writers
            .into_iter()
            .filter_map(|it| Some((it.steps?, it.host == self.host)));
        let mut tracks: Vec<_> = tracks.collect();
        tracks.sort_by_key(|it| it.0.since_ns);
        ForeignSteps { tracks, has_silent }
    }
}

/// Also tells whether it took root. A trace shows the job's command and code, so it is private.
fn create(path: &Path) -> io::Result<(Folder, bool)> {
    let create = || Folder::create(path, 0o700);
    match (create(), Caller::get()) {
        (Err(error), Some(caller)) if error.kind() == ErrorKind::PermissionDenied => caller
            .as_root(|| {
                let folder = create()?;
                folder.give_to(caller.user.as_raw(), caller.group.as_raw())?;
                Ok((folder, true))
            }),
        (made, _) => Ok((made?, false)),
    }
}

fn writers_of(folder: &Path, claim: &Claim) -> Vec<Entry> {
    let writers = || registry::read(folder).unwrap_or_default();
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
    writers()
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
