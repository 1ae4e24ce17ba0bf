//! Finds memory that grows from step to step.
//!
//! Use rises and falls within each step, so it is the lowest use that must rise, and keep rising.

use std::collections::BTreeMap;

use anyhow::Result;
use datafusion::arrow::array::RecordBatch;
use tracer_store::Table;

use super::intervals::Span;
use super::pace::Paces;
use super::pass::Pass;
use super::rank::Rank;
use super::rows::{Layout, Rows};
use crate::parts::known;

pub(super) static PASS: Pass = Pass {
    reads: &[
        (Table::Memory, "step"),
        (Table::Counters, "time_ns"),
        (Table::Steps, "step"),
    ],
    makes: &[Layout::view(
        "memory_growth",
        "device basis bytes dur_ns bytes_per_s bytes_per_step",
    )],
    run,
};

const SLICES: usize = 8;
/// The first steps make the optimizer's state.
const SKIPPED_STEPS: usize = 2;
/// What is measured, and the least growth that is worth a word.
const ALLOCATOR: (&str, i64) = ("allocated_bytes", 1 << 20);
const COUNTERS: [(&str, i64); 2] = [("private_bytes", 32 << 20), ("gpu_memory_bytes", 32 << 20)];

/// The lowest use in each slice of the time.
type Floors = [Option<i64>; SLICES];

fn run(rank: &Rank, _: &Paces) -> Result<Vec<RecordBatch>> {
    let (mut rows, steps) = (Rows::new(&PASS.makes[0]), rank.steps_in_order()?);
    let steps = steps.get(SKIPPED_STEPS..).unwrap_or_default();
    if steps.len() < SLICES {
        return Ok(vec![rows.finish(rank.rank)?]);
    }
    // Slices hold whole steps, so that each has a step's lowest point.
    let bounds: Vec<_> = (0..SLICES)
        .map(|it| steps[it * steps.len() / SLICES].span.start)
        .collect();
    let whole: Span = bounds[0]..steps[steps.len() - 1].span.end;
    let mut all = BTreeMap::<_, Floors>::new();
    let mut add = |key, time_ns: i64, bytes: i64| {
        if whole.contains(&time_ns) {
            let floor =
                &mut all.entry(key).or_default()[bounds.partition_point(|&it| it <= time_ns) - 1];
            *floor = Some(floor.map_or(bytes, |it| it.min(bytes)));
        }
    };
    const NAMES: [&str; 3] = ["device", "time_ns", "allocated_bytes"];
    rank.scan(Table::Memory, &NAMES, |it| {
        let [devices, times, allocated] = NAMES.map(|name| it.integers(name));
        for (row, bytes) in (0..it.len()).filter_map(|row| Some((row, known(&allocated, row)?))) {
            add((known(&devices, row), ALLOCATOR), times.value(row), bytes);
        }
    })?;
    rank.scan(
        Table::Counters,
        &["name", "device", "time_ns", "value"],
        |it| {
            let (names, values) = (it.text("name"), it.floats("value"));
            let (devices, times) = (it.integers("device"), it.integers("time_ns"));
            for row in 0..it.len() {
                if let Some(&counter) = COUNTERS.iter().find(|it| it.0 == names.get(row)) {
                    add(
                        (known(&devices, row), counter),
                        times.value(row),
                        values.value(row) as i64,
                    );
                }
            }
        },
    )?;
    for ((device, (basis, least)), floors) in all {
        if let Some((first, last, bytes)) = growth(&floors).filter(|it| it.2 >= least) {
            let dur_ns = (bounds[last] - bounds[first]).max(1);
            let count = (last * steps.len() / SLICES - first * steps.len() / SLICES) as f64;
            rows.integers([device])
                .text(basis)
                .integers([bytes, dur_ns])
                .float(Some(1e9 * bytes as f64 / dur_ns as f64))
                .float(Some(bytes as f64 / count));
        }
    }
    Ok(vec![rows.finish(rank.rank)?])
}

/// The first and the last slice, and the growth between them, unless it came in jumps or has ended.
fn growth(floors: &Floors) -> Option<(usize, usize, i64)> {
    let known: Vec<_> = floors
        .iter()
        .zip(0..)
        .filter_map(|(it, slice)| Some((slice, (*it)?)))
        .collect();
    let (&(first, low), &(last, high)) = known.first().zip(known.last())?;
    let (bytes, rises) = (high.saturating_sub(low), known.len() as i64 - 1);
    let is_fair = |pair: &&[(usize, i64)]| pair[1].1.saturating_sub(pair[0].1) > bytes / rises / 3;
    let is_steady = rises >= 5
        && known.windows(2).filter(is_fair).count() as i64 >= rises - 1
        && known.windows(2).all(|pair| pair[1].1 >= pair[0].1);
    is_steady.then_some((first, last, bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_steady_growth_counts() {
        let of = |floors: [i64; SLICES]| growth(&floors.map(Some)).map(|it| it.2);
        assert_eq!(of([10, 20, 29, 41, 50, 50, 70, 80]), Some(70));
        assert_eq!(of([10; SLICES]), None);
        assert_eq!(of([10, 10, 10, 90, 90, 90, 90, 90]), None, "one jump");
        assert_eq!(
            of([10, 50, 70, 80, 83, 84, 85, 85]),
            None,
            "a cache that fills"
        );
        assert_eq!(of([10, 30, 50, 20, 40, 60, 80, 99]), None, "a sawtooth");
    }
}
