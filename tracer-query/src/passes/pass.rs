//! What a pass reads and makes.

use anyhow::Result;
use datafusion::arrow::array::RecordBatch;
use tracer_store::Table;

use super::pace::Paces;
use super::rank::Rank;
use super::rows::Layout;
use crate::parts::Snapshot;

/// Works on one rank at a time.
#[derive(Debug)]
pub(super) struct Pass {
    /// Each table, and the column that its row groups are listed by.
    pub(super) reads: &'static [(Table, &'static str)],
    pub(super) makes: &'static [Layout],
    /// Gives a batch for each of `makes`.
    pub(super) run: fn(&Rank, &Paces) -> Result<Vec<RecordBatch>>,
}

/// Works on all ranks at once, and gives a batch of each of `makes` for each rank.
#[derive(Debug)]
pub(super) struct JointPass {
    pub(super) makes: &'static [Layout],
    pub(super) run: fn(&Snapshot, &Paces) -> Result<Vec<Vec<RecordBatch>>>,
}
