//! `cargo xtask test`, `cargo xtask spark` and `cargo xtask vllm`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, thread};

use anyhow::Result;

use crate::cargo::Profile;
use crate::checkout::Checkout;
use crate::command::Run;
use crate::packages::{self, FOR_BUILDS, FOR_OLD_KERNEL, FOR_TESTS};
use crate::python::{Environment, OTHER_TORCHES};
use crate::stages::{self, Stage, at_lowest_priority};
use crate::sudo::Root;
use crate::{cargo, conda, dist, sim_gpu, wheel};

/// Each worker keeps gigabytes of jobs running.
const MOST_WORKERS: usize = 8;
/// pytest's exit status when every test has run.
const SOME_TESTS_FAILED: i32 = 1;
const IDLE_TESTS: &str = "tests/test_idle.py";

#[derive(clap::Args)]
pub struct Options {
    /// Install missing packages, and also run lint, test-kernel, the short soak and GPU check, and a short pass on each PyTorch
    #[arg(long, conflicts_with = "pytest_args")]
    ci: bool,
    /// Run every test on each supported PyTorch release, and on conda-forge's CPU build
    #[arg(long)]
    all_torch: bool,
    /// Run only pytest, with these
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    pytest_args: Vec<OsString>,
}

type Variables = Vec<(&'static str, OsString)>;

pub fn run(checkout: &Checkout, options: &Options) -> Result<()> {
    match options.ci {
        true => packages::install(&[FOR_BUILDS, FOR_TESTS, FOR_OLD_KERNEL])?,
        false => packages::require(&[FOR_BUILDS, FOR_TESTS])?,
    }
    let python = Environment::with_tools(checkout)?.python();
    let mut variables = install_for_pytest(checkout)?;
    let pythons = job_pythons(checkout, &python, options.ci || options.all_torch)?;
    variables.push(("SYSTRACE_TEST_PYTHONS", pythons.clone()));
    variables.extend(
        options
            .all_torch
            .then(|| ("SYSTRACE_TEST_ALL_TORCH", "1".into())),
    );
    let systrace = cargo::systrace(checkout, Profile::Dev)?;
    variables.push(("SYSTRACE", systrace.clone().into()));
    let has_sources = checkout.prebuilt.is_none();
    if has_sources && conda::sysroot(checkout).is_some() {
        let archive = dist::make(checkout, Profile::Dev)?;
        variables.push(("SYSTRACE_TEST_RELEASE", archive.into()));
        let wheel = wheel::make(checkout, Profile::Dev)?;
        variables.push(("SYSTRACE_TEST_WHEEL", wheel.into()));
    }
    sim_gpu::build(checkout, &python)?;

    let root = Root::obtain("the tests, but not the build,")?;
    let pytest = || {
        let mut command = pytest(checkout, &root, &python);
        command.envs(variables.clone());
        command
    };
    if !options.pytest_args.is_empty() {
        return pytest().args(&options.pytest_args).run();
    }
    let cargo_test = |argument| {
        let mut command = cargo::command(checkout);
        command.arg("test").args(cargo::WORKSPACE).arg(argument);
        command
    };
    let task = |line| subtask(checkout, &systrace, line);

    // These count every wait for a core against the cause that they planted.
    let mut idle = pytest();
    idle.args(["-m", "timed", IDLE_TESTS]);
    let mut failed = stages::run_side_by_side(vec![("tests of idle time", idle)], Vec::new());

    // Compilers get what the other timed tests leave of the machine.
    let (mut timed, mut compiling) = (pytest(), Vec::new());
    timed.args(["-m", "timed", "--ignore", IDLE_TESTS]);
    compiling.extend(has_sources.then(|| ("building the Rust tests", cargo_test("--no-run"))));
    compiling.extend(options.ci.then(|| task("lint")));
    for (_, command) in &mut compiling {
        *command = at_lowest_priority(command);
    }
    let timed = vec![("timed tests", timed)];
    failed.extend(stages::run_side_by_side(timed, vec![compiling]));

    // sudo may have forgotten the password by now.
    Root::obtain("the other tests")?;
    let (mut untimed, mut beside) = (pytest(), vec![Vec::new()]);
    untimed.args(["-m", "not timed", "--numprocesses", &workers().to_string()]);
    if has_sources {
        let mut rust = cargo_test("--no-fail-fast");
        rust.args(root.cargo_runner());
        rust.envs(
            options
                .all_torch
                .then_some(("SYSTRACE_TEST_PYTHONS", pythons)),
        );
        beside[0].push(("Rust tests", rust));
    } else {
        eprintln!("xtask: leaving out the Rust tests, which need a build");
    }
    if options.ci {
        beside[0].push(task("gpu-check --run-simulated"));
        beside.push(vec![task("test-kernel"), task("soak --short")]);
    }
    let status = thread::scope(|scope| {
        scope.spawn(|| failed.extend(stages::run_side_by_side(Vec::new(), beside)));
        untimed.status()
    })?;
    match status.code() {
        Some(0) => {}
        // A job that is starved of cores can miss what a test waits for, so the answer that counts
        // is the one on a quiet machine.
        Some(SOME_TESTS_FAILED) => {
            let mut again = pytest();
            again.args(["-m", "not timed", "--last-failed", "--lfnf=none"]);
            let again = vec![("the failed tests, alone", again)];
            failed.extend(stages::run_side_by_side(again, Vec::new()));
        }
        _ => failed.push("pytest"),
    }
    stages::report(&failed)
}

/// Apart from the rest, as Spark needs Java and half a gigabyte.
pub fn run_spark(checkout: &Checkout) -> Result<()> {
    let spark = Environment::with_spark(checkout)?.python();
    run_file(
        checkout,
        "tests/test_spark.py",
        ("SYSTRACE_TEST_SPARK", spark),
    )
}

/// Apart from the rest, as vLLM is a large install and takes minutes to start.
pub fn run_vllm(checkout: &Checkout) -> Result<()> {
    let vllm = Environment::with_vllm(checkout)?.python();
    run_file(checkout, "tests/test_vllm.py", ("SYSTRACE_TEST_VLLM", vllm))
}

/// For tests that skip unless `variable` names what they need.
pub fn run_file(checkout: &Checkout, file: &str, variable: (&str, PathBuf)) -> Result<()> {
    let python = Environment::with_tools(checkout)?.python();
    let systrace = cargo::systrace(checkout, Profile::Dev)?;
    sim_gpu::build(checkout, &python)?;
    let root = Root::obtain("the test, but not the build,")?;
    let mut pytest = pytest(checkout, &root, &python);
    pytest
        .arg(file)
        .envs([("SYSTRACE", systrace), variable])
        .run()
}

fn pytest(checkout: &Checkout, root: &Root, python: &Path) -> Command {
    let mut cache = OsString::from("--override-ini=cache_dir=");
    cache.push(checkout.cache.join("pytest"));
    let mut pytest = root.command(checkout, python);
    pytest.args(["-m", "pytest"]).arg(cache);
    pytest
}

/// The programs that tests compare with or run on, and the variables that name them.
fn install_for_pytest(checkout: &Checkout) -> Result<Variables> {
    let found = [
        (
            "SYSTRACE_TEST_HTA",
            Some(Environment::with_hta(checkout)?.python()),
        ),
        (
            "SYSTRACE_TEST_XLA",
            Some(Environment::with_xla(checkout)?.python()),
        ),
        (
            "SYSTRACE_TEST_XLA_OLD",
            Some(Environment::with_old_xla(checkout)?.python()),
        ),
        ("SYSTRACE_TEST_OLD_GLIBC", conda::old_glibc(checkout)?),
        ("SYSTRACE_TEST_WEED", conda::weed(checkout)?),
    ];
    let found = found
        .into_iter()
        .filter_map(|(name, it)| Some((name, it?.into())));
    let cpythons = env::join_paths(conda::pythons(checkout)?)?;
    Ok(found
        .chain([("SYSTRACE_TEST_CPYTHONS", cpythons)])
        .collect())
}

fn job_pythons(checkout: &Checkout, default: &Path, with_others: bool) -> Result<OsString> {
    let mut pythons = vec![default.to_owned()];
    if with_others {
        for version in OTHER_TORCHES {
            pythons.push(Environment::with_torch(checkout, version)?.python());
        }
        pythons.extend(conda::torch_python(checkout)?);
    }
    Ok(env::join_paths(pythons)?)
}

/// Another task of this program, on the binary that has been built.
fn subtask<'a>(checkout: &Checkout, systrace: &Path, line: &'a str) -> Stage<'a> {
    let mut command = checkout.command(checkout.target.join("debug/xtask"));
    command.args(line.split(' ')).env("SYSTRACE", systrace);
    (line, command)
}

/// More than there are cores, since a test waits for about half of its time.
fn workers() -> usize {
    MOST_WORKERS.min(2 * thread::available_parallelism().map_or(1, usize::from))
}
