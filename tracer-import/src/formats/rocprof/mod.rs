//! Reads the JSON of AMD's rocprofv3: first what its numbers stand for, then its records.

mod records;

use std::path::Path;

use anyhow::{Result, bail};
use rustc_hash::FxHashMap;
use tracer_store::event::{CallClass, Device, NameId, SpanKind, TransferKind, UNKNOWN};
use tracer_store::rows::{Origin, Status};

use self::records::{Agent, Handle, Kind, Marker, Metadata, Record, Size, Symbol};
use crate::formats::naming;
use crate::json::Cursor;
use crate::parsed::{Activity, Geometry, Host, Parsed, Placement, Slot, Task, Work, named_device};
use crate::refusal::NoTrace;
use crate::stream::Stream;

const TOOL: &[u8] = b"rocprofiler-sdk-tool";
/// The `type` of an agent.
const GPU: u32 = 2;

pub fn is_rocprof(stream: &Stream) -> bool {
    let start = stream.bytes();
    memchr::memmem::find(&start[..start.len().min(64)], TOOL).is_some()
}

pub fn read(mut stream: Stream, folder: &Path) -> Result<Parsed> {
    let (mut parsed, mut lookups) = (Parsed::new("rocprof", folder), Vec::<Lookup>::new());
    members(&mut stream, |cursor, slot, key| {
        lookups.resize_with(slot as usize + 1, Lookup::default);
        lookups[slot as usize].learn(cursor, key, slot, &mut parsed)
    })?;
    stream.rewind()?;
    members(&mut stream, |cursor, slot, key| {
        let lookup = lookups.get_mut(slot as usize);
        let Some(lookup) = lookup.filter(|_| key == b"buffer_records") else {
            return cursor.skip();
        };
        cursor.members(|cursor, kind| {
            let add = match kind {
                b"kernel_dispatch" => Lookup::kernel,
                b"memory_copy" => Lookup::copy,
                b"hip_api" => Lookup::call,
                b"marker_api" => Lookup::range,
                _ => return cursor.skip(),
            };
            cursor.items(|cursor| add(lookup, &cursor.value()?, slot, &mut parsed))
        })
    })?;
    if parsed.len() == 0 {
        bail!(NoTrace {
            cause: "this rocprofv3 file has no kernels, copies, HIP calls or ranges".to_owned(),
            remedy: Some("record with `rocprofv3 --runtime-trace --output-format json`".to_owned()),
        });
    }
    Ok(parsed)
}

/// Hands over each member of each process.
fn members(
    stream: &mut Stream,
    mut take: impl FnMut(&mut Cursor, Slot, &[u8]) -> Result<()>,
) -> Result<()> {
    let mut slot = 0;
    Cursor::new(stream).members(|cursor, key| match key {
        TOOL => cursor.items(|cursor| {
            slot += 1;
            cursor.members(|cursor, key| take(cursor, slot - 1, key))
        }),
        _ => cursor.skip(),
    })
}

/// What the numbers in one process's records stand for.
#[derive(Default)]
struct Lookup {
    pid: i64,
    /// The GPUs' handles, in order of device.
    gpus: Vec<u64>,
    kinds: Vec<Kind>,
    markers: FxHashMap<i64, NameId>,
    kernels: FxHashMap<u64, NameId>,
    calls: FxHashMap<(usize, usize), (NameId, CallClass)>,
}

impl Lookup {
    fn learn(
        &mut self,
        cursor: &mut Cursor,
        key: &[u8],
        slot: Slot,
        parsed: &mut Parsed,
    ) -> Result<()> {
        match key {
            b"metadata" => {
                let (it, process): (Metadata, _) = (cursor.value()?, parsed.process(slot));
                (self.pid, process.pid, process.host) =
                    (it.pid.into(), Some(it.pid), it.node.hostname);
                process.command = Some(it.command.join(" ")).filter(|it| !it.is_empty());
                Ok(())
            }
            b"agents" => {
                let mut gpus: Vec<Agent> = cursor.value()?;
                gpus.retain(|it| it.r#type == GPU);
                gpus.sort_by_key(|it| it.logical_node_id);
                self.gpus = gpus.iter().map(|it| it.id.handle).collect();
                parsed.process(slot).devices = gpus.into_iter().zip(0..).map(device).collect();
                Ok(())
            }
            b"strings" => cursor.members(|cursor, key| match key {
                b"buffer_records" => cursor.value().map(|kinds| self.kinds = kinds),
                b"marker_api" => cursor.items(|cursor| {
                    let Marker { key, value } = cursor.value()?;
                    self.markers.insert(key, parsed.names.intern(&value));
                    Ok(())
                }),
                _ => cursor.skip(),
            }),
            b"kernel_symbols" => cursor.items(|cursor| {
                let it: Symbol = cursor.value()?;
                let formatted = Some(it.formatted_kernel_name).filter(|it| !it.is_empty());
                let name = parsed.names.intern(&formatted.unwrap_or(it.kernel_name));
                self.kernels.insert(it.kernel_id, name);
                Ok(())
            }),
            _ => cursor.skip(),
        }
    }

    fn kernel(&mut self, it: &Record, slot: Slot, parsed: &mut Parsed) -> Result<()> {
        let info = &it.dispatch_info;
        let name = self.kernels.get(&info.kernel_id).copied();
        let name =
            name.unwrap_or_else(|| parsed.names.intern(&format!("kernel {}", info.kernel_id)));
        let [threads, block] =
            [&info.grid_size, &info.workgroup_size].map(|&Size { x, y, z }| [x, y, z]);
        let known = |size: u32| if size == 0 { UNKNOWN } else { size };
        let geometry = Geometry {
            grid: [0, 1, 2].map(|axis| known(threads[axis].div_ceil(block[axis].max(1)))),
            block: block.map(known),
            registers: UNKNOWN,
            shared_memory: info.group_segment_size.unwrap_or(UNKNOWN),
        };
        // Older releases know only the hardware's queues.
        let stream = Some(it.stream_id.handle).filter(|&it| it != 0);
        let stream = stream.unwrap_or(info.queue_id.handle);
        let placement = placement(it, slot, self.gpu(&info.agent_id), stream);
        let task = Task::Kernel(name, geometry);
        parsed.add_work(Work::new(placement, task, Origin::None))
    }

    fn copy(&mut self, it: &Record, slot: Slot, parsed: &mut Parsed) -> Result<()> {
        let (from, to) = (self.gpu(&it.src_agent_id), self.gpu(&it.dst_agent_id));
        let kind = match (from, to) {
            (None, None) => TransferKind::HostToHost,
            (None, _) => TransferKind::HostToDevice,
            (_, None) => TransferKind::DeviceToHost,
            _ if from == to => TransferKind::DeviceToDevice,
            _ => TransferKind::PeerToPeer,
        };
        let task = Task::Copy {
            kind,
            bytes: it.bytes,
            pageable: None,
        };
        let placement = placement(it, slot, from.or(to), it.stream_id.handle);
        parsed.add_work(Work::new(placement, task, Origin::None))
    }

    fn call(&mut self, it: &Record, slot: Slot, parsed: &mut Parsed) -> Result<()> {
        let text = operation(&self.kinds, it);
        let learn = || (parsed.names.intern(text), naming::call_class(text));
        let (name, class) = *self
            .calls
            .entry((it.kind, it.operation))
            .or_insert_with(learn);
        let thread = parsed.thread(slot, self.pid, it.thread_id);
        let mut host = Host::new(Activity::Call(class, Status::Ok), thread, name, times(it));
        host.id = it.correlation_id.internal;
        parsed.add_host(host)
    }

    fn range(&mut self, it: &Record, slot: Slot, parsed: &mut Parsed) -> Result<()> {
        let name = self.markers.get(&it.correlation_id.internal);
        let Some(&name) = name.filter(|_| !operation(&self.kinds, it).contains("Mark")) else {
            return Ok(());
        };
        if let Some(step) = naming::step_number(parsed.names.get(name)) {
            parsed.add_step(slot, step, times(it));
            return Ok(());
        }
        let thread = parsed.thread(slot, self.pid, it.thread_id);
        let activity = Activity::Span(SpanKind::Annotation, Status::Ok);
        parsed.add_host(Host::new(activity, thread, name, times(it)))
    }

    fn gpu(&self, agent: &Handle) -> Option<u32> {
        let place = self.gpus.iter().position(|&it| it == agent.handle);
        place.map(|it| it as u32)
    }
}

fn operation<'a>(kinds: &'a [Kind], it: &Record) -> &'a str {
    let names = kinds.get(it.kind).map(|kind| &kind.operations);
    names
        .and_then(|all| all.get(it.operation))
        .map_or("unknown", String::as_str)
}

fn device((agent, id): (Agent, u32)) -> Device {
    let product = Some(agent.product_name).filter(|it| !it.is_empty());
    Device {
        multiprocessors: agent.cu_count.unwrap_or(UNKNOWN),
        ..named_device(id, product.unwrap_or(agent.name))
    }
}

fn times(it: &Record) -> (i64, i64) {
    (it.start_timestamp as i64, it.end_timestamp as i64)
}

fn placement(it: &Record, slot: Slot, device: Option<u32>, stream: u64) -> Placement {
    let (start_ns, end_ns) = times(it);
    Placement {
        correlation_id: it.correlation_id.internal,
        start_ns,
        end_ns,
        slot,
        device: device.unwrap_or(0),
        stream: stream as u32,
        graph_id: 0,
    }
}
