//! Captures a running job, or one that it launches, into a trace.

mod alignment;
mod console;
mod crew;
mod device;
mod host;
mod interrupt;
pub mod keeper;
mod ledger;
mod member;
mod monitors;
mod options;
mod output;
mod pace;
mod presence;
mod relief;
mod room;
mod router;
mod seat;
mod session;
mod standing;
mod step_on;
mod stopwatch;
mod stuck;
mod tree;
mod viewer;
mod watch;

use std::ffi::OsString;
use std::fs::File;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use tracer_join::Recorder;
use tracer_store::Source;

use self::console::Console;
pub use self::console::say;
use self::device::Device;
use self::host::Server;
use self::interrupt::Interrupt;
pub(crate) use self::ledger::Ledger;
use self::member::Start;
pub(crate) use self::monitors::Monitor;
pub use self::options::{Level, Options};
use self::output::{Claim, Output};
pub use self::pace::Budget;
use self::pace::Mode;
use self::seat::Seat;
use self::session::Session;
use self::standing::{Standing, decide};
use self::tree::Tree;
pub use self::viewer::{Sight, Viewer};
use crate::caller::Caller;
use crate::job::{Hint, Job, Library, is_launcher, pid_options};
use crate::probes::Probes;
use crate::sidecar::{NVTX_VARIABLE, Sidecar, setting};

/// Captures running processes, or the ranks that they have launched. Returns whether there is a
/// trace, which there is not if `--ranks` selects none of them.
pub fn attach(pids: &[u32], options: &Options) -> Result<bool> {
    let interrupt = Interrupt::catch()?;
    let roots: Vec<_> = pids
        .iter()
        .map(|&it| open_root(it))
        .collect::<Result<_>>()?;
    let tree = Tree::new(roots);
    let seen: Vec<_> = tree.candidates.iter().map(|it| it.seen).collect();
    let mut found = decide(&seen, true);
    found.retain(|it| it.number().is_some());
    let has_ranks = !found.is_empty();
    found.retain(|it| it.number().is_some_and(|it| options.selects(it)));
    if has_ranks && found.is_empty() {
        return Ok(false);
    }
    let own_rank = |it: &Standing| it.number().filter(|_| matches!(it, Standing::Rank(_)));
    let claim = match has_ranks {
        true => Claim::Attach(found.iter().map(own_rank).collect()),
        false => Claim::Launch {
            is_distributed: true,
            rank: None,
        },
    };
    let probes = load_probes(options)?;
    let output = Output::open(options, &claim)?;
    for pid in pids.iter().filter(|_| !has_ranks) {
        say(&format!("waiting for the workers of process {pid}"));
    }
    crew::record(
        tree,
        Some(Start::Running),
        (options, &interrupt),
        probes,
        output,
    )
}

fn open_root(pid: u32) -> Result<Arc<Job>> {
    let root = Job::open(pid)?;
    // This fails, with the reason, for a process that we may not look at.
    let (libraries, _) = (root.libraries()?, root.namespace()?);
    let is_job = libraries.iter().any(|it| it.kind.is_traceable());
    match is_job || root.is_launcher() || !root.traceable_descendants().is_empty() {
        true => Ok(Arc::new(root)),
        false => Err(nothing_to_trace(&root)),
    }
}

/// Shows a running process to `viewer`, and writes nothing.
pub fn watch(pid: u32, options: &Options, viewer: &mut dyn Viewer) -> Result<()> {
    let interrupt = Interrupt::catch()?;
    let job = Arc::new(Job::open(pid)?);
    if job.is_launcher() || !job.libraries()?.iter().any(|it| it.kind.is_traceable()) {
        return Err(nothing_to_trace(&job));
    }
    let ledger = open_ledger(Recorder::live(), options, Console::new(true));
    let probes = load_probes(options)?;
    let why_no_probes = probes.as_ref().err().map(|error| format!("{error:#}"));
    let session = Session::new(
        Arc::clone(&job),
        options,
        ledger,
        probes,
        None,
        Seat::default(),
    );
    let (mut session, libraries) = arrive(session, &job, &why_no_probes, &interrupt)?;
    let shown = session.record(Some(libraries), &interrupt, Some(viewer));
    viewer.close();
    shown.and(session.abandon())
}

/// Brings every source into a running job. Also gives the libraries that it has.
fn arrive<'a>(
    mut session: Session<'a>,
    job: &Job,
    why_no_probes: &Option<String>,
    interrupt: &Interrupt,
) -> Result<(Session<'a>, Vec<Library>)> {
    let (pid, libraries) = (job.pid(), job.libraries()?);
    session.arrive(&libraries, interrupt)?;
    if interrupt.is_raised() {
        session.discard();
        bail!("interrupted before recording began, so there is no trace");
    }
    if !session.has_any_source() {
        session.discard();
        let reason = why_no_probes
            .as_deref()
            .unwrap_or("the warnings above say why");
        bail!("nothing can be recorded from process {pid}: {reason}");
    }
    Ok((session, libraries))
}

/// A launched job, which may still be running, and how its capture went, as [`attach`] tells it.
pub struct Launched {
    pub child: Child,
    pub capture: Result<bool>,
}

/// Starts a command and captures it. This fails only if the command was not started.
pub fn launch(program: &OsString, arguments: &[OsString], options: &Options) -> Result<Launched> {
    let interrupt = Interrupt::catch()?;
    let mut command = Command::new(program);
    command.args(arguments);
    crate::caller::withhold_capabilities(&mut command);
    if let Some(caller) = Caller::get() {
        caller.adopt(&mut command);
    }
    let words = std::iter::once(program).chain(arguments);
    let (is_launcher, rank) = (
        is_launcher(words.map(OsString::as_os_str)),
        Hint::of_command(&command),
    );
    let is_distributed = is_launcher || rank.is_some() || is_shell(Path::new(program));
    let probes = load_probes(options)?;
    let output = Output::open(
        options,
        &Claim::Launch {
            is_distributed,
            rank: rank.map(|it| it.number),
        },
    )?;
    // Any other command may be the job itself, which is then traced from its first kernel.
    let is_presumed = !is_launcher
        && options.selects(rank.map_or(0, |it| it.number))
        && (rank.is_some() || !output.is_guest);
    if interrupt.is_raised() {
        output.withdraw();
        bail!("interrupted before the command was started");
    }
    interrupt.spare(&mut command);
    keeper::entrust(&mut command);
    let (child, start) = match spawn(&mut command, options, is_presumed.then_some(probes.is_ok())) {
        Ok(started) => started,
        Err(error) => {
            output.withdraw();
            return Err(error);
        }
    };
    let capture = Job::open(child.id()).map(Arc::new).and_then(|root| {
        crew::record(
            Tree::new(vec![root]),
            start,
            (options, &interrupt),
            probes,
            output,
        )
    });
    Ok(Launched { child, capture })
}

/// `has_probes` is `None` for a command that is not itself traced.
fn spawn(
    command: &mut Command,
    options: &Options,
    has_probes: Option<bool>,
) -> Result<(Child, Option<Start>)> {
    let server = has_probes.map_or(Server::Nobody, |it| Server::choose(options, it));
    let orders = server.orders(Mode::ALL, options.level);
    let detail = options.detail(has_probes == Some(true));
    let has_nvtx_tool = setting(command, NVTX_VARIABLE).is_some();
    let injects = options.inject && has_probes.is_some();
    let sidecar = injects.then(|| Sidecar::for_launch(command, orders, &detail));
    let sidecar = sidecar.transpose()?;
    let nvtx = setting(command, NVTX_VARIABLE).filter(|_| !has_nvtx_tool);
    let nvtx = nvtx.and_then(|path| File::open(path).ok());
    if injects && nvtx.is_none() && options.level != Level::Minimal {
        say(
            "warning: NVTX_INJECTION64_PATH is set, so NVTX ranges go to that tool: unset it to record them",
        );
    }
    let child = command.spawn().map_err(|error| {
        let program = command.get_program().display();
        anyhow!("cannot run {program}: {error}. Check its path")
    })?;
    let device = sidecar.map_or_else(Device::off, |mut sidecar| {
        sidecar.launched(child.id());
        Device::launched(sidecar, orders)
    });
    Ok((
        child,
        has_probes.map(|_| Start::Launched(Box::new(device), nvtx)),
    ))
}

/// A script may well run a launcher.
fn is_shell(program: &Path) -> bool {
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    name.ends_with(".sh") || ["sh", "bash", "dash", "zsh", "env"].contains(&&*name)
}

/// The outer error is for when the sidecar could not go on alone either.
fn load_probes(options: &Options) -> Result<Result<Probes>> {
    match Probes::load(options.single_links) {
        Err(error) if !options.inject => Err(error),
        probes => Ok(probes),
    }
}

fn open_ledger(recorder: Recorder, options: &Options, console: Console) -> Ledger {
    let mut ledger = Ledger::new(recorder, console);
    if !options.inject {
        let note = "--no-inject was given: leave it out to record kernels and copies";
        ledger.explain_absence(Source::Cupti, note);
    }
    ledger
}

fn nothing_to_trace(job: &Job) -> anyhow::Error {
    let workers = job.traceable_descendants();
    let remedy = if workers.is_empty() {
        "pass the pid of the process that runs the model, or start it with `systrace -o TRACE -- COMMAND`".into()
    } else {
        format!("try {}", pid_options(&workers))
    };
    let fault = match job.is_launcher() {
        true => "only launches the job",
        false => "has loaded neither libtorch nor CUDA",
    };
    anyhow!("process {} {fault}: {remedy}", job.pid())
}
