//! Tells which step a thread was in at a time.

use std::collections::VecDeque;
use std::ops::Range;

use rustc_hash::FxHashMap;
use tracer_store::event::Tid;

/// A graph's replay or a wait for the device is no operator, and so may come just after the last
/// that a request shows.
const TRAILING_NS: i64 = 2_000_000;

/// In order of start.
type Stretches = VecDeque<(Range<i64>, u32)>;

/// A step has an owner if it is one thread's request. Any other holds the rows of all threads.
#[derive(Clone, Default)]
pub struct StepIndex {
    shared: Stretches,
    owned: FxHashMap<Tid, Stretches>,
    /// The owner of each step, oldest first.
    owners: VecDeque<Option<Tid>>,
}

impl StepIndex {
    /// Steps come in order of start. One that has no end yet lasts until its owner's next.
    pub fn add(&mut self, owner: Option<Tid>, times: Range<i64>, step: u32) {
        self.owners.push_back(owner);
        match owner {
            Some(tid) => self.owned.entry(tid).or_default(),
            None => &mut self.shared,
        }
        .push_back((times, step));
    }

    /// Ends the owner's latest step, unless that has ended before.
    pub fn end(&mut self, owner: Option<Tid>, time_ns: i64) {
        if let Some((times, _)) = self.stretches(owner).and_then(VecDeque::back_mut) {
            times.end = times.end.min(time_ns);
        }
    }

    pub fn keep_latest(&mut self, count: usize) {
        while self.owners.len() > count
            && let Some(owner) = self.owners.pop_front()
        {
            self.stretches(owner).and_then(VecDeque::pop_front);
            if let Some(tid) = owner.filter(|tid| self.owned[tid].is_empty()) {
                self.owned.remove(&tid);
            }
        }
    }

    #[inline]
    pub fn at(&self, tid: Option<Tid>, time_ns: i64) -> Option<u32> {
        (self.owned_at(tid, time_ns, 0)).or_else(|| find(&self.shared, time_ns, 0))
    }

    /// For a call that no operator encloses.
    pub fn at_bare_call(&self, tid: Tid, time_ns: i64) -> Option<u32> {
        (self.owned_at(Some(tid), time_ns, TRAILING_NS)).or_else(|| find(&self.shared, time_ns, 0))
    }

    #[inline]
    fn owned_at(&self, tid: Option<Tid>, time_ns: i64, slack_ns: i64) -> Option<u32> {
        find(self.owned.get(&tid?)?, time_ns, slack_ns)
    }

    fn stretches(&mut self, owner: Option<Tid>) -> Option<&mut Stretches> {
        match owner {
            Some(tid) => self.owned.get_mut(&tid),
            None => Some(&mut self.shared),
        }
    }
}

#[inline]
fn find(stretches: &Stretches, time_ns: i64, slack_ns: i64) -> Option<u32> {
    let begun = match stretches.back()? {
        (last, _) if last.start <= time_ns => stretches.len(),
        _ => stretches.partition_point(|(times, _)| times.start <= time_ns),
    };
    let (times, step) = &stretches[begun.checked_sub(1)?];
    (time_ns < times.end.saturating_add(slack_ns)).then_some(*step)
}
