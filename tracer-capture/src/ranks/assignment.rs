//! Brings the sessions into line with each process's [`RankStatus`].

use std::sync::Arc;
use std::time::{Duration, Instant};

use tracer_process::job::Job;
use tracer_store::writer::{Attempt, Place};

use super::status::{RankStatus, Seen, decide};
use super::{Coordinator, LATE_LIMIT, SessionHandle};
use crate::console::say;
use crate::session::Start;
use crate::session::mailbox::{Stage, Work};

/// Each costs a collector, and a sidecar in a process that may be no worker.
const MOST_TRIALS: usize = 8;
/// One that has shown nothing for this long makes room for another.
const TRIAL: Duration = Duration::from_secs(10);
/// Another capture's guess at a rank has left the trace by then, even in an object store.
const CONTEST: Duration = Duration::from_secs(5);
/// How long the ranks that are ready wait for the rest.
const GATHERING: Duration = Duration::from_secs(30);

impl Coordinator<'_, '_> {
    /// `are_running` is for the processes that the capture finds as it begins.
    pub(super) fn arrange(&mut self, are_running: bool) {
        // Before their work is read, so that an answer rests on all of it.
        let stage = |it: &SessionHandle<'_>| it.mailbox.messages().stage;
        let stages: Vec<_> = self.sessions.iter().map(stage).collect();
        self.drop_presumption();
        let (jobs, seen) = self.survey();
        let statuses = decide(&seen, !self.output.is_guest);
        for ((job, seen), status) in jobs.iter().zip(seen).zip(statuses) {
            let (pid, number) = (job.pid(), status.number());
            let is_unselected = number.is_some_and(|it| !self.options.selects(it));
            match status {
                RankStatus::Rank(rank) if is_unselected => _ = self.unselected.insert(rank),
                RankStatus::Trial { needs, .. } => _ = self.needs.insert(pid, needs),
                RankStatus::Taken(rank, holder) if self.warned.insert(pid) => {
                    let holder = jobs[holder].pid();
                    say(&format!(
                        "warning: process {pid} is not traced: rank {rank} is process {holder}"
                    ));
                }
                _ => {}
            }
            let status = if is_unselected {
                RankStatus::Helper
            } else {
                status
            };
            match self.sessions.iter().position(|it| it.job.pid() == pid) {
                Some(at) => self.instruct(at, seen, status, stages.get(at) == Some(&Stage::Ending)),
                None if self.wants(pid, status) => {
                    let start = if are_running {
                        Start::Running
                    } else {
                        Start::Starting
                    };
                    if number.is_some() || self.admit_trial() {
                        self.start(Arc::clone(job), (seen, status), start);
                    }
                }
                None => {}
            }
        }
        let is_late = |it: &SessionHandle<'_>| {
            it.numbering.was_running
                && stage(it) == Stage::Arriving
                && it.started.elapsed() < GATHERING
        };
        let must_wait = self.sessions.iter().any(is_late);
        for session in &self.sessions {
            session.mailbox.messages().instructions.must_wait &= must_wait;
        }
    }

    /// A command that runs the job is not the job. It may still become it, and is then found again.
    fn drop_presumption(&mut self) {
        for session in self.sessions.iter_mut().filter(|it| it.is_presumed) {
            if self.tree.candidate(session.job.pid()).is_some() {
                session.is_presumed = false;
            } else if session.job.is_launcher() || !self.tree.candidates.is_empty() {
                session.status = RankStatus::Helper;
                session.dismiss();
            }
        }
    }

    /// The candidates, and the sessions that have left the tree without a place.
    fn survey(&self) -> (Vec<Arc<Job>>, Vec<Seen>) {
        let found = self.tree.candidates.iter().map(|it| (&it.job, it.seen));
        let gone = self.sessions.iter().filter(|it| {
            self.tree.candidate(it.job.pid()).is_none()
                && it.mailbox.messages().instructions.place.is_none()
                && !it.interrupt.is_dismissed()
        });
        let gone = gone.map(|it| match it.status {
            RankStatus::Rank(_) => (
                &it.job,
                Seen {
                    elder: None,
                    ..it.seen
                },
            ),
            _ => (&it.job, Seen::default()),
        });
        let complete = |(job, mut seen): (&Arc<Job>, Seen)| {
            seen.needs = self.needs.get(&job.pid()).copied().unwrap_or_default();
            if let Some(session) = self.sessions.iter().find(|it| it.job.pid() == job.pid()) {
                (seen.work, seen.number) =
                    (session.mailbox.messages().work, session.status.number());
            } else if self.tried.get(&job.pid()) == Some(&true) {
                seen.work = Work::StepsOrKernels;
            }
            (Arc::clone(job), seen)
        };
        found.chain(gone).map(complete).unzip()
    }

    fn wants(&self, pid: u32, status: RankStatus) -> bool {
        let is_wanted = match (status, self.tried.get(&pid)) {
            (_, Some(true)) => false,
            (RankStatus::Rank(rank) | RankStatus::Guess(rank), _) => {
                self.recorded.get(&rank).is_none_or(|it| !it.is_over)
            }
            // The ranks that are not selected are not to be touched.
            (RankStatus::Trial { is_promising, .. }, None) => {
                is_promising && self.options.ranks.is_none()
            }
            _ => false,
        };
        is_wanted && !self.is_over()
    }

    /// Returns whether one more may start. If not, a stale one is ended for the next time.
    fn admit_trial(&self) -> bool {
        let mut trials = self
            .sessions
            .iter()
            .filter(|it| it.status.number().is_none());
        let has_room = trials.clone().count() < MOST_TRIALS;
        let is_stale = |it: &&SessionHandle<'_>| !it.seen.is_given && it.started.elapsed() > TRIAL;
        trials
            .find(is_stale)
            .filter(|_| !has_room)
            .inspect(|it| it.dismiss());
        has_room
    }

    fn instruct(&mut self, at: usize, seen: Seen, status: RankStatus, is_ending: bool) {
        let session = &self.sessions[at];
        let (pid, number) = (session.job.pid(), status.number());
        // What it has done so far was its old rank's.
        let is_placed = session.mailbox.messages().instructions.place.is_some();
        if is_placed
            && session
                .seen
                .grouped()
                .is_some_and(|it| Some(it) != seen.grouped())
        {
            session.mailbox.messages().instructions.must_end = true;
            return;
        }
        let offered = session.mailbox.messages().instructions.place.clone();
        let stays = offered
            .as_ref()
            .is_some_and(|it| Some(it.rank.cast_unsigned()) == number);
        let place = match stays {
            true => offered,
            false => number.and_then(|it| self.free_place(it, session.contested)),
        };
        let has_lively_child = self
            .tree
            .candidate(pid)
            .is_some_and(|it| it.has_lively_child);

        let session = &mut self.sessions[at];
        let waits = number.is_some() && place.is_none();
        session.contested = waits.then(|| session.contested.unwrap_or_else(Instant::now));
        if matches!(status, RankStatus::Helper | RankStatus::Taken(..)) {
            session.dismiss();
        }
        let launches = matches!(
            status,
            RankStatus::Trial {
                needs: Work::StepsOrKernels,
                ..
            }
        );
        if session.status.number().is_some() && launches {
            say(&format!(
                "process {pid} launches the ranks, and is left out unless it turns out to be one"
            ));
        }
        (session.seen, session.status) = (seen, status);
        let instructions = &mut session.mailbox.messages().instructions;
        instructions.place = place;
        instructions.world_size = seen.group.and_then(|it| it.size).filter(|&it| it > 1);
        instructions.may_be_launcher = has_lively_child
            && seen.group.is_none()
            && seen.work < Work::StepsOrKernels
            && seen.is_asleep
            && session.started.elapsed() < LATE_LIMIT;
        instructions.is_refused |= is_ending && number.is_none();
    }

    /// `None` while another process still has files of the rank.
    pub(super) fn free_place(&self, number: u32, contested: Option<Instant>) -> Option<Place> {
        let rank = i32::try_from(number).unwrap_or(i32::MAX);
        let is_held = |it: &SessionHandle<'_>| {
            let messages = it.mailbox.messages();
            messages.held.contains(&rank)
                || messages
                    .instructions
                    .place
                    .as_ref()
                    .is_some_and(|it| it.rank == rank)
        };
        // Ranks that restart together count on together, though one may have got further.
        let is_ending =
            |it: &SessionHandle<'_>| it.job.has_exited() && !it.mailbox.messages().held.is_empty();
        if self.sessions.iter().any(is_held)
            || self.recorded.contains_key(&number) && self.sessions.iter().any(is_ending)
        {
            return None;
        }
        let own = self
            .recorded
            .get(&number)
            .map_or_else(Attempt::default, |it| {
                let peers = self
                    .recorded
                    .values()
                    .filter(|peer| peer.next.number == it.next.number);
                let first_step = peers.map(|it| it.next.first_step).max().unwrap_or(0);
                Attempt {
                    first_step,
                    ..it.next.clone()
                }
            });
        let first_step = own.first_step.max(self.prologue_steps);
        let own = Attempt { first_step, ..own };
        let (own_number, attempt) = (own.number, self.output.attempt(number, own));
        let is_contested = attempt.number > own_number;
        (!is_contested || contested.is_some_and(|it| it.elapsed() > CONTEST))
            .then_some(Place { rank, attempt })
    }
}
