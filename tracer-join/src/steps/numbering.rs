//! Counts boundaries, and makes steps of them.

use rustc_hash::FxHashMap;
use tracer_store::event::Tid;
use tracer_store::rows::{StepPhase, StepRow, StepSource};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edge {
    /// One step ends, and the next starts.
    Between,
    /// A thread starts a request.
    Begins(Tid),
    Ends(Tid, Option<StepPhase>),
    /// The thread's request, or the step of all threads, is not whole and gets no row.
    Abandons(Option<Tid>),
}

impl Edge {
    pub fn starts_step(self) -> bool {
        matches!(self, Self::Between | Self::Begins(_))
    }

    pub fn owner(self) -> Option<Tid> {
        match self {
            Self::Between => None,
            Self::Begins(tid) | Self::Ends(tid, _) => Some(tid),
            Self::Abandons(owner) => owner,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Boundary {
    pub time_ns: i64,
    pub edge: Edge,
    pub source: StepSource,
    /// How many backward passes began before it.
    pub passes: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Numbering {
    pub first_start_ns: Option<i64>,
    /// The latest that started a step.
    pub last: Option<Boundary>,
    /// The number of the step that the next boundary starts.
    pub next: u32,
    /// The steps that are under way, by owner.
    pub open: FxHashMap<Option<Tid>, (u32, Boundary)>,
}

impl Numbering {
    /// Uses up a number for a step that gets no row.
    pub fn skip(&mut self, start_ns: i64) {
        self.first_start_ns.get_or_insert(start_ns);
        self.next = self.next.wrapping_add(1);
    }

    /// Adds the step that `boundary` ends to `whole`, and returns the number of the one it starts.
    pub fn count(&mut self, boundary: Boundary, whole: &mut Vec<StepRow>) -> Option<u32> {
        let (edge, tid) = (boundary.edge, boundary.edge.owner());
        let is_late = |last: Boundary| boundary.time_ns <= last.time_ns;
        if edge == Edge::Between && self.last.is_some_and(is_late) {
            return None;
        }
        let phase = match edge {
            Edge::Between => Some(None),
            Edge::Ends(_, phase) => Some(phase),
            Edge::Begins(_) | Edge::Abandons(_) => None,
        };
        if let Some(((step, start), phase)) = self.open.remove(&tid).zip(phase) {
            whole.push(StepRow {
                step,
                start_ns: start.time_ns,
                dur_ns: (boundary.time_ns - start.time_ns).max(1),
                probed: true,
                source: boundary.source,
                microbatches: Some(boundary.passes - start.passes).filter(|&passes| passes > 0),
                tid,
                phase,
            });
        }
        let step = edge.starts_step().then_some(self.next)?;
        self.open.insert(tid, (step, boundary));
        self.last = Some(boundary);
        self.skip(boundary.time_ns);
        Some(step)
    }
}
