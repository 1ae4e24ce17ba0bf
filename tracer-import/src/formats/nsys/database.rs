//! Reads tables whose presence, and whose columns, differ from release to release.

use std::path::Path;

use anyhow::Result;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, OpenFlags};

pub const MAGIC: &[u8] = b"SQLite format 3\0";

pub const KERNELS: &str = "CUPTI_ACTIVITY_KIND_KERNEL";
pub const COPIES: &str = "CUPTI_ACTIVITY_KIND_MEMCPY";
pub const MEMSETS: &str = "CUPTI_ACTIVITY_KIND_MEMSET";
pub const GRAPHS: &str = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE";
pub const CALLS: &str = "CUPTI_ACTIVITY_KIND_RUNTIME";
pub const RANGES: &str = "NVTX_EVENTS";

pub struct Database(Connection);

/// A value of the wrong type is read as NULL.
pub struct Row<'a>(&'a rusqlite::Row<'a>);

impl Row<'_> {
    pub fn integer(&self, column: usize) -> Option<i64> {
        self.0.get_ref(column).ok()?.as_i64().ok()
    }

    pub fn unsigned<T: TryFrom<i64>>(&self, column: usize) -> Option<T> {
        self.integer(column)?.try_into().ok()
    }

    pub fn bytes(&self, column: usize) -> Option<&[u8]> {
        match self.0.get_ref(column).ok()? {
            ValueRef::Text(bytes) | ValueRef::Blob(bytes) => Some(bytes),
            _ => None,
        }
    }

    pub fn text(&self, column: usize) -> Option<String> {
        Some(String::from_utf8_lossy(self.bytes(column)?).into_owned())
    }
}

impl Database {
    pub fn open(path: &Path) -> Result<Self> {
        // Immutable, so that nothing is locked or written beside the file.
        let path = std::path::absolute(path)?;
        let bytes = path.as_os_str().as_encoded_bytes().iter();
        let escaped: String = bytes.map(|byte| format!("%{byte:02x}")).collect();
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY
            | OpenFlags::SQLITE_OPEN_URI
            | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let uri = format!("file:{escaped}?immutable=1");
        Ok(Self(Connection::open_with_flags(uri, flags)?))
    }

    /// Views do not count, since a file's own SQL could run without end.
    pub fn has(&self, table: &str) -> Result<bool> {
        let query = "SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = ?";
        Ok(self.0.prepare_cached(query)?.exists([table])?)
    }

    /// Visits each row of `table`, if it exists. Columns that it lacks are NULL.
    pub fn scan(
        &self,
        table: &str,
        columns: &[&str],
        mut visit: impl FnMut(Row<'_>) -> Result<()>,
    ) -> Result<()> {
        if !self.has(table)? {
            return Ok(());
        }
        let all = self.0.prepare(&format!("SELECT * FROM {table}"))?;
        let selected = columns.iter().map(|column| match all.column_index(column) {
            Ok(_) => format!("\"{column}\""),
            Err(_) => "NULL".to_owned(),
        });
        let selected = selected.collect::<Vec<_>>().join(", ");
        let mut query = self.0.prepare(&format!("SELECT {selected} FROM {table}"))?;
        let mut rows = query.query([])?;
        while let Some(row) = rows.next()? {
            visit(Row(row))?;
        }
        Ok(())
    }

    /// About how many rows `table` has, without reading it.
    pub fn size(&self, table: &str) -> u64 {
        let query = format!("SELECT max(rowid) FROM {table}");
        let size = self.0.query_row(&query, [], |row| row.get(0));
        size.unwrap_or(0)
    }

    /// An entry of `StringIds`. Only those that events name are read, and so never the job's
    /// environment.
    pub fn string(&self, id: i64) -> Result<Vec<u8>> {
        let mut query = self
            .0
            .prepare_cached("SELECT value FROM StringIds WHERE id = ?")?;
        let mut rows = query.query([id])?;
        let bytes = rows
            .next()?
            .and_then(|row| Row(row).bytes(0).map(<[u8]>::to_vec));
        Ok(bytes.unwrap_or_default())
    }
}
