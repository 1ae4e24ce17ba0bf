//! The timeline, or a selection of it, for a viewer.
//!
//! `timeline` lists what the trace has, `filter` and `plan` narrow it to the selection, and
//! `stream` passes each rank's rows to a `Writer` in order of start. On the way, `slices` and
//! `args` say what a row looks like, and `tracks` and `lanes` where it goes.

mod args;
mod chrome;
mod counters;
mod coverage;
mod filter;
mod fit;
mod folded;
mod lanes;
mod listed;
mod memory;
mod options;
mod perfetto;
mod plan;
mod ranges;
mod recent;
mod selection;
mod slices;
mod stream;
mod timeline;
mod tracks;
mod window;
mod writer;

use std::io::Write;
use std::ops::ControlFlow;

use anyhow::{Result, bail};
use tracer_query::Trace;

pub use self::options::{ExportFormat, ExportOptions, ExportStats, Weight};
use self::plan::Plan;
pub use self::selection::Selection;
use self::timeline::Timeline;

/// Streams a selection of the timeline to `out`. `warn` is told as soon as the file outgrows a
/// browser, and of what was asked for in vain. An empty selection fails before any write.
pub fn export(
    trace: &Trace,
    options: &ExportOptions,
    out: &mut dyn Write,
    warn: &mut dyn FnMut(&str),
) -> Result<ExportStats> {
    let selection = &options.selection;
    let (timeline, plan) = select(trace, selection, warn)?;
    let is_partial = *selection != Selection::default();
    let written = stream::write(&timeline, &plan, options, out, &mut |progress| {
        warn(&fit::advise(&timeline, &plan, options, progress)?);
        Ok(ControlFlow::Continue(()))
    })?;
    let has_more = is_partial && timeline.has_more_than_steps();
    if written.first.is_none() && written.stats.allocations == 0 && has_more {
        warn(&format!(
            "{selection} holds only the steps themselves: \
             the table `sources` says when more was recorded"
        ));
    }
    Ok(written.stats)
}

/// Writes a selection as folded stacks, for a flame graph.
pub fn export_folded(
    trace: &Trace,
    selection: &Selection,
    weight: Weight,
    out: &mut dyn Write,
    warn: &mut dyn FnMut(&str),
) -> Result<ExportStats> {
    let (timeline, plan) = select(trace, selection, warn)?;
    folded::write(&timeline, &plan, weight, out)
}

fn select(
    trace: &Trace,
    selection: &Selection,
    warn: &mut dyn FnMut(&str),
) -> Result<(Timeline, Plan)> {
    let timeline = Timeline::open(&trace.snapshot()?, selection)?;
    let plan = Plan::new(&timeline, selection)?;
    let is_partial = *selection != Selection::default();
    if is_partial && plan.first_ns.is_none() {
        bail!(
            "{selection} selects nothing: the trace has {}",
            timeline.contents()?
        );
    }
    for missing in timeline.missing_from(selection) {
        warn(&format!(
            "{missing} is not there: the trace has {}",
            timeline.contents()?
        ));
    }
    Ok((timeline, plan))
}
