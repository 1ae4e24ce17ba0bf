//! What is no trace is refused with its cause. `try_import` checks that nothing is left.

use serde_json::json;

use crate::checks::assert_has;
use crate::imported::refusal;
use crate::inputs::{Scratch, gzip, kernel, span};

#[track_caller]
fn assert_refused(content: impl AsRef<[u8]>, cause: &str) {
    let scratch = Scratch::new();
    let good = scratch.profile("good.json", &[kernel("gemm", 100, 10)]);
    assert_has(refusal(&[good, scratch.write("file", content)]), cause);
    assert_eq!(scratch.path().read_dir().unwrap().count(), 2);
}

#[test]
fn a_file_without_events() {
    assert_refused("", "it is empty");
    assert_refused(gzip(b" \n"), "it is empty");
    assert_refused("name,dur\ngemm,3\n", "neither JSON nor SQLite");
    assert_refused(r#"{"a": [1]}"#, r#"no "traceEvents""#);
    assert_refused("[1, 2]", "does not hold trace events");
    assert_refused(r#"{"traceEvents": []}"#, "no operators, calls or kernels");
    assert_refused(
        json!([span("v8", "Compile", 1, 1)]).to_string(),
        r#"such as "v8""#,
    );
}

#[test]
fn a_file_beyond_a_limit() {
    let good = kernel("gemm", 100, 10);
    assert_refused("[".repeat(100_000), "deeper than 128 levels");
    let deep = format!(r#"[{good},{{"ph":"X","args":{{"a":{}"#, "[".repeat(129));
    assert_refused(deep, "deeper than 128 levels");
    let huge = format!(r#"[{good},{{"name":"{}"}}]"#, "x".repeat(18 << 20));
    assert_refused(huge, "larger than 16 MiB");
    let begun = (0..=1 << 18).map(|n| format!(r#"{{"ph":"B","tid":{},"ts":1}},"#, n % 999));
    assert_refused(
        format!("[{}", String::from_iter(begun)),
        "262144 spans have begun",
    );
}

#[test]
fn a_file_that_was_damaged_on_its_way() {
    let mut packed = gzip(json!([kernel("gemm", 100, 10)]).to_string().as_bytes());
    packed.splice(packed.len() - 8.., *b"12345678");
    assert_refused(packed, "damaged");
    assert_refused(b"\n\x89\x3c\x12\x0e/host:metadata", "damaged or cut short");
    assert_refused(
        b"\n\xef\xbf\xbd\x06\x08\x02\x12\n/device:TPU:0",
        "saved as text",
    );
    assert_refused(
        "version https://git-lfs.github.com/spec/v1\noid sha256:4d",
        "git lfs pull",
    );
    assert_refused(
        r#"{"rocprofiler-sdk-tool": [{"metadata": {"pid""#,
        "cut short",
    );
    assert_refused(
        [&b"SQLite format 3\0"[..], &[1; 200]].concat(),
        "database is damaged",
    );
}

#[test]
fn text_in_another_encoding() {
    let events = json!([kernel("gemm", 100, 10)]);
    for file in [json!({"traceEvents": events}), events] {
        for mark in ["\u{feff}", ""] {
            let units: Vec<_> = format!("{mark}{file}").encode_utf16().collect();
            for order in [u16::to_le_bytes, u16::to_be_bytes] {
                let content = Vec::from_iter(units.iter().copied().flat_map(order));
                assert_refused(&content, "it is not a trace");
                assert_refused(&content, "UTF-8");
            }
        }
    }
}

#[test]
fn an_existing_output_is_left_alone() {
    struct Silent;
    impl tracer_import::Observer for Silent {
        fn warn(&self, _: &str) {}
    }
    let scratch = Scratch::new();
    let files = [scratch.profile("a.json", &[kernel("gemm", 100, 10)])];
    let error = tracer_import::import(&files, scratch.path(), None, &Silent).unwrap_err();
    assert_has(format!("{error:#}"), "already exists");
    let left = scratch
        .path()
        .read_dir()
        .unwrap()
        .map(|it| it.unwrap().path());
    assert_eq!(Vec::from_iter(left), files);
}
