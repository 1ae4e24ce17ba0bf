//! Saves a stretch of a trace that `--keep` will drop, as a trace of its own inside it.
//!
//! Its parts are hard links, so saving costs the job's machine next to nothing.

use std::collections::VecDeque;
use std::ops::Range;

use rustc_hash::FxHashSet;

use super::Writer;
use super::columns::Row;
use super::encoding::Encoder;
use super::parts::{add_rows, parse_path, part_path};
use crate::coverage::Coverage;
use crate::manifest::{self, Manifest};
use crate::rows::StepRow;
use crate::{Error, Table};

/// The folder, within a trace, that holds them.
pub const SAVED: &str = "saved";
const MAX_WINDOWS: usize = 10;
const MAX_STEPS: usize = 1 << 16;

#[derive(Default)]
pub struct Saved {
    /// The latest, in order.
    steps: VecDeque<StepRow>,
    windows: Vec<Window>,
}

struct Window {
    folder: String,
    files: Vec<String>,
    bytes: u64,
    weight: i64,
}

impl Saved {
    pub fn note(&mut self, step: StepRow) {
        if self.steps.len() == MAX_STEPS {
            self.steps.pop_front();
        }
        self.steps.push_back(step);
    }

    pub fn bytes(&self) -> u64 {
        self.windows.iter().map(|it| it.bytes).sum()
    }
}

impl Writer {
    /// The latest steps that it has been given, if it keeps only the latest part.
    pub fn latest_steps(&self) -> &VecDeque<StepRow> {
        &self.saved.steps
    }

    /// The number under which a step is stored.
    pub fn step_number(&self, step: u32) -> Option<i64> {
        self.shared.step(Some(step))
    }

    /// Keeps the rows from a time on, however old they get.
    pub fn hold_from(&mut self, time_ns: Option<i64>) {
        self.retention.held_from_ns = time_ns;
    }

    /// Saves what is on disk of `times`. Windows take up to half of the trace's room. Returns the
    /// folders of those that gave way, or `None` if this one alone is too large.
    pub fn save(
        &mut self,
        name: &str,
        (times, weight): (Range<i64>, i64),
        coverage: &Coverage,
    ) -> Result<Option<Vec<String>>, Error> {
        let start_ns = times.start.max(self.retention.whole_from_ns.unwrap_or(0));
        let (early, own): (Vec<_>, Vec<_>) =
            (self.retention.parts()).partition(|it| it.latest_ns < start_ns);
        let early: FxHashSet<_> = early.into_iter().map(|it| &it.path).collect();
        let is_linked = |path: &&String| {
            !early.contains(path) && parse_path(path).is_some_and(|it| it.0 != Table::Steps)
        };
        let files = self.written.iter().filter(is_linked).cloned().collect();
        let mut window = Window {
            folder: format!("{SAVED}/{name}"),
            files,
            bytes: own.iter().map(|it| it.bytes).sum(),
            weight,
        };
        let Some(removed) = self.make_room(&window) else {
            return Ok(None);
        };
        let mut coverage = coverage.clone();
        coverage.window = coverage.window.start.max(start_ns)..coverage.window.end.min(times.end);
        let filled = self.fill(&mut window, &coverage);
        match filled {
            Ok(()) => self.saved.windows.push(window),
            Err(_) => self.remove(&window),
        }
        filled.map(|()| Some(removed))
    }

    fn make_room(&mut self, new: &Window) -> Option<Vec<String>> {
        let room = (self.retention.max_bytes()? / 2).checked_sub(new.bytes)?;
        let mut removed = Vec::new();
        while self.saved.windows.len() >= MAX_WINDOWS || self.saved.bytes() > room {
            let weights: Vec<_> = self
                .saved
                .windows
                .iter()
                .chain([new])
                .map(|it| it.weight)
                .collect();
            let old = self.saved.windows.remove(most_common(&weights));
            self.remove(&old);
            removed.push(old.folder);
        }
        Some(removed)
    }

    fn fill(&self, window: &mut Window, coverage: &Coverage) -> Result<(), Error> {
        for path in &window.files {
            let to = format!("{}/{path}", window.folder);
            (self.trace.link(path, &to)).map_err(|cause| self.trace.cannot_write(&to, cause))?;
        }
        let Range { start, end } = coverage.window;
        let is_whole = |it: &StepRow| start <= it.start_ns && it.start_ns + it.dur_ns <= end;
        let steps: Vec<_> = self.saved.steps.iter().copied().filter(is_whole).collect();
        self.add_part(window, Table::Steps, &steps)?;
        self.add_part(window, Table::Sources, &coverage.rows())?;
        self.add_part(window, Table::Processes, &[self.window(coverage)])?;
        // Other readers fail on a missing folder.
        for table in Table::ALL {
            let has = |path: &String| parse_path(path).is_some_and(|it| it.0 == table);
            if !window.files.iter().any(has) {
                self.add_part::<StepRow>(window, table, &[])?;
            }
        }
        let path = format!("{}/{}", window.folder, manifest::FILE);
        self.trace.publish(&path, &Manifest::new(true).json())
    }

    fn add_part<R: Row>(&self, window: &mut Window, table: Table, rows: &[R]) -> Result<(), Error> {
        let path = part_path(table, &self.shared, 0);
        let to = format!("{}/{path}", window.folder);
        let part = match rows {
            [] => Encoder::new(table),
            _ => add_rows(Encoder::new(table), rows, 0, &self.shared),
        };
        let failed = |cause| self.trace.cannot_write(&to, std::io::Error::other(cause));
        let bytes = part.and_then(Encoder::finish).map_err(failed)?;
        window.files.push(path);
        self.trace.publish(&to, &bytes)
    }

    /// Other ranks may have saved theirs in the same folder. What cannot be removed does no harm.
    fn remove(&self, Window { folder, files, .. }: &Window) {
        for file in files {
            let path = format!("{folder}/{file}");
            let _ = self.trace.remove(&path);
            for (end, _) in path.rmatch_indices('/').take(2) {
                self.trace.remove_if_empty(&path[..end]);
            }
        }
        if self
            .trace
            .names(folder)
            .iter()
            .all(|it| it == manifest::FILE)
        {
            let _ = self.trace.remove(&format!("{folder}/{}", manifest::FILE));
            self.trace.remove_if_empty(folder);
        }
    }
}

/// Which of all but the last is most like a later one. So neither routine pauses nor small hiccups
/// crowd a rare stall out. The greatest weight gives way only if there is no other.
fn most_common(weights: &[i64]) -> usize {
    let distance = |place: &usize| {
        let own = weights[*place];
        let ratios = weights[place + 1..]
            .iter()
            .map(|&it| it.max(own) as f64 / it.min(own).max(1) as f64);
        if own == i64::MAX {
            f64::INFINITY
        } else {
            ratios.fold(f64::MAX, f64::min)
        }
    };
    (0..weights.len() - 1)
        .min_by(|a, b| distance(a).total_cmp(&distance(b)))
        .unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rare_stall_outlasts_routine_pauses_and_hiccups() {
        for seed in 0..20 {
            let (mut random, mut kept) = (fastrand::Rng::with_seed(seed), vec![i64::MAX, 2000]);
            for _ in 0..500 {
                kept.push(if random.bool() {
                    random.i64(50..90)
                } else {
                    random.i64(50_000..70_000)
                });
                if kept.len() > MAX_WINDOWS {
                    kept.remove(most_common(&kept));
                }
            }
            assert_eq!(kept[..2], [i64::MAX, 2000]);
        }
    }
}
