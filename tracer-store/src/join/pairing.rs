//! Pairs one thread's probe hits with CUPTI's API records.
//!
//! Both list the same calls in the same order, but either may lack some. A call returns after its
//! hit and before the thread's next event, so time shows when the two lists are out of step. The
//! two clocks may disagree by more than calls are apart, so their offset is learned on the way.

use std::ops::RangeInclusive;

use super::queue::Queue;
use super::spans::Context;
use crate::coverage::NEVER;
use crate::event::{CallClass, NameId};

/// The most that CUPTI's clock and the probes' may disagree by.
pub const MAX_SKEW_NS: i64 = 10_000;
/// How many pairs must agree on an offset, at most and at least.
const LOOKAHEAD: usize = 16;
const MIN_LOOKAHEAD: usize = 4;
/// The ways in which the lists may be out of step, as hits and records to skip, likeliest first.
const SKIPS: [(usize, usize); 7] = [(0, 0), (1, 0), (0, 1), (2, 0), (0, 2), (3, 0), (0, 3)];

/// A probe's sighting of a call.
#[derive(Clone, Copy, Debug)]
pub struct Hit {
    pub time_ns: i64,
    /// The time of the thread's next event, or [`NEVER`] until there is one.
    pub until_ns: i64,
    pub context: Context,
    pub name: NameId,
    pub class: CallClass,
}

/// CUPTI's record of a call.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    /// The correlation id, widened so that it never wraps. It rises from call to call.
    pub id: i64,
    pub start_ns: i64,
    pub end_ns: i64,
    /// The watermark when it came.
    pub arrived_ns: i64,
    pub name: NameId,
    pub class: CallClass,
    pub is_driver: bool,
}

impl Record {
    /// Whether both tell of one call: a runtime call, and a driver call inside it.
    pub fn is_twin_of(&self, other: &Record) -> bool {
        self.id == other.id && self.start_ns <= other.end_ns && other.start_ns <= self.end_ns
    }

    /// Puts calls in order, and a runtime record before its twins.
    fn order(&self) -> (i64, bool, i64) {
        (self.id, self.is_driver, self.start_ns)
    }
}

/// Who saw the thread's next call, going by what has come so far.
#[derive(Clone, Copy, Debug)]
pub enum Sighting {
    Both(Hit, Record),
    Probe(Hit),
    Cupti(Record),
}

#[derive(Default)]
pub struct Pairing {
    pub hits: Queue<Hit>,
    /// In order.
    pub records: Queue<Record>,
    /// CUPTI's clock less the probes'.
    pub offset_ns: i64,
}

impl Pairing {
    /// Notes that the thread did something, so its last call has returned.
    pub fn touch(&mut self, time_ns: i64) {
        if let Some(last) = self.hits.back_mut().filter(|last| last.until_ns == NEVER) {
            last.until_ns = time_ns;
        }
    }

    pub fn add_records(&mut self, mut records: Vec<Record>) {
        records.sort_unstable_by_key(Record::order);
        records.dedup_by(|later, earlier| later.is_twin_of(earlier));
        // Twins may come apart. The one that came first stands for both.
        let newest = self.records.back().map(|record| record.id);
        records.retain(|new| {
            if Some(new.id) > newest {
                return true;
            }
            let index = self.records.partition_point(|old| old.id < new.id);
            let Some(old) = self
                .records
                .get_mut(index)
                .filter(|old| old.is_twin_of(new))
            else {
                return true;
            };
            if !new.is_driver {
                *old = Record {
                    arrived_ns: old.arrived_ns,
                    ..*new
                };
            }
            false
        });
        self.records.merge(&records, Record::order);
    }

    pub fn peek(&mut self) -> Option<Sighting> {
        Some(match (self.hits.front(), self.records.front()) {
            (None, None) => return None,
            (Some(&hit), None) => Sighting::Probe(hit),
            (None, Some(&record)) => Sighting::Cupti(record),
            (Some(&hit), Some(&record)) if self.fits(&hit, &record) => Sighting::Both(hit, record),
            (Some(&hit), Some(&record)) => self.resynchronise(hit, record),
        })
    }

    /// Removes what [`Self::peek`] returned.
    pub fn pop(&mut self, sighting: &Sighting) {
        if !matches!(sighting, Sighting::Cupti(_)) {
            self.hits.pop_front();
        }
        if !matches!(sighting, Sighting::Probe(_)) {
            self.records.pop_front();
        }
    }

    fn fits(&self, hit: &Hit, record: &Record) -> bool {
        hit.class == record.class && offsets(hit, record).contains(&self.offset_ns)
    }

    fn resynchronise(&mut self, hit: Hit, record: Record) -> Sighting {
        if record.end_ns + MAX_SKEW_NS < hit.time_ns {
            return Sighting::Cupti(record);
        }
        if hit.until_ns < record.start_ns - MAX_SKEW_NS {
            return Sighting::Probe(hit);
        }
        // Prefer the alignment that needs the least change of offset.
        let alignments = SKIPS
            .iter()
            .filter_map(|&skip| Some((skip, self.common_offset(skip)?)));
        if let Some((skip, offset_ns)) =
            alignments.min_by_key(|(_, offset)| offset.abs_diff(self.offset_ns))
        {
            self.offset_ns = offset_ns;
            return match skip {
                (0, 0) => Sighting::Both(hit, record),
                (_, 0) => Sighting::Probe(hit),
                _ => Sighting::Cupti(record),
            };
        }
        // Too few calls to tell, or more are missing further on: order holds unless time objects.
        if self
            .hits
            .iter()
            .take(LOOKAHEAD)
            .any(|later| self.fits(later, &record))
        {
            Sighting::Probe(hit)
        } else if self
            .records
            .iter()
            .take(LOOKAHEAD)
            .any(|later| self.fits(&hit, later))
        {
            Sighting::Cupti(record)
        } else if hit.class == record.class {
            Sighting::Both(hit, record)
        } else if record.end_ns - self.offset_ns < hit.time_ns {
            Sighting::Cupti(record)
        } else {
            Sighting::Probe(hit)
        }
    }

    /// The offset nearest to the present one at which, after `skip`, the next pairs all fit.
    fn common_offset(&self, skip: (usize, usize)) -> Option<i64> {
        let pairs = self
            .hits
            .iter()
            .skip(skip.0)
            .zip(self.records.iter().skip(skip.1));
        if pairs.len() < MIN_LOOKAHEAD {
            return None;
        }
        let (mut low, mut high) = (-MAX_SKEW_NS, MAX_SKEW_NS);
        for (hit, record) in pairs.take(LOOKAHEAD) {
            let offsets = offsets(hit, record);
            (low, high) = (low.max(*offsets.start()), high.min(*offsets.end()));
            if hit.class != record.class || low > high {
                return None;
            }
        }
        Some(self.offset_ns.clamp(low, high))
    }
}

/// The clock offsets at which `record` would end between `hit` and the thread's next event.
fn offsets(hit: &Hit, record: &Record) -> RangeInclusive<i64> {
    record.end_ns - hit.until_ns..=record.end_ns - hit.time_ns
}
