//! Walks back from the end of a step along whatever each instant waited for.

use tracer_join::idle::{Cause, LATENCY_NS};
use tracer_store::event::SpanKind;

use super::slice::Slice;
use super::window::{Link, RankWindow, Window};
use crate::passes::intervals::Span;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Piece<'a> {
    /// On the clock of the rank whose step it is.
    pub times: Span,
    /// The place in the window of the rank on which it ran.
    pub rank: usize,
    pub kind: &'static str,
    pub name: Option<&'a str>,
    pub cause: Option<Cause>,
    /// Places in that rank's slice.
    pub op: Option<u32>,
    pub work: Option<u32>,
}

impl Piece<'_> {
    /// Time of which the trace has nothing.
    pub fn unknown(times: Span, rank: usize) -> Self {
        Self {
            times,
            rank,
            kind: "gap",
            name: None,
            cause: Some(Cause::Unrecorded),
            op: None,
            work: None,
        }
    }
}

/// The path through a step, given by its place in the rank's slice. In order, and with no gap.
pub(super) fn path<'a>(window: &'a Window<'_>, rank: usize, step: usize) -> Vec<Piece<'a>> {
    let own = &window.ranks[rank];
    let (member, place) = (own.slice.member, own.slice.steps.start + step);
    let span = member.steps[place].span.clone();
    if !member.is_recorded[place] || own.is_unlinked {
        let cause = Some(if own.is_unlinked {
            Cause::Unlinked
        } else {
            Cause::Unrecorded
        });
        return vec![Piece {
            cause,
            ..Piece::unknown(span, rank)
        }];
    }
    let time = |node| window.graph.time(node) + own.offset_ns;
    // Where steps overlap, only the next one shows whether the host or the device holds the job up.
    let next = own
        .steps
        .get(step + 1)
        .filter(|_| member.adjoins(place + 1));
    let last = next
        .unwrap_or(&own.steps[step])
        .ends()
        .max_by_key(|&it| time(it));

    let (mut pieces, mut now) = (Vec::<Piece<'_>>::new(), span.end);
    // Takes pieces from the last to the first, and cuts off what has been given out already.
    let mut add = |mut piece: Piece<'a>| {
        piece.times = piece.times.start.max(span.start)..now;
        if piece.times.is_empty() {
            return;
        }
        now = piece.times.start;
        match pieces.last_mut() {
            Some(next)
                if Piece {
                    times: next.times.clone(),
                    ..piece.clone()
                } == *next =>
            {
                next.times.start = now
            }
            _ => pieces.push(piece),
        }
    };
    add(Piece::unknown(
        last.map_or(span.start, time)..span.end,
        rank,
    ));
    let edges = last.into_iter().flat_map(|it| window.graph.path_to(it));
    let edges = edges.skip_while(|it| time(it.from) >= span.end);
    for edge in edges.take_while(|it| time(it.to) > span.start) {
        let (place, link) = (edge.what.0 as usize, edge.what.1);
        let ahead_ns = window.ranks[place].offset_ns - own.offset_ns;
        let times =
            time(edge.from).max(span.start) + ahead_ns..time(edge.to).min(span.end) + ahead_ns;
        along(
            &window.ranks[place],
            place,
            link,
            times,
            &mut |mut piece| {
                piece.times.start -= ahead_ns;
                add(piece);
            },
        );
    }
    add(Piece::unknown(span.clone(), rank));
    pieces.reverse();
    pieces
}

/// The pieces of one edge, the last first. Only their starts count.
fn along<'a>(
    on: &'a RankWindow<'_>,
    rank: usize,
    link: Link,
    times: Span,
    out: &mut dyn FnMut(Piece<'a>),
) {
    let slice = &on.slice;
    let of_work = |place: u32, times, kind, cause| {
        let work = &slice.work[place as usize];
        Piece {
            times,
            rank,
            kind,
            name: Some(slice.names.text(work.name)),
            cause,
            op: work.op,
            work: Some(place),
        }
    };
    match link {
        Link::Run(place) | Link::Transfer(place) | Link::Arrive(place) => {
            out(of_work(
                place,
                times,
                slice.work[place as usize].label(),
                None,
            ));
        }
        Link::After(place) => {
            let is_linked = slice.work[place as usize].is_linked;
            let cause = if is_linked {
                Cause::Queued
            } else {
                Cause::Unlinked
            };
            out(of_work(place, times, "gap", Some(cause)));
        }
        Link::Launch(place) => {
            let call = slice.work[place as usize]
                .call
                .map(|it| &slice.calls[it as usize]);
            let due_ns = call.map_or(times.start, |it| it.times.end) + LATENCY_NS;
            out(of_work(
                place,
                due_ns.max(times.start)..times.end,
                "gap",
                Some(Cause::Queued),
            ));
            out(of_work(place, times, "launch", Some(Cause::LaunchBound)));
        }
        Link::Host | Link::Own | Link::Throttled | Link::Wake(_) => {
            for stretch in on.lane.stretches[on.lane.during(&times)].iter().rev() {
                let op = called_op(slice, stretch.op);
                let call = stretch.wait.and_then(|it| on.lane.waits[it as usize].call);
                let name = op
                    .map(|it| slice.ops[it as usize].name)
                    .or(call.map(|it| slice.calls[it].name));
                out(Piece {
                    times: stretch.times.start.max(times.start)..times.end,
                    rank,
                    kind: "host",
                    name: name.map(|it| slice.names.text(it)),
                    cause: Some(stretch.cause),
                    op,
                    work: None,
                });
            }
            out(Piece::unknown(times, rank));
        }
    }
}

/// The outermost of the operators around `op`, which is the one that the program called.
fn called_op(slice: &Slice<'_>, op: Option<u32>) -> Option<u32> {
    let get = |op: u32| &slice.ops[op as usize];
    let outer = |&op: &u32| get(op).parent.filter(|&it| get(it).kind == SpanKind::Op);
    let called = std::iter::successors(op, outer).last();
    called.filter(|&it| !slice.names.text(get(it).name).starts_with("ProfilerStep"))
}
