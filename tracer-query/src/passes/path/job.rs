//! What holds for a whole trace: each rank's steps, and the collectives that tie the ranks together.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use rustc_hash::FxHashMap;
use tracer_store::Table;
use tracer_store::event::CallClass;

use crate::parts::Snapshot;
use crate::passes::collectives::{self, Meetings};
use crate::passes::idle;
use crate::passes::intervals::{Span, length_within};
use crate::passes::pace::Paces;
use crate::passes::rank::{Rank, Step, labels};
use crate::passes::step_lookup::StepLookup;

/// A rank that has steps.
pub(super) struct Member {
    pub rank: Rank,
    /// In order of start, at the job's pace and on the host.
    pub steps: Arc<[Step]>,
    pub on_host: Vec<Step>,
    /// For each step, whether its work was recorded or, in a job without a device, its operators.
    pub is_recorded: Vec<bool>,
    /// For each step, whether another thread's is under way beside it. Such a step is read alone.
    pub is_crowded: Vec<bool>,
    /// The place of each step's number.
    pub places: FxHashMap<i64, usize>,
    pub meetings: Meetings,
}

impl Member {
    pub fn all(trace: &Snapshot, paces: &Paces) -> Result<Vec<Self>> {
        let mut ranks = Rank::all(trace, idle::READS, &|_| true)?;
        ranks.retain(|it| it.groups(Table::Steps).next().is_some());
        let mut meetings = match ranks.len() {
            0 | 1 => Default::default(),
            _ => collectives::meetings(trace)?,
        };
        let member = |rank: Rank| {
            let (steps, (_, watched)) = (paces.of(&rank)?, rank.device_coverage()?);
            let has_device = rank.work().next().is_some();
            let is_blind = !has_device && has_launches(&rank)?;
            let is_recorded = |it: &Step| match has_device {
                true => 10 * length_within(&it.span, &watched) >= 9 * length(&it.span),
                false => it.probed && !is_blind,
            };
            let lookup = StepLookup::of(&steps);
            let is_crowded = |step: &Step| {
                let mut has_other = false;
                lookup.share(&step.span, |it, _| has_other |= it.tid != step.tid);
                has_other
            };
            let is_crowded = steps.iter().map(is_crowded).collect();
            Ok(Self {
                is_crowded,
                is_recorded: steps.iter().map(is_recorded).collect(),
                places: steps.iter().map(|it| it.step).zip(0..).collect(),
                on_host: rank.steps_in_order()?,
                meetings: meetings.remove(&rank.rank).unwrap_or_default(),
                steps,
                rank,
            })
        };
        ranks.into_iter().map(member).collect()
    }

    /// Whether the step at `place` goes straight on from the one before, and both were recorded.
    pub fn follows(&self, place: usize) -> bool {
        let Some([before, step]) = place
            .checked_sub(1)
            .and_then(|it| self.on_host.get(it..=place))
        else {
            return false;
        };
        let is_next = before.step.checked_add(1) == Some(step.step);
        let is_plain = |place: usize| self.is_recorded[place] && !self.is_crowded[place];
        is_next && is_plain(place - 1) && is_plain(place)
    }

    /// Whether the step at `place` follows the one before with no pause, as a request may have.
    pub fn adjoins(&self, place: usize) -> bool {
        self.follows(place) && {
            let (before, step) = (&self.steps[place - 1], &self.steps[place]);
            step.tid.is_none() || step.span.start <= before.span.end
        }
    }

    /// `places`, and as many of the steps of `wanted` around them as can be read with them.
    pub fn around(&self, places: &Range<usize>, wanted: Range<usize>) -> Range<usize> {
        if self.is_crowded[places.start] {
            return places.clone();
        }
        let end = wanted.end.min(self.steps.len());
        let before = (wanted.start..places.start).rfind(|&it| self.is_crowded[it]);
        let after = (places.end..end).find(|&it| self.is_crowded[it]);
        before.map_or(wanted.start, |it| it + 1)..after.unwrap_or(end)
    }

    /// On the clock that the ranks share.
    pub fn middle_ns(&self, place: usize) -> i64 {
        let span = &self.steps[place].span;
        self.meetings.offsets.correct(span.start.midpoint(span.end))
    }

    /// The steps that it took while `other` took those at `places`. Ranks may number theirs differently.
    /// Only if it took none at that time, as in files of separate runs, do the numbers decide.
    pub fn beside(&self, other: &Self, places: &Range<usize>) -> Range<usize> {
        let (step, time_ns) = (&other.steps[places.start], other.middle_ns(places.start));
        let distance = |&place: &usize| self.middle_ns(place).abs_diff(time_ns);
        let is_near = |it: &usize| distance(it) <= length(&step.span).unsigned_abs();
        let numbered = self.places.get(&step.step).copied();
        let nearest = || (0..self.steps.len()).min_by_key(distance).filter(is_near);
        let first = numbered.filter(is_near).or_else(nearest).or(numbered);
        first.map_or(0..0, |it| it..self.steps.len().min(it + places.len()))
    }

    /// For each step, whether to replay it. Where some have operators, only those serve.
    pub fn usable(&self) -> Vec<bool> {
        let steps = || self.steps.iter().zip(&self.is_recorded);
        let has_probed = steps().any(|(step, &is_recorded)| is_recorded && step.probed);
        Vec::from_iter(
            steps().map(|(step, &is_recorded)| is_recorded && (step.probed || !has_probed)),
        )
    }

    /// Of operators, calls and work, in a recorded step.
    pub fn rows_per_step(&self) -> usize {
        let groups = [Table::Ops, Table::RuntimeCalls].map(|it| self.rank.groups(it));
        let rows = groups.into_iter().flatten().chain(self.rank.work());
        let steps = self.is_recorded.iter().filter(|&&it| it).count();
        rows.map(|it| it.rows as usize).sum::<usize>() / steps.max(1) + 1
    }
}

fn has_launches(rank: &Rank) -> Result<bool> {
    let mut has_any = false;
    rank.scan(Table::RuntimeCalls, &["class"], |it| {
        let mut classes = labels(&it.text("class")).into_iter();
        has_any |= classes.any(|it| matches!(it, Some(CallClass::Launch | CallClass::GraphLaunch)));
    })?;
    Ok(has_any)
}

pub(super) fn length(span: &Span) -> i64 {
    span.end - span.start
}
