//! Finds the marked steps that are none.
//!
//! A loop that ends while the profiler runs leaves a last step in which next to nothing is done.
//! One that tells the profiler of a step before it does the work leaves such a first step.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::Range;

use tracer_store::event::CallClass;

use super::extent::Extent;

/// A step with this many ops and launches is a step, however many the others have.
const ENOUGH: usize = 32;

/// How many ops and launches a process has, and when the first and the last few of them began.
#[derive(Default)]
pub struct OpStarts {
    count: usize,
    first: BinaryHeap<i64>,
    last: BinaryHeap<Reverse<i64>>,
    launches: Extent,
    graphs: Extent,
}

/// What a step of the process does, and how long it takes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct UsualStep {
    count: usize,
    dur_ns: i64,
}

impl OpStarts {
    #[inline]
    pub(super) fn op(&mut self, start_ns: i64) {
        self.count += 1;
        keep_least(&mut self.first, start_ns);
        keep_least(&mut self.last, Reverse(start_ns));
    }

    pub(super) fn launch(&mut self, start_ns: i64, class: CallClass) {
        self.op(start_ns);
        match class {
            CallClass::GraphLaunch => self.graphs.add((start_ns, start_ns)),
            _ => self.launches.add((start_ns, start_ns)),
        }
    }

    pub fn usual(&self, steps: &BTreeMap<u32, Range<i64>>) -> Option<UsualStep> {
        let mut lengths: Vec<_> = steps.values().map(|it| it.end - it.start).collect();
        lengths.sort_unstable();
        Some(UsualStep {
            count: self.count.checked_div(steps.len())?,
            dur_ns: lengths[lengths.len() / 2],
        })
    }

    pub fn empty_steps(&self, steps: &BTreeMap<u32, Range<i64>>, usual: UsualStep) -> Vec<u32> {
        let is_empty = |times: &Range<i64>, within: Range<i64>, count: usize| {
            let has = |all: Extent| {
                all.0
                    .is_some_and(|it| within.contains(&it.0) || within.contains(&it.1))
            };
            // A stray kernel or two, as for a metric, make no step if they take no time either.
            let is_brief = 10 * (times.end - times.start) < usual.dur_ns;
            count < ENOUGH
                && 5 * count < usual.count
                && !has(self.graphs)
                && (is_brief || !has(self.launches))
        };
        let start = |(_, times): &(&u32, &Range<i64>)| times.start;
        let first = steps.iter().min_by_key(start).filter(|(_, times)| {
            let count = self.first.iter().filter(|&&it| it < times.end).count();
            // One that takes long is a wait for the first batch.
            steps.len() > 2
                && times.end - times.start < usual.dur_ns
                && is_empty(times, i64::MIN..times.end, count)
        });
        let last = steps.iter().max_by_key(start).filter(|(_, times)| {
            let count = self.last.iter().filter(|it| it.0 >= times.start).count();
            is_empty(times, times.start..i64::MAX, count)
        });
        first.iter().chain(&last).map(|it| *it.0).collect()
    }
}

#[inline]
fn keep_least<T: Ord>(kept: &mut BinaryHeap<T>, value: T) {
    if kept.len() < ENOUGH {
        kept.push(value);
    } else if let Some(mut greatest) = kept.peek_mut().filter(|it| value < **it) {
        *greatest = value;
    }
}
