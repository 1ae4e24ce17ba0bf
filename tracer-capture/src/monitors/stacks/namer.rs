//! Turns the sampler's records into samples with named frames.

use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use tracer_common::stacks::{Header, PythonFrame};
use tracer_store::event::Tid;
use tracer_store::system::{Sample, Thread};

use super::native::NativeNames;
use super::program::PERIOD_NS;
use super::python::PythonNames;
use crate::clock::Clock;

const MAX_SHARED_BYTES: usize = 16 << 20;

pub struct Namer {
    clock: Clock,
    python: Option<PythonNames>,
    native: NativeNames,
    /// Equal texts are one, so that rows that wait take little memory.
    shared: FxHashSet<Arc<str>>,
    shared_bytes: usize,
}

impl Namer {
    pub fn new(clock: Clock, python: Option<PythonNames>, native: NativeNames) -> Self {
        Self {
            clock,
            python,
            native,
            shared: FxHashSet::default(),
            shared_bytes: 0,
        }
    }

    pub fn sample(&mut self, record: &[u8]) -> Option<Sample> {
        const FRAME: usize = size_of::<PythonFrame>();
        let (header, rest) = record.split_at_checked(size_of::<Header>())?;
        let header: Header = bytemuck::pod_read_unaligned(header);
        let (frames, stack) = rest.split_at_checked(usize::from(header.python_frames) * FRAME)?;
        let frames = frames.rchunks(FRAME).map(bytemuck::pod_read_unaligned);
        let python = (self.python.as_mut()).map(|it| it.name(frames, header.is_cut != 0));
        let python = python.unwrap_or_default();
        let native = self.native.name(&header, stack, !python.frames.is_empty());
        Some(Sample {
            thread: Thread {
                child: None,
                tid: Tid(header.tid),
            },
            time_ns: self.clock.since_epoch(header.time_ns),
            period_ns: PERIOD_NS,
            stack: self.joined(&python.frames, ";"),
            native_stack: self.joined(&native, ";"),
            source_line: self.joined(python.source_line.as_slice(), ""),
            module: self.joined(&python.modules, "/"),
        })
    }

    fn joined(&mut self, parts: &[Rc<str>], separator: &str) -> Option<Arc<str>> {
        let text = Some(parts.join(separator)).filter(|it| !it.is_empty())?;
        if let Some(known) = self.shared.get(&*text) {
            return Some(Arc::clone(known));
        }
        self.shared_bytes += text.len();
        if self.shared_bytes > MAX_SHARED_BYTES {
            self.shared.clear();
            self.shared_bytes = text.len();
        }
        let text = Arc::<str>::from(text);
        self.shared.insert(Arc::clone(&text));
        Some(text)
    }
}
