//! Holds spans until their end and their step are known.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tracer_store::Source;
use tracer_store::coverage::NEVER;
use tracer_store::event::{NameId, SpanKind, Tid};
use tracer_store::losses::Loss;
use tracer_store::rows::{Inputs, OpRow, Serial, Sink, Status};
use tracer_store::sites::Provenance;

use super::queue::Queue;
use super::selection::Selector;
use super::spans::Context;
use super::{Output, SECOND};
use crate::steps::Steps;

/// Rows take the least room in order of start, so an open span holds up later ones for this long.
const HOLD_NS: i64 = SECOND;
pub const MAX_WAITING_OPS: usize = 200_000;
/// How many are let go at a time when there is no room, as each time means a look at every thread.
const FORCED: usize = 4096;
/// How many runs of kept ops are remembered, for the rows that refer to them.
const MAX_RUNS: usize = 1 << 16;

/// How a span came to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Returned,
    Unwound,
    Lost,
    Evicted,
}

#[derive(Clone, Copy, Debug)]
struct Op {
    start_ns: i64,
    /// [`NEVER`] while it is open.
    end_ns: i64,
    fate: Fate,
    parent: Option<Serial>,
    name: NameId,
    tid: Tid,
    kind: SpanKind,
    provenance: Provenance,
}

#[derive(Clone, Default)]
pub struct Ops {
    /// In order of arrival, which is that of their serials.
    waiting: Queue<Op>,
    /// How many have left `waiting`.
    passed: u64,
    /// Those that left it while they were open, and their steps.
    long: FxHashMap<Serial, (Op, Option<u32>)>,
    /// The long ones that have ended.
    ended: Vec<Serial>,
    /// Under a selection, the first and last serial of each run that has passed and is kept.
    kept: VecDeque<(Serial, Serial)>,
    inputs: FxHashMap<Serial, Arc<Inputs>>,
}

impl Ops {
    pub fn open(
        &mut self,
        tid: Tid,
        start_ns: i64,
        (kind, name): (SpanKind, NameId),
        parent: Option<Serial>,
        provenance: Provenance,
    ) -> Serial {
        let serial = Serial::MIN.saturating_add(self.passed + self.waiting.len() as u64);
        self.waiting.push(Op {
            start_ns,
            end_ns: NEVER,
            fate: Fate::Returned,
            parent,
            name,
            tid,
            kind,
            provenance,
        });
        serial
    }

    /// For an op that has just opened.
    pub fn trace_to(&mut self, serial: Serial, provenance: Provenance) {
        let op = match serial.get().checked_sub(self.passed + 1) {
            Some(index) => self.waiting.get_mut(index as usize),
            None => self.long.get_mut(&serial).map(|(op, _)| op),
        };
        if let Some(op) = op {
            op.provenance = provenance;
        }
    }

    pub fn close(&mut self, serial: Serial, end_ns: i64, fate: Fate) {
        let op = match serial.get().checked_sub(self.passed + 1) {
            Some(index) => self.waiting.get_mut(index as usize),
            None => {
                self.ended.push(serial);
                self.long.get_mut(&serial).map(|(op, _)| op)
            }
        };
        if let Some(op) = op {
            (op.end_ns, op.fate) = (end_ns, fate);
        }
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn oldest_long_ns(&self) -> Option<i64> {
        self.long.values().map(|(op, _)| op.start_ns).min()
    }

    /// Describes an open op.
    pub fn describe(&mut self, serial: Serial, inputs: Arc<Inputs>) {
        if serial.get() > self.passed || self.long.contains_key(&serial) {
            self.inputs.insert(serial, inputs);
        }
    }

    /// `context`, or an empty one if its span, which began before the horizon, gets no row.
    pub fn stored(&self, context: Context, selector: &Selector) -> Context {
        match context.innermost() {
            Some(serial) if !self.is_kept(serial, selector) => Context::default(),
            _ => context,
        }
    }

    fn is_kept(&self, serial: Serial, selector: &Selector) -> bool {
        if !selector.is_on() {
            return true;
        }
        match serial.get().checked_sub(self.passed + 1) {
            Some(index) => selector.keeps_op(self.waiting[index as usize].start_ns),
            None => {
                let run = self.kept.partition_point(|&(_, last)| last < serial);
                self.kept.get(run).is_some_and(|run| run.0 <= serial)
            }
        }
    }

    fn note_kept(&mut self, serial: Serial) {
        match self.kept.back_mut() {
            Some((_, last)) if last.get() + 1 == serial.get() => *last = serial,
            _ => self.kept.push_back((serial, serial)),
        }
        if self.kept.len() > MAX_RUNS {
            self.kept.pop_front();
        }
    }

    fn take_inputs(&mut self, serial: Serial) -> Option<Arc<Inputs>> {
        if self.inputs.is_empty() {
            return None;
        }
        self.inputs.remove(&serial)
    }

    /// Writes the ops that are ready, and those that there is no room to hold.
    pub fn release(&mut self, now_ns: i64, steps: &mut Steps, out: &mut Output<impl Sink>) {
        let mut horizon = steps.horizon();
        while let Some(&(mut op)) = self.waiting.front() {
            if self.waiting.len() > MAX_WAITING_OPS {
                if op.start_ns >= horizon {
                    steps.force(op.start_ns.max(self.waiting[FORCED].start_ns) + 1);
                    out.follow(steps);
                    horizon = steps.horizon();
                }
            } else if op.start_ns >= horizon
                || (op.end_ns >= now_ns && op.start_ns > now_ns - HOLD_NS)
            {
                break;
            }
            self.waiting.pop_front();
            let serial = Serial::MIN.saturating_add(self.passed);
            self.passed += 1;
            if out.selector.is_on() {
                if !out.selector.keeps_op(op.start_ns) {
                    self.take_inputs(serial);
                    continue;
                }
                self.note_kept(serial);
                op.parent = op
                    .parent
                    .filter(|&parent| self.is_kept(parent, out.selector));
                (op.provenance.forward).take_if(|it| !self.is_kept(*it, out.selector));
            }
            let step = steps.index.at(Some(op.tid), op.start_ns);
            if op.end_ns == NEVER {
                self.long.insert(serial, (op, step));
            } else {
                write(serial, op, step, self.take_inputs(serial), out);
            }
        }
        for serial in std::mem::take(&mut self.ended) {
            if let Some((op, step)) = self.long.remove(&serial) {
                write(serial, op, step, self.take_inputs(serial), out);
            }
        }
    }

    /// Writes every op, open or not.
    pub fn finish(&mut self, steps: &mut Steps, out: &mut Output<impl Sink>) {
        self.release(NEVER, steps, out);
        let mut open: Vec<_> = self.long.drain().collect();
        open.sort_unstable_by_key(|&(serial, _)| serial);
        for (serial, (op, step)) in open {
            write(serial, op, step, self.take_inputs(serial), out);
        }
    }
}

fn write(
    serial: Serial,
    op: Op,
    step: Option<u32>,
    inputs: Option<Arc<Inputs>>,
    out: &mut Output<impl Sink>,
) {
    let window_end = out.coverage.window.end;
    if op.start_ns >= window_end || op.end_ns < out.coverage.window.start {
        return;
    }
    let dur_ns = op.end_ns - op.start_ns;
    let (status, dur_ns) = match op.fate {
        _ if op.end_ns >= window_end => (Status::Open, None),
        Fate::Lost if is_cut_off(&op, out) => (Status::Open, None),
        Fate::Returned if dur_ns >= 0 => (Status::Ok, Some(dur_ns)),
        Fate::Unwound if dur_ns >= 0 => (Status::Unwound, Some(dur_ns)),
        Fate::Evicted => {
            out.losses.add(Loss::SpanEvicted, 1);
            (Status::Lost, None)
        }
        _ => {
            out.losses.add(Loss::SpanEnd, 1);
            (Status::Lost, None)
        }
    };
    out.sink.op(OpRow {
        serial,
        parent: op.parent,
        kind: op.kind,
        name: op.name,
        tid: op.tid,
        step,
        start_ns: op.start_ns,
        dur_ns,
        status,
        inputs,
        provenance: op.provenance,
    });
}

/// Whether ops were switched off while `op` was open. Without a selection, a pause is an accident.
fn is_cut_off(op: &Op, out: &Output<impl Sink>) -> bool {
    let intervals = out.coverage.intervals(Source::Ops);
    let next = intervals.partition_point(|live| live.end < op.start_ns);
    intervals
        .get(next)
        .is_some_and(|live| live.end <= op.end_ns)
        && (out.selector.is_on() || next + 1 == intervals.len())
}
