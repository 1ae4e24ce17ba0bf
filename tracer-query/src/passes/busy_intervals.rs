//! `busy_intervals`: for each device, the union of its kernels, copies and memsets, as intervals
//! that neither overlap nor touch.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::stats::Precision;
use datafusion::logical_expr::TableType;
use futures::stream::{self, StreamExt};
use tracer_store::Table;

use super::rows::{Layout, Rows};
use super::work::Work;
use crate::lazy_table::{LazyTable, OnlyRanks};
use crate::parts::{self, InStartOrder, Snapshot};

const BATCH_ROWS: usize = 8192;

const LAYOUT: Layout = Layout::table("busy_intervals", "device start_ns dur_ns");

/// It streams, as there may be an interval for each kernel.
pub(super) fn table(trace: &Snapshot) -> LazyTable {
    let trace = trace.clone();
    let rows = move |ranks: &OnlyRanks, _: &SchemaRef| {
        let work = [Table::Kernels, Table::Copies];
        let groups = parts::row_groups_of(&trace, &work, "start_ns", |it| ranks.has(it))?;
        let batches = parts::by_rank(groups)
            .into_iter()
            .flat_map(|(rank, groups)| {
                let (work, growing) = (InStartOrder::new(groups), BTreeMap::new());
                let mut sweep = Sweep {
                    rank,
                    work,
                    growing,
                };
                std::iter::from_fn(move || sweep.next_batch().transpose())
            });
        Ok(stream::iter(batches).boxed())
    };
    LazyTable {
        schema: LAYOUT.schema(),
        table_type: TableType::Base,
        expected_rows: Precision::Absent,
        rows: Arc::new(rows),
    }
}

/// Goes through one rank's work in order of start. Only a device's latest interval can still grow.
struct Sweep {
    rank: i32,
    work: InStartOrder<Work>,
    growing: BTreeMap<i64, Range<i64>>,
}

impl Sweep {
    fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let mut done = Vec::with_capacity(BATCH_ROWS);
        while done.len() < BATCH_ROWS {
            let Some((work, row)) = self.work.next_row()? else {
                done.extend(std::mem::take(&mut self.growing));
                break;
            };
            let device = work.devices.value(row);
            let Range { start, end } = work.times(row);
            if end <= start {
                continue;
            }
            let latest = self.growing.entry(device).or_insert(start..end);
            if start <= latest.end {
                latest.end = latest.end.max(end);
            } else {
                done.push((device, std::mem::replace(latest, start..end)));
            }
        }
        if done.is_empty() {
            return Ok(None);
        }
        let mut rows = Rows::new(&LAYOUT);
        for (device, busy) in done {
            rows.integers([device, busy.start, busy.end.saturating_sub(busy.start)]);
        }
        rows.finish(self.rank).map(Some)
    }
}
