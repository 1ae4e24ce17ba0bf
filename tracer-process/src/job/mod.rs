//! The traced process, seen from outside.

mod candidates;
mod groups;
mod invitation;
pub mod libraries;
pub mod memory;
pub mod modules;
mod ranks;
mod servers;
mod sleepers;
pub mod unwind;

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use procfs::ProcError;
use procfs::process::{Process, Task};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

pub use self::candidates::{Candidate, candidates};
pub use self::groups::{Group, Groups, Unfinished};
pub use self::invitation::Invitation;
pub use self::libraries::open_regular;
pub use self::libraries::{Library, LibraryKind, Mapped};
pub use self::ranks::{Hint, is_launcher, setting};
pub use self::servers::{ServerRole, ServerTitle};

pub const NEEDS_ROOT: &str = "run systrace as root, with sudo";

/// The job's pid namespace, and its pid there.
#[derive(Clone, Copy, Debug)]
pub struct Namespace {
    pub device: u64,
    pub inode: u64,
    pub pid: u32,
}

/// A process, held by descriptor so that a reused pid is never mistaken for it.
pub struct Job {
    pid: u32,
    pidfd: OwnedFd,
    process: Process,
    pub invitation: Option<Invitation>,
}

impl Job {
    pub fn open(pid: u32) -> Result<Self> {
        let missing =
            || anyhow!("no process has pid {pid}: find the job's with `pgrep -af python`");
        let process = i32::try_from(pid).ok().and_then(|it| Process::new(it).ok());
        let process = process.ok_or_else(missing)?;
        if let Ok(status) = process.status()
            && status.tgid != status.pid
        {
            bail!(
                "{pid} is a thread: pass its process, `--pid {}`",
                status.tgid
            );
        }
        let number = Pid::from_raw(process.pid).ok_or_else(missing)?;
        let pidfd = pidfd_open(number, PidfdFlags::empty()).map_err(|error| match error {
            Errno::SRCH => missing(),
            _ => anyhow!("cannot hold process {pid} ({error}): systrace needs Linux 5.15 or later"),
        })?;
        // Its folder in /proc was opened first. If that still answers, both are of one process.
        process.open_relative("stat").map_err(|_| missing())?;
        Ok(Self {
            pid,
            pidfd,
            process,
            invitation: None,
        })
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Waits up to `timeout` for the job to exit, and tells whether it has.
    pub fn exits_within(&self, timeout: Duration) -> bool {
        let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
        let mut exit = [PollFd::new(self.pidfd.as_fd(), PollFlags::POLLIN)];
        poll(&mut exit, timeout) == Ok(1)
    }

    pub fn has_exited(&self) -> bool {
        self.exits_within(Duration::ZERO)
    }

    /// Of one that has exited, as `wait` gives it. Once its parent has it, only Linux 6.15 tells.
    pub fn wait_status(&self) -> Option<i32> {
        const GET_INFO: u32 = 0xc040_ff0b;
        const EXIT: u64 = 1 << 3;
        let zombie = self.process.stat().ok().filter(|it| it.state == 'Z');
        zombie.and_then(|it| it.exit_code).or_else(|| {
            // A `pidfd_info`, which starts with what is asked for and ends with the status.
            let mut info = [EXIT, 0, 0, 0, 0, 0, 0, 0];
            // SAFETY: the request holds the size of `info`.
            let failed =
                unsafe { libc::ioctl(self.pidfd.as_raw_fd(), GET_INFO as _, &raw mut info) };
            (failed == 0 && info[0] & EXIT != 0).then_some((info[7] >> 32) as i32)
        })
    }

    /// By a signal, or by a debugger.
    pub fn is_stopped(&self) -> bool {
        (self.process.stat()).is_ok_and(|it| matches!(it.state, 'T' | 't'))
    }

    /// Whether a thread runs or waits for a core. `None` if the job has no such thread.
    pub fn is_running(&self, tid: u32) -> Option<bool> {
        let thread = self.process.task_from_tid(tid.try_into().ok()?).ok()?;
        Some(thread.stat().ok()?.state == 'R')
    }

    /// What all of its threads have used.
    pub fn cpu_time(&self) -> Duration {
        let ticks = self.process.stat().map_or(0, |it| it.utime + it.stime);
        Duration::from_secs_f64(ticks as f64 / procfs::ticks_per_second() as f64)
    }

    /// One of its files in /proc. This fails once it has gone, whoever has its pid by then.
    pub(crate) fn file(&self, name: &str) -> io::Result<File> {
        self.process
            .open_relative(name)
            .map_err(|error| match error {
                ProcError::PermissionDenied(_) => ErrorKind::PermissionDenied.into(),
                ProcError::Io(error, _) => error,
                _ => Errno::SRCH.into(),
            })
    }

    pub fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.file(name)?.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn command(&self) -> String {
        let words = self.read("cmdline").unwrap_or_default();
        String::from_utf8_lossy(&words)
            .trim_end_matches('\0')
            .replace('\0', " ")
    }

    pub fn namespace(&self) -> Result<Namespace> {
        let file = self.file("ns/pid").and_then(|it| it.metadata());
        let file = file.map_err(|error| self.explain(error))?;
        let pids = self.process.status().context("the job has exited")?.nspid;
        let innermost = pids.and_then(|pids| pids.last().copied());
        // The kernel compares its own encoding of device numbers, not the one that stat gives.
        let (major, minor) = (libc::major(file.dev()), libc::minor(file.dev()));
        Ok(Namespace {
            device: u64::from(major) << 20 | u64::from(minor),
            inode: file.ino(),
            pid: innermost.map_or(self.pid, |pid| pid as u32),
        })
    }

    /// The libraries worth probing that the job has mapped now.
    pub fn libraries(&self) -> Result<Vec<Library>> {
        let maps = self.read("maps");
        let maps = maps.map_err(|error| self.explain(error))?;
        Ok(libraries::parse(self.pid, &maps))
    }

    pub fn mapped_code(&self) -> io::Result<Vec<Mapped>> {
        Ok(libraries::code(self.pid, &self.read("maps")?).collect())
    }

    pub fn threads(&self) -> impl Iterator<Item = Task> {
        self.process.tasks().into_iter().flatten().flatten()
    }

    pub fn children(&self) -> impl Iterator<Item = Self> {
        let pids = (self.threads()).flat_map(|task| task.children().unwrap_or_default());
        pids.filter_map(|pid| Self::open(pid).ok())
    }

    pub fn resident_bytes(&self) -> Option<u64> {
        Some(self.process.statm().ok()?.resident * procfs::page_size())
    }

    /// The resident memory that is no file's, and is shared with nobody.
    pub fn private_bytes(&self) -> Option<u64> {
        let pages = self.process.statm().ok()?;
        Some(pages.resident.saturating_sub(pages.shared) * procfs::page_size())
    }

    pub fn descendants(&self) -> Vec<Self> {
        let with_own = |child: Self| child.descendants().into_iter().chain([child]);
        self.children().flat_map(with_own).collect()
    }

    /// Descendants that have a traceable library: what a launcher's pid was probably meant for.
    pub fn traceable_descendants(&self) -> Vec<u32> {
        let found = self.children().flat_map(|child| {
            let libraries = child.libraries().unwrap_or_default();
            if libraries.iter().any(|it| it.kind.is_traceable()) {
                vec![child.pid]
            } else {
                child.traceable_descendants()
            }
        });
        found.collect()
    }

    fn explain(&self, error: io::Error) -> anyhow::Error {
        let pid = self.pid;
        match error.kind() {
            ErrorKind::PermissionDenied => {
                anyhow!("no permission to inspect process {pid}: {NEEDS_ROOT}")
            }
            _ => anyhow!("cannot inspect process {pid}, which may have exited: {error}"),
        }
    }
}

/// Spells out the options that would trace these processes.
pub fn pid_options(pids: &[u32]) -> String {
    let options: Vec<_> = pids.iter().map(|pid| format!("--pid {pid}")).collect();
    options.join(" or ")
}
