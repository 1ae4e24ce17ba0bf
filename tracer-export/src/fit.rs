//! Finds a window that a browser can open.
//!
//! The rows so far suggest a length. Each candidate is then exported to nowhere, and halved until
//! it fits, so the one that is named is known to.

use std::io;
use std::iter::successors;
use std::ops::{ControlFlow, Range};

use anyhow::Result;

use crate::options::{ExportFormat, ExportOptions};
use crate::plan::Plan;
use crate::ranges::{self, Ranges};
use crate::selection::Selection;
use crate::stream::{self, Progress};
use crate::timeline::Timeline;

/// How much of the limit the first candidate aims at.
const AIM: f64 = 0.8;

/// The warning for an export of `plan` that has just passed the limit.
pub(crate) fn advise(
    timeline: &Timeline,
    plan: &Plan,
    options: &ExportOptions,
    progress: &Progress,
) -> Result<String> {
    let done = progress.stats.events as f64 / plan.rows().max(1) as f64;
    let search = Search {
        timeline,
        options,
        progress,
        share: AIM * done,
    };
    let given = &options.selection;
    let found = match search.by_steps()? {
        Some(steps) => Some((steps, given.steps.is_some())),
        None => (search.by_time()?).map(|time| (time, given.durations.is_some())),
    };
    let remedy = match found {
        Some((window, false)) => format!("For a part that fits, add {window}"),
        Some((window, true)) => format!("For a part that fits, narrow it to {window}"),
        None => "No window was found that fits: try fewer --ranks".to_owned(),
    };
    let other_way = match options.format {
        ExportFormat::Chrome => "--format perfetto holds several times as much",
        ExportFormat::Perfetto => "Perfetto's `trace_processor --httpd FILE` opens larger files",
    };
    Ok(format!(
        "this export is over {} MB uncompressed, which is too large for a browser \
         ({other_way}). {remedy}",
        options.browser_limit as f64 / 1e6
    ))
}

struct Search<'a> {
    timeline: &'a Timeline,
    options: &'a ExportOptions,
    progress: &'a Progress,
    /// About how much of the selection fits.
    share: f64,
}

impl Search<'_> {
    fn by_steps(&self) -> Result<Option<Selection>> {
        let given = self.options.selection.steps.as_deref();
        let all = self.timeline.step_numbers().hull().unwrap_or_default();
        let first = self.progress.first_step.unwrap_or(i64::MAX);
        let Some((run, total)) = start_of(given.map(Ranges::of_numbers), all, first) else {
            return Ok(None);
        };
        self.first_that_fits(self.lengths(&run, total).filter_map(|count| {
            let number = |step: i64| u32::try_from(step).ok();
            Some(Selection {
                steps: Some(vec![number(run.start)?..=number(run.start + count - 1)?]),
                ..Selection::default()
            })
        }))
    }

    fn by_time(&self) -> Result<Option<Selection>> {
        let (Some(origin_ns), Some(extent)) = (self.timeline.origin_ns()?, self.timeline.extent()?)
        else {
            return Ok(None);
        };
        let given = self.options.selection.durations.as_ref();
        let given = given.map(|ranges| ranges.iter().cloned().collect());
        let first = self.progress.first.map_or(0, |ns| ns - origin_ns);
        let Some((run, total)) = start_of(given, 0..extent.end - origin_ns, first) else {
            return Ok(None);
        };
        self.first_that_fits(self.lengths(&run, total).map(|length| {
            let unit = ranges::round_unit(length);
            let round = |ns: i64| ns / unit * unit;
            let window = round(run.start)..round(run.start + length);
            Selection {
                durations: Some(vec![window]),
                ..Selection::default()
            }
        }))
    }

    /// Ever shorter parts of `run`, in a selection of the length `total`.
    fn lengths(&self, run: &Range<i64>, total: i64) -> impl Iterator<Item = i64> {
        let guess = ((total as f64 * self.share) as i64).clamp(1, run.end - run.start);
        successors(Some(guess), |&length| (length > 1).then_some(length / 2))
    }

    /// A window takes the place of the given option of its kind, and the other options stay.
    fn first_that_fits(
        &self,
        windows: impl Iterator<Item = Selection>,
    ) -> Result<Option<Selection>> {
        for window in windows {
            let given = self.options.selection.clone();
            let selection = Selection {
                steps: window.steps.clone().or(given.steps),
                durations: window.durations.clone().or(given.durations),
                ranks: given.ranks,
            };
            let plan = Plan::new(self.timeline, &selection)?;
            if plan.first_ns.is_none() {
                break;
            }
            let mut stop = |_: &Progress| Ok(ControlFlow::Break(()));
            let mut nowhere = io::sink();
            let trial = stream::write(self.timeline, &plan, self.options, &mut nowhere, &mut stop)?;
            if trial.bytes <= self.options.browser_limit {
                return Ok(Some(window));
            }
        }
        Ok(None)
    }
}

/// Of what is `given` within `all`: the unbroken run from `first` on, and the whole length.
fn start_of(given: Option<Ranges>, all: Range<i64>, first: i64) -> Option<(Range<i64>, i64)> {
    let all = Ranges::from(all);
    let present = given.map_or(all.clone(), |given| given.and(&all));
    let total = present.ranges().iter().map(|it| it.end - it.start).sum();
    Some((present.run_from(first)?, total))
}
