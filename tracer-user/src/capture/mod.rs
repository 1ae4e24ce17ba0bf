//! Captures a running process, or one that it launches, into a trace.

mod console;
mod device;
mod host;
mod interrupt;
mod ledger;
mod monitors;
mod options;
mod pace;
mod relief;
mod router;
mod session;
mod stopwatch;
mod viewer;
mod watch;
mod workers;

use std::ffi::OsString;
use std::fs::File;
use std::io::IsTerminal;
use std::process::{Child, Command};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use tracer_common::operators;
use tracer_store::{Process, Recorder, Source};

use self::console::Console;
pub use self::console::say;
use self::device::Device;
use self::host::Recording;
use self::interrupt::Interrupt;
pub(crate) use self::ledger::Ledger;
pub(crate) use self::monitors::Monitor;
pub use self::options::{Level, Options};
use self::session::Session;
pub use self::viewer::{Sight, Viewer};
use crate::job::{Job, Library, pid_options};
use crate::probes::Probes;
use crate::sidecar::{Orders, Sidecar};

/// Captures a running process. The trace is complete when this succeeds.
pub fn attach(pid: u32, options: &Options) -> Result<()> {
    let interrupt = Interrupt::catch()?;
    let job = Arc::new(Job::open(pid)?);
    refuse_existing_output(options)?;
    let recorder = |job: &Job| create_trace(job, options);
    let (mut session, libraries) = arrive(job, options, recorder, &interrupt)?;
    session.record(Some(libraries), &interrupt, None)?;
    session.finish()
}

/// Shows a running process to `viewer`, and writes nothing.
pub fn watch(pid: u32, options: &Options, viewer: &mut dyn Viewer) -> Result<()> {
    let interrupt = Interrupt::catch()?;
    let job = Arc::new(Job::open(pid)?);
    let (mut session, libraries) = arrive(job, options, |_| Ok(Recorder::live()), &interrupt)?;
    let shown = session.record(Some(libraries), &interrupt, Some(viewer));
    viewer.close();
    shown.and(session.abandon())
}

/// Brings every source into a running job. Also gives the libraries that it has.
fn arrive<'a>(
    job: Arc<Job>,
    options: &'a Options,
    recorder: impl FnOnce(&Job) -> Result<Recorder>,
    interrupt: &Interrupt,
) -> Result<(Session<'a>, Vec<Library>)> {
    let (pid, libraries) = (job.pid(), job.libraries()?);
    if !libraries.iter().any(|it| it.kind.is_traceable()) {
        return Err(nothing_to_trace(&job));
    }
    let probes = load_probes(options)?;
    let why_no_probes = probes.as_ref().err().map(|error| format!("{error:#}"));

    let device = if options.inject {
        Device::on_demand()
    } else {
        Device::off()
    };
    let ledger = open_ledger(recorder(&job)?, options, true);
    let mut session = Session::new(job, options, ledger, probes, device);
    session.arrive(&libraries, interrupt)?;
    if interrupt.is_raised() {
        session.discard();
        bail!("interrupted before recording began, so there is no trace");
    }
    if !session.has_any_source() {
        session.discard();
        let reason = why_no_probes.unwrap_or("the warnings above say why".into());
        bail!("nothing can be recorded from process {pid}: {reason}");
    }
    Ok((session, libraries))
}

/// A launched job, which may still be running, and how its capture went.
pub struct Launched {
    pub child: Child,
    pub capture: Result<()>,
}

/// Starts a command and captures it. This fails only if the command was not started.
pub fn launch(program: &OsString, arguments: &[OsString], options: &Options) -> Result<Launched> {
    let interrupt = Interrupt::catch()?;
    refuse_existing_output(options)?;
    refuse_unwritable_output(options)?;
    let probes = load_probes(options)?;
    let mut command = Command::new(program);
    command.args(arguments);
    interrupt.spare(&mut command);
    let ops = Recording::choose(options, probes.is_ok()) == Recording::Observer;
    let orders = Orders {
        device: true,
        ops,
        detail: options.detail(),
    };
    let sidecar = options
        .inject
        .then(|| Sidecar::for_launch(&mut command, orders, ops));
    let sidecar = sidecar.transpose()?;
    let nvtx = command
        .get_envs()
        .find(|(name, _)| *name == "NVTX_INJECTION64_PATH");
    let nvtx = nvtx.and_then(|(_, path)| File::open(path?).ok());
    if options.inject && nvtx.is_none() && options.level != Level::Minimal {
        say(
            "warning: NVTX_INJECTION64_PATH is set, so NVTX ranges go to that tool: unset it to record them",
        );
    }
    let child = command.spawn().map_err(|error| {
        anyhow!(
            "cannot run {}: {error}. Check its path, as sudo resets PATH",
            program.display()
        )
    })?;

    if let Err(error) = interrupt::forward_termination(child.id()) {
        say(&format!(
            "warning: SIGTERM will not be passed on to the job: {error}"
        ));
    }
    let device = sidecar.map_or_else(Device::off, |mut sidecar| {
        sidecar.launched(child.id());
        Device::launched(sidecar, orders)
    });
    let capture = Job::open(child.id()).and_then(|job| {
        // A progress line would tangle with what the job prints.
        let ledger = open_ledger(
            create_trace(&job, options)?,
            options,
            !std::io::stdout().is_terminal(),
        );
        let why_no_probes = probes.as_ref().err().map(|error| format!("{error:#}"));
        let mut session = Session::new(Arc::new(job), options, ledger, probes, device);
        nvtx.into_iter()
            .for_each(|sidecar| session.probe_nvtx(sidecar));
        session.record(None, &interrupt, None)?;
        if session.has_any_source() {
            return session.finish();
        }
        session.discard();
        let reason = "it did not load libtorch or use CUDA. Its children are not followed, so \
            launch Python itself, or attach to a worker with --pid";
        let reason = why_no_probes.filter(|_| !ops).unwrap_or(reason.into());
        bail!("nothing was recorded from {}: {reason}", program.display())
    });
    Ok(Launched { child, capture })
}

/// The outer error is for when the sidecar could not go on alone either.
fn load_probes(options: &Options) -> Result<Result<Probes>> {
    let is_skipped = |name: &str| operators::skipped().any(|it| it == name);
    let misses_steps =
        options.level != Level::Full && options.step_on.as_deref().is_some_and(is_skipped);
    match Probes::load(options.single_links) {
        Err(error) if misses_steps => Err(error.context(
            "--step-on names an operator that only the step probe or --level full can see",
        )),
        Err(error) if options.budget.is_some() => {
            Err(error.context("--budget needs the step probe"))
        }
        Err(error) if !options.inject => Err(error),
        probes => Ok(probes),
    }
}

fn create_trace(job: &Job, options: &Options) -> Result<Recorder> {
    let host = nix::sys::utsname::uname()?;
    let process = Process {
        rank: 0,
        pid: job.pid(),
        host: host.nodename().to_string_lossy().into_owned(),
        command: job.command(),
        tool: "systrace",
        level: options.level.name(),
    };
    Ok(Recorder::create(&options.output, process)?)
}

fn open_ledger(recorder: Recorder, options: &Options, show_progress: bool) -> Ledger {
    let mut ledger = Ledger::new(recorder, Console::new(show_progress));
    if !options.inject {
        let note = "--no-inject was given: leave it out to record kernels and copies";
        ledger.explain_absence(Source::Cupti, note);
    }
    ledger
}

fn refuse_existing_output(options: &Options) -> Result<()> {
    if options.output.symlink_metadata().is_ok() {
        bail!(
            "{} already exists: choose another path with -o, or remove it",
            options.output.display()
        );
    }
    Ok(())
}

/// The trace needs the job's pid, but a bad path should be known before the job starts.
fn refuse_unwritable_output(options: &Options) -> Result<()> {
    let output = &options.output;
    std::fs::create_dir(output)
        .and_then(|()| std::fs::remove_dir(output))
        .with_context(|| {
            format!(
                "cannot create {}: choose another path with -o",
                output.display()
            )
        })
}

fn nothing_to_trace(job: &Job) -> anyhow::Error {
    let workers = job.traceable_descendants();
    let remedy = if workers.is_empty() {
        "pass the pid of the process that runs the model, or start it with `systrace -o TRACE -- COMMAND`".into()
    } else {
        format!("its children have, so try {}", pid_options(&workers))
    };
    anyhow!(
        "process {} has loaded neither libtorch nor CUDA: {remedy}",
        job.pid()
    )
}
