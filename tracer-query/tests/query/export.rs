//! What a selection exports, and the warnings. `tests/test_export*.py` use real readers.

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};

use serde_json::{Value, json};
use tracer_export::{ExportFormat, ExportOptions, Selection};
use tracer_store::Table;

use crate::fixture::{EPOCH, Fixture, With, call, kernel, op, process, source, step};

fn options(selection: Selection) -> ExportOptions {
    ExportOptions {
        selection,
        ..ExportOptions::new(ExportFormat::Chrome)
    }
}

fn steps(ranges: impl IntoIterator<Item = RangeInclusive<u32>>) -> Selection {
    Selection {
        steps: Some(ranges.into_iter().collect()),
        ..Selection::default()
    }
}

fn times(range: Range<i64>) -> Selection {
    Selection {
        durations: Some(vec![range]),
        ..Selection::default()
    }
}

/// The file, and the warnings.
fn run(trace: &Fixture, options: &ExportOptions) -> anyhow::Result<(Vec<u8>, Vec<String>)> {
    let (mut out, mut warnings) = (Vec::new(), Vec::new());
    let mut warn = |warning: &str| warnings.push(warning.to_owned());
    tracer_export::export(&trace.open(), options, &mut out, &mut warn)?;
    Ok((out, warnings))
}

fn file(trace: &Fixture, selection: Selection) -> Value {
    serde_json::from_slice(&run(trace, &options(selection)).unwrap().0).unwrap()
}

fn slices(file: &Value) -> impl Iterator<Item = &Value> {
    let events = file["traceEvents"].as_array().unwrap().iter();
    events.filter(|event| event["ph"] == "X" || event["ph"] == "B")
}

fn names(trace: &Fixture, selection: Selection) -> BTreeSet<String> {
    let name = |event: &Value| event["name"].as_str().unwrap().to_owned();
    slices(&file(trace, selection)).map(name).collect()
}

/// Steps of 1000 ns, each with `launches` calls whose kernels run two steps later.
fn training(count: i64, launches: i64) -> Fixture {
    let mut trace = Fixture::new();
    trace.group_rows = 50;
    trace.add(Table::Steps, (0..count).map(|n| step(n, n * 1000, 1000)));
    let each = (0..count * launches).map(|n| (n + 1, n / launches, n * 1000 / launches));
    let calls = each
        .clone()
        .map(|(id, step, at)| call(id, "launch", at, 1).with(json!({"step": step})));
    trace.add(Table::RuntimeCalls, calls);
    let kernels = each.map(|(id, step, at)| {
        kernel(id + 1_000_000, "k", at + 2000, 1).with(json!({"step": step, "call_id": id}))
    });
    trace.add(Table::Kernels, kernels);
    trace
}

#[test]
fn skipping_row_groups_loses_no_row() {
    for seed in 0..4 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut trace = Fixture::new();
        trace.group_rows = 7;
        // Step n is from 100 n to 100 (n + 1). Steps 0 and 1 were not seen.
        let step_of = |at: i64| (at >= 200).then_some(at / 100);
        trace.add(Table::Steps, (2..20).map(|n| step(n, n * 100, 100)));
        // Each name, with the time on the host by which it is selected.
        let mut expected: Vec<_> = (2..20)
            .map(|n| (format!("ProfilerStep#{n}"), n * 100..n * 100 + 100))
            .collect();
        let (mut ops, mut calls, mut kernels) = (Vec::new(), Vec::new(), Vec::new());
        for n in 1..200 {
            let at = n * 10 + random.i64(-10..10);
            let dur = random.choice([0, 1, 5, 5, 5, 20, 20, 900]).unwrap();
            let (name, own) = (format!("row {n}"), json!({"step": step_of(at)}));
            expected.push((name.clone(), at..at + dur.max(1)));
            match random.u8(0..4) {
                0 => ops.push(op(n, &name, at, dur).with(own)),
                1 => kernels.push(kernel(n, &name, at, dur)),
                _ => {
                    calls.push(call(n, &name, at, dur).with(own.clone()));
                    let name = format!("work {n}");
                    let work = kernel(n + 1000, &name, at + random.i64(-20..400), dur);
                    kernels.push(work.with(own).with(json!({"call_id": n})));
                    expected.push((name, at..at + 1));
                }
            }
        }
        trace.add(Table::Ops, ops);
        trace.add(Table::RuntimeCalls, calls);
        trace.add(Table::Kernels, kernels);

        let within = |window: Range<i64>| -> BTreeSet<_> {
            let meets = |time: &Range<i64>| time.start < window.end && window.start < time.end;
            let kept = expected.iter().filter(|(_, time)| meets(time));
            kept.map(|(name, _)| name.clone()).collect()
        };
        for _ in 0..3 {
            let [first, other] = [random.u32(2..9), random.u32(11..20)];
            let [a, b] = [first, other].map(|n| i64::from(n) * 100);
            let both = &within(a..a + 200) | &within(b..b + 100);
            let selection = steps([first..=first + 1, other..=other]);
            assert_eq!(names(&trace, selection), both, "seed {seed}");

            let (start, length) = (random.i64(0..1700), random.i64(1..150));
            let kept = within(200 + start..200 + start + length);
            let selection = times(start..start + length);
            assert_eq!(names(&trace, selection), kept, "seed {seed}");
        }
    }
}

#[test]
fn parts_outside_the_selection_are_not_read() {
    let trace = training(4, 1);
    let late = op(9, "late", 3500, 1).with(json!({"step": 3}));
    let part = trace.add(Table::Ops, [late]);
    // The footer stays whole.
    let mut bytes = std::fs::read(&part).unwrap();
    bytes[4..200].fill(0xff);
    std::fs::write(&part, bytes).unwrap();
    assert_eq!(slices(&file(&trace, steps([1..=1]))).count(), 3);
    assert!(run(&trace, &options(steps([3..=3]))).is_err());
}

#[test]
fn only_spans_that_reach_far_outside_are_cut() {
    let trace = training(9, 1);
    let open = json!({"dur_ns": null, "status": "open", "tid": 42});
    let ops = [
        op(1, "epoch", 0, 9000),
        op(2, "straddles", 3900, 200),
        op(3, "hung", 10, 0).with(open),
        op(4, "before", 3950, 50),
    ];
    trace.add(Table::Ops, ops);
    let file = file(&trace, steps([4..=4]));
    assert_eq!(file["baseTimeNanoseconds"], EPOCH + 3000);
    assert_eq!(file["metadata"]["selection"], "--steps 4");
    let ops = slices(&file).filter(|event| event["cat"] == "cpu_op");
    let ops = ops.map(|e| json!([e["name"], e["ts"], e["dur"], e["args"]["cut from (ns)"]]));
    let expected = [
        json!(["epoch", 0.0, 3.0, 9000]),
        json!(["hung", 0.0, null, "unknown"]),
        json!(["straddles", 0.9, 0.2, null]),
    ];
    assert_eq!(ops.collect::<Vec<_>>(), expected);
}

#[test]
fn the_metadata_covers_only_the_selection() {
    let trace = training(9, 2);
    trace.add(Table::Processes, [process("train", 12_000)]);
    let sources = [("cuda_calls", 12_000), ("cupti", 12_000), ("ops", 500)];
    trace.add(Table::Sources, sources.map(|(it, end)| source(it, 0, end)));
    let metadata = &file(&trace, steps([1..=2, 6..=6]))["metadata"];
    let covered = |table: &str| -> Value {
        let time = |ns: &Value| ns.as_i64().map(|ns| ns - EPOCH);
        let rows = metadata[table].as_array().unwrap().iter();
        rows.map(|it| json!([it["source"], time(&it["start_ns"]), time(&it["end_ns"])]))
            .collect()
    };
    assert_eq!(covered("processes"), json!([[null, 1000, 7000]]));
    let expected = json!([
        ["cuda_calls", 1000, 3000],
        ["cuda_calls", 6000, 7000],
        // Kernels run two steps after their calls.
        ["cupti", 2501, 4501],
        ["cupti", 7501, 8501],
        ["ops", null, null],
    ]);
    assert_eq!(covered("sources"), expected);
}

#[test]
fn without_steps_times_count_from_the_first_row_of_any_rank() {
    let trace = Fixture::new();
    trace.add_to(3, Table::Ops, [op(1, "first", 500, 5)]);
    trace.add_to(5, Table::Ops, [op(2, "a", 600, 5), op(3, "b", 700, 5)]);
    let selection = Selection {
        ranks: Some(vec![5..=5]),
        ..times(100..200)
    };
    assert_eq!(names(&trace, selection.clone()), ["a".to_owned()].into());
    assert_eq!(file(&trace, selection)["distributedInfo"]["rank"], 5);
    assert_eq!(file(&trace, times(0..999)).get("distributedInfo"), None);
    assert_eq!(
        run(&trace, &options(steps([0..=0])))
            .unwrap_err()
            .to_string(),
        "--steps 0 selects nothing: the trace has no steps, the times 0s-201ns, and ranks 3,5"
    );
}

#[test]
fn what_was_asked_for_in_vain_is_said() {
    let trace = training(3, 1);
    trace.add(Table::Steps, [step(3, 3000, 1000)]);
    let tail = op(7, "unfinished", 4100, 5).with(json!({"step": 4}));
    trace.add(Table::Ops, [tail]);
    let warnings = |selection| run(&trace, &options(selection)).unwrap().1;
    assert_eq!(warnings(steps([1..=99])), [""; 0]);
    assert_eq!(warnings(steps([4..=4])), [""; 0]);
    assert_eq!(
        warnings(steps([1..=1, 8..=9])),
        ["--steps 8-9 is not there: the trace has steps 0-3, the times 0s-4110ns, and rank 0"]
    );
    assert!(warnings(steps([3..=3]))[0].contains("only the steps themselves"));
}

#[test]
fn a_file_that_is_too_large_gets_a_window_that_fits() {
    let trace = training(20, 50);
    for format in [ExportFormat::Chrome, ExportFormat::Perfetto] {
        let mut options = ExportOptions::new(format);
        let whole = run(&trace, &options).unwrap().0;
        options.browser_limit = whole.len() as u64;
        assert_eq!(run(&trace, &options).unwrap().1, [""; 0]);

        for (given, share, advice) in [
            (Selection::default(), 3, "add --steps 0-"),
            (steps([7..=19]), 3, "narrow it to --steps 7-"),
            (Selection::default(), 30, "add --durations 0s-"),
            (steps([7..=19]), 30, "add --durations 7us-"),
        ] {
            options.browser_limit = whole.len() as u64 / share;
            options.selection = given;
            let warnings = run(&trace, &options).unwrap().1;
            assert_eq!(warnings.len(), 1);
            let end = warnings[0].split_once(advice).expect(&warnings[0]).1;
            let from = if advice.contains('7') { 7 } else { 0 };
            match end.strip_suffix("ns") {
                None => options.selection = steps([from..=end.parse().unwrap()]),
                Some(ns) => {
                    let window = i64::from(from) * 1000..ns.parse().unwrap();
                    options.selection.durations = Some(vec![window]);
                }
            }
            let (part, warnings) = run(&trace, &options).unwrap();
            assert_eq!(warnings, [""; 0]);
            let limit = options.browser_limit as usize;
            assert!((limit / 4..=limit).contains(&part.len()), "{advice}");
        }
    }
}
