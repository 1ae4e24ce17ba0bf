//! The page that a capture ends with.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use serde_json::json;
use tracer_report::{Report, Summary};
use tracer_store::{Manifest, Table};
use unicode_width::UnicodeWidthStr;

use crate::fixture::{Fixture, With, call, copy, kernel, op, process, source, step};

const MS: i64 = 1_000_000;

fn page(trace: &Fixture) -> String {
    let page = Summary::of(&trace.open()).unwrap().to_string();
    page.replace(trace.path.to_str().unwrap_or("\0"), "TRACE")
}

#[test]
fn a_gpu_trace_at_a_glance() {
    let trace = Fixture::new();
    trace.add(Table::Processes, [process("python train.py", 2000 * MS)]);
    trace.add(Table::Sources, [source("cupti", 0, 1000 * MS)]);
    let devices = [0, 1].map(|device| json!({"device": device, "name": "Test Card"}));
    trace.add(Table::Devices, devices);
    trace.add(Table::Steps, (0..9).map(|n| step(n, 0, (100 + n) * MS)));
    let ops = [
        op(1, "aten::mm", 0, 20_000),
        op(2, "aten::item", MS, 3 * MS),
    ];
    trace.add(Table::Ops, ops);
    let add = "void at::native::vectorized_elementwise_kernel<4, at::native::AddOp<float> >(int)";
    let kernels = [
        kernel(3, "sgemm", 0, 300 * MS).with(json!({"op_id": 1})),
        kernel(4, add, 250 * MS, 80 * MS).with(json!({"origin": "none"})),
    ];
    trace.add(Table::Kernels, kernels);
    trace.add(Table::Copies, [copy(5, "DtoH", 500 * MS, 20 * MS)]);
    assert_eq!(page(&trace), include_str!("summary_of_gpu_trace.txt"));
}

#[test]
fn without_cupti_there_is_no_gpu_figure() {
    let trace = Fixture::new();
    let missing = json!({"source": "cupti", "note": "left out by --no-inject"});
    trace.add(Table::Sources, [source("ops", 0, MS), missing]);
    trace.add(Table::Devices, [json!({"device": 0, "name": "Card"})]);
    trace.add(Table::Ops, [op(1, "aten::mm", 0, 1500)]);
    let page = page(&trace);
    assert!(!page.contains("GPU") && !page.contains('%'), "{page}");
    assert!(page.contains("Missing     cupti: left out by --no-inject"));
    assert!(page.contains("Steps       none: no optimizer"), "{page}");
    assert!(page.contains("1.50 µs"), "{page}");
}

#[test]
fn an_unfinished_trace_says_what_it_cannot_know() {
    let trace = Fixture::new();
    Manifest::new(false).write(&trace.path).unwrap();
    let endless = json!({"end_ns": null});
    trace.add(
        Table::Processes,
        [process("python", 0).with(endless.clone())],
    );
    trace.add(Table::Sources, [source("cupti", 0, 0).with(endless)]);
    trace.add(Table::Kernels, [kernel(1, "k", 0, MS)]);
    let page = page(&trace);
    for words in [
        "on node-1)\n",
        "Incomplete",
        "GPU busy    unknown",
        "none so far",
    ] {
        assert!(page.contains(words), "{words}: {page}");
    }
}

#[test]
fn losses_are_added_up_and_qualify_the_busy_share() {
    let trace = Fixture::new();
    trace.add(Table::Sources, [source("cupti", 0, 4 * MS)]);
    trace.add(Table::Kernels, [kernel(1, "k", 0, MS)]);
    let lost = json!({"source": "cupti", "reason": "dropped", "count": 600});
    trace.add(Table::Losses, [lost.clone(), lost]);
    let page = page(&trace);
    assert!(page.contains("Losses      cupti: 1,200 dropped\n"));
    assert!(page.contains("at least 25.0% of 4.00 ms on GPU 0"));
}

#[test]
fn it_stays_a_page_whatever_the_trace_holds() {
    let trace = Fixture::new();
    let name = |n: i64| format!("\x1b[31m{n}\n{}", "宽x::<".repeat(200));
    for rank in 0..12 {
        let id = i64::from(rank);
        let lost = json!({"source": "ops", "reason": format!("reason {rank}"), "count": 1});
        let owner = process(&name(id), MS).with(json!({"host": name(id)}));
        trace.add_to(rank, Table::Processes, [owner]);
        trace.add_to(rank, Table::Sources, [source("cupti", 0, MS)]);
        trace.add_to(rank, Table::Steps, [step(0, 0, MS)]);
        trace.add_to(rank, Table::Ops, [op(id, &name(id), 0, MS)]);
        trace.add_to(rank, Table::Kernels, [kernel(id, &name(id), 0, MS)]);
        trace.add_to(rank, Table::Losses, [lost]);
    }
    let page = page(&trace);
    assert!(page.lines().count() <= 32, "{page}");
    assert!(page.lines().all(|line| line.width() <= 100), "{page}");
    assert!(!page.contains('\x1b'));
    assert!(
        page.contains("and 9 more: SELECT * FROM gpu_busy"),
        "{page}"
    );
}

#[test]
fn a_damaged_part_is_an_error_and_not_a_smaller_total() {
    let trace = Fixture::new();
    trace.add(Table::Steps, [step(0, 0, MS)]);
    let part = trace.add(Table::Steps, [step(1, MS, MS)]);
    std::fs::write(&part, "cut short").unwrap();
    let error = Summary::of(&trace.open()).unwrap_err().to_string();
    assert!(error.contains(part.to_str().unwrap()), "{error}");
}

#[test]
fn the_next_commands_work_as_typed() {
    let names: [&[u8]; 4] = [b"plain", b"it's $HOME `x`", b"-a\nb\x1b", b"\xff\\"];
    for name in names {
        let trace = Fixture::named(OsStr::from_bytes(name));
        trace.add(Table::Ops, [op(1, "aten::mm", 0, 1)]);
        let page = Summary::of(&trace.open()).unwrap().to_string();
        let commands: Vec<_> = page.lines().filter(|l| l.contains("  systrace ")).collect();
        let script = format!(
            "systrace() {{ printf '%s\\0' \"$@\"; }}\n{}",
            commands.join("\n")
        );
        let echoed = Command::new("bash").args(["-c", &script]).output().unwrap();
        let words: Vec<_> = echoed.stdout.split(|&byte| byte == 0).collect();
        let path = trace.path.as_os_str().as_bytes();
        assert_eq!(
            [words[0], words[1], words[3], words[4]],
            [b"sql", path, b"export", path]
        );
        assert!(words[8].ends_with(&[name, b".json"].concat()) && words[8][0] != b'-');
        assert_eq!(trace.lines(str::from_utf8(words[2]).unwrap()).len(), 1);
    }
}

#[test]
fn a_budget_says_what_was_probed_and_what_was_inferred() {
    let trace = Fixture::new();
    trace.add(
        Table::Sources,
        [source("ops", 0, MS), source("cupti", 0, 30 * MS)],
    );
    trace.add(
        Table::Steps,
        (0..3).map(|n| step(n, n * MS, MS).with(json!({"probed": n == 0}))),
    );
    trace.add(Table::Ops, [op(1, "aten::mm", 0, 1500)]);
    let links = [
        json!({"step": 0, "op_id": 1, "op_name": "aten::mm", "op_inferred": false}),
        json!({"step": 1, "op_name": "aten::mm", "op_inferred": true}),
        json!({"step": 2, "origin": "none"}),
    ];
    trace.add(
        Table::Kernels,
        (2..)
            .zip(links)
            .map(|(id, link)| kernel(id, "k", id * MS, MS).with(link)),
    );
    let rows = [
        json!({"part": "baseline", "steps": 40, "step_ns": MS}),
        json!({"part": "total", "steps": 3, "share": 0.009, "low": -0.002, "high": 0.02}),
        json!({"part": "cupti", "steps": 2, "share": 0.004}),
        json!({"part": "after_detach", "steps": 0, "note": "the job ended"}),
    ];
    trace.add(Table::Inflation, rows);
    let page = page(&trace);
    for words in [
        "Probed      1 of 3 steps",
        "33.3% of GPU time has an inferred op",
        "Inflation   +0.9% (95% interval -0.2% to +2.0%) on an untraced step of 1.00 ms\n",
        " CUPTI +0.4%, after detach: the job ended\n",
        "; 1.00 ms is outside the probed",
    ] {
        assert!(page.contains(words), "{words}\n{page}");
    }
    let totals = trace.lines("SELECT name, calls, gpu_ns, inferred_gpu_ns FROM op_totals");
    assert_eq!(totals, ["aten::mm,1,2000000,1000000"]);
}

#[test]
fn without_ops_gpu_time_is_not_called_unexplained() {
    let trace = Fixture::new();
    trace.add(
        Table::Sources,
        [json!({"source": "ops"}), source("cupti", 0, MS)],
    );
    trace.add(
        Table::Steps,
        [step(0, 0, MS).with(json!({"probed": false}))],
    );
    trace.add(
        Table::Kernels,
        [kernel(1, "k", 0, MS).with(json!({"origin": "none"}))],
    );
    let unknown = |part| json!({"part": part, "steps": 1, "note": "too few steps"});
    trace.add(Table::Inflation, ["total", "cupti"].map(unknown));
    let page = page(&trace);
    assert!(
        page.contains("Unexplained unknown: ops were not recorded"),
        "{page}"
    );
    assert!(
        page.contains("Inflation   unknown: too few steps\nGPU busy"),
        "{page}"
    );
    assert!(!page.contains("Probed"), "{page}");
}

#[test]
fn an_ops_own_host_time_is_the_same_as_in_the_report() {
    let trace = Fixture::new();
    let ops = [
        op(1, "aten::linear", 0, 900),
        op(2, "aten::addmm", 100, 700).with(json!({"parent_id": 1})),
        op(3, "aten::item", 1000, 800),
    ];
    trace.add(Table::Ops, ops);
    let calls = [
        call(4, "cudaLaunchKernel", 200, 250).with(json!({"op_id": 2})),
        call(5, "cudaStreamSynchronize", 1050, 730).with(json!({"op_id": 3, "class": "sync"})),
    ];
    trace.add(Table::RuntimeCalls, calls);
    let (page, report) = (page(&trace), Report::of(&trace.open()).unwrap());
    for (name, ns) in [
        ("aten::linear", 200),
        ("aten::addmm", 450),
        ("aten::item", 70),
    ] {
        let op = report.operators.rows.iter().find(|it| it.name == name);
        assert_eq!(op.unwrap().self_host_ns, Some(ns));
        let line = page.lines().find(|it| it.contains(name)).unwrap();
        assert!(line.ends_with(&format!(" {ns} ns")), "{page}");
    }
}
