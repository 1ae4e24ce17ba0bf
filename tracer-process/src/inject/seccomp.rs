//! Works out whether a thread's seccomp filters would let the sidecar run, by running them here.

use anyhow::{Result, bail};
use libc::sock_filter;
use nix::sys::memfd::{MFdFlags, memfd_create};
use rustc_hash::FxHashSet;

use super::threads::Status;
use super::tracee::Tracee;

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
/// What `pthread_create` passes to `clone`.
const THREAD_FLAGS: u32 = 0x003d_0f00;
const MAX_INSTRUCTIONS: usize = 100_000;

macro_rules! calls {
    ($($name:ident)*) => { &[$((libc::$name, stringify!($name))),*] };
}

/// Injection fails without these.
const NEEDED: &[(i64, &str)] = calls!(
    SYS_rt_sigprocmask SYS_mmap SYS_mprotect SYS_clone SYS_futex SYS_memfd_create SYS_fcntl
    SYS_nanosleep SYS_pread64 SYS_openat SYS_read SYS_fstat SYS_close SYS_getpid SYS_exit
);

/// glibc, the sidecar or CUPTI may try these, and can take no for an answer.
const TRIED: &[(i64, &str)] = calls!(
    SYS_clone3 SYS_rseq SYS_set_robust_list SYS_restart_syscall SYS_munmap SYS_mremap SYS_madvise
    SYS_brk SYS_newfstatat SYS_statx SYS_lseek SYS_pwrite64 SYS_write SYS_access SYS_readlink
    SYS_getdents64 SYS_getcwd SYS_clock_gettime SYS_clock_nanosleep SYS_gettid SYS_prctl
    SYS_rt_sigaction SYS_sched_yield SYS_sched_getaffinity SYS_getrandom SYS_ioctl SYS_poll
    SYS_eventfd2 SYS_pipe2 SYS_uname SYS_sysinfo SYS_get_robust_list
);

pub fn check(tracee: &Tracee, status: &Status) -> Result<()> {
    match status.field("Seccomp") {
        "" | "0" => return Ok(()),
        "2" => {}
        _ => bail!("the job is in strict seccomp mode, where injection would kill it"),
    }
    match tracee.seccomp_filters() {
        Ok(filters) => filters.iter().try_for_each(|filter| check_filter(filter)),
        // We make the same calls as the sidecar, and this is the only unusual one.
        Err(_) if shares_our_filters(status) => {
            match memfd_create(c"systrace", MFdFlags::MFD_CLOEXEC) {
                Ok(_) => Ok(()),
                Err(_) => bail!("the job's seccomp filter forbids memfd_create"),
            }
        }
        Err(_) => bail!(
            "the job has a seccomp filter that might kill it, and reading that takes \
             CAP_SYS_ADMIN; run systrace with sudo outside any container"
        ),
    }
}

/// Whether we are in one container with the job, which has added no filter to the container's.
fn shares_our_filters(job: &Status) -> bool {
    let describe = |status: &Status| {
        let cgroup = std::fs::read(format!("/proc/{}/cgroup", status.tid)).ok()?;
        let mounts = std::fs::read_link(format!("/proc/{}/ns/mnt", status.tid)).ok()?;
        let filters: u32 = status.field("Seccomp_filters").parse().ok()?;
        Some((cgroup, mounts, filters))
    };
    let ours = Status::read(nix::unistd::gettid().as_raw() as u32).ok();
    ours.and_then(|ours| describe(&ours))
        .is_some_and(|ours| Some(ours) == describe(job))
}

/// Fails if a filter could kill the job for one of the sidecar's calls, or forbids a needed one.
pub fn check_filter(filter: &[sock_filter]) -> Result<()> {
    for call @ &(number, name) in NEEDED.iter().chain(TRIED) {
        let name = name.trim_start_matches("SYS_");
        let outcomes = outcomes(filter, number);
        if outcomes.may_kill {
            bail!("the job's seccomp filter could kill it for calling {name}");
        }
        if !outcomes.may_allow && NEEDED.contains(call) {
            bail!("the job's seccomp filter forbids {name}");
        }
    }
    Ok(())
}

#[derive(Default)]
struct Outcomes {
    may_allow: bool,
    may_kill: bool,
}

/// A word of `seccomp_data`, where we know it.
fn input(call: i64, offset: u32) -> Option<u32> {
    match (offset, call) {
        (0, _) => Some(call as u32),
        (4, _) => Some(AUDIT_ARCH_X86_64),
        (16, libc::SYS_clone) => Some(THREAD_FLAGS),
        (20, libc::SYS_clone) => Some(0),
        _ => None,
    }
}

/// Follows every path that `call` can take. A test of an unknown value goes both ways.
fn outcomes(filter: &[sock_filter], call: i64) -> Outcomes {
    const WORST: Outcomes = Outcomes {
        may_allow: false,
        may_kill: true,
    };
    let mut outcomes = Outcomes::default();
    let mut seen = FxHashSet::default();
    // The position, and the two registers where they are known.
    let mut pending = vec![(0, Some(0), Some(0))];
    while let Some(state @ (position, mut a, mut x)) = pending.pop() {
        if !seen.insert(state) {
            continue;
        }
        let (Some(instruction), ..MAX_INSTRUCTIONS) = (filter.get(position), seen.len()) else {
            return WORST;
        };
        let (code, next) = (u32::from(instruction.code), position + 1);
        let operand = if code & libc::BPF_X == 0 {
            Some(instruction.k)
        } else {
            x
        };
        let loaded = match code & 0xe0 {
            libc::BPF_IMM => Some(instruction.k),
            libc::BPF_ABS => input(call, instruction.k),
            _ => None,
        };
        match code & 0x07 {
            libc::BPF_LD => a = loaded,
            libc::BPF_LDX => x = loaded,
            libc::BPF_ALU => {
                a = a
                    .zip(operand)
                    .and_then(|(a, b)| calculate(code & 0xf0, a, b))
            }
            libc::BPF_MISC if code & libc::BPF_TXA == 0 => x = a,
            libc::BPF_MISC => a = x,
            libc::BPF_JMP if code & 0xf0 == libc::BPF_JA => {
                pending.push((next + instruction.k as usize, a, x));
                continue;
            }
            libc::BPF_JMP => {
                let result = a.zip(operand).and_then(|(a, b)| compare(code & 0xf0, a, b));
                for (way, skip) in [(true, instruction.jt), (false, instruction.jf)] {
                    if result != Some(!way) {
                        pending.push((next + usize::from(skip), a, x));
                    }
                }
                continue;
            }
            libc::BPF_RET => {
                let value = if code & libc::BPF_A == 0 {
                    Some(instruction.k)
                } else {
                    a
                };
                match value.map(|value| value & libc::SECCOMP_RET_ACTION_FULL) {
                    Some(libc::SECCOMP_RET_ALLOW | libc::SECCOMP_RET_LOG) => {
                        outcomes.may_allow = true
                    }
                    Some(libc::SECCOMP_RET_ERRNO | libc::SECCOMP_RET_TRACE) => {}
                    // A supervisor that is notified may do anything.
                    _ => return WORST,
                }
                continue;
            }
            // Stores: whatever is loaded from scratch memory counts as unknown.
            _ => {}
        }
        pending.push((next, a, x));
    }
    outcomes
}

fn calculate(operation: u32, a: u32, b: u32) -> Option<u32> {
    match operation {
        libc::BPF_AND => Some(a & b),
        libc::BPF_OR => Some(a | b),
        libc::BPF_ADD => Some(a.wrapping_add(b)),
        libc::BPF_SUB => Some(a.wrapping_sub(b)),
        _ => None,
    }
}

fn compare(test: u32, a: u32, b: u32) -> Option<bool> {
    match test {
        libc::BPF_JEQ => Some(a == b),
        libc::BPF_JGT => Some(a > b),
        libc::BPF_JGE => Some(a >= b),
        libc::BPF_JSET => Some(a & b != 0),
        _ => None,
    }
}
