//! Repairs work whose end was stamped too late, as ROCm's tracer sometimes does.
//!
//! A stream runs one piece after another. So one that seems to last through a whole series of later
//! launches on its own stream had ended when the first of them began.

use std::collections::VecDeque;

use tracer_store::rows::Origin;

use crate::parsed::Work;

/// How many later pieces are looked at, on all streams.
pub const LOOKAHEAD: usize = 256;
/// A dependent launch overlaps only its neighbour, and only briefly.
const LEAST_INSIDE: usize = 8;
const LEAST_EXCESS_NS: i64 = 1_000_000;

/// `later` is in order of launch. Returns whether `work` was repaired.
pub fn repair(work: &mut Work, later: &VecDeque<Work>) -> bool {
    let own = work.placement;
    // The branches of a graph run side by side, and may all be shown on one stream.
    let is_in_graph = own.graph_id != 0 || work.origin() == Origin::Graph;
    if own.end_ns - own.start_ns < LEAST_EXCESS_NS || is_in_graph {
        return false;
    }
    let later = later.iter().map(|it| it.placement);
    let next = later.filter(|it| (it.device, it.stream) == (own.device, own.stream));
    let next: Vec<_> = next.take(LEAST_INSIDE).collect();
    let is_overlong = next.len() == LEAST_INSIDE
        && next[0].correlation_id != own.correlation_id
        && (own.start_ns..own.end_ns - LEAST_EXCESS_NS).contains(&next[0].start_ns)
        && next.windows(2).all(|it| it[0].end_ns <= it[1].start_ns)
        && next[LEAST_INSIDE - 1].end_ns <= own.end_ns;
    if is_overlong {
        work.placement.end_ns = next[0].start_ns;
    }
    is_overlong
}
