//! What a comparison counts, on traces whose every figure is known.

use std::path::Path;

use serde_json::{Value, json};
use tracer_report::Diff;
use tracer_store::{Manifest, Table};

use crate::fixture::{EPOCH, Fixture, With, copy, kernel, op, process, source, step};

fn diff(a: &Fixture, b: &Fixture) -> Value {
    let name = Path::new("trace");
    let diff = Diff::of((&a.open(), name), (&b.open(), name), None).unwrap();
    serde_json::to_value(diff).unwrap()
}

/// The name, A's time and B's time of each row, by name.
fn times(list: &Value) -> Value {
    let mut rows: Vec<_> = list.as_array().unwrap().iter().collect();
    rows.sort_by_key(|row| row["name"].as_str());
    let rows = rows.iter();
    rows.map(|row| json!([row["name"], row["a_ns"], row["b_ns"]]))
        .collect()
}

/// Ten steps of 100 ns without ops. Those that are `whole` have two kernels of 20 ns, and those
/// that are `cut` one.
fn job(whole: impl IntoIterator<Item = i64>, cut: &[i64]) -> Fixture {
    let trace = Fixture::new();
    let steps = (0..10).map(|n| step(n, 100 * n, 100).with(json!({"probed": false})));
    trace.add(Table::Steps, steps);
    let launch = |n: i64, at| kernel(100 * n + at, "k", 100 * n + at, 20).with(json!({"step": n}));
    let whole = whole
        .into_iter()
        .flat_map(|n| [launch(n, 1), launch(n, 51)]);
    trace.add(
        Table::Kernels,
        whole.chain(cut.iter().map(|&n| launch(n, 1))),
    );
    trace
}

fn assert_counts(trace: &Fixture, steps: usize, kernel_ns: f64) {
    let diff = diff(trace, trace);
    assert_eq!(diff["a"]["steps"], steps);
    assert_eq!(
        times(&diff["kernels"]),
        json!([["k", kernel_ns, kernel_ns]])
    );
}

#[test]
fn a_window_counts_its_own_steps_however_far_the_device_trails() {
    let trace = job(2..5, &[]);
    let sources = [source("cuda_calls", 200, 500), source("cupti", 280, 720)];
    trace.add(Table::Sources, sources);
    assert_counts(&trace, 3, 40.0);
}

#[test]
fn steps_that_an_edge_cuts_are_left_out() {
    let trace = job(2..5, &[1, 5]);
    let sources = [source("cuda_calls", 150, 550), source("cupti", 150, 650)];
    trace.add(Table::Sources, sources);
    assert_counts(&trace, 3, 40.0);

    let late = job(4..10, &[3]);
    let sources = [source("cuda_calls", 0, 1000), source("cupti", 350, 1000)];
    late.add(Table::Sources, sources);
    assert_counts(&late, 6, 40.0);

    let kept = job(4..10, &[0]);
    let window = process("train", 1000).with(json!({"start_ns": EPOCH + 400}));
    kept.add(Table::Processes, [window]);
    assert_counts(&kept, 6, 40.0);
}

#[test]
fn a_covered_step_without_work_counts_unless_its_rows_may_be_late() {
    let endless = source("cupti", 0, 0).with(json!({"end_ns": null}));
    let trace = job(0..7, &[7]);
    trace.add(Table::Sources, [endless]);
    assert_counts(&trace, 10, 30.0);
    Manifest::new(false).write(&trace.path).unwrap();
    assert_counts(&trace, 7, 40.0);
}

#[test]
fn busy_time_is_a_union_on_the_mean_device() {
    let trace = Fixture::new();
    let other = kernel(3, "k", 0, 10).with(json!({"device": 1}));
    trace.add(
        Table::Kernels,
        [kernel(1, "k", 0, 40), kernel(2, "k", 10, 10), other],
    );
    trace.add(Table::Copies, [copy(4, "HtoD", 30, 20)]);
    let diff = diff(&trace, &trace);
    assert_eq!(diff["busy_time"]["a_ns"], 30.0);
    let categories = json!([["memory", 20.0, 20.0], ["other", 60.0, 60.0]]);
    assert_eq!(times(&diff["categories"]), categories);
}

/// Each span is inside the one before it, 1 ns from both its ends. The last launches a kernel.
fn nest(tool: &str, names: &[&str], kernel_start: i64) -> Fixture {
    let trace = Fixture::new();
    let spans = names.iter().zip(1..).map(|(name, id)| {
        op(id, name, id, 100 - 2 * id).with(json!({"parent_id": (id > 1).then_some(id - 1)}))
    });
    trace.add(Table::Ops, spans);
    let launched = kernel(50, tool, kernel_start, 7).with(json!({"op_id": names.len()}));
    trace.add(Table::Kernels, [launched]);
    let made = process("train", 100).with(json!({"tool": tool}));
    trace.add(Table::Processes, [made]);
    trace
}

#[test]
fn across_tools_time_climbs_to_the_working_operator() {
    // This kernel seems to start before its op.
    let ours = nest("systrace", &["aten::addmm"], 0);
    let names = ["aten::linear", "aten::addmm", "aclnnAddmm", "Enqueue@x"];
    let theirs = nest("ascend", &names, 60);
    let across = diff(&ours, &theirs);
    assert_eq!(
        times(&across["ops_on_host"]),
        json!([["aten::addmm", 98.0, 96.0]])
    );
    assert_eq!(
        times(&across["ops_on_device"]),
        json!([["aten::addmm", 7.0, 7.0]])
    );
    assert_eq!(across["kernels"], Value::Null);

    let alike = diff(&theirs, &theirs);
    assert_eq!(
        times(&alike["ops_on_host"])[2],
        json!(["aten::addmm", 2.0, 2.0])
    );
    assert_eq!(
        times(&alike["ops_on_device"]),
        json!([["Enqueue@x", 7.0, 7.0]])
    );
}

#[test]
fn work_whose_op_is_missing_is_counted_and_reported() {
    let trace = nest("systrace", &["aten::mm"], 60);
    trace.add(
        Table::Kernels,
        [kernel(51, "k", 70, 5).with(json!({"op_id": 9}))],
    );
    let diff = diff(&trace, &trace);
    assert_eq!(
        times(&diff["ops_on_device"])[0],
        json!(["(no operator)", 5.0, 5.0])
    );
    assert!(diff["warnings"][0].as_str().unwrap().contains("not found"));
}

#[test]
fn an_empty_trace_is_refused() {
    let (empty, full, name) = (Fixture::new(), job(0..10, &[]), Path::new("nothing"));
    let error = Diff::of((&full.open(), name), (&empty.open(), name), Some(0.05)).unwrap_err();
    assert!(error.to_string().contains("nothing to compare"), "{error}");
}
