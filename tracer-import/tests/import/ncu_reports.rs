//! What is said of Nsight Compute's metrics: alone, beside a trace, and of two runs.

use std::path::Path;

use serde_json::{Value, json};
use tracer_query::Trace;
use tracer_report::KernelDiff;
use tracer_report::kernels::{Holds, KernelLimits};

use crate::checks::{assert_has, assert_lacks, assert_near, items, unwrapped};
use crate::imported::{Imported, import, import_bytes, import_events, try_import};
use crate::inputs::{Scratch, kernel};
use crate::ncu_inputs::{Launch, details, raw, report};
use crate::samples;

const ADD: Launch = ("void at::add<float, 1>(T1 *)", 4096, 600e3, 8.0, 91.0);
const GEMM: Launch = ("gemm", 132, 200e3, 88.0, 20.0);

fn open(trace: &Imported) -> Trace {
    Trace::open(&trace.path()).unwrap()
}

/// As text, and as JSON.
pub fn limits(metrics: &Imported, trace: Option<&Imported>) -> (String, Value) {
    let limits = KernelLimits::of(&open(metrics), trace.map(open).as_ref()).unwrap();
    let mut json = Vec::new();
    limits.write_json(&mut json).unwrap();
    (limits.to_string(), serde_json::from_slice(&json).unwrap())
}

fn column(list: &Value, pointer: &str) -> Value {
    let found = items(list).iter().map(|it| it.pointer(pointer).cloned());
    found.map(Option::unwrap_or_default).collect()
}

fn traced(name: &str, blocks: i64, microseconds: i64) -> Value {
    let mut event = kernel(name, 100, microseconds);
    event["args"]["grid"] = json!([blocks, 1, 1]);
    event["args"]["block"] = json!([128, 1, 1]);
    event
}

fn taking((name, blocks, _, sm, dram): Launch, ns: f64) -> Launch {
    (name, blocks, ns, sm, dram)
}

#[test]
fn a_file_alone_says_what_limits_each_kernel() {
    let hostile = ("\x1b[2Jtiny", 2, 4e3, 1.0, 2.0);
    let (page, found) = limits(&import_bytes(raw(&[GEMM, ADD, GEMM, hostile])), None);
    assert_eq!(
        column(&found["kernels"], "/metrics/limit"),
        json!(["memory", "compute", "latency"])
    );
    assert_eq!(column(&found["kernels"], "/calls"), json!([1, 2, 1]));
    assert_has(
        unwrapped(&page),
        "4 launches of 3 kernels, 1.00 ms in all. The limit is memory for 60%",
    );
    assert_has(&page, "DRAM runs at 91% of its peak, and the SMs at 8%.");
    assert_lacks(&page, "\x1b");
    assert!(page.lines().all(|it| it.chars().count() <= 100), "{page}");
}

#[test]
fn launches_at_different_limits_are_not_averaged_into_a_third() {
    let thin = ("gemm", 132, 150e3, 10.0, 90.0);
    let (page, found) = limits(&import_bytes(raw(&[GEMM, thin])), None);
    assert_eq!(found["kernels"][0]["metrics"]["limit"], "compute");
    assert_has(
        unwrapped(&page),
        "1 of its 2 measured launches, with 57% of their time",
    );
}

#[test]
fn beside_a_trace_its_time_counts_and_nothing_is_guessed() {
    let trace = import_events(&[
        traced("gemm", 132, 5000),
        traced("gemm", 64, 2000),
        traced("void at::native::add<float, true>(float*)", 4096, 1000),
        traced("void at::native::add<float, false>(float*)", 4096, 900),
        traced("a::scan(int)", 8, 600),
        traced("b::scan(int)", 8, 500),
    ]);
    let others = [
        ("scan(int)", 8, 1e5, 1.0, 1.0),
        ("elsewhere", 8, 1e5, 1.0, 1.0),
    ];
    let metrics = import_bytes(details(&[ADD, GEMM, others[0], others[1]]));
    let (page, found) = limits(&metrics, Some(&trace));
    let kernels = &found["kernels"];
    assert_eq!(
        column(kernels, "/metrics/limit"),
        json!(["compute", null, "memory", null, null, null])
    );
    assert_eq!(
        column(kernels, "/unmatched"),
        json!([
            null,
            "other_geometry",
            null,
            "absent",
            "ambiguous",
            "ambiguous"
        ])
    );
    assert_eq!(
        column(&found["not_in_trace"], "/name"),
        json!(["elsewhere", "scan(int)"])
    );
    let page = unwrapped(&page);
    assert_has(
        &page,
        "60% of its kernel time. The limit is compute for 50% of kernel time, memory for 10%.",
    );
    assert_has(
        &page,
        "5.00 ms in the trace and 200 µs under Nsight Compute",
    );
    assert_has(&page, "more than one match for 2 kernels");
}

#[test]
fn a_trace_says_what_it_holds_and_an_excerpt_keeps_its_metrics() {
    let scratch = Scratch::new();
    let files = [
        samples::fixture(samples::H100_TORCH),
        scratch.write("a", report(&[GEMM])),
    ];
    let all = [
        import(&files[0]),
        import(&files[1]),
        try_import(&files).unwrap(),
    ];
    let holds = all.each_ref().map(|it| Holds::of(&open(it)).unwrap());
    assert_eq!(holds, [Holds::Timeline, Holds::Metrics, Holds::Both]);
    let folder = tempfile::tempdir().unwrap();
    let excerpt = open(&all[2]).excerpt(&[2..=2], folder.path()).unwrap();
    assert_eq!(Holds::of(&excerpt).unwrap(), Holds::Both);
}

fn compared(a: &Imported, b: &Imported) -> anyhow::Result<Option<KernelDiff>> {
    KernelDiff::of(
        (&open(a), Path::new("a")),
        (&open(b), Path::new("b")),
        Some(0.05),
    )
}

fn diff(a: &[Launch], b: impl AsRef<[u8]>) -> (String, Value) {
    let diff = compared(&import_bytes(report(a)), &import_bytes(b))
        .unwrap()
        .unwrap();
    (
        diff.page().to_string(),
        serde_json::to_value(&diff).unwrap(),
    )
}

#[test]
fn a_diff_names_the_kernel_and_the_shares_that_changed() {
    let retuned = ("void add<float, true>(float*)", 64, 900e3, 8.0, 55.0);
    let (page, found) = diff(&[GEMM, ADD], details(&[retuned, GEMM]));
    assert_eq!(
        column(&found["kernels"], "/verdict"),
        json!(["slower", "within_noise"])
    );
    assert_near(&found["kernels"][0]["change"], 0.5, 1e-9);
    assert_near(&found["kernel_time"]["change"], 0.375, 1e-9);
    assert_has(&found["gate"]["reason"], "add<float> changed by +50.0%");
    for words in [
        "DRAM 91% 55% -36 pts",
        "limit memory latency",
        "4096×128 64×128",
    ] {
        assert_has(unwrapped(&page), words);
    }
}

#[test]
fn the_gate_fails_on_what_is_slower_and_never_passes_what_it_cannot_see() {
    let gemms = |times: &[f64]| Vec::from_iter(times.iter().map(|&us| taking(GEMM, us * 1e3)));
    let tiny = ("tiny", 1, 2e3, 1.0, 1.0);
    for (a, b, outcome) in [
        (vec![GEMM, ADD, tiny], vec![tiny, ADD, GEMM], "passed"),
        (gemms(&[200.0]), gemms(&[208.0]), "passed"),
        (gemms(&[200.0]), gemms(&[100.0]), "passed"),
        (gemms(&[200.0]), gemms(&[212.0]), "regressed"),
        // One kernel's gain does not hide another's loss.
        (
            vec![GEMM, ADD],
            vec![taking(GEMM, 250e3), taking(ADD, 300e3)],
            "regressed",
        ),
        (vec![GEMM], vec![GEMM, ADD], "regressed"),
        // Shapes that share a geometry are not noise.
        (gemms(&[100.0, 900.0]), gemms(&[110.0, 990.0]), "regressed"),
        (vec![tiny], vec![taking(tiny, 2.2e3)], "inconclusive"),
        (gemms(&[200.0]), gemms(&[200.0, 200.0]), "inconclusive"),
        (
            gemms(&[200.0, 200.0]),
            gemms(&[150.0, 450.0]),
            "cannot_judge",
        ),
        (vec![GEMM], vec![ADD], "cannot_judge"),
    ] {
        assert_eq!(
            diff(&a, raw(&b)).1["gate"]["outcome"],
            outcome,
            "{a:?} {b:?}"
        );
    }
    let whole = raw(&[GEMM, ADD]);
    let cut = diff(&[GEMM, ADD], &whole[..whole.len() - 5]).1;
    assert_eq!(cut["gate"]["outcome"], "cannot_judge");
}

#[test]
fn metrics_are_not_compared_with_a_timeline() {
    let (metrics, trace) = (
        import_bytes(raw(&[GEMM])),
        import_events(&[traced("gemm", 132, 200)]),
    );
    assert_has(
        compared(&trace, &metrics).unwrap_err(),
        r#""b" is Nsight Compute's and "a" is a timeline"#,
    );
    assert!(compared(&trace, &trace).unwrap().is_none());
}
