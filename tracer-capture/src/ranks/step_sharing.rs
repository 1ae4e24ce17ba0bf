//! Passes the ranks' latest steps to the [alignment](align), and between the captures of one trace.

use std::time::{Duration, Instant};

use tracer_store::Error;

use super::alignment::{Numbering, align};
use super::output::ForeignSteps;
use super::{Coordinator, SessionHandle};
use crate::clock::Clock;
use crate::windows::Windows;

const ALIGN_EVERY: Duration = Duration::from_millis(50);
const EXCHANGE_EVERY: Duration = Duration::from_millis(500);
/// From our first step: how long windows wait for the other captures' steps, and how long those
/// are looked for.
const WINDOWS_WAIT: Duration = Duration::from_secs(5);
const SEARCH: Duration = Duration::from_secs(30);

pub struct StepSharing {
    clock: Clock,
    aligned: Instant,
    /// When our steps were first shown to the other captures, and last.
    shown: Option<(Instant, Instant)>,
    foreign: ForeignSteps,
    /// A rank whose capture has ended. Its numbers are stored, so the rest keep to them.
    ended: Option<Numbering>,
}

impl Default for StepSharing {
    fn default() -> Self {
        Self {
            clock: Clock::start(),
            aligned: Instant::now(),
            shown: None,
            foreign: ForeignSteps::default(),
            ended: None,
        }
    }
}

impl StepSharing {
    pub fn keep(&mut self, numbering: Numbering) {
        let is_settled = true;
        self.ended = numbering.shift.map(|_| Numbering {
            is_settled,
            ..numbering
        });
    }
}

impl Coordinator<'_, '_> {
    pub(super) fn align_steps(&mut self) -> Result<(), Error> {
        let sharing = &mut self.sharing;
        if sharing.aligned.elapsed() < ALIGN_EVERY {
            return Ok(());
        }
        sharing.aligned = Instant::now();
        let is_ranked = |it: &&mut SessionHandle<'_>| it.seen.is_in_lockstep(it.status);
        let mut ranks: Vec<_> = self.sessions.iter_mut().filter(is_ranked).collect();
        for session in &mut ranks {
            let messages = session.mailbox.messages();
            let first_step = messages
                .instructions
                .place
                .as_ref()
                .map_or(0, |it| it.attempt.first_step);
            session.numbering.is_restarted = first_step > 0;
            session.numbering.track = messages.track.shifted(first_step);
        }

        let size = ranks.iter().map(|it| it.seen.group?.size).max().flatten();
        let has_other_nodes = size.is_none_or(|it| it as usize > ranks.len());
        let is_due = has_other_nodes
            && ranks.iter().any(|it| !it.numbering.track.starts.is_empty())
            && sharing
                .shown
                .is_none_or(|it| it.1.elapsed() >= EXCHANGE_EVERY);
        let age = sharing.shown.map_or(Duration::ZERO, |it| it.0.elapsed());
        if is_due && age < SEARCH && ranks.iter().any(|it| !it.numbering.is_settled) {
            sharing.foreign = self.output.foreign_steps();
        }

        // Those that start after it ended have no step in common with it.
        let last_ns = sharing.ended.as_ref().map(|it| it.track.last_ns());
        sharing.ended.take_if(|_| {
            ranks
                .iter()
                .all(|it| Some(it.numbering.track.since_ns) > last_ns)
        });
        let numberings = ranks.iter_mut().map(|it| &mut it.numbering);
        let mut numberings: Vec<_> = numberings.chain(&mut sharing.ended).collect();
        let ForeignSteps { tracks, has_silent } = &sharing.foreign;
        if numberings.iter().any(|it| !it.is_settled) {
            align(&mut numberings, tracks, sharing.clock.now());
        }
        let track = || {
            numberings
                .iter()
                .find_map(|it| Some(it.track.shifted(it.shift?)))
        };
        if let Some(track) = is_due.then(track).flatten() {
            let now = Instant::now();
            sharing.shown = Some((sharing.shown.map_or(now, |it| it.0), now));
            self.output.registration.show_steps(track)?;
        }

        let may_wait =
            matches!(self.options.windows, Some(Windows::Steps(_))) && age < WINDOWS_WAIT;
        for SessionHandle {
            mailbox, numbering, ..
        } in ranks
        {
            let is_later = tracks
                .iter()
                .any(|it| it.0.since_ns < numbering.track.since_ns);
            let is_adrift = numbering.was_running && !numbering.follows_foreign;
            let waits = may_wait && is_adrift && (is_later || *has_silent);
            let instructions = &mut mailbox.messages().instructions;
            instructions.shift = numbering.shift.filter(|_| !waits).or(instructions.shift);
            instructions.is_unmatched = is_adrift && is_later;
        }
        Ok(())
    }
}
