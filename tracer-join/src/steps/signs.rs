//! Gathers the signs of steps, marked or not, and puts them in order of time.

use std::sync::Arc;

use tracer_store::coverage::NEVER;
use tracer_store::event::{ApiCall, HostEvent, Kernel, NameId, SpanKind, Tid};
use tracer_store::names::Names;
use tracer_store::rows::StepSource;

use super::call_stack::CallStack;
use super::clues::Mark;
use super::named::NamedSpans;
use super::numbering::Edge;
use super::unmarked::{Found, Unmarked};
use crate::meaning::{Meanings, Phase};

#[derive(Clone, Copy)]
pub enum Sign {
    Mark(Mark),
    Found(Found),
}

impl Sign {
    pub fn time_ns(self) -> i64 {
        let (Self::Mark(Mark { time_ns, .. }) | Self::Found((time_ns, ..))) = self;
        time_ns
    }
}

#[derive(Clone)]
pub struct Signs {
    /// Those that have not been taken, in any order.
    waiting: Vec<Sign>,
    /// Under `--step-on`.
    named: Option<NamedSpans>,
    /// Until the job shows a mark.
    unmarked: Option<Box<Unmarked>>,
}

impl Default for Signs {
    fn default() -> Self {
        Self {
            waiting: Vec::new(),
            named: None,
            unmarked: Some(Box::default()),
        }
    }
}

impl Signs {
    pub fn only_named(&mut self) {
        self.named = Some(NamedSpans::default());
        self.unmarked.iter_mut().for_each(|it| it.is_named = true);
    }

    /// For a recording whose operators come and go, and so cannot tell of steps.
    pub fn only_marked(&mut self) {
        self.unmarked = None;
    }

    /// For how long rows may wait while steps are looked for in operators.
    pub fn set_patience(&mut self, patience_ns: i64) {
        (self.unmarked.iter_mut()).for_each(|it| it.patience_ns = patience_ns);
    }

    /// Whether steps may come from operators and calls.
    #[inline]
    pub fn are_unmarked(&self) -> bool {
        self.unmarked.is_some()
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn mark(&mut self, mark: Mark) {
        self.named.iter_mut().for_each(|it| it.mark(&mark));
        let gives_steps = match mark.phase {
            Phase::Named | Phase::NamedOp => true,
            Phase::ZeroGrad | Phase::ScalerUpdate => false,
            _ => self.named.is_none(),
        };
        self.unmarked.take_if(|_| gives_steps);
        self.waiting.push(Sign::Mark(mark));
    }

    /// Takes every span, in the order of its thread.
    #[inline]
    pub fn event(&mut self, event: HostEvent, meanings: &mut Meanings, names: &Names) {
        let (tid, time_ns) = (event.tid(), event.time_ns());
        if let (
            Some(named),
            HostEvent::Open {
                kind: SpanKind::Op, ..
            },
        ) = (&mut self.named, event)
        {
            named.operator(tid, time_ns);
        }
        let Some(unmarked) = &mut self.unmarked else {
            return;
        };
        match event {
            HostEvent::Open {
                token, kind, name, ..
            } => {
                let op = (kind == SpanKind::Op).then(|| (name, meanings.purpose(name, names)));
                unmarked.dispatches.open(tid, time_ns, token, op);
            }
            HostEvent::Close { token, .. } => unmarked.dispatches.close(tid, time_ns, token),
            HostEvent::Call { .. } => {}
        }
    }

    /// That of the span which has just opened.
    #[inline]
    pub fn stack(&mut self, tid: Tid, stack: &Arc<CallStack>) {
        (self.unmarked.iter_mut()).for_each(|it| it.dispatches.stack(tid, stack));
    }

    #[inline]
    pub fn call(&mut self, call: &ApiCall) {
        if let Some(unmarked) = self.unmarked.as_mut().filter(|it| !it.is_named) {
            unmarked.dispatches.call(call);
        }
    }

    #[inline]
    pub fn kernel(&mut self, kernel: &Kernel) {
        self.launched(kernel.execution.correlation_id, kernel.name);
    }

    #[inline]
    pub fn launched(&mut self, correlation_id: u32, kernel: NameId) {
        if let Some(unmarked) = self.unmarked.as_mut().filter(|it| !it.is_named) {
            unmarked.dispatches.kernel(correlation_id, kernel);
        }
    }

    /// Every event before the watermark has come. Those from `end_ns` on are dropped.
    pub fn advance(&mut self, watermark_ns: i64, end_ns: i64) {
        self.waiting.retain(|sign| sign.time_ns() < end_ns);
        self.named
            .iter_mut()
            .for_each(|it| it.advance(watermark_ns));
        self.search(watermark_ns, 0);
    }

    /// Moves the horizon to `time_ns`.
    pub fn force(&mut self, time_ns: i64) {
        if let Some(named) = self.named.as_mut().filter(|it| it.undecided_ns() < time_ns) {
            named.decide();
        }
        self.search(time_ns, time_ns);
    }

    pub fn finish(&mut self, end_ns: i64) {
        self.named.iter_mut().for_each(NamedSpans::decide);
        let mut found = Vec::new();
        if let Some(unmarked) = self.unmarked.take() {
            unmarked.finish(end_ns, &mut found);
        }
        self.waiting.extend(found.into_iter().map(Sign::Found));
    }

    /// Once all before the watermark have been taken, no more will come from before this.
    pub fn horizon(&self) -> i64 {
        let unmarked_ns = self.unmarked.as_ref().map_or(NEVER, |it| it.horizon());
        unmarked_ns.min(self.undecided_ns())
    }

    /// Those before the watermark whose meaning is known, in order.
    pub fn take(&mut self, watermark_ns: i64) -> Vec<Sign> {
        let until_ns = watermark_ns.min(self.undecided_ns());
        self.waiting.sort_by_key(|sign| sign.time_ns());
        let due = self
            .waiting
            .partition_point(|sign| sign.time_ns() < until_ns);
        let signs = self.waiting.drain(..due);
        let Some(named) = &mut self.named else {
            return signs.collect();
        };
        let read = |sign| match (sign, named.are_markers()) {
            (Sign::Mark(mark), false) if mark.phase == Phase::Named => Some(Sign::Found((
                mark.time_ns,
                named.edge(&mark)?,
                StepSource::Named,
            ))),
            (Sign::Found((time_ns, edge, source)), true) => {
                (edge.starts_step()).then_some(Sign::Found((time_ns, Edge::Between, source)))
            }
            _ => Some(sign),
        };
        signs.filter_map(read).collect()
    }

    fn undecided_ns(&self) -> i64 {
        let named_ns = self.named.as_ref().map_or(NEVER, NamedSpans::undecided_ns);
        named_ns.min(self.unmarked.as_ref().map_or(NEVER, |it| it.undecided_ns()))
    }

    fn search(&mut self, watermark_ns: i64, forced_ns: i64) {
        if let Some(unmarked) = &mut self.unmarked {
            let mut found = Vec::new();
            unmarked.advance(watermark_ns, forced_ns, &mut found);
            self.waiting.extend(found.into_iter().map(Sign::Found));
        }
    }
}
