//! Profiles of vLLM and SGLang, which mark their own steps.

use serde_json::{Value, json};

use crate::exports::assert_survives_export;
use crate::imported::{import, import_events};
use crate::inputs::{With, launch, launched, span, step};
use crate::samples;

/// A range of 1 ms, whose kernel ends 2 ms after it began.
fn served(name: &str, tid: i64, ts: i64) -> [Value; 4] {
    let (id, thread) = (ts as usize, || json!({"tid": tid}));
    [
        span("user_annotation", name, ts, 1000).with(thread()),
        span("cpu_op", "aten::mm", ts + 10, 900).with(thread()),
        launch(ts + 800, 5, id).with(thread()),
        launched("gemm", ts + 1800, 200, id),
    ]
}

#[test]
fn a_servers_own_ranges_are_its_steps_even_beside_the_profilers() {
    let vllm = [
        "execute_context_1(40)_generation_0(0)",
        "execute_context_0(0)_generation_1(1)",
    ];
    for [prefill, decode] in [vllm, ["step[EXTEND bs=1 toks=40]", "step[DECODE bs=1]"]] {
        let ranges = [
            (prefill, 1000),
            (decode, 3500),
            (decode, 6000),
            (prefill, 50_000),
        ];
        let mut events = Vec::from_iter(ranges.iter().flat_map(|it| served(it.0, 9, it.1)));
        events.insert(0, step(7, 1000, 5000));
        events.push(step(8, 6000, 46_000));
        let trace = import_events(&events);
        assert_eq!(
            trace.table("SELECT step, tid, phase FROM steps ORDER BY 1"),
            json!([
                [0, 9, "prefill"],
                [1, 9, "decode"],
                [2, 9, "decode"],
                [3, 9, "prefill"]
            ])
        );
        assert_eq!(
            trace.table("SELECT phase, max_ns, between_ns, waiting_ns FROM serving ORDER BY 1"),
            json!([
                ["decode", 2_000_000, 1_000_000, 0],
                ["prefill", 2_000_000, 0, 42_000_000]
            ])
        );
        assert_survives_export(&trace);
    }
}

#[test]
fn the_rows_of_steps_that_overlap_keep_their_own_steps_through_an_export() {
    let name = "step[DECODE bs=1]";
    let trace = import_events(&[served(name, 1, 1000), served(name, 2, 1300)].concat());
    assert_eq!(
        trace.table(
            "SELECT c.tid, k.step FROM kernels k JOIN runtime_calls c ON c.id = call_id ORDER BY 1"
        ),
        json!([[1, 0], [2, 1]])
    );
    assert_survives_export(&trace);
}

#[test]
fn a_real_decode_step_lasts_until_its_graph_has_run() {
    let Some(real) = samples::folder("real") else {
        return;
    };
    let trace = import(real.join("rocm-vllm-decode-graph.json.gz"));
    assert_eq!(
        trace.row("SELECT tid, phase FROM steps"),
        json!([851, "decode"])
    );
    let end = "SELECT max(start_ns + dur_ns) FROM gpu_work WHERE step = 0";
    let longest =
        format!("SELECT max_ns > dur_ns AND max_ns <= ({end}) - start_ns FROM serving, steps");
    assert_eq!(trace.value(&longest), true);
}
