//! Brings the sessions into line with each process's [`Standing`].

use std::sync::Arc;
use std::time::{Duration, Instant};

use tracer_process::job::Job;
use tracer_store::writer::{Attempt, Place};

use super::status::{Seen, Standing, decide};
use super::{Crew, LATE_LIMIT, Member};
use crate::console::say;
use crate::session::mailbox::{Stage, Work};
use crate::session::thread::Start;

/// Each costs a collector, and a sidecar in a process that may be no worker.
const MOST_TRIALS: usize = 8;
/// One that has shown nothing for this long makes room for another.
const TRIAL: Duration = Duration::from_secs(10);
/// Another capture's guess at a rank has left the trace by then, even in an object store.
const CONTEST: Duration = Duration::from_secs(5);
/// How long the ranks that are ready wait for the rest.
const GATHERING: Duration = Duration::from_secs(30);

impl Crew<'_, '_> {
    /// `are_running` is for the processes that the capture finds as it begins.
    pub(super) fn arrange(&mut self, are_running: bool) {
        // Before their work is read, so that an answer rests on all of it.
        let stage = |it: &Member<'_>| it.seat.notes().stage;
        let stages: Vec<_> = self.members.iter().map(stage).collect();
        self.drop_presumption();
        let (jobs, seen) = self.survey();
        let standings = decide(&seen, !self.output.is_guest);
        for ((job, seen), standing) in jobs.iter().zip(seen).zip(standings) {
            let (pid, number) = (job.pid(), standing.number());
            let is_unselected = number.is_some_and(|it| !self.options.selects(it));
            match standing {
                Standing::Rank(rank) if is_unselected => _ = self.unselected.insert(rank),
                Standing::Trial { needs, .. } => _ = self.needs.insert(pid, needs),
                Standing::Taken(rank, holder) if self.warned.insert(pid) => {
                    let holder = jobs[holder].pid();
                    say(&format!(
                        "warning: process {pid} is not traced: rank {rank} is process {holder}"
                    ));
                }
                _ => {}
            }
            let standing = if is_unselected {
                Standing::Helper
            } else {
                standing
            };
            match self.members.iter().position(|it| it.job.pid() == pid) {
                Some(at) => self.reseat(at, seen, standing, stages.get(at) == Some(&Stage::Ending)),
                None if self.wants(pid, standing) => {
                    let start = if are_running {
                        Start::Running
                    } else {
                        Start::Starting
                    };
                    if number.is_some() || self.make_room_for_trial() {
                        self.start(Arc::clone(job), (seen, standing), start);
                    }
                }
                None => {}
            }
        }
        let is_late = |it: &Member<'_>| {
            it.follower.was_running
                && stage(it) == Stage::Arriving
                && it.started.elapsed() < GATHERING
        };
        let must_wait = self.members.iter().any(is_late);
        for member in &self.members {
            member.seat.notes().orders.must_wait &= must_wait;
        }
    }

    /// A command that runs the job is not the job. It may still become it, and is then found again.
    fn drop_presumption(&mut self) {
        for member in self.members.iter_mut().filter(|it| it.is_presumed) {
            if self.tree.candidate(member.job.pid()).is_some() {
                member.is_presumed = false;
            } else if member.job.is_launcher() || !self.tree.candidates.is_empty() {
                member.standing = Standing::Helper;
                member.dismiss();
            }
        }
    }

    /// The candidates, and the members that have left the tree without a place.
    fn survey(&self) -> (Vec<Arc<Job>>, Vec<Seen>) {
        let found = self.tree.candidates.iter().map(|it| (&it.job, it.seen));
        let gone = self.members.iter().filter(|it| {
            self.tree.candidate(it.job.pid()).is_none()
                && it.seat.notes().orders.place.is_none()
                && !it.interrupt.is_dismissed()
        });
        let gone = gone.map(|it| match it.standing {
            Standing::Rank(_) => (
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
            if let Some(member) = self.members.iter().find(|it| it.job.pid() == job.pid()) {
                (seen.work, seen.number) = (member.seat.notes().work, member.standing.number());
            } else if self.tried.get(&job.pid()) == Some(&true) {
                seen.work = Work::StepsOrKernels;
            }
            (Arc::clone(job), seen)
        };
        found.chain(gone).map(complete).unzip()
    }

    fn wants(&self, pid: u32, standing: Standing) -> bool {
        let is_wanted = match (standing, self.tried.get(&pid)) {
            (_, Some(true)) => false,
            (Standing::Rank(rank) | Standing::Guess(rank), _) => {
                self.recorded.get(&rank).is_none_or(|it| !it.is_over)
            }
            // The ranks that are not selected are not to be touched.
            (Standing::Trial { is_promising, .. }, None) => {
                is_promising && self.options.ranks.is_none()
            }
            _ => false,
        };
        is_wanted && !self.is_over()
    }

    /// Returns whether there is room already.
    fn make_room_for_trial(&self) -> bool {
        let mut trials = self
            .members
            .iter()
            .filter(|it| it.standing.number().is_none());
        let has_room = trials.clone().count() < MOST_TRIALS;
        let is_stale = |it: &&Member<'_>| !it.seen.is_given && it.started.elapsed() > TRIAL;
        trials
            .find(is_stale)
            .filter(|_| !has_room)
            .inspect(|it| it.dismiss());
        has_room
    }

    fn reseat(&mut self, at: usize, seen: Seen, standing: Standing, is_ending: bool) {
        let member = &self.members[at];
        let (pid, number) = (member.job.pid(), standing.number());
        // What it has done so far was its old rank's.
        let is_placed = member.seat.notes().orders.place.is_some();
        if is_placed
            && member
                .seen
                .grouped()
                .is_some_and(|it| Some(it) != seen.grouped())
        {
            member.seat.notes().orders.must_end = true;
            return;
        }
        let offered = member.seat.notes().orders.place.clone();
        let stays = offered
            .as_ref()
            .is_some_and(|it| Some(it.rank.cast_unsigned()) == number);
        let place = match stays {
            true => offered,
            false => number.and_then(|it| self.free_place(it, member.contested)),
        };
        let has_lively_child = self
            .tree
            .candidate(pid)
            .is_some_and(|it| it.has_lively_child);

        let member = &mut self.members[at];
        let waits = number.is_some() && place.is_none();
        member.contested = waits.then(|| member.contested.unwrap_or_else(Instant::now));
        if matches!(standing, Standing::Helper | Standing::Taken(..)) {
            member.dismiss();
        }
        let launches = matches!(
            standing,
            Standing::Trial {
                needs: Work::StepsOrKernels,
                ..
            }
        );
        if member.standing.number().is_some() && launches {
            say(&format!(
                "process {pid} launches the ranks, and is left out unless it turns out to be one"
            ));
        }
        (member.seen, member.standing) = (seen, standing);
        let orders = &mut member.seat.notes().orders;
        orders.place = place;
        orders.world_size = seen.group.and_then(|it| it.size).filter(|&it| it > 1);
        orders.is_doubted = has_lively_child
            && seen.group.is_none()
            && seen.work < Work::StepsOrKernels
            && seen.is_asleep
            && member.started.elapsed() < LATE_LIMIT;
        orders.is_refused |= is_ending && number.is_none();
    }

    /// `None` while another process still has files of the rank.
    pub(super) fn free_place(&self, number: u32, contested: Option<Instant>) -> Option<Place> {
        let rank = i32::try_from(number).unwrap_or(i32::MAX);
        let is_held = |it: &Member<'_>| {
            let notes = it.seat.notes();
            notes.held.contains(&rank)
                || notes
                    .orders
                    .place
                    .as_ref()
                    .is_some_and(|it| it.rank == rank)
        };
        // Ranks that restart together count on together, though one may have got further.
        let is_ending = |it: &Member<'_>| it.job.has_exited() && !it.seat.notes().held.is_empty();
        if self.members.iter().any(is_held)
            || self.recorded.contains_key(&number) && self.members.iter().any(is_ending)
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
