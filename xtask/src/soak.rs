//! `cargo xtask soak`. The soak itself is in soak/.

use std::ffi::OsString;

use anyhow::Result;

use crate::cargo::Profile;
use crate::checkout::Checkout;
use crate::command::Run;
use crate::python::Environment;
use crate::sudo::Root;
use crate::{cargo, sim_gpu};

pub fn run(checkout: &Checkout, options: &[OsString]) -> Result<()> {
    let python = Environment::with_tools(checkout)?.python();
    let xla = Environment::with_xla(checkout)?.python();
    let systrace = cargo::systrace(checkout, Profile::Dev)?;
    sim_gpu::build(checkout, &python)?;
    Root::obtain("the soak, but not the build,")?
        .command(checkout, &python)
        .args(sim_gpu::launcher(checkout))
        .arg(&python)
        .args(["-m", "soak"])
        .args(options)
        .env("SYSTRACE", systrace)
        .env("SYSTRACE_TEST_XLA", xla)
        .run()
}
