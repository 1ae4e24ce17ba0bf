//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};
use tracer_user::capture::{Level, Options};
use tracer_user::windows::{self, Windows, parse_time};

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
    /// How much to record
    #[arg(long, value_enum, default_value_t = Level::Standard)]
    pub level: Level,
    /// What records operators [default: observer at --level full, else ebpf]
    #[arg(long, value_enum)]
    pub ops: Option<Ops>,
    /// Add input shapes, dtypes and FLOPs (uses the observer)
    #[arg(long)]
    pub shapes: bool,
    /// Add allocations and frees (uses the observer)
    #[arg(long)]
    pub memory: bool,
    /// Record only these steps, counted from 0: 10-15,20-25
    #[arg(long, value_name = "RANGES", group = "pace", value_parser = windows::parse_steps, allow_hyphen_values = true)]
    pub steps: Option<Windows>,
    /// Record only these times, from the start of step 0: 30-40,1m-70s
    #[arg(long, value_name = "RANGES", group = "pace", value_parser = windows::parse_durations, allow_hyphen_values = true)]
    pub durations: Option<Windows>,
    /// Record on torch.profiler's schedule: wait=1,warmup=1,active=2,repeat=2,skip_first=10
    #[arg(long, group = "pace", value_parser = windows::parse_schedule)]
    pub schedule: Option<Windows>,
    /// Probe only as many steps as this share of step time pays for: 1%
    #[arg(long, value_name = "PERCENT", group = "pace", value_parser = parse_percent, allow_hyphen_values = true)]
    pub budget: Option<f64>,
    /// The annotation or operator that starts a step, as for inference
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub step_on: Option<String>,
    /// End the capture when the trace is this large
    #[arg(long, value_name = "SIZE", default_value = "2GB", value_parser = parse_size, allow_hyphen_values = true)]
    pub max_size: u64,
    /// Keep only the latest part of the trace, such as 10m, and go on past --max-size
    #[arg(long, value_name = "TIME", value_parser = parse_duration, allow_hyphen_values = true)]
    pub keep: Option<Duration>,
    /// Time untraced steps for this long to measure inflation, or 0 not to [default: 0.3s to 3s]
    #[arg(long, value_name = "TIME", value_parser = parse_baseline, allow_hyphen_values = true)]
    pub baseline: Option<Duration>,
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

impl Record {
    /// Fails with the reason if the options contradict each other.
    pub fn options(&self) -> Result<Options, &'static str> {
        let windows = [&self.steps, &self.durations, &self.schedule];
        let options = Options {
            output: self.output.clone(),
            level: self.level,
            observer: self.ops == Some(Ops::Observer),
            shapes: self.shapes,
            memory: self.memory,
            duration: self.duration,
            windows: windows.into_iter().flatten().next().cloned(),
            budget: self.budget,
            step_on: self.step_on.clone(),
            max_bytes: self.max_size,
            keep: self.keep,
            baseline: self.baseline,
            inject: !self.no_inject,
            single_links: self.single_links,
        };
        match options.observes() {
            true if self.level == Level::Minimal => Err(
                "--level minimal records no operators: leave it out to use --shapes, --memory or --ops observer",
            ),
            true if self.no_inject => Err(
                "--level full, --shapes, --memory and --ops observer run inside the job: leave out --no-inject",
            ),
            true if self.ops == Some(Ops::Ebpf) => {
                Err("--level full, --shapes and --memory need the observer: leave out --ops ebpf")
            }
            _ => Ok(options),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Ops {
    /// Uprobes, which load nothing into the job
    Ebpf,
    /// A RecordFunction observer inside the job, which needs no root
    Observer,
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

fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let duration = parse_time(text).filter(|duration| !duration.is_zero());
    duration.ok_or("give a positive time, such as 10s, 2m, 500ms, or bare seconds")
}

fn parse_baseline(text: &str) -> Result<Duration, &'static str> {
    parse_time(text).ok_or("give a time, such as 5s, or 0 for no baseline")
}

/// A bare number is refused, since 0.5 could mean half a percent or half.
fn parse_percent(text: &str) -> Result<f64, &'static str> {
    let percent = text
        .trim()
        .strip_suffix('%')
        .and_then(|it| it.trim().parse::<f64>().ok());
    let percent = percent.filter(|&percent| percent > 0.0 && percent <= 100.0);
    Ok(percent.ok_or("give a share of step time above 0% and up to 100%, such as 1%")? / 100.0)
}

fn parse_size(text: &str) -> Result<u64, &'static str> {
    const ADVICE: &str = "give a size of at least 10KB with its unit, such as 500MB or 2GB";
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (prefix, base) = match unit.strip_suffix("ib") {
        Some(prefix) => (prefix, 1024_f64),
        None => (unit.strip_suffix('b').unwrap_or(unit), 1000_f64),
    };
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|&it| it == prefix)
        .ok_or(ADVICE)?;
    let bytes = number.trim().parse::<f64>().or(Err(ADVICE))? * base.powi(power as i32);
    (bytes >= 1e4).then_some(bytes as u64).ok_or(ADVICE)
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
    fn sizes_and_budgets_need_their_units() {
        assert_eq!(parse_size("2GB"), Ok(2_000_000_000));
        assert_eq!(parse_size(" 1.5 mib"), Ok(3 << 19));
        assert_eq!(parse_percent("0.5 %"), Ok(0.005));
        assert!(
            ["2", "-1GB", "big", "2 parsecs"]
                .iter()
                .all(|it| parse_size(it).is_err())
        );
        assert!(
            ["1", "0%", "-1%", "NaN%"]
                .iter()
                .all(|it| parse_percent(it).is_err())
        );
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
