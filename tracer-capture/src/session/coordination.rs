//! A session's side of its [`Mailbox`](super::mailbox::Mailbox).

use anyhow::Result;
use tracer_store::Source;
use tracer_store::lockstep::Anchors;

use super::mailbox::{Stage, Work};
use super::{POLL, Session};

/// A launcher that builds a model runs fewer.
const MANY_OPS: u64 = 1000;
const UNMATCHED: &str = "this capture's steps could not be matched with those of the captures \
    before it, so they count from its own first: have the captures run at the same time";

impl Session<'_> {
    /// The rank that its rows have.
    fn rank(&self) -> Option<i32> {
        Some(self.instructions.place.as_ref()?.rank)
    }

    /// Tells the coordinator what the job has shown, and carries out its instructions.
    pub(super) fn follow_instructions(&mut self) -> Result<()> {
        let work = self.work();
        let mut messages = self.mailbox.messages();
        messages.work = work;
        let instructions = messages.instructions.clone();
        let moves = instructions.place != self.instructions.place;
        messages.held.extend(
            instructions
                .place
                .iter()
                .filter(|_| moves)
                .map(|it| it.rank),
        );
        drop(messages);

        let recorder = &mut self.log.recorder;
        instructions
            .world_size
            .inspect(|&it| recorder.in_group_of(it));
        if moves {
            recorder.move_to(instructions.place.clone())?;
            let rank = instructions.place.as_ref().map(|it| it.rank);
            self.mailbox.messages().held = Vec::from_iter(rank);
            self.log.console.speak_for(rank);
        }
        if let Some(shift) = instructions
            .shift
            .filter(|&it| Some(it) != self.instructions.shift)
        {
            recorder.shift_steps(shift)?;
        }
        self.instructions = instructions;
        Ok(())
    }

    /// Takes the steps that have ended, for the controller and for the other ranks.
    pub(super) fn collect_steps(&mut self) {
        let steps = self.host.take_steps();
        let track = &mut self.mailbox.messages().track;
        let is_recorded = |start_ns| self.host.router.is_recording(start_ns);
        for step in steps
            .iter()
            .map(|it| &it.row)
            .filter(|it| is_recorded(it.start_ns))
        {
            // The count starts again when a better sign of steps is found.
            if step.step == 0 {
                track.starts = Anchors::default();
            }
            track.starts.note(step.step, step.start_ns);
            track
                .starts
                .note(step.step.saturating_add(1), step.start_ns + step.dur_ns);
        }
        if let Some(last) = steps.last().map(|it| &it.row) {
            self.last_step = Some(last.step);
            self.log
                .exit
                .failed
                .take_if(|it| it.time_ns < last.start_ns);
            track.meetings = self.log.recorder.meetings();
        } else if self.last_step.is_none() {
            // Only the join finds the steps of a job that marks none.
            (track.starts, track.meetings) =
                (self.log.recorder.starts(), self.log.recorder.meetings());
        }
        self.steps.extend(steps);
    }

    fn work(&self) -> Work {
        if self.last_step.is_some() || self.device.launches > 0 {
            Work::StepsOrKernels
        } else if self.log.recorder.progress().ops >= MANY_OPS {
            Work::Operators
        } else {
            Work::Little
        }
    }

    /// Returns the process's rank, which its last moments may have earned it.
    pub(super) fn settle_rank(&mut self) -> Result<Option<i32>> {
        self.follow_instructions()?;
        while self.rank().is_none() && !self.instructions.is_refused {
            self.mailbox.messages().stage = Stage::Ending;
            std::thread::sleep(POLL);
            self.follow_instructions()?;
        }
        if self.instructions.is_unmatched && self.last_step.is_some() {
            self.log.warn(Source::Ops, UNMATCHED);
        }
        Ok(self.rank())
    }
}
