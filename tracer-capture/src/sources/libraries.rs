//! Notices the job's libraries as they are loaded, and plans their probes off the collector's
//! thread.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use tracer_process::job::{Job, Library, LibraryKind};

use crate::probes::plan::{Brief, Plan, plan};

pub struct Found {
    pub kind: LibraryKind,
    pub path: PathBuf,
    /// Absent when there are no probes to plan for.
    pub planned: Option<Result<(File, Plan)>>,
}

impl Found {
    pub fn plan(library: &Library, brief: Option<&Brief>) -> Self {
        let Library { kind, file } = library;
        Self::in_file(*kind, file.path.clone(), || file.open(), brief)
    }

    pub fn in_file(
        kind: LibraryKind,
        path: PathBuf,
        open: impl FnOnce() -> Result<File>,
        brief: Option<&Brief>,
    ) -> Self {
        let planned = brief.map(|brief| {
            let file = open()?;
            let plan = plan(&file, kind, brief)?;
            Ok((file, plan))
        });
        Self {
            kind,
            path,
            planned,
        }
    }
}

/// Stops watching when dropped.
pub struct Watcher {
    found: Receiver<Found>,
    _stop: Sender<()>,
}

impl Watcher {
    pub fn start(job: Arc<Job>, mut known: Vec<Library>, brief: Option<Brief>) -> Self {
        let ((report, found), (_stop, stopped)) = (channel(), channel());
        thread::spawn(move || {
            while stopped.recv_timeout(pause(&known)) == Err(RecvTimeoutError::Timeout) {
                for library in job.libraries().unwrap_or_default() {
                    if known
                        .iter()
                        .all(|it| it.file.identity != library.file.identity)
                    {
                        known.push(library.clone());
                        let _ = report.send(Found::plan(&library, brief.as_ref()));
                    }
                }
            }
        });
        Self { found, _stop }
    }

    pub fn next(&self) -> Option<Found> {
        self.found.try_recv().ok()
    }
}

/// Reading the mappings contends with the job's own `mmap`, so look less once more has been found.
fn pause(known: &[Library]) -> Duration {
    let has = |kind| known.iter().any(|it| it.kind == kind);
    let has_framework = known.iter().any(|it| it.kind.framework().is_some());
    Duration::from_millis(match (has_framework, has(LibraryKind::CudaDriver)) {
        (true, true) => 2000,
        (true, false) => 250,
        (false, _) => 50,
    })
}
