//! `cargo xtask demo`.

use std::io::{self, BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::cargo::{self, Profile};
use crate::checkout::Checkout;
use crate::command::Run;
use crate::packages;
use crate::python::{DEFAULT_TORCH, Environment};
use crate::sudo::Root;

const EXAMPLE: &str = "examples/train.py";

pub fn run(checkout: &Checkout) -> Result<()> {
    packages::require(&[packages::FOR_BUILDS])?;
    let began = Instant::now();
    let stage = |number: u8, what: &str| {
        let seconds = began.elapsed().as_secs();
        eprintln!(
            "xtask: [{number}/3, {}:{:02}] {what}",
            seconds / 60,
            seconds % 60
        );
    };
    stage(1, "installing PyTorch, which is 5 GB the first time");
    let python = Environment::with_torch(checkout, DEFAULT_TORCH)?.python();
    stage(
        2,
        "building systrace, which takes some minutes the first time",
    );
    let systrace = cargo::systrace(checkout, Profile::Demo)?;
    let trace = checkout.fresh_path("demo", "trace", "")?;
    let root = Root::obtain("systrace, but not the job,")?;

    stage(3, &format!("starting {EXAMPLE}, and attaching to it"));
    let job = Job::start(checkout.command(python).arg(EXAMPLE))?;
    let pid = job.0.id().to_string();
    let arguments = ["--pid", &pid, "--duration", "3s", "-o"];
    eprintln!(
        "xtask: systrace {} {}",
        arguments.join(" "),
        trace.display()
    );
    let mut capture = root.command(checkout, &systrace);
    capture.args(arguments).arg(&trace).run()?;
    eprintln!("xtask: the trace is {}", trace.display());
    eprintln!("xtask: this build is slow on large traces; docs/install.md has the fast one");
    Ok(())
}

/// Ends when dropped. If xtask is killed instead, the job's next line meets a closed pipe.
struct Job(Child);

impl Job {
    /// Returns once the job is training, which its first line of progress shows.
    fn start(command: &mut Command) -> Result<Self> {
        let child = command.stdout(Stdio::piped()).spawn();
        let mut job = Self(child.with_context(|| format!("cannot start {EXAMPLE}"))?);
        let mut progress = BufReader::new(job.0.stdout.take().context("the job has no output")?);
        let mut line = String::new();
        ensure!(
            progress.read_line(&mut line)? > 0,
            "{EXAMPLE} ended before it began to train; see its message above"
        );
        eprint!("{line}");
        thread::spawn(move || io::copy(&mut progress, &mut io::sink()));
        Ok(job)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // These fail only if it has ended already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
