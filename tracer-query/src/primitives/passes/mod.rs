//! Tables that are worked out by a pass over each rank's parts.
//!
//! In SQL these would be joins and windows over whole tables. A pass runs when a query first reads
//! one of its tables, and its results are kept for as long as the engine.

mod device;
pub(crate) mod flames;
mod host;
mod host_times;
mod idle;
mod ids;
mod intervals;
mod kernel_groups;
mod memory;
mod names;
mod op_tree;
mod rank;
mod rows;
mod sites;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::{panic, thread};

use anyhow::Result;
use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use tracer_store::Table;

use self::rank::Rank;
use self::rows::Layout;
use super::external;
use crate::parts;

/// About what a pass holds for each row that it reads.
const BYTES_PER_ROW: usize = 24;

#[derive(Debug)]
struct Pass {
    /// Each table, and the column that its row groups are listed by.
    reads: &'static [(Table, &'static str)],
    makes: &'static [Layout],
    /// Gives a batch for each of `makes`.
    run: fn(&Rank) -> Result<Vec<RecordBatch>>,
}

/// Ranks are worked on by up to `threads` at once, as far as `memory` has room for them.
pub(super) fn tables(
    trace: &Path,
    threads: usize,
    memory: usize,
) -> Vec<(&'static str, Arc<dyn TableProvider>)> {
    let mut tables = Vec::<(_, Arc<dyn TableProvider>)>::new();
    for pass in [
        &device::PASS,
        &host::PASS,
        &memory::PASS,
        &idle::PIECES,
        &idle::TOTALS,
        &sites::PASS,
    ] {
        let results = Arc::new(Results {
            trace: trace.to_owned(),
            pass,
            threads,
            memory,
            by_rank: Mutex::default(),
        });
        for (index, layout) in pass.makes.iter().enumerate() {
            let results = Arc::clone(&results);
            tables.push((layout.name, Arc::new(Computed { results, index })));
        }
    }
    tables
}

#[derive(Debug)]
struct Results {
    trace: PathBuf,
    pass: &'static Pass,
    threads: usize,
    memory: usize,
    by_rank: Mutex<Option<Vec<Vec<RecordBatch>>>>,
}

impl Results {
    fn table(&self, index: usize) -> Result<Vec<RecordBatch>> {
        let mut kept = self.by_rank.lock().unwrap_or_else(PoisonError::into_inner);
        let by_rank = match &mut *kept {
            Some(by_rank) => by_rank,
            None => kept.insert(self.compute()?),
        };
        Ok(by_rank.iter().map(|made| made[index].clone()).collect())
    }

    fn compute(&self) -> Result<Vec<Vec<RecordBatch>>> {
        let mut ranks = BTreeMap::new();
        for &(table, key) in self.pass.reads {
            for (rank, groups) in parts::by_rank(parts::row_groups(&self.trace, &[table], key)?) {
                let all = ranks.entry(rank).or_insert_with(|| Rank::new(rank));
                all.groups.extend(groups);
            }
        }
        let ranks: Vec<Rank> = ranks.into_values().collect();
        let largest = ranks.iter().map(Rank::rows).max().unwrap_or(0);
        let workers = (self.memory / (largest * BYTES_PER_ROW + 1)).clamp(1, self.threads);
        let run = |ranks: &[Rank]| ranks.iter().map(self.pass.run).collect::<Result<Vec<_>>>();
        thread::scope(|scope| {
            let shares = ranks.chunks(ranks.len().div_ceil(workers).max(1));
            let running: Vec<_> = shares.map(|it| scope.spawn(move || run(it))).collect();
            let mut by_rank = Vec::new();
            for worker in running {
                by_rank.extend(
                    worker
                        .join()
                        .unwrap_or_else(|it| panic::resume_unwind(it))?,
                );
            }
            Ok(by_rank)
        })
    }
}

#[derive(Debug)]
struct Computed {
    results: Arc<Results>,
    index: usize,
}

#[async_trait]
impl TableProvider for Computed {
    fn schema(&self) -> SchemaRef {
        self.results.pass.makes[self.index].schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    // Planning runs on the caller's thread, so a pass blocks none of the engine's own.
    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        let batches = self.results.table(self.index).map_err(external)?;
        Ok(MemorySourceConfig::try_new_exec(
            &[batches],
            self.schema(),
            projection.cloned(),
        )?)
    }
}
