//! The collective that some ranks are stuck in, and the ranks that have not entered it.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use datafusion::arrow::array::RecordBatch;
use tracer_store::Table;

use super::super::rank::{Rank, known};
use super::super::rows::{Layout, Rows};
use super::JointPass;
use super::shares::{self, Member};

/// A collective hangs when it has lasted this long, and this many of its rank's steps.
const LEAST_NS: i64 = 1_000_000_000;
const LEAST_STEPS: i64 = 3;

pub(in super::super) static HANGS: JointPass = JointPass {
    makes: &[Layout {
        name: "hung_ranks",
        columns: "entered name sequence group_size since_ns waited_ns state op source_line",
    }],
    run,
};

#[derive(Clone)]
struct Stuck {
    since_ns: i64,
    waited_ns: i64,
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
}

fn run(trace: &Path) -> Result<Vec<Vec<RecordBatch>>> {
    let members = shares::members(trace)?;
    let mut tails = BTreeMap::new();
    for rank in Rank::all(trace, &[(Table::Collectives, "start_ns")], &|_| true)? {
        if let Ok(place) = members.binary_search_by_key(&rank.rank, |it| it.rank) {
            tails.insert(rank.rank, tail(trace, &rank, &members[place])?);
        }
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
            None => whereabouts(trace, member, first.since_ns)?,
        };
        whereabouts
            .iter()
            .for_each(|it| _ = rows.text(it.as_deref()));
        batches.push(vec![rows.finish(member.rank)?]);
    }
    Ok(batches)
}

fn tail(trace: &Path, rank: &Rank, member: &Member) -> Result<Tail> {
    const NUMBERS: [&str; 5] = ["start_ns", "called_ns", "dur_ns", "sequence", "group_size"];
    let (mut last_ns, mut unfinished) = (0, Vec::new());
    rank.scan(
        Table::Collectives,
        &[&NUMBERS[..], &["name", "status"]].concat(),
        |it| {
            let [starts, calls, durations, sequences, sizes] =
                NUMBERS.map(|name| it.integers(name));
            let (names, statuses) = (it.text("name"), it.text("status"));
            for row in 0..it.len() {
                let since_ns = starts.value(row);
                let waited_ns = match statuses.get(row) {
                    "open" => member.end_ns.map(|it| it - since_ns),
                    "unwound" => known(&durations, row),
                    _ => {
                        last_ns = last_ns.max(known(&calls, row).unwrap_or(since_ns));
                        None
                    }
                };
                unfinished.extend(waited_ns.map(|waited_ns| Stuck {
                    since_ns,
                    waited_ns,
                    name: names.get(row).to_owned(),
                    sequence: known(&sequences, row),
                    group_size: known(&sizes, row),
                }));
            }
        },
    )?;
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
    Ok(Tail { stuck, last_ns })
}

/// The state of a rank's first thread since `since_ns`, the op that is open, and its sampled line.
fn whereabouts(trace: &Path, member: &Member, since_ns: i64) -> Result<[Option<String>; 3]> {
    if member.end_ns.is_some_and(|it| it < since_ns + LEAST_NS / 2) {
        return Ok([Some("gone".to_owned()), None, None]);
    }
    let tables = [
        (Table::ThreadStates, "start_ns"),
        (Table::Ops, "start_ns"),
        (Table::Samples, "time_ns"),
    ];
    let rank = Rank::one(trace, member.rank, &tables)?;
    let (mut states, mut ops, mut lines) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
    rank.scan(
        Table::ThreadStates,
        &["tid", "start_ns", "dur_ns", "state"],
        |it| {
            let [tids, starts, durations] =
                ["tid", "start_ns", "dur_ns"].map(|name| it.integers(name));
            let names = it.text("state");
            for row in (0..it.len()).filter(|&row| tids.value(row) == member.pid) {
                let end_ns = starts.value(row) + known(&durations, row).unwrap_or(0);
                if end_ns > since_ns {
                    *states.entry(names.get(row).to_owned()).or_default() +=
                        end_ns - since_ns.max(starts.value(row));
                }
            }
        },
    )?;
    rank.scan(Table::Ops, &["pid", "start_ns", "status", "name"], |it| {
        let [pids, starts] = ["pid", "start_ns"].map(|name| it.integers(name));
        let (statuses, names) = (it.text("status"), it.text("name"));
        for row in (0..it.len())
            .filter(|&row| statuses.get(row) == "open" && pids.value(row) == member.pid)
        {
            ops.insert(names.get(row).to_owned(), starts.value(row));
        }
    })?;
    rank.scan(Table::Samples, &["time_ns", "source_line"], |it| {
        let (times, places) = (it.integers("time_ns"), it.text("source_line"));
        for row in (0..it.len()).filter(|&row| times.value(row) > since_ns && places.has(row)) {
            *lines.entry(places.get(row).to_owned()).or_default() += 1;
        }
    })?;
    let greatest =
        |all: BTreeMap<String, i64>| all.into_iter().max_by_key(|it| it.1).map(|it| it.0);
    Ok([states, ops, lines].map(greatest))
}
