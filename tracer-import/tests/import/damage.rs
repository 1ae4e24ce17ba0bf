//! What is repaired or left out is counted, and costs nothing else.

use serde_json::json;

use crate::checks::items;
use crate::imported::{import, import_bytes};
use crate::inputs::{kernel, process_name};
use crate::samples;

#[test]
fn damage_costs_only_the_damaged_event() {
    let file = r#"{
"note": it is broken,
"traceEvents": [GOOD,
{"ph": "X", "name: 1, "ts": 3},
GOOD,
{"ph": "X", "cat": "kernel", "ts": 1, "dur": 1, "args": {"empty": , "x": nan,}},
{"ph" "X"}
],
"baseTimeNanoseconds": 7}
[]"#;
    let trace = import_bytes(file.replace("GOOD", &kernel("gemm", 100, 10).to_string()));
    let starts = trace.table("SELECT start_ns FROM kernels ORDER BY 1");
    assert_eq!(starts, json!([[1007], [100_007], [100_007]]));
    assert_eq!(
        trace.losses(),
        json!({"damaged JSON": 3, "data after the trace": 1})
    );
}

#[test]
fn a_name_that_was_not_escaped_is_kept_and_counted() {
    for (spelt, name, losses) in [
        (
            &b"ge\xff\x01mm"[..],
            "ge\u{fffd}\x01mm",
            json!({"invalid text in a name": 1}),
        ),
        (
            br"torch\tensor\x.py",
            r"torch\tensor\x.py",
            json!({"invalid text in a name": 1}),
        ),
        (
            br#"Library("x")"#,
            r#"Library("x")"#,
            json!({"unescaped quote": 1}),
        ),
        (
            br#"a\n"x""#,
            r#"a\n"x""#,
            json!({"unescaped quote": 1, "invalid text in a name": 1}),
        ),
    ] {
        let start = br#"[{"ph": "X", "cat": "cpu_op", "name": ""#;
        let trace = import_bytes([start, spelt, br#"", "ts": 1, "dur": 1}]"#].concat());
        assert_eq!(trace.value("SELECT name FROM ops"), name);
        assert_eq!(trace.losses(), losses);
    }
}

#[test]
fn xla_may_have_stopped_at_a_million_events() {
    for (spans, losses) in [
        (999_999, json!({})),
        (1_000_000, json!({"file cut short": 1})),
    ] {
        let event = |ts| format!(r#",{{"ph":"X","pid":1,"tid":1,"name":"a","ts":{ts},"dur":1}}"#);
        let (host, events) = (
            process_name(1, "/host:CPU"),
            String::from_iter((0..spans).map(event)),
        );
        let trace = import_bytes(format!(r#"{{"traceEvents":[{host}{events}]}}"#));
        assert_eq!(trace.count("ops"), spans);
        assert_eq!(trace.losses(), losses);
    }
}

#[test]
fn odd_files_give_their_expected_results() {
    let Some(odd) = samples::folder("odd") else {
        return;
    };
    // Each file's losses, and then queries with their one row.
    let known = json!({
        "invalid-utf8.json": [
            {"invalid text in a name": 1},
            ["SELECT min(name) FROM kernels", ["ge\u{fffd}\x01mm"]],
        ],
        "raw-backslash-and-quote.json": [
            {"invalid text in a name": 1, "unescaped quote": 1},
            ["SELECT name FROM ops", [r#"torch\cuda\__init__.py(12): Library("x")"#]],
        ],
        "bare-inf.json": [{}, ["SELECT kind, bytes, dur_ns FROM copies", ["HtoD", 200, 0]]],
        "zero-timestamp.json": [
            {"invalid time": 1},
            ["SELECT end_ns - start_ns FROM processes", [25_000]],
        ],
        "sub-microsecond.json": [{}, ["SELECT max(start_ns) - min(start_ns) FROM kernels", [302]]],
        "overlap-on-one-stream.json": [{}, ["SELECT busy_ns FROM gpu_busy", [15_000]]],
        "truncated.json": [{"file cut short": 1}],
    });
    for (name, expected) in samples::expected(&odd) {
        let trace = import(odd.join(&name));
        assert_eq!(
            trace.row("SELECT count(*), coalesce(sum(dur_ns), 0) FROM kernels"),
            json!([expected["kernels"], expected["kernel_duration_sum_ns"]]),
            "{name}"
        );
        let known = known.get(&name).cloned().unwrap_or(json!([{}]));
        let (losses, queries) = items(&known).split_first().unwrap();
        assert_eq!(trace.losses(), *losses, "{name}");
        assert_eq!(
            trace.warnings.len(),
            losses.as_object().unwrap().len(),
            "{name}"
        );
        for query in queries {
            assert_eq!(trace.row(query[0].as_str().unwrap()), query[1], "{name}");
        }
        if name == "truncated.json" {
            trace.assert_warned(&format!(
                "byte {}",
                odd.join(name).metadata().unwrap().len()
            ));
        }
    }
}
