//! A session's side of its [`Seat`](crate::session::mailbox::Seat).

use anyhow::Result;
use tracer_store::Source;
use tracer_store::lockstep::Anchors;
use tracer_store::rows::StepRow;

use super::mailbox::{Stage, Work};
use super::{POLL, Session};
use crate::controller::Pace;
use crate::interrupt::Interrupt;

/// A launcher that builds a model runs fewer.
const MANY_OPS: u64 = 1000;
const UNMATCHED: &str = "this capture's steps could not be matched with those of the captures \
    before it, so they count from its own first: have the captures run at the same time";

impl Session<'_> {
    /// The rank that its rows have.
    pub fn rank(&self) -> Option<i32> {
        Some(self.orders.place.as_ref()?.rank)
    }

    /// Whether its rows are wanted: as a rank's, or by a viewer.
    pub(super) fn is_placed(&self) -> bool {
        self.rank().is_some() || self.ledger.recorder.is_live()
    }

    /// Tells the crew what the job has shown, and carries out its orders.
    pub(super) fn follow_seat(&mut self) -> Result<()> {
        let work = self.work();
        let mut notes = self.seat.notes();
        notes.work = work;
        let orders = notes.orders.clone();
        let moves = orders.place != self.orders.place;
        notes
            .held
            .extend(orders.place.iter().filter(|_| moves).map(|it| it.rank));
        drop(notes);

        let recorder = &mut self.ledger.recorder;
        orders.world_size.inspect(|&it| recorder.in_group_of(it));
        if moves {
            recorder.move_to(orders.place.clone())?;
            let rank = orders.place.as_ref().map(|it| it.rank);
            self.seat.notes().held = Vec::from_iter(rank);
            self.ledger.console.speak_for(rank);
        }
        if let Some(shift) = orders.shift.filter(|&it| Some(it) != self.orders.shift) {
            recorder.shift_steps(shift)?;
        }
        if let Pace::Windows(timetable) = &mut self.pace {
            timetable.shift = orders.shift;
        }
        self.orders = orders;
        Ok(())
    }

    pub(super) fn show_steps(&self, steps: &[StepRow]) {
        let track = &mut self.seat.notes().track;
        let is_recorded = |it: &&StepRow| track.since_ns > 0 && it.start_ns < self.end_ns;
        for step in steps.iter().filter(is_recorded) {
            // The count starts again when a better sign of steps is found.
            if step.step == 0 {
                track.starts = Anchors::default();
            }
            track.starts.note(step.step, step.start_ns);
            track
                .starts
                .note(step.step.saturating_add(1), step.start_ns + step.dur_ns);
        }
        if !steps.is_empty() {
            track.meetings = self.ledger.recorder.meetings();
        }
    }

    fn work(&self) -> Work {
        if self.last_step.is_some() || self.device.launches > 0 {
            Work::StepsOrKernels
        } else if self.ledger.recorder.progress().ops >= MANY_OPS {
            Work::Operators
        } else {
            Work::Little
        }
    }

    pub(super) fn await_others(&mut self, interrupt: &Interrupt) -> Result<()> {
        self.seat.notes().stage = Stage::Ready;
        while self.orders.must_wait && !interrupt.is_raised() && !self.job_exited {
            self.step()?;
        }
        Ok(())
    }

    /// Returns the process's rank, which its last moments may have earned it.
    pub(super) fn settle_seat(&mut self) -> Result<Option<i32>> {
        self.follow_seat()?;
        while self.rank().is_none() && !self.orders.is_refused {
            self.seat.notes().stage = Stage::Ending;
            std::thread::sleep(POLL);
            self.follow_seat()?;
        }
        if self.orders.is_unmatched && self.last_step.is_some() {
            self.ledger.warn(Source::Ops, UNMATCHED);
        }
        Ok(self.rank())
    }
}
