//! The steps that a file marks itself.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;
use tracer_join::Timetable;
use tracer_store::rows::{StepRow, StepSource};

use super::exported::StepFacts;
use crate::parsed::{Clock, Process, UsualStep};

/// The steps that the file marks, unless they are to be found by other clues. Also counts those
/// whose times are invalid.
pub fn marked_steps(
    process: &Process,
    facts: &BTreeMap<u32, StepFacts>,
    usual: Option<UsualStep>,
    clock: Clock,
    invalid: &mut u64,
) -> Option<Timetable> {
    if !process.server_steps.is_empty() {
        return Some(server_steps(process, clock));
    }
    if process.steps.is_empty() && process.capture.is_none() {
        return None;
    }
    let threads = process.busiest_threads();
    let whole = process.steps.iter().filter_map(|(&step, times)| {
        let (start_ns, end_ns) = clock.times(times.start, times.end)?;
        let facts = facts.get(&step);
        Some(StepRow {
            step,
            start_ns,
            dur_ns: end_ns - start_ns,
            probed: facts.map_or(process.has_spans, |it| it.probed),
            source: facts.map_or(StepSource::Profiler, |it| it.source),
            microbatches: facts.and_then(|it| it.microbatches),
            tid: facts.and_then(|it| threads.get(&it.tid?).copied()),
            phase: facts.and_then(|it| it.phase),
        })
    });
    let mut whole: Vec<_> = whole.collect();
    *invalid += (process.steps.len() - whole.len()) as u64;
    if let Some(usual) = usual.filter(|_| process.capture.is_none()) {
        let empty = process.op_starts.empty_steps(&process.steps, usual);
        whole.retain(|it| !empty.contains(&it.step));
    }
    // The export of a selection has only a part of the steps at its ends.
    if let Some(window) = process.capture.as_ref().and_then(|it| it.window.as_ref()) {
        whole.retain(|it| window.start <= it.start_ns && it.start_ns + it.dur_ns <= window.end);
    }
    let kept: FxHashSet<_> = whole.iter().map(|it| it.step).collect();
    let numbered = process.capture.iter().flat_map(|it| &it.step_rows);
    let partial = numbered.filter(|(step, _)| !kept.contains(*step));
    let partial = partial.filter_map(|(&step, starts)| {
        let (first_ns, last_ns) = starts.0?;
        let (first_ns, last_ns) = clock.times(first_ns, last_ns)?;
        Some((first_ns..last_ns + 1, step))
    });
    Some(Timetable::new(whole, partial.collect()))
}

/// Those whose times are invalid are counted with the other spans.
fn server_steps(process: &Process, clock: Clock) -> Timetable {
    let timed = process.server_steps.iter();
    let mut timed = Vec::from_iter(
        timed.filter_map(|it| Some((clock.times(it.times.start, it.times.end)?, it))),
    );
    timed.sort_by_key(|it| it.0);
    let rows = timed
        .into_iter()
        .zip(0..)
        .map(|(((start_ns, end_ns), it), step)| StepRow {
            step,
            start_ns,
            dur_ns: end_ns - start_ns,
            probed: true,
            source: StepSource::Profiler,
            microbatches: None,
            tid: Some(it.tid),
            phase: it.phase,
        });
    Timetable::new(rows.collect(), Vec::new())
}

/// In the file's time.
pub fn device_steps(process: &Process) -> Timetable {
    let steps = process.device_steps.iter();
    let steps = steps.filter_map(|(&step, times)| times.0.map(|it| (it.0..it.1, step)));
    Timetable::new(Vec::new(), steps.collect())
}
