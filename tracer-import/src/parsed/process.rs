//! What a file tells of one process, besides its events.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rustc_hash::FxHashMap;
use tracer_store::Source;
use tracer_store::event::{CallClass, Device, SpanKind, Tid, UNKNOWN};
use tracer_store::losses::Losses;

use super::empty_steps::OpStarts;
use super::extent::Extent;
use super::records::{Activity, Host, NO_ID};
use super::server_steps::ServerStep;

#[derive(Default)]
pub struct Process {
    pub rank: Option<i32>,
    pub world_size: Option<u32>,
    pub pid: Option<u32>,
    pub host: Option<String>,
    pub command: Option<String>,
    pub devices: Vec<Device>,
    /// When each numbered step ran.
    pub steps: BTreeMap<u32, Range<i64>>,
    /// In place of those, where a server marks its own.
    pub server_steps: Vec<ServerStep>,
    /// The same on a device that marks them itself, and whose work has no launches.
    pub device_steps: BTreeMap<u32, Extent>,
    /// Only systrace's own export has this.
    pub capture: Option<Capture>,

    /// The id of each thread, by its index.
    pub thread_ids: Vec<i64>,
    /// The pid of each thread, and how many events it has.
    pub(super) thread_pids: Vec<(i64, u64)>,
    pub(super) threads: FxHashMap<(i64, i64), u32>,
    pub used_devices: BTreeSet<u32>,
    /// Of the events that start after time 0, and of the others, whose times may be missing.
    pub extent: Extent,
    pub early_extent: Extent,
    pub has_spans: bool,
    pub has_calls: bool,
    pub has_work: bool,
    /// The least and the greatest key of a span, and id of a call.
    pub span_ids: Extent,
    pub call_ids: Extent,
    /// Of all events' times.
    pub checksum: u64,
    /// The pids under which kernels were launched.
    pub launchers: BTreeSet<i64>,
    pub op_starts: OpStarts,
}

impl Process {
    #[inline]
    pub(super) fn note(&mut self, host: &Host) {
        let thread = &mut self.thread_pids[host.thread.index as usize];
        thread.1 += 1;
        let ids = match host.activity() {
            Activity::Span(kind, _) => {
                self.has_spans = true;
                if matches!(kind, SpanKind::Op | SpanKind::Autograd) {
                    self.op_starts.op(host.start_ns);
                }
                &mut self.span_ids
            }
            Activity::Call(class, _) => {
                self.has_calls = true;
                if matches!(class, CallClass::Launch | CallClass::GraphLaunch) {
                    self.op_starts.launch(host.start_ns, class);
                    self.launchers.insert(thread.0);
                }
                &mut self.call_ids
            }
            Activity::Enqueue | Activity::Dequeue => return,
        };
        if host.id != NO_ID {
            ids.add((host.id, host.id));
        }
    }

    /// A file that numbers its devices in two ways still tells what they are, if all are alike.
    pub fn own_devices(&self) -> Vec<Device> {
        if self.capture.is_some() {
            return self.devices.clone();
        }
        let is_alike = |it: &&Device| self.devices.iter().all(|other| other.name == it.name);
        let any = self.devices.first().filter(is_alike);
        // PyTorch lists every device of the host, but the others belong to other ranks.
        let used = self.used_devices.iter().filter_map(|&id| {
            let device = self.devices.iter().find(|it| it.id == id).or(any)?;
            Some(Device {
                id,
                ..device.clone()
            })
        });
        used.collect()
    }

    /// For each thread id, the thread that has most events under it. A row that names no pid has
    /// made a thread of its own.
    pub fn busiest_threads(&self) -> FxHashMap<i64, Tid> {
        let mut places = Vec::from_iter(0..self.thread_ids.len());
        places.sort_by_key(|&it| self.thread_pids[it].1);
        let thread = |it: usize| (self.thread_ids[it], Tid(it as u32));
        places.into_iter().map(thread).collect()
    }

    /// Files put a few events under made-up pids, so the busiest thread decides.
    pub fn pid(&self) -> u32 {
        let busiest = self.thread_pids.iter().max_by_key(|(_, events)| events);
        let busiest = busiest.and_then(|&(pid, _)| pid.try_into().ok());
        self.pid.or(busiest).unwrap_or(0)
    }
}

pub fn named_device(id: u32, name: String) -> Device {
    Device {
        id,
        name,
        memory_bytes: u64::MAX,
        multiprocessors: UNKNOWN,
        compute_capability: (UNKNOWN, UNKNOWN),
    }
}

/// How the trace that was exported had been recorded. Its times are since the epoch.
#[derive(Default)]
pub struct Capture {
    pub tool: Option<&'static str>,
    pub level: Option<&'static str>,
    pub window: Option<Range<i64>>,
    pub sources: Vec<(Source, Range<i64>)>,
    pub notes: Vec<(Source, String)>,
    /// Each with the time from which it served.
    pub tiers: Vec<(i64, tracer_store::Tier)>,
    pub losses: Losses,
    /// Whether the file lists the rows of the tables that events do not give.
    pub lists_rows: bool,
    /// From the first to the last start of each step's rows, in the file's time.
    pub step_rows: BTreeMap<u32, Extent>,
}
