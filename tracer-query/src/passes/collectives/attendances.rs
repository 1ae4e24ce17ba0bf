//! Each rank's part in each collective that has ended.

use std::collections::BTreeMap;

use anyhow::Result;
use tracer_store::Table;
use tracer_store::collectives::{Backend, Operation};

use crate::parts::{Columns, Snapshot, known};
use crate::passes::intervals::Span;
use crate::passes::rank::{Rank, labels, span};

/// What is the same on every rank of one collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Kind {
    pub backend: Backend,
    pub operation: Operation,
    pub size: Option<i64>,
    pub sequence: Option<i64>,
    /// An import names its groups alike on all ranks. For a capture, `groups` finds names.
    pub group: Option<i64>,
    pub bytes: Option<i64>,
}

#[derive(Clone, Debug)]
pub struct Attendance {
    pub kind: Kind,
    pub times: Span,
    pub step: Option<i64>,
    pub bytes: Option<i64>,
    /// As its own rank numbers them.
    pub communicator: Option<i64>,
    pub group_rank: Option<i64>,
}

/// Ranks with equal ones have the same time.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Clock {
    Host(String),
    /// Each of another profiler's files has converted its times by itself.
    Own(i32),
}

pub struct Member {
    pub rank: i32,
    pub clock: Clock,
    /// Of its last process.
    pub pid: i64,
    pub end_ns: Option<i64>,
    /// In order of end.
    pub attendances: Vec<Attendance>,
}

impl Attendance {
    /// Whether no rank can end it before all have begun it, so that all end it together.
    pub fn is_symmetric(&self) -> bool {
        use Operation::*;
        let is_rooted = matches!(
            self.kind.operation,
            Broadcast | Reduce | Gather | Scatter | Send | Recv
        );
        !is_rooted && self.kind.backend != Backend::C10d
    }
}

/// In order of rank, and as yet without attendances.
pub fn members(trace: &Snapshot) -> Result<Vec<Member>> {
    let mut members = Vec::new();
    for rank in Rank::all(trace, &[(Table::Processes, "start_ns")], &|_| true)? {
        let mut latest = BTreeMap::new();
        let wanted = &["pid", "host", "tool", "start_ns", "end_ns"];
        rank.scan(Table::Processes, wanted, |it| {
            let [pids, starts, ends] = ["pid", "start_ns", "end_ns"].map(|name| it.integers(name));
            let (hosts, tools) = (it.text("host"), it.text("tool"));
            for row in 0..it.len() {
                let member = Member {
                    rank: rank.rank,
                    clock: match tools.get(row) {
                        "systrace" => Clock::Host(hosts.get(row).to_owned()),
                        _ => Clock::Own(rank.rank),
                    },
                    pid: pids.value(row),
                    end_ns: known(&ends, row),
                    attendances: Vec::new(),
                };
                latest.insert(known(&starts, row), member);
            }
        })?;
        members.extend(latest.into_values().next_back());
    }
    Ok(members)
}

pub fn read(trace: &Snapshot, members: &mut [Member]) -> Result<()> {
    for rank in Rank::all(trace, &[(Table::Collectives, "start_ns")], &|_| true)? {
        let Ok(place) = members.binary_search_by_key(&rank.rank, |it| it.rank) else {
            continue;
        };
        let member = &mut members[place];
        let names_groups = matches!(member.clock, Clock::Own(_));
        let mut rows = Vec::new();
        let wanted = [&NUMBERS[..], &["name", "backend", "status"]].concat();
        rank.scan(Table::Collectives, &wanted, |it| {
            decode(it, names_groups, &mut rows)
        })?;
        let is_one_kernel =
            |a: &Row, b: &Row| a.0.is_some() && a.0 == b.0 && a.1.times == b.1.times;
        member.attendances = rows.chunk_by(is_one_kernel).map(merged).collect();
        member.attendances.sort_by_key(|it| it.times.end);
    }
    Ok(())
}

/// With the id of its launch.
type Row = (Option<i64>, Attendance);

#[rustfmt::skip]
const NUMBERS: [&str; 9] = [
    "start_ns", "dur_ns", "step", "bytes", "call_id", "communicator", "group_size", "group_rank",
    "sequence",
];

fn decode(columns: &Columns, names_groups: bool, rows: &mut Vec<Row>) {
    let [
        starts,
        durations,
        steps,
        bytes,
        calls,
        groups,
        sizes,
        places,
        sequences,
    ] = NUMBERS.map(|name| columns.integers(name));
    let [names, backends, statuses] = ["name", "backend", "status"].map(|it| columns.text(it));
    let (operations, backend_of) = (labels(&names), labels(&backends));
    for row in (0..columns.len()).filter(|&row| statuses.get(row) == "ok" && backends.has(row)) {
        let Some((dur_ns, backend)) = known(&durations, row).zip(backend_of[backends.key(row)])
        else {
            continue;
        };
        let attendance = Attendance {
            kind: Kind {
                backend,
                operation: operations[names.key(row)].unwrap_or_default(),
                size: known(&sizes, row),
                sequence: known(&sequences, row),
                group: known(&groups, row).filter(|_| names_groups),
                bytes: None,
            },
            times: span(starts.value(row), dur_ns),
            step: known(&steps, row),
            bytes: known(&bytes, row),
            communicator: known(&groups, row),
            group_rank: known(&places, row),
        };
        rows.push((known(&calls, row), attendance));
    }
}

/// The calls of a group are one kernel, and so one collective.
fn merged(calls: &[Row]) -> Attendance {
    use Operation::*;
    let mut attendance = calls[0].1.clone();
    let of = |wanted| {
        calls
            .iter()
            .map(|it| &it.1)
            .filter(move |it| it.kind.operation == wanted)
    };
    let sum = |wanted| of(wanted).try_fold(0i64, |sum, it| sum.checked_add(it.bytes?));
    let (sends, receives) = (of(Send).count(), of(Recv).count());
    (attendance.kind.operation, attendance.bytes) = match attendance.kind.operation {
        only if of(only).count() == calls.len() => (only, sum(only)),
        _ if sends + receives < calls.len() => (Unknown, None),
        // PyTorch spells an all-to-all as a send and a receive for each peer.
        _ if attendance.kind.size == Some(sends.min(receives) as i64) => {
            (AllToAll, sum(Send).max(sum(Recv)))
        }
        _ => (SendRecv, sum(Send).max(sum(Recv))),
    };
    let is_even = matches!(attendance.kind.operation, AllReduce | Broadcast | Reduce);
    attendance.kind.bytes = attendance
        .bytes
        .filter(|_| is_even && attendance.kind.sequence.is_none());
    attendance
}
