//! How long a step takes when the host runs ahead of the device.
//!
//! Such a host queues a step in a fraction of the time that the device needs for it. The step then
//! lasts from when the device had done the one before, until it has done this one.
//! A request lasts until its own work is done, whatever comes after it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use rustc_hash::FxHashMap;
use tracer_store::{Source, Table};

use super::intervals::Span;
use super::rank::{Rank, Step, span};
use crate::parts::{Snapshot, known};

/// The host's times stand unless the device's differ from them by this share in total, or by this
/// share step by step, as when the host waits only now and then, or it is a whole step behind.
const IN_TOTAL: f64 = 0.01;
const STEP_BY_STEP: f64 = 0.2;

pub(super) const READS: &[(Table, &str)] = &[
    (Table::Kernels, "start_ns"),
    (Table::Copies, "start_ns"),
    (Table::Steps, "step"),
    (Table::Sources, "start_ns"),
    (Table::Processes, "start_ns"),
];

/// Each rank's steps, which several passes need. Finding them takes a scan of all its work.
#[derive(Default)]
pub(super) struct Paces(Mutex<BTreeMap<i32, Arc<Found>>>);

/// Locked during the scan, so that another pass waits for it.
type Found = Mutex<Option<Arc<[Step]>>>;

impl Paces {
    /// `rank` must have the tables of [`READS`].
    pub(super) fn of(&self, rank: &Rank) -> Result<Arc<[Step]>> {
        self.or_find(rank.rank, || steps(rank))
    }

    pub(super) fn of_number(&self, trace: &Snapshot, rank: i32) -> Result<Arc<[Step]>> {
        self.or_find(rank, || steps(&Rank::one(trace, rank, READS)?))
    }

    fn or_find(&self, rank: i32, find: impl FnOnce() -> Result<Vec<Step>>) -> Result<Arc<[Step]>> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let found = Arc::clone(all.entry(rank).or_default());
        drop(all);
        let mut found = found.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(Arc::clone(match &mut *found {
            Some(steps) => steps,
            empty => empty.insert(find()?.into()),
        }))
    }
}

/// Each step's number, with its times on the host and at the job's pace.
pub(crate) fn paced_steps(trace: &Snapshot, rank: i32) -> Result<Vec<(i64, [Span; 2])>> {
    let rank = Rank::one(trace, rank, READS)?;
    let on_host = rank.steps_in_order()?;
    let both = on_host.into_iter().zip(steps(&rank)?);
    Ok(Vec::from_iter(
        both.map(|(host, paced)| (host.step, [host.span, paced.span])),
    ))
}

/// The work that one step launched.
#[derive(Clone, Copy)]
struct Work {
    first_ns: i64,
    /// The start and the end of the piece that started last. A longer one runs in the background.
    last: (i64, i64),
}

/// At the job's pace, in the order in which the host began them.
pub(super) fn steps(rank: &Rank) -> Result<Vec<Step>> {
    let steps = rank.steps_in_order()?;
    let mut work = FxHashMap::<i64, Work>::default();
    for group in rank.work().filter(|_| !steps.is_empty()) {
        const NAMES: [&str; 3] = ["step", "start_ns", "dur_ns"];
        let columns = group.read(&NAMES)?;
        let [numbers, starts, durations] = NAMES.map(|name| columns.integers(name));
        for row in 0..columns.len() {
            let Some(step) = known(&numbers, row) else {
                continue;
            };
            let ran = span(starts.value(row), durations.value(row).max(0));
            let (first_ns, last) = (ran.start, (ran.start, ran.end));
            let it = work.entry(step).or_insert(Work { first_ns, last });
            (it.first_ns, it.last) = (it.first_ns.min(first_ns), it.last.max(last));
        }
    }
    if work.is_empty() {
        return Ok(steps);
    }
    let (watched, is_imported) = (rank.coverage(Source::Cupti)?, rank.is_imported()?);
    if steps.iter().any(|it| it.tid.is_some()) {
        return Ok(of_requests(
            &steps,
            &work,
            if is_imported { &watched } else { &[] },
        ));
    }
    let paced = on_device(&steps, &work, &watched, is_imported);
    let length = |it: &Step| (it.span.end - it.span.start) as f64;
    let changes = paced.iter().zip(&steps).map(|(a, b)| length(a) - length(b));
    let total: f64 = steps.iter().map(length).sum();
    let lags = paced
        .iter()
        .zip(&steps)
        .map(|(a, b)| (a.span.end - b.span.end) as f64);
    let is_ahead = lags.sum::<f64>() > total
        || changes.clone().sum::<f64>().abs() > IN_TOTAL * total
        || changes.map(f64::abs).sum::<f64>() > STEP_BY_STEP * total;
    Ok(if is_ahead { paced } else { steps })
}

/// A thread that queues one request behind its last, as a server does that schedules ahead, begins
/// it when that one is done. Each of `drained` begins when the work from before a recording was done.
fn of_requests(steps: &[Step], work: &FxHashMap<i64, Work>, drained: &[Span]) -> Vec<Step> {
    let mut threads = FxHashMap::default();
    let paced = steps.iter().map(|step| {
        let done_ns = threads.entry(step.tid).or_insert(i64::MIN);
        let (mut start_ns, mut end_ns) = (step.span.start.max(*done_ns), step.span.end);
        if let Some(own) = work.get(&step.step) {
            let begun = &drained[..drained.partition_point(|it| it.start <= own.last.0)];
            start_ns = start_ns.max(begun.last().map_or(i64::MIN, |it| it.start));
            end_ns = end_ns.max(own.last.1);
        }
        // Work on another stream can end before the last request's does.
        if start_ns >= end_ns {
            start_ns = step.span.start;
        }
        *done_ns = end_ns.max(*done_ns);
        Step {
            span: start_ns..end_ns,
            ..*step
        }
    });
    paced.collect()
}

/// A device is `watched` only from when it had done the work from before the recording. In a
/// capture that may also be when CUPTI started, which says nothing of the step.
fn on_device(
    steps: &[Step],
    work: &FxHashMap<i64, Work>,
    watched: &[Span],
    is_imported: bool,
) -> Vec<Step> {
    let mut done_ns = i64::MIN;
    let paced = steps.iter().map(|step| {
        let (host, own) = (&step.span, work.get(&step.step));
        let end_ns = own.map_or(host.end, |it| it.last.1.max(host.end));
        let mut start_ns = done_ns.max(host.start);
        if let Some(own) = own {
            let begun = &watched[..watched.partition_point(|it| it.start <= own.last.0)];
            let drained_ns = begun.last().map_or(i64::MIN, |it| it.start);
            if is_imported {
                start_ns = start_ns.max(drained_ns);
            }
            // Where the work before it is unknown, it began as far behind as its first piece shows.
            if !work.contains_key(&step.step.wrapping_sub(1)) {
                let lag_ns = end_ns - host.end;
                start_ns = start_ns.max(own.first_ns.max(drained_ns).min(host.start + lag_ns));
            }
        }
        done_ns = start_ns.max(end_ns);
        Step {
            span: start_ns..done_ns,
            ..*step
        }
    });
    let mut paced = Vec::from_iter(paced);
    // The device's time for a step between windows is not known, so the host's stands in for it.
    let mut free_ns = i64::MIN;
    for step in &mut paced {
        if !step.probed && !work.contains_key(&step.step) {
            step.span = span(step.span.start.max(free_ns), step.host_ns);
        }
        free_ns = step.span.end;
    }
    let mut next_ns = i64::MAX;
    for step in paced.iter_mut().rev() {
        step.span = step.span.start.min(next_ns)..step.span.end.min(next_ns);
        next_ns = step.span.start;
    }
    paced
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three steps of `host` ns, whose work begins at `first` and takes `device` ns for each.
    fn lengths(host: i64, first: i64, device: i64) -> Vec<i64> {
        let step = |step| Step {
            step,
            span: span(step * host, host),
            host_ns: host,
            probed: true,
            ..Step::default()
        };
        let work = |step| {
            let first_ns = first + step * device.max(host);
            let last = (first_ns, first_ns + device);
            (step, Work { first_ns, last })
        };
        let paced = on_device(
            &[0, 1, 2].map(step),
            &(0..3).map(work).collect(),
            &[],
            false,
        );
        paced.iter().map(|it| it.span.end - it.span.start).collect()
    }

    #[test]
    fn a_step_takes_as_long_as_the_slower_side_however_far_the_device_trails() {
        for first in [0, 60, 5000] {
            assert_eq!(lengths(10, first, 200), [200; 3], "{first}");
        }
        for first in [0, 15, 60] {
            assert_eq!(lengths(100, first, 80), [100; 3], "{first}");
        }
    }
}
