//! A queue that takes little more memory than it needs.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};

/// A `VecDeque` that grows by an eighth. A ring touches all of its capacity,
/// so doubling would double what the join's limits allow.
#[derive(Clone, Debug)]
pub struct Queue<T>(VecDeque<T>);

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T: Copy> Queue<T> {
    pub fn push(&mut self, item: T) {
        self.make_room(1);
        self.0.push_back(item);
    }

    /// Adds `new`, which is sorted by `key`, to a queue that is too. It costs as much as the items
    /// that it displaces, and no memory.
    pub fn merge<K: Ord>(&mut self, new: &[T], key: impl Fn(&T) -> K) {
        let mut old = self.0.len();
        self.make_room(new.len());
        self.0.extend(new);
        if old == 0
            || new
                .first()
                .is_none_or(|first| key(&self.0[old - 1]) <= key(first))
        {
            return;
        }
        for (earlier, item) in new.iter().enumerate().rev() {
            while old > 0 && key(&self.0[old - 1]) > key(item) {
                self.0[old + earlier] = self.0[old - 1];
                old -= 1;
            }
            self.0[old + earlier] = *item;
        }
    }

    /// Frees the memory that is not in use.
    pub fn trim(&mut self) {
        self.0.shrink_to_fit();
    }

    /// The memory that it takes, in use or not.
    pub fn bytes(&self) -> usize {
        self.0.capacity() * size_of::<T>()
    }

    fn make_room(&mut self, more: usize) {
        if self.0.capacity() - self.0.len() < more {
            self.0.reserve_exact(more + self.0.len() / 8 + 3);
        }
    }
}

/// A key that orders as the pair would, but without branches, which makes sorting much faster.
pub fn sort_key(first: i64, second: i64) -> i128 {
    (i128::from(first) << 64) + i128::from(second)
}

impl<T> Deref for Queue<T> {
    type Target = VecDeque<T>;

    fn deref(&self) -> &VecDeque<T> {
        &self.0
    }
}

impl<T> DerefMut for Queue<T> {
    fn deref_mut(&mut self) -> &mut VecDeque<T> {
        &mut self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merging_agrees_with_sorting() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut queue, mut expected) = (Queue::default(), Vec::new());
        for round in 0..500 {
            let mut new: Vec<u32> = (0..rng.usize(..20)).map(|_| round + rng.u32(..9)).collect();
            new.sort();
            queue.merge(&new, |&item| item);
            expected.extend(new);
            expected.sort();
            let taken = rng.usize(..=expected.len());
            assert!(queue.drain(..taken).eq(expected.drain(..taken)));
            queue.trim();
        }
    }
}
