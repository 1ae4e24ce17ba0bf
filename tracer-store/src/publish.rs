//! Puts a file in place whole or not at all.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use crate::Error;

/// Writes `bytes` beside `path`, under a hidden name that no reader's glob matches, and renames
/// the file to `path`. Several hosts may do that to one path at once.
pub(crate) fn publish(path: &Path, bytes: &[u8]) -> Result<(), Error> {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let hidden = path.with_file_name(format!(".{stem}.{}.tmp", crate::roster::random_tag()));
    let failed = |cause| Error::Write {
        path: path.to_owned(),
        cause,
    };
    let mut file = File::create_new(&hidden).map_err(failed)?;
    file.write_all(bytes)
        .and_then(|()| fs::rename(&hidden, path))
        .map_err(|cause| {
            // Half a file is of no use, and the disk may need the room.
            let _ = fs::remove_file(&hidden);
            failed(cause)
        })
}
