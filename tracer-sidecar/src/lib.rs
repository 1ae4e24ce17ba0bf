//! The library that runs inside the traced job and sends CUPTI's records and the frameworks'
//! operators to the collector.
//!
//! It is never unloaded, and serves one capture at a time.
#![cfg(target_arch = "x86_64")]

mod channel;
mod cupti;
mod device;
mod frameworks;
mod image;
mod link_name;
mod linkage;
mod nvtx;
mod old_glibc;
mod preload;
mod process;
mod session;
mod sink;
mod stacks;
mod torch;
mod writer;

use std::ffi::c_int;

use crate::process::contain;

/// Runs a whole capture on the thread that the injector made. Takes over the descriptor.
#[unsafe(no_mangle)]
pub extern "C" fn systrace_injected(channel: c_int) {
    contain(|| session::injected(channel));
}

/// The same on a new thread, for a job that has loaded us itself. Returns whether one started.
#[unsafe(no_mangle)]
pub extern "C" fn systrace_invited(channel: c_int) -> c_int {
    let start = || session::spawn(move || systrace_injected(channel));
    c_int::from(process::without_signals(start) == Some(true))
}

/// Called by the CUDA driver while it initialises, because `CUDA_INJECTION64_PATH` names us.
#[unsafe(no_mangle)]
pub extern "C" fn InitializeInjection() -> c_int {
    contain(session::with_cuda);
    // Always success: the job goes on, traced or not.
    1
}
