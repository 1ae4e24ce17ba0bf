//! Holds spans until their end and their step are known.

use rustc_hash::FxHashMap;

use super::queue::Queue;
use super::steps::Steps;
use super::{Output, SECOND};
use crate::coverage::NEVER;
use crate::event::{NameId, SpanKind, Tid};
use crate::losses;
use crate::rows::{OpRow, Serial, Sink, Status};

/// Rows take the least room in order of start, so an open span holds up later ones for this long.
const HOLD_NS: i64 = SECOND;
const MAX_WAITING: usize = 200_000;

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
}

#[derive(Default)]
pub struct Ops {
    /// In order of arrival, which is that of their serials.
    waiting: Queue<Op>,
    /// How many have left `waiting`.
    passed: u64,
    /// Those that left it while they were open, and their steps.
    long: FxHashMap<Serial, (Op, Option<u32>)>,
    /// The long ones that have ended.
    ended: Vec<Serial>,
}

impl Ops {
    pub fn open(
        &mut self,
        tid: Tid,
        start_ns: i64,
        kind: SpanKind,
        name: NameId,
        parent: Option<Serial>,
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
        });
        serial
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

    /// Writes the ops that are ready, and those that there is no room to hold.
    pub fn release(&mut self, now_ns: i64, steps: &mut Steps, out: &mut Output<impl Sink>) {
        let mut horizon = steps.horizon();
        while let Some(&op) = self.waiting.front() {
            if self.waiting.len() > MAX_WAITING {
                if op.start_ns >= horizon {
                    steps.force(op.start_ns + 1);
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
            let step = steps.at(op.start_ns);
            if op.end_ns == NEVER {
                self.long.insert(serial, (op, step));
            } else {
                write(serial, op, step, out);
            }
        }
        for serial in self.ended.drain(..) {
            if let Some((op, step)) = self.long.remove(&serial) {
                write(serial, op, step, out);
            }
        }
    }

    /// Writes every op, open or not.
    pub fn finish(&mut self, steps: &mut Steps, out: &mut Output<impl Sink>) {
        self.release(NEVER, steps, out);
        let mut open: Vec<_> = self.long.drain().collect();
        open.sort_unstable_by_key(|&(serial, _)| serial);
        for (serial, (op, step)) in open {
            write(serial, op, step, out);
        }
    }
}

fn write(serial: Serial, op: Op, step: Option<u32>, out: &mut Output<impl Sink>) {
    let window_end = out.coverage.window.end;
    if op.start_ns >= window_end || op.end_ns < out.coverage.window.start {
        return;
    }
    let dur_ns = op.end_ns - op.start_ns;
    let (status, dur_ns) = match op.fate {
        _ if op.end_ns >= window_end => (Status::Open, None),
        Fate::Returned if dur_ns >= 0 => (Status::Ok, Some(dur_ns)),
        Fate::Unwound if dur_ns >= 0 => (Status::Unwound, Some(dur_ns)),
        Fate::Evicted => {
            out.losses.add(losses::SPAN_EVICTED, 1);
            (Status::Lost, None)
        }
        _ => {
            out.losses.add(losses::SPAN_END, 1);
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
    });
}
