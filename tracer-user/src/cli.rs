//! The command line.

use clap::{Parser, Subcommand};

use crate::commands::{
    diff, doctor, export, import, manual, record::Record, report, sql, top, upload,
};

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
  sudo systrace doctor --pid 4242
  sudo systrace --pid 4242 --duration 10s -o trace
  sudo systrace -o trace -- python train.py
  sudo -E systrace -o s3://bucket/run -- torchrun --nproc-per-node 8 train.py
  sudo systrace top
  systrace report trace --html report.html
  systrace sql trace \"SELECT name, sum(dur_ns) AS ns FROM kernels GROUP BY name ORDER BY ns DESC\"
  systrace export trace --format chrome -o trace.json";

impl Cli {
    pub fn into_command(self) -> Command {
        let command = self
            .command
            .or(self.record.map(Box::new).map(Command::Record));
        command.expect("clap requires a subcommand or the arguments of record")
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Capture a job (the default)
    Record(Box<Record>),
    /// Watch a running job live, and write nothing
    Top(top::Top),
    /// Convert other profilers' files into a trace
    Import(import::Import),
    /// Say what bounds a trace's steps, and what to try
    Report(report::Report),
    /// Run a SQL query on a trace, or open a shell on it
    Sql(sql::Sql),
    /// Compare two traces, and say what changed
    Diff(diff::Diff),
    /// Convert a trace for a viewer
    Export(export::Export),
    /// Resume an upload to an object store that failed
    Upload(upload::Upload),
    /// Try each requirement of a capture, and say how to fix those that fail
    Doctor(doctor::Doctor),
    /// Print a shell's completion script
    Completions(manual::Completions),
    /// Print the man page
    Man,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn record_is_the_default_and_takes_one_job() {
        let parse = |line: &str| Cli::try_parse_from(line.split(' ')).map(Cli::into_command);
        for line in ["systrace --pid 7 -o t", "systrace record -o t -- sql --pid"] {
            assert!(matches!(parse(line), Ok(Command::Record(_))), "{line}");
        }
        assert!(matches!(parse("systrace sql t q"), Ok(Command::Sql(_))));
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
