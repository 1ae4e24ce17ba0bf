//! Chooses the parts that a trace of limited length or size gives up.

use std::collections::BTreeSet;
use std::time::Duration;

use super::columns::WindowRow;
use crate::rows::SourceRow;

const NOTE: &str = "the capture's earlier part was dropped, as --keep asks";
/// Room for the empty parts and the longer notes that may follow the last drop.
const SPARE_BYTES: u64 = 16 << 10;

/// A part on disk.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Stored {
    /// The time of its latest row, or zero in a table that is never cut.
    pub latest_ns: i64,
    /// Within the trace.
    pub path: String,
    pub bytes: u64,
}

#[derive(Default)]
pub struct Retention {
    /// In nanoseconds and in bytes.
    limits: Option<(i64, u64)>,
    parts: BTreeSet<Stored>,
    /// No row from this time on has been dropped.
    pub whole_from_ns: Option<i64>,
    /// No row from this time on is dropped for its age.
    pub held_from_ns: Option<i64>,
}

impl Retention {
    pub fn limit(&mut self, duration: Duration, max_bytes: u64) {
        let duration_ns = duration.as_nanos().try_into().unwrap_or(i64::MAX);
        self.limits = Some((duration_ns, max_bytes.saturating_sub(SPARE_BYTES)));
    }

    pub fn max_bytes(&self) -> Option<u64> {
        self.limits.map(|it| it.1)
    }

    /// Those that may be dropped, the oldest first.
    pub fn parts(&self) -> impl Iterator<Item = &Stored> {
        self.parts.iter()
    }

    pub fn add(&mut self, part: Stored) {
        if self.limits.is_some() && part.latest_ns > 0 {
            self.parts.insert(part);
        }
    }

    pub fn replace(&mut self, old: &str, new: &str, bytes: u64) {
        let found = self.parts.extract_if(.., |it| it.path == old).next();
        let path = new.to_owned();
        self.parts
            .extend(found.map(|it| Stored { path, bytes, ..it }));
    }

    /// The parts that must go from a trace of `bytes`. Age counts from the latest row.
    pub fn take_old(&mut self, mut bytes: u64) -> Vec<Stored> {
        let mut old = Vec::new();
        let (Some((duration_ns, max_bytes)), Some(newest)) = (self.limits, self.parts.last())
        else {
            return old;
        };
        let cutoff_ns = (newest.latest_ns - duration_ns).min(self.held_from_ns.unwrap_or(i64::MAX));
        while let Some(oldest) = self.parts.first()
            && (oldest.latest_ns < cutoff_ns || bytes > max_bytes)
        {
            bytes -= oldest.bytes;
            self.whole_from_ns = self.whole_from_ns.max(Some(oldest.latest_ns + 1));
            old.extend(self.parts.pop_first());
        }
        old
    }

    /// Cuts what the trace says that it covers down to what it still holds.
    pub fn clip(
        &self,
        mut window: WindowRow,
        sources: Vec<SourceRow>,
    ) -> (WindowRow, Vec<SourceRow>) {
        let Some(from_ns) = self.whole_from_ns else {
            return (window, sources);
        };
        let from_ns = from_ns.min(window.end_ns.unwrap_or(from_ns));
        window.start_ns = window.start_ns.map(|start_ns| start_ns.max(from_ns));
        let mut rows = Vec::new();
        for intervals in sources.chunk_by(|a, b| a.source == b.source) {
            let first = &intervals[0];
            let note = match (first.start_ns, &first.note) {
                (None, note) => note.clone(),
                (_, None) => Some(NOTE.to_owned()),
                (_, Some(note)) => Some(format!("{note}; {NOTE}")),
            };
            let row = |start_ns, end_ns, tier| SourceRow {
                source: first.source,
                start_ns,
                end_ns,
                note: note.clone(),
                tier,
            };
            let before = rows.len();
            rows.extend(intervals.iter().filter_map(|interval| {
                let start_ns = interval.start_ns?.max(from_ns);
                let remains = interval.end_ns.is_none_or(|end_ns| start_ns < end_ns);
                remains.then(|| row(Some(start_ns), interval.end_ns, interval.tier))
            }));
            if rows.len() == before {
                rows.push(row(None, None, first.tier));
            }
        }
        (window, rows)
    }
}
