//! Writes host events from the job's threads. Only taking a chunk, once in about a thousand
//! records, makes a system call, and only a thread's first record may allocate.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};
use std::sync::{Mutex, OnceLock};
use std::{iter, mem, ptr};

use tracer_common::sidecar::ops::{
    CLOSING_WORDS, Head, MAX_NAME_BYTES, NO_STACK, PIECE_WORDS, Pool, Writer, kind,
};
use tracer_common::sidecar::{Shared, order};

use crate::channel::Channel;
use crate::process;

const SIZE: usize = size_of::<Pool>();
/// Room for a handover, and then for the longest record.
const SPARE_WORDS: usize = 2 + 2 + PIECE_WORDS + CLOSING_WORDS;
const ACCESS: i32 = libc::PROT_READ | libc::PROT_WRITE;

/// Every capture's ring lies here. A thread may still be writing when a capture ends, so the range
/// is never unmapped: untouched private pages take the ring's place.
static HOME: AtomicPtr<Pool> = AtomicPtr::new(ptr::null_mut());
/// Odd during a capture. A thread's chunk is good only while this is what it was.
static GENERATION: AtomicU32 = AtomicU32::new(0);
static USES_CYCLES: AtomicBool = AtomicBool::new(false);
/// Its destructor gives an ending thread's chunk back. A thread-local's would take the loader's lock.
static FAREWELL: OnceLock<libc::pthread_key_t> = OnceLock::new();
/// The chunks of threads that have ended, each with its generation. New threads go on in them, so
/// that a thread for each request does not take a chunk for each. Nobody waits for the lock.
static SPARES: Mutex<[Option<(u32, Writer<'static>)>; 16]> = Mutex::new([None; _]);

pub struct Mapping(());

impl Mapping {
    pub fn new(channel: &Channel) -> Result<Self, String> {
        let fd = channel
            .descriptor()
            .ok_or("the job closed the sidecar's descriptor")?;
        if FAREWELL.get().is_none() {
            let mut key = 0;
            // SAFETY: the destructor stays valid, since the library is never unloaded.
            if unsafe { libc::pthread_key_create(&mut key, Some(farewell)) } != 0 {
                return Err("the job has used up its thread-specific keys".into());
            }
            let _ = FAREWELL.set(key);
        }
        let home = HOME.load(Relaxed);
        let fixed = if home.is_null() { 0 } else { libc::MAP_FIXED };
        // Populated, so that the page faults are taken on this thread.
        let flags = libc::MAP_SHARED | libc::MAP_POPULATE | fixed;
        let offset = mem::offset_of!(Shared, ops) as i64;
        // SAFETY: the range is new or ours, and the file's size is sealed.
        let address = unsafe { libc::mmap(home.cast(), SIZE, ACCESS, flags, fd, offset) };
        if address == libc::MAP_FAILED {
            return Err("the job has no room for the sidecar's 32 MB; raise its limits".into());
        }
        // SAFETY: advice on our own mapping.
        unsafe { libc::madvise(address, SIZE, libc::MADV_DONTDUMP) };
        open(address.cast(), channel.header().is_ordered(order::CYCLES));
        Ok(Self(()))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        shut();
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_FIXED;
        // SAFETY: the range is ours, and zeros are a valid `Pool`.
        unsafe { libc::mmap(HOME.load(Relaxed).cast(), SIZE, ACCESS, flags, -1, 0) };
    }
}

/// `pool` must stay mapped for good.
pub fn open(pool: *mut Pool, uses_cycles: bool) {
    HOME.store(pool, Relaxed);
    USES_CYCLES.store(uses_cycles, Relaxed);
    GENERATION.store(GENERATION.load(Relaxed).wrapping_add(2) | 1, Release);
}

/// It differs from capture to capture.
pub fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// Ends all writing, as a forked child must.
pub fn shut() {
    GENERATION.store((GENERATION.load(Relaxed) | 1).wrapping_add(1), Release);
}

/// What the sidecar keeps for each thread of the job, in one place so that it is looked up once.
pub struct Thread {
    writer: Cell<Writer<'static>>,
    generation: Cell<u32>,
    /// The stub that has recorded a call which has yet to reach the gate.
    pub entered: Cell<Option<u16>>,
    /// Whether that record found room.
    pub has_entry: Cell<bool>,
    /// The operator whose name the next callback will show.
    pub unnamed: Cell<Option<u16>>,
    /// It is building the range around an autograd node, which is not for the callback.
    pub skips_range: Cell<bool>,
    /// It has built that range, so the node's evaluation is ours to record.
    pub is_evaluating: Cell<bool>,
    /// How many recorded calls it is in, and the Python frame that made the outermost.
    pub depth: Cell<u32>,
    pub outer_frame: Cell<u64>,
    /// It is in a jitted function, so any other that it calls is only being traced.
    pub is_in_jit: Cell<bool>,
}

thread_local! {
    static THREAD: Thread = const {
        Thread {
            writer: Cell::new(Writer::NEW),
            generation: Cell::new(0),
            entered: Cell::new(None),
            has_entry: Cell::new(false),
            unnamed: Cell::new(None),
            skips_range: Cell::new(false),
            is_evaluating: Cell::new(false),
            depth: Cell::new(0),
            outer_frame: Cell::new(0),
            is_in_jit: Cell::new(false),
        }
    };
}

impl Thread {
    #[inline(always)]
    pub fn current() -> &'static Self {
        // SAFETY: it has no destructor, and is not `Sync`, so the reference stays on this thread.
        unsafe { &*THREAD.with(ptr::from_ref) }
    }

    /// Writes any record but the end of a span. One that does not fit is counted.
    #[inline(always)]
    pub fn begin(&self, kind: u8, detail: usize, body: impl IntoIterator<Item = u64>) -> bool {
        let words = 1 + Head::new(kind, detail, 0).body_words();
        let fits = self.make_room(words + CLOSING_WORDS);
        match fits {
            true => self.write(kind, detail, body),
            false => count_dropped(),
        }
        fits
    }

    /// Writes the end of a span.
    #[inline(always)]
    pub fn end<const WORDS: usize>(&self, kind: u8, body: [u64; WORDS]) {
        match self.make_room(1 + WORDS) {
            true => self.write(kind, WORDS, body),
            false => self.change(Writer::break_off),
        }
    }

    /// Comes right after the start of a call, with what [`crate::stacks::key`] gave before it.
    #[inline(always)]
    pub fn descend(&self, stack: u64) {
        self.depth.set(self.depth.get().wrapping_add(1));
        if stack != NO_STACK {
            self.remark(kind::SITE, [stack]);
        }
    }

    #[inline(always)]
    pub fn ascend(&self) {
        self.depth.set(self.depth.get().saturating_sub(1));
    }

    /// Writes a record that is no event, and so does not count as one if it finds no room.
    #[inline(always)]
    pub fn remark<const WORDS: usize>(&self, kind: u8, body: [u64; WORDS]) {
        if self.make_room(1 + WORDS + CLOSING_WORDS) {
            self.write(kind, WORDS, body);
        }
    }

    /// As [`Self::remark`], for a long one. Returns whether it was written.
    pub fn describe(&self, kind: u8, body: &[u64]) -> bool {
        let fits = self.make_room(1 + body.len() + CLOSING_WORDS);
        if fits {
            self.write(kind, body.len(), body.iter().copied());
        }
        fits
    }

    pub fn mark(&self, kind: u8, body: &[u64]) {
        self.begin(kind, body.len(), body.iter().copied());
    }

    /// Writes a record that is a word and a name.
    #[inline]
    pub fn named(&self, kind: u8, word: u64, name: &[u8]) -> bool {
        self.named_after(kind, [word], name)
    }

    #[inline]
    pub fn named_after<const WORDS: usize>(
        &self,
        kind: u8,
        body: [u64; WORDS],
        name: &[u8],
    ) -> bool {
        let (whole, rest) = name[..name.len().min(MAX_NAME_BYTES)].as_chunks();
        let last = (rest.iter()).rfold(0, |word, &byte| word << 8 | u64::from(byte));
        let text = whole.iter().map(|&word| u64::from_le_bytes(word));
        let words = WORDS + whole.len() + usize::from(!rest.is_empty());
        self.begin(kind, words, body.into_iter().chain(text).chain([last]))
    }

    /// Sends the inputs of the span that has just begun: `count` words, which `encode` puts.
    #[inline]
    pub fn inputs(&self, count: usize, encode: impl FnOnce(&mut dyn FnMut(u64))) {
        let mut piece = [const { mem::MaybeUninit::uninit() }; PIECE_WORDS];
        let (mut filled, mut left, mut is_whole) = (0, count, true);
        encode(&mut |word| {
            piece[filled].write(word);
            (filled, left) = (filled + 1, left.saturating_sub(1));
            if filled == PIECE_WORDS || left == 0 {
                // SAFETY: this many have just been written.
                let words = piece[..filled].iter().map(|it| unsafe { it.assume_init() });
                let body = iter::once(left as u64).chain(words);
                is_whole = is_whole && self.begin(kind::INPUTS, 1 + filled, body);
                filled = 0;
            }
        });
    }

    #[inline(always)]
    fn make_room(&self, words: usize) -> bool {
        self.generation.get() == GENERATION.load(Acquire) && self.writer.get().has_room(words)
            || self.renew()
    }

    #[inline(always)]
    fn write(&self, kind: u8, detail: usize, body: impl IntoIterator<Item = u64>) {
        let head = Head::new(kind, detail, ticks());
        self.change(|writer| writer.write(head, body));
    }

    #[inline(always)]
    fn change<T>(&self, change: impl FnOnce(&mut Writer<'static>) -> T) -> T {
        let mut writer = self.writer.get();
        let result = change(&mut writer);
        self.writer.set(writer);
        result
    }

    #[cold]
    fn renew(&self) -> bool {
        let generation = GENERATION.load(Acquire);
        if self.generation.replace(generation) != generation {
            self.writer.set(Writer::NEW);
        }
        let Some(pool) = pool() else { return false };
        if let Some(&key) = FAREWELL.get() {
            // SAFETY: the key is ours, and its value only has to be other than null.
            unsafe { libc::pthread_setspecific(key, ptr::dangling()) };
        }
        self.inherit() || self.change(|writer| writer.renew(pool, tid()))
    }

    fn inherit(&self) -> bool {
        let take = || {
            let mut spares = SPARES.try_lock().ok()?;
            let is_current = |spare: &mut (u32, _)| spare.0 == self.generation.get();
            spares.iter_mut().find_map(|it| it.take_if(is_current))
        };
        let Some((_, writer)) = self.writer.get().is_new().then(take).flatten() else {
            return false;
        };
        self.writer.set(writer);
        self.write(kind::FAREWELL, 1, [tid().into()]);
        true
    }

    fn bequeath(&self) -> Option<()> {
        let (generation, writer) = (self.generation.get(), self.writer.get());
        let mut spares = writer
            .has_room(SPARE_WORDS)
            .then(|| SPARES.try_lock())?
            .ok()?;
        let place = (spares.iter_mut()).find(|it| it.is_none_or(|it| it.0 != generation))?;
        *place = Some((generation, writer));
        Some(())
    }
}

pub fn tid() -> u32 {
    // SAFETY: the call takes nothing, and cannot fail.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

#[inline(always)]
pub fn pool() -> Option<&'static Pool> {
    // SAFETY: once a capture has opened it, the range stays mapped, and `Pool` is all atomics.
    (GENERATION.load(Acquire) & 1 == 1).then(|| unsafe { &*HOME.load(Relaxed) })
}

#[cold]
fn count_dropped() {
    if let Some(pool) = pool() {
        pool.dropped.fetch_add(1, Relaxed);
    }
}

extern "C" fn farewell(_: *mut c_void) {
    let thread = Thread::current();
    if thread.generation.get() == GENERATION.load(Acquire) && thread.bequeath().is_none() {
        // A chunk without room for this is full, which tells the collector as much.
        thread.write(kind::FAREWELL, 0, []);
    }
    thread.writer.set(Writer::NEW);
}

#[inline(always)]
fn ticks() -> u64 {
    match USES_CYCLES.load(Relaxed) {
        // SAFETY: every x86-64 processor has the instruction.
        true => unsafe { std::arch::x86_64::_rdtsc() },
        false => monotonic_ns(),
    }
}

#[cold]
fn monotonic_ns() -> u64 {
    process::read_clock(libc::CLOCK_MONOTONIC)
}
