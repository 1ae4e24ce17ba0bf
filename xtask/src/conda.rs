//! Programs from conda-forge that tests run. Without micromamba, those tests are left out.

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

/// The distribution's interpreter, and one of each CPython release that the stack sampler knows.
pub fn pythons(checkout: &Checkout) -> Result<Vec<PathBuf>> {
    let mut found = Vec::from_iter(Some(PathBuf::from(DISTRIBUTED)).filter(|it| it.exists()));
    for minor in MINORS {
        found.extend(program(checkout, &format!("python=3.{minor}"), "python")?);
    }
    Ok(found)
}

/// SeaweedFS, which is an S3-compatible server.
pub fn weed(checkout: &Checkout) -> Result<Option<PathBuf>> {
    program(checkout, "seaweedfs", "weed")
}

fn program(checkout: &Checkout, package: &str, name: &str) -> Result<Option<PathBuf>> {
    let folder = checkout.cache.join(package.replace('=', "-"));
    let stamp = folder.join("installed.stamp");
    if !stamp.exists() {
        if Command::new("micromamba").arg("--version").read().is_err() {
            eprintln!(
                "xtask: leaving out the tests with {package}: install micromamba to run them"
            );
            return Ok(None);
        }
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
            .arg(package)
            .run()?;
        fs::write(&stamp, "").with_context(|| format!("cannot write {stamp:?}"))?;
    }
    Ok(Some(folder.join("bin").join(name)))
}
