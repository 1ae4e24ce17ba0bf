//! Divides each step of a rank into parts that add up to it.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::{Int32Type, Int64Type};
use tracer_join::idle::Cause;

use super::rank::Rank;
use super::step_lookup::StepLookup;
use super::{device, idle, pace};
use crate::parts::{Snapshot, known};

const BUSY: [(&str, &str); 3] = [
    ("compute_ns", "device: compute"),
    ("exposed_communication_ns", "device: communication"),
    ("exposed_memory_ns", "device: copies"),
];
/// A device with less work than this, next to the busiest, only has a context on it.
pub const BYSTANDER: f64 = 0.05;

pub struct StepParts {
    /// At the job's pace.
    pub dur_ns: i64,
    /// What the mean device did or, while it was idle or if there is none, the host.
    pub parts: BTreeMap<String, f64>,
}

/// Hands over each rank's steps, by number.
pub fn each_rank(
    trace: &Snapshot,
    mut take: impl FnMut(i32, BTreeMap<i64, StepParts>),
) -> Result<()> {
    for rank in Rank::all(trace, idle::READS, &|_| true)? {
        take(rank.rank, of_rank(&rank)?);
    }
    Ok(())
}

pub(super) fn of_rank(rank: &Rank) -> Result<BTreeMap<i64, StepParts>> {
    let paced = pace::steps(rank)?;
    let steps = paced.iter().map(|it| {
        let (dur_ns, parts) = (it.span.end - it.span.start, BTreeMap::new());
        (it.step, StepParts { dur_ns, parts })
    });
    let mut steps: BTreeMap<_, _> = steps.collect();
    if steps.is_empty() {
        return Ok(steps);
    }
    let times = &device::sweep(rank, &paced)?[0];
    let weights = weights(times)?;
    let mut add = |device: Option<i64>, step: Option<i64>, part: &str, ns: i64| {
        let weight = device.map_or(Some(&1.0), |it| weights.get(&it));
        if let Some((step, weight)) = step.and_then(|it| steps.get_mut(&it)).zip(weight)
            && ns > 0
        {
            *step.parts.entry(part.to_owned()).or_default() += weight * ns as f64;
        }
    };
    for (column, part) in BUSY {
        for (device, step, ns) in rows(times, column)? {
            add(Some(device), step, part, ns);
        }
    }
    let mut causes = BTreeMap::<_, i64>::new();
    let lookup = StepLookup::of(&paced);
    idle::explain(rank, &paced, &mut |it| {
        let mut count =
            |step, ns: i64| *causes.entry((it.device, step, it.cause)).or_default() += ns;
        match it.device {
            // A device is idle for every request that is under way.
            Some(_) => lookup.share(&it.times, |step, part| {
                count(Some(step.step), part.end - part.start)
            }),
            None => count(it.step, it.times.end - it.times.start),
        }
    })?;
    for ((device, step, cause), ns) in causes {
        add(device, step, &cause.label(), ns);
    }
    for step in steps.values_mut() {
        let rest = step.dur_ns as f64 - step.parts.values().sum::<f64>();
        if rest.abs() >= 0.5 {
            *step.parts.entry(Cause::Unrecorded.label()).or_default() += rest;
        }
    }
    Ok(steps)
}

/// Each device's share of the mean.
fn weights(times: &RecordBatch) -> Result<BTreeMap<i64, f64>> {
    let mut whole = rows(times, "busy_ns")?;
    whole.retain(|(_, step, _)| step.is_none());
    let busiest = whole.iter().map(|it| it.2).max().unwrap_or(0);
    whole.retain(|it| it.2 as f64 >= BYSTANDER * busiest as f64);
    let weight = 1.0 / whole.len() as f64;
    Ok(whole.iter().map(|it| (it.0, weight)).collect())
}

/// The device, the step and `column` of each row of `device_times` that has a device.
fn rows(times: &RecordBatch, column: &str) -> Result<Vec<(i64, Option<i64>, i64)>> {
    let named = |name| times.column_by_name(name).context("a pass lacks a column");
    let devices = named("device")?.as_primitive::<Int32Type>();
    let steps = named("step")?.as_primitive::<Int64Type>();
    let values = named(column)?.as_primitive::<Int64Type>();
    let rows = devices.iter().enumerate();
    let rows =
        rows.filter_map(|(row, it)| Some((it?.into(), known(steps, row), values.value(row))));
    Ok(rows.collect())
}
