//! Building the workspace.

use std::env;
use std::ffi::OsStr;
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
    /// For a first look. It optimises only what must keep up with a job, and so builds soonest.
    Demo,
    /// For tests. It has overflow checks, and builds in a fraction of the time.
    Dev,
    /// For whatever is shipped or measured.
    Release,
}

impl Profile {
    pub fn name(self) -> &'static str {
        match self {
            Self::Demo => "demo",
            Self::Dev => "dev",
            Self::Release => "release",
        }
    }

    fn folder(self) -> &'static str {
        match self {
            Self::Dev => "debug",
            other => other.name(),
        }
    }
}

pub fn command(checkout: &Checkout) -> Command {
    driver(checkout, env::var_os("CARGO").unwrap_or("cargo".into()))
}

/// Cargo, or a program that runs it.
pub fn driver(checkout: &Checkout, program: impl AsRef<OsStr>) -> Command {
    let mut cargo = checkout.command(program);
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
    let targets: &[&str] = match profile {
        Profile::Demo => &["--bin=systrace"],
        // Examples turn on the dev-dependencies' features, as tests do, so both share one build.
        _ => &["--bins", "--examples"],
    };
    command(checkout)
        .arg("build")
        .args(WORKSPACE)
        .args(targets)
        .args(["--profile", profile.name()])
        .run()?;
    Ok(checkout.target.join(profile.folder()).join("systrace"))
}
