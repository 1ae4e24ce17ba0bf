//! `systrace upload`, and what the commands that write to an object store share.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use tracer_capture::say;
use tracer_query::shell_word;
use tracer_remote::{Location, Spool};

#[derive(Args)]
pub struct Upload {
    /// The folder that the failed upload named
    spool: PathBuf,
}

pub fn run(upload: &Upload) -> Result<()> {
    let spool = Spool::reopen(&upload.spool)?;
    let url = spool.store.url.clone();
    complete(spool)?;
    say(&format!("uploaded {url}"));
    Ok(())
}

/// Uploads what is left of a spool, and then removes it.
pub fn complete(mut spool: Spool) -> Result<()> {
    spool.finish().map_err(|error| {
        let folder = shell_word(&spool.folder);
        anyhow!(
            "{error:#}\nNothing is lost. To resume the upload, run:\n  systrace upload {folder}"
        )
    })?;
    spool.remove();
    Ok(())
}

/// Has `write` make a new file or trace at `output`, or in a spool that then goes there.
pub fn write_to<T>(output: &Path, write: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let spool = match Location::of(output)? {
        Location::Local(path) => return write(&path),
        Location::Remote(url) => Spool::create(url)?,
    };
    let written = spool.store.is_taken().and_then(|is_taken| {
        ensure!(
            !is_taken,
            "{} already exists: choose another path, or remove it",
            spool.store.url
        );
        write(&spool.content())
    });
    match written {
        Ok(result) => complete(spool).map(|()| result),
        Err(error) => {
            spool.remove();
            Err(error)
        }
    }
}
