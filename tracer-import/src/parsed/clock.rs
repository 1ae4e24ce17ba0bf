//! Turns a file's times into a trace's.

use tracer_join::is_interval;

use super::extent::Extent;
use super::process::Process;

/// CUPTI gives 0 for a time that it lacks. In a file whose other events start later than this, that
/// is what a 0 means.
const MAX_LEAD_NS: i64 = 60_000_000_000;
/// Where a file that starts at or before 0 is moved to.
const FIRST_NS: i64 = 1000;
/// The year 2001. A later time counts from the epoch.
pub const EPOCH_LIKE_NS: i64 = 1_000_000_000_000_000_000;

#[derive(Clone, Copy)]
pub struct Clock {
    offset_ns: i64,
    trusts_early_times: bool,
}

impl Clock {
    pub(super) fn new(processes: &[Process], base_ns: i64, trusts_early_times: bool) -> Self {
        let first = |extent: fn(&Process) -> Extent| {
            let extents = processes.iter().filter_map(|it| extent(it).0);
            extents.map(|(start_ns, _)| start_ns).min()
        };
        let (ordinary, early) = (first(|it| it.extent), first(|it| it.early_extent));
        let lead_ns = ordinary.unwrap_or(0) - early.unwrap_or(0);
        let trusts_early_times = trusts_early_times || lead_ns <= MAX_LEAD_NS;
        let first_ns = early
            .filter(|_| trusts_early_times)
            .or(ordinary)
            .unwrap_or(0);
        let has_base = first_ns < EPOCH_LIKE_NS && is_interval(base_ns, base_ns);
        let base_ns = if has_base { base_ns } else { 0 };
        Self {
            offset_ns: match first_ns + base_ns > 0 {
                true => base_ns,
                false => FIRST_NS - first_ns,
            },
            trusts_early_times,
        }
    }

    /// `None` if the times are not to be believed.
    #[inline]
    pub fn times(self, start_ns: i64, end_ns: i64) -> Option<(i64, i64)> {
        let moved = |time_ns: i64| time_ns.saturating_add(self.offset_ns);
        let is_valid = (start_ns > 0 || self.trusts_early_times)
            && is_interval(moved(start_ns), moved(end_ns));
        is_valid.then(|| (moved(start_ns), moved(end_ns)))
    }

    /// From the first start to the last end of a process's events.
    pub fn extent(self, process: &Process) -> Option<(i64, i64)> {
        let early = Some(process.early_extent).filter(|_| self.trusts_early_times);
        let (start_ns, end_ns) = process.extent.union(early.unwrap_or_default()).0?;
        self.times(start_ns, end_ns)
    }
}
