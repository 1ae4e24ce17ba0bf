//! One Parquet file of a table, which can be read after it has been replaced or removed.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Error, Result, anyhow};
use bytes::Bytes;
use datafusion::arrow::datatypes::DataType;
use datafusion::parquet::arrow::ProjectionMask;
use datafusion::parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use datafusion::parquet::errors::Result as ParquetResult;
use datafusion::parquet::file::reader::{ChunkReader, Length};

use super::with_text_as;

#[derive(Clone, Debug)]
pub struct Part {
    pub rank: i32,
    pub path: Arc<Path>,
    held: Option<Arc<Contents>>,
}

#[derive(Debug)]
pub(crate) enum Contents {
    File(File),
    Memory(Bytes),
}

impl Part {
    pub(super) fn at(path: PathBuf, rank: i32) -> Self {
        Self {
            rank,
            path: path.into(),
            held: None,
        }
    }

    pub(super) fn kept_open(self) -> Option<Self> {
        self.hold(|path| File::open(path).map(Contents::File))
    }

    /// On NFS, an open file does not outlast its replacement by another host.
    pub(super) fn in_memory(self) -> Option<Self> {
        self.hold(|path| Ok(Contents::Memory(fs::read(path)?.into())))
    }

    /// `None` if it has gone already. Any other error is left for a query that needs the part.
    fn hold(self, read: fn(&Path) -> io::Result<Contents>) -> Option<Self> {
        let held = match read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return None,
            held => held.ok().map(Arc::new),
        };
        Some(Self { held, ..self })
    }

    pub(crate) fn contents(&self) -> io::Result<Contents> {
        Ok(match self.held.as_deref() {
            None => Contents::File(File::open(&self.path)?),
            // A duplicate would share its position with other threads' readers.
            Some(Contents::File(file)) => {
                Contents::File(File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?)
            }
            Some(Contents::Memory(bytes)) => Contents::Memory(bytes.clone()),
        })
    }

    pub(crate) fn size(&self) -> io::Result<u64> {
        match &self.held {
            Some(contents) => Ok(contents.len()),
            None => Ok(self.path.metadata()?.len()),
        }
    }

    /// Starts a reader of those of the columns `names` that the file has, with text as `text`.
    pub(crate) fn reader(
        &self,
        names: &[&str],
        text: &DataType,
    ) -> Result<ParquetRecordBatchReaderBuilder<Contents>> {
        let (file, footer) = self.open()?;
        let options = ArrowReaderOptions::new().with_schema(with_text_as(footer.schema(), text));
        let footer = ArrowReaderMetadata::try_new(Arc::clone(footer.metadata()), options)?;
        let mask = ProjectionMask::columns(footer.parquet_schema(), names.iter().copied());
        Ok(ParquetRecordBatchReaderBuilder::new_with_metadata(file, footer).with_projection(mask))
    }

    pub(crate) fn unreadable(&self, cause: Error) -> Error {
        unreadable(&self.path, cause)
    }

    pub(super) fn open(&self) -> Result<(Contents, ArrowReaderMetadata)> {
        let contents = self.contents()?;
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let footer = ArrowReaderMetadata::load(&contents, options)?;
        Ok((contents, footer))
    }
}

impl Length for Contents {
    fn len(&self) -> u64 {
        match self {
            Self::File(file) => Length::len(file),
            Self::Memory(bytes) => Length::len(bytes),
        }
    }
}

impl ChunkReader for Contents {
    type T = Box<dyn io::Read>;

    fn get_read(&self, start: u64) -> ParquetResult<Self::T> {
        Ok(match self {
            Self::File(file) => Box::new(file.get_read(start)?),
            Self::Memory(bytes) => Box::new(bytes.get_read(start)?),
        })
    }

    fn get_bytes(&self, start: u64, length: usize) -> ParquetResult<Bytes> {
        match self {
            Self::File(file) => file.get_bytes(start, length),
            Self::Memory(bytes) => bytes.get_bytes(start, length),
        }
    }
}

pub(super) fn unreadable(path: &Path, cause: Error) -> Error {
    let remedy = match cause.downcast_ref().map(io::Error::kind) {
        Some(ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle) => {
            "if `--keep` dropped it, try again on the capture's own host, or with a higher `ulimit -n`"
        }
        _ => "check its permissions, or move it out of the trace if it is damaged",
    };
    anyhow!("cannot read {path:?}: {cause}; {remedy}")
}
