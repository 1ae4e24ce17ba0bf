//! Building the workspace.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::checkout::{Checkout, entries};
use crate::command::Run;
use crate::conda;

/// One profile and one feature set for every task, so that DataFusion compiles once.
pub const WORKSPACE: [&str; 1] = ["--workspace"];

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
pub fn systrace(checkout: &Checkout) -> Result<PathBuf> {
    if let Some(binary) = &checkout.prebuilt {
        eprintln!("xtask: using {}, as SYSTRACE says", binary.display());
        return Ok(binary.clone());
    }
    // Examples turn on the dev-dependencies' features, as tests do, so both share one build.
    command(checkout)
        .arg("build")
        .args(WORKSPACE)
        .args(["--bins", "--examples"])
        .run()?;
    Ok(checkout.target.join("debug/systrace"))
}

/// Makes it safe to build in a target folder that another checkout used last.
///
/// Cargo judges freshness by relative path and modification time, so it would take the other
/// checkout's newer outputs for ours. That goes for this very program, which is therefore
/// rebuilt and started again.
pub fn claim_target(checkout: &Checkout) -> Result<()> {
    let owner = checkout.target.join("last-checkout");
    let root = checkout.root.as_os_str().as_bytes();
    if checkout.target.starts_with(&checkout.root) || fs::read(&owner).is_ok_and(|it| it == root) {
        return Ok(());
    }
    for folder in entries(&checkout.root)? {
        if folder.join("Cargo.toml").is_file() {
            touch_sources(&folder)?;
        }
    }
    fs::write(&owner, root).with_context(|| format!("cannot write {owner:?}"))?;
    Err(command(checkout)
        .current_dir(env::current_dir()?)
        .arg("xtask")
        .args(env::args_os().skip(1))
        .hand_over())
}

fn touch_sources(folder: &Path) -> Result<()> {
    for path in entries(folder)? {
        if path.is_symlink() || path.ends_with("target") {
            continue;
        }
        if path.is_dir() {
            touch_sources(&path)?;
        } else {
            fs::File::open(&path)
                .and_then(|file| file.set_modified(SystemTime::now()))
                .with_context(|| {
                    format!("cannot touch {path:?}; give this checkout its own CARGO_TARGET_DIR")
                })?;
        }
    }
    Ok(())
}
