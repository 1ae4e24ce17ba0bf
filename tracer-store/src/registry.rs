//! `writers/`, in which each systrace that records into a trace says that it does.
//!
//! The hosts of a job share nothing but the trace. Each writes only files of its own, so the trace
//! is complete when every writer has said so.

use std::path::Path;
use std::time::SystemTime;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::lockstep::Track;

pub const FOLDER: &str = "writers";
/// A writer that has not signed its entry for this long was killed. Hosts' clocks may differ.
const SILENCE_NS: i64 = 60_000_000_000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    #[serde(default)]
    pub tag: String,
    pub host: String,
    pub complete: bool,
    /// When it was last signed.
    pub alive_ns: i64,
    /// The latest steps of one of its ranks, by which later writers number theirs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub steps: Option<Track>,
}

impl Entry {
    /// One that cannot be understood has not said that it is complete.
    pub fn parse(json: &[u8]) -> Self {
        serde_json::from_slice(json).unwrap_or(Self {
            tag: String::new(),
            host: String::new(),
            complete: false,
            alive_ns: 0,
            steps: None,
        })
    }

    pub fn is_running(&self) -> bool {
        !self.complete && now_ns().saturating_sub(self.alive_ns) < SILENCE_NS
    }
}

pub fn read(trace: &Path) -> Result<Vec<Entry>, Error> {
    let path = trace.join(FOLDER);
    let read = || -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for file in fs::read_dir(&path)? {
            let file = file?.path();
            match fs::read(&file) {
                _ if file.extension().is_none_or(|it| it != "json") => {}
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
                json => entries.push(Entry::parse(&json?)),
            }
        }
        Ok(entries)
    };
    match read() {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries.map_err(|cause| Error::Read { path, cause }),
    }
}

pub(crate) fn now_ns() -> i64 {
    let since = SystemTime::UNIX_EPOCH.elapsed();
    since.map_or(0, |it| it.as_nanos() as i64)
}
