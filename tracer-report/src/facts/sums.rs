//! How the facts of several ranks or devices add up.

use std::ops::Add;

use super::{DeviceTime, HostTime, Launches};

/// Unknown only if both are.
fn add_known(a: Option<i64>, b: Option<i64>) -> Option<i64> {
    a.into_iter().chain(b).reduce(|a, b| a + b)
}

impl Add for HostTime {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            steps: self.steps + other.steps,
            covered_ns: self.covered_ns + other.covered_ns,
            dataloader_ns: add_known(self.dataloader_ns, other.dataloader_ns),
            sync_ns: add_known(self.sync_ns, other.sync_ns),
            ops_ns: add_known(self.ops_ns, other.ops_ns),
            calls_ns: add_known(self.calls_ns, other.calls_ns),
            outside_ns: self.outside_ns + other.outside_ns,
        }
    }
}

impl Add for DeviceTime {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            span_ns: self.span_ns + other.span_ns,
            busy_ns: self.busy_ns + other.busy_ns,
            idle_ns: self.idle_ns + other.idle_ns,
            compute_ns: self.compute_ns + other.compute_ns,
            communication_ns: self.communication_ns + other.communication_ns,
            memory_ns: self.memory_ns + other.memory_ns,
            overlap_ns: self.overlap_ns + other.overlap_ns,
            exposed_communication_ns: self.exposed_communication_ns
                + other.exposed_communication_ns,
            exposed_memory_ns: self.exposed_memory_ns + other.exposed_memory_ns,
            starved_ns: add_known(self.starved_ns, other.starved_ns),
        }
    }
}

impl Add for Launches {
    type Output = Self;

    #[expect(clippy::suspicious_arithmetic_impl, reason = "means are weighted")]
    fn add(self, other: Self) -> Self {
        let launches = self.launches + other.launches;
        let mean = |x: f64, y: f64| {
            (x * self.launches as f64 + y * other.launches as f64) / launches as f64
        };
        Self {
            launches,
            mean_latency_ns: mean(self.mean_latency_ns, other.mean_latency_ns),
            median_latency_ns: mean(self.median_latency_ns, other.median_latency_ns),
            max_latency_ns: self.max_latency_ns.max(other.max_latency_ns),
            mean_queue_depth: mean(self.mean_queue_depth, other.mean_queue_depth),
            max_queue_depth: self.max_queue_depth.max(other.max_queue_depth),
            empty_queue_share: mean(self.empty_queue_share, other.empty_queue_share),
        }
    }
}
