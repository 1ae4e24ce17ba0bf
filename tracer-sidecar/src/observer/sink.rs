//! Writes to the observer's ring from the job's threads, with no lock, allocation or system call.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::{mem, ptr};

use tracer_common::sidecar::Shared;
use tracer_common::sidecar::ops::{CLOSING_WORDS, Entry, MAX_NAME_BYTES, Queue, Tag};

use crate::channel::Channel;

const SIZE: usize = size_of::<Queue>();
const ACCESS: i32 = libc::PROT_READ | libc::PROT_WRITE;

/// Null outside a capture.
static QUEUE: AtomicPtr<Queue> = AtomicPtr::new(ptr::null_mut());
/// Every capture's ring lies here. A callback may still be writing when a capture ends, so the
/// range is never unmapped: untouched private pages take the ring's place.
static HOME: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
static ACCEPTS_SPANS: AtomicBool = AtomicBool::new(false);

thread_local! {
    static TID: Cell<u32> = const { Cell::new(0) };
}

pub struct Mapping(());

impl Mapping {
    pub fn new(channel: &Channel) -> Result<Self, String> {
        let fd = channel
            .descriptor()
            .ok_or("the job closed the sidecar's descriptor")?;
        let home = HOME.load(Relaxed);
        let fixed = if home.is_null() { 0 } else { libc::MAP_FIXED };
        // Populated, so that the page faults are taken on this thread.
        let flags = libc::MAP_SHARED | libc::MAP_POPULATE | fixed;
        let offset = mem::offset_of!(Shared, ops) as i64;
        // SAFETY: the range is new or ours, and the file's size is sealed.
        let address = unsafe { libc::mmap(home, SIZE, ACCESS, flags, fd, offset) };
        if address == libc::MAP_FAILED {
            return Err("the job has no room for the observer's 32 MB; raise its limits".into());
        }
        // SAFETY: advice on our own mapping.
        unsafe { libc::madvise(address, SIZE, libc::MADV_DONTDUMP) };
        HOME.store(address, Relaxed);
        QUEUE.store(address.cast(), Release);
        Ok(Self(()))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        shut();
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_FIXED;
        // SAFETY: the range is ours, and zeros are a valid `Queue`.
        unsafe { libc::mmap(HOME.load(Relaxed), SIZE, ACCESS, flags, -1, 0) };
    }
}

/// Ends all writing, as a forked child must.
pub fn shut() {
    accept_spans(false);
    QUEUE.store(ptr::null_mut(), Release);
}

pub fn accept_spans(accept: bool) {
    ACCEPTS_SPANS.store(accept, Release);
}

#[inline]
pub fn accepts_spans() -> bool {
    ACCEPTS_SPANS.load(Acquire)
}

/// Begins a span. The caller adds `input_words` words.
#[inline(always)]
pub fn open(kind: u8, key: u64, name: &[u8], input_words: usize) -> Option<Entry<'static>> {
    let name = &name[..name.len().min(MAX_NAME_BYTES)];
    let name_words = name.len().div_ceil(8);
    let mut entry = begin(
        kind,
        name_words,
        1 + name_words + input_words,
        CLOSING_WORDS,
    )?;
    entry.put(key);
    let (whole, rest) = name.as_chunks();
    for &word in whole {
        entry.put(u64::from_le_bytes(word));
    }
    if !rest.is_empty() {
        entry.put(match name.last_chunk() {
            Some(&last) => u64::from_le_bytes(last) >> (64 - 8 * rest.len()),
            None => rest
                .iter()
                .rfold(0, |word, &byte| word << 8 | u64::from(byte)),
        });
    }
    Some(entry)
}

#[inline(always)]
pub fn close(kind: u8, key: u64) {
    if let Some(mut entry) = begin(kind, 0, 1, 0) {
        entry.put(key);
    }
}

/// Writes a record that is not part of a span.
pub fn mark(kind: u8, words: &[u64]) {
    if let Some(mut entry) = begin(kind, 0, words.len(), CLOSING_WORDS) {
        words.iter().for_each(|&word| entry.put(word));
    }
}

#[inline(always)]
fn begin(kind: u8, name_words: usize, words: usize, spare: usize) -> Option<Entry<'static>> {
    // SAFETY: the range stays mapped for good, and `Queue` is all atomics.
    let queue = unsafe { QUEUE.load(Acquire).as_ref() }?;
    let time_ns = monotonic_ns();
    let tag = Tag {
        kind,
        name_words: name_words as u8,
        words: 1 + words as u16,
        tid: tid(),
    };
    let mut entry = queue.reserve(tag, spare)?;
    // The next reservation would wait for a store that misses the cache.
    // SAFETY: a prefetch has no effect but on the cache.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(entry.ahead().cast()) };
    entry.put(time_ns);
    Some(entry)
}

#[inline]
pub fn tid() -> u32 {
    TID.with(|tid| {
        if tid.get() == 0 {
            // SAFETY: the call takes nothing, and cannot fail.
            tid.set(unsafe { libc::syscall(libc::SYS_gettid) } as u32);
        }
        tid.get()
    })
}

#[inline]
fn monotonic_ns() -> u64 {
    let mut now = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the call fills `now`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
