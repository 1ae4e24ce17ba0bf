//! Sites that are attached and removed together.

use std::fs::File;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::Result;
use tracer_store::event::CallClass;

use super::plan::{Function, Role};
use super::program::{Link, Point, Program};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Group {
    /// What tells of steps. It is attached throughout.
    Steps,
    Ops,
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
        match function.role {
            _ if function.marks_steps => Self::Steps,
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
            Role::Span { .. } | Role::Other => Self::Ops,
        }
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

    /// Attaches the wanted groups and removes the others. `has_place` picks the functions of a
    /// group that is being attached. A batch that fails is forgotten.
    pub fn arrange(
        &mut self,
        program: &mut Program,
        pid: u32,
        wanted: impl Fn(Group) -> bool,
        has_place: impl Fn(Group, u32) -> bool,
    ) -> Result<()> {
        self.close(|group| !wanted(group));
        let mut outcome = Ok(());
        self.batches.retain_mut(|batch| {
            if wanted(batch.group) && batch.links.is_empty() {
                let mut sites = batch.sites.clone();
                sites.retain(|it| has_place(batch.group, it.cookie.tag().function()));
                if sites.is_empty() {
                    return true;
                }
                match program.attach(&batch.file, &sites, pid) {
                    Ok(links) => batch.links = links,
                    Err(error) => outcome = Err(error),
                }
                return !batch.links.is_empty();
            }
            true
        });
        outcome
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
        for closer in self.closing.drain(..) {
            let _ = closer.join();
        }
    }
}
