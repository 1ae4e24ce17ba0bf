//! Running programs on the simulated GPU, and `cargo xtask sim-gpu`.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::cargo::{self, Profile};
use crate::checkout::Checkout;
use crate::command::Run;
use crate::python::{DEFAULT_TORCH, Environment};

/// Python's arguments for running the command that follows them on the simulated GPU.
pub fn launcher(checkout: &Checkout) -> [PathBuf; 2] {
    [checkout.root.join("tests/sim-gpu/simgpu.py"), "--".into()]
}

/// Builds the simulator now, as the user, so that root does not build it into the user's cache.
pub fn build(checkout: &Checkout, python: &Path) -> Result<()> {
    let mut command = checkout.command(python);
    let outcome = command.args(launcher(checkout)).arg("true").run();
    outcome.context("cannot build the simulated GPU")
}

pub fn run(checkout: &Checkout, command: &[OsString]) -> Result<()> {
    let environment = Environment::with_torch(checkout, DEFAULT_TORCH)?;
    let mut systrace_folder = cargo::systrace(checkout, Profile::Dev)?;
    systrace_folder.pop();
    let inherited = env::var_os("PATH").unwrap_or_default();
    let first = [environment.bin(), systrace_folder];
    let path = env::join_paths(first.into_iter().chain(env::split_paths(&inherited)))?;
    Err(checkout
        .command(environment.python())
        .current_dir(env::current_dir()?)
        .env("PATH", path)
        .args(launcher(checkout))
        .args(command)
        .hand_over())
}
