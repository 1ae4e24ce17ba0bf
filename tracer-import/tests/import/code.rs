//! Layers, lines and slow steps, on files whose every figure is known. Times are in microseconds.

use serde_json::{Value, json};

use crate::imported::import_events;
use crate::inputs::{With, span};

const STEP: i64 = 10_000;

fn frame(name: &str, start: i64, duration: i64) -> Value {
    span("python_function", name, start, duration)
}

/// Four blocks of 100 forward, with an op of 60, and 200 backward. `slow` adds to the third's
/// forward pass, between ops.
fn step(number: i64, start: i64, slow: i64) -> Vec<Value> {
    let mut events = vec![frame("nn.Module: Net_0", start, 400 + slow)];
    for block in 0..4 {
        let at = start + 100 * block + if block > 2 { slow } else { 0 };
        let length = 100 + if block == 2 { slow } else { 0 };
        let sequence =
            |thread| json!({"Sequence number": 4 * number + block, "Fwd thread id": thread});
        let node = "autograd::engine::evaluate_function: MmBackward0";
        let back = start + slow + 1600 - 200 * block;
        events.extend([
            frame(&format!("nn.Module: Block_{block}"), at, length),
            frame("model.py(7): forward", at + 1, length - 2),
            span("cpu_op", "aten::mm", at + 10, 60).args(sequence(0)),
            span("cpu_op", node, back, 200).args(sequence(1)),
            span("cpu_op", "aten::mm", back + 10, 150),
        ]);
    }
    events
}

/// `extra` gives what else happens in a step, from a time on, and how long that takes.
fn steps(count: i64, slow: i64, extra: impl Fn(i64, i64) -> (Vec<Value>, i64)) -> Vec<Value> {
    let (mut events, mut start) = (Vec::new(), STEP);
    for number in 0..count {
        let (more, duration) = extra(number, start + STEP / 2);
        let name = format!("ProfilerStep#{number}");
        events.push(span("user_annotation", &name, start, STEP + duration));
        events.extend(step(number, start, slow).into_iter().chain(more));
        start += STEP + duration;
    }
    events.push(frame("train.py(1): <module>", STEP - 1, start - STEP + 2));
    events
}

#[test]
fn layers_have_their_calls_and_both_passes() {
    let trace = import_events(&steps(5, 1000, |_, _| (Vec::new(), 0)));
    assert_eq!(
        trace.table(
            "SELECT layer, class, calls, forward_ns / 5000, backward_ns / 5000, self_forward_ns
             FROM layers WHERE layer IN ('Net_0', 'Block_1', 'Block_2') ORDER BY layer"
        ),
        json!([
            ["Block_1", "Block", 5, 100, 200, 500_000],
            ["Block_2", "Block", 5, 1100, 200, 5_500_000],
            ["Net_0", "Net", 5, 1400, 800, 0],
        ])
    );
    assert_eq!(
        trace.pairs("SELECT basis, count(*) FROM op_sources WHERE name = 'aten::mm' AND source_line = 'model.py:7' GROUP BY 1"),
        json!({"exact": 20, "forward": 20})
    );
    assert_eq!(
        trace.count("ops b JOIN ops f ON f.id = b.forward_id AND f.site_id = b.site_id"),
        40
    );
}

#[test]
fn the_odd_one_among_repeated_layers_is_found() {
    let odd = |slow| {
        let trace = import_events(&steps(5, slow, |_, _| (Vec::new(), 0)));
        trace.table("SELECT layer, direction, total_ns / usual_ns, source_line FROM odd_layers")
    };
    assert_eq!(odd(1000), json!([["Block_2", "forward", 11, "model.py:7"]]));
    assert_eq!(odd(30), json!([]));
}

#[test]
fn slow_steps_are_labelled_and_kept_out_of_the_usual_one() {
    let trace = import_events(&steps(12, 0, |number, at| {
        let stack: &[&str] = match number {
            1..=7 => &[
                "loop.py(3): run",
                "torch/_dynamo/convert_frame.py(9): _compile",
            ],
            8 => &["loop.py(5): keep", "torch/serialization.py(9): save"],
            10 => &["data.py(2): preprocess"],
            _ => return (Vec::new(), 0),
        };
        let frames = stack
            .iter()
            .zip(0..)
            .map(|(name, depth)| frame(name, at + depth, 50_000 - 2 * depth));
        (frames.collect(), 50_000)
    }));
    assert_eq!(
        trace.table(
            "SELECT count(*), usual_ns, label, cause, source_line FROM slow_steps
             GROUP BY 2, 3, 4, 5 ORDER BY min(step)"
        ),
        json!([
            [7, 10_000_000, "compilation", "compilation", "loop.py:3"],
            [1, 10_000_000, "checkpoint", "python", "loop.py:5"],
            [1, 10_000_000, null, "python", "data.py:2"],
        ])
    );
    assert_eq!(
        trace.row("SELECT count(*), max(dur_ns) FROM compilations"),
        json!([7, 49_998_000])
    );
}

#[test]
fn steady_steps_have_no_slow_one() {
    for seed in 0..20 {
        let jitter = |number: i64, _| {
            (
                Vec::new(),
                fastrand::Rng::with_seed(seed + number as u64).i64(0..2000),
            )
        };
        assert_eq!(import_events(&steps(30, 0, jitter)).count("slow_steps"), 0);
    }
}
