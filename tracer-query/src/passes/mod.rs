//! Tables that are worked out by a pass over each rank's parts.
//!
//! In SQL these would be joins and windows over whole tables. A pass runs when a query first asks
//! for its rows, on the ranks that the query's filters leave. It stops when the query does, and its
//! results are kept for as long as the engine.

mod busy_intervals;
pub mod code;
mod collectives;
mod device;
pub mod flames;
mod growth;
mod host;
mod host_times;
mod idle;
mod ids;
mod intervals;
mod kernel_groups;
mod live_memory;
mod memory;
mod names;
mod op_tree;
mod pace;
mod pass;
pub mod path;
mod rank;
mod roofline;
mod rows;
mod runner;
mod sampled;
mod serving;
mod step_lookup;
mod step_paces;
pub mod step_parts;
mod work;

use std::sync::{Arc, Mutex};

pub use self::collectives::clock_offsets;
pub(crate) use self::pace::paced_steps;
use self::runner::{Runner, Scope};
use crate::lazy_table::LazyTable;
use crate::parts::Snapshot;

/// Every pass that SQL can read. A new one is added here.
static PASSES: &[Scope] = &[
    Scope::EachRank(&device::PASS),
    Scope::EachRank(&host::PASS),
    Scope::EachRank(&memory::PASS),
    Scope::EachRank(&step_paces::PASS),
    Scope::EachRank(&serving::PASS),
    Scope::EachRank(&idle::PIECES),
    Scope::EachRank(&idle::TOTALS),
    Scope::EachRank(&sampled::PASS),
    Scope::EachRank(&code::layers::PASS),
    Scope::EachRank(&code::graph_kernels::PASS),
    Scope::EachRank(&code::compilations::PASS),
    Scope::EachRank(&code::slow_steps::PASS),
    Scope::EachRank(&growth::PASS),
    Scope::EachRank(&live_memory::PASS),
    Scope::AllRanks(&collectives::EACH),
    Scope::AllRanks(&collectives::TOTALS),
    Scope::AllRanks(&collectives::HANGS),
];

/// Ranks are worked on by up to `threads` at once, as far as `memory` has room for them.
pub(crate) fn tables(
    trace: &Snapshot,
    threads: usize,
    memory: usize,
    turn: Option<Arc<Mutex<()>>>,
) -> Vec<(&'static str, LazyTable)> {
    let paces = Arc::default();
    let path = path::view::table(trace, &paces);
    let runner = |scope| Runner {
        trace: trace.clone(),
        paces: Arc::clone(&paces),
        scope,
        threads,
        memory,
        turn: turn.clone(),
        kept: Default::default(),
    };
    let tables = PASSES.iter().copied().map(runner).flat_map(Runner::tables);
    let streamed = ("busy_intervals", busy_intervals::table(trace));
    tables.chain([streamed, path]).collect()
}
