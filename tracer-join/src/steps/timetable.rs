//! The steps of a recording that is complete, which are known before its rows are made.

use std::ops::Range;

use tracer_store::coverage::NEVER;
use tracer_store::event::{NameId, SpanKind};
use tracer_store::names::Names;
use tracer_store::rows::StepRow;

use super::clues::Mark;
use super::streaming::Steps;
use crate::meaning::{Meanings, Phase, Role};

/// When each step ran. There may be gaps between them.
#[derive(Default)]
pub struct Timetable {
    /// In order of start. Those that are not whole have no row.
    steps: Vec<(Range<i64>, u32)>,
    rows: Vec<StepRow>,
}

impl Timetable {
    /// `partial` are the steps that the recording holds only a part of.
    pub fn new(mut rows: Vec<StepRow>, partial: Vec<(Range<i64>, u32)>) -> Self {
        rows.sort_by_key(|row| (row.start_ns, row.dur_ns));
        let whole = |row: &StepRow| (row.start_ns..row.start_ns + row.dur_ns, row.step);
        let mut steps: Vec<_> = rows.iter().map(whole).chain(partial).collect();
        steps.sort_by_key(|(times, _)| times.start);
        Self { steps, rows }
    }

    pub fn rows(&self) -> &[StepRow] {
        &self.rows
    }

    pub fn at(&self, time_ns: i64) -> Option<u32> {
        let begun = self
            .steps
            .partition_point(|(times, _)| times.start <= time_ns);
        let (times, step) = &self.steps[begun.checked_sub(1)?];
        times.contains(&time_ns).then_some(*step)
    }
}

/// Finds steps by a live capture's clues, in spans that come in order of start.
///
/// Other profilers have no span for a backward pass, so all autograd work between two other clues
/// stands for one. That hides micro-batches, which are therefore not counted.
#[derive(Default)]
pub struct StepFinder {
    meanings: Meanings,
    steps: Steps,
    pass: Option<Range<i64>>,
}

impl StepFinder {
    pub fn span(&mut self, kind: SpanKind, name: NameId, times: Range<i64>, names: &Names) {
        if kind == SpanKind::Autograd {
            let pass = self.pass.get_or_insert(times.clone());
            pass.end = pass.end.max(times.end);
        } else if let Role::Phase(phase) = self.meanings.role(kind, name, names) {
            self.end_pass();
            self.mark(phase, times);
        }
    }

    pub fn finish(mut self) -> Timetable {
        self.end_pass();
        self.steps.finish(NEVER);
        let mut rows = self.steps.take_whole();
        rows.iter_mut().for_each(|row| row.microbatches = None);
        let last = match rows.last() {
            Some(row) => Some((row.start_ns + row.dur_ns..NEVER, row.step + 1)),
            None => self.steps.first_start_ns().map(|start| (start..NEVER, 0)),
        };
        Timetable::new(rows, last.into_iter().collect())
    }

    fn end_pass(&mut self) {
        if let Some(pass) = self.pass.take() {
            self.mark(Phase::Backward, pass);
        }
    }

    fn mark(&mut self, phase: Phase, times: Range<i64>) {
        for (time_ns, is_start) in [(times.start, true), (times.end, false)] {
            self.steps.mark(Mark {
                time_ns,
                phase,
                is_start,
                activity: None,
            });
        }
    }
}
