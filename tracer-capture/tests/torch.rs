//! The stubs and the observer in real PyTorch, against torch.profiler.

#[path = "rig/python.rs"]
mod python;
#[allow(dead_code)]
mod rig;

use std::collections::HashMap;
use std::env;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use rig::{Job, eventually};
use tracer_capture::sidecar::{Detail, Observed, Orders, Sidecar, State, Torch};
use tracer_store::event::{Allocation, DeviceEvent, Ending, HostEvent, Input, SpanKind, Tid};
use tracer_store::names::Names;

const EVERYTHING: Detail = Detail {
    every_op: true,
    shapes: true,
    memory: true,
    observer: true,
    slots_only: false,
    step_on: None,
};

fn orders(ops: bool) -> Orders {
    Orders {
        device: false,
        steps: true,
        ops,
    }
}

/// Starts Python through a shell, as a pyenv shim does.
fn command(python: &Path) -> Command {
    let mut command = Command::new("bash");
    command
        .args(["-c", r#"/bin/true; exec "$0" -B "$1""#])
        .arg(python)
        .arg(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/jobs/torch_job.py"
        ));
    command
}

#[derive(Debug)]
struct Span {
    tid: Tid,
    name: String,
    kind: SpanKind,
    depth: usize,
    inputs: Vec<Input>,
    ending: Option<Ending>,
}

impl Span {
    /// As the job prints torch.profiler's events.
    fn row(&self) -> String {
        let describe = |input: &Input| match input {
            Input::Tensor { sizes, dtype } => (sizes.clone(), *dtype),
            Input::Tensors(_) => (vec![], "TensorList"),
            Input::Int(_) | Input::Scalar => (vec![], "Scalar"),
            Input::Ints(_) => (vec![], "ScalarList"),
            Input::Other => (vec![], ""),
        };
        let (shapes, dtypes): (Vec<_>, Vec<_>) = self.inputs.iter().map(describe).unzip();
        format!("{} {} {shapes:?} {dtypes:?}", self.depth, self.name)
    }
}

#[derive(Default)]
struct Seen {
    spans: Vec<Span>,
    passes: usize,
    allocations: Vec<Allocation>,
}

impl Seen {
    fn named(&self, name: &str) -> Vec<&Span> {
        self.spans.iter().filter(|span| span.name == name).collect()
    }
}

struct Capture {
    job: Job,
    sidecar: Sidecar,
    names: Names,
}

impl Capture {
    fn launch(mut command: Command, detail: Detail) -> Self {
        let mut sidecar = Sidecar::for_launch(&mut command, orders(false), &detail).unwrap();
        let mut job = Job::spawn(&mut command);
        sidecar.launched(job.pid);
        assert_eq!(job.line(), "ready");
        let mut capture = Self {
            job,
            sidecar,
            names: Names::default(),
        };
        capture.switch(false);
        capture.switch(true);
        // The step with which the job warms up.
        capture.drain();
        capture
    }

    #[track_caller]
    fn switch(&mut self, on: bool) {
        self.sidecar.order(orders(on));
        eventually(|| match self.sidecar.torch() {
            Torch::Unavailable(reason) => panic!("{reason}"),
            Torch::Awaited => None,
            state => (matches!(state, Torch::Ops { .. }) == on).then_some(()),
        });
    }

    #[track_caller]
    fn ask(&mut self, line: &str) -> String {
        writeln!(self.job.child.stdin.as_ref().unwrap(), "{line}").unwrap();
        let answer = self.job.line();
        assert!(!answer.is_empty(), "the job died");
        answer
    }

    #[track_caller]
    fn observe(&mut self, line: &str) -> Seen {
        self.ask(line);
        self.drain()
    }

    fn drain(&mut self) -> Seen {
        let (mut events, mut seen) = (Vec::new(), Seen::default());
        while self
            .sidecar
            .drain_ops(i64::MAX, &mut self.names, &mut events)
            .1
        {}
        let mut stacks = HashMap::<_, Vec<_>>::new();
        for event in events {
            match event {
                Observed::Event(HostEvent::Open {
                    tid,
                    token,
                    kind,
                    name,
                    ..
                }) => {
                    let stack = stacks.entry(tid).or_default();
                    let (name, depth) = (self.names.get(name).into(), stack.len());
                    stack.push((token, seen.spans.len()));
                    seen.spans.push(Span {
                        tid,
                        name,
                        kind,
                        depth,
                        inputs: vec![],
                        ending: None,
                    });
                }
                Observed::Event(HostEvent::Close {
                    tid, token, ending, ..
                }) => {
                    if let Some((innermost, index)) = stacks.entry(tid).or_default().pop() {
                        assert_eq!(innermost, token);
                        seen.spans[index].ending = Some(ending);
                    }
                }
                Observed::Event(other) => panic!("{other:?}"),
                Observed::Inputs { tid, inputs, .. } => {
                    if let Some(&(_, index)) = stacks.entry(tid).or_default().last() {
                        seen.spans[index].inputs = inputs;
                    }
                }
                Observed::Allocation(allocation, _) => seen.allocations.push(allocation),
                Observed::OutOfMemory(..) | Observed::Stack { .. } | Observed::Source { .. } => {}
                Observed::Backward(HostEvent::Open { .. }) => seen.passes += 1,
                Observed::Backward(_) => {}
                Observed::Pass { .. } => panic!("the slots were not used"),
            }
        }
        seen
    }

    fn await_departure(&mut self) {
        eventually(|| {
            self.drain();
            self.sidecar.has_left().then_some(())
        });
    }

    #[track_caller]
    fn finish(mut self) {
        self.job.child.stdin.take();
        self.job.expect_success();
        self.await_departure();
        assert_eq!(self.sidecar.take_losses(), []);
        assert_eq!(
            self.sidecar.take_dropped() + self.sidecar.take_malformed(),
            0
        );
    }
}

#[test]
fn every_release_gives_what_torch_profiler_gives() {
    for python in python::all() {
        let release = python.display();
        let mut capture = Capture::launch(command(&python), EVERYTHING);
        let seen = capture.observe("step");
        assert_eq!(seen.passes, 2, "the checkpoint runs one of its own");
        assert!(
            seen.spans
                .iter()
                .all(|span| span.ending == Some(Ending::Returned))
        );
        for (name, kind) in [
            ("step", SpanKind::Annotation),
            ("aten::view", SpanKind::Op),
            ("SumBackward0", SpanKind::Autograd),
            (
                "autograd::engine::evaluate_function: SumBackward0",
                SpanKind::Autograd,
            ),
        ] {
            assert_eq!(seen.named(name)[0].kind, kind);
        }
        let tensors = Input::Tensors(vec![vec![2, 3, 8]; 2]);
        assert!(
            seen.named("aten::cat")
                .iter()
                .any(|cat| cat.inputs == [tensors.clone(), Input::Int(0)])
        );

        let thrown = capture.observe("throw");
        assert_eq!(thrown.named("aten::mm")[0].ending, Some(Ending::Unwound));

        if python::has_cuda(&python) {
            let ranges = capture.observe("ranges");
            let outline = ranges
                .spans
                .iter()
                .map(|span| (span.depth, &*span.name, span.ending));
            let ended = Some(Ending::Returned);
            let expected = [
                (0, "outer", ended),
                (1, "inner", ended),
                (2, "aten::ones", ended),
            ];
            assert_eq!(outline.take(3).collect::<Vec<_>>(), expected, "{release}");
        }

        let address: u64 = capture.ask("allocate").parse().unwrap();
        let blocks = capture.drain().allocations;
        let blocks: Vec<_> = blocks
            .iter()
            .map(|it| (it.device, it.address, it.bytes))
            .collect();
        assert_eq!(
            blocks,
            [(None, address, 4936), (None, address, -4936)],
            "{release}"
        );

        capture.switch(false);
        let expected = capture.ask("profiled");
        let after = capture.drain();
        assert!(after.spans.iter().all(|it| it.kind == SpanKind::Annotation));
        assert!(after.allocations.is_empty());
        let expected: Vec<_> = expected.split(';').collect();
        assert!(expected.len() > 300);
        for (span, expected) in seen.spans.iter().zip(&expected) {
            assert_eq!(span.row(), *expected, "{release}");
        }
        assert_eq!(seen.spans.len(), expected.len());
        capture.finish();
    }
}

#[test]
fn a_launched_job_may_fork_start_threads_fill_the_ring_and_exec() {
    let mut command = command(&python::pinned());
    command.env("LD_PRELOAD", "libm.so.6");
    let mut capture = Capture::launch(command, Detail::default());
    assert_eq!(capture.ask("preload"), "[libm.so.6]");

    let seen = capture.observe("step");
    assert_eq!(seen.passes, 2);
    assert!(
        seen.spans
            .iter()
            .all(|span| span.kind != SpanKind::Autograd && span.inputs.is_empty())
    );
    assert!(seen.named("aten::view").is_empty() && seen.allocations.is_empty());
    for name in ["step", "aten::addmm"] {
        assert!(!seen.named(name).is_empty(), "{name}");
    }

    assert_eq!(capture.ask("fork"), "0");
    assert!(capture.drain().spans.is_empty());
    let seen = capture.observe("threads");
    let sines = seen.named("aten::sin");
    assert_eq!(sines.len(), 2000);
    assert_eq!(
        sines.iter().filter(|span| span.tid == sines[0].tid).count(),
        500
    );

    capture.ask("hold");
    capture.switch(false);
    assert_eq!(
        capture.observe("release").named("held")[0].ending,
        Some(Ending::Returned)
    );
    capture.switch(true);

    let seen = capture.observe("flood");
    assert!(
        seen.spans
            .iter()
            .all(|span| span.ending == Some(Ending::Returned))
    );
    let lost = 40_000 - seen.spans.len() as u64;
    assert!(lost > 0);
    assert_eq!(capture.sidecar.take_dropped(), lost);

    assert_eq!(capture.ask("replace"), "ready");
    capture.drain();
    eventually(|| (capture.observe("step").named("step").len() == 1).then_some(()));
    capture.finish();
}

#[test]
fn captures_come_and_go_in_a_busy_job() {
    let mut job = Job::spawn(&mut command(&python::pinned()));
    assert_eq!(job.line(), "ready");
    let inject = |pid, detail: &Detail| {
        let job = tracer_process::job::Job::open(pid).unwrap();
        Sidecar::inject_into(&job, orders(false), detail).unwrap()
    };
    let mut capture = Capture {
        sidecar: inject(job.pid, &EVERYTHING),
        job,
        names: Names::default(),
    };
    capture.ask("keep_working");
    for detail in [Detail::default(), EVERYTHING].iter().cycle().take(5) {
        for _ in 0..3 {
            capture.switch(true);
            eventually(|| (!capture.drain().named("aten::sin").is_empty()).then_some(()));
            capture.switch(false);
        }
        capture.switch(true);
        capture.sidecar.stop();
        capture.await_departure();
        assert_eq!(capture.sidecar.take_losses(), []);
        capture.sidecar = inject(capture.job.pid, detail);
    }
    capture.switch(true);
    capture.finish();
}

#[test]
fn an_unknown_libtorch_is_refused_before_it_is_needed() {
    let flags = ["-shared", "-fPIC", "-Wl,-soname,libtorch_cpu.so"];
    let library = rig::compile("strange_torch.c", "libtorch_cpu.so", &flags);
    let mut command = Command::new("cat");
    command.env("LD_PRELOAD", library);
    let mut sidecar = Sidecar::for_launch(&mut command, orders(false), &Detail::default()).unwrap();
    let mut job = Job::spawn(&mut command);
    sidecar.launched(job.pid);
    let reason = eventually(|| match sidecar.torch() {
        Torch::Unavailable(reason) => Some(reason),
        _ => None,
    });
    assert!(reason.contains("addGlobalCallback"), "{reason}");
    job.child.stdin.take();
    job.expect_success();
}

#[test]
fn device_memory_and_kernels_come_beside_the_operators() {
    let shell = command(&python::pinned());
    let [.., python, job] = shell.get_args().collect::<Vec<_>>()[..] else {
        unreachable!()
    };
    let mut command = Command::new(python);
    let simulator = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/sim-gpu/simgpu.py");
    command
        .args(["-B", simulator, "--"])
        .arg(python)
        .arg("-B")
        .arg(job);
    let mut capture = Capture::launch(command, EVERYTHING);
    capture.sidecar.order(Orders {
        device: true,
        ..orders(true)
    });
    capture.ask("allocate_on_device");
    eventually(|| matches!(capture.sidecar.state(), State::Live { .. }).then_some(()));
    capture.drain();

    let address: u64 = capture.ask("allocate_on_device").parse().unwrap();
    let seen = capture.drain();
    assert_eq!(seen.named("aten::fill_").len(), 1);
    let blocks = seen.allocations.iter().filter(|it| it.device == Some(0));
    let blocks: Vec<_> = blocks
        .map(|it| (it.address, it.bytes, it.allocated_bytes, it.reserved_bytes))
        .collect();
    let reserved = Some(2 << 20);
    assert_eq!(
        blocks,
        [
            (address, 4096, Some(4096), reserved),
            (address, -4096, Some(0), reserved)
        ]
    );

    capture.sidecar.stop();
    let mut events = Vec::new();
    eventually(|| {
        capture.sidecar.drain(&mut capture.names, &mut events);
        capture.sidecar.has_left().then_some(())
    });
    assert!(
        events
            .iter()
            .any(|event| matches!(event, DeviceEvent::Kernel(_)))
    );
    capture.finish();
}

#[test]
fn a_thread_for_each_request_loses_no_operator_while_nothing_is_read() {
    let mut capture = Capture::launch(command(&python::pinned()), Detail::default());
    let seen = capture.observe("requests");
    let sines = seen.named("aten::sin_");
    assert_eq!((sines.len(), capture.sidecar.take_dropped()), (20_000, 0));
    assert!(sines.iter().all(|it| it.ending == Some(Ending::Returned)));
    assert!(sines.windows(2).all(|pair| pair[0].tid != pair[1].tid));
}
