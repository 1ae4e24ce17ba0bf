//! The ways in which a stream of dispatches repeats: by layer, by step, by request and so on.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_store::coverage::NEVER;

use super::dispatches::Dispatch;
use super::{PAUSE_NS, weigh_gap};
use crate::meaning::Purpose;
use crate::steps::call_stack::{Move, mix};

/// How many dispatches in a row may be needed to tell a place in the period.
const CONTEXTS: [usize; 4] = [1, 2, 4, MAX_CONTEXT];
pub const MAX_CONTEXT: usize = 8;
const LEAST_REPEATS: usize = 3;
const MAX_TRIED: usize = 32;

/// A place in a period: the identities of the latest dispatches, up to the one that starts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Anchor {
    pub context: usize,
    key: u64,
}

impl Anchor {
    fn of(identities: &[u64], context: usize) -> Option<Self> {
        let latest = &identities[identities.len().checked_sub(context)?..];
        let key = latest.iter().fold(0, mix);
        Some(Self { context, key })
    }

    pub fn ends(self, identities: &[u64]) -> bool {
        Self::of(identities, self.context) == Some(self)
    }
}

/// What speaks for a place being the start of a period, summed over the times that it came.
#[derive(Clone, Copy, Default)]
struct Place {
    count: usize,
    gaps: f64,
    /// Of the times that it followed another on its thread.
    moves: (usize, f64),
}

impl Place {
    /// A step starts after a long gap, in an outer frame that goes back, or on its way to an
    /// embedding.
    /// `ahead` begins with the dispatch itself.
    fn of(before: Option<&Dispatch>, ahead: &[&Dispatch]) -> Self {
        let (now, mut soon) = (ahead[0], ahead.iter().take(4));
        let embeds = (soon.find(|it| matches!(it.purpose, Purpose::Computes | Purpose::Embeds)))
            .is_some_and(|it| it.purpose == Purpose::Embeds);
        let weigh_move = |before: &Dispatch| {
            let (before, now) = (&before.stack.as_ref()?.path, &now.stack.as_ref()?.path);
            let (depth, way) = Move::between(before, now).unwrap_or((now.len(), Move::Forward));
            Some(f64::from(way == Move::Back) - 0.7 * depth as f64)
        };
        Self {
            count: 1,
            gaps: weigh_gap(now) + 1.5 * f64::from(embeds),
            moves: before.and_then(weigh_move).map_or((0, 0.0), |it| (1, it)),
        }
    }

    fn add(&mut self, other: Self) {
        (self.count, self.gaps) = (self.count + other.count, self.gaps + other.gaps);
        self.moves = (self.moves.0 + other.moves.0, self.moves.1 + other.moves.1);
    }

    fn weight(self) -> f64 {
        self.gaps / self.count as f64 + self.moves.1 / self.moves.0.max(1) as f64
    }
}

/// The dispatches of the threads that do the job's main work, thread by thread.
pub struct Stream<'a> {
    pub dispatches: Vec<&'a Dispatch>,
    pub identities: Vec<u64>,
    threads: Vec<Range<usize>>,
    /// Whether one thread leads, and others that run no Python do much of the work for it.
    pub has_workers: bool,
}

pub struct Level {
    pub anchor: Anchor,
    /// The repeats that are alike, as places in the stream.
    pub repeats: Vec<Range<usize>>,
    /// The median number of dispatches in one.
    pub size: usize,
    /// The identities that most of them have.
    pub usual: FxHashSet<u64>,
    /// The medians of the gap before one, of the longest in it, and of its time.
    pub gap_ns: i64,
    pub inner_gap_ns: i64,
    pub dur_ns: i64,
}

impl<'a> Stream<'a> {
    pub fn new(all: &'a [Dispatch]) -> Option<Self> {
        let mut all: Vec<_> = all.iter().collect();
        all.sort_by_key(|it| it.tid);
        let threads: Vec<_> = all.chunk_by(|a, b| a.tid == b.tid).collect();
        let busy_ns = |thread: &[&Dispatch]| -> i64 {
            let each = thread.windows(2);
            each.filter_map(|two| Some(two[1].after_ns? - two[0].start_ns))
                .sum()
        };
        let busiest = *threads.iter().max_by_key(|it| busy_ns(it))?;
        let its_work: FxHashSet<_> = busiest.iter().map(|it| it.identity()).collect();
        let (main, others): (Vec<_>, Vec<_>) = threads.into_iter().partition(|thread| {
            let shared = thread.iter().filter(|it| its_work.contains(&it.identity()));
            2 * shared.count() >= thread.len()
        });
        // Threads that run no Python may each be doing their share of a step that another began.
        let has_leader = others
            .iter()
            .copied()
            .flatten()
            .any(|it| it.is_model_work());
        let is_of_calls = busiest.iter().any(|it| it.purpose == Purpose::Launches);
        if main.len() > 1
            && (has_leader || is_of_calls)
            && busiest.iter().all(|it| it.stack.is_none())
        {
            return None;
        }
        let workers = others.iter().filter(|it| it[0].stack.is_none());
        let workers_ns: i64 = workers.map(|it| busy_ns(it)).sum();
        let (dispatches, mut start) = (main.concat(), 0);
        let threads = main.iter().map(|thread| {
            start += thread.len();
            start - thread.len()..start
        });
        Some(Self {
            threads: threads.collect(),
            identities: dispatches.iter().map(|it| it.identity()).collect(),
            dispatches,
            has_workers: main.len() == 1 && 4 * workers_ns > busy_ns(busiest),
        })
    }

    /// From the shortest period to the longest.
    pub fn levels(&self) -> Vec<Level> {
        let mut levels: Vec<_> = (self.anchors().into_iter())
            .filter_map(|it| self.level(it))
            .collect();
        levels.sort_by_key(|it| it.size);
        let alike = levels.chunk_by(|a, b| 4 * b.size < 5 * a.size);
        let merit = |it: &&Level| (it.gap_ns >= PAUSE_NS, it.repeats.len(), it.gap_ns);
        let best = alike.filter_map(|it| it.iter().max_by_key(merit));
        let best: Vec<_> = best.map(|it| it.anchor).collect();
        levels.retain(|it| best.contains(&it.anchor));
        levels
    }

    /// Each place in a period comes as often as the period does. Of the places that come about
    /// equally often, this takes the likeliest start.
    fn anchors(&self) -> Vec<Anchor> {
        let mut places: FxHashMap<Anchor, Place> = FxHashMap::default();
        for thread in &self.threads {
            for index in thread.clone() {
                let before = (index > thread.start).then(|| self.dispatches[index - 1]);
                let seen = Place::of(before, &self.dispatches[index..thread.end]);
                let so_far = &self.identities[thread.start..=index];
                for anchor in CONTEXTS.iter().filter_map(|&it| Anchor::of(so_far, it)) {
                    places.entry(anchor).or_default().add(seen);
                }
            }
        }
        places.retain(|_, it| it.count >= LEAST_REPEATS);
        let mut counts: FxHashMap<usize, usize> = FxHashMap::default();
        (places.values()).for_each(|it| *counts.entry(it.count).or_default() += 1);
        let mut counts: Vec<_> = counts.into_iter().collect();
        counts.sort_unstable_by_key(|&(count, places)| (usize::MAX - places, count));
        let mut anchors = Vec::new();
        for (count, _) in counts.into_iter().take(MAX_TRIED) {
            let near = (places.iter()).filter(|(_, it)| it.count.abs_diff(count) <= 1 + count / 20);
            // A longer context is sooner upset by a step that differs.
            let scored =
                near.map(|(anchor, it)| (it.weight() - 0.05 * anchor.context as f64, *anchor));
            let best = scored.max_by(|a, b| a.0.total_cmp(&b.0)).map(|it| it.1);
            anchors.extend(best.filter(|it| !anchors.contains(it)));
        }
        anchors
    }

    fn level(&self, anchor: Anchor) -> Option<Level> {
        // A thread's last repeat may have been cut short.
        let mut all: Vec<(Range<usize>, bool)> = Vec::new();
        for thread in &self.threads {
            let is_start = |&index: &usize| anchor.ends(&self.identities[thread.start..=index]);
            let starts: Vec<_> = thread.clone().filter(is_start).collect();
            all.extend(starts.windows(2).map(|two| (two[0]..two[1], false)));
            all.extend(starts.last().map(|&start| (start..thread.end, true)));
        }
        let set_of = |repeat: &Range<usize>| -> FxHashSet<u64> {
            self.identities[repeat.clone()].iter().copied().collect()
        };
        let mut counts: FxHashMap<u64, usize> = FxHashMap::default();
        for identity in all.iter().flat_map(|it| set_of(&it.0)) {
            *counts.entry(identity).or_default() += 1;
        }
        let usual = counts.into_iter().filter(|it| 2 * it.1 > all.len());
        let usual: FxHashSet<_> = usual.map(|it| it.0).collect();
        let size = median(all.iter().map(|it| it.0.len()))?;
        let (mut repeats, mut unlike) = (Vec::new(), 0);
        for (repeat, is_last) in &all {
            let own = set_of(repeat);
            let shared = own.intersection(&usual).count();
            let least = if *is_last { size } else { size.div_ceil(2) };
            if 4 * shared >= 3 * (own.len() + usual.len() - shared)
                && (least..2 * size).contains(&repeat.len())
            {
                repeats.push(repeat.clone());
            } else {
                unlike += usize::from(!is_last);
            }
        }
        let since_ns = repeats.iter().map(|it| self.dispatches[it.start].start_ns);
        let since_ns = since_ns.min()?;
        let later = self.dispatches.iter().filter(|it| it.start_ns >= since_ns);
        let covered: usize = repeats.iter().map(Range::len).sum();
        if repeats.len() < LEAST_REPEATS.max(4 * unlike) || 5 * covered < 3 * later.count() {
            return None;
        }
        let each = || repeats.iter().map(|it| &self.dispatches[it.clone()]);
        let longest_gap = |it: &[&Dispatch]| it[1..].iter().map(|it| it.gap_ns()).max();
        // Nothing is known of the time before a thread's first, unless each repeat has a new thread.
        let mut gaps: Vec<_> = each().map(|it| it[0].gap_ns()).collect();
        if 2 * gaps.iter().filter(|&&it| it == NEVER).count() <= gaps.len() {
            gaps.iter_mut()
                .filter(|it| **it == NEVER)
                .for_each(|it| *it = 0);
        }
        let level = Level {
            gap_ns: median(gaps.into_iter())?,
            inner_gap_ns: median(each().map(|it| longest_gap(it).unwrap_or(0)))?,
            dur_ns: median(each().map(|it| it[it.len() - 1].start_ns - it[0].start_ns))?,
            anchor,
            repeats,
            size,
            usual,
        };
        // Else it would start in the middle of a request, and hold the wait for the next.
        let is_astride = level.inner_gap_ns > level.gap_ns.max(PAUSE_NS).max(level.dur_ns / 2);
        (!is_astride).then_some(level)
    }
}

fn median<T: Ord + Copy>(values: impl Iterator<Item = T>) -> Option<T> {
    let mut values: Vec<_> = values.collect();
    let middle = values.len() / 2;
    (!values.is_empty()).then(|| *values.select_nth_unstable(middle).1)
}
