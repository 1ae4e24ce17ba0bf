//! Builds and runs the programs that the sidecar's tests trace.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use tracer_capture::sidecar::Orders;

pub const DEVICE: Orders = Orders {
    device: true,
    steps: false,
    ops: false,
};

/// Compiles `tests/jobs/SOURCE` to a program called `name`.
pub fn compile(source: &str, name: &str, flags: &[impl AsRef<OsStr>]) -> PathBuf {
    assert!(
        nix::unistd::geteuid().is_root(),
        "these tests need root: use `cargo xtask test`"
    );
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let source = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/jobs")
        .join(source);
    let mut gcc = Command::new("gcc");
    gcc.args(["-O2", "-Wall", "-pthread", "-o"])
        .arg(&program)
        .arg(source)
        .args(flags)
        .arg("-ldl");
    assert!(gcc.status().expect("gcc is needed").success());
    program
}

/// Polls until `check` gives something. The limit only turns a hang into a failure.
#[track_caller]
pub fn eventually<T>(mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "it never happened"
        );
        thread::sleep(Duration::from_millis(2));
    }
}

/// A child that is killed if its test fails.
pub struct Job {
    pub child: Child,
    /// The process to trace.
    pub pid: u32,
    output: BufReader<ChildStdout>,
}

impl Job {
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        Self {
            pid: child.id(),
            child,
            output,
        }
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        line.trim_end().into()
    }

    #[track_caller]
    pub fn expect_success(&mut self) {
        let status = eventually(|| self.child.try_wait().unwrap());
        assert!(status.success(), "the job ended with {status}");
    }

    /// How many threads, descriptors and mappings it has.
    pub fn holdings(&self) -> [usize; 3] {
        let count = |name| {
            fs::read_dir(format!("/proc/{}/{name}", self.pid))
                .unwrap()
                .count()
        };
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.pid)).unwrap();
        [count("task"), count("fd"), maps.lines().count()]
    }

    #[track_caller]
    pub fn await_no_sidecar_thread(&self) {
        eventually(|| {
            let mut tasks = fs::read_dir(format!("/proc/{}/task", self.pid))
                .unwrap()
                .flatten();
            let is_ours = |task: fs::DirEntry| {
                fs::read(task.path().join("comm")).is_ok_and(|name| name == b"systrace\n")
            };
            (!tasks.any(is_ours)).then_some(())
        });
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Runs one test of this binary as a process of its own, with the pid of a job to trace.
pub fn tracer_process(test: &str, pid: u32) -> Job {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["--exact", test, "--nocapture"])
        .env(TRACED_PID, pid.to_string());
    let mut tracer = Job::spawn(&mut command);
    while !tracer.line().ends_with("tracing") {
        assert!(
            tracer.child.try_wait().unwrap().is_none(),
            "the tracer ended early"
        );
    }
    tracer
}

const TRACED_PID: &str = "SYSTRACE_TEST_TRACED_PID";

/// In a [`tracer_process`], the job. It must print "tracing" once it is ready to be killed.
pub fn traced_pid() -> Option<u32> {
    std::env::var(TRACED_PID).ok()?.parse().ok()
}
