//! The steps of a recording that is complete, which are known before its rows are made.

use std::ops::Range;

use rustc_hash::FxHashSet;
use tracer_store::coverage::NEVER;
use tracer_store::event::{ApiCall, Ending, HostEvent, NameId, SpanKind, SpanToken, Tid};
use tracer_store::names::Names;
use tracer_store::rows::StepRow;

use super::clues::Mark;
use super::index::StepIndex;
use super::named::nearest_names;
use super::python_spans::PythonSpans;
use super::streaming::Steps;
use crate::frames;
use crate::meaning::{Meanings, Phase, Role};

/// How many events are taken in at a time.
const BATCH: usize = 4096;

/// When each step ran. There may be gaps between them.
#[derive(Default)]
pub struct Timetable {
    pub index: StepIndex,
    /// Those that are not whole have no row.
    rows: Vec<StepRow>,
}

impl Timetable {
    /// `partial` are the steps that the recording holds only a part of.
    pub fn new(mut rows: Vec<StepRow>, partial: Vec<(Range<i64>, u32)>) -> Self {
        rows.sort_by_key(|row| (row.start_ns, row.dur_ns));
        let whole = |row: &StepRow| (row.tid, row.start_ns..row.start_ns + row.dur_ns, row.step);
        let partial = partial.into_iter().map(|(times, step)| (None, times, step));
        let mut steps: Vec<_> = rows.iter().map(whole).chain(partial).collect();
        steps.sort_by_key(|(_, times, _)| times.start);
        let mut index = StepIndex::default();
        for (owner, times, step) in steps {
            index.add(owner, times, step);
        }
        Self { index, rows }
    }

    pub fn rows(&self) -> &[StepRow] {
        &self.rows
    }

    /// Of the steps that are no one thread's.
    pub fn at(&self, time_ns: i64) -> Option<u32> {
        self.index.at(None, time_ns)
    }
}

/// Finds steps by a live capture's clues, in spans and calls that come in order of start.
///
/// Other profilers have no span for a backward pass, so all autograd work between two other clues
/// stands for one. That hides micro-batches, which are therefore not counted.
pub struct StepFinder {
    meanings: Meanings,
    steps: Steps,
    python: PythonSpans,
    pass: Option<(Tid, Range<i64>)>,
    events: usize,
    /// Under `--step-on`, the names of all spans, and whether one is the name that was given.
    seen: FxHashSet<NameId>,
    has_seen_named: bool,
}

impl StepFinder {
    pub fn new(step_on: Option<&str>) -> Self {
        let (mut meanings, mut steps) = (Meanings::default(), Steps::default());
        steps.signs.set_patience(NEVER);
        if let Some(name) = step_on {
            meanings.step_on(name);
            steps.only_named();
        }
        Self {
            meanings,
            steps,
            python: PythonSpans::default(),
            pass: None,
            events: 0,
            seen: FxHashSet::default(),
            has_seen_named: false,
        }
    }

    pub fn span(
        &mut self,
        tid: Tid,
        kind: SpanKind,
        name: NameId,
        times: Range<i64>,
        names: &Names,
    ) {
        self.advance(times.start);
        let role = self.meanings.role(kind, name, names);
        if self.meanings.has_step_on() {
            self.seen.insert(name);
            self.has_seen_named |= matches!(role, Role::Phase(Phase::Named | Phase::NamedOp));
        }
        if kind == SpanKind::Autograd {
            self.steps.signs.only_marked();
            let (_, pass) = self.pass.get_or_insert((tid, times.clone()));
            pass.end = pass.end.max(times.end);
        } else if let Role::Phase(phase) = role {
            self.end_pass();
            self.mark(tid, phase, times.clone());
        }
        let (signs, token) = (&mut self.steps.signs, SpanToken(0));
        // A named function has spans of its own, and needs no stacks.
        let wants_stacks = signs.are_unmarked() && !self.meanings.has_step_on();
        if kind == SpanKind::Python && wants_stacks {
            self.python.enter(tid, name, times, names);
        } else if kind == SpanKind::Op {
            let time_ns = times.start;
            signs.event(
                HostEvent::Open {
                    tid,
                    time_ns,
                    token,
                    kind,
                    name,
                },
                &mut self.meanings,
                names,
            );
            if wants_stacks && let Some(stack) = self.python.stack(tid, time_ns) {
                signs.stack(tid, &stack);
            }
            let (time_ns, ending) = (times.end, Ending::Returned);
            signs.event(
                HostEvent::Close {
                    tid,
                    time_ns,
                    token,
                    ending,
                },
                &mut self.meanings,
                names,
            );
        }
    }

    pub fn call(&mut self, call: &ApiCall) {
        self.advance(call.start_ns);
        self.steps.signs.call(call);
    }

    /// Give it at about the time of its launch.
    pub fn kernel(&mut self, correlation_id: u32, name: NameId) {
        self.steps.signs.launched(correlation_id, name);
    }

    /// Whether steps may still come from calls and kernels.
    pub fn wants_calls(&self) -> bool {
        self.steps.signs.are_unmarked()
    }

    /// What to tell the user, if no span has had the name `step_on`.
    pub fn complaint(&self, step_on: &str, names: &Names) -> Option<String> {
        let seen = self.seen.iter().map(|&it| names.get(it));
        let seen = seen.map(|it| frames::parse_span(it).map_or(it, |(function, ..)| function));
        (!self.has_seen_named).then(|| {
            let hint = nearest_names(step_on, seen.collect());
            format!(
                "--step-on gave no steps: there is no span named {step_on:?}, {hint}. Python \
                 functions are recorded only with with_stack=True"
            )
        })
    }

    pub fn finish(mut self) -> Timetable {
        self.end_pass();
        self.steps.finish(NEVER);
        let mut rows = self.steps.take_whole();
        rows.iter_mut().for_each(|row| row.microbatches = None);
        let last = self
            .steps
            .under_way()
            .map(|(step, start_ns)| (start_ns..NEVER, step));
        Timetable::new(rows, last.into_iter().collect())
    }

    /// Marks are few, and wait for the end. Operators do not.
    fn advance(&mut self, time_ns: i64) {
        self.events += 1;
        if self.events.is_multiple_of(BATCH) && self.steps.signs.are_unmarked() {
            self.steps.signs.advance(time_ns, NEVER);
        }
    }

    fn end_pass(&mut self) {
        if let Some((tid, pass)) = self.pass.take() {
            self.mark(tid, Phase::Backward, pass);
        }
    }

    fn mark(&mut self, tid: Tid, phase: Phase, times: Range<i64>) {
        for (time_ns, is_start) in [(times.start, true), (times.end, false)] {
            self.steps.signs.mark(Mark {
                tid,
                token: SpanToken(self.events as u64),
                time_ns,
                phase,
                is_start,
                is_lost: false,
                activity: None,
            });
        }
    }
}
