//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};

/// Trace a running, unmodified PyTorch job from operator to kernel.
#[derive(Parser)]
#[command(name = "systrace", version, after_help = EXAMPLES)]
#[command(args_conflicts_with_subcommands = true, arg_required_else_help = true)]
#[command(subcommand_negates_reqs = true)]
pub struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    record: Option<Record>,
}

const EXAMPLES: &str = "\
Examples:
  sudo systrace --pid 4242 --duration 10s -o trace
  sudo systrace -o trace -- python train.py
  systrace sql trace \"SELECT name, sum(dur_ns) AS ns FROM kernels GROUP BY name ORDER BY ns DESC\"
  systrace export trace --format chrome -o trace.json";

impl Cli {
    pub fn into_command(self) -> Command {
        let command = self.command.or(self.record.map(Command::Record));
        command.expect("clap requires a subcommand or the arguments of record")
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Capture a job (the default)
    Record(Record),
    /// Run a SQL query on a trace
    Sql {
        /// The trace's folder
        trace: PathBuf,
        /// The query; "SHOW TABLES" lists what there is
        query: String,
        #[arg(long, value_enum, default_value_t = ResultFormat::Table)]
        format: ResultFormat,
    },
    /// Convert a trace for a viewer
    Export {
        /// The trace's folder
        trace: PathBuf,
        #[arg(long, value_enum, default_value_t = ExportFormat::Chrome)]
        format: ExportFormat,
        /// The file to write, which must not exist, or - for stdout
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
    },
}

#[derive(Args)]
#[command(group(ArgGroup::new("job").required(true).args(["pid", "command"])))]
#[group(id = "record", multiple = true, args = ["pid", "output", "command"])]
pub struct Record {
    /// Attach to this running process
    #[arg(short, long, value_parser = clap::value_parser!(u32).range(1..))]
    pub pid: Option<u32>,
    /// Stop after this long, such as 10s or 2m [default: at Ctrl-C or the job's exit]
    #[arg(short, long, value_parser = parse_duration, allow_hyphen_values = true)]
    pub duration: Option<Duration>,
    /// The folder to write the trace to, which must not exist
    #[arg(short, long, value_name = "TRACE")]
    pub output: PathBuf,
    /// Load nothing into the job: record operators and CUDA calls, but no device activity
    #[arg(long)]
    pub no_inject: bool,
    /// Print what the eBPF programs log
    #[arg(short, long)]
    pub verbose: bool,
    /// Attach as on a kernel without uprobe_multi
    #[arg(long, hide = true)]
    pub single_links: bool,
    /// Launch this command and trace it
    #[arg(last = true)]
    pub command: Vec<OsString>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ResultFormat {
    Table,
    Csv,
    /// One array of objects
    Json,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ExportFormat {
    /// Trace Event JSON, for Perfetto and chrome://tracing
    Chrome,
}

fn parse_duration(text: &str) -> Result<Duration, String> {
    let duration = match text.trim().parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text.trim()).ok(),
    };
    let duration = duration.filter(|duration| !duration.is_zero());
    duration.ok_or("give a positive time, such as 10s, 2m, 500ms, or bare seconds".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_take_units_or_bare_seconds() {
        for (text, millis) in [
            ("10s", 10_000),
            ("2m", 120_000),
            (" 1.5 ", 1500),
            ("1m 30s", 90_000),
        ] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)));
        }
        for text in ["", "0", "-1", "soon", "inf", "NaN"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn record_is_the_default_and_takes_one_job() {
        let parse = |line: &str| Cli::try_parse_from(line.split(' ')).map(Cli::into_command);
        for line in ["systrace --pid 7 -o t", "systrace record -o t -- sql --pid"] {
            assert!(matches!(parse(line), Ok(Command::Record(_))), "{line}");
        }
        assert!(matches!(parse("systrace sql t q"), Ok(Command::Sql { .. })));
        for line in [
            "systrace -o t",
            "systrace --pid 7",
            "systrace --no-inject",
            "systrace --pid 7 -o t -- job",
        ] {
            assert!(parse(line).is_err(), "{line}");
        }
    }
}
