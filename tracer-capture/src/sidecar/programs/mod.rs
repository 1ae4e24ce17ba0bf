//! Turns the records of TensorFlow and JAX into spans: Python's calls, which mark steps and
//! compilations too, and what `TraceMe` tells of afterwards.

mod late;
mod training;

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use tracer_common::sidecar::ops::{CHUNKS, NO_STACK, call, role};
use tracer_join::programs::{COMPILE_PREFIX, STEP_PREFIX, function_of};
use tracer_store::event::{Ending, HostEvent, NameId, SpanKind, SpanToken, Tid};
use tracer_store::names::Names;

use self::late::{Finished, Merger};
use self::training::{Function, Training};
use super::Observed;

const MAX_DEPTH: usize = 64;
const MAX_THREADS: usize = 2 * CHUNKS;
const MAX_FUNCTIONS: usize = 1 << 14;
/// No compilation is shorter, and `TraceMe` has told of one before so many more such calls.
const LONG_CALL_NS: i64 = 1_000_000;
const LONG_CALLS: usize = 1024;
/// The job's reading of the wall clock may differ from ours by this much.
const SKEW_NS: i64 = 1_000_000;
/// Keeps these tokens apart from those of PyTorch's spans.
const FIRST_TOKEN: u64 = 3 << 61;

/// The names that a function's call can give rise to.
#[derive(Clone, Copy)]
struct Marks {
    step: NameId,
    compile: NameId,
}

#[derive(Clone, Copy)]
struct Call {
    name: NameId,
    start_ns: i64,
    /// Its spans, outermost first: the step's and its own.
    tokens: [Option<SpanToken>; 2],
    stack: u64,
    /// Since when its function has been compiled for it.
    compiled_ns: Option<i64>,
}

#[derive(Default)]
pub struct Programs {
    /// How many spans there have been.
    pub count: u64,
    /// The wall clock less `CLOCK_MONOTONIC`.
    pub wall_offset_ns: i64,
    pub training: Training,
    pub merger: Merger,
    open: FxHashMap<Tid, Vec<Call>>,
    /// Each with its thread and its end.
    long: VecDeque<(Tid, Call, i64)>,
    marks: FxHashMap<NameId, Option<Marks>>,
}

impl Programs {
    pub fn call(
        &mut self,
        (tid, time_ns): (Tid, i64),
        [facts, traced_ns]: [u64; 2],
        name: NameId,
        names: &mut Names,
        out: &mut Vec<Observed>,
    ) -> Option<()> {
        let depth = self.open.get(&tid).map_or(0, Vec::len);
        (depth < MAX_DEPTH && self.open.len() < MAX_THREADS).then_some(())?;
        let marks = self.marks(name, names);
        let step = marks.filter(|_| depth == 0 && facts & call::IS_OWN_FUNCTION != 0);
        let step = step.map(|it| it.step).filter(|_| {
            let function = Function {
                name,
                inputs: (facts >> 32) as u32,
            };
            let text = function_of(names.get(name)).unwrap_or_default();
            let trains = facts & call::TRAINS != 0;
            self.training.is_step(function, (text, trains), time_ns)
        });
        let own = (facts & call::IS_ROW != 0).then_some(name);
        let spans = [(SpanKind::Annotation, step), (SpanKind::Op, own)];
        let tokens = spans.map(|(kind, name)| {
            let (name, token) = (name?, self.next_token());
            out.push(Observed::Event(HostEvent::Open {
                tid,
                time_ns,
                token,
                kind,
                name,
            }));
            Some(token)
        });
        let call = Call {
            name,
            start_ns: time_ns,
            tokens,
            stack: NO_STACK,
            compiled_ns: (traced_ns != 0)
                .then(|| self.monotonic(traced_ns).clamp(1, time_ns.max(1))),
        };
        self.open.entry(tid).or_default().push(call);
        Some(())
    }

    /// The stack of the span that the thread has just begun, which may be PyTorch's.
    pub fn note_stack(&mut self, tid: Tid, key: u64) {
        let innermost = self.open.get_mut(&tid).and_then(|it| it.last_mut());
        if let Some(call) = innermost.filter(|it| it.stack == NO_STACK) {
            call.stack = key;
        }
    }

    /// With nothing open, it is that of a call which began before the capture.
    pub fn returned(&mut self, (tid, time_ns): (Tid, i64), out: &mut Vec<Observed>) {
        let Some(call) = self.open.get_mut(&tid).and_then(Vec::pop) else {
            return;
        };
        call.close((tid, time_ns), Ending::Returned, out);
        if call.compiled_ns.is_some() {
            self.mark_compilation(tid, call, time_ns);
        } else if time_ns - call.start_ns >= LONG_CALL_NS {
            if self.long.len() == LONG_CALLS {
                self.long.pop_front();
            }
            self.long.push_back((tid, call, time_ns));
        }
    }

    /// `now_ns` is when it was told of.
    pub fn finished(
        &mut self,
        now_ns: i64,
        [place, start, end]: [u64; 3],
        name: NameId,
    ) -> Option<()> {
        let (tid, role) = (Tid(place as u32), (place >> 32) as u32);
        let times = self.monotonic(start)..self.monotonic(end);
        (0 < times.start && times.start <= times.end && times.end <= now_ns + SKEW_NS)
            .then_some(())?;
        let kind = match role {
            role::OP => SpanKind::Op,
            role::ANNOTATION | role::COMPILER => SpanKind::Annotation,
            _ => return None,
        };
        if role == role::COMPILER {
            self.saw_compiler(tid, times.start);
        }
        let (token, stack) = (self.next_token(), NO_STACK);
        self.merger.add(Finished {
            tid,
            token,
            kind,
            name,
            times,
            stack,
        });
        Some(())
    }

    /// Gives up what some threads have open, and forgets the idle ones.
    pub fn abandon(&mut self, has: impl Fn(Tid) -> bool, time_ns: i64, out: &mut Vec<Observed>) {
        for (tid, calls) in self
            .open
            .extract_if(|&tid, calls| has(tid) || calls.is_empty())
        {
            (calls.iter().rev()).for_each(|it| it.close((tid, time_ns), Ending::Lost, out));
        }
    }

    fn saw_compiler(&mut self, tid: Tid, time_ns: i64) {
        let around = |&(own, call, end_ns): &(Tid, Call, i64)| {
            own == tid && (call.start_ns..end_ns).contains(&time_ns)
        };
        let ended = self.long.iter().rposition(around);
        if let Some((_, mut call, end_ns)) = ended.and_then(|it| self.long.remove(it)) {
            call.compiled_ns = Some(call.start_ns);
            self.mark_compilation(tid, call, end_ns);
        } else if let Some(call) = self.open.get_mut(&tid).and_then(|it| it.last_mut())
            && call.start_ns <= time_ns
        {
            call.compiled_ns = Some(call.start_ns);
        }
    }

    fn mark_compilation(&mut self, tid: Tid, call: Call, end_ns: i64) {
        let marks = self.marks.get(&call.name).copied().flatten();
        if let (Some(marks), Some(start_ns), [_, Some(_)]) = (marks, call.compiled_ns, call.tokens)
        {
            let token = self.next_token();
            self.merger.add(Finished {
                tid,
                token,
                kind: SpanKind::Annotation,
                name: marks.compile,
                // Just inside the call, so that it lies in the call's step.
                times: start_ns + 1..end_ns - 1,
                stack: call.stack,
            });
        }
    }

    /// `None` for an operator.
    fn marks(&mut self, name: NameId, names: &mut Names) -> Option<Marks> {
        if self.marks.len() == MAX_FUNCTIONS {
            self.marks.clear();
        }
        *self.marks.entry(name).or_insert_with(|| {
            let function = function_of(names.get(name))?.to_owned();
            Some(Marks {
                step: names.try_intern(&format!("{STEP_PREFIX}{function}"))?,
                compile: names.try_intern(&format!("{COMPILE_PREFIX}{function}"))?,
            })
        })
    }

    fn monotonic(&self, unix_ns: u64) -> i64 {
        (unix_ns as i64).saturating_sub(self.wall_offset_ns)
    }

    fn next_token(&mut self) -> SpanToken {
        self.count += 1;
        SpanToken(FIRST_TOKEN + self.count)
    }
}

impl Call {
    fn close(&self, (tid, time_ns): (Tid, i64), ending: Ending, out: &mut Vec<Observed>) {
        let close = |&token| HostEvent::Close {
            tid,
            time_ns,
            token,
            ending,
        };
        out.extend(
            self.tokens
                .iter()
                .rev()
                .flatten()
                .map(close)
                .map(Observed::Event),
        );
    }
}
