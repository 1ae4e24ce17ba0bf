//! The right to open perf events, which the stack sampler and single uprobe links need.

use std::{fs, io};

use perf_event::Builder;
use perf_event::events::Software;

/// From 3 on, Debian's and Ubuntu's kernels take no other capability.
#[derive(Debug, thiserror::Error)]
#[error(
    "kernel.perf_event_paranoid is {0}, which forbids perf events; run with sudo or \
     CAP_SYS_ADMIN, or `sudo sysctl kernel.perf_event_paranoid=2`"
)]
pub struct Paranoid(i32);

/// Other kernels ignore the higher levels, so it is tried.
pub fn check_paranoia() -> Result<(), Paranoid> {
    let level = fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap_or_default();
    let is_denied = |error: io::Error| error.raw_os_error() == Some(libc::EACCES);
    match level.trim().parse() {
        Ok(level @ 3..) if Builder::new(Software::DUMMY).build().is_err_and(is_denied) => {
            Err(Paranoid(level))
        }
        _ => Ok(()),
    }
}
