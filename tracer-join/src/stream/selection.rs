//! Turns the choice of what to keep into windows of time, as the steps become known.
//!
//! Invariant: once it has followed the steps, no window changes before their horizon.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use tracer_store::Source;
use tracer_store::coverage::{Coverage, NEVER};
use tracer_store::event::Tid;

use crate::backlog::Backlogs;
use crate::steps::{Hold, Steps, Turn};

/// Which rows a trace keeps.
pub enum Selection {
    /// Those of the steps whose number passes.
    Steps(Box<dyn Fn(u32) -> bool + Send + Sync>),
    /// Those that start in these times, which count from the start of step 0, or of the capture if
    /// the job shows no steps.
    Durations(Vec<Range<i64>>),
    /// The ops of the steps that [`Source::Ops`] wholly covers, and the device activity of all but
    /// the steps in which [`Source::Cupti`] started or stopped.
    WholeSteps,
}

#[derive(Clone)]
struct Window {
    host: Range<i64>,
    /// The device trails the host. By these times it had run the work that was launched before the
    /// window, and in it.
    earlier_done_ns: i64,
    own_done_ns: i64,
}

#[derive(Clone, Default)]
pub struct Selector {
    selection: Option<Arc<Selection>>,
    /// In order, and apart.
    windows: Vec<Window>,
    /// The steps in which CUPTI started or stopped, and those between, in order.
    split_steps: Vec<Range<i64>>,
    step_start_ns: Option<i64>,
    is_latest_selected: bool,
    /// The threads that are in a selected request. Their window stays open though others begin.
    requests: FxHashSet<Tid>,
    /// What is added to a step's number before it is looked for in the selection.
    pub shift: i64,
    pub backlogs: Backlogs,
}

impl Selector {
    pub fn new(mut selection: Selection, steps: &mut Steps) -> Self {
        steps.select(match &mut selection {
            Selection::Steps(_) => Hold::Nothing,
            Selection::Durations(ranges) => {
                ranges.sort_unstable_by_key(|range| range.start);
                Hold::UntilFirstStep
            }
            Selection::WholeSteps => Hold::UntilStepEnds,
        });
        Self {
            selection: Some(Arc::new(selection)),
            ..Self::default()
        }
    }

    pub fn is_on(&self) -> bool {
        self.selection.is_some()
    }

    pub fn is_whole_steps(&self) -> bool {
        matches!(self.selection.as_deref(), Some(Selection::WholeSteps))
    }

    /// Takes in the steps that have begun. Call it whenever their horizon may have moved.
    pub fn follow(&mut self, steps: &mut Steps, coverage: &Coverage) {
        let Some(selection) = self.selection.as_deref() else {
            return;
        };
        let windows = &mut self.windows;
        let add_probed = |windows: &mut _, span: Range<i64>| {
            if coverage.covers(Source::Ops, span.start, span.end) {
                add(windows, span);
            }
        };
        for (turn, time_ns) in steps.take_begun() {
            let (step, owner) = match turn {
                Turn::Begins(step, owner) => (step, owner),
                Turn::Ends(tid) => {
                    if self.requests.remove(&tid)
                        && self.requests.is_empty()
                        && !self.is_latest_selected
                        && let Some(last) = windows.last_mut()
                    {
                        last.host.end = time_ns.max(self.step_start_ns.unwrap_or(0));
                    }
                    continue;
                }
            };
            match (selection, self.step_start_ns.replace(time_ns)) {
                (Selection::Steps(is_selected), _) => {
                    self.requests.retain(|_| owner.is_some());
                    if let Some(last) = windows.last_mut().filter(|_| self.requests.is_empty()) {
                        last.host.end = last.host.end.min(time_ns);
                    }
                    self.is_latest_selected =
                        u32::try_from(i64::from(step) + self.shift).is_ok_and(is_selected);
                    if self.is_latest_selected {
                        add(windows, time_ns..NEVER);
                        self.requests.extend(owner);
                    }
                }
                (Selection::Durations(ranges), None) => {
                    let origin_ns = steps.first_start_ns().unwrap_or(time_ns);
                    for range in ranges {
                        let range = shift(range, origin_ns);
                        add(windows, range.start.max(time_ns)..range.end);
                    }
                }
                (Selection::WholeSteps, Some(start_ns)) => {
                    add_probed(windows, start_ns..time_ns);
                    let is_live = |time_ns| coverage.covers(Source::Cupti, time_ns, time_ns);
                    // Work can trail in after CUPTI has been told to stop.
                    let is_after_stop = !self.split_steps.is_empty()
                        && !coverage.covers(Source::Ops, start_ns, time_ns);
                    if (is_live(start_ns) || is_live(time_ns) || is_after_stop)
                        && !coverage.covers(Source::Cupti, start_ns, time_ns)
                    {
                        match self.split_steps.last_mut() {
                            Some(last) if last.end == start_ns => last.end = time_ns,
                            _ => self.split_steps.push(start_ns..time_ns),
                        }
                    }
                }
                _ => {}
            }
        }
        // Rows that can wait no longer are judged on what is known.
        match (selection, self.step_start_ns) {
            (Selection::Durations(ranges), None) => {
                let origin_ns = steps.first_start_ns().unwrap_or(coverage.window.start);
                for range in ranges {
                    let range = shift(range, origin_ns);
                    add(windows, range.start..range.end.min(steps.forced_ns()));
                }
            }
            (Selection::WholeSteps, Some(start_ns)) => {
                add_probed(windows, start_ns..steps.forced_ns());
            }
            _ => {}
        }
    }

    /// Whether ops that start at any time from `start_ns` to `end_ns` are kept.
    pub fn keeps_ops(&self, start_ns: i64, end_ns: i64) -> bool {
        let window = || self.window_at(start_ns);
        !self.is_on() || window().is_some_and(|window| end_ns <= window.host.end)
    }

    pub fn keeps_op(&self, start_ns: i64) -> bool {
        self.keeps_ops(start_ns, start_ns)
    }

    /// The parts of `times` in which ops are kept.
    pub fn kept_parts(&self, times: Range<i64>) -> impl Iterator<Item = Range<i64>> {
        let windows = self.windows[self.first_ending_after(times.start)..].iter();
        let windows = windows.map(|window| window.host.clone());
        (windows.chain((!self.is_on()).then_some(0..NEVER)))
            .map(move |window| window.start.max(times.start)..window.end.min(times.end))
            .take_while(|part| !part.is_empty())
    }

    /// If a call at `time_ns` is kept, since when all calls have been.
    pub fn keeps_calls_since(&self, time_ns: i64) -> Option<i64> {
        if !self.is_on() || self.is_whole_steps() {
            let next = self.split_steps.partition_point(|step| step.end <= time_ns);
            let is_split = self
                .split_steps
                .get(next)
                .is_some_and(|step| step.start <= time_ns);
            let since_ns = next
                .checked_sub(1)
                .map_or(0, |last| self.split_steps[last].end);
            return (!is_split).then_some(since_ns);
        }
        self.window_at(time_ns).map(|window| window.host.start)
    }

    /// Notes when the device finished some work, kept or not.
    pub fn note_work(&mut self, launched_ns: i64, done_ns: i64) {
        let index = self.first_ending_after(launched_ns);
        match self.windows.get_mut(index) {
            Some(window) if window.host.start <= launched_ns => {
                window.own_done_ns = window.own_done_ns.max(done_ns);
            }
            Some(window) => window.earlier_done_ns = window.earlier_done_ns.max(done_ns),
            None => {}
        }
    }

    /// Cuts each source's intervals down to the times of which its rows are kept.
    pub fn clip(&self, coverage: &mut Coverage) {
        coverage.drained = self.backlogs.drained().collect();
        if !self.is_on() {
            return;
        }
        let host = || self.windows.iter().map(|window| window.host.clone());
        for source in [Source::Ops].into_iter().chain(Source::WITH_OPS) {
            coverage.select(source, host().collect());
        }
        if self.is_whole_steps() {
            let starts = [0]
                .into_iter()
                .chain(self.split_steps.iter().map(|step| step.end));
            let ends = self
                .split_steps
                .iter()
                .map(|step| step.start)
                .chain([NEVER]);
            coverage.select(
                Source::Cupti,
                starts.zip(ends).map(|(start, end)| start..end).collect(),
            );
        } else {
            coverage.select(Source::CudaCalls, host().collect());
            let mut end_ns = 0;
            let device = self.windows.iter().map(|window| {
                let start_ns = window.host.start.max(window.earlier_done_ns).max(end_ns);
                end_ns = window.host.end.max(window.own_done_ns).max(start_ns);
                start_ns..end_ns
            });
            coverage.select(Source::Cupti, device.collect());
        }
    }

    fn first_ending_after(&self, time_ns: i64) -> usize {
        self.windows
            .partition_point(|window| window.host.end <= time_ns)
    }

    fn window_at(&self, time_ns: i64) -> Option<&Window> {
        let window = self.windows.get(self.first_ending_after(time_ns));
        window.filter(|window| window.host.start <= time_ns)
    }
}

fn shift(range: &Range<i64>, by_ns: i64) -> Range<i64> {
    range.start.saturating_add(by_ns)..range.end.saturating_add(by_ns)
}

fn add(windows: &mut Vec<Window>, host: Range<i64>) {
    match windows.last_mut() {
        _ if host.is_empty() => {}
        Some(last) if host.start <= last.host.end => last.host.end = last.host.end.max(host.end),
        _ => windows.push(Window {
            host,
            earlier_done_ns: 0,
            own_done_ns: 0,
        }),
    }
}
