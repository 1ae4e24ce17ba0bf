//! Passes the ranks' latest steps to the [alignment](align), and between the captures of one trace.

use std::time::{Duration, Instant};

use tracer_store::Error;

use super::alignment::{Follower, align};
use super::output::ForeignSteps;
use super::status::Standing;
use super::{Crew, Member};
use crate::clock::Clock;
use crate::windows::Windows;

const ALIGN_EVERY: Duration = Duration::from_millis(50);
const EXCHANGE_EVERY: Duration = Duration::from_millis(500);
/// From our first step: how long windows wait for the other captures' steps, and how long those
/// are looked for.
const WINDOWS_WAIT: Duration = Duration::from_secs(5);
const SEARCH: Duration = Duration::from_secs(30);

pub struct Stepping {
    clock: Clock,
    aligned: Instant,
    /// When our steps were first shown to the other captures, and last.
    shown: Option<(Instant, Instant)>,
    foreign: ForeignSteps,
    /// A rank whose capture has ended. Its numbers are stored, so the rest keep to them.
    ended: Option<Follower>,
}

impl Default for Stepping {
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

impl Stepping {
    pub fn keep(&mut self, follower: Follower) {
        let is_settled = true;
        self.ended = follower.shift.map(|_| Follower {
            is_settled,
            ..follower
        });
    }
}

impl Crew<'_, '_> {
    pub(super) fn keep_in_step(&mut self) -> Result<(), Error> {
        let stepping = &mut self.stepping;
        if stepping.aligned.elapsed() < ALIGN_EVERY {
            return Ok(());
        }
        stepping.aligned = Instant::now();
        let is_ranked = |it: &&mut Member<'_>| matches!(it.standing, Standing::Rank(_));
        let mut ranks: Vec<_> = self.members.iter_mut().filter(is_ranked).collect();
        for member in &mut ranks {
            let notes = member.seat.notes();
            let first_step = notes
                .orders
                .place
                .as_ref()
                .map_or(0, |it| it.attempt.first_step);
            member.follower.is_restarted = first_step > 0;
            member.follower.track = notes.track.shifted(first_step);
        }

        let size = ranks.iter().map(|it| it.seen.group?.size).max().flatten();
        let has_other_nodes = size.is_none_or(|it| it as usize > ranks.len());
        let is_due = has_other_nodes
            && ranks.iter().any(|it| !it.follower.track.starts.is_empty())
            && stepping
                .shown
                .is_none_or(|it| it.1.elapsed() >= EXCHANGE_EVERY);
        let age = stepping.shown.map_or(Duration::ZERO, |it| it.0.elapsed());
        if is_due && age < SEARCH && ranks.iter().any(|it| !it.follower.is_settled) {
            stepping.foreign = self.output.foreign_steps();
        }

        // Those that start after it ended have no step in common with it.
        let last_ns = stepping.ended.as_ref().map(|it| it.track.last_ns());
        stepping.ended.take_if(|_| {
            ranks
                .iter()
                .all(|it| Some(it.follower.track.since_ns) > last_ns)
        });
        let followers = ranks.iter_mut().map(|it| &mut it.follower);
        let mut followers: Vec<_> = followers.chain(&mut stepping.ended).collect();
        let ForeignSteps { tracks, has_silent } = &stepping.foreign;
        if followers.iter().any(|it| !it.is_settled) {
            align(&mut followers, tracks, stepping.clock.now());
        }
        let track = || {
            followers
                .iter()
                .find_map(|it| Some(it.track.shifted(it.shift?)))
        };
        if let Some(track) = is_due.then(track).flatten() {
            let now = Instant::now();
            stepping.shown = Some((stepping.shown.map_or(now, |it| it.0), now));
            self.output.membership.show_steps(track)?;
        }

        let may_wait =
            matches!(self.options.windows, Some(Windows::Steps(_))) && age < WINDOWS_WAIT;
        for Member { seat, follower, .. } in ranks {
            let is_later = tracks
                .iter()
                .any(|it| it.0.since_ns < follower.track.since_ns);
            let is_adrift = follower.was_running && !follower.follows_foreign;
            let waits = may_wait && is_adrift && (is_later || *has_silent);
            let orders = &mut seat.notes().orders;
            orders.shift = follower.shift.filter(|_| !waits).or(orders.shift);
            orders.is_unmatched = is_adrift && is_later;
        }
        Ok(())
    }
}
