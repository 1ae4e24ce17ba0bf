//! Importing systrace's own export gives back every table.

use std::fs;

use serde_json::{Value, json};

use crate::checks::{assert_near, number, sorted};
use crate::imported::{Imported, import, import_bytes, import_events};
use crate::inputs::{span, step};
use crate::samples::{self, H100_TORCH, fixture};

/// Those that an export lists as they are.
const LISTED: [&str; 5] = [
    "thread_states",
    "stalls",
    "samples",
    "counters",
    "inflation",
];
const OTHERS: [&str; 12] = [
    "ops",
    "calls",
    "kernels",
    "copies",
    "steps",
    "kinds of step",
    "collectives",
    "memory",
    "processes",
    "devices",
    "sources",
    "losses",
];

/// Each row with the rows that it refers to, in place of their ids.
pub fn content(trace: &Imported, part: &str) -> Vec<Value> {
    const OP: &str = "o.name, o.start_ns, o.dur_ns";
    const WORK: &str = "w.rank, w.start_ns, w.dur_ns, w.device, w.stream, w.step, w.origin,
                        w.correlation_id, c.name, c.start_ns";
    const LINKS: &str =
        "LEFT JOIN runtime_calls c ON c.id = w.call_id LEFT JOIN ops o ON o.id = w.op_id";
    let query: &str = match part {
        "ops" => &format!(
            "s.rank, s.tid, s.kind, s.name, s.start_ns, s.dur_ns, s.status, s.step, s.input_shapes,
             s.input_dtypes, s.flops, {OP} FROM ops s LEFT JOIN ops o ON o.id = s.parent_id"
        ),
        "calls" => &format!(
            "c.rank, c.tid, c.name, c.start_ns, c.dur_ns, c.correlation_id, c.step, {OP}
             FROM runtime_calls c LEFT JOIN ops o ON o.id = c.op_id"
        ),
        "kernels" => {
            &format!("w.name, grid_x, block_y, registers, {WORK}, {OP} FROM kernels w {LINKS}")
        }
        "copies" => &format!("w.kind, bytes, pageable, {WORK}, {OP} FROM copies w {LINKS}"),
        "steps" => "rank, step, start_ns, dur_ns FROM steps",
        "kinds of step" => "rank, step, probed, source, microbatches, tid, phase FROM steps",
        "collectives" => {
            &format!("w.* EXCLUDE (call_id, op_id), c.start_ns, {OP} FROM collectives w {LINKS}")
        }
        // JSON keeps all but a real number's last digit.
        "counters" => "* REPLACE (value::FLOAT AS value) FROM counters",
        "inflation" => {
            "rank, part, steps, step_ns, note, share::FLOAT, low::FLOAT, high::FLOAT FROM inflation"
        }
        "memory" => "rank, time_ns, device, address, bytes, allocated_bytes, step FROM memory",
        "losses" => "rank, source, reason, sum(count) FROM losses GROUP BY ALL",
        table => &format!("* FROM {table}"),
    };
    sorted(trace.rows(&format!("SELECT {query}")))
}

#[track_caller]
pub fn assert_same_rows(found: &[Value], expected: &[Value], what: &str) {
    let first_difference = found.iter().zip(expected).find(|(a, b)| a != b);
    assert_eq!(
        (first_difference, found.len()),
        (None, expected.len()),
        "{what}"
    );
}

#[track_caller]
pub fn assert_survives_export(trace: &Imported) {
    let again = import_bytes(trace.export());
    for part in OTHERS.into_iter().chain(LISTED) {
        assert_same_rows(&content(&again, part), &content(trace, part), part);
    }
}

#[test]
fn every_table_survives_an_export() {
    let whole = Imported::stored(&fixture("format-1/whole"));
    let again = import_bytes(whole.export());
    for part in LISTED.into_iter().chain(["steps", "collectives"]) {
        let expected = content(&whole, part);
        assert!(!expected.is_empty(), "{part}");
        assert_same_rows(&content(&again, part), &expected, part);
    }
}

#[test]
fn real_files_survive_an_export() {
    let Some(real) = samples::folder("real") else {
        return;
    };
    for name in [
        "v100-dlrm-8rank",
        "h100-qwen-inference.json.gz",
        "rocm-vllm-decode-graph.json.gz",
        "ascend-level1-rank0.json.gz",
        "jax-mi300-8gpu.json.gz",
        "nsys-2026-h100-2gpu.sqlite.gz",
    ] {
        println!("{name}");
        assert_survives_export(&import(real.join(name)));
    }
}

#[test]
fn an_exported_step_covers_only_itself() {
    let trace = import_bytes(import(fixture(H100_TORCH)).export_step(2));
    let kernels = trace.pairs("SELECT step, count(op_id) FROM kernels GROUP BY 1");
    assert_eq!(kernels, json!({"2": 132 / 3}));
    let covered_ns =
        number(&trace.value("SELECT end_ns - start_ns FROM sources WHERE source = 'cupti'"));
    assert_near(
        &trace.value("SELECT dur_ns FROM steps"),
        covered_ns,
        0.1 * covered_ns,
    );
}

#[test]
fn an_export_does_not_come_back_more_whole_than_it_was() {
    let steps = (1..6).map(|n| step(n, 1000 * n as i64, 1000));
    let ops = (1000..6000)
        .step_by(100)
        .map(|ts| span("cpu_op", "aten::mm", ts, 10));
    let trace = import_events(&Vec::from_iter(steps.chain(ops)));
    let manifest = trace.path().join("manifest.json");
    fs::write(
        &manifest,
        fs::read_to_string(&manifest)
            .unwrap()
            .replace("true", "false"),
    )
    .unwrap();
    let part = import_bytes(trace.export_times(500_000..2_500_000));
    assert_eq!(part.value("SELECT step FROM steps"), 2);
    part.assert_warned("the exported trace was incomplete");
}
