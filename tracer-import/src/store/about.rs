//! The small tables of a rank: what was recorded, when, and in which steps.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashSet;
use tracer_join::Timetable;
use tracer_store::Source;
use tracer_store::coverage::Coverage;
use tracer_store::rows::{self, StepRow, StepSource};

use super::clock::Clock;
use super::listed::StepFacts;
use crate::spool::{Process, Usual};

pub fn process_row(process: &Process, rank: i32, tool: &'static str, file: &str) -> rows::Process {
    let capture = process.capture.as_ref();
    let level = if process.has_spans { "full" } else { "minimal" };
    rows::Process {
        rank,
        pid: process.pid(),
        host: process.host.clone().unwrap_or_default(),
        command: process.command.as_deref().unwrap_or(file).to_owned(),
        tool: capture.and_then(|it| it.tool).unwrap_or(tool),
        level: capture.and_then(|it| it.level).unwrap_or(level),
    }
}

pub fn coverage(process: &Process, clock: Clock) -> Coverage {
    let mut coverage = Coverage::default();
    let capture = process.capture.as_ref();
    let given = capture.and_then(|capture| capture.window.clone());
    let extent = clock.extent(process);
    let extent = extent.map(|(start_ns, end_ns)| start_ns..end_ns.max(start_ns + 1));
    let Some(window) = given.clone().or(extent) else {
        return coverage;
    };
    coverage.begin(window.start);
    coverage.end(window.end);
    let mut cover = |source, times: &Range<i64>| {
        coverage.source_live(source, times.start);
        coverage.source_ended(source, times.end);
    };
    if let Some(capture) = capture.filter(|_| given.is_some()) {
        for (source, times) in &capture.sources {
            cover(*source, times);
        }
        for &(since_ns, tier) in &capture.tiers {
            coverage.served_by(tier, since_ns);
        }
        for (source, note) in &capture.notes {
            coverage.source_note(*source, note);
        }
        return coverage;
    }
    let sources = [
        (Source::Ops, process.has_spans, "operators"),
        (Source::CudaCalls, process.has_calls, "runtime calls"),
        (Source::Cupti, process.has_work, "device activity"),
    ];
    for (source, ..) in sources.iter().filter(|(_, is_present, _)| *is_present) {
        cover(*source, &window);
    }
    for (source, _, what) in sources.iter().filter(|(_, is_present, _)| !is_present) {
        coverage.source_note(*source, &format!("the imported file has no {what}"));
    }
    coverage
}

/// The steps that the file marks, unless they are to be found by other clues. Also counts those
/// whose times are invalid.
pub fn marked_steps(
    process: &Process,
    facts: &BTreeMap<u32, StepFacts>,
    usual: Option<Usual>,
    clock: Clock,
    invalid: &mut u64,
) -> Option<Timetable> {
    if process.steps.is_empty() && process.capture.is_none() {
        return None;
    }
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
        })
    });
    let mut whole: Vec<_> = whole.collect();
    *invalid += (process.steps.len() - whole.len()) as u64;
    if let Some(usual) = usual.filter(|_| process.capture.is_none()) {
        let empty = process.busyness.empty_steps(&process.steps, usual);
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

/// In the file's time.
pub fn device_steps(process: &Process) -> Timetable {
    let steps = process.device_steps.iter();
    let steps = steps.filter_map(|(&step, times)| times.0.map(|it| (it.0..it.1, step)));
    Timetable::new(Vec::new(), steps.collect())
}
