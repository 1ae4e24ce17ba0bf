//! `systrace import`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use indicatif::{HumanBytes, HumanCount, ProgressBar, ProgressDrawTarget, ProgressStyle};
use tracer_capture::say;
use tracer_import::Observer;
use tracer_query::Trace;
use tracer_store::Progress;

use super::{input, sweeper, upload};

const TICKS: u64 = 1000;
/// A quick import shows no bar.
const QUIET: Duration = Duration::from_millis(200);

#[derive(Args)]
pub struct Import {
    /// Files of the PyTorch, Ascend, TensorFlow or JAX profiler, of Nsight Systems or Compute, or
    /// of rocprofv3; plain, gzip or zstd; or folders of them
    #[arg(required = true, value_name = "FILE_OR_DIR")]
    inputs: Vec<PathBuf>,
    /// The trace to create: a folder or a URL
    #[arg(short, long, value_name = "TRACE")]
    output: PathBuf,
    /// The Python function or annotation that is a step, or the operator that starts one
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    step_on: Option<String>,
    /// For Python's `systrace.open`: an input that is a trace already is only checked
    #[arg(long, hide = true)]
    unless_trace: bool,
}

pub fn run(
    Import {
        inputs,
        output,
        step_on,
        unless_trace,
    }: &Import,
) -> Result<()> {
    if *unless_trace {
        let path = input::local(&inputs[0])?;
        if !input::is_foreign(&path) {
            return Trace::open(&path).map(drop);
        }
    }
    let ranks = upload::write_to(output, |trace| {
        let inputs = inputs.iter().map(|it| input::local(it));
        import(
            &inputs.collect::<Result<Vec<_>>>()?,
            trace,
            step_on.as_deref(),
        )
    })?;
    let sum = |count: fn(&Progress) -> u64| ranks.iter().map(count).sum::<u64>();
    let counts = [
        (ranks.len() as u64, "rank"),
        (sum(|it| it.steps), "step"),
        (sum(|it| it.ops), "op"),
        (sum(|it| it.calls), "call"),
        (sum(|it| it.kernels), "kernel"),
    ];
    let has_timeline = counts[1..].iter().any(|it| it.0 > 0);
    let counts = counts.map(|(count, noun)| {
        let plural = if count == 1 { "" } else { "s" };
        format!("{} {noun}{plural}", HumanCount(count))
    });
    let (counts, size) = (counts.join(", "), HumanBytes(sum(|it| it.bytes)));
    let launches = sum(|it| it.measured_launches);
    let plural = if launches == 1 { "" } else { "es" };
    let metrics = format!("the metrics of {} launch{plural}", HumanCount(launches));
    let counts = match launches {
        0 => counts,
        _ if has_timeline => format!("{counts} and {metrics}"),
        _ => metrics,
    };
    say(&format!("imported {counts} into {output:?} ({size})"));
    Ok(())
}

/// Shows progress and warnings meanwhile.
pub fn import(inputs: &[PathBuf], trace: &Path, step_on: Option<&str>) -> Result<Vec<Progress>> {
    let style =
        ProgressStyle::with_template("importing {bar:30} {percent:>3}% {eta:>3} {wide_msg}");
    let bar = ProgressBar::with_draw_target(Some(TICKS), ProgressDrawTarget::stderr_with_hz(8));
    let display = Display {
        bar: bar.with_style(style.expect("the template is valid")),
        trace,
    };
    let imported = tracer_import::import(inputs, trace, step_on, &display);
    sweeper::spare(trace);
    display.bar.finish_and_clear();
    imported
}

struct Display<'a> {
    bar: ProgressBar,
    trace: &'a Path,
}

impl Observer for Display<'_> {
    fn created(&self) {
        sweeper::remove_if_interrupted(self.trace);
    }

    fn progress(&self, file: &str, share: f64) {
        if self.bar.elapsed() > QUIET {
            self.bar.set_message(file.replace(char::is_control, " "));
            self.bar.set_position((share * TICKS as f64) as u64);
        }
    }

    fn warn(&self, message: &str) {
        self.bar.suspend(|| say(&format!("warning: {message}")));
    }
}
