//! Merges row groups into one stream in order of `start_ns`.
//!
//! A group is read only when the stream reaches its earliest row, and dropped after its latest, so
//! memory follows how far the stored rows are out of order, not how many there are.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use anyhow::Result;
use datafusion::arrow::array::{Array, Int64Array};

use super::{Columns, RowGroup};

/// Long spans make many groups overlap. Past this many rows in memory, a group keeps only its
/// next [`FEW_ROWS`], and is read again for the rest.
const MANY_ROWS: usize = 1 << 19;
const FEW_ROWS: usize = 8192;

/// A reader's own view of some rows.
pub trait Decode: Sized {
    /// The columns to read. `start_ns` and `dur_ns` are among them.
    const COLUMNS: &[&str];

    fn decode(columns: &Columns) -> Self;
}

/// Of rows that start together the longest comes first, as it may enclose the others.
type Key = (i64, Reverse<i64>);

pub struct InStartOrder<T> {
    cursors: Vec<Cursor<T>>,
    /// Each unfinished cursor, by its next row, or by a bound on that row if it is not in memory.
    queue: BinaryHeap<Reverse<(Key, usize)>>,
    /// Whether the first in the queue stands on the row that was returned last.
    returned: bool,
    rows_held: usize,
}

struct Cursor<T> {
    group: RowGroup,
    /// How many of the group's rows, in sorted order, have been read into chunks.
    taken: usize,
    chunk: Option<Box<Chunk<T>>>,
}

/// Consecutive rows of a group's sorted order.
struct Chunk<T> {
    rows: T,
    starts: Int64Array,
    durations: Int64Array,
    next: usize,
    /// A bound on the group's first row after this chunk, if there is one.
    following: Option<Key>,
}

impl<T: Decode> InStartOrder<T> {
    /// `groups` are listed by `start_ns`. Rows with equal times come in the order of their groups.
    pub fn new(groups: impl IntoIterator<Item = RowGroup>) -> Self {
        let cursors: Vec<_> = groups
            .into_iter()
            .map(|group| Cursor {
                group,
                taken: 0,
                chunk: None,
            })
            .collect();
        let earliest = |cursor: &Cursor<T>| (*cursor.group.keys.start(), Reverse(i64::MAX));
        Self {
            queue: cursors.iter().map(earliest).zip(0..).map(Reverse).collect(),
            cursors,
            returned: false,
            rows_held: 0,
        }
    }

    /// The next row: the rows that hold it, and its index among them.
    pub fn next_row(&mut self) -> Result<Option<(&T, usize)>> {
        let first = loop {
            let Some(mut first) = self.queue.peek_mut() else {
                return Ok(None);
            };
            let index = first.0.1;
            let cursor = &mut self.cursors[index];
            let key = match &mut cursor.chunk {
                None => {
                    let chunk = cursor.read(MANY_ROWS.saturating_sub(self.rows_held))?;
                    self.rows_held += chunk.starts.len();
                    Some(chunk.key())
                }
                Some(_) if !self.returned => break index,
                Some(chunk) if chunk.next + 1 < chunk.starts.len() => {
                    chunk.next += 1;
                    Some(chunk.key())
                }
                Some(chunk) => {
                    self.rows_held -= chunk.starts.len();
                    cursor.chunk.take().and_then(|chunk| chunk.following)
                }
            };
            self.returned = false;
            match key {
                Some(key) => first.0.0 = key,
                None => drop(PeekMut::pop(first)),
            }
        };
        self.returned = true;
        let chunk = self.cursors[first].chunk.as_ref();
        Ok(chunk.map(|chunk| (&chunk.rows, chunk.next)))
    }
}

impl<T: Decode> Cursor<T> {
    fn read(&mut self, room: usize) -> Result<&Chunk<T>> {
        let all = self.group.read(T::COLUMNS)?;
        let (starts, durations) = (all.integers("start_ns"), all.integers("dur_ns"));
        let key_of = |row: u32| key(&starts, &durations, row as usize);
        // A parent is stored after a child with the same times, but has the lower id.
        let ids = all.integers("id");
        let mut order: Vec<u32> = (0..u32::try_from(all.len())?).collect();
        order.sort_by_key(|&row| (key_of(row), ids.value(row as usize)));

        let left = &order[self.taken..];
        let (now, later) = left.split_at(left.len().min(room.max(FEW_ROWS)));
        self.taken += now.len();
        let columns = all.take(now)?;
        Ok(self.chunk.insert(Box::new(Chunk {
            rows: T::decode(&columns),
            starts: columns.integers("start_ns"),
            durations: columns.integers("dur_ns"),
            next: 0,
            following: later.first().map(|&row| key_of(row)),
        })))
    }
}

impl<T> Chunk<T> {
    fn key(&self) -> Key {
        key(&self.starts, &self.durations, self.next)
    }
}

fn key(starts: &Int64Array, durations: &Int64Array, row: usize) -> Key {
    let duration = durations.is_valid(row).then(|| durations.value(row));
    (starts.value(row), Reverse(duration.unwrap_or(0)))
}
