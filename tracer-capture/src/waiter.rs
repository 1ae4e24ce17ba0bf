//! The process that stands between a launched job and whoever started systrace.
//!
//! When the process that they started ends, sudo closes the job's terminal, and Slurm, systemd and
//! a container's init end the job. So that process does nothing but wait, and a child of it traces.
//! `ps` shows it as `job-keeper`.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Command, ExitStatus};
use std::sync::OnceLock;

use anyhow::Result;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::prctl;
use nix::sys::signal::Signal::{
    SIGCHLD, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2,
};
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, kill, signal};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{ForkResult, Pid, fork};

use crate::console::say;
use crate::interrupt::{end_signal, is_ignored};

/// A supervisor knows only the waiter's pid, and the job may want to checkpoint.
const FOR_THE_JOB: [Signal; 3] = [SIGTERM, SIGUSR1, SIGUSR2];
const FOR_THE_TRACER: [Signal; 3] = [SIGINT, SIGTERM, SIGHUP];

static TO_WAITER: OnceLock<PipeWriter> = OnceLock::new();

/// Returns `None` in the tracer, and in the waiter the status to exit with once all is over.
///
/// # Safety
/// The process must have one thread.
pub unsafe fn split() -> Result<Option<u8>> {
    let (from_job, to_waiter) = io::pipe()?;
    fcntl(&from_job, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    let awaited = (FOR_THE_JOB.into_iter().chain(FOR_THE_TRACER))
        .filter(|&it| it != SIGHUP || !is_ignored(it as i32))
        .chain([SIGCHLD, SIGQUIT]);
    let awaited = SigSet::from_iter(awaited);
    let usual_mask = awaited.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    prctl::set_child_subreaper(true)?;
    // SAFETY: no handler is set, and there is no other thread.
    let forked = unsafe { signal(SIGCHLD, SigHandler::SigDfl).and_then(|_| fork())? };
    let ForkResult::Parent { child: tracer } = forked else {
        TO_WAITER.get_or_init(|| to_waiter);
        usual_mask.thread_set_mask()?;
        return Ok(None);
    };
    // So that `pkill systrace` spares it.
    let _ = prctl::set_name(c"job-keeper");
    let waiter = Waiter {
        tracer,
        from_job,
        job: None,
        tracer_status: None,
        job_status: None,
    };
    waiter.wait(awaited).map(Some)
}

/// Has the job tell the waiter of itself, and the tracer end if the waiter is killed.
pub fn entrust(command: &mut Command) {
    let Some(mut pipe) = TO_WAITER.get() else {
        return;
    };
    let _ = prctl::set_pdeathsig(SIGKILL);
    // SAFETY: `getpid` and `write` are safe between fork and exec.
    unsafe { command.pre_exec(move || pipe.write_all(&process::id().to_ne_bytes())) };
}

/// As a shell gives it.
pub fn status_code(status: ExitStatus) -> u8 {
    let by_signal = status.signal().map(|signal| 128 + signal);
    status.code().or(by_signal).unwrap_or(0) as u8
}

struct Waiter {
    tracer: Pid,
    from_job: PipeReader,
    job: Option<Pid>,
    tracer_status: Option<ExitStatus>,
    /// Known only if the job has outlived the tracer.
    job_status: Option<ExitStatus>,
}

impl Waiter {
    fn wait(mut self, awaited: SigSet) -> Result<u8> {
        let (mut is_ending, mut has_said) = (false, false);
        loop {
            let signal = awaited.wait()?;
            self.reap();
            if let Some(ours) = self.tracer_status {
                match (self.job_status, self.job().filter(|&it| is_our_child(it))) {
                    (Some(theirs), _) => return Ok(status_code(theirs)),
                    (None, None) => return Ok(status_code(ours)),
                    (None, Some(_)) if has_said => {}
                    (None, Some(job)) => say(&format!(
                        "the tracer has ended ({ours}); waiting for process {job}, which runs on \
                         untraced"
                    )),
                }
                has_said = true;
            } else if FOR_THE_TRACER.contains(&signal) {
                // Not the signal itself, which the tracer may also have had from the terminal.
                let relayed = if is_ending {
                    libc::SIGKILL
                } else {
                    end_signal()
                };
                // SAFETY: it takes no pointer.
                unsafe { libc::kill(self.tracer.as_raw(), relayed) };
                is_ending = true;
            }
            if let Some(job) = self.job().filter(|_| FOR_THE_JOB.contains(&signal)) {
                let _ = kill(job, signal);
            }
        }
    }

    fn job(&mut self) -> Option<Pid> {
        let mut pid = [0; 4];
        if self.job.is_none() && self.from_job.read_exact(&mut pid).is_ok() {
            self.job = Some(Pid::from_raw(i32::from_ne_bytes(pid)));
        }
        self.job
    }

    /// The job's orphans come to the waiter too.
    fn reap(&mut self) {
        let mut status = 0;
        // SAFETY: the pointer is to a live integer.
        while let pid @ 1.. = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) } {
            let (pid, status) = (Pid::from_raw(pid), Some(ExitStatus::from_raw(status)));
            if pid == self.tracer {
                self.tracer_status = status;
            } else if Some(pid) == self.job() {
                self.job_status = status;
            }
        }
    }
}

fn is_our_child(pid: Pid) -> bool {
    let only_look = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    waitid(Id::Pid(pid), only_look) != Err(nix::Error::ECHILD)
}
