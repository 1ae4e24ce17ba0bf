//! Runs a pass for the queries that read its tables, and keeps what it has made.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::{panic, thread};

use anyhow::{Context, Result};
use datafusion::arrow::array::RecordBatch;
use datafusion::common::stats::Precision;
use futures::channel::oneshot;
use futures::stream::{self, StreamExt, TryStreamExt};

use super::pace::Paces;
use super::pass::{JointPass, Pass};
use super::rank::Rank;
use crate::lazy_table::{Batches, LazyTable, OnlyRanks};
use crate::parts::Snapshot;

/// About what a pass holds for each row that it reads.
const BYTES_PER_ROW: usize = 24;
/// For the planner. Most tables are totals, and all are in memory already.
const EXPECTED_ROWS: usize = 1000;

#[derive(Clone, Copy)]
pub(super) enum Scope {
    EachRank(&'static Pass),
    AllRanks(&'static JointPass),
}

pub(super) struct Runner {
    pub(super) trace: Snapshot,
    pub(super) paces: Arc<Paces>,
    pub(super) scope: Scope,
    pub(super) threads: usize,
    pub(super) memory: usize,
    /// Held while a pass runs, if passes take turns.
    pub(super) turn: Option<Arc<Mutex<()>>>,
    /// For each rank that has been asked for, a batch of each of the pass's tables.
    pub(super) kept: Mutex<BTreeMap<i32, Vec<RecordBatch>>>,
}

impl Runner {
    pub(super) fn tables(self) -> impl Iterator<Item = (&'static str, LazyTable)> {
        let layouts = match self.scope {
            Scope::EachRank(pass) => pass.makes,
            Scope::AllRanks(pass) => pass.makes,
        };
        let runner = Arc::new(self);
        layouts.iter().enumerate().map(move |(index, layout)| {
            let runner = Arc::clone(&runner);
            let table = LazyTable {
                schema: layout.schema(),
                table_type: layout.table_type,
                expected_rows: Precision::Inexact(EXPECTED_ROWS),
                rows: Arc::new(move |ranks, _| Arc::clone(&runner).start(index, ranks.clone())),
            };
            (layout.name, table)
        })
    }

    /// The pass has a thread of its own, so that the query can end meanwhile. That drops the
    /// stream, and the pass then fails at its next row group.
    fn start(self: Arc<Self>, table: usize, ranks: OnlyRanks) -> Result<Batches> {
        let (waiting, (sender, receiver)) = (Arc::new(()), oneshot::channel());
        let trace = self.trace.while_kept(&waiting);
        let run = move || drop(sender.send(self.batches(&trace, table, &ranks)));
        thread::Builder::new().spawn(run)?;
        let made = stream::once(async move {
            let batches = receiver.await.context("an analysis crashed")??;
            drop(waiting);
            anyhow::Ok(stream::iter(batches).map(Ok))
        });
        Ok(made.try_flatten().boxed())
    }

    /// They may be of other ranks too.
    fn batches(
        &self,
        trace: &Snapshot,
        table: usize,
        wanted: &OnlyRanks,
    ) -> Result<Vec<RecordBatch>> {
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        let _turn = self.turn.as_ref().map(|it| it.lock());
        match self.scope {
            Scope::EachRank(pass) => {
                let is_due = |rank| !kept.contains_key(&rank) && wanted.has(rank);
                let ranks = Rank::all(trace, pass.reads, &is_due)?;
                kept.extend(ranks.iter().map(|it| it.rank).zip(self.run(pass, &ranks)?));
            }
            Scope::AllRanks(pass) if kept.is_empty() => {
                kept.extend((0..).zip((pass.run)(trace, &self.paces)?));
            }
            Scope::AllRanks(_) => {}
        }
        Ok(kept.values().map(|made| made[table].clone()).collect())
    }

    fn run(&self, pass: &Pass, ranks: &[Rank]) -> Result<Vec<Vec<RecordBatch>>> {
        let largest = ranks.iter().map(Rank::rows).max().unwrap_or(0);
        let workers = (self.memory / (largest * BYTES_PER_ROW + 1)).clamp(1, self.threads);
        let run = |ranks: &[Rank]| -> Result<Vec<_>> {
            ranks.iter().map(|it| (pass.run)(it, &self.paces)).collect()
        };
        thread::scope(|scope| {
            let chunks = ranks.chunks(ranks.len().div_ceil(workers).max(1));
            let running: Vec<_> = chunks.map(|it| scope.spawn(move || run(it))).collect();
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
