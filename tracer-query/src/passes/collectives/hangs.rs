//! The collective that some ranks are stuck in, and the ranks that have not entered it.

use std::collections::BTreeMap;

use anyhow::Result;
use datafusion::arrow::array::RecordBatch;
use tracer_store::Table;

use super::attendances::{self, Member};
use crate::parts::{Snapshot, known};
use crate::passes::code::sites::Sites;
use crate::passes::code::timeline::scan_stays;
use crate::passes::pace::Paces;
use crate::passes::pass::JointPass;
use crate::passes::rank::Rank;
use crate::passes::rows::{Layout, Rows};

/// A collective hangs when it has lasted this long, and this many of its rank's steps.
const LEAST_NS: i64 = 1_000_000_000;
const LEAST_STEPS: i64 = 3;

/// Empty unless a collective hangs. Then a row for each rank that is stuck in one, and for each that
/// has not entered the first of those. Of the latter:
///
/// - `state` is that of its first thread meanwhile, or `gone` if it or its capture had ended.
/// - `op` is the innermost span that is open.
/// - `source_line` is where that thread is.
pub(in crate::passes) static HANGS: JointPass = JointPass {
    makes: &[Layout::view(
        "hangs",
        "entered name sequence group_size since_ns waited_ns state op source_line",
    )],
    run,
};

#[derive(Clone)]
struct Stuck {
    since_ns: i64,
    waited_ns: i64,
    has_failed: bool,
    name: String,
    sequence: Option<i64>,
    group_size: Option<i64>,
}

/// Where a rank's collectives stop.
#[derive(Default)]
struct Tail {
    /// The first that did not end, after all that did.
    stuck: Option<Stuck>,
    /// When the last that ended had begun.
    last_ns: i64,
    /// By name and group size, when the last one ended.
    ends: BTreeMap<(String, Option<i64>), i64>,
}

impl Tail {
    fn shift(&mut self, by_ns: i64) {
        let stuck = self.stuck.iter_mut().map(|it| &mut it.since_ns);
        let times = stuck
            .chain([&mut self.last_ns])
            .chain(self.ends.values_mut());
        times.for_each(|ns| *ns += by_ns);
    }
}

fn run(trace: &Snapshot, _: &Paces) -> Result<Vec<Vec<RecordBatch>>> {
    let members = attendances::members(trace)?;
    let mut tails = BTreeMap::new();
    for rank in Rank::all(trace, &[(Table::Collectives, "start_ns")], &|_| true)? {
        if let Ok(place) = members.binary_search_by_key(&rank.rank, |it| it.rank) {
            tails.insert(rank.rank, tail(trace, &rank, &members[place])?);
        }
    }
    if tails.values().all(|it| it.stuck.is_none()) {
        return Ok(Vec::new());
    }
    let offsets = super::clock_offsets(trace)?;
    // A hang is at the end of the trace.
    let latest_ns = members.iter().filter_map(|it| it.end_ns).max();
    let offset_ns = |rank: i32| {
        let clock = offsets.get(&rank);
        clock.map_or(0, |(middle_ns, all)| {
            latest_ns.map_or(*middle_ns, |ns| all.at(ns))
        })
    };
    let mut ends = BTreeMap::new();
    for (&rank, tail) in &mut tails {
        tail.shift(-offset_ns(rank));
        for (kind, end_ns) in std::mem::take(&mut tail.ends) {
            let latest = ends.entry(kind).or_insert(end_ns);
            *latest = end_ns.max(*latest);
        }
    }
    // A rank whose capture went on for longer may have seen it end.
    for tail in tails.values_mut() {
        let ended_ns = |it: &Stuck| ends.get(&(it.name.clone(), it.group_size)).copied();
        (tail.stuck)
            .take_if(|it| !it.has_failed && ended_ns(it) > Some(it.since_ns + it.waited_ns));
    }
    let stuck = tails.values().filter_map(|it| it.stuck.as_ref());
    let Some(first) = stuck.min_by_key(|it| it.since_ns) else {
        return Ok(Vec::new());
    };
    let mut batches = Vec::new();
    for member in &members {
        let (mut rows, tail) = (Rows::new(&HANGS.makes[0]), tails.get(&member.rank));
        let own = tail.and_then(|it| it.stuck.as_ref());
        // One that goes on with its collectives is of another group.
        if own.is_none() && tail.is_some_and(|it| it.last_ns > first.since_ns + LEAST_NS / 2) {
            continue;
        }
        let it = own.unwrap_or(first);
        rows.integers([i64::from(own.is_some())])
            .text(&*it.name)
            .integers([
                it.sequence,
                it.group_size,
                own.map(|it| it.since_ns),
                own.map(|it| it.waited_ns),
            ]);
        let whereabouts = match own {
            Some(_) => Default::default(),
            None => whereabouts(trace, member, first, offset_ns(member.rank))?,
        };
        whereabouts
            .iter()
            .for_each(|it| _ = rows.text(it.as_deref()));
        batches.push(vec![rows.finish(member.rank)?]);
    }
    Ok(batches)
}

fn tail(trace: &Snapshot, rank: &Rank, member: &Member) -> Result<Tail> {
    const NUMBERS: [&str; 5] = ["start_ns", "called_ns", "dur_ns", "sequence", "group_size"];
    let (mut last_ns, mut unfinished, mut ends) = (0, Vec::new(), BTreeMap::new());
    let wanted = &[&NUMBERS[..], &["name", "status"]].concat();
    rank.scan(Table::Collectives, wanted, |it| {
        let [starts, calls, durations, sequences, sizes] = NUMBERS.map(|name| it.integers(name));
        let (names, statuses) = (it.text("name"), it.text("status"));
        for row in 0..it.len() {
            let since_ns = starts.value(row);
            let waited_ns = match statuses.get(row) {
                "open" => member.end_ns.map(|it| it - since_ns),
                "unwound" => known(&durations, row),
                _ => {
                    last_ns = last_ns.max(known(&calls, row).unwrap_or(since_ns));
                    let kind = (names.get(row).to_owned(), known(&sizes, row));
                    let end_ns: &mut i64 = ends.entry(kind).or_default();
                    *end_ns = (*end_ns).max(since_ns + known(&durations, row).unwrap_or(0));
                    None
                }
            };
            unfinished.extend(waited_ns.map(|waited_ns| Stuck {
                since_ns,
                waited_ns,
                has_failed: statuses.get(row) == "unwound",
                name: names.get(row).to_owned(),
                sequence: known(&sequences, row),
                group_size: known(&sizes, row),
            }));
        }
    })?;
    unfinished.retain(|it| it.waited_ns >= LEAST_NS && it.since_ns + LEAST_NS / 2 > last_ns);
    let mut stuck = unfinished
        .into_iter()
        .min_by_key(|it| (it.sequence, it.since_ns));
    if stuck.is_some() {
        let steps = Rank::one(trace, rank.rank, &[(Table::Steps, "step")])?.steps()?;
        let mut lengths: Vec<_> = steps.iter().map(|it| it.span.end - it.span.start).collect();
        lengths.sort_unstable();
        let usual_ns = lengths.get(lengths.len() / 2).copied().unwrap_or(0);
        stuck.take_if(|it| it.waited_ns < LEAST_STEPS * usual_ns);
    }
    Ok(Tail {
        stuck,
        last_ns,
        ends,
    })
}

/// The state of a rank's first thread while others are `stuck`, the op that is open, and its line.
fn whereabouts(
    trace: &Snapshot,
    member: &Member,
    stuck: &Stuck,
    offset_ns: i64,
) -> Result<[Option<String>; 3]> {
    let since_ns = stuck.since_ns + offset_ns;
    // A rank's exit is what makes its peers' collective fail.
    let until_ns = since_ns + if stuck.has_failed { stuck.waited_ns } else { 0 };
    if member.end_ns.is_some_and(|it| it < until_ns + LEAST_NS / 2) {
        return Ok([Some("gone".to_owned()), None, None]);
    }
    let tables = [
        (Table::ThreadStates, "start_ns"),
        (Table::Ops, "start_ns"),
        (Table::Stays, "start_ns"),
        (Table::Sites, "id"),
        (Table::Samples, "time_ns"),
    ];
    let rank = Rank::one(trace, member.rank, &tables)?;
    let (mut states, mut ops, mut lines) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
    let wanted = &["tid", "start_ns", "dur_ns", "state"];
    rank.scan(Table::ThreadStates, wanted, |it| {
        let [tids, starts, durations] = ["tid", "start_ns", "dur_ns"].map(|name| it.integers(name));
        let names = it.text("state");
        for row in (0..it.len()).filter(|&row| tids.value(row) == member.pid) {
            let end_ns = starts.value(row) + known(&durations, row).unwrap_or(0);
            if end_ns > since_ns {
                *states.entry(names.get(row).to_owned()).or_default() +=
                    end_ns - since_ns.max(starts.value(row));
            }
        }
    })?;
    rank.scan(Table::Ops, &["pid", "start_ns", "status", "name"], |it| {
        let [pids, starts] = ["pid", "start_ns"].map(|name| it.integers(name));
        let (statuses, names) = (it.text("status"), it.text("name"));
        for row in (0..it.len())
            .filter(|&row| statuses.get(row) == "open" && pids.value(row) == member.pid)
        {
            ops.insert(names.get(row).to_owned(), starts.value(row));
        }
    })?;
    let sites = Sites::read(&rank)?;
    scan_stays(&rank, &sites, |tid, times, site, _| {
        if let Some(line) = sites
            .get(site)
            .line
            .as_deref()
            .filter(|_| tid == member.pid && times.end > since_ns)
        {
            *lines.entry(line.to_owned()).or_default() += times.end - times.start.max(since_ns);
        }
    })?;
    // A trace may have samples and no stays.
    if lines.is_empty() {
        rank.scan(Table::Samples, &["pid", "time_ns", "source_line"], |it| {
            let [pids, times] = ["pid", "time_ns"].map(|name| it.integers(name));
            let places = it.text("source_line");
            let is_since = |row| pids.value(row) == member.pid && times.value(row) > since_ns;
            for row in (0..it.len()).filter(|&row| is_since(row) && places.has(row)) {
                *lines.entry(places.get(row).to_owned()).or_default() += 1;
            }
        })?;
    }
    let greatest =
        |all: BTreeMap<String, i64>| all.into_iter().max_by_key(|it| it.1).map(|it| it.0);
    Ok([states, ops, lines].map(greatest))
}
