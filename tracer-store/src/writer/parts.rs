//! One table's Parquet parts.

use std::path::{Path, PathBuf};
use std::{fs, io};

use parquet::errors::Result as ParquetResult;

use super::columns::{Row, Shared};
use super::encoding::Encoder;
use super::retention::Stored;
use crate::publish::publish;
use crate::{Error, Table};

/// How much memory the rows of one row group take before they are encoded.
const GROUP_BYTES: usize = 2 << 20;
/// About what a row takes on disk.
pub const ROW_BYTES: usize = 6;

/// A table that grows: each roll adds a part.
pub struct Parts<R> {
    rows: Vec<R>,
    /// The part so far. An error waits here for the next roll, so that adding a row cannot fail.
    part: Option<ParquetResult<Encoder>>,
    encoded_rows: u64,
    next_part: u64,
    /// The latest time of a row in `part`.
    latest_ns: i64,
}

impl<R> Default for Parts<R> {
    fn default() -> Self {
        Self {
            rows: Vec::new(),
            part: None,
            encoded_rows: 0,
            next_part: 0,
            latest_ns: 0,
        }
    }
}

impl<R: Row> Parts<R> {
    pub fn push(&mut self, row: R, shared: &Shared) {
        self.rows.push(row);
        if self.rows.len() >= GROUP_BYTES / size_of::<R>() {
            self.encode(shared);
        }
    }

    pub fn row_count(&self) -> u64 {
        self.encoded_rows + self.rows.len() as u64
    }

    /// The size of the part that the next roll will write, so far.
    pub fn part_bytes(&self) -> usize {
        self.part.iter().flatten().map(Encoder::len).sum()
    }

    /// About what the next roll will write.
    pub fn pending_bytes(&self) -> usize {
        self.part_bytes() + self.rows.len() * ROW_BYTES
    }

    /// Writes the rows since the last roll, if any.
    pub fn roll(&mut self, trace: &Path, shared: &Shared) -> Result<Option<Stored>, Error> {
        self.encode(shared);
        let Some(part) = self.part.take() else {
            return Ok(None);
        };
        let path = part_path(trace, R::TABLE, shared, self.next_part);
        self.next_part += 1;
        Ok(Some(Stored {
            latest_ns: std::mem::take(&mut self.latest_ns),
            bytes: write_part(&path, part)?,
            path,
        }))
    }

    /// Gives a table without rows one empty part, since other readers fail on a missing folder.
    pub fn seal(&self, trace: &Path, shared: &Shared) -> Result<u64, Error> {
        let path = part_path(trace, R::TABLE, shared, self.next_part);
        let files = path.parent().and_then(|folder| fs::read_dir(folder).ok());
        if files.is_some_and(|mut files| files.next().is_some()) {
            return Ok(0);
        }
        write_part(&path, Encoder::new(R::TABLE))
    }

    fn encode(&mut self, shared: &Shared) {
        if self.rows.is_empty() {
            return;
        }
        let part = self.part.take().unwrap_or_else(|| Encoder::new(R::TABLE));
        self.part = Some(add_rows(part, &self.rows, self.encoded_rows, shared));
        self.latest_ns = self
            .rows
            .iter()
            .map(R::time_ns)
            .fold(self.latest_ns, i64::max);
        self.encoded_rows += self.rows.len() as u64;
        self.rows.clear();
    }
}

/// A table of a few rows that change: its one part is replaced. That can trip a query that is
/// running, so it is done only when the rows differ.
pub struct Snapshot<R> {
    rows: Vec<R>,
    pub bytes: u64,
}

impl<R> Default for Snapshot<R> {
    fn default() -> Self {
        Self {
            rows: Vec::new(),
            bytes: 0,
        }
    }
}

impl<R: Row + PartialEq> Snapshot<R> {
    pub fn set(&mut self, rows: Vec<R>, trace: &Path, shared: &Shared) -> Result<(), Error> {
        if rows != self.rows {
            let part = add_rows(Encoder::new(R::TABLE), &rows, 0, shared);
            self.bytes = write_part(&part_path(trace, R::TABLE, shared, 0), part)?;
            self.rows = rows;
        }
        Ok(())
    }
}

fn add_rows<R: Row>(
    part: ParquetResult<Encoder>,
    rows: &[R],
    written: u64,
    shared: &Shared,
) -> ParquetResult<Encoder> {
    let mut part = part?;
    part.add(R::columns(rows, written, shared))?;
    Ok(part)
}

fn part_path(trace: &Path, table: Table, shared: &Shared, number: u64) -> PathBuf {
    let (table, rank, prefix) = (table.name(), shared.process.rank, shared.attempt.prefix());
    trace.join(format!("{table}/rank={rank}/{prefix}{number:06}.parquet"))
}

fn write_part(path: &Path, part: ParquetResult<Encoder>) -> Result<u64, Error> {
    let failed = |cause| Error::Write {
        path: path.to_owned(),
        cause,
    };
    let bytes = part.and_then(Encoder::finish);
    let bytes = bytes.map_err(|cause| failed(io::Error::other(cause)))?;
    // Not `create_dir_all`, which would bring back a trace that the user has removed.
    let folders: Vec<_> = path.ancestors().skip(1).take(2).collect();
    for folder in folders.into_iter().rev() {
        match fs::create_dir(folder) {
            Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => {
                return Err(failed(cause));
            }
            _ => {}
        }
    }
    publish(path, &bytes)?;
    Ok(bytes.len() as u64)
}
