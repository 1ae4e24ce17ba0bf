//! `cargo xtask`: each task installs and builds what it needs. See docs/development.md.

mod bench;
mod cargo;
mod checkout;
mod command;
mod conda;
mod demo;
mod dist;
mod freshness;
mod fuzz;
mod gpu_check;
mod installer;
mod lint;
mod packages;
mod python;
mod sim_gpu;
mod soak;
mod stages;
mod sudo;
mod test;
mod test_kernel;
mod wheel;

use std::env;
use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::checkout::Checkout;
use crate::command::Run;

/// Set-up, tests, benchmarks and bundles for systrace
#[derive(Parser)]
#[command(bin_name = "cargo xtask", after_help = ENVIRONMENT_HELP)]
enum Task {
    /// Start an example training job, attach to it, and print the summary
    Demo,
    /// Run the Rust tests and the end-to-end tests
    Test(test::Options),
    /// Capture on Debian's Linux 6.1 under QEMU, and compare with this machine's results
    TestKernel,
    /// Run the manual's Spark queries on real Spark, beside systrace
    Spark,
    /// Trace a real vLLM server on the simulated GPU
    Vllm,
    /// Measure memory and the time to stop in a long capture of a busy vLLM server
    #[command(disable_help_flag = true)]
    BenchServing {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        options: Vec<OsString>,
    },
    /// Attach to jobs or launch them 1,000 times, with faults, and check that they are unharmed
    #[command(disable_help_flag = true)]
    Soak {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        options: Vec<OsString>,
    },
    /// Run libFuzzer on the decoders of what a job controls
    Fuzz {
        /// For each target
        #[arg(long, default_value_t = 60)]
        seconds: u32,
        /// [default: all]
        target: Option<String>,
    },
    /// Make the wheel and the release archive
    Dist,
    /// Run rustfmt, clippy, ruff and mypy
    Lint,
    /// Measure the added step time beside torch.profiler's, on the simulated GPU
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        options: Vec<OsString>,
    },
    /// Measure import, report and export on large files, beside HolisticTraceAnalysis
    #[command(disable_help_flag = true)]
    BenchImport {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        options: Vec<OsString>,
    },
    /// Measure the report on a generated trace of 1,024 ranks and 100 million events
    BenchRanks,
    /// Measure how soon a million rows reach pandas
    BenchPandas,
    /// Grow each dimension of a trace tenfold, and measure every command on it
    BenchScale,
    /// Run a command on the simulated GPU, with `python` and `systrace` on its PATH
    SimGpu {
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Make the bundle that checks systrace on a GPU host
    GpuCheck {
        /// Pack the tests' build instead, and run the short form on the simulated GPU
        #[arg(long)]
        run_simulated: bool,
    },
}

const ENVIRONMENT_HELP: &str = "\
Environment:
  SYSTRACE_CACHE  Where Python environments and results go [default: ~/.cache/systrace]
  SYSTRACE        A prebuilt systrace binary, to use instead of building one";

fn main() -> ExitCode {
    if let Some(status) = fuzz::wrap_rustc() {
        return status;
    }
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(task: Task) -> Result<()> {
    let checkout = Checkout::find()?;
    if freshness::claim(&checkout)? {
        let mut again = cargo::command(&checkout);
        again.current_dir(env::current_dir()?).arg("xtask");
        return Err(again.args(env::args_os().skip(1)).hand_over());
    }
    let outcome = perform(task, &checkout);
    outcome.and(freshness::record(&checkout))
}

fn perform(task: Task, checkout: &Checkout) -> Result<()> {
    match task {
        Task::Demo => demo::run(checkout),
        Task::Test(options) => test::run(checkout, &options),
        Task::TestKernel => test_kernel::run(checkout),
        Task::Spark => test::run_spark(checkout),
        Task::Vllm => test::run_vllm(checkout),
        Task::BenchServing { options } => bench::run_serving(checkout, &options),
        Task::BenchRanks => bench::run_module(checkout, "bench.ranks"),
        Task::BenchPandas => bench::run_pandas(checkout),
        Task::BenchScale => bench::run_module(checkout, "bench.scale"),
        Task::Soak { options } => soak::run(checkout, &options),
        Task::Fuzz { seconds, target } => fuzz::run(checkout, seconds, target.as_deref()),
        Task::Dist => dist::run(checkout),
        Task::Lint => lint::run(checkout),
        Task::Bench { options } => bench::run(checkout, &options),
        Task::BenchImport { options } => bench::run_import(checkout, &options),
        Task::SimGpu { command } => sim_gpu::run(checkout, &command),
        Task::GpuCheck { run_simulated } => gpu_check::run(checkout, run_simulated),
    }
}
