//! Chooses the steps that a prediction replays: all of them, or if that is too much, a sample.
//!
//! Stalls are rare and long, so slow steps are sampled apart from the usual ones, and each kind
//! then counts for as much time as it has in the whole trace.

use std::ops::Range;

use super::job::length;
use crate::passes::rank::Step;

/// A step is slow if it takes this many times the median.
const SLOW: f64 = 1.5;
/// Of each kind.
const WINDOWS: usize = 3;

pub(super) struct Sample {
    /// Places among the steps. The first of a window only leads in, unless [`Self::counts`] says so.
    pub windows: Vec<Range<usize>>,
    /// The time of all usual steps, and of all slow ones.
    pub total_ns: [f64; 2],
    pub steps: usize,
    /// For each step that counts, whether it is slow.
    counted: Vec<Option<bool>>,
}

impl Sample {
    /// At most about `most` of the steps that are `usable` are chosen. No window has a step that does not
    /// follow the one before it.
    pub fn of(
        steps: &[Step],
        usable: &[bool],
        follows: impl Fn(usize) -> bool,
        most: usize,
    ) -> Self {
        let ns = |place: usize| length(&steps[place].span);
        let mut all = Vec::from_iter((0..steps.len()).filter(|&it| usable[it]));
        let runs = all
            .chunk_by(|a, b| a + 1 == *b && follows(*b))
            .map(|it| it[0]..it[it.len() - 1] + 1);
        let runs = Vec::from_iter(runs);
        all.sort_by_key(|&it| ns(it));
        let median_ns = all
            .get(all.len().saturating_sub(1) / 2)
            .map_or(0, |&it| ns(it));
        let is_slow = |place| ns(place) as f64 > SLOW * median_ns as f64;
        let kinds = all.split_at(all.partition_point(|&it| !is_slow(it)));
        let total = |kind: &[usize]| kind.iter().map(|&it| ns(it) as f64).sum::<f64>();

        // A run's first step has none before it to show how far the two overlap.
        let mut counted = vec![None; steps.len()];
        let mut windows = runs.clone();
        let can_count =
            |run: &Range<usize>, place| place > run.start || run.len() == 1 || is_slow(place);
        if all.len() <= most {
            for run in &runs {
                let places = run.clone().filter(|&it| can_count(run, it));
                places.for_each(|it| counted[it] = Some(is_slow(it)));
            }
        } else {
            windows.clear();
            for (kind, slow) in [(kinds.0, false), (kinds.1, true)] {
                let size = if slow {
                    1
                } else {
                    (most / WINDOWS).saturating_sub(1).max(1)
                };
                for place in by_time(kind, ns) {
                    let run = &runs[runs.partition_point(|it| it.end <= place)];
                    let first = if can_count(run, place) {
                        place
                    } else {
                        place + 1
                    };
                    let chosen = first..run.end.min(first + size);
                    windows.push(first.saturating_sub(1).max(run.start)..chosen.end);
                    // A slow step that only happens to be among usual ones would count too often.
                    let places = chosen.filter(|&it| it == first || is_slow(it) == slow);
                    places.for_each(|it| counted[it] = Some(is_slow(it)));
                }
            }
            windows.sort_by_key(|it| it.start);
            windows.dedup_by(|next, kept| {
                let joins = next.start < kept.end;
                kept.end = if joins {
                    kept.end.max(next.end)
                } else {
                    kept.end
                };
                joins
            });
        }
        Self {
            windows,
            total_ns: [total(kinds.0), total(kinds.1)],
            steps: all.len(),
            counted,
        }
    }

    /// If the step at `place` counts, which of [`Self::total_ns`] it stands for.
    pub fn counts(&self, place: usize) -> Option<usize> {
        self.counted[place].map(usize::from)
    }
}

/// Those of `steps`, which are in order of length, at even shares of their time.
fn by_time(steps: &[usize], ns: impl Fn(usize) -> i64) -> Vec<usize> {
    let ends = steps.iter().scan(0.0, |sum, &it| {
        *sum += ns(it) as f64;
        Some(*sum)
    });
    let ends = Vec::from_iter(ends);
    let at = |share: f64| {
        steps
            .get(ends.partition_point(|&it| it < share * ends[ends.len() - 1]))
            .copied()
    };
    (0..WINDOWS)
        .filter_map(|it| at((it as f64 + 0.5) / WINDOWS as f64))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steps(lengths: impl Iterator<Item = i64>) -> Vec<Step> {
        let step = |(host_ns, step)| Step {
            step,
            span: 0..host_ns,
            host_ns,
            probed: true,
            ..Step::default()
        };
        lengths.zip(0..).map(step).collect()
    }

    #[test]
    fn one_stall_in_a_long_trace_is_replayed_and_counts_for_its_own_time() {
        let steps = steps((0..1000).map(|it| if it == 700 { 5000 } else { 10 + it % 2 }));
        let sample = Sample::of(&steps, &[true; 1000], |_| true, 30);
        assert_eq!(sample.total_ns, [10_490.0, 5000.0]);
        assert_eq!(sample.counts(700), Some(1));
        assert!(
            sample
                .windows
                .iter()
                .any(|it| it.start < 700 && it.contains(&700))
        );
        assert!(sample.windows.iter().map(Range::len).sum::<usize>() <= 32);
    }

    #[test]
    fn a_window_holds_only_usable_steps_and_some_step_always_counts() {
        let mut random = fastrand::Rng::with_seed(17);
        for _ in 0..500 {
            let steps = steps((0..random.usize(1..40)).map(|_| random.i64(0..5).pow(3)));
            let usable = Vec::from_iter(steps.iter().map(|_| random.u8(0..4) > 0));
            let sample = Sample::of(&steps, &usable, |it| it % 7 > 0, random.usize(2..20));
            let mut replayed = sample.windows.iter().flat_map(Range::clone);
            assert!(replayed.clone().all(|it| usable[it]));
            assert_eq!(
                replayed.any(|it| sample.counts(it).is_some()),
                usable.contains(&true)
            );
        }
    }
}
