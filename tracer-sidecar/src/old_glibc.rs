//! The two functions that std imports and that glibc exports only from 2.33. Our own are hidden
//! from the job.

use std::ffi::{c_char, c_int};

std::arch::global_asm!(
    ".globl stat64, fstat64",
    ".hidden stat64, fstat64",
    "stat64: jmp {stat}",
    "fstat64: jmp {fstat}",
    stat = sym stat,
    fstat = sym fstat,
);

unsafe extern "C" fn stat(path: *const c_char, status: *mut libc::stat) -> c_int {
    // SAFETY: the caller passes what the system call takes.
    unsafe { libc::syscall(libc::SYS_newfstatat, libc::AT_FDCWD, path, status, 0) as c_int }
}

/// # Safety
/// `status` must be writable.
pub unsafe extern "C" fn fstat(fd: c_int, status: *mut libc::stat) -> c_int {
    // SAFETY: the caller passes what the system call takes.
    unsafe { libc::syscall(libc::SYS_fstat, fd, status) as c_int }
}
