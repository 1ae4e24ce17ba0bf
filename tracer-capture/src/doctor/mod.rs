//! Tries each requirement of a capture.

mod host;
mod job;
mod sidecar;

use anyhow::Result;
use serde::Serialize;
use tracer_process::job::Job;
use tracer_process::platform;

const OF_THE_JOB: [&str; 5] = ["torch", "glibc", "frameworks", "cupti", "rival"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// A capture works, and lacks something that not every job needs.
    Warning,
    Failed,
    Skipped,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub requirement: &'static str,
    #[serde(flatten)]
    pub outcome: Outcome,
}

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub status: Status,
    /// It may quote the job.
    pub found: String,
    pub fix: Option<String>,
}

impl Outcome {
    fn ok(found: impl ToString) -> Self {
        Self {
            status: Status::Ok,
            found: found.to_string(),
            fix: None,
        }
    }

    fn skipped(reason: impl ToString) -> Self {
        let status = Status::Skipped;
        Self {
            status,
            ..Self::ok(reason)
        }
    }

    fn warning(found: impl ToString, fix: impl ToString) -> Self {
        Self {
            status: Status::Warning,
            found: found.to_string(),
            fix: Some(fix.to_string()),
        }
    }

    fn failed(found: impl ToString, fix: impl ToString) -> Self {
        let status = Status::Failed;
        Self {
            status,
            ..Self::warning(found, fix)
        }
    }

    /// For the messages of a capture, in which any remedy follows a semicolon.
    fn refused(message: &str, usual_fix: &str) -> Self {
        let (found, fix) = message.split_once("; ").unwrap_or((message, usual_fix));
        Self::failed(found, fix)
    }
}

/// `report` hears of each finding as it is made. With `may_inject`, the sidecar enters the job and
/// leaves again, as in a capture.
pub fn examine(pid: Option<u32>, may_inject: bool, report: &mut dyn FnMut(Finding)) -> Result<()> {
    let job = pid.map(Job::open).transpose()?;
    let mut note = |requirement, outcome| {
        report(Finding {
            requirement,
            outcome,
        })
    };
    if let Err(refusal) = platform::check() {
        let refusal = refusal.to_string().replacen(": ", "; ", 1);
        note("architecture", Outcome::refused(&refusal, ""));
        return Ok(());
    }
    note("architecture", Outcome::ok("x86-64"));
    let (rights, kernel) = host::probes();
    let has_rights = rights.status == Status::Ok;
    note("rights", rights);
    note("kernel", kernel);
    note("btf", host::btf(has_rights));
    note("perf events", host::perf_events(has_rights));
    let Some(job) = job else {
        note("ptrace", host::ptrace());
        note("driver", host::driver());
        note("nvml", host::nvml());
        for requirement in OF_THE_JOB {
            note(requirement, Outcome::skipped("it is the job's: pass --pid"));
        }
        return Ok(());
    };
    let libraries = match job.namespace().and(job.libraries()) {
        Ok(libraries) => libraries,
        Err(error) => {
            note("ptrace", Outcome::failed(error, host::PTRACE_FIX));
            for requirement in ["driver", "nvml"].into_iter().chain(OF_THE_JOB) {
                note(requirement, Outcome::skipped("the job cannot be inspected"));
            }
            return Ok(());
        }
    };
    let driver = job::driver(&libraries);
    let has_driver = driver.status == Status::Ok;
    note("driver", driver);
    note("nvml", host::nvml());
    note("torch", job::torch(&job, &libraries));
    let glibc = job::glibc(&job);
    let is_job = !job.is_launcher() && libraries.iter().any(|it| it.kind.is_traceable());
    let keeps_out = match (may_inject, is_job, glibc.status) {
        (false, ..) => Some("--no-inject was given"),
        (_, false, _) => Some("a capture would not enter this process"),
        (.., Status::Failed) => Some("the sidecar cannot load there"),
        _ => None,
    };
    note("glibc", glibc);
    let visit = sidecar::visit(
        &job,
        keeps_out,
        has_driver,
        &job::other_frameworks(&libraries),
    );
    note("ptrace", visit.ptrace);
    note("frameworks", visit.frameworks);
    note("cupti", visit.cupti);
    note("rival", visit.rival);
    Ok(())
}
