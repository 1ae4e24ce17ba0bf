//! Building the workspace.

use std::env;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::checkout::Checkout;
use crate::command::Run;
use crate::conda;

/// One feature set for every task, so that DataFusion compiles once for each profile.
pub const WORKSPACE: [&str; 1] = ["--workspace"];

#[derive(Clone, Copy, PartialEq)]
pub enum Profile {
    /// For tests. It has overflow checks, and builds in a fraction of the time.
    Dev,
    /// For whatever is shipped or measured.
    Release,
}

pub fn command(checkout: &Checkout) -> Command {
    let mut cargo = checkout.command(env::var_os("CARGO").unwrap_or("cargo".into()));
    // Every task links as the release does, so that what is tested is what is shipped.
    cargo.envs(conda::sysroot(checkout).map(|it| ("SYSTRACE_SYSROOT", it)));
    // These describe xtask's own package, and build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        let text = name.as_bytes();
        if text.starts_with(b"CARGO_PKG_") || text.starts_with(b"CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// The path of the `systrace` binary, which is built unless a prebuilt one is named.
pub fn systrace(checkout: &Checkout, profile: Profile) -> Result<PathBuf> {
    if let Some(binary) = &checkout.prebuilt {
        eprintln!("xtask: using {}, as SYSTRACE says", binary.display());
        return Ok(binary.clone());
    }
    let (name, folder) = match profile {
        Profile::Dev => ("dev", "debug"),
        Profile::Release => ("release", "release"),
    };
    // Examples turn on the dev-dependencies' features, as tests do, so both share one build.
    command(checkout)
        .arg("build")
        .args(WORKSPACE)
        .args(["--bins", "--examples", "--profile", name])
        .run()?;
    Ok(checkout.target.join(folder).join("systrace"))
}
