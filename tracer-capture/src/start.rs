//! Captures a running job, or one that it launches, into a trace.

use std::ffi::OsString;
use std::fs::File;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use tracer_join::Recorder;
use tracer_process::job::{Hint, Invitation, Job, is_launcher, pid_options, setting};

use crate::caller::Caller;
use crate::console::{Console, say};
use crate::controller::{Mode, OpsProvider};
use crate::interrupt::Interrupt;
use crate::options::{Level, Options};
use crate::ranks::output::{Claim, Output};
use crate::ranks::status::{RankStatus, decide};
use crate::ranks::tree::Tree;
use crate::session::mailbox::Mailbox;
use crate::session::thread::load_probes;
use crate::session::viewer::Viewer;
use crate::session::{Session, Start};
use crate::sidecar::{NVTX_VARIABLE, Sidecar};
use crate::sources::device::Device;
use crate::{ranks, waiter};

/// Captures running processes, or the ranks that they have launched. Returns whether there is a
/// trace, which there is not if `--ranks` selects none of them.
pub fn attach(pids: &[u32], options: &Options) -> Result<bool> {
    let roots = pids.iter().map(|&it| open_root(it));
    capture_running(roots.collect::<Result<_>>()?, options)
}

/// As [`attach`], for a process that asks for it and says when to stop.
pub fn accept(pid: u32, invitation: Invitation, options: &Options) -> Result<bool> {
    let mut job = Job::open(pid)?;
    job.invitation = Some(invitation);
    ensure!(
        job.libraries()?.iter().any(|it| it.kind.is_traceable()),
        "this process has loaded none of libtorch, TensorFlow, JAX and CUDA: import your framework before you record"
    );
    capture_running(vec![Arc::new(job)], options)
}

fn capture_running(roots: Vec<Arc<Job>>, options: &Options) -> Result<bool> {
    let interrupt = Interrupt::for_capture(options.saves)?;
    let tree = Tree::new(roots);
    let seen: Vec<_> = tree.candidates.iter().map(|it| it.seen).collect();
    let mut found = decide(&seen, true);
    found.retain(|it| it.number().is_some());
    let has_ranks = !found.is_empty();
    found.retain(|it| it.number().is_some_and(|it| options.selects(it)));
    if has_ranks && found.is_empty() {
        return Ok(false);
    }
    let own_rank = |it: &RankStatus| it.number().filter(|_| matches!(it, RankStatus::Rank(_)));
    let claim = match has_ranks {
        true => Claim::Attach(found.iter().map(own_rank).collect()),
        false => Claim::Launch {
            is_distributed: true,
            rank: None,
        },
    };
    let probes = load_probes(options)?;
    let output = Output::open(options, &claim)?;
    for root in tree.roots.iter().filter(|_| !has_ranks) {
        say(&format!(
            "waiting for the workers of process {}",
            root.pid()
        ));
    }
    ranks::record(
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
    let (probes, outlets) = (
        load_probes(options)?,
        (Recorder::live(), Console::new(true)),
    );
    let (start, mailbox) = (Start::Running, Mailbox::default());
    let mut session = Session::new(job, options, outlets, probes, start, mailbox);
    let shown = session.run(&interrupt, Some(viewer));
    // Before the session, which then says what it has held back.
    viewer.close();
    shown.map(drop)
}

/// A launched job, which may still be running, and how its capture went, as [`attach`] tells it.
pub struct Launched {
    pub child: Child,
    pub capture: Result<bool>,
}

/// Starts a command and captures it. This fails only if the command was not started.
pub fn launch(program: &OsString, arguments: &[OsString], options: &Options) -> Result<Launched> {
    let interrupt = Interrupt::for_capture(options.saves)?;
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
    waiter::entrust(&mut command);
    let (child, start) = match spawn(&mut command, options, is_presumed.then_some(probes.is_ok())) {
        Ok(started) => started,
        Err(error) => {
            output.withdraw();
            return Err(error);
        }
    };
    let capture = Job::open(child.id()).map(Arc::new).and_then(|root| {
        ranks::record(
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
    let provider = has_probes.map_or(OpsProvider::Nobody, |it| OpsProvider::choose(options, it));
    let orders = provider.orders(Mode::ALL, options.level);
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

fn nothing_to_trace(job: &Job) -> anyhow::Error {
    let workers = job.traceable_descendants();
    let remedy = if workers.is_empty() {
        "pass the pid of the process that runs the model, or start it with `systrace -o TRACE -- COMMAND`".into()
    } else {
        format!("try {}", pid_options(&workers))
    };
    let fault = match job.is_launcher() {
        true => "only launches the job",
        false => "has loaded none of libtorch, TensorFlow, JAX and CUDA",
    };
    anyhow!("process {} {fault}: {remedy}", job.pid())
}
