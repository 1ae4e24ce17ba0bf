//! What can go wrong with a trace's files.

use std::io;
use std::path::PathBuf;

/// Each message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:?} already exists; choose another output path, or remove it first")]
    Exists(PathBuf),
    #[error("cannot create {path:?}: {cause}; choose a path in a folder that you can write to")]
    Create { path: PathBuf, cause: io::Error },
    #[error("cannot write {path:?}: {cause}; {}", write_remedy(.cause))]
    Write { path: PathBuf, cause: io::Error },
    #[error("cannot read {path:?}: {cause}; check the path and its permissions")]
    Read { path: PathBuf, cause: io::Error },
    #[error("{path:?} is not a trace: {reason}; give the folder that `systrace -o` wrote")]
    NotATrace { path: PathBuf, reason: String },
    #[error(
        "{path:?} has trace format version {version}, and this systrace reads up to version \
         {newest}; upgrade systrace"
    )]
    NewerVersion {
        path: PathBuf,
        version: u64,
        newest: u64,
    },
    #[error("rank {rank} is out of range; ranks run from 0 to {max}")]
    Rank { rank: i32, max: i32 },
    #[error(
        "rank {rank} has had {most} processes, which is all that a trace has ids for; record another"
    )]
    Attempts { rank: i32, most: u32 },
}

fn write_remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            "free some space or record to another disk (what was written so far can be read)"
        }
        io::ErrorKind::NotFound => "it was removed during the capture, so record again",
        _ => "check the folder, or record to another one (what was written so far can be read)",
    }
}
