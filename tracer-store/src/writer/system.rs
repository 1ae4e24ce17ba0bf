//! The columns of the tables that the system's events fill.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array};

use super::arrays::{floats, ints, labels, optional_ints, shared_texts};
use super::columns::{Row, Shared};
use crate::Table;
use crate::system::{Counter, Sample, Stall, Stay, Thread, ThreadState};

/// With its step.
pub type SampleRow = (Sample, Option<u32>);

/// `pid` and `tid`.
fn threads<R>(rows: &[R], shared: &Shared, thread: impl Fn(&R) -> Thread) -> [ArrayRef; 2] {
    [
        ints(rows, |row| thread(row).child.unwrap_or(shared.process.pid)),
        ints(rows, |row| shared.thread_id(thread(row).tid)),
    ]
}

impl Row for ThreadState {
    const TABLE: Table = Table::ThreadStates;

    fn time_ns(&self) -> i64 {
        self.times.end
    }

    fn columns(rows: &[Self], _: u64, shared: &Shared) -> Vec<ArrayRef> {
        let [pid, tid] = threads(rows, shared, |row| row.thread);
        vec![
            pid,
            tid,
            labels(rows, |row| row.state),
            ints(rows, |row| row.times.start),
            ints(rows, |row| row.times.end - row.times.start),
            shared_texts(rows, |row| row.name.as_deref()),
        ]
    }
}

impl Row for Stall {
    const TABLE: Table = Table::Stalls;

    fn time_ns(&self) -> i64 {
        self.times.end
    }

    fn columns(rows: &[Self], _: u64, shared: &Shared) -> Vec<ArrayRef> {
        let [pid, tid] = threads(rows, shared, |row| row.thread);
        vec![
            pid,
            tid,
            labels(rows, |row| row.cause),
            shared_texts(rows, |row| row.detail),
            ints(rows, |row| row.times.start),
            ints(rows, |row| row.times.end - row.times.start),
        ]
    }
}

impl Row for Stay {
    const TABLE: Table = Table::Stays;

    fn time_ns(&self) -> i64 {
        self.times.end
    }

    fn columns(rows: &[Self], _: u64, shared: &Shared) -> Vec<ArrayRef> {
        let [pid, tid] = threads(rows, shared, |row| row.thread);
        vec![
            pid,
            tid,
            optional_ints(rows, |row| shared.site_id(Some(row.site))),
            labels(rows, |row| row.basis),
            ints(rows, |row| row.times.start),
            ints(rows, |row| row.times.end - row.times.start),
        ]
    }
}

impl Row for SampleRow {
    const TABLE: Table = Table::Samples;

    fn time_ns(&self) -> i64 {
        self.0.time_ns
    }

    fn columns(rows: &[Self], _: u64, shared: &Shared) -> Vec<ArrayRef> {
        let [pid, tid] = threads(rows, shared, |(sample, _)| sample.thread);
        vec![
            pid,
            tid,
            optional_ints(rows, |&(_, step)| shared.step(step)),
            ints(rows, |(sample, _)| sample.time_ns),
            shared_texts(rows, |(sample, _)| sample.stack.as_deref()),
            shared_texts(rows, |(sample, _)| sample.native_stack.as_deref()),
            shared_texts(rows, |(sample, _)| sample.source_line.as_deref()),
            shared_texts(rows, |(sample, _)| sample.module.as_deref()),
            ints(rows, |(sample, _)| sample.period_ns),
        ]
    }
}

impl Row for Counter {
    const TABLE: Table = Table::Counters;

    fn time_ns(&self) -> i64 {
        self.time_ns
    }

    fn columns(rows: &[Self], _: u64, _: &Shared) -> Vec<ArrayRef> {
        let devices = rows.iter().map(|row| row.device.map(|id| id as i32));
        vec![
            shared_texts(rows, |row| Some(row.name)),
            Arc::new(devices.collect::<Int32Array>()),
            ints(rows, |row| row.time_ns),
            floats(rows, |row| Some(row.value)),
        ]
    }
}
