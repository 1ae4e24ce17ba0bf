//! A rank's kernels, grouped by device, name, op and launch geometry.

use anyhow::Result;
use rustc_hash::FxHashMap;
use tracer_store::Table;

use super::names::Names;
use super::op_tree::OpTree;
use super::rank::{Rank, span};
use super::roofline::Piece;
use super::rows::{Layout, Rows};
use crate::parts::known;

pub(super) const GROUPS: Layout = Layout::table(
    "kernel_groups",
    "name op device grid_x grid_y grid_z block_x block_y block_z registers shared_memory
              calls short_calls total_ns min_ns max_ns",
);

#[rustfmt::skip]
const LAUNCH: [&str; 9] = [
    "device", "grid_x", "grid_y", "grid_z", "block_x", "block_y", "block_z", "registers",
    "shared_memory",
];

/// About what it costs the host to dispatch and launch a kernel.
const SHORT_NS: i64 = 10_000;
const UNKNOWN: i64 = i64::MIN;

struct Runs {
    calls: i64,
    short_calls: i64,
    total_ns: i64,
    min_ns: i64,
    max_ns: i64,
}

/// Also credits each kernel to its op in `tree`.
pub(super) fn read(rank: &Rank, tree: &mut OpTree, names: &mut Names) -> Result<Rows> {
    let mut groups = FxHashMap::default();
    let mut wanted = [
        &LAUNCH[..],
        &["name", "op_name", "op_id", "graph_op_id", "dur_ns"],
    ]
    .concat();
    let mut all_steps = Vec::new();
    if !tree.roofline.is_empty() {
        wanted.extend(["step", "start_ns"]);
        all_steps = rank.steps_in_order()?;
    }
    rank.scan(Table::Kernels, &wanted, |columns| {
        let launches = LAUNCH.map(|name| columns.integers(name));
        let (ops, durations) = (columns.integers("op_id"), columns.integers("dur_ns"));
        let graph_ops = columns.integers("graph_op_id");
        let (steps, starts) = (columns.integers("step"), columns.integers("start_ns"));
        let (texts, inferred) = (columns.text("name"), columns.text("op_name"));
        let (name_of, inferred_of) = (names.numbers(&texts), names.numbers(&inferred));
        for row in 0..columns.len() {
            let ns = durations.value(row);
            let piece = Piece {
                place: tree.find(known(&ops, row)),
                step: known(&steps, row),
                device: launches[0].value(row),
                ns,
            };
            let is_sampled = piece.place.is_none_or(|it| !tree.group(it).lacks_shapes());
            (tree.roofline).add_kernel(&piece, name_of[texts.key(row)], is_sampled, names);
            if let (None, Some(start)) = (piece.step, known(&starts, row)) {
                tree.roofline.add_earlier(span(start, ns), &all_steps);
            }
            if let Some(op) = piece.place {
                tree.add_work(op, ns);
            }
            let op = match piece.place.filter(|_| known(&graph_ops, row).is_none()) {
                Some(op) => Some(tree.group(op).name),
                None => inferred.has(row).then(|| inferred_of[inferred.key(row)]),
            };
            let mut launch = [UNKNOWN; LAUNCH.len()];
            for at in 0..LAUNCH.len() {
                launch[at] = known(&launches[at], row).unwrap_or(UNKNOWN);
            }
            let runs = groups.entry((name_of[texts.key(row)], op, launch));
            let runs = runs.or_insert(Runs {
                calls: 0,
                short_calls: 0,
                total_ns: 0,
                min_ns: ns,
                max_ns: ns,
            });
            runs.calls += 1;
            runs.short_calls += i64::from(ns < SHORT_NS);
            runs.total_ns += ns;
            runs.min_ns = runs.min_ns.min(ns);
            runs.max_ns = runs.max_ns.max(ns);
        }
    })?;
    let mut rows = Rows::new(&GROUPS);
    for ((name, op, launch), it) in groups {
        rows.text(names.text(name))
            .text(op.map(|op| names.text(op)))
            .integers(launch.map(|value| (value != UNKNOWN).then_some(value)))
            .integers([it.calls, it.short_calls, it.total_ns, it.min_ns, it.max_ns]);
    }
    Ok(rows)
}
