//! The stacks of an imported file's operators, from its spans of Python functions.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tracer_store::event::{NameId, Tid};
use tracer_store::names::Names;
use tracer_store::rows::StepPhase;

use super::call_stack::{CallStack, InFunction, Kind, mix};
use super::servers::{self, Batch, Known};
use crate::frames::{self, MODULE_SPAN};

#[derive(Clone, Copy)]
enum Meaning {
    /// Its name has the address of an object in it.
    BuiltIn,
    Module,
    Function(Option<Known>),
}

#[derive(Clone, Copy, Default)]
struct Frame {
    end_ns: i64,
    id: u64,
    model: Option<u64>,
    /// The outermost function whose calls make steps, and when this call began.
    function: Option<(Kind, i64)>,
    is_in_token_loop: bool,
    phase: Option<StepPhase>,
    batch: Batch,
}

#[derive(Default)]
struct Thread {
    frames: Vec<Frame>,
    /// How often the latest generation has called its model, unless its start was not recorded.
    tokens: Option<u64>,
}

#[derive(Default)]
pub struct PythonSpans {
    meanings: FxHashMap<NameId, Meaning>,
    threads: FxHashMap<Tid, Thread>,
}

impl PythonSpans {
    /// Spans come in order of start.
    pub fn enter(&mut self, tid: Tid, name: NameId, times: Range<i64>, names: &Names) {
        let meaning = *self.meanings.entry(name).or_insert_with(|| {
            let name = names.get(name);
            match frames::parse_span(name) {
                Some((function, file, _)) => Meaning::Function(servers::known(function, file)),
                None if name.starts_with(MODULE_SPAN) => Meaning::Module,
                None => Meaning::BuiltIn,
            }
        });
        let thread = self.threads.entry(tid).or_default();
        let outer = thread.innermost(times.start).unwrap_or_default();
        let mut frame = Frame {
            end_ns: times.end,
            id: mix(outer.id, name),
            ..outer
        };
        match meaning {
            Meaning::BuiltIn => return,
            Meaning::Module if outer.model.is_none() => {
                frame.model = Some(frame.id);
                let called = u64::from(outer.is_in_token_loop);
                thread.tokens = thread.tokens.map(|it| it + called);
            }
            Meaning::Function(Some(Known::TokenLoop)) => frame.is_in_token_loop = true,
            Meaning::Function(Some(Known::Phase(phase))) => {
                frame.phase = frame.phase.or(Some(phase))
            }
            Meaning::Function(Some(Known::Batch(batch))) => frame.batch = frame.batch.max(batch),
            Meaning::Function(Some(known)) if outer.function.is_none() => {
                frame.function = Kind::of(known).map(|kind| (kind, times.start));
                (frame.model, thread.tokens) = (None, None);
            }
            _ => {}
        }
        thread.frames.push(frame);
    }

    /// That of an operator which starts at `time_ns`.
    pub fn stack(&mut self, tid: Tid, time_ns: i64) -> Option<Arc<CallStack>> {
        let thread = self.threads.get_mut(&tid)?;
        let frame = thread.innermost(time_ns)?;
        let function = frame.function.and_then(|(kind, since_ns)| {
            let (kind, turn, phase) = match kind {
                Kind::Generation => {
                    // It prepares its inputs first, so one that starts in its loop was cut.
                    thread.tokens = thread.tokens.or((!frame.is_in_token_loop).then_some(0));
                    match thread.tokens? {
                        0 | 1 => (Kind::Step, 1, Some(StepPhase::Prefill)),
                        turn => (Kind::Step, turn, Some(StepPhase::Decode)),
                    }
                }
                _ => (kind, 0, frame.phase),
            };
            let call = InFunction::new(kind, mix(since_ns, turn));
            Some(InFunction {
                phase,
                batch: frame.batch,
                ..call
            })
        });
        Some(Arc::new(CallStack {
            id: frame.id,
            model: frame.model,
            path: Vec::new(),
            function,
        }))
    }
}

impl Thread {
    fn innermost(&mut self, time_ns: i64) -> Option<Frame> {
        while self.frames.pop_if(|it| it.end_ns <= time_ns).is_some() {}
        self.frames.last().copied()
    }
}
