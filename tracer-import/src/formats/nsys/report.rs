//! Has nsys convert a report, since nothing else can read one.

use std::io::ErrorKind;
use std::path::{Path, absolute};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use tempfile::{NamedTempFile, TempPath};

use super::database::MAGIC;
use crate::refusal::NoTrace;
use crate::stream::Stream;

pub fn is_report(stream: &Stream) -> bool {
    let (path, start) = (stream.path, stream.bytes());
    let is_named = (path.extension()).is_some_and(|it| it == "nsys-rep" || it == "qdrep");
    let is_json = matches!(start.trim_ascii_start(), [b'{' | b'[', ..]);
    start.starts_with(b"NVIDIA Tegra Profiler Report")
        || (is_named && !is_json && !start.starts_with(MAGIC))
}

/// Returns a database in `folder`. `shown` is the path that the user knows the report by.
pub fn export(report: &Path, shown: &Path, folder: &Path) -> Result<TempPath> {
    let database = NamedTempFile::with_suffix_in(".sqlite", folder)?.into_temp_path();
    let output = Command::new("nsys")
        .args("export --type sqlite --force-overwrite true -o".split(' '))
        .args([absolute(&database)?, absolute(report)?])
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .output();
    if (output.as_ref()).is_err_and(|it| it.kind() == ErrorKind::NotFound) {
        let (report, sqlite) = (quoted(shown), quoted(&shown.with_extension("sqlite")));
        bail!(NoTrace {
            cause: "it is an Nsight Systems report, and nsys is not on the PATH".to_owned(),
            remedy: Some(format!(
                "run `nsys export --type sqlite -o {sqlite} {report}` where nsys is installed, \
                 and import the result"
            )),
        });
    }
    let output = output.context("cannot run nsys")?;
    ensure!(
        output.status.success(),
        "`nsys export` failed with {:?}; use an nsys that is as new as the one that recorded it",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(database)
}

/// As one word for a shell.
fn quoted(path: &Path) -> String {
    let text = path.to_string_lossy();
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-./".contains(c);
    match text.chars().all(is_plain) {
        true => text.into_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}
