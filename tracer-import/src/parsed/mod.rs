//! Holds one file's events, which come in any order, until they can be replayed in order.

mod clock;
mod empty_steps;
mod exported;
mod extent;
mod process;
mod records;
mod server_steps;
mod shapes;
mod sorter;

use std::collections::btree_map::Entry;
use std::path::Path;

use anyhow::Result;
use tracer_store::event::{NameId, SpanKind, Tid, UNKNOWN};
use tracer_store::losses::Loss;
use tracer_store::names::Names;
use tracer_store::rows::Status;

pub use self::clock::{Clock, EPOCH_LIKE_NS};
pub use self::empty_steps::UsualStep;
pub use self::exported::{ExportedRow, word};
pub use self::extent::Extent;
pub use self::process::{Capture, Process, named_device};
pub use self::records::{
    Activity, Geometry, Host, Memory, NO_ID, NO_TIMES, Placement, Slot, Task, Thread, Work, label,
    site_number,
};
use self::server_steps::ServerStep;
pub use self::shapes::{Arguments, Flops, Shapes};
pub use self::sorter::{Merge, Record, Sorted, Sorter};
use crate::flaws::Flaws;

const NAME_BYTES: usize = 192 << 20;
/// The year 2116. Later times are garbage, and sums of earlier ones cannot overflow.
const MAX_TIME_NS: i64 = 1 << 62;

pub struct Parsed {
    /// The `processes.tool` column.
    pub tool: &'static str,
    /// The time since the epoch that the file's times count from.
    pub base_ns: i64,
    /// Whether a time of 0 or less is a time like any other.
    pub trusts_early_times: bool,
    pub processes: Vec<Process>,
    pub names: Names,
    pub shapes: Shapes,
    pub flaws: Flaws,
    pub hosts: Sorter<Host>,
    pub memory: Sorter<Memory>,
    pub work: Sorter<Work>,
    pub exported: Sorter<ExportedRow>,
}

impl Parsed {
    /// What does not fit in memory goes to `folder`.
    pub fn new(tool: &'static str, folder: &Path) -> Self {
        Self {
            tool,
            base_ns: 0,
            trusts_early_times: false,
            processes: Vec::new(),
            names: Names::with_room(NAME_BYTES),
            shapes: Shapes::default(),
            flaws: Flaws::default(),
            hosts: Sorter::new(folder),
            memory: Sorter::new(folder),
            work: Sorter::new(folder),
            exported: Sorter::new(folder),
        }
    }

    pub fn len(&self) -> usize {
        self.hosts.len() + self.memory.len() + self.work.len() + self.exported.len()
    }

    pub fn clock(&self) -> Clock {
        Clock::new(&self.processes, self.base_ns, self.trusts_early_times)
    }

    /// About what it would take in memory.
    pub fn bytes(&self) -> u64 {
        const BESIDES_RECORDS: usize = 128 << 10;
        (BESIDES_RECORDS + self.len() * size_of::<Work>()) as u64
    }

    #[inline]
    pub fn process(&mut self, slot: Slot) -> &mut Process {
        let slot = slot as usize;
        if slot >= self.processes.len() {
            self.processes.resize_with(slot + 1, Process::default);
        }
        &mut self.processes[slot]
    }

    pub fn thread(&mut self, slot: Slot, pid: i64, tid: i64) -> Thread {
        let process = self.process(slot);
        let index = *process.threads.entry((pid, tid)).or_insert_with(|| {
            process.thread_ids.push(tid);
            process.thread_pids.push((pid, 0));
            process.thread_ids.len() as u32 - 1
        });
        Thread { slot, index }
    }

    /// What [`Host::inputs`] is for the inputs that the file spells as `spelling`.
    pub fn inputs(
        &mut self,
        spelling: &[&[u8]],
        parse: impl FnOnce(&Names) -> Option<Arguments>,
    ) -> u32 {
        let number = self.shapes.intern(spelling, || parse(&self.names));
        number.unwrap_or_else(|flaw| {
            self.flaws.add(flaw, 1);
            UNKNOWN
        })
    }

    #[inline]
    pub fn add_host(&mut self, host: Host) -> Result<()> {
        let Some(process) = self.admit(host.thread.slot, host.start_ns, host.end_ns) else {
            return Ok(());
        };
        process.note(&host);
        if matches!(
            host.activity(),
            Activity::Span(SpanKind::Annotation, Status::Ok)
        ) {
            self.note_server_step(&host);
        }
        self.hosts.push(host)
    }

    /// They take the place of the profiler's own steps, which run from start to start.
    fn note_server_step(&mut self, host: &Host) {
        let phase = server_steps::phase_of(self.names.get(NameId(host.name)));
        let process = self.process(host.thread.slot);
        if let Some(phase) = phase.filter(|_| process.capture.is_none()) {
            process.steps.clear();
            process.server_steps.push(ServerStep {
                tid: Tid(host.thread.index),
                times: host.start_ns..host.end_ns,
                phase,
            });
        }
    }

    pub fn add_memory(&mut self, memory: Memory) -> Result<()> {
        let Some(process) = self.admit(memory.thread.slot, memory.time_ns, memory.time_ns) else {
            return Ok(());
        };
        process.used_devices.extend(u32::try_from(memory.device));
        self.memory.push(memory)
    }

    pub fn add_work(&mut self, work: Work) -> Result<()> {
        let placement = work.placement;
        let Some(process) = self.admit(placement.slot, placement.start_ns, placement.end_ns) else {
            return Ok(());
        };
        process.has_work = true;
        process.used_devices.insert(placement.device);
        self.work.push(work)
    }

    pub fn add_step(&mut self, slot: Slot, step: u32, (start_ns, end_ns): (i64, i64)) {
        let Some(process) = self.admit(slot, start_ns, end_ns) else {
            return;
        };
        if !process.server_steps.is_empty() {
            return;
        }
        match process.steps.entry(step) {
            Entry::Vacant(new) => drop(new.insert(start_ns..end_ns)),
            Entry::Occupied(mut known) => {
                if start_ns < known.get().start {
                    known.insert(start_ns..end_ns);
                }
                self.flaws.add(Loss::RepeatedStep, 1);
            }
        }
    }

    /// The event's process, unless its times are impossible.
    #[inline]
    fn admit(&mut self, slot: Slot, start_ns: i64, end_ns: i64) -> Option<&mut Process> {
        if !(-MAX_TIME_NS / 2 < start_ns && start_ns <= end_ns && end_ns < MAX_TIME_NS) {
            self.flaws.add(Loss::InvalidTime, 1);
            return None;
        }
        let process = self.process(slot);
        process.checksum =
            process.checksum.rotate_left(7) ^ (start_ns as u64).wrapping_add(end_ns as u64);
        match start_ns > 0 {
            true => process.extent.add((start_ns, end_ns)),
            false => process.early_extent.add((start_ns, end_ns)),
        }
        Some(process)
    }
}
