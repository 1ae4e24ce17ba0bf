//! The same events give the same rows, whether they stream in or are replayed from a file.

use std::collections::HashMap;

use tracer_join::{Launch, Replay, StepFinder, WholeCall, WholeSpan};
use tracer_store::event::*;
use tracer_store::names::Names;
use tracer_store::rows::*;

use crate::capture::{Capture, Rows};
use crate::job::{Delivery, Job, Settings};

fn deliveries(seed: u64, names: &mut Names) -> Vec<Delivery> {
    let settings = Settings {
        seed,
        forward_ops: 20,
        ..Settings::default()
    };
    let mut job = Job::new(settings, names);
    let mut deliveries: Vec<_> = (0..8).map(|_| job.step()).collect();
    deliveries.push(job.flush());
    deliveries
}

/// What a profiler's file would hold of the job's host, in order of start.
enum Whole {
    Span(WholeSpan<'static>),
    Call(ApiCall),
}

fn replay(seed: u64) -> Rows {
    let mut rows = Rows::default();
    let deliveries = deliveries(seed, &mut rows.names);
    let (mut host, mut kernels) = (Vec::new(), Vec::new());
    let (mut open, mut threads) = (HashMap::new(), HashMap::new());
    let mut number = |tid: Tid| {
        let next = Tid(threads.len() as u32);
        *threads.entry(tid).or_insert(next)
    };
    for delivery in deliveries {
        for event in delivery.host {
            match event {
                HostEvent::Open {
                    token,
                    time_ns,
                    kind,
                    name,
                    ..
                } => {
                    open.insert(token, (time_ns, kind, name));
                }
                HostEvent::Close {
                    token,
                    tid,
                    time_ns,
                    ..
                } => {
                    let (start_ns, kind, name) = open[&token];
                    let span = WholeSpan {
                        source: Default::default(),
                        tid: number(tid),
                        start_ns,
                        end_ns: time_ns,
                        status: Status::Ok,
                        kind,
                        name,
                        key: None,
                        inputs: None,
                    };
                    host.push((start_ns, Whole::Span(span)));
                }
                HostEvent::Call { .. } => {}
            }
        }
        for event in delivery.device {
            match event {
                DeviceEvent::Api(call) => host.push((call.start_ns, Whole::Call(call))),
                DeviceEvent::Kernel(kernel) => kernels.push(kernel),
                _ => unreachable!("the job only launches"),
            }
        }
    }
    host.sort_by_key(|it| it.0);
    kernels.sort_by_key(|it| it.execution.start_ns);

    let mut steps = StepFinder::new(None);
    for (_, event) in &host {
        if let Whole::Span(it) = event {
            steps.span(
                it.tid,
                it.kind,
                it.name,
                it.start_ns..it.end_ns,
                &rows.names,
            );
        }
    }
    let mut replay = Replay::new(steps.finish(), None, &mut rows);
    let mut launches: HashMap<u32, Launch> = HashMap::new();
    for (_, event) in host {
        match event {
            Whole::Span(span) => replay.span(span, &mut rows),
            Whole::Call(call) => {
                let whole = WholeCall {
                    tid: number(call.tid),
                    start_ns: call.start_ns,
                    dur_ns: Some(call.end_ns - call.start_ns),
                    class: call.class,
                    name: call.name,
                    correlation_id: Some(call.correlation_id.into()),
                    owner: None,
                };
                let launch = replay.call(whole, &mut rows);
                launches.extend(launch.map(|it| (call.correlation_id, it)));
            }
        }
    }
    for kernel in kernels {
        let launch = launches[&kernel.execution.correlation_id];
        replay.kernel(kernel, launch, None, &mut rows);
    }
    replay.finish(&mut rows);
    rows
}

/// Every row, with its links as the starts of what they lead to, since serials differ.
fn lines(rows: &Rows, names: &Names) -> Vec<String> {
    let starts: HashMap<_, _> = rows.ops.iter().map(|it| (it.serial, it.start_ns)).collect();
    let start = |op: Option<Serial>| op.map(|it| starts[&it]);
    let ops = rows.ops.iter().map(|it| {
        let (name, parent) = (names.get(it.name), start(it.parent));
        format!(
            "op {:?}",
            (it.start_ns, it.dur_ns, name, it.kind, parent, it.step)
        )
    });
    let calls = rows.calls.iter().map(|it| {
        let (name, op) = (names.get(it.name), start(it.op));
        format!(
            "call {:?}",
            (it.start_ns, it.dur_ns, name, it.correlation_id, op, it.step)
        )
    });
    let kernels = rows.kernels.iter().map(|it| {
        let Attribution {
            op, step, origin, ..
        } = it.attribution;
        let (name, op_name) = (
            names.get(it.kernel.name),
            it.op_name.map(|it| names.get(it)),
        );
        format!(
            "kernel {:?}",
            (it.kernel.execution, name, start(op), op_name, step, origin)
        )
    });
    let steps = (rows.steps.iter())
        .map(|it| format!("step {:?}", (it.step, it.start_ns, it.dur_ns, it.source)));
    let mut lines: Vec<_> = ops.chain(calls).chain(kernels).chain(steps).collect();
    lines.sort();
    lines
}

#[test]
fn a_stream_and_a_replay_of_the_same_events_give_the_same_rows() {
    for seed in 0..20 {
        let mut capture = Capture::new();
        for delivery in deliveries(seed, &mut capture.names) {
            capture.feed(&delivery);
        }
        assert_eq!(capture.finish(), [], "seed {seed}");
        let replayed = replay(seed);
        assert!(replayed.steps.len() == 7 && replayed.kernels.len() > 100);
        let streamed = lines(&capture.rows, &capture.names);
        let replayed = lines(&replayed, &replayed.names);
        assert_eq!(streamed.len(), replayed.len(), "seed {seed}");
        for (streamed, replayed) in streamed.iter().zip(&replayed) {
            assert_eq!(streamed, replayed, "seed {seed}");
        }
    }
}
