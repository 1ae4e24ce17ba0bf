//! Bare interpreters of each CPython release that the stack sampler knows.

use std::fs;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::checkout::Checkout;
use crate::command::Run;

const MINORS: RangeInclusive<u8> = 9..=14;
/// A distribution's build is stripped, and shows its collections only through markers.
const DISTRIBUTED: &str = "/usr/bin/python3";

/// conda-forge's builds where micromamba can install them, and the distribution's.
pub fn others(checkout: &Checkout) -> Result<Vec<PathBuf>> {
    let mut found = Vec::from_iter(Some(PathBuf::from(DISTRIBUTED)).filter(|it| it.exists()));
    if Command::new("micromamba").arg("--version").read().is_err() {
        eprintln!("xtask: leaving out the tests on CPython 3.9 to 3.14, which need micromamba");
        return Ok(found);
    }
    for minor in MINORS {
        let folder = checkout.cache.join(format!("python-3.{minor}"));
        let stamp = folder.join("installed.stamp");
        if !stamp.exists() {
            Command::new("micromamba")
                .args([
                    "create",
                    "--quiet",
                    "--yes",
                    "--channel",
                    "conda-forge",
                    "--prefix",
                ])
                .arg(&folder)
                .arg(format!("python=3.{minor}"))
                .run()?;
            fs::write(&stamp, "").with_context(|| format!("cannot write {stamp:?}"))?;
        }
        found.push(folder.join("bin/python"));
    }
    Ok(found)
}
