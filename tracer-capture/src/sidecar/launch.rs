//! Has a job load the sidecar with no ptrace: a command that we start through the CUDA driver, NVTX
//! or the loader, and a job that has invited us by itself.
//!
//! The library and the channel are memfds. So they work for any user, leave no file behind, and
//! have no path that someone else could take once we are gone.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, bail};
use nix::fcntl::{FcntlArg, FdFlag, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use tracer_common::sidecar::CHANNEL_VARIABLE;
use tracer_process::job::setting;
use tracer_process::payload::Payload;

use super::channel::Channel;

const INJECTION_VARIABLE: &str = "CUDA_INJECTION64_PATH";
pub const NVTX_VARIABLE: &str = "NVTX_INJECTION64_PATH";
const PRELOAD_VARIABLE: &str = "LD_PRELOAD";
const CANNOT_PREPARE: &str = "cannot prepare the sidecar for the job";

/// A child that closes what it inherits keeps the variables. It is unlikely to reuse such a number.
const HIGH_DESCRIPTORS: [i32; 2] = [1000, 100];

pub fn prepare(command: &mut Command, library: &Payload, preloads: bool) -> Result<Channel> {
    if let Some(tool) = setting(command, INJECTION_VARIABLE) {
        bail!(
            "{INJECTION_VARIABLE} already names another tool ({tool:?}), and CUDA loads only one; \
             unset it, or pass --no-inject to trace without device activity"
        );
    }

    let (channel, [image, jobs_end]) = make(library)?;
    let inherited = [renumber(&image)?, renumber(&jobs_end)?];
    let [image_fd, channel_fd] = inherited.each_ref().map(|fd| fd.as_raw_fd().to_string());

    let path = OsString::from(library.path(&image_fd));
    command.env(INJECTION_VARIABLE, &path);
    if setting(command, NVTX_VARIABLE).is_none() {
        command.env(NVTX_VARIABLE, &path);
    }
    if preloads {
        let mut preload = setting(command, PRELOAD_VARIABLE).unwrap_or_default();
        if !preload.is_empty() {
            preload.push(":");
        }
        preload.push(&path);
        command.env(PRELOAD_VARIABLE, preload);
    }
    command.env(CHANNEL_VARIABLE, channel_fd);
    let inherit = move || {
        for fd in &inherited {
            fcntl(fd, FcntlArg::F_SETFD(FdFlag::empty()))?;
        }
        Ok(())
    };
    // SAFETY: `fcntl` is safe between fork and exec, and nothing is allocated.
    unsafe { command.pre_exec(inherit) };
    Ok(channel)
}

/// Our end of the channel, and for the job the library and its own end.
pub fn make(library: &Payload) -> Result<(Channel, [File; 2])> {
    let make = || -> Result<_> {
        let (mut image, shared) = (memfd("systrace-so")?, memfd("systrace-io")?);
        image.write_all(library.image)?;
        fcntl(
            &image,
            FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW),
        )?;
        let link = format!("/proc/self/fd/{}", shared.as_raw_fd());
        let jobs_end = File::options().read(true).write(true).open(link)?;
        Ok((Channel::create(shared)?, [image, jobs_end]))
    };
    make().context(CANNOT_PREPARE)
}

fn memfd(name: &str) -> nix::Result<File> {
    memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING).map(File::from)
}

fn renumber(file: &File) -> Result<OwnedFd> {
    let [high, lower] = HIGH_DESCRIPTORS;
    let copy = |least| fcntl(file, FcntlArg::F_DUPFD_CLOEXEC(least));
    let fd = copy(high)
        .or_else(|_| copy(lower))
        .context(CANNOT_PREPARE)?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
