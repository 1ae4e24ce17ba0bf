//! Decides whether a stopped thread may call `pthread_create`.
//!
//! It may if it holds no lock of glibc, the loader or the allocator. Only their own code takes
//! those, so none of it may be on the stack, except at the two ends: the code that started the
//! thread, and a wait that is known to hold nothing.

use libc::user_regs_struct;
use procfs::process::MMapPath;

use super::tracee;
use crate::job::modules::{Modules, Role};
use crate::job::unwind;

/// Enough for the saved vector registers, `pthread_create`, and lazy binding within it.
const STACK_NEEDED: u64 = 48 << 10;

/// glibc also does input while it holds locks, so these count only when the job calls them itself.
const INPUT_FUNCTIONS: [&str; 17] = [
    "read",
    "readv",
    "recv",
    "recvfrom",
    "recvmsg",
    "accept",
    "accept4",
    "poll",
    "ppoll",
    "select",
    "pselect",
    "epoll_wait",
    "epoll_pwait",
    "wait4",
    "waitpid",
    "waitid",
    "syscall",
];

/// Why a thread cannot be used just now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unsafe {
    #[error("each was in a system call that must not be interrupted")]
    NoThread,
    #[error("the last one tried could not be attached to, perhaps because of a debugger")]
    NotAttached,
    #[error("the last one tried did not stop")]
    NotStopped,
    #[error("the last one tried was receiving a signal")]
    Signalled,
    #[error("the last one tried was in a signal handler, or in code without unwind tables")]
    UnknownStack,
    #[error("the last one tried was short of stack")]
    ShortStack,
    #[error("the last one tried was inside the dynamic loader")]
    InLoader,
    #[error("the last one tried was inside the allocator")]
    InAllocator,
    #[error("the last one tried was inside the C library")]
    InGlibc,
}

/// What the thread was doing when it was stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Activity {
    Running,
    /// It has just returned from `sched_yield`, as a spinning CUDA sync often has.
    Yielding,
    /// Asleep, or waiting for a condition, a semaphore or a thread.
    Waiting,
    /// Waiting on a plain futex, as glibc also does for its own ends.
    OnFutex,
    OnInput,
}

impl Activity {
    fn of(registers: &user_regs_struct) -> Self {
        let call = registers.orig_rax as i64;
        if call == libc::SYS_sched_yield {
            return Self::Yielding;
        }
        if !tracee::was_blocked(registers) {
            return Self::Running;
        }
        match call {
            libc::SYS_futex => {
                match (
                    registers.rsi as i32 & libc::FUTEX_CMD_MASK,
                    registers.rdx as u32,
                ) {
                    (libc::FUTEX_WAIT_BITSET, _) | (libc::FUTEX_WAIT, 0) => Self::Waiting,
                    // Two is a contended lock, and whoever waits for one may hold another.
                    (libc::FUTEX_WAIT, 1 | 3..) => Self::OnFutex,
                    _ => Self::Running,
                }
            }
            libc::SYS_nanosleep
            | libc::SYS_clock_nanosleep
            | libc::SYS_pause
            | libc::SYS_rt_sigsuspend
            | libc::SYS_rt_sigtimedwait => Self::Waiting,
            // A sleep, a timed wait or a poll that an earlier stop interrupted.
            libc::SYS_restart_syscall => Self::Waiting,
            _ => Self::OnInput,
        }
    }
}

pub fn check(modules: &Modules, registers: &user_regs_struct) -> Result<(), Unsafe> {
    let r = registers;
    let by_number = [
        r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp, r.r8, r.r9, r.r10, r.r11, r.r12,
        r.r13, r.r14, r.r15, r.rip,
    ];
    let frames = unwind::stack(modules, by_number).ok_or(Unsafe::UnknownStack)?;
    let mut roles: Vec<_> = frames.iter().map(|frame| frame.module.role).collect();
    if frames.last().is_some_and(|frame| frame.module.is_program) {
        roles.pop();
    }
    let activity = Activity::of(registers);
    judge(&roles, activity, |index| {
        let frame = &frames[index];
        let address = |name| frame.module.symbol(modules.memory, name);
        INPUT_FUNCTIONS
            .into_iter()
            .any(|name| address(name) == Some(frame.function))
    })?;
    // The program's allocator cannot be told from the rest of it, but it never waits in this way.
    if modules.program_allocates
        && !(matches!(activity, Activity::Waiting | Activity::OnInput) && roles[0] == Role::Glibc)
    {
        return Err(Unsafe::InAllocator);
    }
    let stack = modules.mapping(registers.rsp).ok_or(Unsafe::UnknownStack)?;
    let needed = if stack.pathname == MMapPath::Stack {
        4096
    } else {
        STACK_NEEDED
    };
    if registers.rsp - stack.address.0 < needed {
        return Err(Unsafe::ShortStack);
    }
    Ok(())
}

/// `roles` is the stack, innermost first and without the program's entry point.
fn judge(
    roles: &[Role],
    activity: Activity,
    is_input_function: impl Fn(usize) -> bool,
) -> Result<(), Unsafe> {
    if roles.contains(&Role::Loader) {
        return Err(Unsafe::InLoader);
    }
    if roles.contains(&Role::Allocator) {
        return Err(Unsafe::InAllocator);
    }
    let is_job = |role: &Role| *role == Role::Job;
    let inner = roles.iter().position(is_job).ok_or(Unsafe::InGlibc)?;
    let outer = roles.iter().rposition(is_job).ok_or(Unsafe::InGlibc)?;
    // glibc starts a thread in one or two frames. More is `exit`, or a thread's destructors.
    if !(1..=2).contains(&(roles.len() - 1 - outer)) || !roles[inner..outer].iter().all(is_job) {
        return Err(Unsafe::InGlibc);
    }
    let glibc_frames = roles[..inner]
        .iter()
        .filter(|&&role| role == Role::Glibc)
        .count();
    let holds_nothing = match activity {
        _ if glibc_frames == 0 => true,
        Activity::Running => glibc_frames == 1 && roles[0] == Role::Vdso,
        Activity::Yielding | Activity::OnFutex => glibc_frames == 1,
        Activity::Waiting => true,
        Activity::OnInput => is_input_function(inner - 1),
    };
    holds_nothing.then_some(()).ok_or(Unsafe::InGlibc)
}

#[cfg(test)]
mod tests {
    use super::Activity::*;
    use super::*;

    /// One letter a frame, innermost first.
    fn is_safe(stack: &str, activity: Activity) -> bool {
        let roles = stack.chars().map(|letter| match letter {
            'j' => Role::Job,
            'l' => Role::Loader,
            'a' => Role::Allocator,
            'v' => Role::Vdso,
            _ => Role::Glibc,
        });
        judge(&roles.collect::<Vec<_>>(), activity, |index| {
            stack.as_bytes()[index] == b'R'
        })
        .is_ok()
    }

    #[test]
    fn accepts_the_jobs_own_code_and_plain_waits() {
        assert!(is_safe("jjjcc", Running));
        assert!(is_safe("vvcjc", Running), "reading the clock");
        assert!(is_safe("cjcc", Yielding));
        assert!(is_safe("cccjcc", Waiting));
        assert!(is_safe("cRjcc", OnInput));
        assert!(is_safe("cjcc", OnFutex));
    }

    #[test]
    fn refuses_whatever_may_hold_a_lock() {
        assert!(!is_safe("cjcc", Running), "malloc");
        assert!(!is_safe("cajcc", Waiting), "another allocator");
        assert!(!is_safe("cjlcjcc", Waiting), "a constructor under dlopen");
        assert!(!is_safe("cjcjcc", Waiting), "a callback");
        assert!(!is_safe("jcccc", Running), "an exit handler");
        assert!(!is_safe("Rccjcc", OnInput), "stdio");
        assert!(
            !is_safe("cccjcc", OnFutex),
            "setuid waiting for other threads"
        );
        assert!(!is_safe("jj", Running), "a coroutine");
    }
}
