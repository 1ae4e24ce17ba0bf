//! The rows of `memory`, in order of time.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;
use tracer_query::parts::{Columns, Placement, RowGroup, known};
use tracer_store::Table;

use crate::filter::RowFilter;

#[rustfmt::skip]
const COLUMNS: [&str; 8] = [
    "time_ns", "step", "op_id", "device", "address", "bytes", "allocated_bytes", "reserved_bytes",
];

/// An allocation or a free.
pub(crate) struct Allocation {
    pub(crate) time_ns: i64,
    pub(crate) op_id: Option<i64>,
    /// `None` for the host.
    pub(crate) device: Option<i64>,
    pub(crate) address: Option<i64>,
    pub(crate) bytes: i64,
    pub(crate) allocated: Option<i64>,
    pub(crate) reserved: Option<i64>,
}

impl Allocation {
    /// The counters that it sets.
    pub(crate) fn totals(&self) -> impl Iterator<Item = (&'static str, i64)> {
        let totals = [("allocated", self.allocated), ("reserved", self.reserved)];
        (totals.into_iter()).filter_map(|(name, bytes)| Some((name, bytes?)))
    }
}

/// Reads a group when the time of its first row comes.
pub(crate) struct Allocations<'a> {
    filter: &'a RowFilter,
    /// Latest first.
    unread: Vec<&'a (i64, RowGroup)>,
    /// By time, and then as stored.
    waiting: BTreeMap<(i64, u64), Allocation>,
    count: u64,
}

impl<'a> Allocations<'a> {
    /// Each of `groups` comes with the time of its first kept row.
    pub(crate) fn new(groups: &'a [(i64, RowGroup)], filter: &'a RowFilter) -> Self {
        let mut unread: Vec<_> = groups.iter().rev().collect();
        unread.sort_by_key(|(first_ns, _)| Reverse(*first_ns));
        Self {
            filter,
            unread,
            waiting: BTreeMap::new(),
            count: 0,
        }
    }

    /// The time of the first row of `group` that is kept.
    pub(crate) fn first_ns(group: &RowGroup, filter: &RowFilter) -> Result<Option<i64>> {
        let columns = group.read(&COLUMNS[..2])?;
        Ok(kept(&columns, filter).map(|(_, time_ns)| time_ns).min())
    }

    pub(crate) fn next_before(&mut self, end_ns: i64) -> Result<Option<Allocation>> {
        loop {
            let next_ns = self.waiting.first_key_value().map(|((ns, _), _)| *ns);
            let is_due = |ns: i64| ns < end_ns && next_ns.is_none_or(|next_ns| ns <= next_ns);
            match self.unread.pop_if(|(first_ns, _)| is_due(*first_ns)) {
                Some((_, group)) => self.read(group)?,
                None => break,
            }
        }
        let next = self.waiting.first_entry();
        Ok(next.filter(|it| it.key().0 < end_ns).map(|it| it.remove()))
    }

    fn read(&mut self, group: &RowGroup) -> Result<()> {
        let columns = group.read(&COLUMNS)?;
        let [_, _, op_ids, devices, addresses, bytes, allocated, reserved] =
            COLUMNS.map(|name| columns.integers(name));
        for (row, time_ns) in kept(&columns, self.filter) {
            let allocation = Allocation {
                time_ns,
                op_id: known(&op_ids, row),
                device: known(&devices, row),
                address: known(&addresses, row),
                bytes: bytes.value(row),
                allocated: known(&allocated, row),
                reserved: known(&reserved, row),
            };
            self.count += 1;
            self.waiting.insert((time_ns, self.count), allocation);
        }
        Ok(())
    }
}

/// The index and the time of each row that is kept.
fn kept(columns: &Columns, filter: &RowFilter) -> impl Iterator<Item = (usize, i64)> {
    let (times, steps) = (columns.integers("time_ns"), columns.integers("step"));
    (0..columns.len()).filter_map(move |index| {
        let row = Placement::at(Table::Memory, known(&steps, index), times.value(index));
        (row.start_ns > 0 && filter.keeps(&row)).then_some((index, row.start_ns))
    })
}
