//! Gives each device's idle time its causes, or without a device, the time of the steps.
//!
//! A report needs only the totals, and there may be several rows for each kernel. So the totals
//! are a pass of their own, which holds none of those rows.

use std::collections::BTreeMap;

use anyhow::Result;
use datafusion::arrow::array::RecordBatch;
use rustc_hash::FxHashSet;
use tracer_join::idle::{self, Cause, Gaps, Host, HostLog, Launch, ThreadId};
use tracer_store::collectives::Backend;
use tracer_store::event::{CallClass, SpanKind};
use tracer_store::rows::Label;
use tracer_store::system::{StallCause, State};
use tracer_store::{Source, Table};

use super::code::compilations;
use super::code::sites::Sites;
use super::host::copies_that_tell;
use super::ids::Ids;
use super::intervals::{Span, within};
use super::pace::Paces;
use super::pass::Pass;
use super::rank::{EVER, Rank, Step, labels, span};
use super::rows::{Layout, Rows};
use super::serving;
use super::step_lookup::StepLookup;
use super::work::Work;
use crate::parts::{InStartOrder, known};

pub(super) const READS: &[(Table, &str)] = &[
    (Table::Ops, "start_ns"),
    (Table::Sites, "id"),
    (Table::Stays, "start_ns"),
    (Table::RuntimeCalls, "start_ns"),
    (Table::Kernels, "start_ns"),
    (Table::Copies, "start_ns"),
    (Table::ThreadStates, "start_ns"),
    (Table::Stalls, "start_ns"),
    (Table::Collectives, "start_ns"),
    (Table::Steps, "step"),
    (Table::Sources, "start_ns"),
    (Table::Processes, "start_ns"),
];

pub(super) static PIECES: Pass = Pass {
    reads: READS,
    makes: &[Layout::table(
        "cause_pieces",
        "device step start_ns dur_ns cause detail",
    )],
    run: pieces,
};

pub(super) static TOTALS: Pass = Pass {
    reads: READS,
    makes: &[
        Layout::table(
            "cause_totals",
            "device total_ns in_steps_ns in_probed_ns cause detail",
        ),
        Layout::table("slow_calls", "call op_id dur_ns idle_ns in_steps_ns"),
    ],
    run: totals,
};

pub(super) struct Piece {
    /// `None` is the host of a rank that uses no device.
    pub device: Option<i64>,
    pub step: Option<i64>,
    /// That step or, in a pause between a server's steps, the next.
    pub counts_for: Option<i64>,
    pub times: Span,
    pub cause: Cause,
}

/// One that [`idle::is_slow`].
pub(super) struct SlowCall {
    name: String,
    op: Option<i64>,
    times: Span,
}

fn pieces(rank: &Rank, paces: &Paces) -> Result<Vec<RecordBatch>> {
    let mut rows = Rows::new(&PIECES.makes[0]);
    explain(rank, &paces.of(rank)?, &mut |it| {
        let (name, detail) = it.cause.names();
        rows.integers([it.device, it.step])
            .integers([it.times.start, it.times.end - it.times.start])
            .text(name)
            .text(detail);
    })?;
    Ok(vec![rows.finish(rank.rank)?])
}

fn totals(rank: &Rank, paces: &Paces) -> Result<Vec<RecordBatch>> {
    let steps = paces.of(rank)?;
    let probed = steps.iter().filter(|it| it.probed);
    let probed: FxHashSet<_> = probed.map(|it| it.step).collect();
    let mut totals = BTreeMap::<_, [i64; 3]>::new();
    let mut stalled = Vec::new();
    let mut slow_calls = explain(rank, &steps, &mut |it| {
        stalled.extend((it.cause == Cause::SlowCall).then(|| (it.times.clone(), it.counts_for)));
        let is_probed = it.counts_for.is_some_and(|step| probed.contains(&step));
        let sums = totals.entry((it.device, it.cause)).or_default();
        for (sum, counts) in sums
            .iter_mut()
            .zip([true, it.counts_for.is_some(), is_probed])
        {
            *sum += i64::from(counts) * (it.times.end - it.times.start);
        }
    })?;
    let mut rows = Rows::new(&TOTALS.makes[0]);
    for ((device, cause), times) in totals {
        let (name, detail) = cause.names();
        rows.integers([device])
            .integers(times)
            .text(name)
            .text(detail);
    }
    slow_calls.sort_by_key(|it| it.times.start);
    let stalls = stalls_by_call(&slow_calls, &stalled);
    Ok(vec![rows.finish(rank.rank)?, stalls.finish(rank.rank)?])
}

/// The idle time in each of `calls`, which are in order of start.
fn stalls_by_call(calls: &[SlowCall], stalled: &[(Span, Option<i64>)]) -> Rows {
    let mut idle = BTreeMap::<usize, [i64; 2]>::new();
    for (times, step) in stalled {
        let begun = &calls[..calls.partition_point(|it| it.times.start <= times.start)];
        if let Some(place) = begun.iter().rposition(|it| it.times.end > times.start) {
            let (sums, ns) = (idle.entry(place).or_default(), times.end - times.start);
            *sums = [sums[0] + ns, sums[1] + step.map_or(0, |_| ns)];
        }
    }
    let mut rows = Rows::new(&TOTALS.makes[1]);
    for (place, sums) in idle {
        let SlowCall { name, op, times } = &calls[place];
        rows.text(name.as_str())
            .integers([*op, Some(times.end - times.start)])
            .integers(sums);
    }
    rows
}

pub(super) fn explain(
    rank: &Rank,
    steps: &[Step],
    out: &mut dyn FnMut(Piece),
) -> Result<Vec<SlowCall>> {
    let (host, launches) = read_host(rank)?;
    let (lookup, pauses) = (StepLookup::of(steps), serving::pauses(rank, steps)?);
    let mut give = |device, step: Option<&Step>, times, cause| {
        let step = step.map(|it| it.step);
        pauses.split(times, cause, &mut |times, cause| {
            out(Piece {
                counts_for: step.or_else(|| Some(pauses.at(times.start)?.step)),
                device,
                step,
                times,
                cause,
            })
        })
    };
    if rank.work().next().is_some() {
        explain_devices(
            rank,
            &host,
            &launches,
            steps,
            &mut |device, times, cause| {
                lookup.cut(times, &mut |step, times| give(device, step, times, cause))
            },
        )?;
        return Ok(launches.slow);
    }
    if host.main_thread().is_none() || !launches.starts.is_empty() {
        return Ok(Vec::new());
    }
    // Each with its thread. Only a request has its step for sure, as it may overlap others.
    let probed = steps.iter().filter(|it| it.probed);
    let mut frames =
        Vec::from_iter(probed.map(|it| (it.span.clone(), it.tid, it.tid.and(Some(it)))));
    let numbers = FxHashSet::from_iter(frames.iter().filter_map(|it| Some(it.2?.step)));
    let before = (pauses.all.iter()).filter(|it| it.is_seen && numbers.contains(&it.step));
    frames.extend(before.map(|it| (it.times.clone(), Some(it.tid), None)));
    if frames.is_empty() {
        let recorded = rank.coverage(Source::Ops)?.into_iter();
        frames.extend(
            recorded
                .filter(|it| it.end < EVER.end)
                .map(|it| (it, None, None)),
        );
    }
    for (frame, tid, request) in frames {
        let mut take = |times: Span, cause: Cause| match request {
            Some(_) => give(None, request, times, cause),
            None => lookup.cut(times, &mut |step, times| give(None, step, times, cause)),
        };
        match host.thread_of(tid) {
            Some(thread) => host.split(thread, frame, &mut take),
            None => take(frame, Cause::Unrecorded),
        }
    }
    Ok(Vec::new())
}

/// A device counts from its first work or the first step, to its last work or the last step.
pub(super) fn explain_devices(
    rank: &Rank,
    host: &Host,
    launches: &Launches,
    steps: &[Step],
    out: &mut dyn FnMut(Option<i64>, Span, Cause),
) -> Result<()> {
    let (watched, settled) = rank.device_coverage()?;
    let first_ns = steps.iter().map(|it| it.span.start).min();
    let first_ns = first_ns.unwrap_or(EVER.end);
    let last_ns = steps.iter().map(|it| it.span.end).max().unwrap_or(0);
    let last_ns = within(&(0..last_ns), &settled)
        .last()
        .map_or(0, |it| it.end);
    let mut devices = BTreeMap::new();
    let mut ordered = InStartOrder::<Work>::new(rank.work().cloned());
    while let Some((work, row)) = ordered.next_row()? {
        let ran = work.times(row);
        let device = work.devices.value(row);
        let gaps = devices.entry(device);
        let gaps = gaps.or_insert_with(|| Gaps::new(host, &watched, first_ns.min(ran.start)));
        let launch = known(&work.calls, row).and_then(|id| launches.get(id));
        gaps.work(&ran, launch, &mut |times, cause| {
            out(Some(device), times, cause)
        });
    }
    for (device, gaps) in devices {
        gaps.finish(last_ns, &mut |times, cause| out(Some(device), times, cause));
    }
    Ok(())
}

/// By the place of the call's id.
pub(super) struct Launches {
    ids: Ids,
    starts: Vec<i64>,
    threads: Vec<ThreadId>,
    slow: Vec<SlowCall>,
}

impl Launches {
    pub(super) fn get(&self, id: i64) -> Option<Launch> {
        let place = self.ids.place(id)?;
        let (thread, start_ns) = (self.threads[place], self.starts[place]);
        (start_ns != i64::MIN).then_some(Launch { thread, start_ns })
    }
}

pub(super) fn read_host(rank: &Rank) -> Result<(Host, Launches)> {
    let mut log = HostLog::default();
    let span_seen = |tid, kind: SpanKind, name: &str, times| log.span(tid, kind, name, times);
    scan_threads(rank, Table::Ops, "kind", span_seen)?;
    let launches = read_calls(rank, &mut log)?;
    let state_seen = |tid, state: State, _: &str, times| log.state(tid, state, times);
    scan_threads(rank, Table::ThreadStates, "state", state_seen)?;
    let stall_seen = |tid, cause: StallCause, _: &str, times| log.stall(tid, cause, times);
    scan_threads(rank, Table::Stalls, "cause", stall_seen)?;
    let wanted = &["backend", "start_ns", "dur_ns"];
    rank.scan(Table::Collectives, wanted, |it| {
        let (backends, starts) = (it.text("backend"), it.integers("start_ns"));
        let durations = it.integers("dur_ns");
        let is_gloo = |&row: &usize| Backend::from_text(backends.get(row)) == Some(Backend::Gloo);
        for row in (0..it.len()).filter(is_gloo) {
            log.exchange(span(starts.value(row), known(&durations, row).unwrap_or(0)));
        }
    })?;
    for compilation in compilations::find(rank, &Sites::read(rank)?)? {
        log.compilation(compilation.times);
    }
    let mut recorded = rank.coverage(Source::Ops)?;
    if recorded.is_empty() {
        recorded.push(EVER);
    }
    Ok((log.finish(recorded), launches))
}

/// Hands over each row's thread, `label`, name and times.
pub(super) fn scan_threads<L: Label>(
    rank: &Rank,
    table: Table,
    label: &str,
    mut take: impl FnMut(i64, L, &str, Span),
) -> Result<()> {
    const NUMBERS: [&str; 3] = ["tid", "start_ns", "dur_ns"];
    rank.scan(table, &[&NUMBERS[..], &[label, "name"]].concat(), |it| {
        let [tids, starts, durations] = NUMBERS.map(|name| it.integers(name));
        let (texts, names) = (it.text(label), it.text("name"));
        let label_of = labels::<L>(&texts);
        for row in 0..it.len() {
            if let Some((label, ns)) = label_of[texts.key(row)].zip(known(&durations, row)) {
                take(
                    tids.value(row),
                    label,
                    names.get(row),
                    span(starts.value(row), ns),
                );
            }
        }
    })
}

fn read_calls(rank: &Rank, log: &mut HostLog) -> Result<Launches> {
    const NUMBERS: [&str; 5] = ["id", "tid", "start_ns", "dur_ns", "op_id"];
    let mut slow = Vec::new();
    let (ids, copies) = (Ids::of(rank, Table::RuntimeCalls)?, copies_that_tell(rank)?);
    let (mut starts, mut threads) = (vec![i64::MIN; ids.len], vec![ThreadId(0); ids.len]);
    let wanted = [&NUMBERS[..], &["name", "class"]].concat();
    rank.scan(Table::RuntimeCalls, &wanted, |it| {
        let [calls, tids, times, durations, ops] = NUMBERS.map(|name| it.integers(name));
        let (names, classes) = (it.text("name"), it.text("class"));
        let class_of = labels(&classes);
        for row in 0..it.len() {
            let (id, start_ns) = (calls.value(row), times.value(row));
            let class = class_of[classes.key(row)].unwrap_or(CallClass::Other);
            let blocks = idle::call_blocks(class, names.get(row), || copies.get(&id).copied());
            let times = span(start_ns, known(&durations, row).unwrap_or(0));
            if !blocks && idle::is_slow(class, &times) {
                let (name, op) = (names.get(row).to_owned(), known(&ops, row));
                let times = times.clone();
                slow.push(SlowCall { name, op, times });
            }
            let thread = log.call(tids.value(row), class, blocks, times);
            if let Some(place) = ids.place(id) {
                (starts[place], threads[place]) = (start_ns, thread);
            }
        }
    })?;
    Ok(Launches {
        ids,
        starts,
        threads,
        slow,
    })
}
