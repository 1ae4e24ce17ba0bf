//! The kernels that graphs replay.

use serde_json::json;
use tracer_store::Table;

use crate::fixture::{Fixture, With, kernel, op};

const ROWS: &str =
    "SELECT graph, position, name, op_name, calls, total_ns FROM graph_kernels ORDER BY 1, 2, 3";

#[test]
fn a_node_keeps_its_position_and_its_op_whenever_it_runs() {
    let trace = Fixture::new();
    let ops = [op(1, "aten::mm", 0, 5), op(2, "replay", 90, 200)];
    trace.add(Table::Ops, ops);
    let node = |id: i64, start, ns| {
        let row = kernel(start, "gemm", start, ns).with(json!({
            "origin": "graph", "graph_id": 4, "graph_node_id": id, "op_id": 2, "op_name": "replay"
        }));
        match id {
            70 => row.with(json!({"graph_op_id": 1, "op_name": "aten::mm"})),
            _ => row,
        }
    };
    let runs = [(70, 100, 1), (72, 110, 20), (72, 200, 20), (70, 210, 1)];
    trace.add(Table::Kernels, runs.map(|(id, at, ns)| node(id, at, ns)));
    assert_eq!(
        trace.lines(ROWS),
        ["0,0,gemm,aten::mm,2,2", "0,1,gemm,,2,40"]
    );
    assert_eq!(
        trace.lines("SELECT name, gpu_ns, inferred_gpu_ns FROM op_totals ORDER BY 1"),
        ["aten::mm,2,2", "replay,40,"]
    );
}

#[test]
fn launches_without_ids_are_one_graph_if_they_ran_the_same_kernels() {
    let trace = Fixture::new();
    let launches = [["a", "b"], ["a", "c"], ["a", "b"]];
    let kernels = (1_i64..).zip(launches).flat_map(|(call, names)| {
        [1, 0].map(|place| {
            let start = 100 * call + 10 * place;
            let row = kernel(start, names[place as usize], start, call);
            row.with(json!({"origin": "graph", "correlation_id": call}))
        })
    });
    trace.add(Table::Kernels, kernels.chain([kernel(1, "eager", 0, 9)]));
    assert_eq!(
        trace.lines(ROWS),
        ["0,0,a,,2,4", "0,1,b,,2,4", "1,0,a,,1,2", "1,1,c,,1,2"]
    );
}
