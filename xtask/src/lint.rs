//! `cargo xtask lint`.

use anyhow::Result;

use crate::cargo;
use crate::checkout::Checkout;
use crate::python::Environment;
use crate::stages::run_stages;

pub fn run(checkout: &Checkout) -> Result<()> {
    let python = Environment::with_tools(checkout)?.python();
    let tool = |name: &str, arguments: &[&str]| {
        let mut command = checkout.command(&python);
        command.args(["-m", name]).args(arguments);
        command.arg("--cache-dir").arg(checkout.cache.join(name));
        command
    };
    let cargo_in = |folder: &str, arguments: &[&str]| {
        let mut command = cargo::command(checkout);
        command.current_dir(checkout.root.join(folder));
        command.args(arguments);
        command
    };
    let clippy = |folder, scope: &[&str]| {
        cargo_in(
            folder,
            &[&["clippy"], scope, &["--", "-Dwarnings"]].concat(),
        )
    };
    let everything = [&cargo::WORKSPACE[..], &["--all-targets"]].concat();

    // The eBPF crate is outside the workspace.
    run_stages([
        ("rustfmt", cargo_in(".", &["fmt", "--all", "--check"])),
        (
            "rustfmt (eBPF)",
            cargo_in("tracer-ebpf", &["fmt", "--check"]),
        ),
        ("ruff check", tool("ruff", &["check"])),
        ("ruff format", tool("ruff", &["format", "--check"])),
        ("mypy", tool("mypy", &[])),
        ("clippy", clippy(".", &everything)),
        ("clippy (eBPF)", clippy("tracer-ebpf", &[])),
    ])
}
