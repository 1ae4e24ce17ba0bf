//! `systrace diff`.

use std::io::{self, BufWriter, Stdout, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use tracer_capture::say;
use tracer_report::{DiffPage, GateOutcome, KernelDiff};

use super::exit::conclude;
use super::export::{Numbers, parse_steps};
use super::input::open_steps;
use super::units::parse_percent;

const REGRESSION: u8 = 3;

#[derive(Args)]
pub struct Diff {
    /// The baseline: a trace's folder, or another profiler's file
    a: PathBuf,
    /// What to compare with it
    b: PathBuf,
    /// Compare only these steps of each: 10-15,20. Given twice, the first is for A and the second for B
    #[arg(long, value_name = "RANGES", value_parser = parse_steps, allow_hyphen_values = true)]
    steps: Vec<Numbers>,
    /// Exit with 3 if B's steps, or the kernels of an Nsight Compute file, are more than this much slower, and noise does not explain it
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    fail_over: Option<f64>,
    #[arg(long, value_enum, default_value_t = DiffFormat::Table)]
    format: DiffFormat,
    /// What to call A and B, in place of their paths
    #[arg(long, num_args = 2, value_names = ["A", "B"], allow_hyphen_values = true)]
    names: Vec<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum DiffFormat {
    Table,
    /// One object, with every row
    Json,
    /// For a comment on a pull request
    Markdown,
}

pub fn run(options: &Diff) -> Result<ExitCode> {
    let steps = &options.steps;
    ensure!(
        steps.len() <= 2,
        "--steps is given more than twice: join the ranges of one side with commas"
    );
    let a = open_steps(&options.a, steps.first().map(Vec::as_slice))?;
    let b = open_steps(&options.b, steps.last().map(Vec::as_slice))?;
    let a = (&*a, &**options.names.first().unwrap_or(&options.a));
    let b = (&*b, &**options.names.last().unwrap_or(&options.b));
    if let Some(diff) = KernelDiff::of(a, b, options.fail_over)? {
        return Ok(show(&diff.page(), |it| diff.write_json(it), options.format));
    }
    let diff = tracer_report::Diff::of(a, b, options.fail_over)?;
    Ok(show(&diff.page(), |it| diff.write_json(it), options.format))
}

fn show(
    page: &DiffPage<'_>,
    write_json: impl FnOnce(&mut BufWriter<Stdout>) -> Result<()>,
    format: DiffFormat,
) -> ExitCode {
    let print = || {
        let mut out = BufWriter::new(io::stdout());
        match format {
            DiffFormat::Table => write!(out, "{page}")?,
            DiffFormat::Json => write_json(&mut out)?,
            DiffFormat::Markdown => write!(out, "{}", page.markdown())?,
        }
        Ok(out.flush()?)
    };
    // A reader that closes the pipe early must not open the gate.
    let printed = conclude(print());
    for warning in page.warnings {
        say(&format!("warning: {}", tracer_query::printable(warning)));
    }
    let Some(gate) = page.gate else {
        return printed;
    };
    let (kind, status) = match gate.outcome {
        GateOutcome::Passed => ("", printed),
        GateOutcome::Inconclusive => ("warning: ", printed),
        GateOutcome::Regressed => ("", ExitCode::from(REGRESSION)),
        GateOutcome::CannotJudge => ("error: ", ExitCode::FAILURE),
    };
    say(&format!("{kind}{}", gate.reason));
    status
}
