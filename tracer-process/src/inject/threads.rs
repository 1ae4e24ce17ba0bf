//! What `/proc` says about a process's threads, which costs them nothing.

use std::{fs, io};

use anyhow::{Context, Result, bail};

use super::REMEDY;

/// The text of `/proc/TID/status`.
pub struct Status {
    pub tid: u32,
    text: String,
}

impl Status {
    pub fn read(tid: u32) -> io::Result<Self> {
        // A thread's name can be any bytes.
        let text = String::from_utf8_lossy(&fs::read(format!("/proc/{tid}/status"))?).into_owned();
        Ok(Self { tid, text })
    }

    /// Empty if the kernel has no such field.
    pub fn field(&self, name: &str) -> &str {
        let mut lines = self.text.lines();
        lines
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
            .map_or("", str::trim)
    }

    pub fn has_shadow_stack(&self) -> bool {
        self.field("x86_Thread_features").contains("shstk")
    }
}

pub fn check_process(pid: u32) -> Result<()> {
    let status = Status::read(pid).with_context(|| format!("process {pid} has exited"))?;
    let tracer = status.field("TracerPid");
    if tracer != "0" {
        bail!(
            "process {pid} is already traced by process {tracer}; detach that debugger, {REMEDY}"
        );
    }
    if status.field("State").starts_with('T') {
        bail!("process {pid} is stopped; let it go on with `kill -CONT {pid}`");
    }
    Ok(())
}

/// The threads that can be stopped without the job noticing, best first.
pub fn candidates(pid: u32) -> Result<Vec<u32>> {
    let gone = || format!("process {pid} has exited");
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).with_context(gone)?;
    let mut ranked: Vec<_> = tasks
        .filter_map(|task| {
            let task = task.ok()?;
            let tid: u32 = task.file_name().to_str()?.parse().ok()?;
            let rank = rank(&fs::read_to_string(task.path().join("syscall")).ok()?)?;
            // The main thread is the one that signals go to, and usually the one doing the work.
            Some((rank, tid == pid, tid))
        })
        .collect();
    if ranked.is_empty() && !Status::read(pid).is_ok_and(|it| !it.field("State").starts_with('Z')) {
        bail!(gone());
    }
    ranked.sort_unstable();
    Ok(ranked.into_iter().map(|(.., tid)| tid).collect())
}

/// `None` for a call that a stop could cut short, such as a write that is half done.
fn rank(syscall: &str) -> Option<u8> {
    let Ok(call) = syscall.split_whitespace().next()?.parse() else {
        return Some(1);
    };
    match call {
        libc::SYS_futex
        | libc::SYS_nanosleep
        | libc::SYS_clock_nanosleep
        | libc::SYS_restart_syscall
        | libc::SYS_poll
        | libc::SYS_ppoll
        | libc::SYS_select
        | libc::SYS_pselect6
        | libc::SYS_pause
        | libc::SYS_rt_sigsuspend
        | libc::SYS_wait4
        | libc::SYS_waitid => Some(0),
        // If these have a timeout, it starts again.
        libc::SYS_read
        | libc::SYS_readv
        | libc::SYS_accept
        | libc::SYS_accept4
        | libc::SYS_epoll_wait
        | libc::SYS_epoll_pwait
        | libc::SYS_rt_sigtimedwait => Some(2),
        _ => None,
    }
}
