//! Training loops, written one letter a span.

use tracer_store::event::SpanKind::{Annotation, Autograd};
use tracer_store::event::{BACKWARD, Tid};
use tracer_store::rows::StepSource::{self, *};

use crate::capture::{Capture, SECOND};

/// - `f` forward, `d` a fetch from a DataLoader, `z` zero_grad, `u` GradScaler.update
/// - `b` backward, `B` the same with another nested on the autograd thread
/// - `o` an optimizer, `O` a subclass of one, `C` one whose closure does the passes
/// - `j` a call of another framework's compiled function
/// - `.` a second passes
fn play(c: &mut Capture, script: &str) {
    let optimizer = "Optimizer.step#SGD.step";
    for letter in script.chars() {
        match letter {
            'f' => c.op("forward", |c| c.launch("k")),
            'd' => c.span(Annotation, "enumerate(DataLoader)#Iter.__next__", |c| {
                c.op("stack", |_| ())
            }),
            'z' => c.span(Annotation, "Optimizer.zero_grad#SGD.zero_grad", |_| ()),
            'u' => c.op("aten::_amp_update_scale_", |_| ()),
            'b' => c.span(Autograd, BACKWARD, |_| ()),
            'B' => c.span(Autograd, BACKWARD, |c| {
                c.tid = Tid(2);
                play(c, "fbfb");
                c.tid = Tid(1);
            }),
            'o' => c.span(Annotation, optimizer, |_| ()),
            'O' => c.span(Annotation, "Optimizer.step#Mine.step", |c| play(c, "of")),
            'C' => c.span(Annotation, optimizer, |c| play(c, "zfbzfb")),
            'j' => c.span(Annotation, "Step#augment", |_| ()),
            '.' => c.wait(SECOND),
            _ => assert_eq!(letter, ' '),
        }
    }
}

fn run(script: &str) -> Capture {
    let mut c = Capture::new();
    play(&mut c, script);
    assert_eq!(c.finish(), []);
    let steps = &c.rows.steps;
    assert!(
        steps
            .iter()
            .zip(0..)
            .all(|(row, step)| row.step == step && row.probed)
    );
    assert!(
        steps
            .windows(2)
            .all(|two| two[0].start_ns + two[0].dur_ns == two[1].start_ns)
    );
    for op in &c.rows.ops {
        let within = steps
            .iter()
            .find(|row| (0..row.dur_ns).contains(&(op.start_ns - row.start_ns)));
        let whole = op.step.filter(|&step| (step as usize) < steps.len());
        assert_eq!(whole, within.map(|row| row.step));
    }
    c
}

/// Each step's source and micro-batches.
fn steps(script: &str) -> Vec<(StepSource, u64)> {
    let rows = run(script).rows.steps;
    rows.iter()
        .map(|row| (row.source, row.microbatches.unwrap_or(0)))
        .collect()
}

fn kernel_steps(script: &str) -> Vec<Option<u32>> {
    run(script)
        .rows
        .kernels
        .iter()
        .map(|row| row.attribution.step)
        .collect()
}

#[test]
fn a_step_ends_with_its_last_outermost_optimizer() {
    for step in [
        "dzfbo",
        "fboz",
        "fbozoz",
        "fbO",
        "fBo",
        "fbo.o",
        "fb...o...",
    ] {
        assert_eq!(steps(&step.repeat(4)), [(Optimizer, 1); 3], "{step}");
    }
    assert_eq!(steps("CCC"), [(Optimizer, 2); 2]);
    assert_eq!(
        kernel_steps("fbofo fbofo f"),
        [None, None, Some(0), Some(0), Some(1)]
    );
}

#[test]
fn rows_of_the_autograd_thread_are_in_the_step() {
    assert_eq!(
        kernel_steps("bo Bo Bo"),
        [Some(0), Some(0), Some(1), Some(1)]
    );
}

#[test]
fn a_step_cut_off_between_its_optimizers_is_not_whole() {
    assert_eq!(steps("oo fboo fboo fbo"), [(Optimizer, 1); 2]);
}

#[test]
fn accumulation_is_never_taken_for_steps() {
    assert_eq!(steps(&"dfb dfb dfb oz".repeat(3)), [(Optimizer, 3); 2]);
    assert_eq!(
        steps(&("dfb".repeat(256) + ".oz").repeat(2)),
        [(Optimizer, 256)]
    );
    // Longer than rows can be held.
    assert_eq!(
        steps(&("dfb.".repeat(100) + "oz").repeat(2)),
        [(Optimizer, 100)]
    );
}

#[test]
fn an_overflow_ends_its_step_at_the_scalers_update() {
    let expected = [
        (Scaler, 1),
        (Optimizer, 1),
        (Scaler, 2),
        (Optimizer, 1),
        (Scaler, 1),
    ];
    assert_eq!(steps("zfbu zfbu zfbou zfbfbu zfbo...u zfbu"), expected);
    assert_eq!(steps(&"zfbu".repeat(20)), [(Scaler, 1); 19]);
    assert_eq!(steps("u zfbou"), [(Optimizer, 1)]);
}

#[test]
fn a_compiled_optimizer_falls_back_to_zero_grad_and_then_to_backward() {
    assert_eq!(steps(&"dfb dfb zz".repeat(4)), [(ZeroGrad, 2); 3]);
    assert_eq!(steps(&"fbz..........".repeat(9)), [(ZeroGrad, 1); 8]);
    assert_eq!(steps(&"dfB".repeat(4)), [(Backward, 1); 3]);
    assert_eq!(
        steps(&("fb".repeat(300) + &"fb.".repeat(50))),
        [(Backward, 1); 349]
    );
}

#[test]
fn inference_falls_back_to_the_dataloader() {
    assert_eq!(steps("df df d df df"), [(DataLoader, 0); 3]);
    assert_eq!(steps("df df df dfbo dfbo df df"), [(Optimizer, 1)]);
}

#[test]
fn a_compiled_function_gives_steps_unless_pytorch_trains() {
    assert_eq!(steps("jf jf jf"), [(Function, 0); 2]);
    let mut c = Capture::new();
    play(&mut c, "j fbo j fbo j fbo");
    c.finish();
    assert!(c.rows.steps.iter().map(|it| it.source).eq([Optimizer; 2]));
}

#[test]
fn optimizers_without_a_backward_pass_each_end_a_step() {
    assert_eq!(steps(&"zfo".repeat(6)), [(Optimizer, 0); 5]);
    assert_eq!(steps("oo"), []);
}

#[test]
fn a_job_without_steps_is_written_with_none_once_it_has_shown_no_period() {
    let mut c = Capture::new();
    play(&mut c, "fff.........");
    assert_eq!((c.rows.ops.len(), c.rows.kernels.len()), (3, 3));
    assert_eq!(kernel_steps("ff"), [None, None]);
}
