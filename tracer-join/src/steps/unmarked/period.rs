//! Which of a stream's periods is the step.
//!
//! Layers in a step look just like steps between two lines of logging. So a period counts only with
//! a sign that it is no layer, and without one there are no steps.

use rustc_hash::{FxHashMap, FxHashSet};

use super::dispatches::Dispatch;
use super::levels::{Anchor, Level, Stream};
use super::{PAUSE_NS, Turn};
use crate::meaning::Purpose;
use crate::steps::clues::MORE_THAN_LAYERS;

/// A longer gap is likelier to be a wait for the next request than a part of one.
const IDLE_NS: i64 = 50 * PAUSE_NS;

/// Loading a weight takes fewer different ones.
const LEAST_KERNELS: usize = 3;

#[derive(Clone)]
pub struct Period {
    anchor: Anchor,
    pub size: usize,
    usual: FxHashSet<u64>,
    /// Those that steps have ended with.
    pub lasts: FxHashSet<u64>,
    /// After a longer gap, unusual work is no part of the step.
    longest_gap_ns: i64,
    /// Whether rests or stacks have shown where it starts, as well as how long it is.
    is_start_known: bool,
    pub has_workers: bool,
}

impl Period {
    /// `is_ripe` says that a longer period has had its time to show. Where graphs are replayed, the
    /// model's own operators are not seen.
    pub fn find(dispatches: &[Dispatch], is_ripe: bool, replays_graphs: bool) -> Option<Self> {
        let stream = Stream::new(dispatches)?;
        let levels = stream.levels();
        let level = choose(&stream, &levels, is_ripe)?;
        // A loop that makes weights or prepares data comes before the job's real steps.
        let kernels = usual_of(&stream, level).filter(|it| it.purpose == Purpose::Launches);
        let kernels: FxHashSet<_> = kernels.map(|it| it.name).collect();
        let runs_model =
            kernels.len() >= LEAST_KERNELS || usual_of(&stream, level).any(Dispatch::is_model_work);
        (runs_model || replays_graphs).then(|| Self {
            anchor: level.anchor,
            size: level.size,
            usual: level.usual.clone(),
            lasts: (level.repeats.iter().map(|it| stream.identities[it.end - 1])).collect(),
            longest_gap_ns: level.inner_gap_ns.saturating_mul(4).max(2 * PAUSE_NS),
            is_start_known: rests_between(level)
                || usual_of(&stream, level).any(|it| it.stack.is_some()),
            has_workers: stream.has_workers,
        })
    }

    pub fn is_usual(&self, identity: u64) -> bool {
        self.usual.contains(&identity)
    }

    /// `identities` are those of its thread's latest dispatches, and end with its own.
    pub fn turn(&self, dispatch: &Dispatch, identities: &[u64]) -> Turn {
        let gap_ns = dispatch.gap_ns();
        let is_other_work = gap_ns > self.longest_gap_ns && !self.is_usual(dispatch.identity());
        let is_astride = gap_ns > self.longest_gap_ns.max(IDLE_NS) && !self.is_start_known;
        if self.anchor.ends(identities) {
            Turn::Starts(None)
        } else if is_other_work || is_astride {
            Turn::Leaves
        } else {
            Turn::Continues
        }
    }

    /// Whether so many dispatches, of which so many are usual, are one whole step.
    pub fn is_step(&self, count: usize, usual: usize, may_be_cut: bool) -> bool {
        let least = if may_be_cut { self.size } else { 0 };
        // An anchor with a context is missed after a step that ends in an unusual way.
        let is_single = self.anchor.context == 1 || 2 * count.abs_diff(self.size) < self.size;
        count >= least && is_single && 2 * usual >= count.min(self.size)
    }
}

fn choose<'a>(stream: &Stream, levels: &'a [Level], is_ripe: bool) -> Option<&'a Level> {
    for (index, level) in levels.iter().enumerate() {
        let has = |purpose| usual_of(stream, level).any(|it| it.purpose == purpose);
        let (rarer, has_layers) = (rarer_than(stream, level), level.size >= 2 * levels[0].size);
        // A job may wait for the device after each layer.
        let is_part = index + 1 < levels.len() && rarer.iter().any(|it| it.is_model_work());
        if rests_between(level) && !is_part
            || calls_model(stream, level, &rarer)
            || has_layers && has(Purpose::Embeds)
        {
            return Some(level);
        }
        if index + 1 == levels.len() {
            let waits = has(Purpose::Reads) || has(Purpose::Synchronizes);
            let since_ns = rarer.iter().map(|it| it.start_ns).max().unwrap_or(0);
            let is_later = |start: usize| stream.dispatches[start].start_ns > since_ns;
            let undisturbed = level.repeats.iter().filter(|it| is_later(it.start)).count();
            let is_endless = undisturbed >= MORE_THAN_LAYERS.max(level.repeats.len() / 2);
            let is_step = rarer.is_empty() && (has_layers || waits) || is_endless;
            return (is_step && is_ripe).then_some(level);
        }
        let reports = |it: &&Dispatch| matches!(it.purpose, Purpose::Reports | Purpose::Reads);
        if !rarer.is_empty() && rarer.iter().all(reports) {
            return None;
        }
    }
    None
}

/// A model does not stop between its layers.
fn rests_between(level: &Level) -> bool {
    level.gap_ns >= (level.dur_ns / 4).max(PAUSE_NS) && level.gap_ns / 4 >= level.inner_gap_ns
}

/// Whether the period holds a whole call of a model, and is not a loop inside one.
fn calls_model(stream: &Stream, level: &Level, rarer: &[&Dispatch]) -> bool {
    let placed = usual_of(stream, level).filter(|it| it.stack.is_some());
    let models: FxHashSet<_> = placed.map(Dispatch::model).collect();
    let is_inside = |it: &&Dispatch| models.contains(&it.model());
    models.len() > 1 || models.iter().any(Option::is_some) && !rarer.iter().any(is_inside)
}

/// The usual work of one repeat.
fn usual_of<'a>(stream: &'a Stream, level: &'a Level) -> impl Iterator<Item = &'a Dispatch> {
    let repeat = level.repeats[level.repeats.len() / 2].clone();
    let usual = repeat.filter(|&index| level.usual.contains(&stream.identities[index]));
    usual.map(|index| stream.dispatches[index])
}

/// The work that comes much less often than the period does.
fn rarer_than<'a>(stream: &Stream<'a>, level: &Level) -> Vec<&'a Dispatch> {
    let mut counts: FxHashMap<u64, usize> = FxHashMap::default();
    (stream.identities.iter()).for_each(|&it| *counts.entry(it).or_default() += 1);
    let all = stream.dispatches.iter().zip(&stream.identities);
    let rarer = all.filter(|(_, identity)| 2 * counts[identity] <= level.repeats.len());
    rarer.map(|it| *it.0).collect()
}
