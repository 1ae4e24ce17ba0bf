//! One rank's session, from its start to its outcome, on a thread of its own.

use std::io::IsTerminal;
use std::sync::Arc;

use anyhow::{Error, Result, anyhow};
use tracer_join::Recorder;
use tracer_process::job::Job;
use tracer_store::writer::Attempt;

use super::mailbox::Mailbox;
use super::{Session, Start};
use crate::console::Console;
use crate::controller::Ending;
use crate::interrupt::Interrupt;
use crate::options::Options;
use crate::probes::Probes;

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
        let probes = self.probes.map_or_else(|| load_probes(options), Ok);
        let (recorder, probes) = match (self.recorder, probes) {
            (Ok(recorder), Ok(probes)) => (recorder, probes),
            (Err(error), _) => return Ok(Outcome::Nothing(error.into())),
            (_, Err(error)) => return Ok(Outcome::Nothing(error)),
        };
        // A progress line would tangle with what a launched job prints.
        let shares_terminal =
            matches!(start, Start::Launched(..)) && std::io::stdout().is_terminal();
        let console = match self.is_sole_root {
            true => Console::new(!shares_terminal),
            false => Console::of_several(),
        };
        let (pid, outlets) = (self.job.pid(), (recorder, console));
        let mut session = Session::new(self.job, options, outlets, probes, start, self.mailbox);
        let reason = match session.run(&self.interrupt, None) {
            Ok(Ending::Recorded) => {
                let has_exited = session.ended_by_exit;
                let recorded = |(rank, next): (i32, _)| Outcome::Recorded {
                    rank: rank.cast_unsigned(),
                    next,
                    has_exited,
                };
                return Ok(session.finish()?.map_or(Outcome::Dismissed, recorded));
            }
            Err(error) if session.has_begun || !session.was_running => return Err(error),
            _ if self.interrupt.is_dismissed() => None,
            Err(error) => Some(error),
            Ok(_) => Some(anyhow!(
                "nothing was recorded from process {pid}: it did not load libtorch or use CUDA"
            )),
        };
        session.discard();
        Ok(reason.map_or(Outcome::Dismissed, Outcome::Nothing))
    }
}

/// The outer error is for when the sidecar could not go on alone either.
pub fn load_probes(options: &Options) -> Result<Result<Probes>> {
    match Probes::load() {
        Err(error) if !options.inject => Err(error),
        probes => Ok(probes),
    }
}
