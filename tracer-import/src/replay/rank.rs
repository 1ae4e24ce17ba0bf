//! Stores one process: first its host events in order of time, then its device work.

use std::collections::VecDeque;
use std::path::Path;

use anyhow::Result;
use rustc_hash::FxHashMap;
use tracer_join::{Launch, Replay, StepFinder, WholeCall, WholeSpan};
use tracer_store::coverage::Coverage;
use tracer_store::event::{Execution, Kernel, NameId, Tid, Transfer, UNKNOWN};
use tracer_store::losses::Loss;
use tracer_store::rows::{NamedSink, Status};
use tracer_store::sites::SiteId;
use tracer_store::writer::Writer;
use tracer_store::{Allocation, Progress};

use super::exported::Restored;
use super::links::{Link, Links};
use super::{metadata, overlong, steps, unmarked};
use crate::flaws::Flaws;
use crate::parsed::{
    Activity, Clock, ExportedRow, Host, Memory, Merge, NO_ID, Process, Shapes, Slot, Sorter, Task,
    Thread, UsualStep, Work,
};

/// After this many records, progress is shown and full parts are written.
const BATCH: usize = 1 << 14;

/// A file's records, by process.
pub struct Records<'a> {
    pub hosts: Merge<'a, Host>,
    pub memory: Merge<'a, Memory>,
    pub work: Merge<'a, Work>,
    pub exported: Merge<'a, ExportedRow>,
    pub taken: usize,
    pub progress: &'a dyn Fn(usize),
}

impl Records<'_> {
    pub fn skip(&mut self, slot: Slot) -> Result<()> {
        let is_own = |thread: Thread| thread.slot == slot;
        while self.hosts.next_if(|it| is_own(it.thread))?.is_some() {}
        while self.memory.next_if(|it| is_own(it.thread))?.is_some() {}
        while self.work.next_if(|it| it.placement.slot == slot)?.is_some() {}
        while self.exported.next_if(|it| is_own(it.thread))?.is_some() {}
        Ok(())
    }
}

pub struct Rank<'a> {
    slot: Slot,
    process: &'a Process,
    clock: Clock,
    coverage: Coverage,
    writer: &'a mut Writer,
    /// Those that an export lists.
    sites: FxHashMap<u32, SiteId>,
    pub step_on: Option<&'a str>,
    /// Why that gave no steps.
    pub complaint: Option<String>,
    /// How many events had invalid times.
    pub invalid: u64,
    /// How many pieces of work were cut short.
    pub overlong: u64,
    /// How many kernels and copies had no launch.
    pub unlaunched: [u64; 2],
}

impl<'a> Rank<'a> {
    pub fn new(slot: Slot, process: &'a Process, clock: Clock, writer: &'a mut Writer) -> Self {
        writer.thread_ids(process.thread_ids.clone());
        for device in process.own_devices() {
            writer.device(device);
        }
        Self {
            slot,
            process,
            clock,
            coverage: metadata::coverage(process, clock),
            writer,
            sites: FxHashMap::default(),
            step_on: None,
            complaint: None,
            invalid: 0,
            overlong: 0,
            unlaunched: [0; 2],
        }
    }

    /// `usual` is what the rank's steps do, in this cycle or an earlier one.
    pub fn replay(
        &mut self,
        records: &mut Records,
        shapes: &Shapes,
        usual: Option<UsualStep>,
        folder: &Path,
    ) -> Result<()> {
        let restored = self.restore(records)?;
        self.sites = restored.sites;
        let (process, facts) = (self.process, &restored.steps);
        let marked = match self.step_on {
            Some(_) => None,
            None => steps::marked_steps(process, facts, usual, self.clock, &mut self.invalid),
        };
        let timetable = match marked {
            Some(timetable) => timetable,
            None => {
                let (mut finder, names) = (StepFinder::new(self.step_on), self.writer.names());
                unmarked::feed(&mut finder, self.slot, records, self.clock, names)?;
                self.complaint = self.step_on.and_then(|it| finder.complaint(it, names));
                finder.finish()
            }
        };
        let capture = process.capture.as_ref();
        let lists_rows = capture.is_some_and(|it| it.lists_rows);
        let collectives = lists_rows.then_some(restored.collectives);
        let mut whole = Replay::new(timetable, collectives, self.writer);
        let replay = &mut whole;
        let (slot, mut links, mut calls_with_zero) = (self.slot, Sorter::new(folder), 0);
        loop {
            let host = records.hosts.next_if(|it| it.thread.slot == slot)?;
            let until_ns = host.map_or(i64::MAX, |host| host.start_ns);
            let is_due = |it: &Memory| it.thread.slot == slot && it.time_ns < until_ns;
            while let Some(memory) = records.memory.next_if(is_due)? {
                self.allocation(&memory, replay);
                self.count(records)?;
            }
            let Some(host) = host else { break };
            let launch = self.host(&host, shapes, replay);
            if let Some(launch) = launch.filter(|_| host.id != NO_ID) {
                calls_with_zero += u64::from(host.id == 0);
                links.push(Link::new(host.id, host.start_ns, launch))?;
            }
            self.count(records)?;
        }
        let links = links.finish()?;
        let links = Links::new(links.merge()?, calls_with_zero);
        self.all_work(records, links, shapes, replay)?;
        // A capture has left its backlog out by itself.
        if capture.is_none() {
            whole.note_backlog(&mut self.coverage);
        }
        whole.finish(self.writer);
        Ok(())
    }

    fn restore(&mut self, records: &mut Records) -> Result<Restored> {
        let (mut restored, pid) = (Restored::default(), self.process.pid());
        while let Some(row) = records.exported.next_if(|it| it.thread.slot == self.slot)? {
            self.invalid += u64::from(restored.add(&row, pid, self.writer).is_none());
            self.count(records)?;
        }
        Ok(restored)
    }

    fn all_work(
        &mut self,
        records: &mut Records,
        mut links: Links,
        shapes: &Shapes,
        replay: &mut Replay,
    ) -> Result<()> {
        let (device_steps, mut later) = (steps::device_steps(self.process), VecDeque::new());
        loop {
            while later.len() <= overlong::LOOKAHEAD
                && let Some(work) = records.work.next_if(|it| it.placement.slot == self.slot)?
            {
                later.push_back(work);
            }
            let Some(mut work) = later.pop_front() else {
                return Ok(());
            };
            if self.process.capture.is_none() {
                self.overlong += u64::from(overlong::repair(&mut work, &later));
            }
            let placement = work.placement;
            work.step = device_steps.at(placement.start_ns).unwrap_or(work.step);
            let launch = links.launch(placement.correlation_id, placement.start_ns)?;
            self.work(&work, launch, shapes, replay);
            self.count(records)?;
        }
    }

    pub fn finish(self, flaws: &Flaws) -> Result<Progress> {
        let exported = self.process.capture.iter().flat_map(|it| it.losses.iter());
        let unlaunched = [Loss::KernelWithoutCall, Loss::CopyWithoutCall];
        let exported = exported.filter(|(loss, _)| !unlaunched.contains(loss));
        let unlaunched = unlaunched.into_iter().zip(self.unlaunched);
        for (loss, count) in flaws.losses().chain(exported).chain(unlaunched) {
            self.writer.lost(loss, count);
        }
        Ok(self.writer.finish_rank(&self.coverage)?)
    }

    #[inline]
    fn count(&mut self, records: &mut Records) -> Result<()> {
        records.taken += 1;
        if records.taken.is_multiple_of(BATCH) {
            (records.progress)(records.taken);
            if self.writer.is_full() {
                self.writer.roll(&self.coverage)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn times(&mut self, start_ns: i64, end_ns: i64) -> Option<(i64, i64)> {
        let times = self.clock.times(start_ns, end_ns);
        self.invalid += u64::from(times.is_none());
        times
    }

    /// Returns what a call passes on to its work.
    fn host(&mut self, host: &Host, shapes: &Shapes, replay: &mut Replay) -> Option<Launch> {
        let (start_ns, end_ns) = self.times(host.start_ns, host.end_ns)?;
        let (tid, name) = (Tid(host.thread.index), NameId(host.name));
        let given = |id| (id != NO_ID).then_some(id);
        match host.activity() {
            Activity::Span(kind, status) => {
                let span = WholeSpan {
                    tid,
                    start_ns,
                    end_ns,
                    status,
                    kind,
                    name,
                    key: given(host.id),
                    inputs: shapes.get(host.inputs),
                    source: host.source(&self.sites),
                };
                replay.span(span, self.writer);
            }
            Activity::Call(class, status) => {
                let call = WholeCall {
                    tid,
                    start_ns,
                    dur_ns: (status == Status::Ok).then_some(end_ns - start_ns),
                    class,
                    name,
                    correlation_id: given(host.id),
                    owner: given(host.owner),
                };
                return replay.call(call, self.writer);
            }
            Activity::Enqueue => replay.enqueue(tid, start_ns, given(host.id)?, self.writer),
            Activity::Dequeue => replay.dequeue(tid, start_ns, end_ns, given(host.id)?),
        }
        None
    }

    fn allocation(&mut self, memory: &Memory, replay: &mut Replay) {
        let Some((time_ns, _)) = self.times(memory.time_ns, memory.time_ns) else {
            return;
        };
        let known = |bytes| (bytes != u64::MAX).then_some(bytes);
        let allocation = Allocation {
            tid: Tid(memory.thread.index),
            time_ns,
            device: memory.device.try_into().ok(),
            address: memory.address,
            bytes: memory.bytes,
            allocated_bytes: known(memory.allocated_bytes),
            reserved_bytes: known(memory.reserved_bytes),
            site: None,
        };
        replay.allocation(allocation, self.writer);
    }

    fn work(&mut self, work: &Work, launch: Option<Launch>, shapes: &Shapes, replay: &mut Replay) {
        let placement = work.placement;
        let Some((start_ns, end_ns)) = self.times(placement.start_ns, placement.end_ns) else {
            return;
        };
        let execution = Execution {
            correlation_id: placement.correlation_id as u32,
            device: placement.device,
            stream: placement.stream,
            graph_id: placement.graph_id,
            node: Default::default(),
            start_ns,
            end_ns,
        };
        // As in a capture, the absence of a whole source is not a loss.
        let is_lost = u64::from(launch.is_none() && self.process.has_calls);
        let mut launch = launch.unwrap_or(Launch::UNKNOWN);
        let by = &mut launch.attribution;
        by.origin = by.origin.min(work.origin());
        let is_numbered = work.step != UNKNOWN && self.step_on.is_none();
        by.step = by.step.or(is_numbered.then_some(work.step));
        if work.inferred_op != UNKNOWN {
            (launch.op_name, launch.op_inferred) = (Some(NameId(work.inferred_op)), true);
        }
        match work.task() {
            Task::Kernel(name, geometry) => {
                self.unlaunched[0] += is_lost;
                let kernel = Kernel {
                    execution,
                    name,
                    grid: geometry.grid,
                    block: geometry.block,
                    registers: geometry.registers,
                    shared_memory: geometry.shared_memory,
                };
                let given = work.collective().and_then(|it| shapes.collective(it));
                replay.kernel(kernel, launch, given, self.writer);
            }
            Task::Copy {
                kind,
                bytes,
                pageable,
            } => {
                self.unlaunched[1] += is_lost;
                let transfer = Transfer {
                    execution,
                    kind,
                    bytes: bytes.unwrap_or(u64::MAX),
                    pageable,
                };
                replay.copy(transfer, launch, self.writer);
            }
        }
    }
}
