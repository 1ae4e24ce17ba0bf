//! The observer's ring. Any thread of the job writes to it without waiting, and the collector reads.
//!
//! A writer reserves words, fills them, and stores the first, the [`Tag`], last. The reader takes a
//! nonzero tag for a whole record, and zeroes what it has read.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const WORDS: usize = (32 << 20) / 8;
/// Kept free for the ends of spans, so that a span which is opened can also be closed.
pub const CLOSING_WORDS: usize = 1 << 16;
pub const MAX_NAME_BYTES: usize = 1024;
pub const MAX_INPUT_WORDS: usize = 1 << 15;

/// Every record goes on with a time.
pub mod kind {
    /// Then the span's key, its name padded with zeros to whole words, and its inputs, if any.
    pub const OP: u8 = 1;
    pub const NODE: u8 = 2;
    pub const ANNOTATION: u8 = 3;
    /// Then the span's key.
    pub const CLOSE: u8 = 4;
    /// As `CLOSE`, for a span that an exception left.
    pub const UNWOUND: u8 = 7;
    pub const PASS: u8 = 5;
    /// Then the address, bytes, allocated and reserved bytes, and the device, or [`super::HOST`].
    /// The host's allocator gives no totals, and no size for a free.
    pub const ALLOCATION: u8 = 6;
    /// Allocations and frees before this one may have gone unseen.
    pub const MEMORY_GAP: u8 = 8;
}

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag {
    pub kind: u8,
    pub name_words: u8,
    /// How many words follow the tag.
    pub words: u16,
    pub tid: u32,
}

impl Tag {
    #[inline]
    fn pack(self) -> u64 {
        u64::from(self.kind)
            | u64::from(self.name_words) << 8
            | u64::from(self.words) << 16
            | u64::from(self.tid) << 32
    }

    fn unpack(word: u64) -> Self {
        Self {
            kind: word as u8,
            name_words: (word >> 8) as u8,
            words: (word >> 16) as u16,
            tid: (word >> 32) as u32,
        }
    }
}

#[repr(C, align(64))]
struct Line(AtomicU64);

/// Page-aligned, so that it can be mapped apart from the rest of the channel.
#[repr(C, align(4096))]
pub struct Queue {
    reserved: Line,
    read: Line,
    /// Records that did not fit.
    pub dropped: AtomicU64,
    words: [AtomicU64; WORDS],
}

impl Queue {
    #[inline]
    fn word(&self, position: u64) -> &AtomicU64 {
        &self.words[position as usize % WORDS]
    }

    /// Room for `tag`'s record, if that leaves `spare` words free. Else the record counts as dropped.
    #[inline]
    pub fn reserve(&self, tag: Tag, spare: usize) -> Option<Entry<'_>> {
        let length = u64::from(tag.words) + 1;
        loop {
            let read = self.read.0.load(Acquire);
            let start = self.reserved.0.load(Relaxed);
            let end = start.wrapping_add(length);
            if end.wrapping_sub(read) > (WORDS - spare) as u64 {
                self.dropped.fetch_add(1, Relaxed);
                return None;
            }
            if self
                .reserved
                .0
                .compare_exchange_weak(start, end, Relaxed, Relaxed)
                .is_ok()
            {
                return Some(Entry {
                    queue: self,
                    tag,
                    start,
                    filled: 0,
                });
            }
        }
    }

    pub fn has_record(&self, position: u64) -> bool {
        self.word(position).load(Acquire) != 0
    }

    /// Moves the record at `position` into `body`. The reader keeps its position to itself.
    pub fn take(&self, position: &mut u64, body: &mut impl Extend<u64>) -> Option<Tag> {
        let first = self.word(*position).load(Acquire);
        if first == 0 {
            return None;
        }
        let tag = Tag::unpack(first);
        self.word(*position).store(0, Relaxed);
        body.extend((1..=u64::from(tag.words)).map(|index| {
            let word = self.word(*position + index);
            let value = word.load(Relaxed);
            word.store(0, Relaxed);
            value
        }));
        *position += u64::from(tag.words) + 1;
        Some(tag)
    }

    /// Lets the writers reuse everything before `position`.
    pub fn release(&self, position: u64) {
        self.read.0.store(position, Release);
    }
}

/// A record that is being written. Dropping it hands it to the reader.
pub struct Entry<'a> {
    queue: &'a Queue,
    tag: Tag,
    start: u64,
    filled: u16,
}

impl Entry<'_> {
    /// Words beyond those reserved are left out.
    #[inline]
    pub fn put(&mut self, word: u64) {
        if self.filled < self.tag.words {
            self.filled += 1;
            let position = self.start.wrapping_add(self.filled.into());
            self.queue.word(position).store(word, Relaxed);
        }
    }

    /// Where a record will be written a little later.
    #[inline]
    pub fn ahead(&self) -> *const AtomicU64 {
        self.queue.word(self.start.wrapping_add(64))
    }
}

impl Drop for Entry<'_> {
    #[inline]
    fn drop(&mut self) {
        self.queue.word(self.start).store(self.tag.pack(), Release);
    }
}
