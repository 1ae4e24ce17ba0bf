//! Turns the ids of a rank's table into places in an array, in the same order.

use anyhow::{Result, ensure};
use tracer_store::Table;

use super::intervals::{Span, Union};
use super::rank::{Rank, span};

pub(super) struct Ids {
    /// Runs of ids, in order, each with the place of its first.
    runs: Vec<(Span, usize)>,
    pub(super) len: usize,
}

impl Ids {
    pub(super) fn of(rank: &Rank, table: Table) -> Result<Self> {
        let (mut ranges, mut rows) = (Union::default(), 0);
        for group in rank.groups(table) {
            ranges.add(*group.ids.start()..group.ids.end().saturating_add(1));
            rows += group.rows as u64;
        }
        let mut runs = ranges.finish();
        // Ids are mostly consecutive, and then the footers tell enough.
        let width: u64 = runs.iter().map(|run| run.end.abs_diff(run.start)).sum();
        if width > rows + rows / 2 {
            let mut present = Union::default();
            rank.scan(table, &["id"], |columns| {
                for &id in columns.integers("id").values() {
                    present.add(span(id, 1));
                }
            })?;
            runs = present.finish();
        }
        let mut len = 0;
        let runs = runs.into_iter().map(|run| {
            let first = len;
            len += run.end.abs_diff(run.start) as usize;
            (run, first)
        });
        let runs = runs.collect();
        ensure!(
            len < u32::MAX as usize,
            "rank {} has too many {} to analyse; capture fewer steps",
            rank.rank,
            table.name()
        );
        Ok(Self { runs, len })
    }

    /// A place may belong to an id that no row has.
    #[inline]
    pub(super) fn place(&self, id: i64) -> Option<usize> {
        let (run, first) = match &self.runs[..] {
            [only] => only,
            runs => runs.get(runs.partition_point(|(run, _)| run.end <= id))?,
        };
        (run.start <= id && id < run.end).then(|| first + id.abs_diff(run.start) as usize)
    }
}
