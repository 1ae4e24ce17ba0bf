//! `cargo xtask bench` and the `bench-*` tasks. The measuring is in bench/.

use std::ffi::OsString;

use anyhow::Result;

use crate::cargo::Profile;
use crate::checkout::Checkout;
use crate::command::Run;
use crate::python::{DEFAULT_TORCH, Environment};
use crate::stages::run_stages;
use crate::sudo::Root;
use crate::{cargo, sim_gpu};

pub fn run(checkout: &Checkout, options: &[OsString]) -> Result<()> {
    let python = Environment::with_models(checkout)?.python();
    let bench = ["-m", "bench"];
    if options.iter().any(|it| it == "-h" || it == "--help") {
        return checkout.command(&python).args(bench).arg("--help").run();
    }
    let xla = Environment::with_xla(checkout)?.python();
    let systrace = cargo::systrace(checkout, Profile::Release)?;
    sim_gpu::build(checkout, &python)?;

    Root::obtain("the benchmark, but not the build,")?
        .command(checkout, &python)
        .args(sim_gpu::launcher(checkout))
        .arg(&python)
        .args(bench)
        .args(options)
        .env("SYSTRACE", &systrace)
        .env("SYSTRACE_TEST_XLA", xla)
        .run()?;

    let throughput = systrace.with_file_name("examples/throughput");
    if checkout.prebuilt.is_some() && !throughput.exists() {
        eprintln!("xtask: leaving out the collector's throughput, as {throughput:?} is not built");
        return Ok(());
    }
    run_stages([("the collector's throughput", checkout.command(throughput))])
}

pub fn run_import(checkout: &Checkout, options: &[OsString]) -> Result<()> {
    let python = Environment::with_torch(checkout, DEFAULT_TORCH)?.python();
    checkout
        .command(&python)
        .args(["-m", "bench.importing"])
        .args(options)
        .env("SYSTRACE", cargo::systrace(checkout, Profile::Release)?)
        .env(
            "SYSTRACE_TEST_HTA",
            Environment::with_hta(checkout)?.python(),
        )
        .run()
}

pub fn run_serving(checkout: &Checkout, options: &[OsString]) -> Result<()> {
    let python = Environment::with_torch(checkout, DEFAULT_TORCH)?.python();
    let vllm = Environment::with_vllm(checkout)?.python();
    let systrace = cargo::systrace(checkout, Profile::Release)?;
    sim_gpu::build(checkout, &python)?;
    Root::obtain("the benchmark, but not the build,")?
        .command(checkout, &python)
        .args(sim_gpu::launcher(checkout))
        .arg(&python)
        .args(["-m", "bench.serving"])
        .args(options)
        .envs([("SYSTRACE", systrace), ("SYSTRACE_TEST_VLLM", vllm)])
        .run()
}

pub fn run_pandas(checkout: &Checkout) -> Result<()> {
    let python = Environment::with_tools(checkout)?.python();
    checkout
        .command(&python)
        .args(["-m", "bench.to_pandas"])
        .env("SYSTRACE", cargo::systrace(checkout, Profile::Release)?)
        .env("PYTHONPATH", checkout.root.join("python"))
        .run()
}

/// For a benchmark that needs nothing but the binary.
pub fn run_module(checkout: &Checkout, module: &str) -> Result<()> {
    let python = Environment::with_torch(checkout, DEFAULT_TORCH)?.python();
    checkout
        .command(&python)
        .args(["-m", module])
        .env("SYSTRACE", cargo::systrace(checkout, Profile::Release)?)
        .run()
}
