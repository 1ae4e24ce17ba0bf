//! The highest use of each allocator in a few hundred equal slices of time.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;
use datafusion::arrow::array::RecordBatch;
use tracer_store::Table;

use super::pace::Paces;
use super::pass::Pass;
use super::rank::Rank;
use super::rows::{Layout, Rows};
use crate::parts::known;

pub(super) static PASS: Pass = Pass {
    reads: &[(Table::Memory, "step")],
    makes: &[TIMELINE, PEAKS],
    run,
};

/// The highest totals of each allocator in at most 400 equal slices of time. `time_ns` is that of a
/// slice's first event, and a slice without events has no row. `device` is NULL for the host.
const TIMELINE: Layout = Layout::view(
    "memory_timeline",
    "device time_ns allocated_bytes reserved_bytes",
);
const PEAKS: Layout = Layout::table(
    "allocator_peaks",
    "device peak_allocated_bytes peak_reserved_bytes allocations time_ns step op_id",
);

const MOST_SLICES: usize = 400;

#[derive(Clone, Copy)]
struct Slice {
    time_ns: i64,
    allocations: i64,
    reserved: Option<i64>,
    /// The allocated bytes, then when they were first reached, the step and the op.
    peak: (Option<i64>, Reverse<i64>, Option<i64>, Option<i64>),
}

/// Slices are `1 << shift` ns long, and double whenever they become too many.
#[derive(Default)]
struct Timeline {
    shift: u32,
    slices: BTreeMap<i64, Slice>,
}

impl Slice {
    fn join(self, other: Self) -> Self {
        Self {
            time_ns: self.time_ns.min(other.time_ns),
            allocations: self.allocations + other.allocations,
            reserved: self.reserved.max(other.reserved),
            peak: self.peak.max(other.peak),
        }
    }
}

impl Timeline {
    fn add(&mut self, new: Slice) {
        let slice = self.slices.entry(new.time_ns >> self.shift);
        slice.and_modify(|it| *it = it.join(new)).or_insert(new);
        if self.slices.len() > MOST_SLICES {
            self.shift += 1;
            for slice in std::mem::take(&mut self.slices).into_values() {
                self.add(slice);
            }
        }
    }
}

fn run(rank: &Rank, _: &Paces) -> Result<Vec<RecordBatch>> {
    #[rustfmt::skip]
    const NAMES: [&str; 7] =
        ["device", "time_ns", "bytes", "allocated_bytes", "reserved_bytes", "step", "op_id"];
    let mut timelines = BTreeMap::<_, Timeline>::new();
    rank.scan(Table::Memory, &NAMES, |columns| {
        let [devices, times, bytes, allocated, reserved, steps, ops] =
            NAMES.map(|name| columns.integers(name));
        for row in 0..columns.len() {
            let (time_ns, step, op) = (times.value(row), known(&steps, row), known(&ops, row));
            let timeline = timelines.entry(known(&devices, row)).or_default();
            timeline.add(Slice {
                time_ns,
                allocations: i64::from(bytes.value(row) > 0),
                reserved: known(&reserved, row),
                peak: (known(&allocated, row), Reverse(time_ns), step, op),
            });
        }
    })?;
    let (mut slices, mut peaks) = (Rows::new(&TIMELINE), Rows::new(&PEAKS));
    for (device, timeline) in timelines {
        for it in timeline.slices.values() {
            slices.integers([device, Some(it.time_ns), it.peak.0, it.reserved]);
        }
        if let Some(all) = timeline.slices.into_values().reduce(Slice::join) {
            let (allocated, Reverse(peak_ns), step, op) = all.peak;
            peaks
                .integers([device, allocated, all.reserved, Some(all.allocations)])
                .integers([Some(peak_ns), step, op].map(|value| allocated.and(value)));
        }
    }
    Ok(vec![slices.finish(rank.rank)?, peaks.finish(rank.rank)?])
}
