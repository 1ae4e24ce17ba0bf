//! `systrace record`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::NonEmptyStringValueParser;
use clap::{ArgGroup, Args, ValueEnum};
use tracer_capture::windows::{self, Windows};
use tracer_capture::{Budget, Launched, Level, Options, say, waiter};
use tracer_process::job::Invitation;
use tracer_process::platform;
use tracer_query::Trace;
use tracer_remote::{Location, Spool};
use tracer_report::Summary;

use super::exit::{BAD_USAGE, conclude, fail};
use super::export::{Ranks, parse_ranks};
use super::units::{parse_baseline, parse_duration, parse_percent, parse_size};
use super::upload;

#[derive(Args)]
#[command(group(ArgGroup::new("job").required(true).args(["pid", "command"])))]
#[group(id = "record", multiple = true, args = ["pid", "output", "command"])]
pub struct Record {
    /// Attach to this running process, and to the workers that it has started. May be repeated
    #[arg(short, long, value_parser = clap::value_parser!(u32).range(1..))]
    pub pid: Vec<u32>,
    /// Stop after this long, such as 10s or 2m [default: at Ctrl-C or the job's exit]
    #[arg(short, long, value_parser = parse_duration, allow_hyphen_values = true)]
    pub duration: Option<Duration>,
    /// A new folder, or a file://, s3:// or cos:// URL. The nodes of one job all give the same
    #[arg(short, long, value_name = "TRACE")]
    pub output: PathBuf,
    /// Record only these ranks: 0,4-7 [default: all on this node]
    #[arg(long, value_name = "RANGES", value_parser = parse_ranks, allow_hyphen_values = true)]
    pub ranks: Option<Ranks>,
    /// How much to record
    #[arg(long, value_enum, default_value_t = Level::Standard)]
    pub level: Level,
    /// What records operators [default: stubs inside the job, or else uprobes]
    #[arg(long, value_enum)]
    pub ops: Option<Ops>,
    /// Record input shapes, dtypes and FLOPs in every step, not just a few (uses the observer)
    #[arg(long)]
    pub shapes: bool,
    /// Add allocations and frees (uses the observer)
    #[arg(long)]
    pub memory: bool,
    /// Add sampled Python and native stacks, also of DataLoader workers
    #[arg(long)]
    pub stacks: bool,
    /// Leave out thread states, stalls and counters
    #[arg(long)]
    pub no_system: bool,
    /// Record only these steps, counted from 0: 10-15,20-25
    #[arg(long, value_name = "RANGES", group = "pace", value_parser = windows::parse_steps, allow_hyphen_values = true)]
    pub steps: Option<Windows>,
    /// Record only these times, from the start of step 0: 30-40,1m-70s
    #[arg(long, value_name = "RANGES", group = "pace", value_parser = windows::parse_durations, allow_hyphen_values = true)]
    pub durations: Option<Windows>,
    /// Record on torch.profiler's schedule: wait=1,warmup=1,active=2,repeat=2,skip_first=10
    #[arg(long, group = "pace", value_parser = windows::parse_schedule)]
    pub schedule: Option<Windows>,
    /// Record only as much as this share of step time pays for: 1%
    #[arg(long, value_name = "PERCENT", group = "pace", value_parser = parse_percent, allow_hyphen_values = true)]
    pub budget: Option<f64>,
    /// The Python function or annotation that is a step, or the operator that starts one
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub step_on: Option<String>,
    /// End the capture when the trace is this large
    #[arg(long, value_name = "SIZE", default_value = "2GB", value_parser = parse_size, allow_hyphen_values = true)]
    pub max_size: u64,
    /// Keep only the latest part of the trace, such as 10m, and go on past --max-size
    #[arg(long, value_name = "TIME", value_parser = parse_duration, allow_hyphen_values = true)]
    pub keep: Option<Duration>,
    /// With --keep, do not save the time around slow steps, hangs, crashes and SIGUSR1
    #[arg(long, requires = "keep")]
    pub no_save: bool,
    /// Time untraced steps for this long to measure inflation, or 0 not to [default: 0.3s to 3s]
    #[arg(long, value_name = "TIME", value_parser = parse_baseline, allow_hyphen_values = true)]
    pub baseline: Option<Duration>,
    /// Load nothing into the job: record operators and CUDA calls, but no device activity
    #[arg(long)]
    pub no_inject: bool,
    /// Print what the eBPF programs log
    #[arg(short, long)]
    pub verbose: bool,
    /// For Python's `systrace.record`: stdin is a socket to the process
    #[arg(long, hide = true, requires = "pid")]
    pub invited: bool,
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
            store: None,
            ranks: self.ranks.clone().and_then(|it| it.0),
            level: self.level,
            ebpf: self.ops == Some(Ops::Ebpf),
            observer: self.ops == Some(Ops::Observer),
            shapes: self.shapes,
            memory: self.memory,
            stacks: self.stacks,
            system: !self.no_system,
            duration: self.duration,
            windows: windows.into_iter().flatten().next().cloned(),
            budget: self.budget.map(Budget::new),
            step_on: self.step_on.clone(),
            max_bytes: self.max_size,
            keep: self.keep,
            saves: self.keep.is_some() && !self.no_save,
            baseline: self.baseline,
            inject: !self.no_inject,
        };
        match options.needs_sidecar() {
            true if self.level == Level::Minimal => Err(
                "--level minimal records no operators: leave it out to use --shapes, --memory or --ops observer",
            ),
            true if self.no_inject => Err(
                "--level full, --shapes, --memory and --ops observer run inside the job: leave out --no-inject",
            ),
            true if self.ops == Some(Ops::Ebpf) => {
                Err("--level full, --shapes and --memory run inside the job: leave out --ops ebpf")
            }
            _ if self.stacks && self.level == Level::Minimal => {
                Err("--level minimal records no stacks: leave it out to use --stacks")
            }
            _ => Ok(options),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Ops {
    /// Uprobes, which load nothing into the job
    Ebpf,
    /// A RecordFunction observer inside the job, as torch.profiler has
    Observer,
}

pub fn run(arguments: &Record) -> Result<ExitCode> {
    if arguments.verbose && log::set_logger(&ProbeLog).is_ok() {
        log::set_max_level(log::LevelFilter::Debug);
    }
    let mut options = match arguments.options() {
        Ok(options) => options,
        Err(reason) => {
            say(&format!("error: {reason}"));
            return Ok(ExitCode::from(BAD_USAGE));
        }
    };
    platform::check()?;
    if !arguments.command.is_empty() {
        // SAFETY: no thread has been started.
        let kept = unsafe { waiter::split() }.context("cannot start the tracer's process")?;
        if let Some(status) = kept {
            return Ok(ExitCode::from(status));
        }
    }
    let mut spool = None;
    match Location::of(&arguments.output)? {
        Location::Local(path) => options.output = path,
        Location::Remote(url) => {
            let spool = spool.insert(Spool::create(url)?);
            spool.upload_meanwhile(say);
            (options.output, options.store) = (spool.content(), Some(Arc::clone(&spool.store)));
        }
    }
    if arguments.invited {
        let accept = |it| tracer_capture::accept(arguments.pid[0], it, &options);
        let capture = Invitation::accept(io::stdin()).and_then(accept);
        // The job waits for us, and has no use for a summary.
        return Ok(wrap_up(capture, || Ok(()), spool));
    }
    let summarise = || summarise(&options);
    let Some((program, program_arguments)) = arguments.command.split_first() else {
        let capture = tracer_capture::attach(&arguments.pid, &options);
        return Ok(wrap_up(capture, summarise, spool));
    };

    let Launched { mut child, capture } =
        match tracer_capture::launch(program, program_arguments, &options) {
            Ok(launched) => launched,
            Err(error) => return Ok(wrap_up(Err(error), summarise, spool)),
        };
    let ours = wrap_up(capture, summarise, spool);
    if child.try_wait()?.is_none() {
        say(&format!(
            "waiting for process {}, which runs on untraced",
            child.id()
        ));
    }
    Ok(match waiter::status_code(child.wait()?) {
        0 => ours,
        code => ExitCode::from(code),
    })
}

/// Whatever became of the capture, what it stored is uploaded.
fn wrap_up(
    capture: Result<bool>,
    summarise: impl Fn() -> Result<()>,
    spool: Option<Spool>,
) -> ExitCode {
    let status = match capture {
        Ok(true) => conclude(summarise()),
        Ok(false) => {
            say("warning: --ranks selects no rank of this node, so nothing was recorded here");
            ExitCode::SUCCESS
        }
        Err(error) => fail(&error),
    };
    spool
        .map_or(Ok(()), upload::complete)
        .map_or_else(|error| fail(&error), |()| status)
}

fn summarise(options: &Options) -> Result<()> {
    let shown = options.shown_output();
    anyhow::ensure!(
        options.output.exists(),
        "{shown} was moved or removed during the capture: if it was moved, the trace is whole there"
    );
    let summary = Trace::open(&options.output).and_then(|trace| Summary::of(&trace));
    let summary = summary.with_context(|| format!("{shown} is stored, but has no summary"))?;
    let summary = match &options.store {
        Some(_) => summary.known_as(shown.into()),
        None => summary,
    };
    Ok(write!(io::stdout(), "{summary}")?)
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
