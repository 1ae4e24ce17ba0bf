//! Steps in jobs that mark none: periods, step functions and requests.

use tracer_join::Selection;
use tracer_store::event::{BACKWARD, CallClass, SpanKind, Tid};
use tracer_store::rows::StepPhase::{Decode, Prefill};
use tracer_store::rows::StepSource;

use crate::capture::SECOND;
use crate::job::MS;
use crate::python_job::Job;

#[test]
fn a_step_is_told_from_its_layers_with_stacks_or_without() {
    for mut job in [Job::bare(), Job::python(None)] {
        for _ in 0..6 {
            job.step(|job| job.model(12));
        }
        job.assert_true_steps(StepSource::Pattern);
    }
}

#[test]
fn no_part_of_a_few_steps_gives_their_layers_as_steps() {
    let mut random = fastrand::Rng::with_seed(18);
    for case in 0..200 {
        let mut job = if case % 2 == 0 {
            Job::bare()
        } else {
            Job::python(None)
        };
        let layers = random.u64(2..30);
        let (first, count) = (random.u64(..layers), random.u64(1..5 * layers));
        for place in (first..first + count).map(|it| it % layers) {
            job.layer(1, |job| {
                (place == 0).then(|| job.ops("embedding"));
                job.at(5).block(place);
                (place == layers - 1).then(|| job.at(9).ops("mm"));
            });
        }
        let steps = job.finish();
        let whole_ns = (2 * (6 * layers as i64 + 2) - 1) * 50_000;
        assert!(steps.iter().all(|it| it.dur_ns == whole_ns), "case {case}");
        assert!(count < 4 * layers || !steps.is_empty(), "case {case}");
    }
}

#[test]
fn a_loop_inside_a_model_is_no_step() {
    let mut job = Job::python(None);
    for _ in 0..4 {
        job.step(|job| {
            job.layer(1, |job| {
                job.ops("zeros");
                (0..40).for_each(|_| job.at(5).block(0));
            });
        });
    }
    job.assert_true_steps(StepSource::Pattern);
}

#[test]
fn a_line_of_logging_does_not_make_ten_steps_one() {
    let run = |mut job: Job| {
        for step in 0..50 {
            job.at(1).layer(1, |job| job.ops("addmm relu mm"));
            (step % 10 == 9).then(|| job.at(2).ops("mean item"));
        }
        job.finish().len()
    };
    assert_eq!(run(Job::python(None)), 50);
    // Without stacks they could be ten layers.
    assert_eq!(run(Job::bare()), 0);
}

#[test]
fn steps_survive_work_that_comes_and_goes() {
    let (mut job, mut random) = (Job::python(None), fastrand::Rng::with_seed(3));
    for _ in 0..60 {
        job.step(|job| {
            job.at(1).model(4);
            job.at(2).layer(2, |job| {
                for expert in (0..8).filter(|_| random.bool()) {
                    job.layer(200 + expert, |job| job.ops("mm"));
                }
            });
            job.at(3).ops("argmax");
        });
        job.c.wait(3 * MS);
    }
    job.assert_true_steps(StepSource::Pattern);
}

#[test]
fn making_weights_is_no_step_and_training_overrules_a_period() {
    let mut job = Job::bare();
    for _ in 0..400 {
        job.ops("empty uniform_");
        job.c.wait(30 * MS);
    }
    assert_eq!(job.finish(), []);

    let mut job = Job::python(None);
    for step in 0..24 {
        job.model(2);
        job.c.wait(100 * MS);
        if step >= 20 {
            job.c.span(SpanKind::Autograd, BACKWARD, |_| ());
            job.c
                .span(SpanKind::Annotation, "Optimizer.step#SGD.step", |_| ());
        }
    }
    let steps = job.finish().into_iter().map(|it| (it.step, it.source));
    assert!(steps.eq((0..3).map(|it| (it, StepSource::Optimizer))));
}

#[test]
fn requests_that_overlap_keep_their_own_times_and_operators() {
    for (has_pool, step_on) in [
        (true, None),
        (false, None),
        (true, Some("handle")),
        (false, Some("handle")),
    ] {
        let mut job = Job::python(step_on);
        for round in 0..400 {
            job.c.wait(20 * MS);
            let tids = [1, 2].map(|it| Tid(if has_pool { it } else { 2 * round + it }));
            let mut starts = [0; 2];
            job.call("Server.handle", |job| {
                for part in 0..3 {
                    for (tid, start_ns) in tids.iter().zip(&mut starts) {
                        job.c.tid = *tid;
                        (part == 0).then(|| *start_ns = job.c.now_ns + 50_000);
                        job.at(part as u32).block(part);
                        (part == 2).then(|| job.truth.push((*tid, *start_ns..job.c.now_ns)));
                    }
                }
            });
        }
        job.assert_true_steps(step_on.map_or(StepSource::Pattern, |_| StepSource::Named));
    }
}

#[test]
fn generate_gives_a_step_a_token_unless_it_is_named() {
    let mut job = Job::python(None);
    job.c.wait(SECOND);
    [3, 1, 2].into_iter().for_each(|it| job.generate(it));
    let phases = job.assert_true_steps(StepSource::Function);
    assert_eq!(
        phases,
        [Prefill, Decode, Decode, Prefill, Prefill, Decode].map(Some)
    );

    let mut job = Job::python(Some("generate"));
    let mut calls = Vec::new();
    for tokens in [9, 1, 4] {
        job.step(|job| job.generate(tokens));
        calls.extend(job.truth.pop());
    }
    job.truth = calls;
    job.assert_true_steps(StepSource::Named);
}

#[test]
fn vllm_has_phases_only_if_it_replays_its_decode_steps() {
    const WORKER: &str = "site-packages/vllm/v1/worker/gpu_worker.py";
    const RUNNER: &str = "site-packages/vllm/v1/worker/gpu/model_runner.py";
    const MODEL: &str = "site-packages/vllm/model_executor/models/llama.py";
    let execute = |job: &mut Job, body: &dyn Fn(&mut Job)| {
        job.enter(("Worker.execute_model", WORKER, None), |job| {
            job.enter(("GPUModelRunner.execute_model", RUNNER, None), body);
        });
    };
    let run = |calls_model: [bool; 4]| {
        let mut job = Job::python(None);
        job.c.wait(SECOND);
        for is_called in calls_model {
            job.step(|job| {
                execute(job, &|job| {
                    let prepare = ("GPUModelRunner.prepare_inputs", RUNNER, None);
                    job.at(5).enter(prepare, |job| job.ops("copy_ add copy_"));
                    if is_called {
                        job.at(9)
                            .enter(("Llama.forward", MODEL, None), |job| job.model(2));
                    }
                });
                job.enter(("Worker.sample_tokens", WORKER, None), |job| {
                    job.ops("argmax")
                });
            });
            // It lets go of a finished request.
            execute(&mut job, &|job| job.ops("fill_"));
            job.ops("zeros");
        }
        job.assert_true_steps(StepSource::Function)
    };
    let phases = [Prefill, Decode, Prefill, Decode].map(Some);
    assert_eq!(run([true, false, true, false]), phases);
    assert_eq!(run([true; 4]), [None; 4]);
}

#[test]
fn a_named_function_is_told_from_its_own_loop() {
    for name in ["predict", "Server.predict"] {
        let mut job = Job::python(Some(name));
        // The capture begins in the middle of a call.
        job.call("Server.predict", |job| {
            (0..3).for_each(|_| job.at(4).model(2))
        });
        for turns in [2, 5, 1, 3] {
            job.step(|job| {
                job.call("Server.predict", |job| {
                    job.ops("zeros");
                    (0..turns).for_each(|_| job.at(4).model(2));
                });
            });
        }
        job.assert_true_steps(StepSource::Named);
    }
}

#[test]
fn a_named_range_is_a_request_unless_the_work_follows_it() {
    let run = |is_marker: bool| {
        let mut job = Job::python(Some("request"));
        for _ in 0..4 {
            job.step(|job| {
                let token = job.c.open(SpanKind::Annotation, "request");
                (!is_marker).then(|| job.model(1));
                job.c.end(token, tracer_store::event::Ending::Returned);
            });
            is_marker.then(|| job.model(1));
            job.c.wait(20 * MS);
        }
        job
    };
    run(false).assert_true_steps(StepSource::Named);
    let steps = run(true).finish();
    assert_eq!(steps.len(), 3);
    assert!(
        steps
            .iter()
            .all(|it| it.tid.is_none() && it.dur_ns > 20 * MS)
    );
}

#[test]
fn a_replay_after_the_last_operator_belongs_to_its_request() {
    let mut job = Job::python(None);
    for _ in 0..5 {
        job.step(|job| job.at(1).ops("copy_ fill_"));
        let replay = job.c.call(CallClass::GraphLaunch);
        job.c.join.api(replay);
        job.c.wait(10 * MS);
    }
    job.assert_true_steps(StepSource::Pattern);
    assert!(
        job.c
            .rows
            .calls
            .iter()
            .map(|it| it.step)
            .eq((0..5).map(Some))
    );
}

#[test]
fn a_job_without_operators_has_the_period_of_its_launches() {
    let mut job = Job::bare();
    for _ in 0..8 {
        for kernel in ["load"]
            .iter()
            .chain(["attend", "mix"].iter().cycle().take(20))
        {
            job.c.launch(kernel);
        }
        let wait = job.c.call(CallClass::Sync);
        job.c.join.api(wait);
    }
    assert_eq!(job.finish().len(), 8);
    let steps = job.c.rows.kernels.iter().map(|it| it.attribution.step);
    assert!(steps.eq((0..8 * 21).map(|it| Some(it / 21))));
}

#[test]
fn inference_after_a_long_set_up_has_all_its_steps() {
    let mut job = Job::python(None);
    for _ in 0..200 {
        job.at(1).ops("empty copy_");
        job.c.wait(100 * MS);
    }
    for _ in 0..30 {
        job.step(|job| job.at(5).model(3));
        job.c.wait(100 * MS);
    }
    job.assert_true_steps(StepSource::Pattern);
}

#[test]
fn layers_that_each_wait_and_threads_that_share_a_step_are_no_steps() {
    let mut job = Job::bare();
    for _ in 0..5 {
        job.ops("embedding");
        for layer in 0..8 {
            job.block(layer);
            job.c.wait(2 * MS);
        }
    }
    assert!(job.finish().iter().all(|it| it.dur_ns > 14 * MS));

    let mut job = Job::bare();
    for _ in 0..5 {
        for tid in 1..5 {
            job.c.tid = Tid(tid);
            job.ops(if tid == 1 { "conv2d" } else { "copy_ mm add" });
        }
        job.c.wait(20 * MS);
    }
    assert_eq!(job.finish(), []);
}

#[test]
fn loading_weights_is_no_step_where_only_launches_show() {
    let mut job = Job::bare();
    for _ in 0..300 {
        job.c.launch("cast");
        job.c.wait(40 * MS);
    }
    assert_eq!(job.finish(), []);
}

#[test]
fn a_first_call_that_loads_the_model_does_not_swallow_the_rest() {
    let mut job = Job::python(Some("predict"));
    job.ops("ones");
    for call in 0..30 {
        job.call("predict", |job| {
            (call == 0).then(|| job.ops("empty"));
            job.at(4).model(1);
            job.at(5).ops("argmax");
        });
        job.c.wait(if call == 0 { 2 * SECOND } else { 20 * MS });
    }
    let steps = job.finish();
    assert!(steps.len() > 25 && steps[1..].iter().all(|it| it.dur_ns < MS));
}

#[test]
fn ranges_that_take_turns_on_one_thread_give_no_merged_step() {
    let mut job = Job::python(Some("request"));
    let returned = tracer_store::event::Ending::Returned;
    job.step(|job| {
        job.c.span(SpanKind::Annotation, "request", |c| {
            c.op("aten::mm", |_| ())
        })
    });
    let tokens = [(); 2].map(|()| job.c.open(SpanKind::Annotation, "request"));
    tokens.into_iter().for_each(|it| job.c.end(it, returned));
    job.assert_true_steps(StepSource::Named);
}

#[test]
fn a_selected_request_is_kept_whole_though_the_next_begins_in_it() {
    let mut job = Job::python(Some("request"));
    job.c
        .join
        .select(Selection::Steps(Box::new(|step| step == 2)));
    for _ in 0..3 {
        job.c.span(SpanKind::Annotation, "request", |c| {
            c.op("aten::mm", |_| ());
            c.tid = Tid(2);
            c.span(SpanKind::Annotation, "request", |c| {
                c.op("aten::mm", |_| ())
            });
            c.tid = Tid(1);
            c.op("aten::relu", |_| ());
        });
    }
    let steps = job.finish();
    assert!(steps[2].probed && !steps[1].probed && !steps[4].probed);
    assert_eq!(
        job.c
            .rows
            .ops
            .iter()
            .filter(|it| it.step == Some(2))
            .count(),
        3
    );
}
