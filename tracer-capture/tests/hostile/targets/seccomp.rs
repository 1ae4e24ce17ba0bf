//! A thread's seccomp filter.

use libc::sock_filter;
use tracer_process::inject::check_filter;

/// Counts the filters that could kill.
pub fn filter(bytes: &[u8]) -> usize {
    let instruction = |&[code, jt, jf, k @ ..]: &[u8; 7]| sock_filter {
        code: code.into(),
        jt: jt % 8,
        jf: jf % 8,
        k: u32::from_le_bytes(k),
    };
    let filter: Vec<_> = bytes.as_chunks().0.iter().map(instruction).collect();
    usize::from(check_filter(&filter).is_err())
}
