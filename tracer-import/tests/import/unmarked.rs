//! Steps in files that mark none, and `--step-on`.

use serde_json::{Value, json};

use crate::checks::text;
use crate::imported::{import, import_events, try_import_on};
use crate::inputs::{Scratch, With, launch, launched, span, step};
use crate::samples;

/// Requests of 1.3 ms that come every 23 ms, on two threads that overlap.
fn server() -> Vec<Value> {
    let request = |(number, tid): (i64, i64)| {
        let ts = 1000 + 23_000 * number + 100 * tid;
        let handle = span("python_function", "app/server.py(7): handle", ts, 1300);
        let product = span("cpu_op", "aten::mm", ts + 100, 500);
        let rest = span("cpu_op", "aten::relu", ts + 700, 500);
        [handle, product, rest].map(|it| it.with(json!({"tid": tid})))
    };
    let requests = (0..4).flat_map(|number| [(number, 1), (number, 2)]);
    requests.flat_map(request).collect()
}

#[test]
fn a_named_function_overrules_the_files_steps_and_ends_with_its_span() {
    let (scratch, events) = (
        Scratch::new(),
        [server(), vec![step(7, 1, 99_000)]].concat(),
    );
    let file = [scratch.profile("a.json", &events)];
    let trace = try_import_on(&file, Some("Server.handle")).unwrap();
    assert_eq!(
        trace.table("SELECT tid, dur_ns, count(*) FROM steps GROUP BY 1, 2 ORDER BY 1"),
        json!([[1, 1_300_000, 4], [2, 1_300_000, 4]])
    );
    let own = "ops JOIN steps USING (step, tid) WHERE kind = 'op'";
    assert_eq!(trace.count(own), 16);

    let trace = try_import_on(&file, Some("handel")).unwrap();
    trace.assert_warned(r#"the nearest were "handle""#);
    assert_eq!(trace.count("steps"), 0);
}

#[test]
fn requests_are_found_with_no_name() {
    let steps = "SELECT source, dur_ns, count(*) FROM steps GROUP BY 1, 2";
    assert_eq!(
        import_events(&server()).row(steps),
        json!(["pattern", 1_100_000, 8])
    );
}

#[test]
fn launches_alone_have_a_period() {
    let mut events = Vec::new();
    for id in 1..=35 {
        let (ts, name) = (
            100 * id as i64,
            ["load", "a", "b", "a", "b", "a", "b"][(id - 1) % 7],
        );
        events.extend([launch(ts, 10, id), launched(name, ts + 20, 30, id)]);
        events.extend(
            (id % 7 == 0).then(|| span("cuda_runtime", "cudaStreamSynchronize", ts + 15, 40)),
        );
    }
    let each = "SELECT count(*) FROM kernels JOIN steps USING (step) GROUP BY step";
    assert_eq!(
        import_events(&events).table(each),
        json!([[7], [7], [7], [7], [7]])
    );
}

/// A step that is found shares four fifths of its time with one that was marked.
#[test]
fn real_traces_without_their_marks_give_the_same_steps_or_none() {
    let Some(folder) = samples::folder("real") else {
        return;
    };
    let mut found_in = 0;
    for name in samples::expected(&folder).keys() {
        let path = folder.join(name);
        if !name.ends_with(".json.gz") || name.contains("dlrm") && !name.contains("rank0") {
            continue;
        }
        let times = |trace: crate::imported::Imported| -> Vec<_> {
            let rows = trace.rows("SELECT start_ns, start_ns + dur_ns, source FROM steps");
            let time = |it: &Value| it.as_i64().unwrap();
            (rows
                .iter()
                .map(|it| (time(&it[0])..time(&it[1]), text(&it[2]))))
            .collect()
        };
        let marks = ["ProfilerStep#", "\"step_num\"", "\"group_id\"", "execute_"];
        let unmark = |text: String, mark: &&str| {
            text.replace(mark, &mark.to_lowercase().replace(['#', '_'], "-"))
        };
        let bare = marks.iter().fold(samples::unzip(&path), unmark);
        let found = times(import(Scratch::new().write("a.json", bare)));
        found_in += usize::from(!found.is_empty());
        if found.is_empty() {
            continue;
        }
        let marked = times(import(&path));
        eprintln!("{name}: {marked:?} {found:?}");
        for (step, source) in &found {
            assert_ne!(source, "profiler", "{name}");
            let shared_ns =
                |it: &std::ops::Range<i64>| it.end.min(step.end) - it.start.max(step.start);
            let is_same = |it: &std::ops::Range<i64>| {
                10 * shared_ns(it) >= 8 * (it.end - it.start).max(step.end - step.start)
            };
            assert!(
                marked.iter().any(|it| is_same(&it.0)),
                "{name}: {step:?} in {marked:?}"
            );
        }
    }
    assert!(found_in >= 2);
}
