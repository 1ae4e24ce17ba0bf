//! The shares of the host's time, and the mean step that they are of.

use tracer_query::text::ratio;

use super::{HostTime, IdleCause, Report};

/// The shares of the host's time, 0 where unknown.
#[derive(Default)]
pub(crate) struct HostShares {
    pub input: f64,
    pub sync: f64,
    pub ops: f64,
    pub outside: f64,
}

impl HostShares {
    pub fn of(host: &HostTime) -> Self {
        let share = |ns: Option<i64>| ratio(ns.unwrap_or(0), host.covered_ns);
        Self {
            input: share(host.dataloader_ns),
            sync: share(host.sync_ns),
            ops: share(host.ops_ns) + share(host.calls_ns),
            outside: share(Some(host.outside_ns)),
        }
    }
}

impl IdleCause {
    pub(crate) fn label(&self) -> String {
        let detail = self.detail.as_ref();
        detail.map_or(self.cause.clone(), |it| format!("{}: {it}", self.cause))
    }
}

impl Report {
    /// What the main thread did, by cause, the most first. Where that is not known, all threads
    /// stand in. They add up to 1.
    pub(crate) fn cpu_shares(&self) -> Vec<(String, f64)> {
        if !self.idle_causes.is_empty() {
            return Vec::from_iter(self.idle_causes.iter().map(|it| (it.label(), it.share)));
        }
        let host = self.host.as_ref().map(HostShares::of).unwrap_or_default();
        let rest = 1.0 - host.ops - host.input;
        let mut shares = [
            ("host_ops", host.ops),
            ("dataloader", host.input),
            ("python", rest),
        ];
        shares.sort_by(|a, b| b.1.total_cmp(&a.1));
        shares
            .map(|(label, share)| (label.to_owned(), share))
            .into()
    }

    /// A server's includes the host's work before it.
    pub(crate) fn mean_step_ns(&self) -> Option<f64> {
        let steps = self.steps.as_ref().filter(|steps| steps.steps > 0)?;
        Some(steps.total_ns as f64 / steps.steps as f64 + self.mean_between_ns())
    }
}
