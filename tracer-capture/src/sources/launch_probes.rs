//! Decides when CUPTI's API records may stand in for the launch probes.
//!
//! A record has its launch's thread and time too, and costs no trap. The probes are removed only
//! once they have shown that the two clocks agree. They return when records stop coming, as they
//! do if another profiler takes CUPTI over, and stay for good after any loss.

use std::collections::VecDeque;

use tracer_store::event::{ApiCall, Tid};

/// Records are judged in blocks. A few may miss, since a thread can be preempted at any point.
const BLOCK: u32 = 64;
const ALLOWED_MISSES: u32 = 3;
/// How long before CUPTI stamps a call its probe may have fired.
const LEAD_NS: i64 = 5_000;
/// The sidecar flushes several times within this.
const SILENCE_NS: i64 = 1_500_000_000;
const MAX_HITS: usize = 1 << 16;

#[derive(Default)]
pub struct LaunchProbePolicy {
    /// Recent launches that the probes saw, roughly in order of time.
    hits: VecDeque<(i64, Tid)>,
    judged: u32,
    misses: u32,
    clocks_agree: bool,
    has_news: bool,
    heard_ns: i64,
}

impl LaunchProbePolicy {
    pub fn saw_hit(&mut self, tid: Tid, time_ns: i64) {
        if self.hits.len() == MAX_HITS {
            self.hits.pop_front();
        }
        self.hits.push_back((time_ns, tid));
    }

    pub fn saw_record(&mut self, launch: &ApiCall) {
        self.has_news = true;
        let from_ns = launch.start_ns.saturating_sub(LEAD_NS);
        let first = self.hits.partition_point(|&(time_ns, _)| time_ns < from_ns);
        if self.clocks_agree || first == 0 || first == self.hits.len() {
            return;
        }
        let mut during = self
            .hits
            .range(first..)
            .take_while(|hit| hit.0 <= launch.end_ns);
        self.misses += u32::from(!during.any(|hit| hit.1 == launch.tid));
        self.judged += 1;
        if self.judged == BLOCK {
            self.clocks_agree = self.misses <= ALLOWED_MISSES;
            (self.judged, self.misses) = (0, 0);
        }
    }

    pub fn needs_probes(&mut self, now_ns: i64, has_losses: bool) -> bool {
        if std::mem::take(&mut self.has_news) {
            self.heard_ns = now_ns;
        }
        has_losses || !self.clocks_agree || now_ns - self.heard_ns > SILENCE_NS
    }
}

#[cfg(test)]
mod tests {
    use tracer_store::event::{CallClass, NameId};

    use super::*;

    /// Launches 40 µs apart, which take 6 µs by a clock that is `skew_ns` ahead.
    fn after_launches(skew_ns: i64) -> LaunchProbePolicy {
        let mut policy = LaunchProbePolicy::default();
        let times = (1..200).map(|launch| launch * 40_000);
        times
            .clone()
            .for_each(|time_ns| policy.saw_hit(Tid(1), time_ns));
        for time_ns in times {
            policy.saw_record(&ApiCall {
                tid: Tid(1),
                correlation_id: 1,
                start_ns: time_ns + 1_000 + skew_ns,
                end_ns: time_ns + 7_000 + skew_ns,
                class: CallClass::Launch,
                is_driver: true,
                name: NameId(0),
            });
        }
        policy
    }

    #[test]
    fn probes_stay_while_the_clocks_disagree() {
        assert!(!after_launches(0).needs_probes(0, false));
        assert!(after_launches(8_000).needs_probes(0, false));
        assert!(after_launches(-8_000).needs_probes(0, false));
    }

    #[test]
    fn probes_return_on_silence_or_loss() {
        let mut policy = after_launches(0);
        assert!(policy.needs_probes(0, true));
        assert!(policy.needs_probes(2 * SILENCE_NS, false));
    }
}
