//! Groups the kernels that graphs replay, by graph and position.
//!
//! A file may name neither the graph nor the node. Launches that ran the same kernels are then one
//! graph, and a kernel's position is its place in the order of starts.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use anyhow::Result;
use datafusion::arrow::array::RecordBatch;
use rustc_hash::FxHashMap;
use tracer_store::Table;
use tracer_store::rows::{Label, Origin};

use super::sites::Sites;
use crate::parts::known;
use crate::passes::names::{Name, Names};
use crate::passes::pace::Paces;
use crate::passes::pass::Pass;
use crate::passes::rank::Rank;
use crate::passes::rows::{Layout, Rows};

pub(in crate::passes) static PASS: Pass = Pass {
    reads: &[
        (Table::Kernels, "start_ns"),
        (Table::Ops, "start_ns"),
        (Table::Sites, "id"),
    ],
    makes: &[Layout::view(
        "graph_kernels",
        "graph position name op_name model layer source_line calls total_ns min_ns max_ns graph_id",
    )],
    run,
};

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Graph {
    Id(i64),
    /// A hash of its kernels, in any order.
    Contents(u64),
}

/// `node` is its id, or else its place in a launch. Two kernels share one where the job has changed
/// the graph, or where branches start in another order.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Slot {
    graph: Graph,
    node: i64,
    name: Name,
}

#[derive(Clone, Copy)]
struct Runs {
    first_ns: i64,
    calls: i64,
    total_ns: i64,
    min_ns: i64,
    max_ns: i64,
    /// The id and the name of the op that was captured.
    op: Option<(i64, Name)>,
}

/// A kernel without the id of its node.
struct Unplaced {
    start_ns: i64,
    dur_ns: i64,
    name: Name,
    /// A hash of its name and grid.
    shape: u64,
}

#[derive(Default)]
struct Slots(FxHashMap<Slot, Runs>);

impl Slots {
    fn add(&mut self, slot: Slot, start_ns: i64, ns: i64, op: Option<(i64, Name)>) {
        let runs = self.0.entry(slot).or_insert(Runs {
            first_ns: start_ns,
            calls: 0,
            total_ns: 0,
            min_ns: ns,
            max_ns: ns,
            op,
        });
        runs.first_ns = runs.first_ns.min(start_ns);
        runs.calls += 1;
        runs.total_ns += ns;
        (runs.min_ns, runs.max_ns) = (runs.min_ns.min(ns), runs.max_ns.max(ns));
        runs.op = runs.op.filter(|_| runs.op == op);
    }

    fn add_launch(&mut self, graph_id: Option<i64>, mut kernels: Vec<Unplaced>) {
        kernels.sort_by_key(|it| it.start_ns);
        let contents = kernels.iter().map(|it| it.shape).fold(0, u64::wrapping_add);
        let graph = graph_id.map_or(Graph::Contents(contents), Graph::Id);
        for (node, it) in (0..).zip(kernels) {
            let name = it.name;
            self.add(Slot { graph, node, name }, it.start_ns, it.dur_ns, None);
        }
    }
}

fn run(rank: &Rank, _: &Paces) -> Result<Vec<RecordBatch>> {
    let mut names = Names::default();
    let Slots(slots) = read(rank, &mut names)?;
    let (sites, mut graphs) = (
        Sites::read(rank)?,
        FxHashMap::<Graph, BTreeMap<_, _>>::default(),
    );
    let site_ids = site_ids(rank, slots.values().filter_map(|it| Some(it.op?.0)))?;
    for (slot, runs) in slots {
        graphs.entry(slot.graph).or_default().insert(slot, runs);
    }
    let mut graphs = Vec::from_iter(graphs);
    graphs.sort_by_cached_key(|(graph, all)| (all.values().map(|it| it.first_ns).min(), *graph));

    let mut rows = Rows::new(&PASS.makes[0]);
    for (number, (graph, slots)) in (0_i64..).zip(graphs) {
        let (mut position, mut last_node) = (-1, None);
        for (slot, it) in slots {
            position += i64::from(last_node.replace(slot.node) != Some(slot.node));
            let site = it.op.and_then(|(id, _)| sites.find(site_ids[&id]));
            let site = site.map(|it| sites.get(it));
            let layer = site.and_then(|it| Some(&sites.layers[it.calls.last()?.0]));
            rows.integers([number, position])
                .text(names.text(slot.name))
                .text(it.op.map(|(_, name)| names.text(name)))
                .text(layer.map(|it| &*it.model))
                .text(layer.map(|it| &*it.name))
                .text(site.and_then(|it| it.line.as_deref()))
                .integers([it.calls, it.total_ns, it.min_ns, it.max_ns])
                .integers([match graph {
                    Graph::Id(id) => Some(id),
                    Graph::Contents(_) => None,
                }]);
        }
    }
    Ok(vec![rows.finish(rank.rank)?])
}

fn read(rank: &Rank, names: &mut Names) -> Result<Slots> {
    #[rustfmt::skip]
    const NUMBERS: [&str; 9] = [
        "graph_id", "graph_node_id", "graph_op_id", "correlation_id", "start_ns", "dur_ns",
        "grid_x", "grid_y", "grid_z",
    ];
    const TEXTS: [&str; 3] = ["origin", "name", "op_name"];
    let (mut slots, mut launches) = (Slots::default(), FxHashMap::<_, Vec<_>>::default());
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    rank.scan(Table::Kernels, &[&NUMBERS[..], &TEXTS].concat(), |it| {
        let [graphs, nodes, ops, calls, starts, durations, grid @ ..] =
            NUMBERS.map(|name| it.integers(name));
        let [origins, texts, op_names] = TEXTS.map(|name| it.text(name));
        let (name_of, op_name_of) = (names.numbers(&texts), names.numbers(&op_names));
        for row in (0..it.len()).filter(|&row| origins.get(row) == Origin::Graph.text()) {
            let (start_ns, dur_ns) = (starts.value(row), durations.value(row));
            let (graph_id, name) = (known(&graphs, row), name_of[texts.key(row)]);
            if let Some((graph, node)) = graph_id.map(Graph::Id).zip(known(&nodes, row)) {
                let op_name = op_names.has(row).then(|| op_name_of[op_names.key(row)]);
                let op = known(&ops, row).zip(op_name);
                slots.add(Slot { graph, node, name }, start_ns, dur_ns, op);
            } else if let Some(call) = known(&calls, row) {
                let shape = hasher.hash_one((name, grid.each_ref().map(|it| known(it, row))));
                launches
                    .entry((call, graph_id))
                    .or_default()
                    .push(Unplaced {
                        start_ns,
                        dur_ns,
                        name,
                        shape,
                    });
            }
        }
    })?;
    for ((_, graph_id), kernels) in launches {
        slots.add_launch(graph_id, kernels);
    }
    Ok(slots)
}

/// The id of the site of each of `ops`.
fn site_ids(rank: &Rank, ops: impl Iterator<Item = i64>) -> Result<FxHashMap<i64, Option<i64>>> {
    let mut found: FxHashMap<_, _> = ops.map(|id| (id, None)).collect();
    if !found.is_empty() {
        rank.scan(Table::Ops, &["id", "site_id"], |it| {
            let (ids, sites) = (it.integers("id"), it.integers("site_id"));
            for row in 0..it.len() {
                if let Some(site) = found.get_mut(&ids.value(row)) {
                    *site = known(&sites, row);
                }
            }
        })?;
    }
    Ok(found)
}
