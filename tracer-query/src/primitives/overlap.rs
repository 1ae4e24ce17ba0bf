//! `overlap_ns(start_a, dur_a, start_b, dur_b)`: how long two intervals run together.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, Int64Array};
use datafusion::arrow::datatypes::{DataType, Int64Type};
use datafusion::error::Result;
use datafusion::logical_expr::ScalarUDF;

use super::function::declare;

pub(super) fn function() -> ScalarUDF {
    let takes = vec![DataType::Int64; 4];
    declare("overlap_ns", &takes, DataType::Int64, evaluate)
}

fn evaluate(arrays: &[ArrayRef]) -> Result<ArrayRef> {
    let intervals = |first: usize| {
        let [starts, durations] = [first, first + 1].map(|i| arrays[i].as_primitive::<Int64Type>());
        let span = |(start, duration): (Option<i64>, Option<i64>)| {
            Some(start?..start?.saturating_add(duration?))
        };
        starts.iter().zip(durations).map(span)
    };
    let overlaps = intervals(0).zip(intervals(2)).map(|(a, b)| {
        let (a, b) = (a?, b?);
        Some(a.end.min(b.end).saturating_sub(a.start.max(b.start)).max(0))
    });
    Ok(Arc::new(overlaps.collect::<Int64Array>()))
}
