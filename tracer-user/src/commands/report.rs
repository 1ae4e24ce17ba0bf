//! `systrace report`.

use std::fmt::Display;
use std::io::{self, BufWriter, Stdout, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use tracer_capture::say;
use tracer_query::passes::path::Change;
use tracer_report::Request;
use tracer_report::kernels::{Holds, KernelLimits};

use super::export::{Numbers, parse_steps};
use super::input::{Input, PeaksOption, open, open_steps};
use super::new_file::NewFile;

#[derive(Args)]
pub struct Report {
    /// The trace's folder, or another profiler's file
    trace: PathBuf,
    /// Report on only these steps: 10-15,20
    #[arg(long, value_name = "RANGES", value_parser = parse_steps, allow_hyphen_values = true)]
    steps: Option<Numbers>,
    #[arg(long, value_enum, default_value_t = ReportFormat::Table)]
    format: ReportFormat,
    /// Also write a web page with a timeline, charts and sortable tables. The file must not exist
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Predict the gain of a change: no-input-wait, no-syncs, free-communication, cuda-graphs, on-time, or an operator, layer or kernel with how much faster it is, as in aten::mm=2x. May be repeated
    #[arg(long, value_name = "CHANGE")]
    what_if: Vec<Change>,
    /// Also say what limits each kernel, from this .ncu-rep or output of `ncu --csv`
    #[arg(long, value_name = "FILE")]
    ncu: Option<PathBuf>,
    /// For Python's `Trace.report`: what heads the page, in place of the trace's name
    #[arg(long, hide = true)]
    name: Option<PathBuf>,
    #[command(flatten)]
    peaks: PeaksOption,
}

#[derive(Clone, Copy, ValueEnum)]
enum ReportFormat {
    /// The verdict, and the largest figures behind it
    Table,
    /// One object, with the verdict and every figure
    Json,
}

pub fn run(options: &Report) -> Result<()> {
    let page = options
        .html
        .as_deref()
        .map(|path| NewFile::check(path, "--html"));
    let page = page.transpose()?;
    let trace = open_steps(&options.trace, options.steps.as_deref())?.with(&options.peaks);
    let holds = Holds::of(&trace)?;
    if holds == Holds::Metrics {
        ensure!(
            options.what_if.is_empty() && options.ncu.is_none(),
            "{:?} has only Nsight Compute's metrics, and no steps: give a trace, and this file with --ncu",
            options.trace
        );
        let limits = KernelLimits::of(&trace, None)?;
        return print(
            options,
            page,
            |name| limits.html(name),
            &limits,
            |out| limits.write_json(out),
        );
    }
    let metrics = options.ncu.as_deref().map(open_metrics).transpose()?;
    let request = Request {
        what_if: options.what_if.clone(),
        has_timelines: page.is_some(),
        metrics: metrics
            .as_deref()
            .or((holds == Holds::Both).then_some(&trace)),
    };
    let report = tracer_report::Report::requested(&trace, &request)?;
    print(
        options,
        page,
        |name| report.html(name),
        &report.text(),
        |out| report.write_json(out),
    )
}

fn open_metrics(path: &Path) -> Result<Input> {
    let input = open(path)?;
    ensure!(
        Holds::of(&input)? != Holds::Timeline,
        "{path:?} has no kernel metrics: give --ncu an .ncu-rep, or the output of `ncu --csv`"
    );
    Ok(input)
}

fn print(
    options: &Report,
    page: Option<NewFile<'_>>,
    html: impl Fn(&str) -> String,
    text: &impl Display,
    json: impl Fn(&mut BufWriter<Stdout>) -> Result<()>,
) -> Result<()> {
    // The page comes first, as a closed pipe ends the command.
    if let Some(page) = page {
        let path = options.name.as_ref().unwrap_or(&options.trace);
        let name = path.file_name().unwrap_or(path.as_os_str());
        let html = html(&name.to_string_lossy());
        page.write(|file| Ok(file.write_all(html.as_bytes())?))?;
        say(&format!(
            "wrote {}: open it in a browser",
            page.path.display()
        ));
    }
    let mut out = BufWriter::new(io::stdout());
    match options.format {
        ReportFormat::Table => write!(out, "{text}")?,
        ReportFormat::Json => json(&mut out)?,
    }
    Ok(out.flush()?)
}
