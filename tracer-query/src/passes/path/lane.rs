//! A rank's host as one sequence of stretches, some of which only wait.
//!
//! The threads that launch a job's work take turns, as the main thread and autograd's do, and so are
//! one lane. Any other thread, such as one that prefetches, keeps its distance from that lane.
//! So do the threads of other requests.

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_join::idle::{Cause, ThreadId};
use tracer_store::event::{CallClass, SpanKind};

use super::job::length;
use super::slice::{Call, Slice, Work};
use super::streams::{SKEW_NS, Streams};
use crate::passes::intervals::Span;

/// A thread is in the lane if it submits this share of what the busiest does.
const LEAST_SHARE: f64 = 0.1;
/// The driver makes launches wait once about a thousand are unfinished.
const FULL_QUEUE: usize = 512;
/// A shorter call has waited for nothing, and a shorter pause for no collective.
const LEAST_BLOCKED_NS: i64 = 20_000;
const LEAST_EXCHANGE_NS: i64 = 200_000;
/// A fetch has waited for the workers if it takes this long, and a tenth of the step.
const LEAST_FETCH_NS: i64 = 1_000_000;
pub(super) const FETCH: &str = "enumerate(DataLoader)";
const FETCH_FROM_WORKERS: &str = "enumerate(DataLoader)#_MultiProcessing";
/// With less than this between two launches, there is nothing that a CUDA graph would keep.
const GRAPHED_NS: i64 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Waiting {
    Device,
    /// For room in the driver's queue.
    Room,
    /// For a collective on the host.
    Exchange,
    /// For a DataLoader's workers, who would be no quicker if the job were.
    Batch,
}

pub(super) struct Wait {
    pub times: Span,
    pub kind: Waiting,
    pub call: Option<usize>,
    /// Each piece of work, and whether it is its end that is waited for, or only its start.
    pub awaited: Vec<(u32, bool)>,
}

pub(super) struct Stretch {
    pub times: Span,
    pub cause: Cause,
    pub op: Option<u32>,
    /// Its place among the waits.
    pub wait: Option<u32>,
    /// Whether it only leads from one launch to the next.
    pub is_dispatch: bool,
}

/// Both are in order, and the stretches leave no gap.
pub(super) struct Lane {
    pub stretches: Vec<Stretch>,
    pub waits: Vec<Wait>,
}

/// A stretch before it is cut by operators and waits.
type Doing = (Span, Cause, Option<ThreadId>, bool);

impl Lane {
    pub fn of(slice: &Slice<'_>, streams: &Streams<'_>) -> Self {
        let calls = calls_in_lane(slice);
        let doings = doings(slice, &calls);
        let mut waits = blocked_calls(slice, streams, &calls);
        waits.extend(exchanges(&doings, streams));
        waits.extend(slow_fetches(slice));
        waits.sort_by_key(|it| it.times.start);
        waits.dedup_by(|next, kept| next.times.start < kept.times.end);

        let ops = innermost_ops(slice);
        let ops_of = |thread: Option<ThreadId>| ops.get(&slice.host.tid(thread?));
        let main = slice
            .host
            .main_thread()
            .filter(|_| requests(slice).next().is_none());
        let mut stretches = Vec::new();
        for (mut times, cause, thread, is_dispatch) in doings {
            while !times.is_empty() {
                let (now, mut until) = (times.start, times.end);
                let wait = holder(&waits, |it| &it.times, now, &mut until);
                let mut threads = [thread, main].into_iter().filter_map(ops_of);
                let op =
                    threads.find_map(|ops| Some(ops[holder(ops, |it| &it.0, now, &mut until)?].1));
                stretches.push(Stretch {
                    times: now..until,
                    cause: match wait.map(|it| waits[it].kind) {
                        Some(Waiting::Device | Waiting::Room) => Cause::Blocked,
                        _ => cause,
                    },
                    op,
                    wait: wait.map(|it| it as u32),
                    is_dispatch,
                });
                times.start = until;
            }
        }
        Self { stretches, waits }
    }

    /// Those that overlap `times`.
    pub fn during(&self, times: &Span) -> std::ops::Range<usize> {
        let end = self
            .stretches
            .partition_point(|it| it.times.start < times.end);
        self.stretches[..end].partition_point(|it| it.times.end <= times.start)..end
    }
}

/// Which of `all`, which are in order and apart, holds `time`. `until` is lowered to when that changes.
fn holder<T>(all: &[T], times: impl Fn(&T) -> &Span, time: i64, until: &mut i64) -> Option<usize> {
    let place = all.partition_point(|it| times(it).end <= time);
    let next = times(all.get(place)?);
    let holds = next.start <= time;
    *until = (*until).min(if holds { next.end } else { next.start });
    holds.then_some(place)
}

/// The thread and the host's end of each of the slice's steps that is a request.
fn requests<'a>(slice: &'a Slice<'_>) -> impl Iterator<Item = (i64, i64)> + 'a {
    let steps = slice.member.on_host[slice.steps.clone()].iter();
    steps.filter_map(|it| Some((it.tid?, it.span.end)))
}

/// The submissions of the lane's threads, each with its place.
fn calls_in_lane<'a>(slice: &'a Slice<'_>) -> Vec<(usize, &'a Call)> {
    let mut calls = Vec::from_iter(slice.calls.iter().enumerate());
    calls.retain(|(_, it)| it.class != CallClass::Other);
    let serving = FxHashSet::from_iter(requests(slice).map(|it| it.0));
    if !serving.is_empty() {
        calls.retain(|(_, it)| serving.contains(&slice.host.tid(it.thread)));
        return calls;
    }
    let mut counts = FxHashMap::<u32, f64>::default();
    (calls.iter()).for_each(|(_, it)| *counts.entry(it.thread.0).or_default() += 1.0);
    let least = LEAST_SHARE * counts.values().copied().fold(0.0, f64::max);
    let main = slice.host.main_thread();
    calls.retain(|(_, it)| counts[&it.thread.0] >= least || Some(it.thread) == main);
    calls
}

/// The time up to the end of each call, and of each request, goes by its thread.
fn doings(slice: &Slice<'_>, calls: &[(usize, &Call)]) -> Vec<Doing> {
    let (mut all, mut now) = (Vec::new(), slice.times.start);
    let mut add = |thread: Option<ThreadId>, end_ns: i64, is_between_launches: bool| {
        let times = now..end_ns.max(now);
        now = times.end;
        let is_brief = length(&times) <= GRAPHED_NS;
        let mut push = |part, cause| {
            let is_other = matches!(cause, Cause::DataLoader | Cause::Io | Cause::Communication);
            let is_dispatch = cause == Cause::LaunchBound || is_brief && !is_other;
            all.push((part, cause, thread, is_between_launches && is_dispatch));
        };
        match thread {
            Some(thread) => slice.host.split(thread, times, &mut push),
            None => push(times, Cause::Unrecorded),
        }
    };
    let mut last: Option<&Call> = None;
    let mut ends = requests(slice).peekable();
    for &(_, call) in calls {
        while let Some((tid, end_ns)) = ends.next_if(|it| it.1 <= call.times.start) {
            add(slice.host.thread_of(Some(tid)), end_ns, false);
        }
        let is_between = !call.blocks && last.is_none_or(|it| !it.blocks);
        add(Some(call.thread), call.times.end, is_between);
        last = Some(call);
    }
    ends.for_each(|(tid, end_ns)| add(slice.host.thread_of(Some(tid)), end_ns, false));
    add(
        slice.host.main_thread().or(last.map(|it| it.thread)),
        slice.times.end,
        false,
    );
    all
}

fn blocked_calls(slice: &Slice<'_>, streams: &Streams<'_>, calls: &[(usize, &Call)]) -> Vec<Wait> {
    let copies = slice.work.iter().zip(0..).filter(|it| it.0.is_copy);
    let copies: FxHashMap<_, _> = copies
        .filter_map(|it| Some((it.0.call? as usize, it)))
        .collect();
    let wait = |&(place, call): &(usize, &Call)| {
        let (times, end_ns) = (call.times.clone(), call.times.end + SKEW_NS);
        let is_long = length(&times) >= LEAST_BLOCKED_NS;
        // A copy from pageable memory keeps its caller, whatever its name says.
        let keeps = |it: &&(&Work, u32)| {
            call.blocks || is_long && it.0.is_pageable && it.0.times.start < times.end
        };
        let (kind, awaited) = match copies.get(&place).filter(keeps) {
            Some(&(copy, at)) if copy.times.start <= end_ns => {
                (Waiting::Device, vec![(at, copy.times.end <= end_ns)])
            }
            _ if call.blocks => {
                let awaited = streams.awaited_by_sync(slice, place).into_iter();
                (Waiting::Device, awaited.map(|it| (it, true)).collect())
            }
            _ if is_long && streams.queued(place, &times) >= FULL_QUEUE => {
                let is_earlier = |it: &Work| it.launched_ns < Some(times.start);
                let freed = streams.last_ended(times.start, times.end, is_earlier);
                (Waiting::Room, Vec::from_iter(freed.map(|it| (it, true))))
            }
            _ => return None,
        };
        let call = Some(place);
        (!times.is_empty()).then_some(Wait {
            times,
            kind,
            call,
            awaited,
        })
    };
    calls.iter().filter_map(wait).collect()
}

fn exchanges(doings: &[Doing], streams: &Streams<'_>) -> Vec<Wait> {
    use Cause::{Asleep, Communication, Gil, Preempted};
    let is_idle = |it: &Doing| matches!(it.1, Communication | Preempted | Gil | Asleep);
    let wait = |pause: &[Doing]| {
        let mut waiting = pause.iter().filter(|it| it.1 == Communication);
        let times = waiting.clone().next()?.0.start..waiting.next_back()?.0.end;
        let on_host = |it: &Work| it.device.is_none();
        let ended = streams.last_ended(times.start, times.end + SKEW_NS, on_host)?;
        (length(&times) >= LEAST_EXCHANGE_NS).then(|| Wait {
            times,
            kind: Waiting::Exchange,
            call: None,
            awaited: vec![(ended, true)],
        })
    };
    doings.split(|it| !is_idle(it)).filter_map(wait).collect()
}

fn slow_fetches(slice: &Slice<'_>) -> impl Iterator<Item = Wait> {
    let least_ns = LEAST_FETCH_NS.max(length(&slice.times) / slice.steps.len() as i64 / 10);
    let long = slice
        .ops
        .iter()
        .filter(move |it| length(&it.times) >= least_ns);
    long.filter(|it| slice.names.text(it.name).starts_with(FETCH_FROM_WORKERS))
        .filter(|it| slice.times.contains(&it.times.start))
        .map(|it| Wait {
            times: it.times.clone(),
            kind: Waiting::Batch,
            call: None,
            awaited: Vec::new(),
        })
}

/// For each thread, its innermost span at each instant. Python's frames are looked through.
fn innermost_ops(slice: &Slice<'_>) -> FxHashMap<i64, Vec<(Span, u32)>> {
    #[derive(Default)]
    struct Thread {
        now: i64,
        open: Vec<(i64, u32)>,
        pieces: Vec<(Span, u32)>,
    }
    let advance = |it: &mut Thread, time: i64| {
        while let Some(&(end, op)) = it.open.last() {
            let piece = it.now..end.min(time);
            it.now = it.now.max(piece.end);
            it.pieces.extend((!piece.is_empty()).then_some((piece, op)));
            if it.open.pop_if(|_| end <= time).is_none() {
                break;
            }
        }
        it.now = time;
    };
    let mut threads = FxHashMap::<i64, Thread>::default();
    for (op, place) in slice
        .ops
        .iter()
        .zip(0..)
        .filter(|it| it.0.kind != SpanKind::Python)
    {
        let thread = threads.entry(op.tid).or_default();
        advance(thread, op.times.start);
        thread.open.push((op.times.end, place));
    }
    threads.values_mut().for_each(|it| advance(it, i64::MAX));
    threads
        .into_iter()
        .map(|(tid, it)| (tid, it.pieces))
        .collect()
}
