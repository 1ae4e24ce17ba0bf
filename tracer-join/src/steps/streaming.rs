//! Finds the boundaries between steps. `docs/tables.md` gives the rules.
//!
//! Invariant: no boundary will be added before [`Steps::horizon`], so the step of any earlier time
//! is final.

use std::collections::VecDeque;

use tracer_store::coverage::NEVER;
use tracer_store::event::Tid;
use tracer_store::rows::{StepRow, StepSource};

use super::clues::{Clue, Mark};
use super::index::StepIndex;
use super::numbering::{Boundary, Edge, Numbering};
use super::signs::{Sign, Signs};
use crate::meaning::Phase;
use crate::time::SECOND;

/// How long after an optimizer another may still join its step, if no backward pass comes between.
const NEXT_OPTIMIZER_NS: i64 = 2 * SECOND;
/// How many boundaries are remembered, for calls that are reported late.
const MAX_STARTS: usize = 1 << 17;

/// What rows wait for under a selection, besides their own step's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    Nothing,
    UntilFirstStep,
    UntilStepEnds,
}

/// What a selection is told.
#[derive(Clone, Copy)]
pub enum Turn {
    /// With the thread, if it is a request.
    Begins(u32, Option<Tid>),
    Ends(Tid),
}

#[derive(Clone, Default)]
pub struct Steps {
    pub signs: Signs,
    watermark_ns: i64,
    /// The time of the sign that was taken last.
    taken_ns: i64,
    /// How many spans of each [`Phase`] are open, on all threads.
    depths: [u32; 8],
    passes: u64,
    passes_at_zero_grad: u64,
    activity_at_fetch: Option<u64>,

    clue: Clue,
    clue_count: usize,
    /// Boundaries that a stronger clue would still overrule.
    candidates: VecDeque<Boundary>,
    /// The end of the latest optimizer, which the next one may move.
    pending: Option<Boundary>,
    /// How many optimizers ran for the pending boundary, and for the one before it.
    optimizers: u32,
    usual_optimizers: u32,

    trusted: Numbering,
    /// For a watch: the count with the candidates in it.
    provisional: Option<Numbering>,
    /// The latest steps. What it says of a time before the horizon is final.
    pub index: StepIndex,
    whole: Vec<StepRow>,

    /// `Some` under a selection, which is told of the steps that have `begun`.
    hold: Option<Hold>,
    begun: Vec<(Turn, i64)>,
    /// Set while their numbers may yet be shifted, so that a selection cannot judge them.
    awaits_shift: bool,
    /// Nothing before this is held.
    forced_ns: i64,
}

impl Steps {
    /// Steps that count candidates at once, and leave the index empty.
    pub fn prompt() -> Self {
        Self {
            provisional: Some(Numbering::default()),
            ..Self::default()
        }
    }

    pub fn only_named(&mut self) {
        self.strengthen(Clue::Named);
        self.signs.only_named();
    }

    /// For a viewer, which would rather miss the first steps of a job that marks none than wait.
    pub fn hurry(&mut self) {
        self.signs.set_patience(0);
        self.clue_count = Clue::Unmarked.proof();
    }

    pub fn select(&mut self, hold: Hold) {
        self.hold = Some(hold);
    }

    pub fn await_shift(&mut self, awaits: bool) {
        self.awaits_shift = awaits;
    }

    pub fn take_begun(&mut self) -> Vec<(Turn, i64)> {
        let due = self.begun.partition_point(|it| self.may_select(it.1));
        self.begun.drain(..due).collect()
    }

    fn may_select(&self, time_ns: i64) -> bool {
        !self.awaits_shift || self.watermark_ns == NEVER || time_ns <= self.forced_ns
    }

    pub fn forced_ns(&self) -> i64 {
        self.forced_ns
    }

    /// Whether a step has begun and not ended. A server that only waits has none.
    pub fn has_open_step(&self) -> bool {
        !self.trusted.open.is_empty()
    }

    pub fn first_start_ns(&self) -> Option<i64> {
        (self.provisional.as_ref().unwrap_or(&self.trusted)).first_start_ns
    }

    pub fn first_unmarked_candidate_ns(&self) -> Option<i64> {
        let first = self
            .candidates
            .front()
            .filter(|_| self.clue == Clue::Unmarked);
        first.map(|it| it.time_ns)
    }

    /// The number and the start of the step that all threads are in.
    pub fn under_way(&self) -> Option<(u32, i64)> {
        let (step, start) = self.trusted.open.get(&None)?;
        Some((*step, start.time_ns))
    }

    /// Takes in the marks before the watermark. Those from the window's end on are dropped.
    pub fn advance(&mut self, watermark_ns: i64, end_ns: i64) {
        self.signs.advance(watermark_ns.min(end_ns), end_ns);
        self.take_until(watermark_ns.min(end_ns));
    }

    fn take_until(&mut self, watermark_ns: i64) {
        self.watermark_ns = self.watermark_ns.max(watermark_ns);
        for sign in self.signs.take(self.watermark_ns) {
            self.taken_ns = sign.time_ns();
            match sign {
                Sign::Mark(mark) => self.take(mark),
                Sign::Found((time_ns, edge, source)) => {
                    let clue = match source {
                        StepSource::Named => Clue::Named,
                        _ => Clue::Unmarked,
                    };
                    let passes = self.passes;
                    self.offer(
                        clue,
                        Boundary {
                            time_ns,
                            edge,
                            source,
                            passes,
                        },
                    );
                }
            }
        }

        let stale = |pending: Boundary| self.watermark_ns - pending.time_ns > NEXT_OPTIMIZER_NS;
        if self.pending.is_some_and(stale) && self.depths[Phase::Optimizer as usize] == 0 {
            self.confirm_pending();
        }
    }

    pub fn horizon(&self) -> i64 {
        let undecided = self.pending.iter().chain(self.candidates.front());
        let held_ns = match (self.hold, self.trusted.last) {
            _ if self.watermark_ns == NEVER => NEVER,
            _ if self.awaits_shift => {
                (self.begun.first()).map_or(NEVER, |it| it.1.max(self.forced_ns))
            }
            (Some(Hold::UntilFirstStep), None) => self.forced_ns,
            (Some(Hold::UntilStepEnds), Some(last)) => last.time_ns.max(self.forced_ns),
            _ => NEVER,
        };
        let known_ns = self.watermark_ns.min(self.signs.horizon());
        undecided.fold(known_ns.min(held_ns), |horizon, boundary| {
            horizon.min(boundary.time_ns)
        })
    }

    /// Moves the horizon to `time_ns`, because rows cannot be held any longer. Boundaries that may
    /// be those of micro-batches are dropped: no step is better than a wrong one.
    pub fn force(&mut self, time_ns: i64) {
        // The step that the capture's end cuts off is not to pass for a long one.
        if time_ns != NEVER || self.hold == Some(Hold::UntilFirstStep) {
            self.forced_ns = self.forced_ns.max(time_ns);
        }
        if self.watermark_ns.min(self.signs.horizon()) < time_ns {
            self.signs.force(time_ns);
            self.take_until(time_ns);
        }
        if self
            .pending
            .is_some_and(|pending| pending.time_ns < time_ns)
        {
            self.confirm_pending();
        }
        while self
            .candidates
            .front()
            .is_some_and(|first| first.time_ns < time_ns)
        {
            // A selection is steered by a watch, which has counted the candidates.
            let is_steered = self.hold.is_some();
            if self.clue == Clue::Unmarked
                || (self.clue == Clue::ZeroGrad && self.clue_count > 1)
                || (is_steered && (self.clue_count > 4 || self.trusted.last.is_some()))
            {
                self.trust_candidates();
            } else if let Some(dropped) = self.candidates.pop_front()
                && is_steered
            {
                self.trusted.skip(dropped.time_ns);
            }
        }
    }

    /// Decides everything, on the marks before the window's end.
    pub fn finish(&mut self, end_ns: i64) {
        self.signs.finish(end_ns);
        self.advance(end_ns, end_ns);
        // The window may have closed between two optimizers of one step, which is then not whole.
        let is_whole = |pending: Boundary| {
            pending.source == StepSource::Scaler || self.optimizers >= self.usual_optimizers
        };
        if self.pending.is_some_and(is_whole) {
            self.confirm_pending();
        }
        // A few optimizers and nothing else are likelier the end of one step than several steps.
        if self.clue != Clue::LoneOptimizer || self.clue_count > 4 || self.hold.is_some() {
            self.trust_candidates();
        }
        self.pending = None;
        self.candidates.clear();
        self.watermark_ns = NEVER;
    }

    /// The steps that have ended since the last call.
    pub fn take_whole(&mut self) -> Vec<StepRow> {
        let due = (self.whole).partition_point(|it| self.may_select(it.start_ns + it.dur_ns));
        self.whole.drain(..due).collect()
    }

    fn take(&mut self, mark: Mark) {
        let depth = &mut self.depths[mark.phase as usize];
        let outside = if mark.is_start {
            *depth
        } else {
            depth.saturating_sub(1)
        };
        *depth = outside + u32::from(mark.is_start);
        if outside > 0 {
            return;
        }
        let passes = self.passes;
        let boundary = |source| Boundary {
            time_ns: mark.time_ns,
            edge: Edge::Between,
            source,
            passes,
        };
        match (mark.phase, mark.is_start) {
            (Phase::Named | Phase::NamedOp, true) => {
                self.offer(Clue::Named, boundary(StepSource::Named));
            }
            (Phase::Function, true) if passes == 0 => {
                self.offer(Clue::Function, boundary(StepSource::Function))
            }
            (Phase::Backward, true) => self.begin_pass(),
            (Phase::Backward, false) => self.offer(Clue::Backward, boundary(StepSource::Backward)),
            (Phase::Optimizer, false) => self.end_update(boundary(StepSource::Optimizer)),
            (Phase::ScalerUpdate, false) => self.end_update(boundary(StepSource::Scaler)),
            (Phase::ZeroGrad, true) if passes > self.passes_at_zero_grad => {
                self.passes_at_zero_grad = passes;
                self.offer(Clue::ZeroGrad, boundary(StepSource::ZeroGrad));
            }
            // Fetches with no work between them are one: an epoch ends with one that gets nothing.
            (Phase::DataLoader, true)
                if mark.activity.is_none() || self.activity_at_fetch != mark.activity =>
            {
                self.offer(Clue::DataLoader, boundary(StepSource::DataLoader));
            }
            (Phase::DataLoader, false) if mark.activity > Some(0) => {
                self.activity_at_fetch = mark.activity;
            }
            _ => {}
        }
    }

    fn begin_pass(&mut self) {
        if self.clue == Clue::LoneOptimizer {
            // Not alone after all: the capture began after their step's backward pass.
            if let Some(last) = self.candidates.pop_back() {
                self.offer(Clue::Optimizer, last);
            }
        }
        if self.clue == Clue::Function {
            // PyTorch trains, so that function only fed it.
            self.clue = Clue::Unmarked;
        }
        self.confirm_pending();
        self.strengthen(Clue::Backward);
        self.passes += 1;
    }

    /// An optimizer has stepped, or a GradScaler has updated its scale.
    fn end_update(&mut self, boundary: Boundary) {
        if self.clue > Clue::Optimizer {
            return;
        }
        let stepped = boundary.source == StepSource::Optimizer;
        if self.passes == 0 {
            if stepped || self.clue < Clue::LoneOptimizer {
                self.offer(Clue::LoneOptimizer, boundary);
            }
        } else if self
            .trusted
            .last
            .is_none_or(|last| last.passes < self.passes)
        {
            self.strengthen(Clue::Optimizer);
            self.optimizers += u32::from(stepped);
            if stepped || self.pending.is_none() {
                self.pending = Some(boundary);
            }
            // A watch does not wait to see whether more optimizers run than usual.
            if self.provisional.is_some() && (1..=self.optimizers).contains(&self.usual_optimizers)
            {
                self.confirm_pending();
            }
        } else if self.provisional.is_some() {
            self.usual_optimizers += u32::from(stepped);
        }
    }

    fn confirm_pending(&mut self) {
        if let Some(pending) = self.pending.take() {
            if self.optimizers > 0 {
                self.usual_optimizers = std::mem::take(&mut self.optimizers);
            }
            self.offer(Clue::Optimizer, pending);
        }
    }

    fn strengthen(&mut self, clue: Clue) {
        if clue > self.clue {
            if self.clue == Clue::Unmarked {
                for (owner, _) in self.trusted.open.drain() {
                    self.index.end(owner, self.taken_ns);
                }
            }
            self.clue = clue;
            self.clue_count = 0;
            if self.trusted.last.is_none() {
                self.trusted = Numbering::default();
            }
            if let Some(provisional) = &mut self.provisional {
                *provisional = self.trusted.clone();
                self.whole.retain(|row| row.step + 1 < self.trusted.next);
            }
            self.candidates.clear();
        }
    }

    fn offer(&mut self, clue: Clue, boundary: Boundary) {
        self.strengthen(clue);
        if clue == self.clue {
            self.candidates.push_back(boundary);
            self.clue_count += usize::from(boundary.edge.starts_step());
            if let Some(provisional) = &mut self.provisional {
                provisional.count(boundary, &mut self.whole);
            }
            if self.clue_count >= clue.proof() {
                self.trust_candidates();
            }
        }
    }

    fn trust_candidates(&mut self) {
        self.clue_count = self.clue_count.max(self.clue.proof());
        while let Some(boundary) = self.candidates.pop_front() {
            self.commit(boundary);
        }
    }

    fn commit(&mut self, boundary: Boundary) {
        if self.provisional.is_some() {
            self.trusted.count(boundary, &mut Vec::new());
        } else if let Some(step) = self.trusted.count(boundary, &mut self.whole) {
            (self.index).add(boundary.edge.owner(), boundary.time_ns..NEVER, step);
            self.index.keep_latest(MAX_STARTS);
            if self.hold.is_some() {
                self.begun
                    .push((Turn::Begins(step, boundary.edge.owner()), boundary.time_ns));
            }
        } else if boundary.edge != Edge::Between {
            self.index.end(boundary.edge.owner(), boundary.time_ns);
            if let Some(tid) = boundary.edge.owner().filter(|_| self.hold.is_some()) {
                let latest_ns = self.begun.last().map_or(0, |it| it.1);
                self.begun
                    .push((Turn::Ends(tid), boundary.time_ns.max(latest_ns)));
            }
        }
    }
}
