//! The Chrome export's content. `tests/test_perfetto_edge_cases.py` checks that a viewer takes it.

use std::fs;

use serde_json::{Value, json};
use tracer_export::ExportStats;
use tracer_store::Table;

use crate::fixture::{EPOCH, Fixture, With, call, copy, export_chrome, kernel, op, step};

fn export(trace: &Fixture) -> (Value, ExportStats) {
    let mut out = Vec::new();
    let stats = export_chrome(&trace.open(), &mut out).unwrap();
    (serde_json::from_slice(&out).unwrap(), stats)
}

fn events<'a>(file: &'a Value, phase: &str) -> Vec<&'a Value> {
    let all = file["traceEvents"].as_array().unwrap();
    all.iter().filter(|event| event["ph"] == phase).collect()
}

#[test]
fn rows_are_spelt_as_kineto_spells_them() {
    let trace = Fixture::new();
    trace.add(Table::Steps, [step(3, 0, 9000)]);
    let annotation = op(1, "f", 1, 8000).with(json!({"kind": "annotation"}));
    trace.add(Table::Ops, [annotation, op(2, "aten::mm", 2, 7000)]);
    let calls = [
        call(3, "cudaLaunchKernel", 3, 1),
        call(4, "cuLaunchKernel", 4, 1),
    ];
    trace.add(Table::RuntimeCalls, calls);
    let details = json!({"op_id": 2, "call_id": 3, "correlation_id": 77, "step": 3,
                         "grid_x": 4, "grid_y": 2, "grid_z": 1, "registers": 32});
    trace.add(
        Table::Kernels,
        [kernel(5, "_Z5scalePfi", 1005, 7).with(details)],
    );
    let upload = copy(6, "HtoD", 2000, 2048).with(json!({"pageable": true}));
    trace.add(Table::Copies, [upload, copy(7, "memset", 5000, 0)]);

    let (file, stats) = export(&trace);
    let slices = events(&file, "X");
    let spelt: Vec<_> = slices
        .iter()
        .map(|e| json!([e["cat"], e["name"]]))
        .collect();
    assert_eq!(
        json!(spelt),
        json!([
            ["user_annotation", "ProfilerStep#3"],
            ["user_annotation", "f"],
            ["cpu_op", "aten::mm"],
            ["cuda_runtime", "cudaLaunchKernel"],
            ["cuda_driver", "cuLaunchKernel"],
            ["kernel", "scale(float*, int)"],
            ["gpu_memcpy", "Memcpy HtoD (Pageable -> Device)"],
            ["gpu_memset", "Memset (Device)"],
        ])
    );
    assert_eq!(file["baseTimeNanoseconds"], EPOCH);
    assert_eq!([&slices[5]["ts"], &slices[5]["dur"]], [1.005, 0.007]);
    let args = json!({"External id": 2, "correlation": 77, "device": 0, "stream": 7, "step": 3,
                      "grid": [4, 2, 1], "registers per thread": 32, "origin": "op"});
    assert_eq!(slices[5]["args"], args);
    let speeds = [6, 7].map(|at| slices[at]["args"]["memory bandwidth (GB/s)"].as_f64());
    assert_eq!(speeds, [Some(2.0), None]);
    assert_eq!([&slices[2]["pid"], &slices[2]["tid"]], [40, 41]);
    assert_eq!((stats.events, stats.arrows, stats.left_out), (8, 1, 0));
}

#[test]
fn the_metadata_says_what_is_missing() {
    let trace = Fixture::new();
    let note = json!({"source": "cupti", "note": "another \"profiler\""});
    let lost = json!({"source": "ops", "reason": "ring full", "count": 2});
    trace.add(Table::Sources, [note]);
    trace.add(Table::Losses, [lost.clone(), lost.clone()]);
    let (file, stats) = export(&trace);
    let metadata = &file["metadata"];
    assert_eq!(
        metadata["losses"],
        json!([lost.with(json!({"rank": 0, "count": 4}))])
    );
    assert_eq!(metadata["sources"][0]["note"], "another \"profiler\"");
    assert_eq!(metadata["complete"], true);
    assert_eq!(stats, ExportStats::default());
}

#[test]
fn impossible_times_are_counted_and_do_not_move_the_base() {
    let trace = Fixture::new();
    let times = [(-EPOCH, 5), (0, -1), (1, i64::MAX), (10, 5)];
    trace.add(Table::Kernels, times.map(|(at, ns)| kernel(1, "k", at, ns)));
    let (file, stats) = export(&trace);
    assert_eq!((stats.events, stats.left_out), (1, 3));
    assert_eq!(file["baseTimeNanoseconds"], EPOCH + 10);
}

#[test]
fn a_damaged_part_is_named() {
    let trace = Fixture::new();
    let part = trace.add(Table::Kernels, [kernel(1, "k", 0, 1)]);
    fs::write(&part, "cut short").unwrap();
    let error = export_chrome(&trace.open(), &mut Vec::new()).unwrap_err();
    assert!(
        error.to_string().contains(part.to_str().unwrap()),
        "{error}"
    );
}

#[test]
fn shapes_are_arguments_as_kineto_writes_them() {
    let trace = Fixture::new();
    let inputs = [
        json!({"input_shapes": "[[2, 3], []]", "input_dtypes": r#"["float", "Scalar"]"#, "flops": 12}),
        json!({}),
        json!({"input_shapes": "]},{"}),
    ];
    let ops = (1..)
        .zip(inputs)
        .map(|(id, inputs)| op(id, "aten::mm", id * 10, 5).with(inputs));
    trace.add(Table::Ops, ops);
    let (file, _) = export(&trace);
    let events = events(&file, "X").into_iter();
    let args: Vec<_> = events
        .filter(|event| event["cat"] == "cpu_op")
        .map(|event| &event["args"])
        .collect();
    assert_eq!(args[0]["Input Dims"], json!([[2, 3], []]));
    assert_eq!(args[0]["Input type"], json!(["float", "Scalar"]));
    assert_eq!(args[0]["flops"], 12);
    assert_eq!(args[1].get("Input Dims"), None);
    assert_eq!(args[2]["Input Dims"], "]},{");
}
