//! A rank's row in `processes`, and the times that its sources cover.

use std::ops::Range;

use tracer_store::coverage::Coverage;
use tracer_store::{Source, rows};

use crate::parsed::{Clock, Process};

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
