//! What is remembered of calls while their work may still come.

use rustc_hash::FxHashMap;

/// At least this many calls are remembered. CUDA makes a launch wait once far fewer are queued.
const REMEMBERED: usize = 200_000;

/// A map that forgets its older half when the newer one is full.
pub(crate) struct Recent<T> {
    newer: FxHashMap<i64, T>,
    older: FxHashMap<i64, T>,
}

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self {
            newer: FxHashMap::default(),
            older: FxHashMap::default(),
        }
    }
}

impl<T> Recent<T> {
    pub(crate) fn insert(&mut self, id: i64, value: T) {
        if self.newer.len() >= REMEMBERED {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        self.newer.insert(id, value);
    }

    pub(crate) fn get(&self, id: i64) -> Option<&T> {
        self.newer.get(&id).or_else(|| self.older.get(&id))
    }

    pub(crate) fn remove(&mut self, id: i64) -> Option<T> {
        self.newer.remove(&id).or_else(|| self.older.remove(&id))
    }
}
