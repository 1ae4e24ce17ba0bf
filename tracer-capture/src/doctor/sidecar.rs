//! Sends the sidecar into the job and out again, which alone shows whether CUPTI is to be had.

use std::thread;
use std::time::{Duration, Instant};

use tracer_common::sidecar::FINALIZABLE_CUPTI;
use tracer_process::job::Job;
use tracer_store::names::Names;

use super::Outcome;
use super::host::PTRACE_FIX;
use crate::sidecar::{Detail, Orders, Sidecar, State, Torch};

const FIND_LIMIT: Duration = Duration::from_secs(3);
const START_LIMIT: Duration = Duration::from_secs(60);
/// Time for the job to run a program.
const WATCH: Duration = Duration::from_millis(500);
const RIVAL_FIX: &str = "run one profiler at a time, or pass --no-inject";

pub struct Visit {
    pub ptrace: Outcome,
    pub frameworks: Outcome,
    pub cupti: Outcome,
    pub rival: Outcome,
}

/// `keeps_out` is any reason to leave the process alone.
pub fn visit(job: &Job, keeps_out: Option<&str>, has_driver: bool, frameworks: &[&str]) -> Visit {
    let mut rival = injected_tool(job).map(|it| Outcome::failed(it, RIVAL_FIX));
    let mut stop_at = |ptrace, frameworks: Option<Outcome>, reason: &str| Visit {
        ptrace,
        frameworks: frameworks.unwrap_or(Outcome::skipped(reason)),
        cupti: Outcome::skipped(reason),
        rival: rival.take().unwrap_or(Outcome::skipped(reason)),
    };
    if let Some(reason) = keeps_out {
        return stop_at(Outcome::skipped(reason), None, reason);
    }
    let mut sidecar = match Sidecar::inject_into(job, Orders::default(), &Detail::default()) {
        Ok(sidecar) => sidecar,
        Err(error) => {
            let refusal = Outcome::refused(&format!("{error:#}"), PTRACE_FIX);
            return stop_at(refusal, None, "the sidecar could not enter");
        }
    };
    let ptrace = Outcome::ok("the sidecar entered the job");
    let frameworks = watch(&mut sidecar, frameworks);
    if !has_driver {
        return stop_at(ptrace, Some(frameworks), "the job does not use CUDA");
    }
    sidecar.ask_for_cupti_version();
    let found = wait(&mut sidecar, FIND_LIMIT, |it| match it.state() {
        State::Unavailable(reason) => Some(Err(reason)),
        _ => it.cupti_version().map(Ok),
    });
    let (cupti, tried) = match found {
        None => {
            return stop_at(
                ptrace,
                Some(frameworks),
                "the job has not initialised CUDA yet",
            );
        }
        Some(Err(reason)) => (Outcome::refused(&reason, "update CUDA"), None),
        Some(Ok(version)) if version < FINALIZABLE_CUPTI => {
            let found = format!(
                "API version {version} stays attached after a capture, and may go on slowing launches"
            );
            let fix = "use CUDA 12.6 or later. With CUDA 11, use `systrace -- COMMAND`";
            (Outcome::warning(found, fix), None)
        }
        Some(Ok(version)) if rival.is_some() => {
            (Outcome::ok(format!("API version {version}")), None)
        }
        Some(Ok(version)) => start_and_stop(&mut sidecar, version),
    };
    let rival = rival
        .or(tried)
        .unwrap_or(Outcome::skipped("CUPTI was not started"));
    Visit {
        ptrace,
        frameworks,
        cupti,
        rival,
    }
}

/// Records TensorFlow and JAX for a moment, which shows whether their releases are known.
fn watch(sidecar: &mut Sidecar, frameworks: &[&str]) -> Outcome {
    const FIX: &str = "use one of the releases in the manual's page on frameworks, and run one \
        profiler at a time";
    if frameworks.is_empty() {
        return Outcome::skipped("the job has neither TensorFlow nor JAX");
    }
    let (steps, ops, device) = (true, true, false);
    sidecar.order(Orders { device, steps, ops });
    let entered = wait(sidecar, START_LIMIT, |it| match it.torch() {
        Torch::Ops { .. } => Some(Ok(())),
        Torch::Unavailable(reason) => Some(Err(reason)),
        _ => None,
    });
    thread::sleep(WATCH);
    sidecar.order(Orders::default());
    match (entered, &sidecar.take_warnings()[..]) {
        (None, _) => Outcome::failed(
            "the sidecar did not answer",
            "check whether the job is hung",
        ),
        (Some(Err(reason)), _) => Outcome::refused(&reason, FIX),
        (_, []) => Outcome::ok(format!("{} can be recorded", frameworks.join(" and "))),
        (_, warnings) => Outcome::warning(warnings.join(". "), FIX),
    }
}

/// The finding on CUPTI, and any on a rival.
fn start_and_stop(sidecar: &mut Sidecar, version: u32) -> (Outcome, Option<Outcome>) {
    let name = format!("API version {version}");
    sidecar.order(Orders {
        device: true,
        ..Orders::default()
    });
    let complaint = wait(sidecar, START_LIMIT, |it| match it.state() {
        State::Live { .. } => {
            // Time for a rival's buffers to show.
            thread::sleep(Duration::from_millis(300));
            it.stop();
            None
        }
        State::Unavailable(reason) => Some(Some(reason)),
        State::Left { note } => Some(note),
        _ => None,
    });
    match complaint {
        None => {
            let fix = "check whether the job is stopped or hung, and try again";
            (
                Outcome::failed(format!("{name} did not answer in a minute"), fix),
                None,
            )
        }
        Some(None) => {
            let rival = Outcome::ok("no other profiler uses CUPTI");
            (
                Outcome::ok(format!("{name} started and stopped")),
                Some(rival),
            )
        }
        Some(Some(it)) if it.starts_with("another profiler") => {
            (Outcome::ok(name), Some(Outcome::refused(&it, RIVAL_FIX)))
        }
        Some(Some(it)) => (Outcome::refused(&it, "update the driver"), None),
    }
}

fn wait<T>(
    sidecar: &mut Sidecar,
    limit: Duration,
    mut look: impl FnMut(&mut Sidecar) -> Option<T>,
) -> Option<T> {
    let (start, mut names) = (Instant::now(), Names::default());
    while start.elapsed() < limit {
        sidecar.drain(&mut names, &mut Vec::new());
        if let Some(seen) = look(sidecar) {
            return Some(seen);
        }
        thread::sleep(Duration::from_millis(10));
    }
    None
}

/// Nsight's tools enter a job that way. So does our own sidecar, by a path in /proc.
fn injected_tool(job: &Job) -> Option<String> {
    let environment = job.read("environ").ok()?;
    let mut settings = environment.split(|&byte| byte == 0);
    let tool = settings.find_map(|it| it.strip_prefix(b"CUDA_INJECTION64_PATH="))?;
    let is_foreign = !tool.is_empty() && !tool.starts_with(b"/proc/self/fd/");
    is_foreign.then(|| format!("the job was started with {}", String::from_utf8_lossy(tool)))
}
