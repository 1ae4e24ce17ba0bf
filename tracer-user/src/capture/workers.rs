//! Notices a launcher that gives its workers no rank, as `mp.spawn` does. Only its silence tells.

use tracer_store::Progress;

use crate::job::{Job, pid_options};

const SEARCH_NS: i64 = 2_000_000_000;

#[derive(Default)]
pub struct Workers {
    /// Descendants with libtorch or CUDA. They are looked for early, as they exit first.
    pids: Vec<u32>,
    searched_ns: i64,
}

impl Workers {
    pub fn search(&mut self, job: &Job, now_ns: i64, recorded: &Progress) {
        if now_ns - self.searched_ns > SEARCH_NS && is_silent(recorded) && self.pids.is_empty() {
            (self.pids, self.searched_ns) = (job.traceable_descendants(), now_ns);
        }
    }

    pub fn note(&self, recorded: &Progress) -> Option<String> {
        (is_silent(recorded) && !self.pids.is_empty()).then(|| {
            format!(
                "children without a rank in their environment are not traced: if this one only launches the job, try {}",
                pid_options(&self.pids)
            )
        })
    }
}

fn is_silent(recorded: &Progress) -> bool {
    recorded.steps + recorded.kernels == 0
}
