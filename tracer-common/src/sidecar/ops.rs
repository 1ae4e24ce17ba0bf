//! The ring that carries host events from the job's threads to the collector.
//!
//! It is a pool of chunks. A thread has one to itself, and so writes a record with plain stores:
//! the body, and then the [`Head`], which is never zero. Only taking the next chunk is atomic. The
//! collector zeroes the chunks that it has read, and offers them again.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU16, AtomicU64};

pub const CHUNKS: usize = 4096;
pub const CHUNK_WORDS: usize = 1024;
/// Kept free in each chunk, so that the spans which a thread has opened can also be closed.
pub const CLOSING_WORDS: usize = 64;
pub const STUBS: usize = 4096;
pub const MAX_NAME_BYTES: usize = 1024;
pub const MAX_INPUT_WORDS: usize = 1 << 15;
/// The most words of inputs, or of a stack, that one record holds.
pub const PIECE_WORDS: usize = 512;

/// How the name of the range around an autograd node starts.
pub const EVALUATION_PREFIX: &str = "autograd::engine::evaluate_function: ";

pub mod kind {
    /// A call through the stub that the head's detail names. It has no body.
    pub const ENTER: u8 = 1;
    /// The thread's innermost stub returns.
    pub const EXIT: u8 = 2;
    /// An exception leaves it.
    pub const THROWN: u8 = 3;
    /// A stub's number, and its name padded with zeros to whole words.
    pub const STUB_NAME: u8 = 4;
    /// A span's key, and its name likewise.
    pub const OP: u8 = 5;
    pub const NODE: u8 = 6;
    pub const ANNOTATION: u8 = 7;
    /// How many words are still to come, and a piece of the inputs of the span that has just begun.
    pub const INPUTS: u8 = 8;
    /// A span's key. It may end on another thread than it began on.
    pub const CLOSE: u8 = 9;
    /// As `CLOSE`, for a span that an exception left.
    pub const UNWOUND: u8 = 10;
    /// A backward pass has begun, where no stub sees that.
    pub const PASS: u8 = 11;
    /// The address, bytes, allocated and reserved bytes, and the device, or [`super::HOST`].
    /// The host's allocator gives no totals, and no size for a free. Last comes a stack's key.
    pub const ALLOCATION: u8 = 12;
    /// Allocations and frees before this one may have gone unseen.
    pub const MEMORY_GAP: u8 = 13;
    /// The thread has ended, and gives its chunk back. With the id of another as its body, that one
    /// goes on in the chunk.
    pub const FAREWELL: u8 = 14;
    /// The engine evaluates an autograd node, which ends as a stub does: its sequence number, and
    /// the name of its span if it is to have one.
    pub const EVALUATE: u8 = 15;
    /// A key, and the Python stack that it stands for from now on. Frames come innermost first, as
    /// the code, and the instruction below its fingerprint. After a [`super::MODULE_FRAME`] come
    /// the module and its type. A last word of zero says that there were more frames.
    pub const STACK: u8 = 16;
    /// The key of the stack at which the span that has just begun was called.
    pub const SITE: u8 = 17;
    /// An autograd node is made: its sequence number and a stack's key.
    pub const NODE_MADE: u8 = 18;
    /// As `ALLOCATION`, for one that has failed.
    pub const OUT_OF_MEMORY: u8 = 19;
    /// The `INPUTS` that follow are those of the thread's innermost stub.
    pub const STUB_INPUTS: u8 = 20;
    /// Python calls into TensorFlow or JAX: a word of [`super::call`], the Unix time since which
    /// the function has been traced for this call or zero, and its name.
    pub const CALL: u8 = 24;
    /// The thread's innermost `CALL` returns.
    pub const RETURN: u8 = 25;
    /// A span that a framework has told of after its end: its thread with a [`super::role`] from
    /// bit 32, its start and its end in Unix time, and its name.
    pub const FINISHED: u8 = 26;
}

/// What is known of a [`kind::CALL`]. From bit 32 the word has its number of inputs, or zero.
pub mod call {
    /// Otherwise it only tells of steps.
    pub const IS_ROW: u64 = 1;
    /// It calls a compiled function of the job's own, whose span is named `Kind(function)`.
    pub const IS_OWN_FUNCTION: u64 = 2;
    /// That is known to train, whatever its name says.
    pub const TRAINS: u64 = 4;
}

/// What a [`kind::FINISHED`] span is.
pub mod role {
    pub const OP: u32 = 1;
    pub const ANNOTATION: u32 = 2;
    /// An annotation which shows that the call around it compiles its function.
    pub const COMPILER: u32 = 3;
}

/// In place of a stack's key: the stack is that of the span around, or is not known.
pub const NO_STACK: u64 = 0;
/// Set in the code of a frame that calls an `nn.Module`.
pub const MODULE_FRAME: u64 = 1;
/// In place of a sequence number that cannot be read.
pub const NO_SEQUENCE: u64 = u64::MAX - 1;

pub const HOST: u64 = u64::MAX;

/// Each input starts with a word that has one of these in its low byte, and a count from bit 16.
pub mod input {
    /// The second byte is the `ScalarType`. Then `count` sizes.
    pub const TENSOR: u64 = 1;
    /// Then `count` tensors.
    pub const TENSORS: u64 = 2;
    /// Then the value.
    pub const INT: u64 = 3;
    /// Then `count` values.
    pub const INTS: u64 = 4;
    pub const SCALAR: u64 = 5;
    pub const OTHER: u64 = 6;
}

/// A record's first word: 47 bits of the clock, 12 of detail, and the kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head(u64);

impl Head {
    /// The detail is a stub's number for [`kind::ENTER`], and else the length of the body.
    #[inline(always)]
    pub const fn new(kind: u8, detail: usize, ticks: u64) -> Self {
        Self(ticks << 17 | (detail as u64) << 5 | kind as u64)
    }

    #[inline]
    pub const fn kind(self) -> u8 {
        self.0 as u8 & 0x1f
    }

    #[inline]
    pub const fn detail(self) -> usize {
        self.0 as usize >> 5 & 0xfff
    }

    #[inline]
    pub const fn body_words(self) -> usize {
        match self.kind() {
            kind::ENTER => 0,
            _ => self.detail(),
        }
    }

    /// The whole reading of the clock, given one that is within three hours of it.
    #[inline]
    pub const fn ticks_near(self, near: u64) -> u64 {
        near.wrapping_add_signed((self.0 & !0x1ffff).wrapping_sub(near << 17) as i64 >> 17)
    }
}

/// A chunk's first word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    /// Names a run of chunks, which passes from a thread that ends to a new one. Never zero.
    pub lane: u32,
    pub tid: u32,
    /// Whether the lane's earlier chunks lead up to this one, with no end of a span missing.
    pub continues: bool,
}

#[repr(C, align(64))]
struct Line(AtomicU64);

#[repr(C, align(4096))]
pub struct Chunk([AtomicU64; CHUNK_WORDS]);

impl Chunk {
    /// `None` until the thread that took it has said so.
    pub fn owner(&self) -> Option<Owner> {
        let word = self.0[0].load(Acquire);
        (word != 0).then_some(Owner {
            lane: (word >> 32) as u32,
            tid: word as u32 >> 1,
            continues: word & 1 != 0,
        })
    }

    /// The record at `position`, once it is whole. The first is at 1.
    #[inline]
    pub fn head(&self, position: usize) -> Option<Head> {
        let word = self.0.get(position)?.load(Acquire);
        (word != 0).then_some(Head(word))
    }

    /// The body of that record, unless it claims to go on past the chunk.
    #[inline]
    pub fn body(&self, position: usize, head: Head) -> Option<impl Iterator<Item = u64>> {
        let words = self.0.get(position + 1..position + 1 + head.body_words())?;
        Some(words.iter().map(|word| word.load(Relaxed)))
    }

    pub fn clear(&self) {
        self.0.iter().for_each(|word| word.store(0, Relaxed));
    }
}

/// Page-aligned, so that it can be mapped apart from the rest of the channel. All zeros is a pool
/// with nothing on offer.
#[repr(C, align(4096))]
pub struct Pool {
    /// How many chunks have ever been offered, and taken. Both count along `offers`.
    offered: Line,
    taken: Line,
    /// How many more operators are to send their inputs, where not all do.
    sample: Line,
    /// Records that did not fit, other than the ends of spans.
    pub dropped: AtomicU64,
    offers: [AtomicU16; CHUNKS],
    chunks: [Chunk; CHUNKS],
}

impl Pool {
    #[inline]
    pub fn chunk(&self, index: u16) -> &Chunk {
        &self.chunks[usize::from(index) % CHUNKS]
    }

    /// Makes a cleared chunk the offer that has the number `count`.
    pub fn offer(&self, count: u64, index: u16) {
        self.offers[count as usize % CHUNKS].store(index, Relaxed);
        self.offered.0.store(count + 1, Release);
    }

    pub fn taken(&self) -> u64 {
        self.taken.0.load(Acquire)
    }

    /// Has the next `count` operators send their inputs, in place of any that still were to.
    pub fn begin_sample(&self, count: u64) {
        self.sample.0.store(count, Relaxed);
    }

    #[inline(always)]
    pub fn is_sampling(&self) -> bool {
        self.sample.0.load(Relaxed) != 0
    }

    /// Whether one more operator is in the sample.
    #[inline]
    pub fn take_from_sample(&self) -> bool {
        let less = |left: u64| left.checked_sub(1);
        self.sample.0.fetch_update(Relaxed, Relaxed, less).is_ok()
    }

    /// The next offer, and its number.
    fn take(&self) -> Option<(&Chunk, u64)> {
        let mut index = 0;
        let next = |taken: u64| {
            (taken < self.offered.0.load(Acquire)).then(|| {
                index = self.offers[taken as usize % CHUNKS].load(Relaxed);
                taken + 1
            })
        };
        let number = self.taken.0.fetch_update(AcqRel, Acquire, next).ok()?;
        Some((self.chunk(index), number))
    }
}

/// One thread's place in the pool.
#[derive(Clone, Copy)]
pub struct Writer<'a> {
    free: &'a [AtomicU64],
    lane: u32,
    continues: bool,
}

impl<'a> Writer<'a> {
    pub const NEW: Self = Self {
        free: &[],
        lane: 0,
        continues: false,
    };

    /// Whether it has never had a chunk.
    pub fn is_new(&self) -> bool {
        self.lane == 0
    }

    #[inline(always)]
    pub fn has_room(&self, words: usize) -> bool {
        self.free.len() >= words
    }

    /// Moves to a fresh chunk. If there is none, the thread keeps the one that it has.
    pub fn renew(&mut self, pool: &'a Pool, tid: u32) -> bool {
        let Some((Chunk([owner, free @ ..]), number)) = pool.take() else {
            return false;
        };
        if self.is_new() {
            self.lane = (number % u64::from(u32::MAX)) as u32 + 1;
        }
        let thread = tid << 1 | u32::from(self.continues);
        owner.store(u64::from(self.lane) << 32 | u64::from(thread), Release);
        (self.free, self.continues) = (free, true);
        true
    }

    /// Says that the end of a span found no room. Nothing more goes into this chunk.
    pub fn break_off(&mut self) {
        (self.free, self.continues) = (&[], false);
    }

    /// Writes a record for which there is room. Missing words of the body stay zero.
    #[inline(always)]
    pub fn write(&mut self, head: Head, body: impl IntoIterator<Item = u64>) {
        if let Some(([first, words @ ..], free)) = self.free.split_at_checked(1 + head.body_words())
        {
            for (slot, word) in words.iter().zip(body) {
                slot.store(word, Relaxed);
            }
            first.store(head.0, Release);
            self.free = free;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_head_gives_back_its_parts_across_a_wrap_of_the_clock() {
        for near in [5_000, 1 << 48, (7 << 48) - 3] {
            for ticks in [near - 4_000, near, near + (1 << 40)] {
                let head = Head::new(kind::ENTER, STUBS - 1, ticks);
                assert_eq!(
                    (head.kind(), head.detail(), head.ticks_near(near)),
                    (kind::ENTER, STUBS - 1, ticks)
                );
            }
        }
    }
}
