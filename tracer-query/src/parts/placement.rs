//! Where a row lies among a trace's steps, calls and times.

use tracer_store::Table;

/// All that decides whether a selection keeps a row.
pub struct Placement {
    pub table: Table,
    pub step: Option<i64>,
    pub call_id: Option<i64>,
    pub start_ns: i64,
    pub end_ns: i64,
}

impl Placement {
    pub fn at(table: Table, step: Option<i64>, time_ns: i64) -> Self {
        Self {
            table,
            step,
            call_id: None,
            start_ns: time_ns,
            end_ns: time_ns,
        }
    }
}
