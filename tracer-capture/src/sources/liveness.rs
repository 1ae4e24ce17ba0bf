//! Notices that the sidecar is gone from a job that runs on, as after an `exec`. The channel cannot
//! tell, since a launched job keeps its descriptor.

use std::time::{Duration, Instant};

use procfs::process::Task;
use tracer_process::job::Job;

const LOOK_EVERY: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Liveness {
    thread: Option<Task>,
    looked_at: Option<Instant>,
    misses: u32,
}

impl Liveness {
    /// To be repeated. One miss proves nothing: the job's next program may load the sidecar anew.
    pub fn has_ended(&mut self, job: &Job) -> bool {
        if self.looked_at.is_none_or(|it| it.elapsed() >= LOOK_EVERY) {
            let is_ours = |task: &Task| task.stat().is_ok_and(|it| it.comm == "systrace");
            self.looked_at = Some(Instant::now());
            self.thread =
                (self.thread.take().filter(is_ours)).or_else(|| job.threads().find(is_ours));
            let is_missing = self.thread.is_none() && job.resident_bytes() > Some(0);
            self.misses = if is_missing { self.misses + 1 } else { 0 };
        }
        self.misses > 1
    }
}
