//! The events that Ascend's profiler adds to PyTorch's: its task queue, the calls of its CANN
//! libraries, and the device's tasks.

use anyhow::Result;
use serde_json::Value as Json;
use tracer_store::event::TransferKind;
use tracer_store::rows::Origin;

use super::name_cache::Name;
use super::{Reader, Span};
use crate::json::Args;
use crate::parsed::{Activity, Geometry, Host, NO_ID, Placement, Task, Thread, Work};

/// A made-up pid holds the real one, the number of a group of tracks, and the device.
const PID_SHIFT: u32 = 10;
const DEVICE_MASK: i64 = 31;
/// A collective's tasks spread over many streams, so each group of ranks gets one of its own.
const FIRST_COLLECTIVE_STREAM: u32 = 1 << 16;

impl Reader {
    pub(super) fn ascend(&mut self, span: &Span<'_>) -> Result<()> {
        self.parsed.tool = "ascend";
        let (event, name) = (span.event, self.name(span));
        let copy = |kind, bytes| Task::Copy {
            kind,
            bytes,
            pageable: None,
        };
        let task_type = event.args.task_type.bare();
        match task_type.strip_prefix(b"KERNEL_").unwrap_or(task_type) {
            b"" if event.args.data_type.is_present() || event.name.bare().starts_with(b"hcom_") => {
                let task = copy(TransferKind::PeerToPeer, collective_bytes(&event.args));
                self.device_task(span, task, Origin::Collective)
            }
            b"" => {
                let activity = Activity::Call(name.call_class, span.status());
                let thread = self.cann_thread(span);
                let mut host = Host::new(activity, thread, name.id, span.times());
                host.id = connection_id(&event.args);
                self.add_host(span, host)
            }
            b"AI_CORE" | b"AI_CPU" | b"AI_VECTOR_CORE" | b"MIX_AIC" | b"MIX_AIV" | b"AICORE"
            | b"AICPU" | b"AIVEC" => {
                let task = Task::Kernel(name.id, Geometry::UNKNOWN);
                self.device_task(span, task, Origin::None)
            }
            b"SDMA_SQE" => {
                let task = copy(TransferKind::DeviceToDevice, None);
                self.device_task(span, task, Origin::None)
            }
            // The file does not say which way these go.
            b"PCIE_DMA_SQE" | b"MEMCPY_ASYNC" => {
                self.device_task(span, copy(TransferKind::Other, None), Origin::None)
            }
            other if is_control_or_part(other) => Ok(()),
            _ => self.skip_unknown(event.args.task_type, event),
        }
    }

    /// Operators leave their launches to another thread.
    pub(super) fn task_queue(
        &mut self,
        span: &Span<'_>,
        activity: Activity,
        name: Name,
    ) -> Result<()> {
        self.parsed.tool = "ascend";
        let mut host = Host::new(activity, self.thread(span.track), name.id, span.times());
        host.id = span.event.args.correlation_id.integer().unwrap_or(NO_ID);
        self.add_host(span, host)
    }

    /// CANN's tracks show the job's own threads, under another pid.
    fn cann_thread(&mut self, span: &Span<'_>) -> Thread {
        let track = span.track;
        self.parsed
            .thread(track.slot, track.pid >> PID_SHIFT, track.tid)
    }

    fn device_task(&mut self, span: &Span<'_>, task: Task, origin: Origin) -> Result<()> {
        let (start_ns, end_ns) = match task {
            Task::Kernel(..) => self.kernel_times(span),
            Task::Copy { .. } => span.times(),
        };
        let first_stream = match origin {
            Origin::Collective => FIRST_COLLECTIVE_STREAM,
            _ => 0,
        };
        let placement = Placement {
            correlation_id: connection_id(&span.event.args),
            start_ns,
            end_ns,
            slot: span.track.slot,
            device: (span.track.pid & DEVICE_MASK) as u32,
            stream: first_stream.wrapping_add(span.track.tid as u32),
            graph_id: 0,
        };
        self.parsed.add_work(Work::new(placement, task, origin))
    }
}

fn connection_id(args: &Args<'_>) -> i64 {
    let id = args.connection_id.integer().filter(|&id| id >= 0);
    id.unwrap_or(NO_ID)
}

/// Whether tasks of this type only order others, or are pieces of a collective.
fn is_control_or_part(task_type: &[u8]) -> bool {
    const PREFIXES: [&str; 12] = [
        "EVENT",
        "NOTIFY",
        "PLACE",
        "PROFIL",
        "WRITE",
        "SDMA",
        "RDMA",
        "REDUCE",
        "COMMUNICATION",
        "HCCL",
        "FFTS",
        "MODEL",
    ];
    let upper = task_type.to_ascii_uppercase();
    PREFIXES.iter().any(|it| upper.starts_with(it.as_bytes()))
}

/// Types are named for their bits, as `FP32` and `BFP16` are.
fn collective_bytes(args: &Args<'_>) -> Option<u64> {
    let (data_type, _) = args.data_type.text();
    let bits = data_type.trim_start_matches(char::is_alphabetic);
    let bytes = bits.parse::<u64>().ok()? / 8;
    args.count.unsigned::<u64>()?.checked_mul(bytes)
}

/// Reads `32,3;\r\n64;\r\n` as `[[32, 3], [64], []]`. Anything but a tensor has no sizes.
pub(super) fn dims(text: &str) -> Json {
    let sizes = |argument: &str| {
        let sizes = argument.split(',').map(|size| size.trim().parse::<i64>());
        Json::from(sizes.collect::<Result<Vec<_>, _>>().unwrap_or_default())
    };
    text.split(';').map(sizes).collect()
}

pub(super) fn types(text: &str) -> Json {
    let name = |name| if name == "None" { "" } else { name };
    text.split(';').map(str::trim).map(name).collect()
}
