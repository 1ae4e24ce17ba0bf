//! One step of one rank with all that a timeline shows of it.

use anyhow::Result;
use tracer_join::idle::Cause;
use tracer_store::event::SpanKind;
use tracer_store::rows::Label;

use super::job::{Member, length};
use super::pieces::path;
use super::slice::Slice;
use super::window::{RankWindow, Window};
use crate::passes::idle;
use crate::passes::intervals::Span;

/// Times are on the rank's own clock. Each list is in order of start, and an `op` is a place in `ops`.
#[derive(Clone, Debug, PartialEq)]
pub struct Timeline {
    pub rank: i32,
    pub step: i64,
    /// At the job's pace. A host that runs ahead queued the step's work before this.
    pub times: Span,
    /// Those that overlap `times` or launched its work, without Python's frames.
    pub ops: Vec<TimelineOp>,
    pub calls: Vec<TimelineCall>,
    pub work: Vec<TimelineWork>,
    /// Each device's idle time or, for the `None` of a job without one, what the host does.
    pub gaps: Vec<TimelineGap>,
    pub path: Vec<TimelinePiece>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TimelineOp {
    pub times: Span,
    pub tid: i64,
    pub parent: Option<usize>,
    pub kind: &'static str,
    pub name: String,
    pub shapes: Option<String>,
    /// Outermost first.
    pub layers: Vec<String>,
    pub source_line: Option<String>,
    pub is_backward: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TimelineCall {
    pub times: Span,
    pub tid: i64,
    pub name: String,
    pub blocks: bool,
    pub op: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TimelineWork {
    pub times: Span,
    /// A collective that runs on the host has neither.
    pub device: Option<i64>,
    pub stream: Option<i64>,
    /// `kernel`, `copy` or `collective`.
    pub kind: &'static str,
    pub name: String,
    pub op: Option<usize>,
    /// Also where the operator's own row is missing.
    pub op_name: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TimelineGap {
    pub times: Span,
    pub device: Option<i64>,
    /// As a ranking of causes shows it.
    pub cause: String,
}

/// As a row of `critical_path`.
#[derive(Clone, Debug, PartialEq)]
pub struct TimelinePiece {
    pub times: Span,
    pub on_rank: i32,
    pub kind: &'static str,
    pub name: Option<String>,
    pub cause: Option<String>,
    /// A place in this timeline, if it ran on this rank.
    pub op: Option<usize>,
}

/// The steps before and after it are read too, for the work that they queue and overlap with.
pub(super) fn of(members: &[&Member], own: &Member, place: usize) -> Result<Option<Timeline>> {
    let step = &own.steps[place];
    let end = own
        .on_host
        .partition_point(|it| it.span.start < step.span.end);
    let wanted = place.saturating_sub(1)..end.clamp(place + 2, place + 8);
    let around = own.around(&(place..place + 1), wanted);
    let window = Window::read(members.iter().map(|&it| (it, it.beside(own, &around))))?;
    let is_own = |it: &RankWindow<'_>| {
        it.slice.rank.rank == own.rank.rank && it.slice.steps.contains(&place)
    };
    let Some(rank) = window.ranks.iter().position(is_own) else {
        return Ok(None);
    };
    let slice = &window.ranks[rank].slice;
    let shows = |it: &Span| it.start < step.span.end && step.span.start < it.end;
    let text = |name| slice.names.text(name).to_owned();

    let work = slice.work.iter().filter(|it| shows(&it.times));
    let mut is_kept = Vec::from_iter(slice.ops.iter().map(|it| shows(&it.times)));
    work.clone()
        .filter_map(|it| it.op)
        .for_each(|it| is_kept[it as usize] = true);
    let op_places = places(
        is_kept
            .iter()
            .zip(&slice.ops)
            .map(|(&it, op)| it && op.kind != SpanKind::Python),
    );
    let op_place = |op: Option<u32>| {
        let mut lineage = std::iter::successors(op, |&it| slice.ops[it as usize].parent);
        lineage.find_map(|it| op_places[it as usize])
    };

    let ops = slice
        .ops
        .iter()
        .zip(0..)
        .filter(|it| op_places[it.1 as usize].is_some());
    let ops = ops.map(|(op, place)| {
        let site = slice.site(Some(place));
        let layers = site.iter().flat_map(|it| &it.calls);
        TimelineOp {
            times: op.times.clone(),
            tid: op.tid,
            parent: op_place(op.parent),
            kind: op.kind.text(),
            name: text(op.name),
            shapes: op.shapes.map(text),
            layers: layers.map(|it| slice.sites.layers[it.0].label()).collect(),
            source_line: site.and_then(|it| it.line.as_deref()).map(str::to_owned),
            is_backward: op.is_backward,
        }
    });
    let calls = slice
        .calls
        .iter()
        .filter(|it| shows(&it.times))
        .map(|it| TimelineCall {
            times: it.times.clone(),
            tid: slice.host.tid(it.thread),
            name: text(it.name),
            blocks: it.blocks,
            op: op_place(it.op),
        });
    let work = work.map(|it| TimelineWork {
        times: it.times.clone(),
        device: it.device,
        stream: it.stream,
        kind: it.label(),
        name: text(it.name),
        op: op_place(it.op),
        op_name: it.op_name.map(text),
    });
    let path = path(&window, rank, place - slice.steps.start)
        .into_iter()
        .map(|it| TimelinePiece {
            on_rank: window.ranks[it.rank].slice.rank.rank,
            kind: it.kind,
            name: it.name.map(str::to_owned),
            cause: it.cause.map(|it| it.label()),
            op: op_place(it.op.filter(|_| it.rank == rank)),
            times: it.times,
        });
    Ok(Some(Timeline {
        rank: own.rank.rank,
        step: step.step,
        times: step.span.clone(),
        ops: ops.collect(),
        calls: calls.collect(),
        work: work.collect(),
        gaps: gaps(slice, place)?,
        path: path.collect(),
    }))
}

/// For each, its place among those that are kept.
fn places(is_kept: impl Iterator<Item = bool>) -> Vec<Option<usize>> {
    let mut next = 0..;
    is_kept
        .map(|it| if it { next.next() } else { None })
        .collect()
}

fn gaps(slice: &Slice<'_>, place: usize) -> Result<Vec<TimelineGap>> {
    let (steps, mut gaps) = (&slice.member.steps[place..=place], Vec::new());
    let mut add = |device, times: Span, cause: Cause| {
        let times = times.start.max(steps[0].span.start)..times.end.min(steps[0].span.end);
        if length(&times) > 0 {
            gaps.push(TimelineGap {
                times,
                device,
                cause: cause.label(),
            });
        }
    };
    if slice.member.rank.work().next().is_some() {
        idle::explain_devices(&slice.rank, &slice.host, &slice.launches, steps, &mut add)?;
    } else if let Some(thread) = slice.host.thread_of(steps[0].tid) {
        (slice.host).split(thread, steps[0].span.clone(), &mut |times, cause| {
            add(None, times, cause)
        });
    }
    gaps.sort_by_key(|it| it.times.start);
    Ok(gaps)
}
