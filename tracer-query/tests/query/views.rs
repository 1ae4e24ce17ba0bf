//! The views and the primitives under them, against answers worked out another way.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tracer_store::Table;

use crate::fixture::{EPOCH, Fixture, With, copy, kernel, op, source, step};

#[test]
fn busy_time_is_a_union_clipped_to_what_cupti_covered() {
    let trace = Fixture::new();
    trace.add(
        Table::Sources,
        [source("ops", 0, 5000), source("cupti", 100, 1100)],
    );
    let devices = [0, 1].map(|device| json!({"device": device, "name": "Card"}));
    trace.add(Table::Devices, devices);
    let kernels = [
        (1000, 500),
        (50, 100),
        (200, 100),
        (250, 100),
        (260, 10),
        (2000, 9),
    ];
    trace.add(
        Table::Kernels,
        kernels.map(|(at, ns)| kernel(at, "k", at, ns)),
    );
    trace.add(Table::Copies, [copy(1, "HtoD", 340, 60)]);
    trace.add_to(1, Table::Kernels, [kernel(2, "unwatched", 500, 10)]);
    assert_eq!(
        trace.lines("SELECT * FROM gpu_busy ORDER BY rank, device"),
        ["0,0,Card,350,1000,0.35", "0,1,Card,0,1000,0.0"]
    );
}

/// Enough rows that the groups, which all overlap, cannot stay in memory together.
#[test]
fn busy_intervals_do_not_depend_on_the_order_of_rows() {
    const SPAN: usize = 6_000_000;
    let mut random = fastrand::Rng::with_seed(1);
    let mut busy = [vec![false; SPAN], vec![false; SPAN]];
    let trace = Fixture::new();
    let kernels = (0..700_000).map(|id| {
        let (device, start, dur) = (
            random.usize(..2),
            random.usize(..SPAN - 30),
            random.usize(..30),
        );
        busy[device][start..start + dur].fill(true);
        kernel(id, "k", start as i64, dur as i64).with(json!({"device": device}))
    });
    trace.add(Table::Kernels, kernels);
    let expected = busy.map(|ticks| {
        let runs = ticks.chunk_by(|a, b| a == b).filter(|run| run[0]);
        let (count, total) = runs.fold((0, 0), |(n, sum), run| (n + 1, sum + run.len()));
        format!("{count},{total}")
    });
    let query = "SELECT count(*), sum(dur_ns) FROM busy_intervals GROUP BY device ORDER BY device";
    assert_eq!(trace.lines(query), expected);
}

#[test]
fn self_time_leaves_out_children_and_unknown_ends() {
    let trace = Fixture::new();
    let under = |parent: i64| json!({"parent_id": parent});
    let ops = [
        op(2, "linear", 10, 100).with(under(1)),
        op(3, "mm", 20, 60).with(under(2)),
        op(4, "linear", 200, 0).with(json!({"dur_ns": null, "status": "lost"})),
        op(5, "mm", 210, 30).with(under(4)),
        op(6, "mm", 300, 5).with(under(99)),
        op(1, "mm", 0, 1000).with(json!({"kind": "annotation"})),
    ];
    trace.add(Table::Ops, ops);
    let by = |op: i64| json!({"op_id": op});
    let kernels = [
        kernel(7, "k", 0, 400).with(by(3)),
        kernel(8, "k", 0, 9).with(by(1)),
    ];
    trace.add(Table::Kernels, kernels);
    trace.add(Table::Copies, [copy(9, "HtoD", 0, 50).with(by(5))]);
    assert_eq!(
        trace.lines("SELECT * FROM op_totals ORDER BY name"),
        ["0,linear,2,100,40,,", "0,mm,3,95,95,450,"]
    );
}

#[test]
fn op_lookups_agree_with_a_map_however_ops_are_stored() {
    let mut random = fastrand::Rng::with_seed(2);
    let names: BTreeMap<i64, String> = (0..3000)
        .map(|_| {
            (
                random.i64(..).rem_euclid(5000),
                format!("op{}", random.u8(..40)),
            )
        })
        .collect();
    let mut ops: Vec<Value> = names.iter().map(|(&id, name)| op(id, name, 0, 1)).collect();
    for _ in 0..50 {
        ops.swap(random.usize(..names.len()), random.usize(..names.len()));
    }
    let mut trace = Fixture::new();
    trace.group_rows = 100;
    trace.add(Table::Ops, ops);
    let expected = (0..5100).map(|id| names.get(&id).cloned().unwrap_or_default());
    assert_eq!(
        trace.lines("SELECT op_name(value) FROM range(5100) ORDER BY value"),
        expected.collect::<Vec<_>>()
    );
    let id = names.keys().next().unwrap();
    let constants = format!("SELECT op_kind({id}), op_status({id}), op_name(NULL) FROM range(2)");
    assert_eq!(trace.lines(&constants), ["op,ok,", "op,ok,"]);
}

#[test]
fn overlap_is_never_negative_and_null_when_unknown() {
    let query = format!(
        "SELECT overlap_ns({EPOCH}, 10, {EPOCH} + 7, 10), overlap_ns(0, 10, 20, 5),
                overlap_ns(0, 10, 2, 3), overlap_ns(0, NULL, 2, 3)"
    );
    assert_eq!(Fixture::new().lines(&query), ["3,0,3,"]);
}

#[test]
fn step_times_are_exact_for_each_rank() {
    let trace = Fixture::new();
    trace.add(Table::Steps, [50, 10, 40, 20].map(|ns| step(ns, 0, ns)));
    trace.add(
        Table::Steps,
        [step(4, 0, 900).with(json!({"source": "scaler"}))],
    );
    trace.add_to(1, Table::Steps, [step(0, 0, 7)]);
    assert_eq!(
        trace.lines("SELECT * FROM step_times ORDER BY rank"),
        [
            "0,5,\"optimizer, scaler\",10,20.0,40.0,50.0,900,5,729.99915,866.0",
            "1,1,optimizer,7,7.0,7.0,7.0,7,1,7.0,7.0"
        ]
    );
}

#[test]
fn the_manuals_recipes_run() {
    let trace = Fixture::new();
    trace.add(Table::Ops, [op(1, "aten::mm", 0, 10)]);
    trace.add(
        Table::Kernels,
        [kernel(2, "k", 5, 10).with(json!({"op_id": 1}))],
    );
    let blocks = include_str!("../../../docs/querying.md").split("```sql\n");
    let recipes: Vec<_> = blocks.skip(1).filter_map(|b| b.split_once("```")).collect();
    assert!(!recipes.is_empty());
    for (recipe, _) in recipes {
        assert!(trace.json(recipe).is_array());
    }
}
