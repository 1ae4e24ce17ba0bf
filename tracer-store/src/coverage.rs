//! When the capture, and each of its sources, was recording.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::rows::{SourceRow, Tier};

/// The time of something that has not happened yet.
pub const NEVER: i64 = i64::MAX;

/// The notes of sources that are absent only because the job gave them nothing to record. Readers
/// know them by their stored text, so it never changes.
pub const NO_CUDA: &str = "the job has not used CUDA";
pub const NO_GPU: &str = "the job has not used a GPU";

/// Where events come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Ops,
    CudaCalls,
    Cupti,
    ThreadStates,
    /// These three fill `stalls`.
    Gc,
    Gil,
    FileIo,
    Stacks,
    /// The host's counters.
    Counters,
    /// The devices' counters.
    Nvml,
}

const SOURCES: usize = Source::ALL.len() + Source::SYSTEM.len();

impl Source {
    /// Those that every trace accounts for.
    pub const ALL: [Source; 3] = [Source::Ops, Source::CudaCalls, Source::Cupti];
    /// Those that a trace accounts for only if they were tried.
    pub const SYSTEM: [Source; 7] = [
        Source::ThreadStates,
        Source::Gc,
        Source::Gil,
        Source::FileIo,
        Source::Stacks,
        Source::Counters,
        Source::Nvml,
    ];
    /// Those of the system that are kept only while ops are.
    pub const WITH_OPS: [Source; 5] = [
        Source::ThreadStates,
        Source::Gc,
        Source::Gil,
        Source::FileIo,
        Source::Stacks,
    ];

    /// The `sources.source` column.
    pub fn name(self) -> &'static str {
        match self {
            Source::Ops => "ops",
            Source::CudaCalls => "cuda_calls",
            Source::Cupti => "cupti",
            Source::ThreadStates => "thread_states",
            Source::Gc => "gc",
            Source::Gil => "gil",
            Source::FileIo => "file_io",
            Source::Stacks => "stacks",
            Source::Counters => "counters",
            Source::Nvml => "nvml",
        }
    }
}

/// The capture's window, and the intervals in which each source was live.
#[derive(Clone, Debug)]
pub struct Coverage {
    pub window: Range<i64>,
    live: [Vec<Range<i64>>; SOURCES],
    notes: [Vec<String>; SOURCES],
    /// What served [`Source::Ops`], each from the time given.
    tiers: Vec<(i64, Tier)>,
    /// The times of which each source's rows are kept, if not all.
    selected: [Option<Vec<Range<i64>>>; SOURCES],
    /// By the start of an interval of CUPTI: when the device had done the work from before it.
    pub drained: BTreeMap<i64, i64>,
}

impl Default for Coverage {
    fn default() -> Self {
        Self {
            window: NEVER..NEVER,
            live: Default::default(),
            notes: Default::default(),
            tiers: Vec::new(),
            selected: Default::default(),
            drained: BTreeMap::new(),
        }
    }
}

impl Coverage {
    /// Opens the window. Only the first call counts.
    pub fn begin(&mut self, time_ns: i64) {
        if self.window.start == NEVER {
            self.window.start = time_ns.min(self.window.end);
        }
    }

    /// Closes the window. Only the first call counts.
    pub fn end(&mut self, time_ns: i64) {
        if self.window.end == NEVER {
            self.window.end = self.start_ns().map_or(time_ns, |start| start.max(time_ns));
        }
    }

    pub fn start_ns(&self) -> Option<i64> {
        happened(self.window.start)
    }

    pub fn end_ns(&self) -> Option<i64> {
        happened(self.window.end)
    }

    pub fn source_live(&mut self, source: Source, time_ns: i64) {
        let live = &mut self.live[source as usize];
        if live.last().is_none_or(|last| last.end != NEVER) {
            let start_ns = live.last().map_or(time_ns, |last| time_ns.max(last.start));
            live.push(start_ns..NEVER);
        }
    }

    pub fn source_ended(&mut self, source: Source, time_ns: i64) {
        if let Some(last) = self.live[source as usize].last_mut() {
            last.end = last.end.min(time_ns);
        }
    }

    pub fn served_by(&mut self, tier: Tier, time_ns: i64) {
        if self.tiers.last().is_none_or(|last| last.1 != tier) {
            self.tiers.push((time_ns, tier));
        }
    }

    fn tier_at(&self, time_ns: i64) -> Option<Tier> {
        let begun = self.tiers.iter().rfind(|it| it.0 <= time_ns);
        begun.or(self.tiers.first()).map(|it| it.1)
    }

    pub fn source_note(&mut self, source: Source, note: &str) {
        let notes = &mut self.notes[source as usize];
        if !notes.iter().any(|known| known == note) {
            notes.push(note.to_owned());
        }
    }

    /// Whether `source` was live all the way from `start_ns` to `end_ns`.
    pub fn covers(&self, source: Source, start_ns: i64, end_ns: i64) -> bool {
        self.latest(source, start_ns)
            .is_some_and(|live| end_ns <= live.end)
    }

    /// If `source` was live at `time_ns`, since when. One that was never announced always was.
    pub fn live_since(&self, source: Source, time_ns: i64) -> Option<i64> {
        match self.latest(source, time_ns) {
            Some(live) => (time_ns <= live.end).then_some(live.start),
            None => self.intervals(source).is_empty().then_some(0),
        }
    }

    pub fn intervals(&self, source: Source) -> &[Range<i64>] {
        &self.live[source as usize]
    }

    /// The intervals in which all that happened was seen.
    pub fn watched(&self, source: Source) -> impl Iterator<Item = Range<i64>> {
        self.intervals(source).iter().map(move |live| {
            let drained = self.drained.get(&live.start);
            let drained = drained.filter(|_| source == Source::Cupti);
            *drained.unwrap_or(&live.start)..live.end
        })
    }

    /// Limits the rows of `source` to `times`, which are in order and apart.
    pub fn select(&mut self, source: Source, times: Vec<Range<i64>>) {
        self.selected[source as usize] = Some(times);
    }

    /// The last interval to have begun by `time_ns`.
    fn latest(&self, source: Source, time_ns: i64) -> Option<&Range<i64>> {
        let live = self.intervals(source);
        live[..live.partition_point(|live| live.start <= time_ns)].last()
    }

    /// The part of the window from `source`'s first start to its last end.
    pub fn extent(&self, source: Source) -> Range<i64> {
        match &self.live[source as usize][..] {
            [] => self.window.clone(),
            live => self.clip(&(live[0].start..live[live.len() - 1].end)),
        }
    }

    /// The `sources` table: a row for each interval within the window, or one without times.
    pub fn rows(&self) -> Vec<SourceRow> {
        let mut rows = Vec::new();
        let was_tried =
            |&it: &Source| !(self.intervals(it).is_empty() && self.notes[it as usize].is_empty());
        for source in Source::ALL
            .into_iter()
            .chain(Source::SYSTEM.into_iter().filter(was_tried))
        {
            let notes = &self.notes[source as usize];
            let row = |start_ns: Option<i64>, end_ns| SourceRow {
                source: source.name(),
                start_ns,
                end_ns,
                note: (!notes.is_empty()).then(|| notes.join("; ")),
                tier: (self.tier_at(start_ns.unwrap_or(NEVER))).filter(|_| source == Source::Ops),
            };
            let before = rows.len();
            let selected = self.selected[source as usize].as_deref();
            let selected = selected.unwrap_or(std::slice::from_ref(&self.window));
            let clipped = self.watched(source).flat_map(|live| {
                let first = selected.partition_point(|times| times.end <= live.start);
                let met = selected[first..]
                    .iter()
                    .take_while(move |times| times.start < live.end);
                met.map(move |times| {
                    self.clip(&(live.start.max(times.start)..live.end.min(times.end)))
                })
            });
            rows.extend(
                clipped
                    .filter(|live| !live.is_empty())
                    .map(|live| row(Some(live.start), happened(live.end))),
            );
            if rows.len() == before {
                rows.push(row(None, None));
            }
        }
        rows
    }

    fn clip(&self, interval: &Range<i64>) -> Range<i64> {
        interval.start.max(self.window.start)..interval.end.min(self.window.end)
    }
}

fn happened(time_ns: i64) -> Option<i64> {
    (time_ns != NEVER).then_some(time_ns)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_hold_each_interval_within_the_window_and_each_note_once() {
        let mut coverage = Coverage::default();
        coverage.source_live(Source::Ops, 5);
        coverage.begin(10);
        coverage.source_live(Source::Cupti, 20);
        coverage.source_ended(Source::Cupti, 30);
        coverage.source_live(Source::Cupti, 40);
        for note in ["no libcuda", "no libcudart", "no libcuda"] {
            coverage.source_note(Source::CudaCalls, note);
        }
        assert_eq!(coverage.rows()[0].end_ns, None);
        coverage.end(50);

        let rows = coverage.rows();
        let times: Vec<_> = rows
            .iter()
            .map(|row| (row.source, row.start_ns, row.end_ns))
            .collect();
        assert_eq!(
            times,
            [
                ("ops", Some(10), Some(50)),
                ("cuda_calls", None, None),
                ("cupti", Some(20), Some(30)),
                ("cupti", Some(40), Some(50)),
            ]
        );
        assert_eq!(rows[1].note.as_deref(), Some("no libcuda; no libcudart"));
    }
}
