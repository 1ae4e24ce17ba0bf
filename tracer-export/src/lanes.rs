//! Spreads the slices of one thread or stream over lanes.
//!
//! Viewers drop a slice that overlaps another on its track without nesting in it. Rather than bend
//! its times, such a slice takes another lane. Invariant: each lane's stack is properly nested.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::slices::Role;

/// Perfetto garbles or drops slices that are a few hundred deep.
const MAX_DEPTH: usize = 200;
/// Each of these is tried for each slice. The lanes after them take one slice at a time.
const NESTING_LANES: usize = 32;

#[derive(Default)]
pub(crate) struct Lanes {
    /// For each lane, the slices that are still running, outermost first.
    stacks: Vec<Vec<Running>>,
    /// The other lanes, each with when it is free again.
    plain: BinaryHeap<Reverse<(i64, usize)>>,
}

struct Running {
    start_ns: i64,
    end_ns: Option<i64>,
    role: Role,
}

impl Lanes {
    /// The lane for a slice, from 0. Slices come in order of start; `None` is an end yet to come.
    pub(crate) fn place(&mut self, start_ns: i64, end_ns: Option<i64>, role: Role) -> usize {
        let slice = Running {
            start_ns,
            end_ns,
            role,
        };
        for stack in &mut self.stacks {
            while stack.pop_if(|top| top.is_over_at(start_ns)).is_some() {}
        }
        let fitting = || (0..self.stacks.len()).filter(|&lane| slice.fits(&self.stacks[lane]));
        let (found, first_spare) = match role {
            // Two clocks time a call and its op, so the call may start first. It must not take
            // the main lane then, or it would push the op out.
            Role::Leaf { op_id: Some(op) } => {
                let holds_op = |&lane: &usize| self.stacks[lane].iter().any(|s| s.is_span(op));
                let spare = || fitting().find(|&lane| lane > 0);
                (fitting().find(holds_op).or_else(spare), 1)
            }
            _ => (fitting().next(), 0),
        };
        let lane = found.unwrap_or(self.stacks.len().max(first_spare));
        if lane >= NESTING_LANES {
            return self.place_plainly(start_ns, end_ns);
        }
        if lane >= self.stacks.len() {
            self.stacks.resize_with(lane + 1, Vec::new);
        }
        self.stacks[lane].push(slice);
        lane
    }

    fn place_plainly(&mut self, start_ns: i64, end_ns: Option<i64>) -> usize {
        let is_free = self.plain.peek().is_some_and(|it| it.0.0 <= start_ns);
        let free = is_free.then(|| self.plain.pop()).flatten();
        let lane = free.map_or(NESTING_LANES + self.plain.len(), |it| it.0.1);
        let free_ns = end_ns.map_or(i64::MAX, |ns| ns.max(start_ns.saturating_add(1)));
        self.plain.push(Reverse((free_ns, lane)));
        lane
    }

    /// Whether the span `id` still ran when the latest slice here began.
    pub(crate) fn holds(&self, id: i64) -> bool {
        self.stacks.iter().flatten().any(|it| it.is_span(id))
    }
}

impl Running {
    fn is_span(&self, wanted: i64) -> bool {
        matches!(self.role, Role::Span { id } if id == wanted)
    }

    fn is_over_at(&self, now_ns: i64) -> bool {
        // An arrow finds its slice by time, so even an empty leaf has its start to itself.
        let is_reserved = matches!(self.role, Role::Leaf { .. }) && now_ns == self.start_ns;
        !is_reserved && self.end_ns.is_some_and(|end_ns| end_ns <= now_ns)
    }

    fn fits(&self, stack: &[Running]) -> bool {
        let Some(top) = stack.last() else {
            return true;
        };
        let is_inside = match (self.end_ns, top.end_ns) {
            (Some(end_ns), Some(top_end_ns)) => end_ns <= top_end_ns,
            (None, Some(_)) => false,
            // At equal starts, Perfetto takes a finished slice for the outer one.
            (Some(_), None) => self.start_ns > top.start_ns,
            (None, None) => true,
        };
        is_inside && matches!(top.role, Role::Span { .. }) && stack.len() < MAX_DEPTH
    }
}
