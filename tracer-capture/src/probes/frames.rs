//! Turns raw hits into spans that open and close.
//!
//! Stacks grow down, so a function is over once its thread is seen at or above the stack pointer
//! that it was entered with. That closes what an exception unwound, and repairs a lost exit.

use rustc_hash::FxHashMap;
use tracer_common::probe::{Action, Hit, NAME_BYTES};
use tracer_store::event::{CallClass, Ending, HostEvent, NameId, SpanKind, SpanToken, Tid};
use tracer_store::losses::Loss;
use tracer_store::names::Names;
use tracer_store::system::{self, Stall};

use super::operators;
use super::plan::Role;
use super::ranges::Ranges;

/// Runtime launches in a row that must reach the driver's probe before theirs is given up.
const PROOF_OF_DRIVER: u32 = 32;
const MAX_PUSHED: usize = 1024;
/// Idle threads are forgotten when there are more than this many.
const MAX_THREADS: usize = 4096;

/// Where events and losses go.
pub trait Sink {
    fn names(&mut self) -> &mut Names;
    fn event(&mut self, event: HostEvent);
    fn stall(&mut self, stall: Stall);
    fn lost(&mut self, loss: Loss);
}

struct Frame {
    stack_pointer: u64,
    function: u32,
    /// Absent for a boxed operator that is not recorded, whose exit still has to match.
    token: Option<SpanToken>,
    /// It has yet to be given its end.
    stall: Option<Box<Stall>>,
}

impl Frame {
    fn close(self, ending: Ending, at: (Tid, i64), sink: &mut impl Sink) {
        match self.stall {
            None => close(self.token, ending, at, sink),
            Some(_) if ending == Ending::Lost => sink.lost(Loss::StallEnd),
            Some(mut stall) => {
                stall.times.end = at.1;
                sink.stall(*stall);
            }
        }
    }
}

#[derive(Default)]
struct Thread {
    /// Outermost first.
    frames: Vec<Frame>,
    /// Open NVTX ranges, outermost first. One whose name could not be read has no token.
    pushed: Vec<Option<SpanToken>>,
    /// The stack pointer of the frame that has just returned. Its other exit sites may yet fire.
    just_returned: u64,
    /// The runtime call that was the thread's last hit, with its stack pointer.
    runtime_call: Option<(CallClass, u64)>,
}

#[derive(Default)]
pub struct Frames {
    functions: Vec<Role<NameId>>,
    threads: FxHashMap<Tid, Thread>,
    ranges: Ranges,
    last_token: u64,
    nested_launches: u32,
}

impl Frames {
    /// Returns the number by which hits will name the function.
    pub fn add_function(&mut self, role: Role<NameId>) -> u32 {
        self.functions.push(role);
        self.functions.len() as u32 - 1
    }

    /// Whether the driver's probes are known to see the runtime's launches too.
    pub fn driver_sees_launches(&self) -> bool {
        self.nested_launches >= PROOF_OF_DRIVER
    }

    /// Gives up all that is open, at a gap in the hits: any of it may have ended unseen.
    pub fn abandon(&mut self, time_ns: i64, sink: &mut impl Sink) {
        self.abandon_functions(|_| true, time_ns, sink);
        self.ranges.abandon(time_ns, sink);
    }

    /// Gives up the open calls of functions whose probes are gone, and NVTX ranges with them.
    pub fn abandon_functions(
        &mut self,
        is_gone: impl Fn(u32) -> bool,
        time_ns: i64,
        sink: &mut impl Sink,
    ) {
        for (&tid, thread) in &mut self.threads {
            thread.runtime_call = None;
            let frames = thread
                .frames
                .extract_if(.., |frame| is_gone(frame.function));
            let tokens: Vec<_> = thread
                .pushed
                .drain(..)
                .chain(frames.map(|it| it.token))
                .collect();
            for token in tokens.into_iter().rev() {
                close(token, Ending::Lost, (tid, time_ns), sink);
            }
        }
    }

    pub fn forget_stalls(&mut self) {
        for thread in self.threads.values_mut() {
            thread.frames.retain(|frame| frame.stall.is_none());
        }
    }

    /// `name` is what followed the hit in its record.
    pub fn feed(&mut self, hit: &Hit, time_ns: i64, name: &[u8], sink: &mut impl Sink) {
        let function = hit.tag.function();
        let role = self.functions.get(function as usize);
        let (Some(action), Some(&role)) = (hit.tag.action(), role) else {
            return sink.lost(Loss::UnknownProbe);
        };
        if self.threads.len() > MAX_THREADS {
            self.threads
                .retain(|_, thread| thread.frames.len() + thread.pushed.len() > 0);
        }
        let (tid, stack_pointer) = (Tid(hit.tid), hit.address);
        let thread = self.threads.entry(tid).or_default();
        let runtime_call = thread.runtime_call.take();
        let nested = matches!(
            (role, runtime_call),
            (Role::Call { class, is_driver: true, .. }, Some((outer, above)))
                if class == outer && stack_pointer < above
        );
        if let Some((CallClass::Launch, _)) = runtime_call {
            self.nested_launches = if nested {
                self.nested_launches.saturating_add(1)
            } else {
                0
            };
        }
        self.last_token += 1;
        let token = SpanToken(self.last_token);
        let at = (tid, time_ns);

        let mut stall = None;
        let span = match (action, role) {
            (Action::Enter, Role::Stall { cause, detail }) => {
                stall = Some(Box::new(Stall {
                    thread: system::Thread { child: None, tid },
                    cause,
                    detail,
                    times: time_ns..time_ns,
                }));
                None
            }
            (Action::Enter, Role::Span { kind, name }) => Some((kind, name)),
            (Action::EnterBoxedFirst | Action::EnterBoxedSecond, _) => boxed_operator(name, sink),
            (
                Action::Enter,
                Role::Call {
                    class,
                    is_driver,
                    name,
                },
            ) => {
                thread.unwind(stack_pointer, Ending::Lost, at, sink);
                thread.runtime_call = (!is_driver).then_some((class, stack_pointer));
                if !nested {
                    sink.event(HostEvent::Call {
                        tid,
                        time_ns,
                        class,
                        name,
                    });
                }
                return;
            }
            (Action::Exit, _) => return thread.exit(function, stack_pointer, at, sink),
            (Action::Catch, _) => return thread.unwind(stack_pointer, Ending::Unwound, at, sink),
            (Action::RangeOpened | Action::RangeStarted, _) => {
                if let Some(name) = text(name, sink) {
                    let name = sink.names().intern(&name);
                    self.ranges.open(hit.address, token, name, at, sink);
                }
                return;
            }
            (Action::Push, _) => {
                let name = text(name, sink).map(|name| sink.names().intern(&name));
                return thread.push(name, token, at, sink);
            }
            (Action::Pop, _) => {
                let range = thread.pushed.pop().flatten();
                return close(range, Ending::Returned, at, sink);
            }
            (Action::RangeEnded, _) => return self.ranges.end(hit.address, time_ns, sink),
            _ => return sink.lost(Loss::UnknownProbe),
        };

        thread.unwind(stack_pointer, Ending::Lost, at, sink);
        thread.just_returned = 0;
        thread.frames.push(Frame {
            stack_pointer,
            function,
            token: span.map(|_| token),
            stall,
        });
        if let Some((kind, name)) = span {
            sink.event(HostEvent::Open {
                tid,
                time_ns,
                token,
                kind,
                name,
            });
        }
    }
}

impl Thread {
    fn push(
        &mut self,
        name: Option<NameId>,
        token: SpanToken,
        at: (Tid, i64),
        sink: &mut impl Sink,
    ) {
        if self.pushed.len() == MAX_PUSHED {
            close(self.pushed.remove(0), Ending::Lost, at, sink);
        }
        self.pushed.push(name.map(|_| token));
        if let Some(name) = name {
            let ((tid, time_ns), kind) = (at, SpanKind::Annotation);
            sink.event(HostEvent::Open {
                tid,
                time_ns,
                token,
                kind,
                name,
            });
        }
    }

    /// An exit with no frame is that of a call that began before the window.
    fn exit(&mut self, function: u32, stack_pointer: u64, at: (Tid, i64), sink: &mut impl Sink) {
        if stack_pointer <= self.just_returned {
            return;
        }
        self.unwind(stack_pointer - 1, Ending::Lost, at, sink);
        if let Some(frame) = self.frames.pop_if(|frame| frame.function == function) {
            self.just_returned = frame.stack_pointer;
            frame.close(Ending::Returned, at, sink);
        }
    }

    /// Closes the frames that were entered at or below a stack pointer.
    fn unwind(&mut self, stack_pointer: u64, ending: Ending, at: (Tid, i64), sink: &mut impl Sink) {
        while let Some(frame) = self.frames.pop_if(|it| it.stack_pointer <= stack_pointer) {
            frame.close(ending, at, sink);
        }
    }
}

fn close(
    token: Option<SpanToken>,
    ending: Ending,
    (tid, time_ns): (Tid, i64),
    sink: &mut impl Sink,
) {
    if let Some(token) = token {
        sink.event(HostEvent::Close {
            tid,
            time_ns,
            token,
            ending,
        });
    }
}

fn boxed_operator(name: &[u8], sink: &mut impl Sink) -> Option<(SpanKind, NameId)> {
    let name = text(name, sink)?;
    if !name.contains("::") {
        sink.lost(Loss::UnreadableName);
        return None;
    }
    // A c10d operator is recorded at its kernel, however it was called.
    let recorded = operators::is_working(&name) && !name.starts_with("c10d::");
    recorded.then(|| (SpanKind::Op, sink.names().intern(&name)))
}

fn text<'a>(name: &'a [u8], sink: &mut impl Sink) -> Option<std::borrow::Cow<'a, str>> {
    let Some((_, text)) = name.split_last() else {
        sink.lost(Loss::UnreadableName);
        return None;
    };
    if name.len() == NAME_BYTES {
        sink.lost(Loss::NameCutShort);
    }
    Some(String::from_utf8_lossy(text))
}

#[cfg(test)]
mod tests;
