//! One table's Parquet parts.

use std::io;

use parquet::errors::Result as ParquetResult;

use super::columns::{Row, Shared};
use super::encoding::Encoder;
use super::retention::Stored;
use crate::{Error, Folder, Table};

/// How much memory the rows of one row group take before they are encoded.
const GROUP_BYTES: usize = 2 << 20;
/// The folder for the parts of processes that are not known to be ranks.
pub const ASIDE: &str = ".aside";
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
        if self.rows.len() >= GROUP_BYTES / R::BYTES {
            self.encode(shared);
        }
    }

    pub fn row_count(&self) -> u64 {
        self.encoded_rows + self.rows.len() as u64
    }

    pub fn successor(&self) -> Self {
        let has_rows = self.part.is_some() || !self.rows.is_empty();
        Self {
            encoded_rows: self.row_count(),
            next_part: self.next_part + u64::from(has_rows),
            ..Self::default()
        }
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

/// A part that has yet to be written.
pub struct Encoded {
    /// Within the trace.
    pub path: String,
    bytes: ParquetResult<Vec<u8>>,
    latest_ns: i64,
}

impl Encoded {
    fn new(path: String, part: ParquetResult<Encoder>, latest_ns: i64) -> Self {
        let bytes = part.and_then(Encoder::finish);
        Self {
            path,
            bytes,
            latest_ns,
        }
    }

    pub fn bytes(&self, trace: &Folder) -> Result<&[u8], Error> {
        let failed =
            |cause: &_| trace.cannot_write(&self.path, io::Error::other(format!("{cause}")));
        self.bytes.as_deref().map_err(failed)
    }

    pub fn write(self, trace: &Folder) -> Result<Stored, Error> {
        let bytes = self.bytes(trace)?;
        trace.publish(&self.path, bytes)?;
        Ok(Stored {
            latest_ns: self.latest_ns,
            bytes: bytes.len() as u64,
            path: self.path,
        })
    }
}

/// What a table does whatever its rows are.
pub trait Growing {
    /// The size of the part that the next roll will write, so far.
    fn part_bytes(&self) -> usize;
    /// About what the next roll will write.
    fn pending_bytes(&self) -> usize;
    /// The rows since the last roll, if any.
    fn take_part(&mut self, shared: &Shared) -> Option<Encoded>;
    /// Gives a table without rows one empty part, since other readers fail on a missing folder.
    fn seal(&self, trace: &Folder, shared: &Shared) -> Result<u64, Error>;
}

impl<R: Row> Growing for Parts<R> {
    fn part_bytes(&self) -> usize {
        self.part.iter().flatten().map(Encoder::len).sum()
    }

    fn pending_bytes(&self) -> usize {
        self.part_bytes() + self.rows.len() * ROW_BYTES
    }

    fn take_part(&mut self, shared: &Shared) -> Option<Encoded> {
        self.encode(shared);
        let part = self.part.take()?;
        let path = part_path(R::TABLE, shared, self.next_part);
        self.next_part += 1;
        Some(Encoded::new(
            path,
            part,
            std::mem::take(&mut self.latest_ns),
        ))
    }

    fn seal(&self, trace: &Folder, shared: &Shared) -> Result<u64, Error> {
        if !trace.names(&rank_folder(R::TABLE, shared)).is_empty() {
            return Ok(0);
        }
        let path = part_path(R::TABLE, shared, self.next_part);
        Ok(Encoded::new(path, Encoder::new(R::TABLE), 0)
            .write(trace)?
            .bytes)
    }
}

/// A table of a few rows that change: its one part is replaced. That can trip other programs that
/// read it, so it is done only when the rows differ.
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
    pub fn set(&mut self, rows: Vec<R>, trace: &Folder, shared: &Shared) -> Result<(), Error> {
        if rows != self.rows {
            let part = add_rows(Encoder::new(R::TABLE), &rows, 0, shared);
            self.bytes = Encoded::new(part_path(R::TABLE, shared, 0), part, 0)
                .write(trace)?
                .bytes;
            self.rows = rows;
        }
        Ok(())
    }
}

pub fn add_rows<R: Row>(
    part: ParquetResult<Encoder>,
    rows: &[R],
    written: u64,
    shared: &Shared,
) -> ParquetResult<Encoder> {
    let mut part = part?;
    part.add(R::columns(rows, written, shared))?;
    Ok(part)
}

pub fn rank_folder(table: Table, shared: &Shared) -> String {
    let (table, process) = (table.name(), &shared.process);
    match shared.is_aside {
        true => format!("{ASIDE}/{table}+{}", process.pid),
        false => format!("{table}/rank={}", process.rank),
    }
}

pub fn part_path(table: Table, shared: &Shared, number: u64) -> String {
    let (folder, prefix) = (rank_folder(table, shared), shared.attempt.prefix());
    format!("{folder}/{prefix}{number:06}.parquet")
}

/// The inverse of [`part_path`].
pub fn parse_path(path: &str) -> Option<(Table, u64)> {
    let mut words = path.trim_start_matches(ASIDE).split(['/', '+', '-', '.']);
    let name = words.find(|it| !it.is_empty())?;
    let table = Table::ALL.into_iter().find(|it| it.name() == name)?;
    Some((table, words.nth_back(1)?.parse().ok()?))
}
