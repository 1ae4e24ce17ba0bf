//! What is particular to each profiler, in made-up files.

use serde_json::{Value, json};

use crate::checks::{assert_has, assert_lacks};
use crate::imported::{import, import_bytes, import_events};
use crate::inputs::{Scratch, With, process_name, span};

#[test]
fn xla_tracks_may_be_named_after_their_events() {
    let event = |pid, name, ts| json!({"ph": "X", "pid": pid, "tid": 3, "name": name, "ts": ts, "dur": 1, "args": {}});
    let details = json!({"correlation_id": "4", "kernel_details": "regs:8\ngrid:2,1,1"});
    let trace = import_events(&[
        event(9, "fusion", 0).args(json!({"correlation_id": "4"})),
        event(2, "fusion", 5).args(details),
        event(2, "derived", 5),
        process_name(2, "/device:GPU:6"),
        process_name(9, "/host:CPU"),
    ]);
    assert_eq!(
        trace.row(
            "SELECT device, grid_x, block_x, k.start_ns - c.start_ns, c.start_ns > 0, class
             FROM kernels k JOIN runtime_calls c ON c.id = k.call_id"
        ),
        json!([6, 2, null, 5000, true, "launch"])
    );
    assert_eq!(trace.losses(), json!({}));
}

#[test]
fn tensorflows_kernels_need_no_details() {
    let on_stream = |event: Value| event.with(json!({"pid": 1, "tid": 14}));
    let gemm =
        json!({"ph": "X", "name": "gemm", "ts": 5, "dur": 2, "args": {"correlation_id": "3"}});
    let trace = import_events(&[
        process_name(1, "/device:GPU:0"),
        on_stream(
            json!({"ph": "M", "name": "thread_name", "args": {"name": "Stream #14(Compute)"}}),
        ),
        on_stream(gemm),
    ]);
    assert_eq!(
        trace.row("SELECT name, dur_ns FROM kernels"),
        json!(["gemm", 2000])
    );
}

#[test]
fn ascend_tasks_are_sorted_by_type_and_reach_their_operator() {
    let task = |name, kind, dur: f64| {
        let args = json!({"Task Type": kind, "connection_id": 8});
        json!({"ph": "X", "name": name, "pid": 1024 + 3, "tid": 2, "ts": "90.5", "dur": dur, "args": args})
    };
    let host = |category, name, ts: &str, dur, tid| {
        span(category, name, 0, dur).with(json!({"ts": ts, "tid": tid}))
    };
    let shapes = json!({"Input Dims": "2,3;\r\n3,4", "Input type": "float;\r\nfloat"});
    let queued = json!({"correlation_id": 77});
    let call = host("", "Node@launch", "52", 1, 2).with(json!({"pid": 1024 + 32}));
    let mut events = vec![
        host("cpu_op", "aten::mm", "10", 20, 1).args(shapes),
        host("cpu_op", "aclnnMm", "12", 10, 1),
        host("enqueue", "Enqueue", "15", 1, 1).args(queued.clone()),
        host("dequeue", "Dequeue@aclnnMm", "50", 9, 2).args(queued),
        call.args(json!({"connection_id": 8})),
    ];
    events.extend(vec![task("MatMul", "AI_CORE", 1.0004); 5]);
    events.extend([
        task("EVENT_WAIT", "EVENT_WAIT_SQE", 50.0),
        task("random", "DSA_SQE", 1.0),
    ]);
    let run = Scratch::new();
    run.profile("ASCEND_PROFILER_OUTPUT/trace_view.json", &events);
    run.write("profiler_info_6.json", "{}");
    let trace = import(run.path());
    assert_eq!(
        trace.row(
            "SELECT k.rank, device, o.name, input_shapes, flops, count(*), sum(k.dur_ns)
             FROM kernels k JOIN ops o ON o.id = k.op_id GROUP BY ALL"
        ),
        json!([6, 3, "aten::mm", "[[2, 3], [3, 4]]", 48, 5, 5002])
    );
    assert_eq!(trace.losses(), json!({"event of unknown kind": 1}));
}

#[test]
fn each_process_of_an_nsys_export_is_a_rank_without_its_environment() {
    const EPOCH_NS: i64 = 10_i64.pow(18);
    let id = |pid: i64| 1 << 48 | pid << 24;
    let kernel = |pid, device| {
        let launch = json!({"streamId": 7, "correlationId": 1, "demangledName": 0});
        json!({"start": 50, "end": 60, "globalPid": id(pid), "deviceId": device}).with(launch)
    };
    let range = |start, pid, text| json!({"start": start, "end": 30, "globalTid": id(pid), "eventType": 59, "text": text});
    let tables = json!({
        "StringIds": [
            {"id": 0, "value": "gemm"},
            {"id": 1, "value": "cudaLaunchKernel_v7000"},
            {"id": 2, "value": "TOKEN=hunter2"},
        ],
        "TARGET_INFO_SESSION_START_TIME": [{"utcEpochNs": EPOCH_NS}],
        "META_DATA_CAPTURE": [{"name": "PROCESS_0:ENVIRONMENT_VARIABLE", "value": "TOKEN=hunter2"}],
        "CUPTI_ACTIVITY_KIND_KERNEL": [kernel(10, 1), kernel(11, 0)],
        "CUPTI_ACTIVITY_KIND_RUNTIME": [
            {"start": 20, "end": 25, "globalTid": id(10), "correlationId": 1, "nameId": 1},
        ],
        "NVTX_EVENTS": [
            range(-5, 10, "ProfilerStep#4, op_id = 1"),
            range(9, 10, "aten::mm, seq = 0, op_id = 2, sizes = [[2, 3], [3, 4]]"),
            range(9, 12, "a range of a loader"),
        ],
    });
    let trace = import(Scratch::new().database("odd name?.sqlite", tables));
    assert_eq!(
        trace.table(
            "SELECT k.rank, k.pid, k.start_ns, k.step, c.name, o.name, o.flops FROM kernels k
             LEFT JOIN runtime_calls c ON c.id = k.call_id LEFT JOIN ops o ON o.id = k.op_id
             ORDER BY 1"
        ),
        json!([
            [0, 11, EPOCH_NS + 50, null, null, null, null],
            [1, 10, EPOCH_NS + 50, 4, "cudaLaunchKernel", "aten::mm", 48],
        ])
    );
    assert_eq!(
        trace.losses(),
        json!({"event of a process without device work": 1})
    );
    assert_lacks(String::from_utf8(trace.export()).unwrap(), "hunter2");
}

#[test]
fn a_graph_that_nsys_traced_as_a_whole_is_not_idle_time() {
    let ids = json!({"globalPid": 1 << 24, "deviceId": 0, "streamId": 7, "graphId": 3});
    let launch = |n| json!({"start": 100 * n + 1, "end": 100 * n + 100}).with(ids.clone());
    let tables = json!({
        "StringIds": [{"id": 0, "value": ""}],
        "CUPTI_ACTIVITY_KIND_GRAPH_TRACE": Vec::from_iter((0..20).map(launch)),
    });
    let verdict = import(Scratch::new().database("a.sqlite", tables)).verdict();
    assert_eq!(verdict["bound"], "compute");
    assert_eq!(verdict["hottest_kernel"].get("command"), Some(&Value::Null));
    assert_has(&verdict["caveats"][0], "--cuda-graph-trace=node");
}

#[test]
fn rocprofv3s_members_may_come_in_any_order() {
    let record = |id, start, end, kind, operation| {
        let ids = json!({"kind": kind, "operation": operation, "correlation_id": {"internal": id}});
        ids.with(json!({"thread_id": 9, "start_timestamp": start, "end_timestamp": end}))
    };
    let (cpu, gpu) = (json!({"handle": 70}), json!({"handle": 71}));
    let dispatch = json!({"dispatch_info": {
        "agent_id": gpu, "queue_id": {"handle": 4}, "kernel_id": 16,
        "grid_size": {"x": 1024, "y": 1, "z": 1}, "workgroup_size": {"x": 256, "y": 1, "z": 1},
    }});
    let copy = json!({"src_agent_id": cpu, "dst_agent_id": gpu, "bytes": 64});
    let process = json!({
        "metadata": {"pid": 9},
        "agents": [{"id": cpu, "type": 1}, {"id": gpu, "type": 2, "product_name": "AMD MI300X"}],
        "counters": [],
        "strings": {
            "buffer_records": [
                {"kind": "any", "operations": []},
                {"kind": "any", "operations": ["hipMemcpy", "hipLaunchKernel"]},
                {"kind": "any", "operations": ["roctxMarkA", "roctxRangePushA"]},
            ],
            "marker_api": [{"key": 1, "value": "forward"}],
        },
        "kernel_symbols": [{"kernel_id": 16, "kernel_name": "_Z5scalePfi"}],
        "buffer_records": {
            "kernel_dispatch": [record(3, 1300, 1900, 0, 0).with(dispatch)],
            "hip_api": [record(2, 1100, 1150, 1, 0), record(3, 1200, 1250, 1, 1)],
            "hsa_api": [record(4, 1210, 1220, 0, 0)],
            "marker_api": [record(1, 1000, 2000, 2, 1)],
            "memory_copy": [record(2, 1110, 1140, 0, 0).with(copy)],
        },
    });
    let own_order = [
        "metadata",
        "agents",
        "counters",
        "strings",
        "kernel_symbols",
        "buffer_records",
    ];
    let mut sorted = own_order;
    sorted.sort_unstable();
    for keys in [own_order, sorted] {
        let members = keys
            .map(|key| format!("{key:?}: {:#}", process[key]))
            .join(",\n");
        let trace = import_bytes(format!("{{\n \"rocprofiler-sdk-tool\": [{{{members}}}]}}"));
        assert_eq!(
            trace.row(
                "SELECT k.name, k.dur_ns, stream, grid_x, block_x, c.name, op_name
                 FROM kernels k JOIN runtime_calls c ON c.id = k.call_id"
            ),
            json!([
                "scale(float*, int)",
                600,
                4,
                4,
                256,
                "hipLaunchKernel",
                "forward"
            ])
        );
        assert_eq!(
            trace.row("SELECT kind, bytes, device FROM copies"),
            json!(["HtoD", 64, 0])
        );
        assert_eq!(trace.value("SELECT name FROM devices"), "AMD MI300X");
        assert_eq!(trace.losses(), json!({}));
    }
}

#[test]
fn a_device_that_is_not_known_is_still_a_device() {
    for (category, args, bound) in [
        ("mtia_ccp_events", json!({}), "compute"),
        (
            "new_accelerator_task",
            json!({"device": 0, "stream": 1}),
            "compute",
        ),
        ("cuda_profiler_range", json!({}), "unknown"),
    ] {
        let work = (0..20).map(|n| span(category, "work", 100 * n + 1, 99).args(args.clone()));
        let report = import_events(&Vec::from_iter(work)).report();
        assert_eq!(report["kernels"]["rows"][0]["calls"], 20, "{category}");
        assert_eq!(report["verdict"]["bound"], bound, "{category}");
        assert_lacks(&report["verdict"], "ncu");
        assert_lacks(&report["verdict"], "switched on");
    }
}
