//! `cargo xtask fuzz`: libFuzzer on the decoders of what a job controls.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::{Context, Result};

use crate::cargo;
use crate::checkout::{Checkout, entries};
use crate::command::Run;
use crate::stages::run_stages;

/// Set when cargo runs this program as rustc's wrapper. It names libFuzzer's archive.
const WRAPPING: &str = "SYSTRACE_LIBFUZZER";
/// Only these are built afresh with coverage, so the dependencies' builds are shared.
const COVERED: [&str; 6] = [
    "tracer_capture",
    "tracer_common",
    "tracer_join",
    "tracer_process",
    "tracer_store",
    "fuzz",
];
const COVERAGE: [&str; 8] = [
    "--cfg=fuzzing",
    "-Coverflow-checks",
    "-Ccodegen-units=1",
    "-Cpasses=sancov-module",
    "-Cllvm-args=-sanitizer-coverage-level=4",
    "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
    "-Cllvm-args=-sanitizer-coverage-pc-table",
    "-Cllvm-args=-sanitizer-coverage-trace-compares",
];

pub fn run(checkout: &Checkout, seconds: u32, only: Option<&str>) -> Result<()> {
    let libfuzzer = libfuzzer().context("libFuzzer is missing: install libfuzzer-14-dev")?;
    let example = |action| {
        let mut command = cargo::command(checkout);
        command.arg(action).args(cargo::WORKSPACE);
        command
    };
    let program = checkout.target.join("debug/examples/fuzz");
    example("build").args(["--example", "fuzz"]).run()?;
    let targets = Command::new(&program).read()?;
    // This leaves the library that the fuzzer starts from.
    example("test").args(["--test", "hostile"]).run()?;
    example("build")
        .args(["--example", "fuzz"])
        .env("RUSTC_WORKSPACE_WRAPPER", env::current_exe()?)
        .env(WRAPPING, libfuzzer)
        .run()?;

    let mut stages = Vec::new();
    for target in only.unwrap_or(&targets).lines() {
        let corpus = checkout.cache.join("fuzz").join(target);
        fs::create_dir_all(&corpus)?;
        if target.ends_with("library") {
            fs::copy(checkout.target.join("tmp/bait.so"), corpus.join("bait"))?;
        }
        let mut fuzzer = Command::new(&program);
        fuzzer
            .env("SYSTRACE_FUZZ", target)
            .args([
                "-verbosity=0",
                "-print_final_stats=1",
                "-print_funcs=0",
                "-timeout=10",
            ])
            .arg(format!("-max_total_time={seconds}"))
            .arg(format!("-artifact_prefix={}-", corpus.display()))
            .arg(corpus);
        stages.push((target, fuzzer));
    }
    run_stages(stages)
}

fn libfuzzer() -> Option<PathBuf> {
    let folders = entries(Path::new("/usr/lib")).ok()?.into_iter();
    folders
        .map(|it| it.join("lib/libFuzzer.a"))
        .find(|it| it.is_file())
}

/// Becomes rustc, if cargo has called this program in its place.
pub fn wrap_rustc() -> Option<ExitCode> {
    let libfuzzer = env::var(WRAPPING).ok()?;
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let name = arguments
        .iter()
        .skip_while(|it| *it != "--crate-name")
        .nth(1);
    let mut rustc = Command::new(arguments.first()?);
    rustc.args(&arguments[1..]);
    if name.is_some_and(|name| COVERED.iter().any(|it| name == it)) {
        rustc.args(COVERAGE);
        rustc.args([&libfuzzer, "-lstdc++", "-lc"].map(|it| format!("-Clink-arg={it}")));
    }
    eprintln!("xtask: error: {:#}", rustc.hand_over());
    Some(ExitCode::FAILURE)
}
