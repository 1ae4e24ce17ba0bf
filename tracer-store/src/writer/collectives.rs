//! The columns of `collectives`.

use arrow::array::ArrayRef;

use super::arrays::{ints, labels, optional_ints, signed};
use super::columns::{Row, Shared};
use super::ids::IdSpace;
use crate::Table;
use crate::rows::CollectiveRow;

impl Row for CollectiveRow {
    const TABLE: Table = Table::Collectives;

    fn time_ns(&self) -> i64 {
        self.start_ns
    }

    fn columns(rows: &[Self], _: u64, shared: &Shared) -> Vec<ArrayRef> {
        let owner = shared.owner();
        vec![
            labels(rows, |row| row.detail.operation),
            optional_ints(rows, |row| shared.step(row.step)),
            ints(rows, |row| row.start_ns),
            optional_ints(rows, |row| row.dur_ns),
            optional_ints(rows, |row| signed(row.detail.bytes?)),
            labels(rows, |row| row.backend),
            labels(rows, |row| row.status),
            optional_ints(rows, |row| row.detail.communicator),
            optional_ints(rows, |row| row.detail.group_size),
            optional_ints(rows, |row| row.detail.group_rank),
            optional_ints(rows, |row| row.detail.sequence),
            optional_ints(rows, |row| Some(shared.thread_id(row.called?.0))),
            optional_ints(rows, |row| Some(row.called?.1)),
            optional_ints(rows, |row| Some(IdSpace::Calls.id(owner, row.call?))),
            optional_ints(rows, |row| Some(IdSpace::Ops.id(owner, row.op?))),
            optional_ints(rows, |row| row.stream),
        ]
    }
}
