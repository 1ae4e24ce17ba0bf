//! Says who allocated the memory that is alive at an allocator's peak, and at the end.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use datafusion::arrow::array::RecordBatch;
use rustc_hash::FxHashMap;
use tracer_store::Table;

use super::code::sites::Sites;
use super::pace::Paces;
use super::pass::Pass;
use super::rank::Rank;
use super::rows::{Layout, Rows};
use crate::parts::known;

pub(super) static PASS: Pass = Pass {
    reads: &[(Table::Memory, "step"), (Table::Sites, "id")],
    makes: &[Layout::view(
        "live_memory",
        "device source_line layer peak_bytes end_bytes kept_bytes kept_steps",
    )],
    run,
};

const NAMES: [&str; 6] = [
    "device",
    "address",
    "bytes",
    "allocated_bytes",
    "step",
    "site_id",
];

/// A line and a layer.
type Owner<'a> = (Option<&'a str>, Option<usize>);

#[derive(Default)]
struct Allocator<'a> {
    /// By address: the bytes, the step and the owner.
    blocks: FxHashMap<i64, (i64, Option<i64>, Owner<'a>)>,
    /// The highest total, and the number of its row.
    peak: (i64, usize),
    /// The latest total, and the sum of `blocks`.
    total: i64,
    known: i64,
    last_step: Option<i64>,
    owners: BTreeMap<Owner<'a>, Held>,
}

#[derive(Default)]
struct Held {
    peak: i64,
    end: i64,
    /// What has outlived the step after its own, and the steps that it is from.
    kept: i64,
    steps: BTreeSet<i64>,
}

fn run(rank: &Rank, _: &Paces) -> Result<Vec<RecordBatch>> {
    let mut rows = Rows::new(&PASS.makes[0]);
    if rank.groups(Table::Memory).next().is_none() {
        return Ok(vec![rows.finish(rank.rank)?]);
    }
    let (sites, mut all) = (Sites::read(rank)?, BTreeMap::<_, Allocator<'_>>::new());
    each_row(rank, |number, [device, _, _, total, ..]| {
        let it = all.entry(device).or_default();
        it.peak = Some((total.unwrap_or(0), number))
            .filter(|new| new.0 > it.peak.0)
            .unwrap_or(it.peak);
    })?;
    each_row(
        rank,
        |number, [device, address, bytes, total, step, site]| {
            let it = all.entry(device).or_default();
            let site = sites.find(site).map(|it| sites.get(it));
            let owner = (
                site.and_then(|it| it.line.as_deref()),
                site.and_then(|it| Some(it.calls.last()?.0)),
            );
            // Frees go unseen while operators are off, or when records are lost.
            if step
                .zip(it.last_step)
                .is_some_and(|(step, last)| step > last.saturating_add(1))
            {
                it.forget();
            }
            if let Some((address, bytes)) = address.zip(bytes) {
                let old = match bytes {
                    1.. => it.blocks.insert(address, (bytes, step, owner)),
                    _ => it.blocks.remove(&address),
                };
                it.known = it
                    .known
                    .saturating_add(bytes.max(0) - old.map_or(0, |it| it.0));
            }
            if total.is_some_and(|total| it.known > total) {
                it.forget();
            }
            (it.total, it.last_step) = (total.unwrap_or(0), it.last_step.max(step));
            if number == it.peak.1 {
                it.count(|held| &mut held.peak);
            }
        },
    )?;
    for (device, mut it) in all {
        it.count(|held| &mut held.end);
        for &(bytes, step, owner) in it.blocks.values() {
            if let Some(step) = step.filter(|step| Some(step + 2) <= it.last_step) {
                let held = it.owners.entry(owner).or_default();
                held.kept += bytes;
                held.steps.insert(step);
            }
        }
        for ((line, layer), held) in it.owners {
            rows.integers([device])
                .text(line)
                .text(layer.map(|it| sites.layers[it].label()).as_deref())
                .integers([held.peak, held.end, held.kept, held.steps.len() as i64]);
        }
    }
    Ok(vec![rows.finish(rank.rank)?])
}

impl Allocator<'_> {
    fn forget(&mut self) {
        self.blocks.clear();
        self.known = 0;
    }

    /// What the total has beyond the known blocks is from before the recording, and has no owner.
    fn count(&mut self, field: fn(&mut Held) -> &mut i64) {
        let earlier = self.total.saturating_sub(self.known);
        let blocks = self.blocks.values().map(|it| (it.0, it.2));
        for (bytes, owner) in blocks.chain((earlier > 0).then_some((earlier, (None, None)))) {
            *field(self.owners.entry(owner).or_default()) += bytes;
        }
    }
}

/// In the order in which they are stored, which is that of time.
fn each_row(rank: &Rank, mut take: impl FnMut(usize, [Option<i64>; NAMES.len()])) -> Result<()> {
    let mut number = 0;
    rank.scan(Table::Memory, &NAMES, |it| {
        let columns = NAMES.map(|name| it.integers(name));
        for row in 0..it.len() {
            number += 1;
            take(number, columns.each_ref().map(|it| known(it, row)));
        }
    })
}
