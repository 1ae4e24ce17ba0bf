//! The `systrace` command.

mod cli;

use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::Parser;
use tracer_query::{Format, Trace};
use tracer_user::capture::{self, Launched, say};

use crate::cli::{Cli, Command, ExportFormat, Record, ResultFormat};

const BAD_USAGE: u8 = 2;

fn main() -> ExitCode {
    let command = match Cli::try_parse() {
        Ok(cli) => cli.into_command(),
        Err(error) if error.to_string().starts_with("error:") => {
            say(error.to_string().trim_end());
            return ExitCode::from(BAD_USAGE);
        }
        Err(help) => help.exit(),
    };
    match command {
        Command::Record(arguments) => record(&arguments).unwrap_or_else(|error| fail(&error)),
        Command::Sql {
            trace,
            query,
            format,
        } => conclude(sql(&trace, &query, format)),
        Command::Export {
            trace,
            format: ExportFormat::Chrome,
            output,
        } => conclude(export(&trace, &output)),
    }
}

/// For the commands that print. A closed pipe means that `head` has had all that it wants.
fn conclude(printed: Result<()>) -> ExitCode {
    let closed = |error: &anyhow::Error| {
        let mut causes = error
            .chain()
            .filter_map(|it| it.downcast_ref::<io::Error>());
        causes.any(|cause| cause.kind() == ErrorKind::BrokenPipe)
    };
    match printed {
        Err(error) if !closed(&error) => fail(&error),
        _ => ExitCode::SUCCESS,
    }
}

fn fail(error: &anyhow::Error) -> ExitCode {
    say(&format!("error: {error:#}"));
    ExitCode::FAILURE
}

fn record(arguments: &Record) -> Result<ExitCode> {
    if arguments.verbose && log::set_logger(&ProbeLog).is_ok() {
        log::set_max_level(log::LevelFilter::Debug);
    }
    let options = match arguments.options() {
        Ok(options) => options,
        Err(reason) => {
            say(&format!("error: {reason}"));
            return Ok(ExitCode::from(BAD_USAGE));
        }
    };
    let Some((program, program_arguments)) = arguments.command.split_first() else {
        capture::attach(arguments.pid.context("give --pid or a command")?, &options)?;
        return Ok(conclude(summarise(&options.output)));
    };

    let Launched { mut child, capture } = capture::launch(program, program_arguments, &options)?;
    let ours = match capture {
        Ok(()) => conclude(summarise(&options.output)),
        Err(error) => fail(&error),
    };
    if child.try_wait()?.is_none() {
        say(&format!(
            "waiting for process {}, which runs on untraced",
            child.id()
        ));
    }
    let status = child.wait()?;
    Ok(
        match status.code().or(status.signal().map(|signal| 128 + signal)) {
            None | Some(0) => ours,
            Some(code) => ExitCode::from(code as u8),
        },
    )
}

fn summarise(path: &Path) -> Result<()> {
    let summary = Trace::open(path).and_then(|trace| trace.summary());
    let summary =
        summary.with_context(|| format!("{} is complete, but has no summary", path.display()))?;
    Ok(write!(io::stdout(), "{summary}")?)
}

fn open(path: &Path) -> Result<Trace> {
    let trace = Trace::open(path)?;
    if !trace.is_complete() {
        say("warning: this trace is incomplete: its capture is still running, or was killed");
    }
    Ok(trace)
}

fn sql(trace: &Path, query: &str, format: ResultFormat) -> Result<()> {
    let format = match format {
        ResultFormat::Table => Format::Table,
        ResultFormat::Csv => Format::Csv,
        ResultFormat::Json => Format::Json,
    };
    let mut out = BufWriter::new(io::stdout());
    open(trace)?.sql(query, format, &mut out)?;
    Ok(out.flush()?)
}

fn export(trace: &Path, output: &Path) -> Result<()> {
    let trace = open(trace)?;
    let write_to = |file: &mut dyn Write| -> Result<_> {
        let mut out = BufWriter::with_capacity(1 << 20, file);
        let stats = trace.export_chrome(&mut out)?;
        out.flush()?;
        if stats.left_out > 0 {
            say(&format!(
                "warning: {} rows have impossible times and were left out",
                stats.left_out
            ));
        }
        Ok(stats)
    };
    if output == Path::new("-") {
        return write_to(&mut io::stdout()).map(drop);
    }
    if output.symlink_metadata().is_ok() {
        bail!(
            "{} already exists: choose another path with -o, or remove it",
            output.display()
        );
    }
    // A file that is cut short would look like an export, so it gets its name only when whole.
    let cannot_write = || {
        format!(
            "cannot write {}: choose another path with -o",
            output.display()
        )
    };
    let folder = output
        .parent()
        .filter(|it| *it != Path::new(""))
        .unwrap_or(Path::new("."));
    let mut partial = tempfile::Builder::new()
        .permissions(std::fs::Permissions::from_mode(0o666))
        .tempfile_in(folder)
        .with_context(cannot_write)?;
    let stats = write_to(&mut partial)?;
    partial
        .persist_noclobber(output)
        .map_err(|it| it.error)
        .with_context(cannot_write)?;
    say(&format!(
        "wrote {} events to {}: open it at https://ui.perfetto.dev",
        stats.events,
        output.display()
    ));
    Ok(())
}

/// Prints the lines that arrive through aya-log.
struct ProbeLog;

impl log::Log for ProbeLog {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("tracer_ebpf")
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            say(&format!("eBPF: {}", record.args()));
        }
    }

    fn flush(&self) {}
}
