//! A stable sort of more records than memory holds.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use bytemuck::Pod;

const RUN_BYTES: usize = 12 << 20;
/// What the merge reads of a run at once.
const BLOCK_BYTES: usize = 64 << 10;

pub trait Record: Pod + Send {
    type Key: Ord + Copy;

    fn key(&self) -> Self::Key;
}

/// Gives back the file, and the batch to be filled again.
type Spill<T> = JoinHandle<io::Result<(File, Vec<T>)>>;

/// Sorts each full batch on another thread, and appends it as a run to a file that has no name.
pub struct Sorter<T> {
    folder: PathBuf,
    run_length: usize,
    batch: Vec<T>,
    spilling: Option<Spill<T>>,
    /// In records.
    runs: Vec<Range<usize>>,
}

impl<T: Record> Sorter<T> {
    pub fn new(folder: &Path) -> Self {
        Self {
            folder: folder.to_owned(),
            run_length: RUN_BYTES / size_of::<T>(),
            batch: Vec::new(),
            spilling: None,
            runs: Vec::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.spilled() + self.batch.len()
    }

    #[inline]
    pub fn push(&mut self, record: T) -> Result<()> {
        self.batch.push(record);
        if self.batch.len() == self.run_length {
            self.spill().with_context(|| self.no_room())?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Sorted<T>> {
        self.batch.sort_by_key(T::key);
        let spilled = self.wait().with_context(|| self.no_room())?;
        Ok(Sorted {
            file: spilled.map(|(file, _)| file),
            runs: self.runs,
            last: self.batch,
        })
    }

    fn spilled(&self) -> usize {
        self.runs.last().map_or(0, |run| run.end)
    }

    fn spill(&mut self) -> io::Result<()> {
        let (mut file, empty) = match self.wait()? {
            Some(done) => done,
            None => (tempfile::tempfile_in(&self.folder)?, Vec::new()),
        };
        self.runs.push(self.spilled()..self.len());
        let mut batch = std::mem::replace(&mut self.batch, empty);
        self.spilling = Some(thread::Builder::new().spawn(move || {
            batch.sort_by_key(T::key);
            file.write_all(bytemuck::cast_slice(&batch))?;
            batch.clear();
            Ok((file, batch))
        })?);
        Ok(())
    }

    fn wait(&mut self) -> io::Result<Option<(File, Vec<T>)>> {
        let done = self.spilling.take().map(JoinHandle::join);
        done.map(|it| it.expect("sorting does not panic"))
            .transpose()
    }

    fn no_room(&self) -> String {
        let folder = &self.folder;
        format!("cannot write temporary data in {folder:?} (free some space, or use another disk)")
    }
}

pub struct Sorted<T> {
    file: Option<File>,
    runs: Vec<Range<usize>>,
    /// The run that stayed in memory.
    last: Vec<T>,
}

impl<T: Record> Sorted<T> {
    pub fn merge(&self) -> Result<Merge<'_, T>> {
        let in_memory = self.runs.last().map_or(0, |run| run.end);
        let last = in_memory..in_memory + self.last.len();
        let mut merge = Merge {
            sorted: self,
            cursors: Vec::new(),
            heads: BinaryHeap::new(),
        };
        for unread in self.runs.iter().cloned().chain([last]) {
            let mut cursor = Cursor {
                unread,
                block: Vec::new(),
                next: 0,
            };
            if let Some(key) = cursor.key(self)? {
                merge.heads.push(Reverse((key, merge.cursors.len())));
                merge.cursors.push(cursor);
            }
        }
        Ok(merge)
    }

    fn read(&self, first: usize, block: &mut [T]) -> Result<()> {
        let spilled = self.runs.last().map_or(0, |run| run.end);
        match &self.file {
            Some(file) if first < spilled => {
                let offset = (first * size_of::<T>()) as u64;
                let read = file.read_exact_at(bytemuck::cast_slice_mut(block), offset);
                read.context("cannot read temporary data back")?;
            }
            _ => block.copy_from_slice(&self.last[first - spilled..][..block.len()]),
        }
        Ok(())
    }
}

/// The records in order. A clone reads on by itself.
#[derive(Clone)]
pub struct Merge<'a, T: Record> {
    sorted: &'a Sorted<T>,
    cursors: Vec<Cursor<T>>,
    heads: BinaryHeap<Reverse<(T::Key, usize)>>,
}

impl<T: Record> Merge<'_, T> {
    /// Takes the next record, if there is one and it is wanted.
    #[inline]
    pub fn next_if(&mut self, is_wanted: impl FnOnce(&T) -> bool) -> Result<Option<T>> {
        let Some(&Reverse((_, index))) = self.heads.peek() else {
            return Ok(None);
        };
        let cursor = &mut self.cursors[index];
        let record = cursor.block[cursor.next];
        if !is_wanted(&record) {
            return Ok(None);
        }
        cursor.next += 1;
        let key = cursor.key(self.sorted)?;
        match (self.heads.peek_mut(), key) {
            (Some(mut head), Some(key)) => head.0.0 = key,
            (head, _) => drop(head.map(PeekMut::pop)),
        }
        Ok(Some(record))
    }
}

#[derive(Clone)]
struct Cursor<T> {
    unread: Range<usize>,
    block: Vec<T>,
    next: usize,
}

impl<T: Record> Cursor<T> {
    /// That of the next record, which is read if need be.
    #[inline]
    fn key(&mut self, sorted: &Sorted<T>) -> Result<Option<T::Key>> {
        if self.next == self.block.len() {
            let length = self.unread.len().min(BLOCK_BYTES / size_of::<T>());
            self.block.resize(length, T::zeroed());
            sorted.read(self.unread.start, &mut self.block)?;
            self.unread.start += length;
            self.next = 0;
        }
        Ok(self.block.get(self.next).map(T::key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Record for [u32; 2] {
        type Key = u32;

        fn key(&self) -> u32 {
            self[0]
        }
    }

    #[test]
    fn agrees_with_a_stable_sort_in_memory() {
        let folder = tempfile::tempdir().unwrap();
        let mut rng = fastrand::Rng::with_seed(1);
        for (count, run_length) in [(0, 5), (4, 5), (10, 5), (1000, 7), (50_000, 20_000)] {
            let mut records: Vec<_> = (0..count).map(|n| [rng.u32(..300), n]).collect();
            let mut sorter = Sorter::new(folder.path());
            sorter.run_length = run_length;
            records.iter().for_each(|&it| sorter.push(it).unwrap());
            let sorted = sorter.finish().unwrap();
            let mut merge = sorted.merge().unwrap();
            let merged = std::iter::from_fn(|| merge.next_if(|_| true).unwrap());
            records.sort_by_key(Record::key);
            assert_eq!(merged.collect::<Vec<_>>(), records);
        }
    }
}
