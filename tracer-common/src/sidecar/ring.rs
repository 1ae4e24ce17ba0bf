//! A ring of 64-bit words with one writer, who never waits, and one reader, who trusts nothing.

use core::sync::atomic::{AtomicU64, Ordering};

/// Counts of the words ever written and ever read, on a cache line each.
#[derive(Default)]
#[repr(C)]
pub struct Cursors {
    written: Line,
    read: Line,
}

#[derive(Default)]
#[repr(C, align(64))]
struct Line(AtomicU64);

/// The writer's cursor is further ahead than the ring is long, or has gone backwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

#[derive(Clone, Copy)]
pub struct Ring<'a> {
    cursors: &'a Cursors,
    words: &'a [AtomicU64],
}

impl<'a> Ring<'a> {
    /// The length of `words` must be a power of two.
    pub fn new(cursors: &'a Cursors, words: &'a [AtomicU64]) -> Self {
        assert!(words.len().is_power_of_two());
        Self { cursors, words }
    }

    fn word(&self, position: u64) -> &AtomicU64 {
        &self.words[position as usize & (self.words.len() - 1)]
    }

    /// Appends all of `parts`, or nothing if they do not fit.
    pub fn push(&self, parts: &[&[u64]]) -> bool {
        let mut position = self.cursors.written.0.load(Ordering::Relaxed);
        let used = position.wrapping_sub(self.cursors.read.0.load(Ordering::Acquire));
        let needed: usize = parts.iter().map(|part| part.len()).sum();
        if used.saturating_add(needed as u64) > self.words.len() as u64 {
            return false;
        }
        for &word in parts.iter().copied().flatten() {
            self.word(position).store(word, Ordering::Relaxed);
            position = position.wrapping_add(1);
        }
        self.cursors.written.0.store(position, Ordering::Release);
        true
    }

    /// The position after the last word written.
    pub fn end(&self) -> u64 {
        self.cursors.written.0.load(Ordering::Acquire)
    }

    /// The words from `position` on. The reader keeps its position out of the writer's reach.
    pub fn peek(self, position: u64) -> Result<impl ExactSizeIterator<Item = u64>, Corrupt> {
        let count = self.end().wrapping_sub(position) as usize;
        if count > self.words.len() {
            return Err(Corrupt);
        }
        Ok((0..count).map(move |index| {
            let word = self.word(position.wrapping_add(index as u64));
            word.load(Ordering::Relaxed)
        }))
    }

    /// Lets the writer reuse everything before `position`.
    pub fn release(&self, position: u64) {
        self.cursors.read.0.store(position, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wraps_around_and_refuses_what_does_not_fit() {
        let cursors = Cursors::default();
        let words = [const { AtomicU64::new(0) }; 8];
        let ring = Ring::new(&cursors, &words);
        for round in 0..20 {
            let position = round * 5;
            assert!(ring.push(&[&[round, 1], &[2, 3, 4]]));
            assert!(!ring.push(&[&[9, 9], &[9, 9]]));
            assert!(ring.peek(position).unwrap().eq([round, 1, 2, 3, 4]));
            ring.release(position + 5);
        }
    }

    #[test]
    fn notices_an_impossible_cursor() {
        let cursors = Cursors::default();
        let words = [const { AtomicU64::new(0) }; 8];
        let ring = Ring::new(&cursors, &words);
        cursors.written.0.store(12, Ordering::Relaxed);
        assert!(ring.peek(3).is_err());
        assert!(ring.peek(4).is_ok());
        assert!(ring.peek(13).is_err());
    }
}
