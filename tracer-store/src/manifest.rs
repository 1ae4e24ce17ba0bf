//! `manifest.json`, which marks a folder as a trace.

use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::{Error, Folder};

/// The version of the trace format that this build writes, and the newest that it reads.
pub const VERSION: u64 = 1;

pub const FILE: &str = "manifest.json";
const FORMAT: &str = "systrace";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    format: String,
    pub version: u64,
    /// False while the capture runs, and for good if it was killed or could not write.
    pub complete: bool,
}

/// The fields that no version may change.
#[derive(Deserialize)]
struct Header {
    format: String,
    version: u64,
}

impl Manifest {
    pub fn new(complete: bool) -> Self {
        Self {
            format: FORMAT.to_owned(),
            version: VERSION,
            complete,
        }
    }

    /// Reads the manifest of the trace in the folder `trace`.
    pub fn read(trace: &Path) -> Result<Self, Error> {
        let not_a_trace = |reason: &str| Error::NotATrace {
            path: trace.to_owned(),
            reason: reason.to_owned(),
        };
        let path = trace.join(FILE);
        let bytes = fs::read(&path).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound if trace.exists() => not_a_trace("it has no manifest.json"),
            io::ErrorKind::NotFound => not_a_trace("it does not exist"),
            io::ErrorKind::NotADirectory => not_a_trace("it is a file"),
            _ => Error::Read { path, cause },
        })?;
        let header = serde_json::from_slice::<Header>(&bytes)
            .ok()
            .filter(|header| header.format == FORMAT)
            .ok_or_else(|| not_a_trace("its manifest.json is not one that systrace wrote"))?;
        if header.version > VERSION {
            return Err(Error::NewerVersion {
                path: trace.to_owned(),
                version: header.version,
                newest: VERSION,
            });
        }
        let mut manifest: Self = serde_json::from_slice(&bytes)
            .map_err(|cause| not_a_trace(&format!("its manifest.json is damaged ({cause})")))?;
        manifest.complete &= crate::registry::read(trace)?.iter().all(|it| it.complete);
        Ok(manifest)
    }

    /// Writes the manifest into the folder `trace`, replacing the old one atomically.
    pub fn write(&self, trace: &Path) -> Result<(), Error> {
        self.write_in(&Folder::for_writing(trace)?)
    }

    pub(crate) fn write_in(&self, trace: &Folder) -> Result<(), Error> {
        trace.publish(FILE, &self.json())
    }

    pub fn json(&self) -> Vec<u8> {
        let mut json = serde_json::to_vec_pretty(self).expect("a manifest is plain data");
        json.push(b'\n');
        json
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error_for(manifest: &str) -> String {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(FILE), manifest).unwrap();
        Manifest::read(dir.path()).unwrap_err().to_string()
    }

    #[test]
    fn reads_what_it_wrote_last() {
        let dir = tempfile::tempdir().unwrap();
        for complete in [false, true] {
            Manifest::new(complete).write(dir.path()).unwrap();
            assert_eq!(Manifest::read(dir.path()).unwrap().complete, complete);
        }
    }

    #[test]
    fn says_why_a_path_is_not_a_trace() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("file"), "").unwrap();
        for (path, reason) in [
            ("", "it has no manifest.json"),
            ("missing", "it does not exist"),
            ("file", "it is a file"),
        ] {
            let error = Manifest::read(&dir.path().join(path)).unwrap_err();
            assert!(error.to_string().contains(reason), "{error}");
        }
        assert!(error_for(r#"{"format": "web", "version": 1}"#).contains("not one that systrace"));
        assert!(error_for(r#"{"format": "systrace", "version": 1}"#).contains("damaged"));
    }

    #[test]
    fn refuses_a_newer_version_whatever_its_other_fields() {
        let error = error_for(r#"{"format": "systrace", "version": 2, "complete": "mostly"}"#);
        assert!(error.contains("version 2") && error.contains("upgrade"));
    }
}
