//! Gives ops and calls a likely Python stack, from the samples that fell in them.
//!
//! A *root* is an outermost op, or a call that is in none. Most are too short to be sampled, but
//! steps repeat: roots are at the same *place* if their threads reached them, in their steps,
//! through the same names. A root without samples takes what was sampled at its place.

use std::hash::BuildHasher;

use anyhow::Result;
use datafusion::arrow::array::{Int64Array, RecordBatch};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use tracer_store::Table;
use tracer_store::event::BACKWARD;

use super::intervals::Span;
use super::names::{Name, Names};
use super::pace::Paces;
use super::pass::Pass;
use super::rank::{Rank, span};
use super::rows::{Layout, Rows};
use crate::parts::{Columns, Decode, InStartOrder, Text, known};

pub(super) const READS: &[(Table, &str)] = &[
    (Table::Ops, "start_ns"),
    (Table::RuntimeCalls, "start_ns"),
    (Table::Samples, "time_ns"),
];

pub(super) static PASS: Pass = Pass {
    reads: READS,
    makes: &[Layout::table(
        "sampled_sources",
        "id samples basis source_line module stack",
    )],
    run,
};

fn run(rank: &Rank, _: &Paces) -> Result<Vec<RecordBatch>> {
    let (sampled, mut rows) = (Sampled::read(rank)?, Rows::new(&PASS.makes[0]));
    let mut ids: Vec<_> = sampled.of_row.keys().copied().collect();
    ids.retain(|id| !sampled.exact.contains(&sampled.of_row[id]));
    ids.sort_unstable();
    for (id, likely) in ids
        .into_iter()
        .filter_map(|id| Some((id, sampled.likely(id)?)))
    {
        let text = |name| Some(sampled.names.text(name)).filter(|it| !it.is_empty());
        rows.integers([id, likely.samples.into()])
            .text(if likely.is_own {
                "sampled"
            } else {
                "sampled in other steps"
            })
            .text(text(likely.location.line))
            .text(text(likely.location.module))
            .text(text(likely.location.stack));
    }
    Ok(vec![rows.finish(rank.rank)?])
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Location {
    stack: Name,
    line: Name,
    module: Name,
}

#[derive(Clone, Copy)]
struct Likely {
    location: Location,
    /// How many samples showed it.
    samples: u32,
    is_own: bool,
}

#[derive(Default)]
pub(super) struct Sampled {
    names: Names,
    /// By the id of an op or a call: the root that it is, or is in.
    of_row: FxHashMap<i64, u32>,
    /// Each root's place, and what its own samples say.
    roots: Vec<(u64, Option<Likely>)>,
    places: FxHashMap<u64, Likely>,
    /// The roots that have a site, and so need no guess.
    exact: FxHashSet<u32>,
}

#[derive(Default)]
struct Thread {
    /// Those with a Python stack, in order of time.
    samples: Vec<(i64, Location)>,
    step: Option<i64>,
    place: u64,
    /// The latest root, and its end.
    open: Option<(u32, i64)>,
}

impl Sampled {
    pub(super) fn read(rank: &Rank) -> Result<Self> {
        let mut all = Self::default();
        let mut threads = all.read_samples(rank)?;
        if threads.is_empty() {
            return Ok(all);
        }
        let mut votes = FxHashMap::<u64, Vec<Location>>::default();
        let mut backward = None;
        let mut ordered = host_rows(rank);
        while let Some((rows, row)) = ordered.next_row()? {
            let (id, tid, times) = (rows.ids.value(row), rows.tids.value(row), rows.times(row));
            let thread = threads.entry(tid).or_default();
            // Autograd's threads have no Python stack: their work is that of the call to `backward`.
            let around = [thread.open, backward].into_iter().flatten();
            let mut around = around.filter(|&(_, end)| end > times.start);
            let is_autograds = thread.samples.is_empty();
            let outer = around.find(|&it| is_autograds || Some(it) == thread.open);
            if let Some((root, _)) = outer {
                all.of_row.insert(id, root);
            } else if !matches!(rows.kinds.get(row), "annotation" | "python") {
                let (name, root) = (rows.names.get(row), all.roots.len() as u32);
                let place = thread.go_on(tid, known(&rows.steps, row), name);
                let mut own = thread.sampled_during(&times);
                votes.entry(place).or_default().extend(&own);
                all.roots.push((place, commonest(&mut own, true)));
                all.of_row.insert(id, root);
                all.exact.extend(known(&rows.sites, row).map(|_| root));
                thread.open = Some((root, times.end));
                backward = if name == BACKWARD {
                    thread.open
                } else {
                    backward
                };
            }
        }
        let votes = votes.into_iter();
        let places = votes.filter_map(|(place, mut it)| Some((place, commonest(&mut it, false)?)));
        all.places = places.collect();
        Ok(all)
    }

    /// Of an op or a call.
    pub(super) fn stack(&self, id: i64) -> Option<&str> {
        Some(self.names.text(self.likely(id)?.location.stack))
    }

    fn likely(&self, id: i64) -> Option<Likely> {
        let (place, own) = self.roots[*self.of_row.get(&id)? as usize];
        own.or_else(|| self.places.get(&place).copied())
    }

    fn read_samples(&mut self, rank: &Rank) -> Result<FxHashMap<i64, Thread>> {
        const TEXTS: [&str; 3] = ["stack", "source_line", "module"];
        let mut threads = FxHashMap::<_, Thread>::default();
        let wanted = &[&TEXTS[..], &["tid", "time_ns"]].concat();
        rank.scan(Table::Samples, wanted, |it| {
            let (tids, times) = (it.integers("tid"), it.integers("time_ns"));
            let texts = TEXTS.map(|name| it.text(name));
            for row in (0..it.len()).filter(|&row| texts[0].has(row)) {
                let [stack, line, module] =
                    texts.each_ref().map(|it| self.names.number(it.get(row)));
                let thread = threads.entry(tids.value(row)).or_default();
                thread.samples.push((
                    times.value(row),
                    Location {
                        stack,
                        line,
                        module,
                    },
                ));
            }
        })?;
        threads
            .values_mut()
            .for_each(|it| it.samples.sort_unstable());
        Ok(threads)
    }
}

impl Thread {
    /// The place of the next root. Outside steps, no place comes twice.
    fn go_on(&mut self, tid: i64, step: Option<i64>, name: &str) -> u64 {
        if std::mem::replace(&mut self.step, step) != step && step.is_some() {
            self.place = 0;
        }
        self.place = FxBuildHasher.hash_one((self.place, tid, step.is_some(), name));
        self.place
    }

    fn sampled_during(&self, times: &Span) -> Vec<Location> {
        let later = &self.samples[self.samples.partition_point(|it| it.0 < times.start)..];
        let during = later.iter().take_while(|it| it.0 < times.end);
        during.map(|it| it.1).collect()
    }
}

fn commonest(locations: &mut [Location], is_own: bool) -> Option<Likely> {
    locations.sort_unstable();
    let most = locations
        .chunk_by(|a, b| a == b)
        .max_by_key(|it| it.len())?;
    Some(Likely {
        location: most[0],
        samples: most.len() as u32,
        is_own,
    })
}

/// Ops and calls together.
pub(super) fn host_rows(rank: &Rank) -> InStartOrder<HostRows> {
    let groups = rank
        .groups(Table::Ops)
        .chain(rank.groups(Table::RuntimeCalls));
    InStartOrder::new(groups.cloned())
}

pub(super) struct HostRows {
    pub(super) table: Table,
    pub(super) ids: Int64Array,
    pub(super) tids: Int64Array,
    pub(super) steps: Int64Array,
    pub(super) kinds: Text,
    pub(super) names: Text,
    sites: Int64Array,
    starts: Int64Array,
    durations: Int64Array,
}

impl HostRows {
    pub(super) fn times(&self, row: usize) -> Span {
        span(
            self.starts.value(row),
            known(&self.durations, row).unwrap_or(0),
        )
    }
}

impl Decode for HostRows {
    const COLUMNS: &[&str] = &[
        "id", "tid", "step", "kind", "name", "start_ns", "dur_ns", "site_id",
    ];

    fn decode(columns: &Columns) -> Self {
        Self {
            table: columns.table,
            ids: columns.integers("id"),
            tids: columns.integers("tid"),
            steps: columns.integers("step"),
            kinds: columns.text("kind"),
            names: columns.text("name"),
            sites: columns.integers("site_id"),
            starts: columns.integers("start_ns"),
            durations: columns.integers("dur_ns"),
        }
    }
}
