//! Looks up where a thread is while it runs no operator: once for each sleep, and otherwise at each
//! poll. The stacks are read from outside, so this costs the job's threads nothing.

use rustc_hash::FxHashMap;
use tracer_process::job::Job;
use tracer_store::event::Tid;
use tracer_store::system::{Basis, Stay, SystemEvent, Thread};

use super::tracker::Tracker;
use crate::source_log::SourceLog;

pub const READS_A_POLL: usize = 4;
/// A thread that has begun no span for this long is held up by something else.
pub const QUIET_NS: i64 = 5_000_000;
/// One look stands for at most this much of the time before it.
pub const LONGEST_NS: i64 = 50_000_000;

#[derive(Default)]
pub struct Stays {
    /// For each thread that runs operators, the time up to which it is accounted for.
    known_ns: FxHashMap<Tid, i64>,
}

impl Stays {
    /// Call it when the tracker has had every record. Given the `job`, its workers are looked up too.
    pub fn look(&mut self, tracker: &mut Tracker, job: Option<&Job>, log: &mut SourceLog) {
        let SourceLog {
            sites,
            recorder,
            clock,
            active_ns,
            ..
        } = log;
        let now_ns = clock.now();
        self.known_ns.extend(active_ns.drain());
        self.known_ns
            .retain(|&tid, _| tracker.is_asleep(tid).is_some());

        let sleepers = tracker
            .unplaced_sleepers()
            .filter(|&it| sites.knows(it, job, now_ns));
        let mut sleepers: Vec<_> = sleepers.collect();
        sleepers.sort_by_key(|it| std::cmp::Reverse(self.known_ns.get(&it.tid).copied()));
        for thread in sleepers.into_iter().take(READS_A_POLL) {
            let site = sites.read(thread, recorder);
            tracker.sleeps_at(thread.tid, site, clock.now());
        }

        let mut reads = 0;
        for (&tid, known_ns) in &mut self.known_ns {
            let thread = Thread { child: None, tid };
            if tracker.is_asleep(tid) == Some(true) {
                *known_ns = now_ns;
            } else if now_ns - *known_ns >= QUIET_NS
                && reads < READS_A_POLL
                && sites.knows(thread, None, now_ns)
            {
                reads += 1;
                let Some(site) = sites.read(thread, recorder) else {
                    continue;
                };
                let since_ns = std::mem::replace(known_ns, now_ns).max(now_ns - LONGEST_NS);
                recorder.system(SystemEvent::Stay(Stay {
                    thread,
                    site,
                    basis: Basis::Sampled,
                    times: since_ns..now_ns,
                }));
            }
        }
    }
}
