//! Which of the threads that launch kernels are at work at an instant, however many there are.

use super::host::{DISPATCH_NS, Thread};
use super::layer::Layer;
use crate::intervals::{Span, Union};

/// Of threads that work at once, this many are known. One is nearly always enough to name a cause.
const LANES: usize = 4;

/// In each lane, stretches of work that do not overlap, and the thread of each.
pub(super) struct Launchers(Vec<(Layer, Vec<usize>)>);

impl Launchers {
    pub fn of(threads: &[Thread]) -> Self {
        let launchers = threads.iter().enumerate();
        let launchers = launchers.filter(|(_, thread)| thread.launches_kernels);
        let stretches = launchers.flat_map(|(index, it)| at_work(it).map(move |it| (it, index)));
        let mut stretches: Vec<_> = stretches.collect();
        stretches.sort_unstable_by_key(|(span, index)| (span.start, *index));

        let mut lanes = vec![(Vec::<Span>::new(), Vec::new()); LANES];
        let free_ns = |lane: &(Vec<Span>, _)| lane.0.last().map_or(i64::MIN, |it| it.end);
        for (span, index) in stretches {
            let soonest = lanes
                .iter_mut()
                .min_by_key(|it| free_ns(it).max(span.start));
            if let Some(lane) = soonest.filter(|it| free_ns(it) < span.end) {
                lane.0.push(free_ns(lane).max(span.start)..span.end);
                lane.1.push(index);
            }
        }
        lanes.retain(|lane| !lane.0.is_empty());
        let layered = |(spans, threads)| (Layer::of_sorted(spans), threads);
        Self(lanes.into_iter().map(layered).collect())
    }

    /// `until` is lowered to when that may change.
    pub fn at(&self, time: i64, until: &mut i64) -> impl Iterator<Item = usize> + use<> {
        let mut found = [None; LANES];
        for (found, (layer, threads)) in found.iter_mut().zip(&self.0) {
            *found = layer.holds(time, until).then(|| threads[layer.index(time)]);
        }
        found.into_iter().flatten()
    }
}

/// Holds every instant of which the thread's rows say something firm.
fn at_work(thread: &Thread) -> impl Iterator<Item = Span> + use<> {
    let layers = [
        &thread.submissions,
        &thread.ops,
        &thread.fetches,
        &thread.collectives,
        &thread.running,
        &thread.preempted,
        &thread.io,
        &thread.gc,
        &thread.gil,
    ];
    let mut union = Union::default();
    for span in layers.into_iter().flat_map(Layer::spans) {
        union.add(span.start..span.end.saturating_add(DISPATCH_NS));
    }
    union.finish().into_iter()
}
