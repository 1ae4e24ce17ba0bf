//! The slowest steps of a side. A few long stalls can be most of its time, and yet only look like
//! noise beside its mean.

use serde::Serialize;

/// A step that takes this many times as long as the median has stalled.
const STALL: i64 = 2;

#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Tail {
    #[serde(skip)]
    pub(super) min_ns: i64,
    #[serde(skip)]
    pub(super) quartiles_ns: [i64; 3],
    pub(super) p95_ns: i64,
    pub(super) p99_ns: i64,
    pub(super) max_ns: i64,
    /// On the mean rank.
    pub(super) stalls: f64,
    /// What they add to the mean step, beyond the median.
    pub(super) stall_ns: f64,
}

impl Tail {
    pub(super) fn of(mut times: Vec<i64>, ranks: usize) -> Option<Self> {
        times.sort_unstable();
        let last = times.len().checked_sub(1)?;
        let quantile = |percent: usize| {
            let (below, rest) = (last * percent / 100, (last * percent % 100) as i128);
            let gap = i128::from(times[last.min(below + 1)] - times[below]);
            times[below] + (gap * rest / 100) as i64
        };
        let median_ns = quantile(50);
        let stalls = &times[times.partition_point(|&ns| ns / STALL <= median_ns)..];
        let excess_ns: f64 = stalls.iter().map(|&ns| (ns - median_ns) as f64).sum();
        Some(Self {
            min_ns: times[0],
            quartiles_ns: [25, 50, 75].map(quantile),
            p95_ns: quantile(95),
            p99_ns: quantile(99),
            max_ns: times[last],
            stalls: stalls.len() as f64 / ranks as f64,
            stall_ns: excess_ns / times.len() as f64,
        })
    }

    pub(super) fn median_ns(&self) -> i64 {
        self.quartiles_ns[1]
    }
}
