//! Turns the records of the stubs and the callback into events. They come from the job, so they can be anything.

use rustc_hash::FxHashMap;
use tracer_common::sidecar::ops::{
    CHUNKS, EVALUATION_PREFIX, HOST, Head, MAX_INPUT_WORDS, NO_STACK, STUBS, kind,
};
use tracer_common::stacks::PythonFrame;
use tracer_join::SourceEvent;
use tracer_store::event::{
    Allocation, BACKWARD, Ending, HostEvent, Input, NameId, SpanKind, SpanToken, Tid,
};
use tracer_store::names::Names;

use super::chunks::Records;
use super::programs::Programs;
use super::{frames, inputs};

const MAX_HOST_BLOCKS: usize = 1 << 22;
const MAX_OPEN_SPANS: usize = 1 << 16;
const MAX_PENDING_WORDS: usize = 1 << 20;
const MAX_DEPTH: usize = 1024;
const MAX_THREADS: usize = 2 * CHUNKS;
/// What the job's names may cost the collector, each counted with its table entries.
const MAX_NAME_BYTES: usize = 64 << 20;
const NAME_OVERHEAD: usize = 128;
const OVERFLOW_NAME: &str = "(too many names)";
/// Keeps our tokens apart from the addresses that the probes use.
const FIRST_TOKEN: u64 = 1 << 62;

/// Times are by `CLOCK_MONOTONIC`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Observed {
    Event(HostEvent),
    /// The start or the end of a backward pass.
    Backward(HostEvent),
    /// Comes right after its span's `Open`, if the span has inputs.
    Inputs {
        tid: Tid,
        token: SpanToken,
        inputs: Vec<Input>,
    },
    /// With the key of its stack.
    Allocation(Allocation, u64),
    OutOfMemory(Allocation, u64),
    /// What a key stands for. Frames come outermost first.
    Stack {
        key: u64,
        frames: Vec<PythonFrame>,
        is_cut: bool,
    },
    /// Its sites are the keys of stacks.
    Source {
        tid: Tid,
        time_ns: i64,
        event: SourceEvent<u64>,
    },
    /// A backward pass began, other than within another, where there is no stub to see all of it.
    Pass {
        tid: Tid,
        time_ns: i64,
    },
}

#[derive(Clone, Copy)]
struct Name {
    id: NameId,
    /// Of a span that has this name, unless its record says otherwise.
    kind: SpanKind,
}

/// The host memory that was allocated since operators were last switched on, and is not yet free.
#[derive(Default)]
struct HostBlocks {
    sizes: FxHashMap<u64, u64>,
    total: u64,
}

impl HostBlocks {
    /// Zero `bytes` frees the block. `None` for a block whose size is unknown.
    fn change(&mut self, address: u64, bytes: u64) -> Option<i64> {
        let freed = self.sizes.remove(&address);
        self.total = self.total.wrapping_sub(freed.unwrap_or(0));
        if bytes == 0 {
            return freed.map(|bytes| (bytes as i64).wrapping_neg());
        }
        if self.sizes.len() < MAX_HOST_BLOCKS {
            self.sizes.insert(address, bytes);
            self.total = self.total.wrapping_add(bytes);
        }
        Some(bytes as i64)
    }
}

/// A call through a stub.
#[derive(Clone, Copy)]
struct Call {
    /// Its span, and whether that is a backward pass.
    span: Option<(SpanToken, bool)>,
    is_node: bool,
}

/// The calls that a thread is in, outermost first.
type Stack = Vec<Call>;

impl Call {
    #[inline]
    fn end(self, (tid, time_ns): (Tid, i64), ending: Ending, out: &mut Vec<Observed>) {
        out.extend(self.span.map(|it| closing(it, (tid, time_ns), ending)));
        if self.is_node {
            let event = SourceEvent::NodeEnds;
            out.push(Observed::Source {
                tid,
                time_ns,
                event,
            });
        }
    }
}

#[derive(Default)]
pub struct Spans {
    /// Records that made no sense.
    pub malformed: u64,
    /// How many spans stubs have begun, and how many the callback has.
    pub stubbed: u64,
    pub observed: u64,
    pub(super) programs: Programs,
    stubs: Vec<Option<Name>>,
    stacks: FxHashMap<Tid, Stack>,
    /// The callback's spans, by a key that is unique among those that are under way.
    open: FxHashMap<u64, (Tid, SpanToken)>,
    /// The span that each thread has begun last, and its inputs so far.
    inputs: FxHashMap<Tid, (SpanToken, Vec<u64>)>,
    names: FxHashMap<Box<[u64]>, Name>,
    name_bytes: usize,
    host_blocks: HostBlocks,
}

/// [`Spans`], with where its names and events go.
pub struct Decoding<'a> {
    pub spans: &'a mut Spans,
    pub names: &'a mut Names,
    pub out: &'a mut Vec<Observed>,
}

impl Records for Decoding<'_> {
    fn gap(&mut self, tid: Tid, time_ns: i64) {
        self.spans.abandon(|it| it == tid, time_ns, self.out);
    }

    #[inline]
    fn record(&mut self, tid: Tid, time_ns: i64, head: Head, body: &[u64]) {
        if (self
            .spans
            .record((tid, time_ns), head, body, self.names, self.out))
        .is_none()
        {
            self.malformed();
        }
    }

    fn malformed(&mut self) {
        self.spans.malformed += 1;
    }
}

impl Spans {
    /// Call when records were dropped, since frees may have been among them.
    pub fn forget_host_blocks(&mut self) {
        self.host_blocks = HostBlocks::default();
    }

    /// Gives up what some threads have open.
    pub fn abandon(&mut self, has: impl Fn(Tid) -> bool, time_ns: i64, out: &mut Vec<Observed>) {
        for (tid, stack) in self
            .stacks
            .extract_if(|&tid, stack| has(tid) || stack.is_empty())
        {
            let calls = stack.into_iter().rev();
            calls.for_each(|it| it.end((tid, time_ns), Ending::Lost, out));
        }
        for (_, (tid, token)) in self.open.extract_if(|_, span| has(span.0)) {
            out.push(closing((token, false), (tid, time_ns), Ending::Lost));
        }
        self.inputs.retain(|&tid, _| !has(tid));
        self.programs.abandon(has, time_ns, out);
    }

    #[inline]
    fn record(
        &mut self,
        (tid, time_ns): (Tid, i64),
        head: Head,
        body: &[u64],
        names: &mut Names,
        out: &mut Vec<Observed>,
    ) -> Option<()> {
        let token = SpanToken(FIRST_TOKEN + self.stubbed + self.observed);
        let opening = |kind, name| HostEvent::Open {
            tid,
            time_ns,
            token,
            kind,
            name,
        };
        let source = |event| Observed::Source {
            tid,
            time_ns,
            event,
        };
        match (head.kind(), body) {
            (kind::ENTER, []) => {
                let Name { id, kind } = (*self.stubs.get(head.detail())?)?;
                let is_pass = kind == SpanKind::Autograd;
                self.programs.training.has_backward |= is_pass;
                self.enter(tid, Some((token, is_pass)), false)?;
                out.push(wrap(opening(kind, id), is_pass));
            }
            (kind::EVALUATE, &[sequence, ref name @ ..]) => {
                let name = (!name.is_empty()).then(|| self.name(name, names));
                self.enter(tid, name.map(|_| (token, false)), true)?;
                out.push(source(SourceEvent::NodeBegins { sequence }));
                out.extend(name.map(|it| Observed::Event(opening(it.kind, it.id))));
            }
            // With nothing open, it is that of a call which began before the capture.
            (kind @ (kind::EXIT | kind::THROWN), []) => {
                let ending = if kind == kind::EXIT {
                    Ending::Returned
                } else {
                    Ending::Unwound
                };
                if let Some(call) = self.stacks.get_mut(&tid).and_then(Vec::pop) {
                    call.end((tid, time_ns), ending, out);
                }
            }
            (kind::STUB_NAME, &[stub, ref name @ ..]) => {
                let name = self.name(name, names);
                self.stubs.resize(STUBS, None);
                *self.stubs.get_mut(stub as usize)? = Some(match names.get(name.id) {
                    BACKWARD => Name {
                        kind: SpanKind::Autograd,
                        ..name
                    },
                    _ => name,
                });
            }
            (kind::OP | kind::NODE | kind::ANNOTATION, &[key, ref name @ ..]) => {
                let name = self.name(name, names);
                let kind = match head.kind() {
                    kind::ANNOTATION => SpanKind::Annotation,
                    kind::NODE => SpanKind::Autograd,
                    _ => name.kind,
                };
                if self.open.len() == MAX_OPEN_SPANS {
                    return None;
                }
                if let Some((tid, stale)) = self.open.insert(key, (tid, token)) {
                    out.push(closing((stale, false), (tid, time_ns), Ending::Lost));
                }
                self.observed += 1;
                out.push(Observed::Event(opening(kind, name.id)));
                self.await_inputs(tid, token);
            }
            (kind::STUB_INPUTS, []) => {
                let (token, _) = self.stacks.get(&tid)?.last()?.span?;
                self.await_inputs(tid, token);
            }
            (kind::INPUTS, &[left, ref piece @ ..]) => {
                // An operator's pieces follow each other at once, so only nonsense piles up.
                let pending = || self.inputs.values().map(|it| it.1.len()).sum::<usize>();
                if left != 0 && pending() > MAX_PENDING_WORDS {
                    self.inputs.clear();
                }
                let (_, words) = self.inputs.get_mut(&tid)?;
                (words.len() + piece.len() <= MAX_INPUT_WORDS).then(|| words.extend(piece))?;
                if left == 0 {
                    let (token, words) = self.inputs.remove(&tid)?;
                    let inputs = inputs::decode(&words)?;
                    out.push(Observed::Inputs { tid, token, inputs });
                }
            }
            (kind::CLOSE, &[key]) => self.close(key, time_ns, Ending::Returned, out),
            (kind::UNWOUND, &[key]) => self.close(key, time_ns, Ending::Unwound, out),
            (kind::PASS, []) => {
                self.programs.training.has_backward = true;
                out.push(Observed::Pass { tid, time_ns });
            }
            (kind::CALL, &[facts, traced_ns, ref name @ ..]) => {
                let name = self.name(name, names).id;
                (self.programs).call((tid, time_ns), [facts, traced_ns], name, names, out)?;
            }
            (kind::RETURN, []) => self.programs.returned((tid, time_ns), out),
            (kind::FINISHED, &[place, start, end, ref name @ ..]) => {
                let name = self.name(name, names).id;
                self.programs.finished(time_ns, [place, start, end], name)?;
            }
            (kind::SITE, &[key]) => {
                self.programs.note_stack(tid, key);
                out.push(source(SourceEvent::Called(key)));
            }
            (kind::NODE_MADE, &[sequence, key]) => {
                let site = (key != NO_STACK).then_some(key);
                out.push(source(SourceEvent::NodeMade { sequence, site }));
            }
            (kind::STACK, &[key, ref words @ ..]) => {
                let (frames, is_cut) = frames::decode(words)?;
                out.push(Observed::Stack {
                    key,
                    frames,
                    is_cut,
                });
            }
            (
                kind @ (kind::ALLOCATION | kind::OUT_OF_MEMORY),
                &[address, bytes, allocated, reserved, device, key],
            ) => {
                let has_failed = kind == kind::OUT_OF_MEMORY;
                let (bytes, device, allocated, reserved) = match device {
                    HOST if has_failed => (bytes as i64, None, self.host_blocks.total, None),
                    HOST => match self.host_blocks.change(address, bytes) {
                        Some(bytes) => (bytes, None, self.host_blocks.total, None),
                        None => return Some(()),
                    },
                    _ => (
                        bytes as i64,
                        Some(device.try_into().ok()?),
                        allocated,
                        Some(reserved),
                    ),
                };
                let allocation = Allocation {
                    tid,
                    time_ns,
                    device,
                    address,
                    bytes,
                    allocated_bytes: Some(allocated),
                    reserved_bytes: reserved,
                    site: None,
                };
                out.push(match has_failed {
                    true => Observed::OutOfMemory(allocation, key),
                    false => Observed::Allocation(allocation, key),
                });
            }
            (kind::MEMORY_GAP, []) => self.forget_host_blocks(),
            _ => return None,
        }
        Some(())
    }

    /// Each new thread begins with a gap, at which the idle ones are forgotten.
    #[inline]
    fn enter(&mut self, tid: Tid, span: Option<(SpanToken, bool)>, is_node: bool) -> Option<()> {
        let has_room = self.stacks.len() < MAX_THREADS || self.stacks.contains_key(&tid);
        let stack = has_room.then(|| self.stacks.entry(tid).or_default())?;
        (stack.len() < MAX_DEPTH).then(|| stack.push(Call { span, is_node }))?;
        self.stubbed += u64::from(span.is_some());
        Some(())
    }

    fn await_inputs(&mut self, tid: Tid, token: SpanToken) {
        if self.inputs.len() > MAX_THREADS {
            self.inputs.clear();
        }
        self.inputs.insert(tid, (token, Vec::new()));
    }

    /// An unknown key is that of a span which began before the capture.
    fn close(&mut self, key: u64, time_ns: i64, ending: Ending, out: &mut Vec<Observed>) {
        if let Some((tid, token)) = self.open.remove(&key) {
            out.push(closing((token, false), (tid, time_ns), ending));
        }
    }

    fn name(&mut self, words: &[u64], names: &mut Names) -> Name {
        if let Some(&name) = self.names.get(words) {
            return name;
        }
        let text = String::from_utf8_lossy(bytemuck::cast_slice(words));
        let text = text.trim_end_matches('\0');
        let fits = self.name_bytes < MAX_NAME_BYTES;
        let name = Name {
            id: names.intern(if fits { text } else { OVERFLOW_NAME }),
            kind: match text.starts_with(EVALUATION_PREFIX) {
                true => SpanKind::Autograd,
                false => SpanKind::Op,
            },
        };
        if fits {
            self.name_bytes += 2 * text.len() + NAME_OVERHEAD;
            self.names.insert(words.into(), name);
        }
        name
    }
}

#[inline]
fn wrap(event: HostEvent, is_pass: bool) -> Observed {
    match is_pass {
        true => Observed::Backward(event),
        false => Observed::Event(event),
    }
}

#[inline]
fn closing(
    (token, is_pass): (SpanToken, bool),
    (tid, time_ns): (Tid, i64),
    ending: Ending,
) -> Observed {
    let event = HostEvent::Close {
        tid,
        time_ns,
        token,
        ending,
    };
    wrap(event, is_pass)
}
