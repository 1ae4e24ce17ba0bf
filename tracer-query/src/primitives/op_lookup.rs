//! `op_name(id)`, `op_kind(id)` and `op_status(id)`: a column of the row of `ops` with that id, or
//! NULL if there is none.
//!
//! A join would hold every op in memory. Rows that are stored together refer to ops that are
//! stored together, so a small cache of row groups answers nearly every lookup.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int64Array, StringViewArray};
use datafusion::arrow::compute::interleave;
use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::ScalarUDF;
use rustc_hash::FxHashMap;
use tracer_store::Table;

use super::function::declare;
use crate::lazy_table::external;
use crate::parts::{self, RowGroup, Snapshot};

const COLUMNS: [&str; 3] = ["name", "kind", "status"];

/// However large they are: the scans of one query each work in a group or two of their own.
const LEAST_CACHED: usize = 8;
/// However small they are: every call looks through them.
const MOST_CACHED: usize = 256;

pub(super) fn functions(trace: &Snapshot, cache_bytes: usize) -> impl Iterator<Item = ScalarUDF> {
    let lookup = Arc::new(Mutex::new(Lookup {
        trace: trace.clone(),
        groups: None,
        cache: VecDeque::new(),
        cache_bytes,
    }));
    COLUMNS.iter().enumerate().map(move |(column, name)| {
        let lookup = Arc::clone(&lookup);
        let name = format!("op_{name}");
        declare(&name, &[DataType::Int64], DataType::Utf8View, move |ids| {
            let mut lookup = lookup.lock().unwrap_or_else(PoisonError::into_inner);
            lookup.find(ids[0].as_primitive(), column).map_err(external)
        })
    })
}

struct Lookup {
    trace: Snapshot,
    /// Listed on first use. The narrowest come first, being the likeliest to hold an id in range.
    groups: Option<Arc<[RowGroup]>>,
    /// By index into `groups`, the most recently used first.
    cache: VecDeque<(usize, Ops)>,
    cache_bytes: usize,
}

impl Lookup {
    fn find(&mut self, ids: &Int64Array, column: usize) -> Result<ArrayRef> {
        let mut wanted: Vec<(i64, usize)> = (ids.iter().zip(0..))
            .filter_map(|(id, row)| Some((id?, row)))
            .collect();
        wanted.sort_unstable();
        // Each row's answer is a place in one of `texts`, and starts as the NULL in the first.
        let mut texts = vec![StringViewArray::new_null(1)];
        let mut answers = vec![(0, 0); ids.len()];

        let groups = self.groups()?;
        let cached: Vec<usize> = self.cache.iter().map(|(index, _)| *index).collect();
        for (turn, index) in cached.iter().copied().chain(0..groups.len()).enumerate() {
            let (Some(&(lowest, _)), Some(&(highest, _))) = (wanted.first(), wanted.last()) else {
                break;
            };
            let keys = &groups[index].keys;
            let was_tried = || turn >= cached.len() && cached.contains(&index);
            if *keys.end() < lowest || highest < *keys.start() || was_tried() {
                continue;
            }
            let from = wanted.partition_point(|(id, _)| id < keys.start());
            let to = wanted.partition_point(|(id, _)| id <= keys.end());
            if from >= to {
                continue;
            }
            let ops = self.load(index, &groups[index])?;
            let mut at = 0;
            let found = wanted.extract_if(from..to, |&mut (id, row)| {
                at = ops.first_from(at, id);
                let found = ops.ids.get(at) == Some(&id);
                if found {
                    answers[row] = (texts.len(), ops.labels[at] as usize);
                }
                found
            });
            if found.count() > 0 {
                texts.push(ops.texts[column].clone());
            }
        }
        let texts: Vec<&dyn Array> = texts.iter().map(|text| text as _).collect();
        Ok(interleave(&texts, &answers)?)
    }

    fn groups(&mut self) -> Result<Arc<[RowGroup]>> {
        if let Some(groups) = &self.groups {
            return Ok(Arc::clone(groups));
        }
        let mut groups = parts::row_groups(&self.trace, &[Table::Ops], "id")?;
        groups.sort_by_key(|group| group.keys.end().abs_diff(*group.keys.start()));
        Ok(Arc::clone(self.groups.insert(groups.into())))
    }

    fn load(&mut self, index: usize, group: &RowGroup) -> Result<&Ops> {
        let place = self.cache.iter().position(|(cached, _)| *cached == index);
        let entry = match place.and_then(|place| self.cache.remove(place)) {
            Some(entry) => entry,
            None => {
                self.make_room();
                (index, Ops::read(group)?)
            }
        };
        self.cache.push_front(entry);
        Ok(&self.cache[0].1)
    }

    fn make_room(&mut self) {
        let mut bytes = 0;
        let fitting = self.cache.iter().take_while(|(_, ops)| {
            bytes += ops.bytes;
            bytes <= self.cache_bytes
        });
        let kept = fitting.count().clamp(LEAST_CACHED, MOST_CACHED);
        self.cache.truncate(kept);
    }
}

/// One row group, sorted by id.
struct Ops {
    ids: Vec<i64>,
    /// For each id, its row in `texts`.
    labels: Vec<u32>,
    /// The distinct combinations of [`COLUMNS`].
    texts: [StringViewArray; 3],
    bytes: usize,
}

impl Ops {
    fn read(group: &RowGroup) -> Result<Self> {
        let columns = group.read(&[&["id"][..], &COLUMNS].concat())?;
        let (ids, texts) = (columns.integers("id"), COLUMNS.map(|c| columns.text(c)));
        let mut known = FxHashMap::default();
        let mut first_rows = Vec::new();
        let mut rows: Vec<(i64, u32)> = (0..columns.len())
            .map(|row| {
                let keys = texts.each_ref().map(|text| text.key(row));
                let label = known.entry(keys).or_insert_with(|| {
                    first_rows.push(row);
                    first_rows.len() as u32 - 1
                });
                (ids.value(row), *label)
            })
            .collect();
        rows.sort_unstable_by_key(|(id, _)| *id);
        let (ids, labels): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
        let texts = texts.map(|text| {
            StringViewArray::from_iter_values(first_rows.iter().map(|&row| text.get(row)))
        });
        let text_bytes: usize = texts.iter().map(Array::get_buffer_memory_size).sum();
        let bytes = size_of_val(&ids[..]) + size_of_val(&labels[..]) + text_bytes;
        Ok(Self {
            ids,
            labels,
            texts,
            bytes,
        })
    }

    /// The first place from `at` on whose id is at least `id`. It is usually close.
    fn first_from(&self, at: usize, id: i64) -> usize {
        let rest = &self.ids[at..];
        let mut reach = 1;
        while reach < rest.len() && rest[reach] < id {
            reach *= 2;
        }
        at + rest[..reach.min(rest.len())].partition_point(|&other| other < id)
    }
}
