//! What a capture needs of the machine.

use std::ffi::c_int;
use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::{fs, io};

use anyhow::{Context, Result};
use nvml_wrapper::Nvml;
use rustix::thread::{CapabilitySet, capabilities};
use tracer_process::job::NEEDS_ROOT;

use super::{Outcome, Status};
use crate::monitors::{stacks, threads};
use crate::perf::Paranoid;
use crate::probes::Probes;
use crate::probes::plan::Scope;
use crate::ring;
use crate::sidecar::{Orders, Sidecar};

pub const PTRACE_FIX: &str = "run with sudo, or with CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH";
const PROGRAMS_LOAD: &str = "eBPF programs load";
const NEEDS_RIGHTS: &str = "it cannot be tried without the rights above";

/// The findings on rights and on the kernel.
pub fn probes() -> (Outcome, Outcome) {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let linux = format!("Linux {}", release.trim());
    let refused = |error| {
        let fix = "use Linux 5.15 or later with CONFIG_UPROBE_EVENTS, and no sandbox such as \
                   gVisor. Until then, the sidecar records steps, operators and kernels alone";
        Outcome::failed(
            format!("{linux} refuses probes: {}", ring::reason(&error)),
            fix,
        )
    };
    let probes = match Probes::load() {
        Ok(probes) => probes,
        Err(error) if error.to_string().contains(NEEDS_ROOT) => {
            let kernel = Outcome::skipped(format!("{linux}: {NEEDS_RIGHTS}"));
            return (lacking_rights(), kernel);
        }
        Err(error) if error.is::<Paranoid>() => {
            let kernel = Outcome::refused(&format!("{linux} attaches no probe, as {error}"), "");
            return (Outcome::ok(PROGRAMS_LOAD), kernel);
        }
        Err(error) => return (Outcome::skipped("the kernel refuses first"), refused(error)),
    };
    let kernel = match (probes.scope(), probes.try_out()) {
        (_, Err(error)) if is_denied(&error) => {
            let fix = "run with sudo, or add CAP_SYS_ADMIN";
            Outcome::failed(format!("{linux} wants more rights to attach a probe"), fix)
        }
        (_, Err(error)) => refused(error),
        (Scope::Everything, Ok(())) => Outcome::ok(format!("{linux}: a probe fired")),
        (Scope::Common, Ok(())) => Outcome::warning(
            format!(
                "{linux} lacks working uprobe_multi, so detaching is slow, and --no-inject records only common operators"
            ),
            "use Linux 6.10 or later",
        ),
    };
    (Outcome::ok(PROGRAMS_LOAD), kernel)
}

/// Attaching answers `EACCES` as well, which from loading would be the verifier's refusal.
fn is_denied(error: &anyhow::Error) -> bool {
    let mut causes = error
        .chain()
        .filter_map(|it| it.downcast_ref::<io::Error>());
    causes.any(|it| it.kind() == io::ErrorKind::PermissionDenied)
}

fn lacking_rights() -> Outcome {
    let found = "eBPF programs may not be loaded";
    let users = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let is_nested = users
        .split_whitespace()
        .nth(2)
        .is_some_and(|it| it != "4294967295");
    let has_them =
        has(CapabilitySet::SYS_ADMIN) || has(CapabilitySet::BPF | CapabilitySet::PERFMON);
    match (is_nested, has_them) {
        (true, _) => Outcome::failed(
            format!("{found} in a user namespace"),
            "run systrace on the host, which can trace a job in any container",
        ),
        (_, true) => Outcome::failed(
            format!("{found}, although the capabilities are there"),
            "allow the bpf call in the seccomp or security profile, or run systrace on the host",
        ),
        _ => Outcome::failed(
            found,
            "run with sudo, or with CAP_BPF and CAP_PERFMON. `systrace -- COMMAND` needs neither",
        ),
    }
}

fn has(wanted: CapabilitySet) -> bool {
    capabilities(None).is_ok_and(|it| it.effective.contains(wanted))
}

pub fn btf(has_rights: bool) -> Outcome {
    match threads::try_out() {
        Ok(()) => Outcome::ok("the scheduler's tracepoints attach"),
        Err(error) if !has_rights && error.to_string() == NEEDS_ROOT => {
            Outcome::skipped(format!("it is there, and {NEEDS_RIGHTS}"))
        }
        Err(error) => Outcome::warning(
            format!("no thread states: {error:#}"),
            "use a kernel with CONFIG_DEBUG_INFO_BTF, and in a container mount /sys/kernel/btf",
        ),
    }
}

pub fn perf_events(has_rights: bool) -> Outcome {
    match has_rights.then(stacks::try_out) {
        None => Outcome::skipped(NEEDS_RIGHTS),
        Some(Ok(())) => Outcome::ok("the stack sampler starts"),
        Some(Err(error)) => Outcome {
            status: Status::Warning,
            ..Outcome::refused(
                &format!("no --stacks: {error:#}"),
                "allow the perf_event_open call, or run systrace on the host",
            )
        },
    }
}

/// Tries it on a child of our own.
pub fn ptrace() -> Outcome {
    let mut cat = Command::new("cat");
    let cat = cat.stdin(Stdio::piped()).stdout(Stdio::piped());
    let Ok(mut child) = cat.spawn() else {
        return Outcome::skipped("there is no `cat` to try it on: pass --pid");
    };
    let injected = wait_for_echo(&mut child)
        .and_then(|()| Sidecar::inject(child.id(), Orders::default()).map(drop));
    let _ = (child.kill(), child.wait());
    let yama = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    match injected {
        Err(error) => Outcome::refused(&format!("{error:#}"), PTRACE_FIX),
        Ok(()) if has(CapabilitySet::SYS_PTRACE) => Outcome::ok("the sidecar entered a process"),
        Ok(()) if yama.trim() == "1" => Outcome::failed(
            "Yama allows it only for commands that we launch",
            PTRACE_FIX,
        ),
        Ok(()) => Outcome::warning("the sidecar can enter only your own jobs", PTRACE_FIX),
    }
}

/// `spawn` returns before `exec` has ended, even while the child still has our memory.
fn wait_for_echo(cat: &mut Child) -> Result<()> {
    let pipes = cat.stdin.as_mut().zip(cat.stdout.as_mut());
    let (input, output) = pipes.context("`cat` has no pipes")?;
    let echo = (input.write_all(b"\n")).and_then(|()| output.read_exact(&mut [0]));
    echo.context("`cat`, on which it is tried, does not run; pass --pid")
}

pub fn driver() -> Outcome {
    type GetVersion = unsafe extern "C" fn(*mut c_int) -> c_int;
    let mut version = 0;
    // SAFETY: the names are C strings, and the function has this signature in every release.
    unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY);
        if !library.is_null() {
            let function = libc::dlsym(library, c"cuDriverGetVersion".as_ptr());
            let function = std::mem::transmute::<*mut libc::c_void, Option<GetVersion>>(function);
            function.map(|get| get(&mut version));
        }
    }
    let found = format!(
        "it supports CUDA {}.{}",
        version / 1000,
        version % 1000 / 10
    );
    match version {
        0 => Outcome::warning(
            "there is no libcuda.so.1 here, so only jobs on the CPU or in containers can run",
            "install NVIDIA's driver, or pass --pid to look at the job's own",
        ),
        ..11080 => Outcome::failed(found, "install driver 520 or later, for CUDA 11.8"),
        _ => Outcome::ok(found),
    }
}

pub fn nvml() -> Outcome {
    match Nvml::init() {
        Ok(_) => Outcome::ok("it starts"),
        Err(error) => Outcome::warning(
            format!("no GPU counters: {error}").replace("a libloading error occurred: ", ""),
            "install the driver's libnvidia-ml.so.1. A container gets it with the capability `utility`",
        ),
    }
}
