//! The one architecture that can be captured. Traces can be read on any.

use anyhow::{Result, ensure};

pub fn check() -> Result<()> {
    let system = nix::sys::utsname::uname()?;
    let machine = system.machine().to_string_lossy();
    ensure!(
        cfg!(target_arch = "x86_64") && machine == "x86_64",
        "this machine is {machine}, and systrace captures only on x86-64: record with \
         torch.profiler or Nsight Systems here, and give their files to `systrace report`"
    );
    Ok(())
}
