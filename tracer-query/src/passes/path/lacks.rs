//! What a trace lacks for a prediction, in words.

use std::collections::BTreeSet;

use tracer_store::event::SpanKind;

use super::change::Change;
use super::job::length;
use super::slice::Slice;
use super::streams::is_stream_wait;
use crate::text::{percent, rank_list, ratio};

pub(super) const NO_STEPS: &str = "the trace has no steps to replay";
pub(super) const UNRECORDED: &str = "no step of the trace has all of its work recorded";
pub(super) const UNLINKED: &str =
    "most of the device's work has no recorded launch to tie it to the host";
pub(super) const TOO_LARGE: &str =
    "a step has millions of operators and kernels, which is too many to replay";

/// From this share of the work's time, what is unknown of it matters.
const NOTABLE: f64 = 0.05;

/// What the replayed steps hold.
#[derive(Default)]
pub(super) struct Evidence {
    pub ranks_left_out: bool,
    has_ops: bool,
    has_launches: bool,
    has_stream_waits: bool,
    has_meetings: bool,
    has_two_steps: bool,
    has_requests: bool,
    has_crowds: bool,
    work_ns: i64,
    unlinked_ns: i64,
    /// Of collectives whose other ranks are not in the trace.
    unmatched_ns: i64,
    /// Of work on any stream but its rank's first.
    beside_ns: i64,
}

impl Evidence {
    pub fn add(&mut self, slice: &Slice<'_>) {
        self.has_ops |= slice.ops.iter().any(|it| it.kind == SpanKind::Op);
        self.has_stream_waits |= slice.calls.iter().any(|it| is_stream_wait(slice, it));
        self.has_meetings |= slice.member.meetings.late_ns().is_some();
        self.has_two_steps |= slice.steps.len() > 1;
        self.has_requests |= slice.member.steps[slice.steps.start].tid.is_some();
        self.has_crowds |= slice.only_tid.is_some();
        let launched = slice
            .work
            .iter()
            .filter(|it| it.device.is_some() && it.is_linked);
        let streams = BTreeSet::from_iter(launched.map(|it| (it.device, it.stream)));
        self.has_launches |= !streams.is_empty();
        for work in &slice.work {
            let ns = length(&work.times);
            self.work_ns += ns;
            let is_alone = slice.member.meetings.at(work.times.start).is_none();
            let is_beside = streams
                .first()
                .is_some_and(|&it| work.device.is_some() && it != (work.device, work.stream));
            self.unlinked_ns += ns * i64::from(!work.is_linked);
            self.unmatched_ns += ns * i64::from(work.is_collective() && is_alone);
            self.beside_ns += ns * i64::from(is_beside);
        }
    }

    /// Why a change that found nothing to change has no prediction. `None` if its gain is simply 0.
    pub fn lacks(&self, change: &Change) -> Option<String> {
        let why = match change {
            Change::Faster(all) => {
                let or_ops = if self.has_ops {
                    ""
                } else {
                    ", and have no operators"
                };
                let name = all.first()?.0.to_string();
                return Some(format!(
                    "the replayed steps have nothing named {name}{or_ops}"
                ));
            }
            Change::OnTime(ranks) if self.has_meetings => {
                return Some(format!(
                    "the trace has no collectives of {}",
                    rank_list(ranks)
                ));
            }
            Change::OnTime(_) => "that takes the same collectives from at least two ranks",
            Change::Without(_) | Change::NoInputWait if !self.has_ops => {
                "the trace has no operators to show what the host does"
            }
            Change::NoInputWait => "the replayed steps fetch from no DataLoader",
            Change::NoSyncs | Change::Graphs | Change::NoGaps | Change::FreeCopies
                if !self.has_launches =>
            {
                "the trace has no launches of device work"
            }
            Change::FreeCommunication => "the replayed steps have no collectives",
            _ => return None,
        };
        Some(why.to_owned())
    }

    pub fn caveats(&self) -> Vec<String> {
        let notable = |ns| {
            Some(ratio(ns, self.work_ns))
                .filter(|&it| it >= NOTABLE)
                .map(percent)
        };
        let unlinked = notable(self.unlinked_ns).map(|share| {
            format!("{share} of the work has no recorded launch, so predictions keep the gaps before it.")
        });
        let unmatched = notable(self.unmatched_ns).map(|_| {
            "The trace lacks the other ranks of some collectives, so predictions take those ranks to \
             gain as much, and count any wait for them as communication."
        });
        let unordered = notable(self.beside_ns).filter(|_| self.has_launches && !self.has_stream_waits).map(|_| {
            "The trace has no waits between streams, so predictions know only of those that held work \
             up, and may be too high."
        });
        let single = (!self.has_two_steps && self.has_launches && !self.has_requests).then_some(
            "No two steps in a row were recorded, so predictions leave out how one overlaps the next.",
        );
        let left_out = self.ranks_left_out.then_some(
            "Some ranks have no steps at the time of the others', and predictions leave them out.",
        );
        let served = self.has_requests.then_some(match self.has_crowds {
            true => "Predictions are of one request's own time, and take the requests beside it to stay as they are.",
            false => "Predictions are of the steps' own time, and leave out the host's between them.",
        });
        let others = [unmatched, unordered, single, left_out, served]
            .into_iter()
            .flatten();
        unlinked
            .into_iter()
            .chain(others.map(str::to_owned))
            .collect()
    }
}
