//! The report of an imported file, as text and as JSON.

use std::process::Command;

use serde_json::Value;

use crate::checks::{assert_has, assert_near, items, number, text, unwrapped};
use crate::imported::{Imported, import, import_events};
use crate::inputs::{Scratch, launch, launched, span, step};
use crate::samples::{self, H100_TORCH, fixture};

const HOSTILE_NAMES: [&str; 6] = [
    "</script><script>window.hacked = 1</script>",
    "<img src=x onerror=window.hacked=1>",
    "\" onmouseover=\"window.hacked=1",
    "=1+1",
    "x'; touch hacked; echo '$(touch hacked)",
    "\x1b[2J\u{9b}31m\u{202e}evil\nline",
];

/// Four steps. Each fetches, then has 100 µs for each name: an op of that name launches a kernel of
/// that name. Earlier names' kernels are a little longer.
fn job(names: &[&str], loader_us: i64) -> Imported {
    let (mut events, mut now) = (Vec::new(), 1_700_000_000_000_000);
    for number in 0..4 {
        events.push(step(number, now, loader_us + 100 * names.len() as i64));
        if loader_us > 0 {
            let fetch = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__";
            events.push(span("user_annotation", fetch, now, loader_us));
            now += loader_us;
        }
        for (name, place) in names.iter().zip(0..) {
            let id = events.len();
            events.extend([
                span("cpu_op", name, now, 10),
                launch(now + 1, 2, id),
                launched(name, now + 4, 95 - place, id),
            ]);
            now += 100;
        }
    }
    import_events(&events)
}

#[test]
fn a_busy_gpu_gets_no_complaint() {
    let verdict = job(&["a", "b", "c"], 0).verdict();
    assert_eq!(verdict["bound"], "compute");
    assert_has(&verdict["headline"], "computes for 94% of the step");
    assert!(items(&verdict["advice"]).is_empty());
}

#[test]
fn a_slow_loader_is_named_with_the_time_at_stake() {
    let verdict = job(&["a", "b", "c"], 700).verdict();
    assert_eq!(verdict["bound"], "input");
    assert_has(&verdict["advice"][0]["text"], "num_workers");
    assert_near(&verdict["advice"][0]["step_ns"], 700_000.0, 0.7);
}

#[test]
fn the_text_opens_with_the_verdict_of_the_json() {
    let trace = import(fixture(H100_TORCH));
    let ((page, _), verdict) = (trace.printed_report(), trace.verdict());
    assert!(
        unwrapped(&page).starts_with(&text(&verdict["headline"])),
        "{page}"
    );
    assert!(!items(&verdict["advice"]).is_empty());
    for advice in items(&verdict["advice"]) {
        assert_has(unwrapped(&page), &text(&advice["text"]));
    }
    assert!(
        page.lines().all(|line| line.chars().count() <= 100),
        "{page}"
    );
}

#[test]
fn ncu_is_offered_only_for_a_kernel_that_matters() {
    let verdict = import(fixture(H100_TORCH)).verdict();
    assert_eq!(verdict["hottest_kernel"].get("command"), Some(&Value::Null));
    let trace = job(&["a", "b", "c"], 0);
    let command = text(&trace.verdict()["hottest_kernel"]["command"]);
    assert_has(trace.printed_report().0, &format!("\n    {command}\n"));
}

#[test]
fn names_stay_text_in_the_terminal_and_in_json() {
    let trace = job(&HOSTILE_NAMES, 0);
    let (page, json) = trace.printed_report();
    let acts = |c: char| (c.is_control() && c != '\n') || c == '\u{202e}';
    assert!(!page.contains(acts) && !json.contains(acts));
    assert_has(page, r"\u{1b}[2J\u{9b}31m\u{202e}evil\nline");
    let report = trace.report();
    let names = items(&report["kernels"]["rows"])
        .iter()
        .map(|it| text(&it["name"]));
    assert_eq!(Vec::from_iter(names), HOSTILE_NAMES);
}

#[test]
fn a_name_cannot_act_through_the_ncu_command() {
    let verdict = job(&["x'; touch hacked; echo '`touch hacked`", "b", "c"], 0).verdict();
    let command = text(&verdict["hottest_kernel"]["command"]);
    let (script, scratch) = (
        format!("ncu() {{ printf '%s\\n' \"$@\"; }}; {command}"),
        Scratch::new(),
    );
    let output = Command::new("sh")
        .args(["-c", &script])
        .current_dir(scratch.path())
        .output()
        .unwrap();
    assert!(output.status.success());
    let arguments = String::from_utf8(output.stdout).unwrap();
    assert!(
        arguments.ends_with("\n-k\nregex:x.*touch.*hacked.*echo\nYOUR_COMMAND\n"),
        "{arguments}"
    );
    assert!(!scratch.path().join("hacked").exists());
}

#[test]
fn real_traces_get_their_bound_and_their_vendors_tool() {
    let Some(real) = samples::folder("real") else {
        return;
    };
    for (name, bound, tool) in [
        // Its loader has no workers.
        ("v100-2021-resnet50.json.gz", "input", "Nsight Compute"),
        (
            "a100-cudagraph-triton-rank0.json.gz",
            "gaps",
            "Collectives are passed over",
        ),
        (
            "a100-triton-driver-launch.json.gz",
            "unknown",
            "Nsight Compute",
        ),
        ("h100-qwen-inference.json.gz", "compute", "Nsight Compute"),
        (
            "rocm-vllm-decode-graph.json.gz",
            "compute",
            "rocprof-compute",
        ),
        ("jax-mi300-8gpu.json.gz", "host", "rocprof-compute"),
        ("ascend-level1-rank0.json.gz", "communication", "msprof"),
        ("nsys-2026-h100-2gpu.sqlite.gz", "copies", "Nsight Compute"),
        ("v100-dlrm-8rank", "launches", "Collectives are passed over"),
    ] {
        let verdict = import(real.join(name)).verdict();
        assert_eq!(verdict["bound"], bound, "{name}");
        assert_has(&verdict["hottest_kernel"]["text"], tool);
        let shares = items(&verdict["parts"])
            .iter()
            .map(|it| number(&it["share"]));
        assert_near(&shares.sum::<f64>().into(), 1.0, 1e-6);
    }
}
