//! Kernels and copies, as every pass over a device's time reads them.

use datafusion::arrow::array::Int64Array;

use super::intervals::Span;
use super::rank::span;
use crate::parts::{Columns, Decode};

pub(super) struct Work {
    pub(super) devices: Int64Array,
    pub(super) calls: Int64Array,
    starts: Int64Array,
    durations: Int64Array,
}

impl Work {
    pub(super) fn times(&self, row: usize) -> Span {
        span(self.starts.value(row), self.durations.value(row).max(0))
    }
}

impl Decode for Work {
    const COLUMNS: &[&str] = &["device", "call_id", "start_ns", "dur_ns"];

    fn decode(columns: &Columns) -> Self {
        Self {
            devices: columns.integers("device"),
            calls: columns.integers("call_id"),
            starts: columns.integers("start_ns"),
            durations: columns.integers("dur_ns"),
        }
    }
}
