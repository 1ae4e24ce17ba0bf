//! One process's session, from its start to its outcome, on a thread of its own.

use std::fs::File;
use std::io::IsTerminal;
use std::sync::Arc;

use anyhow::{Error, Result, anyhow, bail};
use tracer_join::Recorder;
use tracer_process::job::{Job, Library};
use tracer_store::Source;
use tracer_store::writer::Attempt;

use super::Session;
use super::mailbox::Mailbox;
use crate::console::Console;
use crate::interrupt::Interrupt;
use crate::options::Options;
use crate::probes::Probes;
use crate::source_log::SourceLog;
use crate::sources::device::Device;

/// How a session begins.
pub enum Start {
    /// The process was at work before we came, so its untraced steps are timed first.
    Running,
    /// It has only just loaded libtorch or CUDA.
    Starting,
    /// We started it, with the sidecar and its hooks for NVTX.
    Launched(Box<Device>, Option<File>),
}

pub enum Outcome {
    Recorded {
        rank: u32,
        next: Attempt,
        has_exited: bool,
    },
    /// Nothing was stored, for this reason.
    Nothing(Error),
    /// It is no rank.
    Dismissed,
}

/// All that one session needs.
pub struct SessionSetup {
    pub job: Arc<Job>,
    pub recorder: Result<Recorder, tracer_store::Error>,
    /// Whether it is the one process that the user named, so that messages need not name it.
    pub is_sole_root: bool,
    pub probes: Option<Result<Probes>>,
    pub interrupt: Interrupt,
    pub mailbox: Mailbox,
}

impl SessionSetup {
    pub fn run(self, start: Start, options: &Options) -> Result<Outcome> {
        let (job, interrupt) = (self.job, &self.interrupt);
        let probes = self.probes.map_or_else(|| load_probes(options), Ok);
        let (recorder, probes) = match (self.recorder, probes) {
            (Ok(recorder), Ok(probes)) => (recorder, probes),
            (Err(error), _) => return Ok(Outcome::Nothing(error.into())),
            (_, Err(error)) => return Ok(Outcome::Nothing(error)),
        };
        let why_no_probes = probes.as_ref().err().map(|error| format!("{error:#}"));
        // A progress line would tangle with what a launched job prints.
        let shares_terminal =
            matches!(start, Start::Launched(..)) && std::io::stdout().is_terminal();
        let console = match self.is_sole_root {
            true => Console::new(!shares_terminal),
            false => Console::of_several(),
        };
        let log = open_log(recorder, options, console);
        let new =
            |device| Session::new(Arc::clone(&job), options, log, probes, device, self.mailbox);
        let (mut session, libraries) = match start {
            Start::Running => match arrive(new(None), &job, &why_no_probes, interrupt) {
                Ok((session, libraries)) => (session, Some(libraries)),
                Err(_) if interrupt.is_dismissed() => return Ok(Outcome::Dismissed),
                Err(error) => return Ok(Outcome::Nothing(error)),
            },
            Start::Starting => (new(None), None),
            Start::Launched(device, nvtx) => {
                let mut session = new(Some(*device));
                nvtx.into_iter()
                    .for_each(|sidecar| session.probe_nvtx(sidecar));
                (session, None)
            }
        };
        session.record(libraries, interrupt, None)?;
        if interrupt.is_dismissed() {
            session.abandon()?;
            return Ok(Outcome::Dismissed);
        }
        if session.has_any_source() {
            let has_exited = job.has_exited();
            return Ok(match session.finish()? {
                Some((rank, next)) => Outcome::Recorded {
                    rank: rank.cast_unsigned(),
                    next,
                    has_exited,
                },
                None => Outcome::Dismissed,
            });
        }
        session.discard();
        let reason = why_no_probes.filter(|_| !options.inject);
        let reason = reason.unwrap_or("it did not load libtorch or use CUDA".into());
        Ok(Outcome::Nothing(anyhow!(
            "nothing was recorded from process {}: {reason}",
            job.pid()
        )))
    }
}

/// Brings every source into a running job. Also gives the libraries that it has.
pub fn arrive<'a>(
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

/// The outer error is for when the sidecar could not go on alone either.
pub fn load_probes(options: &Options) -> Result<Result<Probes>> {
    match Probes::load() {
        Err(error) if !options.inject => Err(error),
        probes => Ok(probes),
    }
}

pub fn open_log(recorder: Recorder, options: &Options, console: Console) -> SourceLog {
    let mut log = SourceLog::new(recorder, console);
    if !options.inject {
        let note = "--no-inject was given: leave it out to record kernels and copies";
        log.explain_absence(Source::Cupti, note);
    }
    log
}
