//! A server's steps by phase, and the pauses between them.

use serde::{Deserialize, Serialize};

use super::{Report, plain_data};

plain_data! {
    /// A row of the view `serving`.
    pub struct Serving {
        pub rank: i32,
        pub phase: Option<String>,
        pub steps: i64,
        pub total_ns: i64,
        pub p50_ns: f64,
        pub p95_ns: f64,
        pub p99_ns: f64,
        pub max_ns: i64,
        /// The host's work in the pauses before these steps. `None` where no pause was seen.
        pub mean_between_ns: Option<f64>,
        pub between_ns: Option<i64>,
        pub waiting_ns: Option<i64>,
        /// Of the rank's time from its first step to its last.
        pub between_share: Option<f64>,
        pub waiting_share: Option<f64>,
    }
}

impl Serving {
    pub(crate) fn name(&self) -> &str {
        self.phase.as_deref().unwrap_or("no phase")
    }
}

impl Report {
    pub(crate) fn is_serving(&self) -> bool {
        !self.serving.rows.is_empty()
    }

    /// The host's work between steps, for each step.
    pub(crate) fn mean_between_ns(&self) -> f64 {
        let rows = || self.serving.rows.iter();
        let steps: i64 = rows().map(|it| it.steps).sum();
        rows().filter_map(|it| it.between_ns).sum::<i64>() as f64 / steps.max(1) as f64
    }

    /// Of the mean rank's time.
    pub(crate) fn waiting_share(&self) -> f64 {
        let rows = &self.serving.rows;
        let ranks = rows.chunk_by(|a, b| a.rank == b.rank).count();
        rows.iter().filter_map(|it| it.waiting_share).sum::<f64>() / ranks.max(1) as f64
    }
}
