//! `diff` on noisy profiles with planted changes.

use std::collections::BTreeSet;
use std::f64::consts::TAU;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::checks::{assert_has, assert_lacks, assert_near, items, number, text};
use crate::imported::{Imported, diff, diff_with_limit, gate, import, import_events, printed_diff};
use crate::inputs::{Scratch, launch, launched, rank, span, step};

const GEMM: &str = "ampere_sgemm_128x64_nn";
const SOFTMAX: &str = "softmax_warp_forward<float>";
const LISTS: [&str; 4] = ["ops_on_host", "ops_on_device", "categories", "kernels"];
/// The standard deviation of a time, as a share of it.
const NOISE: f64 = 0.03;

/// A job that waits for each kernel. Its pace drifts from step to step.
struct Job {
    seed: u64,
    /// Each op, its kernel, and its microseconds on the host and on the device.
    ops: Vec<(String, String, [f64; 2])>,
    steps: usize,
    /// After each step, in turn.
    idle_us: &'static [i64],
    marks_steps: bool,
    records_ops: bool,
}

fn job(seed: u64) -> Job {
    let empty = Job {
        seed,
        ops: Vec::new(),
        steps: 40,
        idle_us: &[100],
        marks_steps: true,
        records_ops: true,
    };
    let large =
        empty
            .op("aten::mm", GEMM, [100.0, 3000.0])
            .op("aten::_softmax", SOFTMAX, [50.0, 400.0]);
    (0..30).fold(large, |job, n| {
        let times = [20 + n, 30 + n].map(f64::from);
        job.op(
            &format!("aten::op{n}"),
            &format!("elementwise_kernel<{n}>"),
            times,
        )
    })
}

fn baseline() -> Imported {
    job(1).import()
}

impl Job {
    fn without(mut self, op: &str) -> Self {
        self.ops.retain(|it| it.0 != op);
        self
    }

    /// Adds or replaces it.
    fn op(self, op: &str, kernel: &str, times: [f64; 2]) -> Self {
        let mut job = self.without(op);
        job.ops.push((op.into(), kernel.into(), times));
        job
    }

    fn steps(self, steps: usize) -> Self {
        Self { steps, ..self }
    }

    fn idle(self, idle_us: &'static [i64]) -> Self {
        Self { idle_us, ..self }
    }

    fn unmarked(self) -> Self {
        Self {
            marks_steps: false,
            ..self
        }
    }

    fn events(&self) -> Vec<Value> {
        let mut rng = Rng::with_seed(self.seed);
        let mut noise = || NOISE * (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (TAU * rng.f64()).cos();
        let (mut events, mut now, mut drift) = (Vec::new(), 1000, 0.0);
        for (number, idle_us) in (0..self.steps).zip(self.idle_us.iter().cycle()) {
            let start = now;
            drift = 0.6 * drift + noise();
            for (op, kernel, times) in &self.ops {
                let [host, device] = times.map(|us| (us * (1.0 + drift + noise())).round() as i64);
                let id = events.len() + 1;
                // A job without marks has no period either.
                let op = match self.marks_steps {
                    true => op.clone(),
                    false => format!("{op}_{number}"),
                };
                events.extend(self.records_ops.then(|| span("cpu_op", &op, now + 1, host)));
                events.extend([
                    launch(now + 2, 2, id),
                    launched(kernel, now + 1 + host, device, id),
                ]);
                now += 1 + host + device;
            }
            now += idle_us;
            events.extend(self.marks_steps.then(|| step(number, start, now - start)));
        }
        events
    }

    fn import(&self) -> Imported {
        import_events(&self.events())
    }
}

/// The name and the verdict of each change that noise does not explain.
fn clear<'a>(rows: impl IntoIterator<Item = &'a Value>) -> Value {
    let clear = rows
        .into_iter()
        .filter(|it| it["verdict"] == "slower" || it["verdict"] == "faster");
    clear.map(|it| json!([it["name"], it["verdict"]])).collect()
}

#[test]
fn like_runs_rarely_alarm() {
    let (mut by_step_time, mut by_rows) = (0, 0);
    for seed in 0..12 {
        let [a, b] = [seed, 100 + seed].map(|seed| job(seed).steps(24).import());
        let found = diff(&a, &b);
        by_step_time += items(&clear([&found["step_time"]])).len();
        by_rows += usize::from(clear(LISTS.iter().flat_map(|it| items(&found[it]))) != json!([]));
    }
    assert!(
        by_step_time <= 1 && by_rows <= 1,
        "{by_step_time} and {by_rows} alarms"
    );
}

#[test]
fn a_planted_regression_comes_first() {
    let changed = job(2).op("aten::_softmax", SOFTMAX, [50.0, 1400.0]);
    let events = changed
        .op("aten::op3", "elementwise_kernel<3>", [8.0, 33.0])
        .events();
    let steps = events.iter().filter(|it| it["cat"] == "user_annotation");
    let mut times_ns = Vec::from_iter(steps.map(|it| 1000.0 * number(&it["dur"])));
    times_ns.sort_by(f64::total_cmp);

    let (a, b) = (baseline(), import_events(&events));
    let found = diff(&a, &b);
    assert_near(
        &found["step_time"]["b_ns"],
        times_ns.iter().sum::<f64>() / 40.0,
        1.0,
    );
    assert_eq!(
        number(&found["b"]["median_step_ns"]),
        times_ns[19].midpoint(times_ns[20])
    );
    assert_eq!(
        clear(items(&found["ops_on_device"])),
        json!([["aten::_softmax", "slower"]])
    );
    assert_eq!(
        clear(items(&found["ops_on_host"])),
        json!([["aten::op3", "faster"]])
    );
    assert_eq!(found["kernels"][0]["name"], SOFTMAX);
    assert_eq!(found["categories"][0]["name"], "softmax");
    for row in [
        &found["kernels"][0],
        &found["busy_time"],
        &found["step_time"],
    ] {
        assert_near(&row["change_ns"], 1e6, number(&row["noise_ns"]));
        assert!(number(&row["noise_ns"]) < 5e5, "{row}");
    }
    assert_eq!(found["warnings"], json!([]));

    let (page, _) = printed_diff(&a, &b, "b", None);
    assert!(page.starts_with("B is slower than A"), "{page}");
    assert_has(page.split("\n\n").next().unwrap(), "aten::_softmax");
}

#[test]
fn new_and_vanished_are_shown_however_small() {
    let b = job(2)
        .without("aten::op0")
        .op("aten::tiny", "tiny_kernel", [5.0, 1.0]);
    let (a, b) = (baseline(), b.import());
    let found = diff(&a, &b);
    let kernels = items(&found["kernels"])
        .iter()
        .filter(|it| it["presence"] != "both");
    assert_eq!(
        Value::from_iter(kernels.map(|it| (text(&it["name"]), it["presence"].clone()))),
        json!({"tiny_kernel": "new", "elementwise_kernel<0>": "vanished"})
    );
    let (page, _) = printed_diff(&a, &b, "b", None);
    for (op, remark) in [("aten::tiny ", " new"), ("aten::op0 ", " vanished")] {
        let lines = page
            .lines()
            .map(str::trim)
            .filter(|it| it.starts_with(op) && it.ends_with(remark));
        assert_eq!(lines.count(), 2, "{page}");
    }
}

#[test]
fn time_outside_the_operators_is_called_that() {
    let found = diff(&baseline(), &job(2).idle(&[3000]).import());
    assert_has(&found["conclusion"], "outside the operators");
}

#[test]
fn the_gate_has_four_outcomes() {
    let a = baseline();
    for (b, outcome) in [
        (job(2), "passed"),
        (job(2).idle(&[2000]), "regressed"),
        (job(2).steps(3).idle(&[0, 1000, 0]), "inconclusive"),
        (job(2).steps(3).idle(&[100, 4000, 2000]), "cannot_judge"),
        (job(2).steps(1).idle(&[2000]), "cannot_judge"),
        (job(2).unmarked(), "cannot_judge"),
    ] {
        assert_eq!(gate(&a, &b.import()), outcome);
    }
}

#[test]
fn the_gate_minds_its_limit_and_direction() {
    let (a, b) = (baseline(), job(2).idle(&[2000]).import());
    assert_eq!(
        diff_with_limit(&a, &b, Some(0.5))["gate"]["outcome"],
        "passed"
    );
    assert_eq!(gate(&b, &a), "passed");
}

#[test]
fn with_one_step_or_none_noise_is_unknown() {
    let a = baseline();
    let found = diff(&a, &job(2).steps(1).import());
    assert_has(&found["conclusion"], "noise is unknown");
    assert_eq!(found["per"], "step");
    let noises = LISTS
        .iter()
        .flat_map(|it| items(&found[it]))
        .map(|row| text(&row["noise_ns"]));
    assert_eq!(BTreeSet::from_iter(noises), ["null".to_owned()].into());

    let found = diff(&a, &job(2).steps(10).unmarked().import());
    assert_has(&found["conclusion"], "totals of the whole traces");
    assert_eq!(found.get("step_time"), Some(&Value::Null));
    let gemm = items(&found["kernels"])
        .iter()
        .find(|it| it["name"] == GEMM)
        .unwrap();
    assert_eq!(
        (number(&gemm["a_calls"]), number(&gemm["b_calls"])),
        (40.0, 10.0)
    );
    assert_eq!(gemm["verdict"], "noise_unknown");
}

#[test]
fn a_side_without_ops_is_compared_by_its_kernels() {
    let b = Job {
        records_ops: false,
        ..job(2).op("aten::mm", GEMM, [100.0, 4000.0])
    };
    let found = diff(&baseline(), &b.import());
    for list in ["ops_on_host", "ops_on_device"] {
        assert_eq!(found.get(list), Some(&Value::Null));
    }
    assert_eq!(
        clear(items(&found["categories"])),
        json!([["matmul", "slower"]])
    );
    assert_has(
        &found["warnings"],
        "the levels differ (A: full; B: minimal)",
    );
}

#[test]
fn ranks_are_averaged_and_add_no_samples() {
    let [a_logs, b_logs] = [1, 2].map(|seed| {
        let (logs, events) = (Scratch::new(), job(seed).events());
        for number in 0..4 {
            logs.profile_with(&format!("{number}.json"), &events, rank(number));
        }
        logs
    });
    let (one_a, all_a) = (baseline(), import(a_logs.path()));
    let (alone, together) = (
        diff(&one_a, &job(2).import()),
        diff(&all_a, &import(b_logs.path())),
    );
    for time in ["step_time", "busy_time"] {
        for figure in ["a_ns", "b_ns", "noise_ns"] {
            let expected = number(&alone[time][figure]);
            assert_near(&together[time][figure], expected, 1e-6 * expected);
        }
    }

    b_logs.profile_with("2.json", &job(2).idle(&[3000]).events(), rank(2));
    let all_b = import(b_logs.path());
    assert_eq!(
        clear(items(&diff(&all_a, &all_b)["ranks"])),
        json!([["rank 2", "slower"]])
    );
    assert_has(&diff(&one_a, &all_b)["warnings"][0], "the ranks differ");
}

#[test]
fn names_stay_text() {
    let names = ["</script>", "=1+1", "\x1b[2J\u{9b}\u{202e}"];
    let b = names
        .iter()
        .fold(job(2), |job, name| job.op(name, name, [900.0; 2]));
    let (page, json) = printed_diff(&baseline(), &b.import(), "\x1b[1m.json", None);
    let changed = clear(items(&json.parse::<Value>().unwrap()["kernels"]));
    let changed = items(&changed).iter().map(|it| it[0].as_str().unwrap());
    assert_eq!(BTreeSet::from_iter(changed), names.into());
    assert!(!format!("{page}{json}").contains(['\x1b', '\u{9b}', '\u{202e}']));
    assert_lacks(json, "</script>");
    for shown in ["</script>", "=1+1", r"\u{1b}[2J"] {
        assert_has(&page, shown);
    }
}
