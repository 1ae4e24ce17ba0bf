//! Small files that repeat situations from the field, and the right answer for each.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::checks::{assert_has, assert_lacks, assert_near, assert_starts, number};
use crate::imported::{Imported, gate, import, import_bytes};
use crate::samples::{fixture, unzip};

fn path(name: &str) -> PathBuf {
    let folder = fixture("field").join(name);
    if folder.exists() {
        folder
    } else {
        folder.with_extension("json.gz")
    }
}

fn case(name: &str) -> Imported {
    import(path(name))
}

fn busy_share(trace: &Imported) -> Value {
    let device = &trace.report()["device_in_steps"];
    json!(number(&device["busy_ns"]) / number(&device["span_ns"]))
}

#[test]
fn the_profilers_empty_last_step_is_none() {
    let (base, slower) = (case("empty-last-step-base"), case("empty-last-step-slower"));
    assert_eq!([base.count("steps"), slower.count("steps")], [8, 8]);
    assert_eq!(base.losses(), json!({}));
    assert_eq!(gate(&base, &slower), "regressed");
}

#[test]
fn a_host_that_runs_ahead_does_not_set_the_pace() {
    let trace = case("host-ahead");
    let report = trace.report();
    assert_near(&report["steps"]["min_ns"], 20e6, 2e5);
    assert_near(&report["steps"]["max_ns"], 20e6, 2e5);
    assert_eq!(report["verdict"]["bound"], "compute");
    assert_has(&report["verdict"]["caveats"][0], "runs ahead");

    let mut slower: Value = serde_json::from_str(&unzip(&path("host-ahead"))).unwrap();
    let (events, mut first) = (slower["traceEvents"].as_array_mut().unwrap(), None);
    for kernel in events.iter_mut().filter(|it| it["cat"] == "kernel") {
        let first = *first.get_or_insert(number(&kernel["ts"]));
        kernel["ts"] = json!(first + 1.25 * (number(&kernel["ts"]) - first));
        kernel["dur"] = json!(1.25 * number(&kernel["dur"]));
    }
    assert_eq!(gate(&trace, &trace), "passed");
    assert_eq!(gate(&trace, &import_bytes(slower.to_string())), "regressed");
}

#[test]
fn two_cycles_are_one_rank_and_the_time_between_is_not_watched() {
    let trace = case("two-cycles");
    let steps = trace.rows("SELECT rank, step FROM steps ORDER BY step");
    assert_eq!(steps, [2, 3, 4, 7, 8, 9].map(|step| json!([0, step])));
    let in_steps_ns = trace.value("SELECT sum(dur_ns) FROM steps");
    assert_eq!(trace.report()["host"]["covered_ns"], in_steps_ns);
    assert_eq!(
        trace.value("SELECT count(DISTINCT id) FROM ops"),
        trace.count("ops")
    );
}

#[test]
fn a_folder_for_each_cycle() {
    let trace = case("one-folder-a-cycle");
    let steps = [0, 1].map(|rank| [8, 9, 18, 19].map(|step| json!([rank, step])));
    assert_eq!(
        trace.rows("SELECT rank, step FROM steps ORDER BY rank, step"),
        steps.concat()
    );
    assert!(number(&trace.value("SELECT max(idle_ns) FROM device_breakdown")) < 1e6);
    assert_eq!(trace.count("devices"), 2);
}

#[test]
fn a_servers_front_end_is_no_rank() {
    let trace = case("server-with-front-end");
    let processes = trace.table("SELECT rank, pid FROM processes ORDER BY rank");
    assert_eq!(processes, json!([[0, 4101], [1, 4102]]));
    assert_eq!(trace.verdict()["bound"], "compute");
    trace.assert_warned("async_llm");
}

#[test]
fn a_merge_has_its_ranks_once() {
    for file in ["", "/merged-1750.1.trace.json.gz"] {
        let trace = case(&format!("server-with-merged-file{file}"));
        let processes = trace.table("SELECT rank, pid FROM processes ORDER BY rank");
        assert_eq!(processes, json!([[0, 4201], [1, 4202]]));
        assert_eq!(
            trace.row("SELECT count(*), count(op_name) FROM kernels"),
            json!([80, 80])
        );
        assert_starts(&trace.verdict()["headline"], "Rank 1 holds");
    }
}

#[test]
fn an_exchange_between_experts_is_communication() {
    let verdict = case("expert-exchange").verdict();
    assert_eq!(verdict["bound"], "communication");
    assert_eq!(verdict["parts"][0]["name"], "communication");
    assert_near(&verdict["parts"][0]["share"], 0.8, 0.02);
    assert_lacks(verdict, "DDP");
}

#[test]
fn a_backlog_from_before_the_recording_is_not_idle_time() {
    let trace = case("backlog-at-start");
    assert_eq!(trace.verdict()["bound"], "compute");
    assert!(number(&trace.value("SELECT busy_share FROM gpu_busy")) > 0.95);
}

#[test]
fn one_slow_launch_is_named_and_is_no_pattern() {
    let verdict = case("one-slow-launch").verdict();
    assert_eq!(verdict["bound"], "slow_call");
    assert_has(
        &verdict,
        "one call: cudaLaunchKernel under aten::relu, which takes 3.00 s",
    );
    assert_lacks(verdict.get("advice").unwrap(), "graphs");
}

#[test]
fn a_kernel_whose_end_is_stamped_late_is_repaired_and_counted() {
    let trace = case("overlong-kernel");
    assert_near(&busy_share(&trace), 0.21, 0.02);
    assert_eq!(
        trace.value("SELECT reason FROM losses"),
        "end stamped too late"
    );
}

#[test]
fn a_device_that_is_numbered_in_two_ways_is_named() {
    let device = case("device-id-mismatch").row("SELECT device, name FROM devices");
    assert_eq!(device, json!([2, "AMD Instinct MI300X"]));
}

#[test]
fn another_vendors_device_gets_no_advice_on_nvidias_tools() {
    for name in ["intel-gpu", "tpu"] {
        let (page, _) = case(name).printed_report();
        for words in ["ncu", "Nsight", "NVIDIA", "CUDA graph", "NCCL"] {
            assert_lacks(&page, words);
        }
    }
}

#[test]
fn a_tpu_is_a_device() {
    let trace = case("tpu");
    assert_eq!(trace.count("kernels"), 20);
    assert_eq!(trace.losses(), json!({}));
    assert_near(&busy_share(&trace), 0.96, 0.01);
    assert_has(&trace.verdict()["headline"], "bound by the TPU");
}
