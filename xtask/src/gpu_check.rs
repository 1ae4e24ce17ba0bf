//! `cargo xtask gpu-check`. The checks are in gpu-check/.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::cargo::Profile;
use crate::checkout::{Checkout, entries};
use crate::command::Run;
use crate::python::Environment;
use crate::sudo::Root;
use crate::{cargo, conda, dist, sim_gpu};

const NAME: &str = "systrace-gpu-check";
const LIMIT_MB: f64 = 50.0;

pub fn run(checkout: &Checkout, run_simulated: bool) -> Result<()> {
    if run_simulated {
        return run_on_simulator(checkout, &pack(checkout, Profile::Dev)?);
    }
    println!("{}", pack(checkout, Profile::Release)?.display());
    eprintln!("xtask: copy it to a GPU host, and there run, as root if you can:");
    eprintln!("  tar xf {NAME}.tar.gz && python3 {NAME}/run.py");
    Ok(())
}

fn pack(checkout: &Checkout, profile: Profile) -> Result<PathBuf> {
    conda::old_glibc(checkout)?;
    let systrace = cargo::systrace(checkout, profile)?;
    let staging = tempfile::tempdir()?;
    let top = staging.path().join(NAME);
    copy_scripts(&checkout.root.join("gpu-check"), &top)?;
    for package in ["bench", "jobs", "python/systrace"] {
        copy_scripts(&checkout.root.join(package), &top.join(package))?;
    }
    // The GPU host may have no compiler.
    Command::new("gcc")
        .args(["-O2", "-shared", "-fPIC", "-nostdlib"])
        .arg(checkout.root.join("bench/cupti_buffers.c"))
        .arg("-o")
        .arg(top.join("bench/cupti_buffers.so"))
        .run()?;
    dist::strip(&systrace, &top.join("systrace"))?;
    dist::pack(checkout, &top, profile, LIMIT_MB)
}

fn copy_scripts(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    for path in entries(from)? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.ends_with(".py") && !name.starts_with("test_") {
            fs::copy(&path, to.join(&*name)).with_context(|| format!("cannot copy {path:?}"))?;
        }
    }
    Ok(())
}

/// Runs outside the checkout, so that a file missing from the bundle is a failure.
fn run_on_simulator(checkout: &Checkout, bundle: &Path) -> Result<()> {
    let python = Environment::with_tools(checkout)?.python();
    sim_gpu::build(checkout, &python)?;
    let folder = tempfile::tempdir()?;
    let mut tar = Command::new("tar");
    tar.arg("-xf").arg(bundle).current_dir(&folder).run()?;
    // The tracer, and not the job, loads NVML.
    let compile = "from harness.programs import *; import sys; \
        compile_c('sim-gpu/nvml/nvml.c', sys.argv[1] + '/libnvidia-ml.so.1', *SHARED)";
    let mut nvml = checkout.command(&python);
    nvml.args(["-c", compile]).arg(folder.path());
    nvml.env("PYTHONPATH", checkout.root.join("tests")).run()?;
    Root::obtain("the checks, but not the build,")?
        .command(checkout, &python)
        .current_dir(&folder)
        .env("LD_LIBRARY_PATH", folder.path())
        .args(sim_gpu::launcher(checkout))
        .arg(&python)
        .arg(format!("{NAME}/run.py"))
        .args(["--short", "--output"])
        .arg(checkout.fresh_path("gpu-check", "simulated", ".json")?)
        .run()
}
