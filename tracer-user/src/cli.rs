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

    #[test]
    fn a_bad_or_conflicting_option_is_refused_with_its_cause() {
        let refusal = |options: &str| {
            let line = format!("systrace --pid 7 -o t {options}");
            let refusal = match Cli::try_parse_from(line.split(' ')).map(Cli::into_command) {
                Ok(Command::Record(record)) => record.options().err().map(String::from),
                parsed => parsed.err().map(|error| error.to_string()),
            };
            let refusal = refusal.unwrap_or_default();
            // That would be the answer to an option that does not exist.
            assert!(!refusal.contains("unexpected argument"), "{options}");
            refusal
        };
        for (options, cause) in [
            ("--steps=15-10", "15-10"),
            ("--steps=10-15,12-20", "overlap"),
            ("--steps=ten", "ten"),
            ("--steps=1.5-3", "1.5"),
            ("--steps=10s-20s", "10s"),
            ("--durations=2m-70s", "2m"),
            ("--durations=30-70,1m-80s", "overlap"),
            ("--durations=soon-later", "soon"),
            ("--schedule=wait=1,warmup=1,active=0", "active"),
            ("--schedule=wait=1,warmup=1,active=2,nap=3", "nap"),
            ("--schedule=wait=-1,warmup=1,active=2", "-1"),
            ("--steps=1-2 --durations=3-4", "--durations"),
            ("--steps=1-2 --schedule=active=2", "--schedule"),
            ("--level=minimal --shapes", "--shapes"),
            ("--level=minimal --memory", "--memory"),
            ("--level=minimal --stacks", "--stacks"),
            ("--level=full --no-inject", "--no-inject"),
            ("--shapes --ops=ebpf", "--ops ebpf"),
            ("--budget=0%", "0%"),
            ("--budget=plenty", "plenty"),
            ("--max-size=huge", "huge"),
            ("--keep=forever", "forever"),
        ] {
            assert!(refusal(options).contains(cause), "{options}");
        }
        for time in ["soon", "0s", "-5s", "10parsecs", "1e999s"] {
            let refusal = refusal(&format!("--duration={time}"));
            assert!(refusal.contains(time) && refusal.contains("such as 10s"));
        }
    }
}
