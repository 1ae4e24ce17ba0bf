//! What all the programs ask of the kernel.

use core::sync::atomic::{AtomicU64, Ordering};

use aya_ebpf::helpers::bpf_probe_read_user;
use aya_ebpf::maps::Array;

/// The kernel's fixed inode number for it. Ids in it are cheaper to read.
pub const ROOT_PID_NAMESPACE: u64 = 0xefff_fffc;

/// Zero if the job's memory cannot be read, which makes any read that follows fail too.
#[inline(always)]
pub fn word_at(address: u64) -> u64 {
    // SAFETY: the helper checks the address, and any bits are a `u64`.
    unsafe { bpf_probe_read_user(address as *const u64) }.unwrap_or(0)
}

#[inline(always)]
pub fn count(counter: &Array<u64>) {
    count_at(counter, 0);
}

#[inline(always)]
pub fn count_at(counters: &Array<u64>, index: u32) {
    if let Some(count) = counters.get_ptr_mut(index) {
        // SAFETY: map values are aligned, and outlive the program.
        unsafe { AtomicU64::from_ptr(count) }.fetch_add(1, Ordering::SeqCst);
    }
}
