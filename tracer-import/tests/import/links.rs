//! Which span is whose parent, which op made a call, and which call launched a kernel.

use serde_json::json;

use crate::imported::import_events;
use crate::inputs::{With, kernel, span};

#[test]
fn an_external_id_decides_only_where_times_allow_it() {
    let id = |id| json!({"External id": id});
    let trace = import_events(&[
        span("cpu_op", "first", 10, 10).args(id(1)),
        span("cpu_op", "second", 20, 10).args(id(2)),
        span("cuda_runtime", "on the edge", 20, 0).args(id(1)),
        span("cuda_runtime", "stale", 25, 1).args(id(1)),
    ]);
    assert_eq!(
        trace.pairs("SELECT c.name, o.name FROM runtime_calls c JOIN ops o ON o.id = c.op_id"),
        json!({"on the edge": "first", "stale": "second"})
    );
}

#[test]
fn ids_that_repeat_are_zero_or_are_wide_find_the_right_call() {
    let launches = [
        ("a", 5),
        ("b", 5),
        ("wide", 5 + (1_i64 << 32)),
        ("zero 1", 0),
        ("zero 2", 0),
    ];
    let mut events = Vec::new();
    for ((name, id), ts) in launches.into_iter().zip((100..).step_by(100)) {
        let pair = [span("cuda_runtime", name, ts, 5), kernel(name, ts + 20, 10)];
        events.extend(pair.map(|it| it.args(json!({"correlation": id}))));
    }
    events.push(span("cuda_driver", "cuLaunchKernel", 101, 2).args(json!({"correlation": 5})));
    let trace = import_events(&events);
    assert_eq!(
        trace.pairs(
            "SELECT k.name, c.name FROM kernels k LEFT JOIN runtime_calls c ON c.id = k.call_id"
        ),
        json!({"a": "a", "b": "b", "wide": "wide", "zero 1": null, "zero 2": null})
    );
    assert_eq!(trace.count("runtime_calls"), 5);
}

#[test]
fn spans_that_cross_nest_deeply_or_never_end_are_all_kept() {
    let deep = (0..3000).map(|n| span("python_function", "f", 1000 + n, 10_000 - 2 * n));
    let begin = |name, ts| span("cpu_op", name, ts, 0).with(json!({"ph": "B", "tid": 2}));
    let trace = import_events(&Vec::from_iter(deep.chain([
        span("cpu_op", "a", 10, 10),
        span("cpu_op", "b", 15, 10),
        span("cpu_op", "c", 16, 0),
        begin("x", 1),
        begin("y", 2),
        json!({"ph": "E", "pid": 1, "tid": 2, "ts": 5}),
    ])));
    let deep = trace.row("SELECT count(*), count(parent_id) FROM ops WHERE name = 'f'");
    assert_eq!(deep, json!([3000, 2999]));
    assert_eq!(
        trace.table(
            "SELECT s.name, p.name, s.dur_ns, s.status FROM ops s
             LEFT JOIN ops p ON p.id = s.parent_id WHERE s.name <> 'f' ORDER BY 1"
        ),
        json!([
            ["a", null, 10_000, "ok"],
            ["b", null, 10_000, "ok"],
            ["c", "b", 0, "ok"],
            ["x", null, null, "open"],
            ["y", "x", 3000, "ok"],
        ])
    );
}
