//! `.held/`, which has the rows that a running capture still holds back, should it be killed.
//!
//! Each file is a draft of its table's next part, and the writer has it locked. A reader that finds
//! one unlocked gives it that part's name. The true part wins, whichever of the two comes first.

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::{Error, Folder, Table};

pub const FOLDER: &str = ".held";
/// Stands for the slashes of the part's path.
const SEPARATOR: &str = "+";

pub(crate) struct Draft {
    path: String,
    _lock: File,
}

impl Draft {
    /// Replaces an earlier draft of the same part.
    pub fn write(trace: &Folder, part: &str, bytes: &[u8]) -> Result<Self, Error> {
        let part = part.trim_end_matches(".parquet").replace('/', SEPARATOR);
        let path = format!("{FOLDER}/{part}");
        let _lock = trace.publish_with(&path, |file| {
            // Without locks, a reader only sees the rows early.
            let _ = file.try_lock();
            file.write_all(bytes)
        })?;
        Ok(Self { path, _lock })
    }

    pub fn give_way_to(self, next: Option<&Self>, trace: &Folder) -> Result<(), Error> {
        match next {
            Some(next) if next.path == self.path => Ok(()),
            _ => trace.remove(&self.path),
        }
    }
}

/// Adds to a trace what its dead writers held. Doing that twice, or twice at once, is harmless.
pub fn recover(trace: &Path) -> io::Result<()> {
    if !trace.join(FOLDER).is_dir() {
        return Ok(());
    }
    let trace = Folder::open(&trace.canonicalize()?)?;
    for name in trace.names(FOLDER) {
        let [table, rank, part] = name.split(SEPARATOR).collect::<Vec<_>>()[..] else {
            continue;
        };
        if Table::ALL.iter().all(|it| it.name() != table) || !rank.starts_with("rank=") {
            continue;
        }
        let draft = format!("{FOLDER}/{name}");
        let part = format!("{table}/{rank}/{part}.parquet");
        let adopt = |file: File| match file.try_lock_shared() {
            Err(TryLockError::WouldBlock) => Ok(()),
            _ if trace.file(&part).is_ok() => Ok(()),
            // A live writer unlocks a draft when it has put the next in its place.
            _ if trace.file(&draft)?.metadata()?.ino() != file.metadata()?.ino() => Ok(()),
            _ => trace.link(&draft, &part),
        };
        match trace.file(&draft).and_then(adopt) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            adopted => adopted?,
        }
    }
    Ok(())
}
