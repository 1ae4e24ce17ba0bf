//! The events of TensorFlow's and JAX's profiler. They have no categories, so their track and their
//! arguments tell what they are.

use anyhow::Result;
use tracer_store::event::{CallClass, SpanKind, TransferKind, UNKNOWN};
use tracer_store::losses::Loss;
use tracer_store::rows::Origin;

use super::name_cache::Name;
use super::tracks::{Line, Place};
use super::{Reader, Span};
use crate::formats::naming;
use crate::json::{Args, Value, triple};
use crate::parsed::{Activity, Extent, Geometry, Host, NO_ID, Placement, Task, Work, named_device};

/// The profiler's converter drops what starts after its millionth event, and does not say so.
const CAPPED_SPANS: std::ops::Range<u64> = 1_000_000..1_001_000;

impl Reader {
    pub(super) fn note_xla_cap(&mut self) {
        if CAPPED_SPANS.contains(&self.xla_spans) {
            let detail =
                "the profiler keeps a million events; raise TF_PROFILER_TRACE_VIEWER_MAX_EVENTS";
            self.parsed
                .flaws
                .note(Loss::Truncated, || detail.to_owned());
        }
    }

    pub(super) fn xla(&mut self, span: &Span<'_>) -> Result<()> {
        self.parsed.tool = "xla";
        self.xla_spans += 1;
        let (event, track) = (span.event, span.track);
        let args = &event.args;
        let device = match track.place {
            Place::XlaHost => return self.xla_host(span),
            Place::XlaOther => return self.skip_unknown(event.name, event),
            Place::XlaTpu(device) => return self.tpu(span, device),
            Place::XlaGpu(device) => device,
            Place::Unknown => track.pid as u32,
        };
        let name = self.name(span);
        let copy = |kind, details: Value<'_>, size| Task::Copy {
            kind,
            bytes: detail(details, size).unsigned(),
            pageable: naming::is_pageable(&details.text().0),
        };
        // TensorFlow's own converter leaves `kernel_details` out.
        let is_kernel = args.kernel_details.is_present()
            || (track.is_named
                && args.correlation_id.is_present()
                && !args.memcpy_details.is_present()
                && !args.memset_details.is_present()
                && !event.name.bare().starts_with(b"Mem"));
        let ((start_ns, end_ns), task) = if is_kernel {
            let geometry = geometry(args.kernel_details);
            (self.kernel_times(span), Task::Kernel(name.id, geometry))
        } else if args.memcpy_details.is_present() {
            let task = copy(name.copy_kind, args.memcpy_details, "size");
            (span.times(), task)
        } else if args.memset_details.is_present() {
            let task = copy(TransferKind::Memset, args.memset_details, "num_bytes");
            (span.times(), task)
        } else if track.is_named {
            return self.skip_unknown(event.name, event);
        } else {
            // Rows other than streams group the same work by op, module, line or step.
            return Ok(());
        };
        let placement = Placement {
            correlation_id: args.correlation_id.integer().unwrap_or(NO_ID),
            start_ns,
            end_ns,
            slot: track.slot,
            device,
            stream: track.own_id as u32,
            graph_id: args.graph.integer().unwrap_or(0) as u32,
        };
        self.parsed
            .add_work(Work::new(placement, task, Origin::None))
    }

    /// A TPU runs one op at a time, and tells neither of streams nor of launches.
    fn tpu(&mut self, span: &Span<'_>, device: u32) -> Result<()> {
        let (event, track) = (span.event, span.track);
        let process = self.parsed.process(track.slot);
        if !process.devices.iter().any(|it| it.id == device) {
            process.devices.push(named_device(device, "TPU".to_owned()));
        }
        match track.line {
            Line::Steps => {
                let last_word = event.name.bare().rsplit(|&it| it == b' ').next();
                let step = last_word.and_then(|it| Value(it).unsigned());
                if let Some((step, times)) = step.zip(span.times) {
                    process.device_steps.entry(step).or_default().add(times);
                }
                Ok(())
            }
            Line::Ops if !is_control_flow(event.name.bare(), event.args.hlo_category.bare()) => {
                let (name, (start_ns, end_ns)) = (self.name(span), self.kernel_times(span));
                let placement = Placement {
                    correlation_id: NO_ID,
                    start_ns,
                    end_ns,
                    slot: track.slot,
                    device,
                    stream: track.own_id as u32,
                    graph_id: 0,
                };
                let task = Task::Kernel(name.id, Geometry::UNKNOWN);
                (self.parsed).add_work(Work::new(placement, task, Origin::None))
            }
            _ => Ok(()),
        }
    }

    /// The host's steps stand if they are the device's. Otherwise the device's take their place.
    pub(super) fn settle_device_steps(&mut self) {
        let process = self.parsed.process(0);
        let steps = process.device_steps.clone();
        if steps.keys().any(|it| !process.steps.contains_key(it)) {
            process.steps.clear();
            for (step, Extent(times)) in steps {
                times.inspect(|&times| self.parsed.add_step(0, step, times));
            }
        }
    }

    fn xla_host(&mut self, span: &Span<'_>) -> Result<()> {
        let (event, name) = (span.event, self.name(span));
        if let Some(id) = event.args.correlation_id.integer() {
            let class = call_class(event.name.bare(), name, &event.args);
            let activity = Activity::Call(class, span.status());
            let mut host = Host::new(activity, self.thread(span.track), name.id, span.times());
            host.id = id;
            return self.add_host(span, host);
        }
        if let Some(step) = event.args.step_num.unsigned() {
            self.parsed.add_step(span.track.slot, step, span.times());
        }
        let kind = match event.name.bare() {
            [b'$', ..] => SpanKind::Python,
            _ => SpanKind::Annotation,
        };
        let host = self.host_span(span, kind, name);
        self.add_host(span, host)
    }
}

/// Such an op only spans the ops inside it, which have events of their own.
fn is_control_flow(name: &[u8], category: &[u8]) -> bool {
    let stem = name.split(|byte| matches!(byte, b'.' | b' ')).next();
    let stem = stem.map(|it| it.strip_prefix(b"%").unwrap_or(it));
    let is_one = |word: &[u8]| matches!(word, b"while" | b"conditional" | b"call");
    is_one(category) || stem.is_some_and(is_one)
}

/// With CUDA, a launch bears the name of its kernel.
fn call_class(text: &[u8], name: Name, args: &Args<'_>) -> CallClass {
    let is_api = ["cu", "cuda", "hip"].iter().any(|prefix| {
        let rest = text.strip_prefix(prefix.as_bytes());
        rest.and_then(<[u8]>::first)
            .is_some_and(u8::is_ascii_uppercase)
    });
    if args.memcpy_details.is_present() {
        CallClass::Copy
    } else if args.memset_details.is_present() {
        CallClass::Memset
    } else if is_api {
        name.call_class
    } else {
        CallClass::Launch
    }
}

/// One value of a text such as `regs:86 grid:256,1,1`. Older files put each on a line.
fn detail<'a>(details: Value<'a>, key: &str) -> Value<'a> {
    let words = details.bare().split(|byte| matches!(byte, b' ' | b'\\'));
    let mut values = words.filter_map(|word| {
        let after_line_break = || word.strip_prefix(b"n")?.strip_prefix(key.as_bytes());
        let rest = word.strip_prefix(key.as_bytes()).or_else(after_line_break);
        rest?.strip_prefix(b":")
    });
    Value(values.next().unwrap_or_default())
}

fn geometry(details: Value<'_>) -> Geometry {
    let number = |key| detail(details, key).unsigned::<u32>();
    let shared = number("static_shared").zip(number("dynamic_shared"));
    let shared = shared.and_then(|(fixed, dynamic)| fixed.checked_add(dynamic));
    Geometry {
        grid: triple(detail(details, "grid").0).unwrap_or([UNKNOWN; 3]),
        block: triple(detail(details, "block").0).unwrap_or([UNKNOWN; 3]),
        registers: number("regs").unwrap_or(UNKNOWN),
        shared_memory: shared.or(number("group_mem")).unwrap_or(UNKNOWN),
    }
}
