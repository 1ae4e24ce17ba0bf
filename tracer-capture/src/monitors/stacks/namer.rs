//! Turns the sampler's records into samples with named frames.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use tracer_common::stacks::{Header, PythonFrame};
use tracer_store::event::Tid;
use tracer_store::system::{Sample, Thread};

use super::native::NativeNames;
use super::program::PERIOD_NS;
use super::workers::Workers;
use crate::clock::Clock;
use crate::python::StackNamer;

const MAX_SHARED_BYTES: usize = 16 << 20;

pub struct Namer {
    clock: Clock,
    python: Option<StackNamer>,
    native: NativeNames,
    workers: Workers,
    /// Equal texts are one, so that rows that wait take little memory.
    shared: FxHashSet<Arc<str>>,
    shared_bytes: usize,
}

impl Namer {
    pub fn new(
        clock: Clock,
        (python, native): (Option<StackNamer>, NativeNames),
        workers: Workers,
    ) -> Self {
        Self {
            clock,
            python,
            native,
            workers,
            shared: FxHashSet::default(),
            shared_bytes: 0,
        }
    }

    pub fn sample(&mut self, record: &[u8]) -> Option<Sample> {
        const FRAME: usize = size_of::<PythonFrame>();
        let (header, rest) = record.split_at_checked(size_of::<Header>())?;
        let header: Header = bytemuck::pod_read_unaligned(header);
        let (frames, stack) = rest.split_at_checked(usize::from(header.python_frames) * FRAME)?;
        let frames: Vec<_> = frames
            .rchunks(FRAME)
            .map(bytemuck::pod_read_unaligned)
            .collect();
        let is_cut = header.is_cut != 0;
        let child = Some(header.pid as u32).filter(|&it| it != self.workers.job_pid);
        let (site, native) = match child {
            Some(pid) => (
                self.workers.site(pid, header.time_ns, (&frames, is_cut))?,
                Vec::new(),
            ),
            None => {
                let site = self
                    .python
                    .as_mut()
                    .map(|it| it.site(&frames, is_cut, true));
                let site = site.unwrap_or_default();
                let native = self.native.name(&header, stack, site.stack.is_some());
                (site, native)
            }
        };
        Some(Sample {
            thread: Thread {
                child,
                tid: Tid(header.tid),
            },
            time_ns: self.clock.since_epoch(header.time_ns),
            period_ns: PERIOD_NS,
            stack: self.share(site.stack.as_deref()),
            native_stack: self.share(Some(&native.join(";"))),
            source_line: self.share(site.source_line.as_deref()),
            module: self.share(site.module().as_deref()),
        })
    }

    fn share(&mut self, text: Option<&str>) -> Option<Arc<str>> {
        let text = text.filter(|it| !it.is_empty())?;
        if let Some(known) = self.shared.get(text) {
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
