//! The analyses and a report's facts, on traces small enough to work out by hand.

use serde_json::json;
use tracer_report::Report;
use tracer_store::Table;

use crate::fixture::{EPOCH, Fixture, With, call, copy, kernel, op, source, step};

#[test]
fn operators_look_through_python_and_merge_an_only_namesake() {
    let trace = Fixture::new();
    let under = |parent: i64| json!({"parent_id": parent});
    let ops = [
        op(1, "forward", 0, 1000).with(json!({"kind": "annotation"})),
        op(2, "model.py(3)", 5, 900).with(json!({"kind": "python", "parent_id": 1})),
        op(3, "mm", 10, 100).with(json!({"parent_id": 2, "flops": 8000})),
        op(4, "sum", 200, 50).with(under(2)),
        op(5, "sum", 210, 30).with(under(4)),
        op(6, "lost", 300, 0).with(json!({"dur_ns": null, "status": "lost"})),
    ];
    trace.add(Table::Ops, ops.into_iter().rev());
    let by = |op: i64| json!({"op_id": op});
    trace.add(Table::RuntimeCalls, [call(7, "go", 20, 15).with(by(3))]);
    let kernels = [(400, 3), (9, 5), (2, 2)].map(|(ns, op)| kernel(ns, "k", 0, ns).with(by(op)));
    trace.add(Table::Kernels, kernels);
    let query = "SELECT name, calls, self_host_ns, total_host_ns, self_device_ns, total_device_ns,
                        CAST(flops_per_s / 1e9 AS INT) FROM operators ORDER BY name";
    let expected = [
        "forward,1,850,1000,2,411,",
        "lost,1,,,0,0,",
        "mm,1,85,100,400,400,20",
        "sum,1,50,50,9,9,",
    ];
    assert_eq!(trace.lines(query), expected);
}

#[test]
fn a_launch_finds_the_unfinished_work_of_its_own_stream() {
    let trace = Fixture::new();
    let work = [
        (0, 10, 7),
        (5, 40, 7),
        (8, 70, 7),
        (9, 12, 8),
        (200, 204, 7),
    ];
    let calls = work.map(|(at, ..)| call(at + 1, "launch", at, 1));
    trace.add(Table::RuntimeCalls, calls);
    let kernels = work.map(|(at, start, stream)| {
        kernel(start, "k", start, 30).with(json!({"call_id": at + 1, "stream": stream}))
    });
    trace.add(Table::Kernels, kernels);
    let latencies = trace.lines("SELECT * FROM launch_latency");
    assert_eq!(latencies, ["0,0,5,22.8,3,10,35,62"]);
    let queues = trace.lines("SELECT * FROM queue_depth ORDER BY stream");
    assert_eq!(queues, ["0,0,7,4,0.75,2,0.5", "0,0,8,1,0.0,0,1.0"]);
}

#[test]
fn a_copy_to_pageable_memory_blocks() {
    let trace = Fixture::new();
    let inner = op(2, "aten::copy_", 1, 90).with(json!({"parent_id": 1}));
    trace.add(Table::Ops, [op(1, "aten::to", 0, 100), inner]);
    let links = json!({"class": "copy", "op_id": 2});
    let calls = [3, 4].map(|id| call(id, "cudaMemcpyAsync", 10 * id, id).with(links.clone()));
    trace.add(Table::RuntimeCalls, calls);
    let copies = [(3, true), (4, false)].map(|(id, pageable)| {
        copy(id, "DtoH", 0, 1024).with(json!({"call_id": id, "pageable": pageable}))
    });
    trace.add(Table::Copies, copies);
    let syncs = trace.lines("SELECT * FROM blocking_syncs");
    assert_eq!(syncs, ["0,aten::copy_,aten::to,cudaMemcpyAsync,1,3,3"]);
    let rates = trace.json("SELECT bytes_per_s FROM copy_bandwidth WHERE pageable");
    assert_eq!(rates, json!([{"bytes_per_s": 4e9}]));
}

#[test]
fn what_a_capture_did_not_watch_is_unknown() {
    let trace = Fixture::new();
    let unprobed = |it: i64| step(it, 100 * it, 100).with(json!({"probed": false}));
    trace.add(Table::Steps, [step(0, 0, 100), unprobed(1), unprobed(2)]);
    trace.add(Table::Ops, [op(1, "mm", 10, 30)]);
    let killed = source("cupti", 0, 0).with(json!({"end_ns": null}));
    trace.add(Table::Sources, [killed]);
    let kernels = [kernel(2, "k", 20, 50), kernel(3, "k", 150, 10)];
    trace.add(Table::Kernels, kernels);
    let query = "SELECT span_ns, idle_ns, starved_ns, ops_ns, sync_ns FROM step_breakdown
                 ORDER BY step";
    assert_eq!(trace.lines(query), ["100,50,,30,", "50,50,,,", ",,,,"]);
}

#[test]
fn a_report_is_bounded_and_says_what_it_left_out() {
    let trace = Fixture::new();
    let report = Report::of(&trace.open()).unwrap();
    assert_eq!(
        (report.steps, report.host, report.device),
        (None, None, None)
    );

    trace.add(Table::Steps, (0..1500).map(|it| step(it, 10 * it, 10)));
    let kernels = (1..=250).map(|ns| kernel(ns, &format!("k{ns}"), 0, ns));
    trace.add(Table::Kernels, kernels);
    let events = (0..5000_i64).map(|at| {
        json!({"device": 0, "time_ns": EPOCH + 977 * at, "bytes": 1, "step": at,
               "allocated_bytes": 9000 - (at - 3001).abs()})
    });
    trace.add(Table::Memory, events);
    let report = Report::of(&trace.open()).unwrap();
    assert_eq!(
        (report.kernels.rows.len(), report.kernels.left_out),
        (200, 50)
    );
    assert_eq!(report.kernels.rows[0].name, "k250");
    assert_eq!(report.categories[0].calls, 250);
    assert_eq!(report.step_series.len(), 500);
    assert_eq!(report.step_series[499].last_step, 1499);
    let peak = &report.memory_peaks.rows[0];
    assert_eq!(
        (peak.peak_allocated_bytes, peak.step),
        (Some(9000), Some(3001))
    );
    assert_eq!(peak.allocations, 5000);
    let points = &report.memory_timelines[0].points;
    assert!((200..=400).contains(&points.len()));
    assert!(points.iter().any(|it| it.allocated_bytes == Some(9000)));
}

#[test]
fn names_tell_a_kernels_kind() {
    let cases = [
        ("ampere_sgemm_128x64_tn", "compute,matmul,false"),
        ("volta_fp16_s884gemm_fp16_128x128", "compute,matmul,true"),
        ("nvjet_tst_128x256_64x4_2x1_v_bz", "compute,matmul,true"),
        ("sm80_xmma_fprop_f32_ffma", "compute,convolution,false"),
        ("Cijk_Alik_Bljk_MT64x16_MI16x16x1", "compute,matmul,true"),
        ("void flash_fwd_kernel<64>(P)", "compute,attention,true"),
        ("triton_tem_fused_mm_0", "compute,matmul,"),
        ("triton_poi_fused_addmm_1", "compute,elementwise,false"),
        ("mine(ncclComm*)", "compute,other,"),
        ("rcclGenericKernel", "communication,communication,false"),
        ("hcom_allReduce__1", "communication,communication,false"),
        ("MemcpyD2D", "memory,memory,false"),
    ];
    let trace = Fixture::new();
    let kernels = cases.iter().zip(1..).map(|(it, id)| kernel(id, it.0, 0, 1));
    trace.add(Table::Kernels, kernels);
    let query = "SELECT kernel_type(name), kernel_category(name), uses_tensor_cores(name)
                 FROM kernels ORDER BY id";
    assert_eq!(trace.lines(query), cases.map(|it| it.1));
}

#[test]
fn the_manual_lists_every_view_and_its_examples_run() {
    let manual = concat!(
        include_str!("../../../docs/analyses.md"),
        include_str!("../../../docs/distributed.md"),
        include_str!("../../../docs/idle.md"),
        include_str!("../../../docs/stacks.md"),
    );
    let trace = Fixture::new();
    for line in trace.lines("SHOW TABLES") {
        if let Some(view) = line.strip_suffix(",VIEW") {
            assert!(manual.contains(&format!("| `{view}` |")), "{view}");
        }
    }
    for block in manual.split("```sql\n").skip(1) {
        assert!(trace.json(block.split_once("```").unwrap().0).is_array());
    }
}
