//! Finds NCCL work that never ends, though no probe saw it begin: that of a job which hung before
//! the capture, or of a capture without probes.

use tracer_process::job::{Groups, Job, Unfinished};
use tracer_store::collectives::{Call, Course};
use tracer_store::event::Tid;

/// The job's groups are read once it has shown no work for this long.
const QUIET_NS: i64 = 300_000_000;
/// PyTorch's watchdog may take a second to see that work has ended.
const PROOF_NS: i64 = 1_200_000_000;

#[derive(Default)]
pub struct Stuck {
    /// A count of the job's work, and since when it has stood.
    work: Option<(u64, i64)>,
    /// What has been unfinished each time that it was read since then.
    unfinished: Vec<Unfinished>,
    /// When it was first read, and last.
    read_ns: Option<(i64, i64)>,
}

impl Stuck {
    pub fn watch(&mut self, job: &Job, work: u64, now_ns: i64) {
        let is_due = match (self.work, self.read_ns) {
            (Some((same, since_ns)), None) if same == work => now_ns - since_ns > QUIET_NS,
            (Some((same, _)), Some((_, last_ns))) if same == work => {
                !self.unfinished.is_empty() && now_ns - last_ns > PROOF_NS
            }
            (earlier, _) => {
                *self = Self {
                    work: Some((work, now_ns)),
                    ..Self::default()
                };
                earlier.is_none()
            }
        };
        if is_due {
            self.read(job, now_ns);
        }
    }

    /// A job that has died, as of its watchdog's timeout, leaves the last reading standing.
    fn read(&mut self, job: &Job, now_ns: i64) {
        let now = Groups::find(job).map(|it| it.unfinished());
        match (self.read_ns, now) {
            (None, now) => self.unfinished = now.unwrap_or_default(),
            (Some(_), Some(now)) => self.unfinished.retain(|it| now.contains(it)),
            (Some(_), None) => return,
        }
        self.read_ns = Some((self.read_ns.map_or(now_ns, |it| it.0), now_ns));
    }

    /// For the end of the capture.
    pub fn calls(&mut self, job: &Job, now_ns: i64) -> Vec<Call> {
        if !self.unfinished.is_empty() {
            self.read(job, now_ns);
        }
        let is_proved = self
            .read_ns
            .is_some_and(|(first_ns, last_ns)| last_ns - first_ns >= PROOF_NS);
        let Some((_, start_ns)) = self.work.filter(|_| is_proved) else {
            return Vec::new();
        };
        let (tid, course) = (
            Tid(job.namespace().map_or(job.pid(), |it| it.pid)),
            Course::Stuck,
        );
        let call = |it: &Unfinished| Call {
            tid,
            start_ns,
            detail: it.detail,
            course,
        };
        self.unfinished.iter().map(call).collect()
    }
}
