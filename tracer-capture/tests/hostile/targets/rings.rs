//! The two rings, which the job can fill with anything.

use tracer_capture::sidecar::chunks::Records;
use tracer_capture::sidecar::decode::Decoder;
use tracer_capture::sidecar::observed::{Decoding, Observed, Spans};
use tracer_common::sidecar::ops::{Head, kind};
use tracer_join::Whereabouts;
use tracer_store::event::{DeviceEvent, Tid};
use tracer_store::sites::SiteId;

use super::{Bytes, Pipeline};

const NAMES: [&str; 6] = [
    "aten::mm",
    "Optimizer.step#SGD.step",
    "Optimizer.zero_grad#SGD.zero_grad",
    "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__",
    "c10d::allreduce_",
    "ncclDevKernel_AllReduce",
];

fn name(bytes: &mut Bytes) -> Vec<u64> {
    let choice = usize::from(bytes.byte());
    let text = NAMES
        .get(choice % 8)
        .map_or_else(|| bytes.take(choice / 4), |it| it.as_bytes());
    let mut words = vec![0; text.len().div_ceil(8)];
    bytemuck::cast_slice_mut(&mut words)[..text.len()].copy_from_slice(text);
    words
}

pub fn device_ring(bytes: &[u8]) -> usize {
    let (mut bytes, mut pipeline) = (Bytes(bytes), Pipeline::new());
    let (mut decoder, mut events) = (Decoder::default(), Vec::new());
    while !bytes.is_empty() {
        let mut words = vec![bytes.word() % 8];
        words.extend((0..bytes.byte() % 12).map(|_| bytes.word()));
        words.extend(name(&mut bytes));
        words[0] |= match bytes.byte() {
            0 => bytes.word(),
            _ => (words.len() as u64 - 1) << 32,
        };
        let used = decoder.decode(&words, &mut pipeline.names, &mut events);
        assert!(used <= Some(words.len()));
        for event in events.drain(..) {
            match event {
                DeviceEvent::Api(call) => pipeline.join.api(call),
                DeviceEvent::Kernel(kernel) => pipeline.join.kernel(kernel, &mut pipeline.names),
                DeviceEvent::Copy(copy) => pipeline.join.copy(copy),
                DeviceEvent::Captured(node) => pipeline.join.captured(node),
                DeviceEvent::Device(_) => {}
            }
        }
        pipeline.wait(bytes.byte());
    }
    pipeline.count_rows()
}

fn somewhere(key: u64) -> Option<Whereabouts> {
    let site = SiteId((key as u32).try_into().ok()?);
    Some(Whereabouts {
        site,
        has_layer: key & 2 != 0,
    })
}

pub fn observer_ring(bytes: &[u8]) -> usize {
    let (mut bytes, mut pipeline) = (Bytes(bytes), Pipeline::new());
    let (mut spans, mut seen) = (Spans::default(), Vec::new());
    while !bytes.is_empty() {
        let (kind, tid) = (bytes.byte() % 27, Tid(u32::from(bytes.byte() % 3)));
        let mut body = Vec::new();
        if !matches!(
            kind,
            kind::ENTER | kind::EXIT | kind::THROWN | kind::PASS | kind::STUB_INPUTS | kind::RETURN
        ) {
            body.push(bytes.word());
        }
        if (kind::STUB_NAME..=kind::ANNOTATION).contains(&kind) || kind == kind::EVALUATE {
            body.extend(name(&mut bytes));
        }
        for _ in 0..(bytes.byte() % 32).saturating_sub(16) {
            body.push(bytes.word() ^ u64::from(bytes.byte() % 4) << 16);
        }
        let mut decoding = Decoding {
            spans: &mut spans,
            names: &mut pipeline.names,
            out: &mut seen,
        };
        match kind {
            0 => decoding.gap(tid, pipeline.now_ns),
            _ => {
                let head = Head::new(kind, (bytes.byte() % 8).into(), 0);
                decoding.record(tid, pipeline.now_ns, head, &body);
            }
        }
        let Pipeline { join, names, .. } = &mut pipeline;
        for observed in seen.drain(..) {
            match observed {
                Observed::Event(event) | Observed::Backward(event) => join.host(event, names),
                Observed::Inputs { tid, token, inputs } => join.inputs(tid, token, &inputs, names),
                Observed::Allocation(allocation, _) => join.allocation(allocation),
                Observed::Source {
                    tid,
                    time_ns,
                    event,
                } => {
                    if let Some(event) = event.resolve(somewhere) {
                        join.source(tid, time_ns, event);
                    }
                }
                Observed::Pass { .. } | Observed::OutOfMemory(..) | Observed::Stack { .. } => {}
            }
        }
        pipeline.wait(bytes.byte());
    }
    pipeline.count_rows()
}
