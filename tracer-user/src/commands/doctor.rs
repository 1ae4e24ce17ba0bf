//! `systrace doctor`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, ValueEnum};
use tracer_capture::doctor::{self, Finding, Outcome, Status};
use tracer_query::printable;

use super::sudo;

#[derive(Args)]
pub struct Doctor {
    /// Also examine this job. The sidecar enters it, tries CUPTI and leaves, as in a capture
    #[arg(short, long, value_parser = clap::value_parser!(u32).range(1..))]
    pid: Option<u32>,
    /// Only look at the job, and load nothing into it
    #[arg(long, requires = "pid")]
    no_inject: bool,
    #[arg(long, value_enum, default_value_t = DoctorFormat::Table)]
    format: DoctorFormat,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum DoctorFormat {
    /// A line for each requirement, and one for each fix
    Table,
    /// One array of objects
    Json,
}

pub fn run(arguments: &Doctor) -> Result<ExitCode> {
    let mut findings = Vec::new();
    doctor::examine(arguments.pid, !arguments.no_inject, &mut |finding| {
        if arguments.format == DoctorFormat::Table {
            // A closed pipe must not cut short a visit to the job.
            let _ = show(&finding, &mut io::stdout());
        }
        findings.push(finding);
    })?;
    if arguments.format == DoctorFormat::Json {
        writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&findings)?)?;
    }
    if (findings.iter().flat_map(|it| &it.outcome.fix)).any(|it| it.contains("with sudo")) {
        sudo::advise(None);
    }
    let has_failed = findings
        .iter()
        .any(|it| it.outcome.status == Status::Failed);
    Ok(ExitCode::from(u8::from(has_failed)))
}

fn show(finding: &Finding, out: &mut dyn Write) -> io::Result<()> {
    let Outcome { status, found, fix } = &finding.outcome;
    let status = match status {
        Status::Ok => "ok",
        Status::Warning => "warning",
        Status::Failed => "FAILED",
        Status::Skipped => "skipped",
    };
    writeln!(
        out,
        "{status:<9}{:<14}{}",
        finding.requirement,
        printable(found)
    )?;
    (fix.iter()).try_for_each(|fix| writeln!(out, "{:<23}fix: {}", "", printable(fix)))
}
