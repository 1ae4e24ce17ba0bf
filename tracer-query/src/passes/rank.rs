//! One rank's stored rows, as a pass sees them.

use std::collections::BTreeMap;

use anyhow::Result;
use tracer_store::rows::{Label, StepPhase};
use tracer_store::{Source, Table};

use super::intervals::{Span, Union};
use crate::parts::{self, Columns, RowGroup, Snapshot, Text, known};

/// Holds every time of a trace.
pub(super) const EVER: Span = 0..i64::MAX;

pub(super) struct Rank {
    pub(super) rank: i32,
    pub(super) groups: Vec<RowGroup>,
}

#[derive(Default)]
pub(super) struct Step {
    pub(super) step: i64,
    pub(super) span: Span,
    /// How long the host took, which `span` may exceed.
    pub(super) host_ns: i64,
    pub(super) probed: bool,
    /// Of a request, which ends with its own work, and may overlap those of other threads.
    pub(super) tid: Option<i64>,
    pub(super) phase: Option<StepPhase>,
}

impl Rank {
    fn new(rank: i32) -> Self {
        let groups = Vec::new();
        Self { rank, groups }
    }

    /// The `wanted` ranks that have rows in `tables`, each of which is listed by the column beside it.
    pub(super) fn all(
        trace: &Snapshot,
        tables: &[(Table, &str)],
        wanted: &dyn Fn(i32) -> bool,
    ) -> Result<Vec<Self>> {
        let mut ranks = BTreeMap::new();
        for &(table, key) in tables {
            for (rank, groups) in
                parts::by_rank(parts::row_groups_of(trace, &[table], key, wanted)?)
            {
                let all = ranks.entry(rank).or_insert_with(|| Self::new(rank));
                all.groups.extend(groups);
            }
        }
        Ok(ranks.into_values().collect())
    }

    pub(super) fn one(trace: &Snapshot, rank: i32, tables: &[(Table, &str)]) -> Result<Self> {
        let found = Self::all(trace, tables, &|it| it == rank)?.pop();
        Ok(found.unwrap_or(Self::new(rank)))
    }

    pub(super) fn rows(&self) -> usize {
        self.groups.iter().map(|group| group.rows as usize).sum()
    }

    pub(super) fn groups(&self, table: Table) -> impl Iterator<Item = &RowGroup> {
        self.groups.iter().filter(move |it| it.table == table)
    }

    /// The groups of kernels and copies.
    pub(super) fn work(&self) -> impl Iterator<Item = &RowGroup> {
        self.groups(Table::Kernels)
            .chain(self.groups(Table::Copies))
    }

    /// When the devices were watched, and the same up to the latest work if the capture has not
    /// ended, as later work may then be missing rather than absent. Work is listed by `start_ns`.
    pub(super) fn device_coverage(&self) -> Result<(Vec<Span>, Vec<Span>)> {
        let mut watched = self.coverage(Source::Cupti)?;
        if watched.is_empty() {
            watched.push(EVER);
        }
        let latest = self.work().map(|it| *it.keys.end()).max().unwrap_or(0);
        let mut settled = watched.clone();
        settled.retain_mut(|it| {
            if it.end == EVER.end {
                it.end = latest;
            }
            it.start < it.end
        });
        Ok((watched, settled))
    }

    /// Hands `take` the columns `names` of each of the table's row groups.
    pub(super) fn scan(
        &self,
        table: Table,
        names: &[&str],
        mut take: impl FnMut(&Columns),
    ) -> Result<()> {
        for group in self.groups(table) {
            take(&group.read(names)?);
        }
        Ok(())
    }

    /// With the host's times.
    pub(super) fn steps(&self) -> Result<Vec<Step>> {
        const NAMES: [&str; 5] = ["step", "start_ns", "dur_ns", "probed", "tid"];
        let mut all = Vec::new();
        self.scan(
            Table::Steps,
            &[&NAMES[..], &["phase"]].concat(),
            |columns| {
                let [steps, starts, durations, probed, tids] =
                    NAMES.map(|name| columns.integers(name));
                let phases = columns.text("phase");
                all.extend((0..columns.len()).map(|row| Step {
                    step: steps.value(row),
                    span: span(starts.value(row), durations.value(row)),
                    host_ns: durations.value(row),
                    probed: probed.value(row) != 0,
                    tid: known(&tids, row),
                    phase: StepPhase::from_text(phases.get(row)),
                }));
            },
        )?;
        Ok(all)
    }

    /// As [`Self::steps`], in order of start.
    pub(super) fn steps_in_order(&self) -> Result<Vec<Step>> {
        let mut steps = self.steps()?;
        steps.sort_by_key(|it| it.span.start);
        Ok(steps)
    }

    /// Whether another profiler recorded it.
    pub(super) fn is_imported(&self) -> Result<bool> {
        let mut is_imported = false;
        self.scan(Table::Processes, &["tool"], |it| {
            let tools = it.text("tool");
            is_imported |= (0..it.len()).any(|row| !matches!(tools.get(row), "systrace" | ""));
        })?;
        Ok(is_imported)
    }

    /// When `source` was recording, in order. An end that has not come is `i64::MAX`.
    pub(super) fn coverage(&self, source: Source) -> Result<Vec<Span>> {
        let mut covered = Union::default();
        self.scan(Table::Sources, &["source", "start_ns", "end_ns"], |it| {
            let (starts, ends) = (it.integers("start_ns"), it.integers("end_ns"));
            let sources = it.text("source");
            for row in (0..it.len()).filter(|&row| sources.get(row) == source.name()) {
                if let Some(start) = known(&starts, row) {
                    covered.add(start..known(&ends, row).unwrap_or(i64::MAX));
                }
            }
        })?;
        Ok(covered.finish())
    }
}

#[inline]
pub(super) fn span(start: i64, duration: i64) -> Span {
    start..start.saturating_add(duration)
}

/// What each distinct string of a column stands for, by its key.
pub(super) fn labels<L: Label>(column: &Text) -> Vec<Option<L>> {
    column
        .distinct
        .iter()
        .map(|text| L::from_text(text?))
        .collect()
}
