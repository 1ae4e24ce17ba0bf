//! Steps from events that make no rows.

use rustc_hash::FxHashMap;
use tracer_store::coverage::NEVER;
use tracer_store::event::{HostEvent, SpanToken, Tid};
use tracer_store::names::Names;
use tracer_store::rows::StepRow;

use super::clues::Mark;
use super::streaming::Steps;
use crate::meaning::{Meanings, Phase, Role};
use crate::time::is_interval;

/// Far more than a job has open, unless their ends are being lost.
const MAX_OPEN: usize = 4096;

/// The open spans that tell of steps.
#[derive(Clone, Default)]
pub struct StepSpans(FxHashMap<(Tid, SpanToken), Phase>);

impl StepSpans {
    pub fn event(
        &mut self,
        event: HostEvent,
        meanings: &mut Meanings,
        names: &Names,
        steps: &mut Steps,
    ) {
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
            HostEvent::Call { .. } => return,
        };
        if !is_interval(time_ns, time_ns) {
            return;
        }
        let mut mark = |phase, is_start| {
            steps.mark(Mark {
                time_ns,
                phase,
                is_start,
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
    }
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
        }
    }

    pub fn event(&mut self, event: HostEvent, names: &Names) {
        self.spans
            .event(event, &mut self.meanings, names, &mut self.steps);
    }

    /// Says that every event before the watermark has come.
    pub fn advance(&mut self, watermark_ns: i64) {
        self.steps.advance(watermark_ns, NEVER);
    }

    /// The steps that have ended since the last call.
    pub fn take_steps(&mut self) -> Vec<StepRow> {
        self.steps.take_whole()
    }

    /// The start of step 0.
    pub fn first_start_ns(&self) -> Option<i64> {
        self.steps.first_start_ns()
    }
}
