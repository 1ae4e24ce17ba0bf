//! Opens what a command was given to read.

use std::fs::Permissions;
use std::ops::{Deref, RangeInclusive};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::Args;
use tempfile::TempDir;
use tracer_capture::say;
use tracer_query::{Peaks, Trace};
use tracer_remote::{Location, Mirror, Store};
use tracer_store::{Error, Manifest, Table, held};

use super::import::import;
use super::sweeper;

/// A trace, which may have been imported for this command alone.
pub struct Input {
    trace: Trace,
    _temporary: Option<TempDir>,
}

impl Deref for Input {
    type Target = Trace;

    fn deref(&self) -> &Trace {
        &self.trace
    }
}

#[derive(Args)]
pub struct PeaksOption {
    /// The device's peaks for the roofline, in FLOP/s and bytes/s: bf16=989T,fp32=67T,memory=3.35T
    #[arg(long, value_name = "RATES")]
    peaks: Option<Peaks>,
}

impl Input {
    pub fn with(mut self, option: &PeaksOption) -> Self {
        self.trace.set_peaks(option.peaks.unwrap_or_default());
        self
    }
}

/// Where a path or a URL can be read on this machine.
pub fn local(path: &Path) -> Result<PathBuf> {
    Ok(locate(path)?.0)
}

fn locate(path: &Path) -> Result<(PathBuf, Option<Mirror>)> {
    const NOTABLE_BYTES: u64 = 20 << 20;
    let url = match Location::of(path)? {
        Location::Local(path) => return Ok((path, None)),
        Location::Remote(url) => url,
    };
    let shown = path.display().to_string();
    let mirror = Mirror::open(Store::open(url)?, move |bytes| {
        if bytes >= NOTABLE_BYTES {
            say(&format!("fetching {:.2} of {shown}", ByteSize(bytes)));
        }
    })?;
    Ok((mirror.path(), Some(mirror)))
}

/// For a command whose answer has no room for caveats.
pub fn open_and_warn(path: &Path) -> Result<Input> {
    let input = open(path)?;
    (input.absent_ranks()).inspect(|it| say(&format!("warning: this trace {it}")));
    Ok(input)
}

/// Whether it is there, and has to be imported.
pub fn is_foreign(path: &Path) -> bool {
    // A folder of ranks may hold some other program's manifest.
    path.exists()
        && matches!(Manifest::read(path), Err(Error::NotATrace { .. }))
        && !path.join(Table::Processes.name()).is_dir()
}

pub fn open(path: &Path) -> Result<Input> {
    let (ref path, mirror) = locate(path)?;
    if is_foreign(path) {
        return import_temporarily(path);
    }
    let mut trace = Trace::open(path)?;
    if let Some(mirror) = mirror {
        trace = trace.fetching(move |table| mirror.fetch(table));
    }
    if !trace.is_complete() {
        say(&format!("warning: {}", tracer_report::INCOMPLETE));
        if let Err(error) = held::recover(path) {
            say(&format!(
                "warning: the rows that it held back, which may be of its last 30 s, are left \
                 out ({error}): open it once with the right to write to it"
            ));
        }
    }
    Ok(Input {
        trace,
        _temporary: None,
    })
}

/// As [`open`], with only these steps if any are given.
pub fn open_steps(path: &Path, steps: Option<&[RangeInclusive<u32>]>) -> Result<Input> {
    let whole = open(path)?;
    let Some(steps) = steps else {
        return Ok(whole);
    };
    let folder = temporary_folder()?;
    let trace = whole.excerpt(steps, folder.path());
    Ok(Input {
        trace: trace.with_context(|| format!("cannot use {path:?}"))?,
        _temporary: Some(folder),
    })
}

fn temporary_folder() -> Result<TempDir> {
    let folder = tempfile::Builder::new()
        .prefix("systrace-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir()
        .context("cannot make a temporary folder to import into (set TMPDIR to another place)")?;
    sweeper::remove_if_interrupted(folder.path());
    Ok(folder)
}

fn import_temporarily(path: &Path) -> Result<Input> {
    let folder = temporary_folder()?;
    let trace = folder.path().join("trace");
    import(&[path.to_owned()], &trace, None)?;
    Ok(Input {
        trace: Trace::open(&trace)?,
        _temporary: Some(folder),
    })
}
