//! One thread, stopped with ptrace until the value is dropped.
//!
//! Stops are never collected with `wait`. So the tracer cannot swallow its child's exit status,
//! and if it dies while a signal is on its way, the kernel still delivers that signal.

use std::ffi::c_void;
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use libc::user_regs_struct;
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::unistd::Pid;

use super::safe_point::Unsafe;

const STOP_LIMIT: Duration = Duration::from_secs(1);
const PTRACE_SECCOMP_GET_FILTER: u32 = 0x420c;

// What an interrupted system call returns inside the kernel.
const ERESTARTSYS: i64 = 512;
const ERESTARTNOHAND: i64 = 514;
const ERESTART_RESTARTBLOCK: i64 = 516;

/// Waits that fail with `EINTR` after a mere stop, having done nothing (see signal(7)).
const IMPATIENT_CALLS: [i64; 12] = [
    libc::SYS_epoll_wait,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_accept,
    libc::SYS_accept4,
];

pub struct Tracee {
    tid: Pid,
    /// The signal that it was about to receive, or zero.
    signal: i32,
    pub registers: user_regs_struct,
}

impl Tracee {
    /// After [`Unsafe::NotStopped`] the thread stays attached until the calling thread ends.
    pub fn stop(tid: u32) -> Result<Self, Unsafe> {
        let tid = Pid::from_raw(tid as i32);
        ptrace::seize(tid, ptrace::Options::empty()).map_err(|_| Unsafe::NotAttached)?;
        ptrace::interrupt(tid).map_err(|_| Unsafe::NotStopped)?;
        let start = Instant::now();
        let stop = loop {
            match ptrace::getsiginfo(tid) {
                Ok(stop) => break stop,
                Err(_) if start.elapsed() > STOP_LIMIT => return Err(Unsafe::NotStopped),
                Err(_) => thread::sleep(start.elapsed() / 4),
            }
        };
        let is_event = stop.si_code >> 8 == libc::PTRACE_EVENT_STOP;
        let mut tracee = Self {
            tid,
            signal: if is_event { 0 } else { stop.si_signo },
            registers: ptrace::getregs(tid).map_err(|_| Unsafe::NotStopped)?,
        };
        let call = tracee.registers.orig_rax as i64;
        if IMPATIENT_CALLS.contains(&call) && tracee.registers.rax as i64 == -i64::from(libc::EINTR)
        {
            // The kernel now repeats the call, unless a real signal has a handler to run.
            tracee.registers.rax = -ERESTARTNOHAND as u64;
            ptrace::setregs(tid, tracee.registers).map_err(|_| Unsafe::NotStopped)?;
        }
        if !is_event || stop.si_signo != libc::SIGTRAP {
            return Err(Unsafe::Signalled);
        }
        Ok(tracee)
    }

    /// The registers with which it would go on, once the kernel had restarted its system call.
    pub fn resumption(&self) -> user_regs_struct {
        let mut registers = self.registers;
        if was_blocked(&registers) {
            registers.rax = match -(registers.rax as i64) {
                ERESTART_RESTARTBLOCK => libc::SYS_restart_syscall as u64,
                _ => registers.orig_rax,
            };
            // Back to the `syscall` instruction.
            registers.rip -= 2;
        }
        registers
    }

    /// Writes whole words, even to read-only code.
    pub fn patch(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        for (index, word) in bytes.as_chunks().0.iter().enumerate() {
            let address = address as usize + 8 * index;
            ptrace::write(self.tid, address as *mut c_void, i64::from_ne_bytes(*word))?;
        }
        Ok(())
    }

    /// Lets it go on at `code` with `stack`, outside any system call.
    pub fn jump(self, code: u64, stack: u64) -> io::Result<()> {
        let registers = user_regs_struct {
            rip: code,
            rsp: stack,
            orig_rax: u64::MAX,
            ..self.registers
        };
        Ok(ptrace::setregs(self.tid, registers)?)
    }

    /// Its seccomp filters. Needs `CAP_SYS_ADMIN`, and a tracer that has no filter itself.
    pub fn seccomp_filters(&self) -> io::Result<Vec<Vec<libc::sock_filter>>> {
        let mut filters = Vec::new();
        loop {
            let nothing = libc::sock_filter {
                code: 0,
                jt: 0,
                jf: 0,
                k: 0,
            };
            let mut filter = vec![nothing; libc::BPF_MAXINSNS as usize];
            // SAFETY: no filter is longer than the buffer.
            let length = unsafe {
                let (tid, index) = (self.tid.as_raw(), filters.len());
                libc::ptrace(PTRACE_SECCOMP_GET_FILTER, tid, index, filter.as_mut_ptr())
            };
            match Errno::result(length) {
                Ok(length) => filter.truncate(length as usize),
                Err(Errno::ENOENT) => return Ok(filters),
                Err(error) => return Err(error.into()),
            }
            filters.push(filter);
        }
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        let (tid, signal) = (self.tid.as_raw(), self.signal as usize);
        // SAFETY: the request reads no memory. nix cannot pass on real-time signals.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, tid, ptr::null::<c_void>(), signal) };
    }
}

/// Whether the stop interrupted a system call that was waiting.
pub fn was_blocked(registers: &user_regs_struct) -> bool {
    let error = (registers.rax as i64).wrapping_neg();
    registers.orig_rax as i64 >= 0
        && matches!(error, ERESTARTSYS..=ERESTARTNOHAND | ERESTART_RESTARTBLOCK)
}
