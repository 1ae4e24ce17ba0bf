//! Steps from events that make no rows.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tracer_store::coverage::NEVER;
use tracer_store::event::{DeviceEvent, Ending, HostEvent, SpanKind, SpanToken, Tid};
use tracer_store::names::Names;
use tracer_store::rows::StepRow;

use super::call_stack::CallStack;
use super::clues::Mark;
use super::streaming::Steps;
use crate::meaning::{Meanings, Phase, Role};
use crate::stream::{MAX_WAITING_OPS, PATIENCE_NS};
use crate::time::is_interval;

/// Far more than a job has open, unless their ends are being lost.
const MAX_OPEN: usize = 4096;
/// More than one step has, even where any operator may be a boundary.
const MAX_MARKS: usize = 1 << 16;

/// The open spans that tell of steps.
#[derive(Clone, Default)]
pub struct StepSpans(FxHashMap<(Tid, SpanToken), Phase>);

impl StepSpans {
    /// Returns whether the event may be a step's boundary.
    pub fn event(
        &mut self,
        event: HostEvent,
        meanings: &mut Meanings,
        names: &Names,
        steps: &mut Steps,
    ) -> bool {
        let (key, time_ns, opened) = match event {
            HostEvent::Open {
                tid,
                time_ns,
                token,
                kind,
                name,
            } => ((tid, token), time_ns, meanings.role(kind, name, names)),
            HostEvent::Close {
                tid,
                time_ns,
                token,
                ..
            } => ((tid, token), time_ns, Role::Plain),
            HostEvent::Call { .. } => return false,
        };
        if !is_interval(time_ns, time_ns) {
            return false;
        }
        steps.signs.event(event, meanings, names);
        let mut is_mark = steps.signs.are_unmarked();
        let is_lost = !matches!(event, HostEvent::Close { ending, .. } if ending != Ending::Lost);
        let mut mark = |phase, is_start: bool| {
            is_mark = true;
            steps.signs.mark(Mark {
                tid: key.0,
                token: key.1,
                time_ns,
                phase,
                is_start,
                is_lost: is_lost && !is_start,
                activity: None,
            });
        };
        // A token that opens again shows that its span has ended.
        if let Some(phase) = self.0.remove(&key) {
            mark(phase, false);
        }
        if let Role::Phase(phase) = opened
            && self.0.len() < MAX_OPEN
        {
            self.0.insert(key, phase);
            mark(phase, true);
        }
        is_mark
    }
}

#[derive(Clone, Copy, Debug)]
pub struct WatchedStep {
    pub row: StepRow,
    /// How many operators were seen in it.
    pub ops: u64,
    /// Whether it was found in operators or calls, so that no step shows while those are off.
    pub is_unmarked: bool,
}

/// Tells of steps as soon as they end, numbered as by a [`crate::Recorder`] that gets the same
/// events through `step_event`.
///
/// The boundaries of a weak clue count without waiting for their proof. When a stronger clue
/// overrules them, the numbers start again.
pub struct StepWatch {
    meanings: Meanings,
    spans: StepSpans,
    steps: Steps,
    ops: u64,
    /// What that was when the first unmarked step came, until such steps are trusted.
    unproved_ops: Option<u64>,
    /// The times of the latest possible boundaries, and `ops` at each.
    marks: VecDeque<(i64, u64)>,
}

impl StepWatch {
    pub fn new(step_on: Option<&str>) -> Self {
        let (mut meanings, mut steps) = (Meanings::default(), Steps::prompt());
        if let Some(name) = step_on {
            meanings.step_on(name);
            steps.only_named();
        }
        Self {
            meanings,
            spans: StepSpans::default(),
            steps,
            ops: 0,
            unproved_ops: None,
            marks: VecDeque::new(),
        }
    }

    pub fn event(&mut self, event: HostEvent, names: &Names) {
        if (self.spans).event(event, &mut self.meanings, names, &mut self.steps) {
            if self.marks.len() == MAX_MARKS {
                self.marks.pop_front();
            }
            self.marks.push_back((event.time_ns(), self.ops));
        }
        self.ops +=
            u64::from(matches!(event, HostEvent::Open { kind, .. } if kind == SpanKind::Op));
    }

    /// As [`crate::Recorder::only_marked_steps`].
    pub fn only_marked(&mut self) {
        self.steps.signs.only_marked();
    }

    /// That of the span which has just opened.
    pub fn stack(&mut self, tid: Tid, stack: &Arc<CallStack>) {
        self.steps.signs.stack(tid, stack);
    }

    pub fn device(&mut self, event: &DeviceEvent, window: &Range<i64>) {
        match event {
            DeviceEvent::Api(it)
                if window.contains(&it.start_ns) && is_interval(it.start_ns, it.end_ns) =>
            {
                self.steps.signs.call(it);
            }
            DeviceEvent::Kernel(kernel) => self.steps.signs.kernel(kernel),
            _ => {}
        }
    }

    /// Says that every event before the watermark has come.
    pub fn advance(&mut self, watermark_ns: i64) {
        self.steps.advance(watermark_ns, NEVER);
        // A recorder takes such steps on trust once it can hold their rows no longer.
        let first_ns = self.steps.first_unmarked_candidate_ns();
        self.unproved_ops = first_ns.map(|_| self.unproved_ops.unwrap_or(self.ops));
        if let Some((first_ns, ops)) = first_ns.zip(self.unproved_ops)
            && (watermark_ns - first_ns > PATIENCE_NS || self.ops - ops > MAX_WAITING_OPS as u64)
        {
            self.steps.force(first_ns + 1);
        }
    }

    /// The steps that have ended since the last call.
    pub fn take_steps(&mut self) -> Vec<WatchedStep> {
        let whole = self.steps.take_whole();
        let ops_at = |time_ns| {
            let next = self.marks.partition_point(|it| it.0 < time_ns);
            self.marks.get(next).map_or(self.ops, |it| it.1)
        };
        let watched = |row: StepRow| WatchedStep {
            ops: ops_at(row.start_ns + row.dur_ns).saturating_sub(ops_at(row.start_ns)),
            is_unmarked: self.steps.signs.are_unmarked(),
            row,
        };
        whole.into_iter().map(watched).collect()
    }

    /// The start of step 0.
    pub fn first_start_ns(&self) -> Option<i64> {
        self.steps.first_start_ns()
    }
}
