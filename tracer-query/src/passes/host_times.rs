//! What the host did during each step, on any thread.

use anyhow::Result;
use rustc_hash::FxHashSet;
use tracer_join::programs::is_fetch;
use tracer_store::Source;
use tracer_store::collectives::Backend;

use super::intervals::{Frames, Mixer, Span, Union, length_within};
use super::rank::Rank;
use super::rows::{Layout, Rows};

pub(super) const TIMES: Layout = Layout::table(
    "host_times",
    "step covered_ns dataloader_ns sync_ns ops_ns calls_ns outside_ns",
);

/// An instant counts for the first of these that any thread is in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Activity {
    DataLoader,
    Sync,
    Op,
    Call,
}

impl Activity {
    pub(super) fn of_span(kind: &str, name: &str) -> Option<Self> {
        if is_fetch(name) {
            Some(Self::DataLoader)
        } else {
            // Gloo's work shows only as an annotation.
            let is_work =
                kind != "annotation" || matches!(Backend::of_span(name), Some((Backend::Gloo, _)));
            (is_work && name != "ProfilerStep*").then_some(Self::Op)
        }
    }
}

#[derive(Default)]
pub(super) struct Activities {
    unions: [Union; 4],
    /// The steps that have a call with a duration.
    pub(super) steps_with_calls: FxHashSet<Option<i64>>,
}

impl Activities {
    #[inline]
    pub(super) fn add(&mut self, activity: Activity, span: Span) {
        self.unions[activity as usize].add(span);
    }

    /// A row for each of the best-recorded steps: the probed ones, or else those with calls.
    /// Without either, one row for all the time that was watched.
    pub(super) fn finish(self, rank: &Rank) -> Result<Rows> {
        let mut rows = Rows::new(&TIMES);
        let unions = self.unions.map(Union::finish);
        let first = unions.iter().filter_map(|it| Some(it.first()?.start)).min();
        let last = unions.iter().filter_map(|it| Some(it.last()?.end)).max();
        let (Some(first), Some(last)) = (first, last) else {
            return Ok(rows);
        };
        // Annotations alone, such as NVTX ranges, do not show the time in ops.
        let has_ops = !unions[Activity::Op as usize].is_empty();
        let mut steps = rank.steps()?;
        steps.retain(|it| match has_ops {
            true => it.probed,
            false => self.steps_with_calls.contains(&Some(it.step)),
        });
        let mut frames: Vec<_> = steps
            .into_iter()
            .map(|it| (Some(it.step), it.span))
            .collect();
        let mut watched = Vec::new();
        if frames.is_empty() {
            watched = rank.coverage(if has_ops {
                Source::Ops
            } else {
                Source::CudaCalls
            })?;
            let start = watched.first().map_or(first, |it| it.start);
            let end = watched.last().map(|it| it.end).filter(|&it| it < i64::MAX);
            frames.push((None, start..end.unwrap_or(last)));
        }
        if watched.is_empty() {
            watched.push(0..i64::MAX);
        }

        let times = mix(
            &unions,
            Frames::new(frames.iter().map(|it| it.1.clone()), &watched),
        );
        let has_calls = !self.steps_with_calls.is_empty();
        for ((step, span), times) in frames.iter().zip(&times.times) {
            let parts = [0, 1, 2, 3].map(|class| times.of(1 << class, (1 << class) - 1));
            let are_known = [has_ops, has_calls, has_ops, has_calls];
            let is_known = |class: usize| are_known[class] || parts[class] > 0;
            let covered = length_within(span, &watched);
            rows.integers([*step, Some(covered)])
                .integers((0..4).map(|class| is_known(class).then_some(parts[class])))
                .integers([covered - parts.iter().sum::<i64>()]);
        }
        Ok(rows)
    }
}

fn mix(unions: &[Vec<Span>; 4], mut frames: Frames) -> Frames {
    let mut mixer = Mixer::default();
    let mut left = unions.each_ref().map(Vec::as_slice);
    loop {
        let starts = (0..left.len()).filter_map(|class| Some((left[class].first()?.start, class)));
        let Some((_, class)) = starts.min() else {
            break;
        };
        mixer.add(class, &left[class][0], |it, mix| frames.add(&it, mix));
        left[class] = &left[class][1..];
    }
    mixer.advance(i64::MAX, |it, mix| frames.add(&it, mix));
    frames
}
