//! Draws values from a fuzzer's bytes, so that plausible ones are as likely as absurd ones.

use super::Pipeline;

/// It gives zeros once it is empty.
pub struct Bytes<'a>(pub &'a [u8]);

impl<'a> Bytes<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn take(&mut self, most: usize) -> &'a [u8] {
        self.0
            .split_off(..most.min(self.0.len()))
            .unwrap_or_default()
    }

    pub fn word(&mut self) -> u64 {
        let (form, small) = (self.byte(), u64::from(self.byte()));
        match form % 8 {
            0..=2 => small % 8,
            3 => small % 8 + (small / 8 % 4) * (1 << 32),
            4 | 5 => Pipeline::START_NS as u64 + (small << (form / 8)),
            6 => (1_u64 << (small % 64)).wrapping_sub(small / 64),
            _ => (0..8).fold(0, |word, _| word << 8 | u64::from(self.byte())),
        }
    }
}
