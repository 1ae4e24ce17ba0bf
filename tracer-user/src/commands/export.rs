//! `systrace export`.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::ops::{Range, RangeInclusive};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use flate2::Compression;
use flate2::write::GzEncoder;
use tracer_capture::say;
use tracer_capture::windows::{self, Windows};
use tracer_export::{ExportFormat, ExportOptions, ExportStats, Selection, Weight};
use tracer_query::Trace;

use super::input::open_and_warn;
use super::new_file::NewFile;
use super::upload;

/// Under these names, clap takes a list for one value.
pub type Numbers = Vec<RangeInclusive<u32>>;
type Times = Vec<Range<i64>>;

#[derive(Args)]
pub struct Export {
    /// The trace's folder, or another profiler's file
    trace: PathBuf,
    /// [default: perfetto for a .pftrace, .perfetto-trace or .pb file, folded for a .folded file, otherwise chrome]
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// The time that a flame graph's widths stand for, with --format folded [default: cpu]
    #[arg(long, value_enum)]
    weight: Option<Time>,
    /// The file to write, which must not exist, or - for stdout. A .gz file is compressed
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Export only these steps, with the device work that they launched: 10-15,20
    #[arg(long, value_name = "RANGES", value_parser = parse_steps, allow_hyphen_values = true)]
    steps: Option<Numbers>,
    /// Export only these times, from the start of the first step: 30-40,1m-70s
    #[arg(long, value_name = "RANGES", value_parser = parse_times, allow_hyphen_values = true)]
    durations: Option<Times>,
    /// Export only these ranks: 0,4-7 or all
    #[arg(long, value_name = "RANGES", value_parser = parse_ranks, allow_hyphen_values = true)]
    ranks: Option<Ranks>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    /// Trace Event JSON, for Perfetto, chrome://tracing and HolisticTraceAnalysis
    Chrome,
    /// Perfetto's protobuf, which is smaller
    Perfetto,
    /// Folded stacks, for flame graphs
    Folded,
}

#[derive(Clone, Copy, ValueEnum)]
enum Time {
    /// Of the samples of a capture with --stacks
    Cpu,
    /// Of kernels and copies
    Gpu,
}

/// `None` is all.
#[derive(Clone)]
pub struct Ranks(pub Option<Numbers>);

pub fn parse_steps(text: &str) -> Result<Numbers, String> {
    windows::parse_numbers(text, "step number")
}

fn parse_times(text: &str) -> Result<Times, String> {
    match windows::parse_durations(text)? {
        Windows::Durations(ranges) => Ok(ranges),
        other => unreachable!("times were parsed as {other:?}"),
    }
}

pub fn parse_ranks(text: &str) -> Result<Ranks, String> {
    let ranges = (text.trim() != "all").then(|| windows::parse_numbers(text, "rank"));
    ranges.transpose().map(Ranks)
}

impl Export {
    fn is_compressed(&self) -> bool {
        self.output.extension().is_some_and(|it| it == "gz")
    }

    fn format(&self) -> Format {
        let name = self.output.to_string_lossy();
        let by_name = match name.trim_end_matches(".gz").rsplit_once('.') {
            Some((_, "pftrace" | "perfetto-trace" | "pb")) => Format::Perfetto,
            Some((_, "folded")) => Format::Folded,
            _ if self.weight.is_some() => Format::Folded,
            _ => Format::Chrome,
        };
        self.format.unwrap_or(by_name)
    }

    fn write(&self, trace: &Trace, file: &mut dyn Write) -> Result<ExportStats> {
        let selection = Selection {
            steps: self.steps.clone(),
            durations: self.durations.clone(),
            ranks: self.ranks.clone().and_then(|ranks| ranks.0),
        };
        let mut warn = |warning: &str| say(&format!("warning: {warning}"));
        let mut out = BufWriter::with_capacity(1 << 20, file);
        let mut timeline = |format| {
            let options = ExportOptions {
                selection: selection.clone(),
                ..ExportOptions::new(format)
            };
            tracer_export::export(trace, &options, &mut out, &mut warn)
        };
        let stats = match (self.format(), self.weight) {
            (Format::Chrome, _) => timeline(ExportFormat::Chrome),
            (Format::Perfetto, _) => timeline(ExportFormat::Perfetto),
            (_, Some(Time::Gpu)) => {
                tracer_export::export_folded(trace, &selection, Weight::Gpu, &mut out, &mut warn)
            }
            _ => tracer_export::export_folded(trace, &selection, Weight::Cpu, &mut out, &mut warn),
        }?;
        out.flush()?;
        if stats.left_out > 0 {
            warn(&format!(
                "{} rows have impossible times and were left out",
                stats.left_out
            ));
        }
        if stats.cut > 0 {
            say(&format!(
                "spans that reach far outside the selection were cut short ({}): \
                 their argument `cut from (ns)` has the whole duration",
                stats.cut
            ));
        }
        Ok(stats)
    }
}

pub fn run(export: &Export) -> Result<()> {
    let (output, format) = (&export.output, export.format());
    ensure!(
        export.weight.is_none() || format == Format::Folded,
        "--weight is for flame graphs: leave it out, or pass --format folded"
    );
    if output == Path::new("-") {
        ensure!(
            format != Format::Perfetto || !io::stdout().is_terminal(),
            "Perfetto's format is not text: name a file with -o, or redirect stdout"
        );
        let trace = open_and_warn(&export.trace)?;
        return export.write(&trace, &mut io::stdout()).map(drop);
    }
    let stats = upload::write_to(output, |path| {
        let file = NewFile::check(path, "-o")?;
        let trace = open_and_warn(&export.trace)?;
        file.write(|file| {
            if !export.is_compressed() {
                return export.write(&trace, file);
            }
            let mut gzip = GzEncoder::new(file, Compression::new(2));
            let stats = export.write(&trace, &mut gzip)?;
            gzip.finish()?;
            Ok(stats)
        })
    })?;
    let (what, viewer) = match format {
        Format::Folded => (
            "stacks",
            "https://www.speedscope.app, or with flamegraph.pl",
        ),
        _ => ("events", "https://ui.perfetto.dev"),
    };
    say(&format!(
        "wrote {} {what} to {}: open it at {viewer}",
        stats.events + stats.allocations,
        output.display()
    ));
    Ok(())
}
