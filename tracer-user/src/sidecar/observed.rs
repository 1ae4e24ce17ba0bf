//! Turns the observer's records into events. They come from the job, so they can be anything.

use rustc_hash::FxHashMap;
use tracer_common::sidecar::ops::{HOST, Queue, Tag, kind};
use tracer_store::event::{Allocation, Ending, HostEvent, Input, NameId, SpanKind, SpanToken, Tid};
use tracer_store::names::Names;

use super::inputs;

const BATCH_RECORDS: usize = 1 << 15;
const BATCH_WORDS: u64 = 1 << 20;
const MAX_HOST_BLOCKS: usize = 1 << 22;
const MAX_OPEN_SPANS: usize = 1 << 20;
/// What the job's names may cost the collector, each counted with its table entries.
const MAX_NAME_BYTES: usize = 64 << 20;
const NAME_OVERHEAD: usize = 128;
const OVERFLOW_NAME: &str = "(too many names)";
const EVALUATION: &str = "autograd::engine::evaluate_function: ";
/// Keeps our tokens apart from the addresses that the probes use.
const FIRST_TOKEN: u64 = 1 << 62;

/// Times are by `CLOCK_MONOTONIC`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Observed {
    Event(HostEvent),
    /// Comes right after its span's `Open`, if the span has inputs.
    Inputs {
        tid: Tid,
        token: SpanToken,
        inputs: Vec<Input>,
    },
    Allocation(Allocation),
    /// A backward pass began, other than within another.
    Pass {
        tid: Tid,
        time_ns: i64,
    },
}

#[derive(Clone, Copy)]
struct Name {
    id: NameId,
    is_evaluation: bool,
}

/// The host memory that was allocated since the observer was last switched on, and is not yet free.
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

#[derive(Default)]
pub struct Spans {
    /// Records that made no sense.
    pub malformed: u64,
    position: u64,
    opened: u64,
    /// By the sidecar's key, which is unique among the spans that are under way.
    open: FxHashMap<u64, (Tid, SpanToken)>,
    names: FxHashMap<Box<[u64]>, Name>,
    name_bytes: usize,
    host_blocks: HostBlocks,
}

impl Spans {
    /// Call when records were dropped, since frees may have been among them.
    pub fn forget_host_blocks(&mut self) {
        self.host_blocks = HostBlocks::default();
    }

    pub fn is_waiting(&self, queue: &Queue) -> bool {
        queue.has_record(self.position)
    }

    pub fn drain(&mut self, queue: &Queue, names: &mut Names, out: &mut Vec<Observed>) -> bool {
        let (start, mut body) = (self.position, Vec::new());
        for _ in 0..BATCH_RECORDS {
            if self.position - start > BATCH_WORDS {
                break;
            }
            body.clear();
            let Some(tag) = queue.take(&mut self.position, &mut body) else {
                break;
            };
            if self.record(tag, &body, names, out).is_none() {
                self.malformed += 1;
            }
        }
        if self.position != start {
            queue.release(self.position);
        }
        self.is_waiting(queue)
    }

    pub(super) fn record(
        &mut self,
        tag: Tag,
        body: &[u64],
        names: &mut Names,
        out: &mut Vec<Observed>,
    ) -> Option<()> {
        let (&time, body) = body.split_first()?;
        // Far beyond any uptime, and still safe to shift.
        let (tid, time_ns) = (Tid(tag.tid), (time < 1 << 61).then_some(time as i64)?);
        match (tag.kind, body) {
            (kind::OP | kind::NODE | kind::ANNOTATION, &[key, ref rest @ ..]) => {
                self.close(key, time_ns, Ending::Lost, out);
                let (name, inputs) = rest.split_at_checked(tag.name_words.into())?;
                let name = self.name(name, names);
                let kind = match tag.kind {
                    kind::ANNOTATION => SpanKind::Annotation,
                    kind::OP if !name.is_evaluation => SpanKind::Op,
                    _ => SpanKind::Autograd,
                };
                if self.open.len() == MAX_OPEN_SPANS {
                    return None;
                }
                self.opened += 1;
                let (token, name) = (SpanToken(FIRST_TOKEN + self.opened), name.id);
                self.open.insert(key, (tid, token));
                out.push(Observed::Event(HostEvent::Open {
                    tid,
                    time_ns,
                    token,
                    kind,
                    name,
                }));
                if !inputs.is_empty() {
                    let inputs = inputs::decode(inputs)?;
                    out.push(Observed::Inputs { tid, token, inputs });
                }
            }
            (kind::CLOSE, &[key]) => self.close(key, time_ns, Ending::Returned, out),
            (kind::UNWOUND, &[key]) => self.close(key, time_ns, Ending::Unwound, out),
            (kind::PASS, []) => out.push(Observed::Pass { tid, time_ns }),
            (kind::ALLOCATION, &[address, bytes, allocated, reserved, device]) => {
                let (bytes, device, allocated, reserved) = match device {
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
                out.push(Observed::Allocation(Allocation {
                    tid,
                    time_ns,
                    device,
                    address,
                    bytes,
                    allocated_bytes: Some(allocated),
                    reserved_bytes: reserved,
                }));
            }
            (kind::MEMORY_GAP, []) => self.host_blocks = HostBlocks::default(),
            _ => return None,
        }
        Some(())
    }

    /// An unknown key is that of a span which began before the capture.
    fn close(&mut self, key: u64, time_ns: i64, ending: Ending, out: &mut Vec<Observed>) {
        if let Some((tid, token)) = self.open.remove(&key) {
            out.push(Observed::Event(HostEvent::Close {
                tid,
                time_ns,
                token,
                ending,
            }));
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
            is_evaluation: text.starts_with(EVALUATION),
        };
        if fits {
            self.name_bytes += 2 * text.len() + NAME_OVERHEAD;
            self.names.insert(words.into(), name);
        }
        name
    }
}
