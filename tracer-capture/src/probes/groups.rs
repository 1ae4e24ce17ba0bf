//! Sites that are attached and removed together.

use std::fs::File;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::Result;
use tracer_common::probe::{Action, Condition, Cookie};
use tracer_store::event::CallClass;

use super::plan::{Function, Role};
use super::program::{Link, Point, Program, path_of};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Group {
    /// What tells of steps. It is attached throughout.
    Steps {
        has_stub: bool,
    },
    Ops {
        has_stub: bool,
    },
    /// Where exceptions are caught, which ends the spans, stalls and collectives that they left.
    Catches,
    /// A job that hangs in one gets no record of it from CUPTI.
    Syncs,
    /// The driver's launches, and graph launches, copies and memsets.
    Submissions,
    RuntimeLaunches,
    Stalls,
    Collectives,
}

impl Group {
    pub fn of(function: &Function) -> Self {
        let has_stub = function.has_stub;
        match function.role {
            _ if function.sites.iter().any(|it| it.action == Action::Catch) => Self::Catches,
            _ if function.marks_steps => Self::Steps { has_stub },
            Role::Call {
                class: CallClass::Sync,
                ..
            } => Self::Syncs,
            Role::Call {
                class: CallClass::Launch,
                is_driver: false,
                ..
            } => Self::RuntimeLaunches,
            Role::Call { .. } => Self::Submissions,
            Role::Stall { .. } => Self::Stalls,
            Role::Collective(_) => Self::Collectives,
            Role::Span { .. } | Role::Other => Self::Ops { has_stub },
        }
    }

    /// Whether it stays when operators are switched off.
    pub fn is_for_steps(self) -> bool {
        matches!(self, Self::Steps { .. } | Self::Catches)
    }
}

/// One group's sites in one library.
struct Batch {
    group: Group,
    file: Arc<File>,
    sites: Vec<Point>,
    /// Empty while detached.
    links: Vec<Link>,
}

/// Dropping this removes every probe from the job.
#[derive(Default)]
pub struct Groups {
    batches: Vec<Batch>,
    closing: Vec<JoinHandle<()>>,
    sweeping: Option<JoinHandle<()>>,
}

impl Groups {
    pub fn add(&mut self, group: Group, file: Arc<File>, sites: Vec<Point>) {
        let links = Vec::new();
        self.batches.push(Batch {
            group,
            file,
            sites,
            links,
        });
    }

    /// Attaches the wanted groups and removes the others. A batch that fails is forgotten.
    pub fn arrange(
        &mut self,
        program: &mut Program,
        pid: u32,
        wanted: impl Fn(Group) -> bool,
    ) -> Result<()> {
        self.close(|group| !wanted(group));
        let mut outcome = Ok(());
        self.batches.retain_mut(|batch| {
            if wanted(batch.group) && batch.links.is_empty() {
                match program.attach(&batch.file, &batch.sites, pid) {
                    Ok(links) => batch.links = links,
                    Err(error) => outcome = Err(error),
                }
                return !batch.links.is_empty();
            }
            true
        });
        outcome
    }

    pub fn is_attached(&self) -> bool {
        self.batches.iter().any(|batch| !batch.links.is_empty())
    }

    pub fn is_sweeping(&self) -> bool {
        self.sweeping.as_ref().is_some_and(|it| !it.is_finished())
    }

    /// Takes the breakpoints out of forked children, which inherit them with the job's pages.
    ///
    /// The kernel does that for a site whenever any link to it is closed, so each batch gets a
    /// second link, which records nothing. Single links see to it themselves at a child's first hit.
    pub fn sweep(&mut self, program: &Program, pid: u32) {
        let Some(multi) = program.multi() else { return };
        let mute = |site: &Point| Point {
            cookie: Cookie::new(site.cookie.tag(), Condition::when(|_| false)),
            ..*site
        };
        let attached = self.batches.iter().filter(|it| !it.links.is_empty());
        let twins: Vec<(_, Vec<_>)> = attached
            .map(|it| (Arc::clone(&it.file), it.sites.iter().map(mute).collect()))
            .collect();
        let sweep = move || {
            for (file, sites) in twins {
                drop(multi.attach(&path_of(&file), &sites, pid));
            }
        };
        self.sweeping = thread::Builder::new().spawn(sweep).ok();
    }

    pub fn is_closing(&self) -> bool {
        self.closing.iter().any(|closer| !closer.is_finished())
    }

    /// Closing a link mostly waits for the kernel, so each gets a thread.
    pub fn close(&mut self, unwanted: impl Fn(Group) -> bool) {
        self.closing.retain(|closer| !closer.is_finished());
        let batches = self
            .batches
            .iter_mut()
            .filter(|batch| unwanted(batch.group));
        for link in batches.flat_map(|batch| batch.links.drain(..)) {
            // Where no thread can be had, the link is dropped here.
            self.closing
                .extend(thread::Builder::new().spawn(move || drop(link)));
        }
    }
}

impl Drop for Groups {
    fn drop(&mut self) {
        self.close(|_| true);
        for closer in self.closing.drain(..).chain(self.sweeping.take()) {
            let _ = closer.join();
        }
    }
}
