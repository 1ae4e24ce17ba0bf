//! A C program on the simulated GPU, and a capture of it.

use std::collections::HashSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::SystemTime;

use tracer_capture::sidecar::{Sidecar, State};
use tracer_store::event::{ApiCall, DeviceEvent, Kernel};
use tracer_store::names::Names;

use crate::python;
use crate::rig::{self, Job, eventually};

pub struct Programs {
    pub with_cupti: PathBuf,
    pub without_cupti: PathBuf,
}

pub static PROGRAMS: LazyLock<Programs> = LazyLock::new(|| {
    let output = Command::new(python::pinned())
        .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/sim-gpu"))
        .args([
            "-Bc",
            "import simgpu as s; print(s.libraries(), *s.include_flags(), sep='\\n')",
        ])
        .output()
        .expect("PyTorch's environment is missing: use `cargo xtask test`");
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let output = String::from_utf8(output.stdout).unwrap();
    let (folder, includes) = output.split_once('\n').unwrap();
    let (search, rpath) = (
        format!("-L{folder}"),
        format!("-Wl,--no-as-needed,-rpath,{folder}"),
    );
    let mut flags: Vec<_> = includes.lines().collect();
    flags.extend([&search, &rpath, "-l:libcudart.so.13", "-l:libcuda.so.1"]);
    let without_cupti = rig::compile("gpu.c", "gpu-without-cupti", &flags);
    flags.push("-l:libcupti.so.13");
    Programs {
        with_cupti: rig::compile("gpu.c", "gpu", &flags),
        without_cupti,
    }
});

pub fn command(settings: &[(&str, &str)]) -> Command {
    let mut command = Command::new(&PROGRAMS.with_cupti);
    command.envs(settings.iter().copied());
    command
}

impl Job {
    /// A job that has used CUDA.
    pub fn running(settings: &[(&str, &str)]) -> Self {
        let mut job = Self::spawn(&mut command(settings));
        job.tell("launch 3");
        job
    }

    #[track_caller]
    pub fn ask(&mut self, line: &str) -> u64 {
        self.child
            .stdin
            .as_ref()
            .unwrap()
            .write_all(line.as_bytes())
            .unwrap();
        self.line().parse().expect("the job died")
    }

    #[track_caller]
    pub fn tell(&mut self, line: &str) {
        assert_eq!(self.ask(line), 0, "{line}");
    }

    #[track_caller]
    pub fn finish(mut self) {
        self.tell("exit");
        self.expect_success();
    }
}

pub struct Capture {
    pub sidecar: Sidecar,
    pub names: Names,
    pub events: Vec<DeviceEvent>,
}

impl Capture {
    pub fn new(sidecar: Sidecar) -> Self {
        Self {
            sidecar,
            names: Names::default(),
            events: Vec::new(),
        }
    }

    pub fn launch(mut command: Command) -> (Job, Self) {
        let mut sidecar =
            Sidecar::for_launch(&mut command, rig::DEVICE, &Default::default()).unwrap();
        let job = Job::spawn(&mut command);
        sidecar.launched(job.pid);
        (job, Self::new(sidecar))
    }

    #[track_caller]
    pub fn attach(pid: u32) -> Self {
        let mut capture = Self::new(Sidecar::inject(pid, rig::DEVICE).unwrap());
        let state = capture.await_start();
        assert!(matches!(state, State::Live { .. }), "{state:?}");
        capture
    }

    pub fn poll(&mut self) -> State {
        self.sidecar.drain(&mut self.names, &mut self.events);
        self.sidecar.state()
    }

    #[track_caller]
    pub fn await_start(&mut self) -> State {
        eventually(|| {
            Some(self.poll()).filter(|it| !matches!(it, State::Waiting | State::Starting))
        })
    }

    pub fn await_device(&mut self) {
        eventually(|| {
            self.poll();
            let is_device = |event: &DeviceEvent| matches!(event, DeviceEvent::Device(_));
            self.events.iter().any(is_device).then_some(())
        });
    }

    /// The note with which the sidecar left.
    #[track_caller]
    pub fn await_end(&mut self) -> Option<String> {
        eventually(|| match self.poll() {
            State::Left { note } => Some(note),
            State::Unavailable(reason) => panic!("{reason}"),
            _ => None,
        })
    }

    #[track_caller]
    pub fn stop(&mut self) -> Option<String> {
        self.sidecar.stop();
        self.await_end()
    }

    pub fn kernels(&self) -> impl Iterator<Item = &Kernel> {
        self.events.iter().filter_map(|event| match event {
            DeviceEvent::Kernel(kernel) => Some(kernel),
            _ => None,
        })
    }

    pub fn calls(&self) -> impl Iterator<Item = &ApiCall> {
        self.events.iter().filter_map(|event| match event {
            DeviceEvent::Api(call) => Some(call),
            _ => None,
        })
    }

    /// There are `count` kernels, each with its call and a time within the last minutes.
    #[track_caller]
    pub fn expect_kernels(&mut self, count: usize) {
        assert_eq!(self.sidecar.take_losses(), []);
        assert_eq!(self.kernels().count(), count);
        let calls: HashSet<_> = self.calls().map(|call| call.correlation_id).collect();
        assert_eq!(calls.len(), self.calls().count(), "calls share an id");
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as i64;
        for Kernel { execution, .. } in self.kernels() {
            assert!(calls.contains(&execution.correlation_id));
            assert!(execution.start_ns < execution.end_ns);
            assert!(now.abs_diff(execution.start_ns) < 300_000_000_000);
        }
    }
}
