//! Turns the ring's words into events. The words come from the job, so they can be anything.

use rustc_hash::FxHashMap;
use tracer_common::sidecar::calls::{CALLS, Class};
use tracer_common::sidecar::record::{self, MAX_TEXT_BYTES, Record, Tag};
use tracer_store::event::{
    ApiCall, CallClass, Captured, Device, DeviceEvent, Execution, GraphNode, Kernel, NameId, Tid,
    Transfer, TransferKind,
};
use tracer_store::names::Names;

const MAX_RECORD_WORDS: usize = MAX_TEXT_BYTES / 8 + 16;
const MAX_DEVICES: usize = 1024;
/// The job chooses its names' ids, and each takes a place in a list.
const MAX_NAME_ID: usize = 1 << 20;

#[derive(Default)]
pub struct Decoder {
    /// Records that made no sense.
    pub malformed: u64,
    /// By the sidecar's id.
    kernel_names: Vec<NameId>,
    /// By index in `CALLS`, for the calls seen so far.
    call_names: Vec<Option<NameId>>,
    /// Each with its UUID.
    pub devices: FxHashMap<u32, [u8; 16]>,
}

impl Decoder {
    /// Decodes the whole records at the start of `words`, and returns their length. `None` if the
    /// start of the next record cannot be known.
    pub fn decode(
        &mut self,
        words: &[u64],
        names: &mut Names,
        out: &mut Vec<DeviceEvent>,
    ) -> Option<usize> {
        let mut rest = words;
        while let Some((&tag, after)) = rest.split_first() {
            let tag: Tag = bytemuck::cast(tag);
            if tag.words as usize > MAX_RECORD_WORDS {
                return None;
            }
            let Some((body, after)) = after.split_at_checked(tag.words as usize) else {
                break;
            };
            if self.record(tag.kind, body, names, out).is_none() {
                self.malformed += 1;
            }
            rest = after;
        }
        Some(words.len() - rest.len())
    }

    fn record(
        &mut self,
        kind: u32,
        body: &[u64],
        names: &mut Names,
        out: &mut Vec<DeviceEvent>,
    ) -> Option<()> {
        match kind {
            record::Api::KIND => out.push(DeviceEvent::Api(self.call(split(body)?.0, names)?)),
            record::Kernel::KIND => out.push(DeviceEvent::Kernel(self.kernel(split(body)?.0)?)),
            record::Transfer::KIND => out.push(DeviceEvent::Copy(transfer(split(body)?.0)?)),
            record::Captured::KIND => {
                let (node, _) = split::<record::Captured>(body)?;
                out.push(DeviceEvent::Captured(Captured {
                    serial: node.serial,
                    tid: Tid(node.tid.try_into().ok()?),
                    time_ns: time(node.time_ns)?,
                }));
            }
            record::Name::KIND => {
                let (name, words) = split(body)?;
                self.name(name, &text(words), names)?;
            }
            record::Device::KIND => {
                let (device, words) = split::<record::Device>(body)?;
                if self.devices.len() == MAX_DEVICES {
                    return None;
                }
                if self.devices.insert(device.id, device.uuid).is_none() {
                    out.push(DeviceEvent::Device(Device {
                        id: device.id,
                        name: text(words),
                        memory_bytes: device.memory_bytes,
                        multiprocessors: device.multiprocessors,
                        compute_capability: device.compute_capability.into(),
                    }));
                }
            }
            _ => return None,
        }
        Some(())
    }

    fn name(&mut self, name: record::Name, text: &str, names: &mut Names) -> Option<()> {
        let id = name.id as usize;
        if id > self.kernel_names.len() || id > MAX_NAME_ID {
            return None;
        }
        self.kernel_names.truncate(id);
        self.kernel_names.push(names.intern(text));
        Some(())
    }

    fn call(&mut self, api: record::Api, names: &mut Names) -> Option<ApiCall> {
        let call = CALLS.get(api.call as usize)?;
        self.call_names.resize(CALLS.len(), None);
        Some(ApiCall {
            tid: Tid(api.tid),
            correlation_id: api.correlation_id,
            start_ns: time(api.start_ns)?,
            end_ns: time(api.end_ns)?,
            class: match call.class {
                Class::Launch => CallClass::Launch,
                Class::GraphLaunch => CallClass::GraphLaunch,
                Class::Copy => CallClass::Copy,
                Class::Memset => CallClass::Memset,
                Class::Sync => CallClass::Sync,
                Class::StreamWait => CallClass::Other,
            },
            is_driver: call.is_driver,
            name: *self.call_names[api.call as usize]
                .get_or_insert_with(|| names.intern(call.name)),
        })
    }

    fn kernel(&self, kernel: record::Kernel) -> Option<Kernel> {
        Some(Kernel {
            execution: execution(kernel.execution)?,
            name: *self.kernel_names.get(kernel.name as usize)?,
            grid: kernel.grid,
            block: kernel.block,
            registers: kernel.registers,
            shared_memory: kernel.shared_memory,
        })
    }
}

/// A record's fixed part, and the words after it.
fn split<R: Record>(body: &[u64]) -> Option<(R, &[u64])> {
    let (fixed, rest) = body.split_at_checked(size_of::<R>() / 8)?;
    Some((
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(fixed)),
        rest,
    ))
}

fn text(words: &[u64]) -> String {
    let bytes: &[u8] = bytemuck::cast_slice(words);
    let length = memchr::memchr(0, bytes).unwrap_or(bytes.len());
    String::from_utf8_lossy(&bytes[..length]).into_owned()
}

/// Keeps sums and differences of times from overflowing.
fn time(ns: i64) -> Option<i64> {
    (0..i64::MAX / 2).contains(&ns).then_some(ns)
}

fn execution(execution: record::Execution) -> Option<Execution> {
    Some(Execution {
        correlation_id: execution.correlation_id,
        device: execution.device,
        stream: execution.stream,
        graph_id: execution.graph_id,
        node: GraphNode {
            id: execution.graph_node_id,
            captured: execution.captured,
        },
        start_ns: time(execution.start_ns)?,
        end_ns: time(execution.end_ns)?,
    })
}

fn transfer(transfer: record::Transfer) -> Option<Transfer> {
    let (kind, has_host_side) = match transfer.kind {
        record::Transfer::HOST_TO_DEVICE => (TransferKind::HostToDevice, true),
        record::Transfer::DEVICE_TO_HOST => (TransferKind::DeviceToHost, true),
        record::Transfer::HOST_TO_HOST => (TransferKind::HostToHost, true),
        record::Transfer::DEVICE_TO_DEVICE => (TransferKind::DeviceToDevice, false),
        record::Transfer::PEER_TO_PEER => (TransferKind::PeerToPeer, false),
        record::Transfer::MEMSET => (TransferKind::Memset, false),
        record::Transfer::OTHER => (TransferKind::Other, false),
        _ => return None,
    };
    Some(Transfer {
        execution: execution(transfer.execution)?,
        kind,
        bytes: transfer.bytes,
        pageable: has_host_side.then_some(transfer.pageable != 0),
    })
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    fn encode<R: Record>(record: R, text: &[u8]) -> Vec<u64> {
        let mut padded = vec![0_u64; text.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut padded)[..text.len()].copy_from_slice(text);
        let tag = Tag {
            kind: R::KIND,
            words: (record.words().len() + padded.len()) as u32,
        };
        [&[bytemuck::cast(tag)], record.words(), &padded].concat()
    }

    fn kernel(name: u64) -> Vec<u64> {
        encode(
            record::Kernel {
                name,
                ..Zeroable::zeroed()
            },
            b"",
        )
    }

    /// Five events.
    fn sample() -> Vec<u64> {
        [
            encode(record::Name { id: 0 }, b"gemm\xff"),
            kernel(0),
            encode(
                record::Api {
                    start_ns: 5,
                    end_ns: 9,
                    ..Zeroable::zeroed()
                },
                b"",
            ),
            encode(record::Transfer::zeroed(), b""),
            encode(record::Device::zeroed(), b"GPU"),
            encode(record::Device::zeroed(), b"GPU"),
            encode(record::Name { id: 0 }, b"8 letter"),
            kernel(0),
        ]
        .concat()
    }

    #[test]
    fn names_follow_their_ids_and_devices_come_once() {
        let (mut decoder, mut names, mut events) = Default::default();
        let words = [sample(), kernel(1)].concat();
        assert_eq!(
            Decoder::decode(&mut decoder, &words, &mut names, &mut events),
            Some(words.len())
        );
        let kernels = events.iter().filter_map(|event| match event {
            DeviceEvent::Kernel(kernel) => Some(names.get(kernel.name)),
            _ => None,
        });
        assert_eq!(kernels.collect::<Vec<_>>(), ["gemm\u{fffd}", "8 letter"]);
        assert_eq!((events.len(), decoder.malformed), (5, 1));
    }

    #[test]
    fn a_batch_may_end_anywhere() {
        let words = sample();
        let mut whole = Vec::new();
        Decoder::default().decode(&words, &mut Names::default(), &mut whole);
        for cut in 0..words.len() {
            let (mut decoder, mut names, mut events) =
                (Decoder::default(), Names::default(), vec![]);
            let used = decoder
                .decode(&words[..cut], &mut names, &mut events)
                .unwrap();
            decoder
                .decode(&words[used..], &mut names, &mut events)
                .unwrap();
            assert_eq!(events, whole);
        }
    }

    #[test]
    fn damaged_words_give_only_usable_events() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut rejected = 0;
        for _ in 0..20_000 {
            let mut words = sample();
            for _ in 0..random.usize(1..6) {
                let index = random.usize(..words.len());
                words[index] ^= random.u64(..) >> random.u32(..64) << random.u32(..64);
            }
            let (mut decoder, mut names, mut events) =
                (Decoder::default(), Names::default(), vec![]);
            let used = decoder.decode(&words, &mut names, &mut events);
            assert!(used.is_none_or(|used| used <= words.len()));
            rejected += decoder.malformed;
            for event in events {
                let (name, start_ns, end_ns) = match event {
                    DeviceEvent::Api(call) => (call.name, call.start_ns, call.end_ns),
                    DeviceEvent::Kernel(it) => {
                        (it.name, it.execution.start_ns, it.execution.end_ns)
                    }
                    _ => continue,
                };
                assert!(names.get(name).len() <= 3 * MAX_TEXT_BYTES);
                assert!(start_ns >= 0 && end_ns >= 0 && start_ns.checked_add(end_ns).is_some());
            }
        }
        assert!(rejected > 0);
    }

    #[test]
    fn endless_names_take_bounded_memory() {
        let (mut decoder, mut names, mut events) = (Decoder::default(), Names::default(), vec![]);
        for id in 0..((16 << 20) / MAX_TEXT_BYTES) as u64 {
            let text = format!("{id:0MAX_TEXT_BYTES$}");
            decoder.decode(
                &encode(record::Name { id }, text.as_bytes()),
                &mut names,
                &mut events,
            );
        }
        let last = names.get(*decoder.kernel_names.last().unwrap());
        assert_eq!(last, tracer_store::names::OVERFLOW);
        assert!(names.take_replaced() > 0);
    }
}
