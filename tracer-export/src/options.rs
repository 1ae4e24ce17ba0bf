//! What to export, and what an export wrote.

use crate::selection::Selection;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExportFormat {
    /// Trace Event JSON, as PyTorch's profiler spells it.
    Chrome,
    /// Perfetto's protobuf.
    Perfetto,
}

/// The time that a flame graph's widths stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weight {
    Cpu,
    Gpu,
}

#[derive(Clone, Debug)]
pub struct ExportOptions {
    pub format: ExportFormat,
    pub selection: Selection,
    /// A file of more bytes than this gets a warning.
    pub browser_limit: u64,
}

impl ExportOptions {
    /// The whole trace.
    pub fn new(format: ExportFormat) -> Self {
        Self {
            format,
            selection: Selection::default(),
            browser_limit: match format {
                // The most that chrome://tracing reads.
                ExportFormat::Chrome => 256_000_000,
                // A tab has about 2 GB, and Perfetto needs five times this protobuf's size.
                ExportFormat::Perfetto => 300_000_000,
            },
        }
    }
}

/// What an export wrote.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExportStats {
    /// Rows written: one slice for each op, call, kernel, copy and step. Or folded stacks.
    pub events: u64,
    /// Arrows from a call to the device work that it launched.
    pub arrows: u64,
    /// Rows left out because their times are impossible. A capture stores none.
    pub left_out: u64,
    /// Rows of `memory` in the selection.
    pub allocations: u64,
    /// Slices that were shortened, because they reach far outside the selection.
    pub cut: u64,
}
