//! Gives the rows that are stored already another rank, or other step numbers.
//!
//! A process may be recorded for a while before it joins its process group, or before its steps
//! have been matched with those of the other ranks.

use std::fs::File;
use std::sync::Arc;
use std::{io, mem};

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{Int32Type, Int64Type};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::errors::Result as ParquetResult;

use super::attempt::Attempt;
use super::columns::Shared;
use super::encoding::Encoder;
use super::parts::{Snapshot, parse_path, part_path, rank_folder};
use super::{Writer, check_place, ids};
use crate::coverage::Coverage;
use crate::{Error, Table};

/// Where a process's rows belong in a trace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub rank: i32,
    pub attempt: Attempt,
}

const ID_COLUMNS: [&str; 7] = [
    "id",
    "parent_id",
    "op_id",
    "call_id",
    "site_id",
    "forward_id",
    "graph_op_id",
];

/// The difference between two labels.
struct Change {
    id_bits: i64,
    steps: i64,
    /// Those that the new rank has rows of.
    devices: Vec<u32>,
}

impl Writer {
    /// With `None`, the rows go aside, where no reader sees them.
    pub fn move_to(&mut self, place: Option<Place>, coverage: &Coverage) -> Result<(), Error> {
        if let Some(Place { rank, attempt }) = &place {
            check_place(*rank, attempt)?;
        }
        self.relabel(coverage, |shared| {
            shared.is_aside = place.is_none();
            if let Some(Place { rank, attempt }) = place {
                (shared.process.rank, shared.attempt) = (rank, attempt);
            }
        })
    }

    /// Adds `shift` to each step's own number. Those that then come before the first have none.
    pub fn shift_steps(&mut self, shift: i64, coverage: &Coverage) -> Result<(), Error> {
        match shift == self.shared.step_shift {
            true => Ok(()),
            false => self.relabel(coverage, |shared| shared.step_shift = shift),
        }
    }

    fn relabel(
        &mut self,
        coverage: &Coverage,
        edit: impl FnOnce(&mut Shared),
    ) -> Result<(), Error> {
        let progress = self.progress();
        if progress.bytes + progress.pending_bytes == 0 {
            edit(&mut self.shared);
            self.known_devices.extend(&self.shared.attempt.devices);
            return Ok(());
        }
        self.roll(coverage)?;
        let folders = Table::ALL.map(|table| rank_folder(table, &self.shared));
        let snapshots = [Table::Processes, Table::Sources].map(|it| part_path(it, &self.shared, 0));
        let (owner, first_step) = (self.shared.owner(), self.shared.first_step());
        edit(&mut self.shared);
        let change = Change {
            id_bits: ids::difference(owner, self.shared.owner()),
            steps: self.shared.first_step() - first_step,
            devices: self.shared.attempt.devices.clone(),
        };
        self.known_devices.extend(&change.devices);

        let mut moved = mem::take(&mut self.written).into_iter();
        let moved = moved.try_for_each(|path| self.rewrite(path, &change));
        self.note_failure(moved.as_ref().err());
        moved?;
        if snapshots[0] != part_path(Table::Processes, &self.shared, 0) {
            (self.processes, self.sources) = (Snapshot::default(), Snapshot::default());
            self.describe(coverage)?;
            snapshots.iter().try_for_each(|it| self.trace.remove(it))?;
            folders.iter().for_each(|it| self.trace.remove_if_empty(it));
        }
        Ok(())
    }

    fn rewrite(&mut self, old: String, change: &Change) -> Result<(), Error> {
        let failed = |cause| self.trace.cannot_write(&old, cause);
        let (table, number) = parse_path(&old).expect("the path is one of our own");
        let file = self.trace.file(&old).map_err(failed)?;
        let old_bytes = file.metadata().map_err(failed)?.len();
        let bytes = (change.of_part(table, file)).map_err(|it| failed(io::Error::other(it)))?;
        let new = part_path(table, &self.shared, number);
        self.trace.publish(&new, &bytes)?;
        if new != old {
            self.trace.remove(&old)?;
        }
        self.bytes = self.bytes - old_bytes + bytes.len() as u64;
        self.retention.replace(&old, &new, bytes.len() as u64);
        self.written.insert(new);
        Ok(())
    }
}

impl Change {
    fn of_part(&self, table: Table, file: File) -> ParquetResult<Vec<u8>> {
        let reader = ParquetRecordBatchReaderBuilder::try_new(file)?;
        let groups = reader.metadata().row_groups().iter();
        let rows = groups.map(|it| it.num_rows() as usize).max();
        let mut part = Encoder::new(table)?;
        for batch in reader.with_batch_size(rows.unwrap_or(1)).build()? {
            let batch = self.kept(table, batch?)?;
            let fields = batch.schema_ref().fields().iter();
            let columns = fields.zip(batch.columns());
            let columns = columns.map(|(field, column)| self.of_column(field.name(), column));
            part.add(columns.collect())?;
        }
        part.finish()
    }

    fn kept(&self, table: Table, batch: RecordBatch) -> ParquetResult<RecordBatch> {
        let is_kept = match table {
            Table::Steps => {
                let steps = batch["step"].as_primitive::<Int64Type>();
                BooleanArray::from_unary(steps, |it| it + self.steps >= 0)
            }
            Table::Devices => {
                let devices = batch["device"].as_primitive::<Int32Type>();
                BooleanArray::from_unary(devices, |it| !self.devices.contains(&(it as u32)))
            }
            _ => return Ok(batch),
        };
        Ok(filter_record_batch(&batch, &is_kept)?)
    }

    fn of_column(&self, name: &str, column: &ArrayRef) -> ArrayRef {
        let numbers = || column.as_primitive::<Int64Type>();
        if name == "step" {
            let shifted = |it| Some(it + self.steps).filter(|&it| it >= 0);
            Arc::new(numbers().unary_opt::<_, Int64Type>(shifted))
        } else if ID_COLUMNS.contains(&name) {
            Arc::new(numbers().unary::<_, Int64Type>(|it| it ^ self.id_bits))
        } else {
            Arc::clone(column)
        }
    }
}
