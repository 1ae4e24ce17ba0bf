//! The facts that point into the job's code: layers, lines, slow steps, memory and deaths.

use serde::{Deserialize, Serialize};

use super::Listed;

super::plain_data! {
    #[serde(default)]
    pub struct Code {
        /// Repeated layers as one, the most self time first.
        pub layers: Listed<LayerFamily>,
        /// The most excess first.
        pub odd_layers: Vec<OddLayer>,
        /// How much of the devices' time, or else of the ops', has a line. `None` without sites.
        pub sourced_share: Option<f64>,
        /// The slowest first.
        pub slow_steps: Listed<SlowStep>,
        /// All of those, by label.
        pub step_labels: Vec<StepLabel>,
        /// By function, the most time first.
        pub compilations: Vec<Compiled>,
        pub graph_breaks: Vec<GraphBreak>,
        /// The most time first, as are the next two.
        pub input_lines: Vec<Spot>,
        /// Where the main thread sleeps, and where it runs between ops.
        pub sleep_lines: Vec<Spot>,
        pub python_lines: Vec<Spot>,
        /// Where a rank's main thread was at the end, if it had run no op for long.
        pub standstill: Option<Spot>,
        /// The fastest first.
        pub memory_growth: Vec<Growth>,
        /// The most at the peak first.
        pub live_memory: Listed<LiveMemory>,
        /// What is kept from step to step, the most first.
        pub kept_memory: Vec<LiveMemory>,
        /// The earliest first.
        pub deaths: Vec<Death>,
    }

    /// The sum of some rows of the view `layers`.
    pub struct LayerFamily {
        pub model: String,
        /// With `*` for each number, if there are several `repeats`.
        pub layer: String,
        pub class: String,
        pub repeats: i64,
        pub calls: i64,
        pub forward_ns: i64,
        pub backward_ns: Option<i64>,
        pub self_ns: i64,
        pub source_line: Option<String>,
    }

    /// A row of the view `odd_layers`.
    pub struct OddLayer {
        pub rank: i32,
        pub model: String,
        pub layer: String,
        pub class: String,
        pub direction: String,
        pub total_ns: i64,
        pub usual_ns: i64,
        pub siblings: i64,
        pub source_line: Option<String>,
    }

    /// A row of the view `slow_steps`.
    pub struct SlowStep {
        pub rank: i32,
        pub step: i64,
        pub dur_ns: i64,
        pub usual_ns: i64,
        pub label: Option<String>,
        pub cause: String,
        pub cause_ns: Option<i64>,
        pub phase: Option<String>,
        pub source_line: Option<String>,
        pub layer: Option<String>,
    }

    pub struct StepLabel {
        pub label: Option<String>,
        pub steps: i64,
        /// What they took beyond the usual.
        pub excess_ns: i64,
    }

    /// The compilations of one function, on the rank where they took longest.
    pub struct Compiled {
        pub function: Option<String>,
        pub count: i64,
        pub total_ns: i64,
        /// One line that set it off.
        pub source_line: Option<String>,
    }

    pub struct GraphBreak {
        pub function: String,
        pub source_line: String,
    }

    /// The time at one line.
    pub struct Spot {
        pub source_line: String,
        pub function: Option<String>,
        /// Its innermost layer, or the class of that.
        pub layer: Option<String>,
        pub total_ns: i64,
    }

    /// A row of the view `memory_growth`.
    pub struct Growth {
        pub rank: i32,
        pub device: Option<i32>,
        pub basis: String,
        pub bytes: i64,
        pub dur_ns: i64,
        pub bytes_per_s: f64,
        pub bytes_per_step: f64,
    }

    /// A row of the view `live_memory`.
    pub struct LiveMemory {
        pub rank: i32,
        pub device: Option<i32>,
        pub source_line: Option<String>,
        pub layer: Option<String>,
        pub peak_bytes: i64,
        pub end_bytes: i64,
        pub kept_bytes: i64,
        pub kept_steps: i64,
    }

    /// From a row of `processes`.
    pub struct Death {
        pub rank: i32,
        pub exit_code: Option<i64>,
        pub signal: Option<i64>,
        pub out_of_memory: Option<String>,
        pub failed_bytes: Option<i64>,
        pub source_line: Option<String>,
        pub layer: Option<String>,
    }
}
