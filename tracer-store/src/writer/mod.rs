//! Stores rows as a trace. It knows nothing of where they come from.

mod arrays;
mod attempt;
mod collectives;
mod columns;
mod encoding;
mod ids;
mod metrics;
mod parts;
mod relabel;
mod retention;
mod saved;
mod sites;
mod system;
mod tables;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use rustc_hash::FxHashSet;

pub use self::attempt::Attempt;
use self::columns::{Shared, WindowRow};
use self::metrics::Metrics;
pub use self::parts::{ASIDE, ROW_BYTES};
use self::parts::{Encoded, Growing, Snapshot, rank_folder};
pub use self::relabel::Place;
use self::retention::Retention;
pub use self::saved::SAVED;
use self::saved::Saved;
use self::sites::KnownSites;
use self::tables::Tables;
use crate::collectives::Backend;
use crate::coverage::Coverage;
use crate::event::Device;
use crate::exit::Exit;
use crate::held::Draft;
use crate::lockstep::Anchors;
use crate::losses::{Loss, Losses};
use crate::names::Names;
use crate::rows::{
    CallRow, CollectiveRow, CopyRow, InflationRow, KernelRow, MemoryRow, NamedSink, OpRow, Process,
    Sink, SourceRow, Status, StepRow, SystemRow,
};
use crate::sites::{Site, SiteId};
use crate::system::SystemEvent;
use crate::{Error, Folder, Manifest, Table};

/// The size of the encoded parts, together, at which they should leave memory.
const FULL_BYTES: usize = 4 << 20;
/// Far more than a process can have.
const MAX_DEVICES: usize = 1024;

/// How much a trace holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub ops: u64,
    pub calls: u64,
    pub kernels: u64,
    pub steps: u64,
    /// The rows of `kernel_metrics`.
    pub measured_launches: u64,
    /// The sum of the `losses` table.
    pub lost: u64,
    /// The size of the Parquet files on disk.
    pub bytes: u64,
    /// About what the rows that are still in memory will add.
    pub pending_bytes: u64,
}

/// Writes one process's rows, which it takes as a [`Sink`].
///
/// Rows stay in memory until [`Self::roll`]; call that at the latest when [`Self::is_full`].
pub struct Writer {
    trace: Arc<Folder>,
    shared: Shared,
    tables: Tables,
    metrics: Metrics,
    /// By table, and only where there is one.
    drafts: Vec<Option<Draft>>,
    /// Set while the rows that come are only for drafts.
    is_drafting: bool,
    retention: Retention,
    /// The parts that the trace must still hold when it is called complete.
    written: FxHashSet<String>,
    processes: Snapshot<WindowRow>,
    sources: Snapshot<SourceRow>,
    known_devices: FxHashSet<u32>,
    known_sites: KnownSites,
    saved: Saved,
    pub exit: Exit,
    new_losses: Losses,
    /// One more than the latest whole step.
    next_step: u32,
    /// The size of the largest group that the process is known to be in.
    world_size: Option<u32>,
    has_open_collective: bool,
    /// When each of the latest steps' collectives ended.
    pub meetings: Anchors,
    /// When each of the latest steps began.
    pub starts: Anchors,
    lost: u64,
    bytes: u64,
    free_bytes: Option<u64>,
    /// The first write that failed. The trace lacks rows from then on, so it is never complete.
    failure: Option<(PathBuf, io::ErrorKind)>,
}

impl Writer {
    /// Makes an incomplete trace with no ranks. [`Self::for_rank`] adds them.
    pub fn create_folder(trace: &Path) -> Result<(), Error> {
        let path = trace.to_owned();
        let folder = Folder::create(trace, 0o755).map_err(|cause| match cause.kind() {
            io::ErrorKind::AlreadyExists => Error::Exists(path),
            _ => Error::Create { path, cause },
        })?;
        // Or the next try would be told that the output exists.
        (Manifest::new(false).write_in(&folder)).inspect_err(|_| folder.remove_all())
    }

    /// Writes a rank that `trace` lacks so far. It ends with [`Self::finish_rank`].
    pub fn for_rank(trace: &Path, process: Process) -> Result<Self, Error> {
        let trace = Arc::new(Folder::for_writing(trace)?);
        Self::for_attempt(trace, process, Attempt::default())
    }

    /// As [`Self::for_rank`], in a trace that others write too.
    pub fn for_attempt(
        trace: Arc<Folder>,
        process: Process,
        attempt: Attempt,
    ) -> Result<Self, Error> {
        check_place(process.rank, &attempt)?;
        Ok(Self {
            free_bytes: trace.free_bytes(),
            trace,
            known_devices: attempt.devices.iter().copied().collect(),
            shared: Shared {
                process,
                attempt,
                is_aside: false,
                step_shift: 0,
                names: Names::default(),
                thread_ids: Vec::new(),
            },
            tables: Tables::default(),
            metrics: Metrics::default(),
            drafts: Vec::new(),
            is_drafting: false,
            retention: Retention::default(),
            written: FxHashSet::default(),
            processes: Snapshot::default(),
            sources: Snapshot::default(),
            known_sites: KnownSites::default(),
            saved: Saved::default(),
            exit: Exit::default(),
            new_losses: Losses::default(),
            next_step: 0,
            world_size: None,
            has_open_collective: false,
            meetings: Anchors::default(),
            starts: Anchors::default(),
            lost: 0,
            bytes: 0,
            failure: None,
        })
    }

    /// For a process that may turn out to be a rank. [`Self::move_to`] then makes it one.
    pub fn aside(trace: Arc<Folder>, process: Process, tag: String) -> Result<Self, Error> {
        let attempt = Attempt {
            tag,
            ..Attempt::default()
        };
        let mut writer = Self::for_attempt(trace, process, attempt)?;
        writer.shared.is_aside = true;
        Ok(writer)
    }

    pub fn is_aside(&self) -> bool {
        self.shared.is_aside
    }

    /// Notes that the process is one of this many.
    pub fn in_group_of(&mut self, size: u32) {
        self.world_size = self.world_size.max(Some(size));
    }

    /// Makes each row's `Tid` an index into `ids`, for thread ids that take more than 32 bits.
    pub fn thread_ids(&mut self, ids: Vec<i64>) {
        self.shared.thread_ids = ids;
    }

    /// Adds a device, unless it is known already.
    pub fn device(&mut self, device: Device) {
        if self.known_devices.len() >= MAX_DEVICES {
            self.lost(Loss::QueueFull, 1);
        } else if self.known_devices.insert(device.id) {
            self.tables.devices.push(device, &self.shared);
        }
    }

    pub fn inflation(&mut self, row: InflationRow) {
        self.tables.inflation.push(row, &self.shared);
    }

    /// From now on, drops the oldest parts beyond either limit.
    pub fn keep(&mut self, duration: Duration, max_bytes: u64) {
        self.retention.limit(duration, max_bytes);
    }

    pub fn lost(&mut self, loss: Loss, count: u64) {
        self.new_losses.add(loss, count);
        self.lost = self.lost.saturating_add(count);
    }

    pub fn progress(&self) -> Progress {
        let pending = self.tables.all().map(Growing::pending_bytes);
        Progress {
            ops: self.tables.ops.row_count(),
            calls: self.tables.calls.row_count(),
            kernels: self.tables.kernels.row_count(),
            steps: self.tables.steps.row_count(),
            measured_launches: self.metrics.launches.row_count(),
            lost: self.lost,
            bytes: self.bytes + self.processes.bytes + self.sources.bytes,
            pending_bytes: pending.sum::<usize>() as u64,
        }
    }

    /// What was left of the disk after the last roll.
    pub fn free_bytes(&self) -> Option<u64> {
        self.free_bytes
    }

    pub fn is_full(&self) -> bool {
        self.tables.all().map(Growing::part_bytes).sum::<usize>() >= FULL_BYTES
    }

    /// Puts the rows so far on disk, where readers see them.
    ///
    /// Every table is tried even if one fails, so that no rows pile up in memory.
    pub fn roll(&mut self, coverage: &Coverage) -> Result<(), Error> {
        self.roll_and_draft(coverage, |_| {})
    }

    /// As [`Self::roll`]. The rows that `draft` gives are [held](crate::held) until the next roll.
    pub fn roll_and_draft(
        &mut self,
        coverage: &Coverage,
        draft: impl FnOnce(&mut Self),
    ) -> Result<(), Error> {
        let replaced = self.shared.names.take_replaced();
        self.lost(Loss::NameReplaced, replaced);
        self.store_losses();
        let mut error = self.describe(coverage).err();
        // A part voids its draft, so the next is ready to be written at once.
        let drafts = self.encode_drafts(draft);
        self.drafts.resize_with(drafts.len(), || None);
        let (trace, shared) = (&self.trace, &self.shared);
        for ((table, draft), kept) in self.tables.all_mut().zip(drafts).zip(&mut self.drafts) {
            let write = || {
                if let Some(part) = table.take_part(shared) {
                    let part = part.write(trace)?;
                    self.bytes += part.bytes;
                    self.written.insert(part.path.clone());
                    // What hangs is news, however long ago it began.
                    if !(self.has_open_collective
                        && part.path.starts_with(Table::Collectives.name()))
                    {
                        self.retention.add(part);
                    }
                }
                let draft = draft.map(|it| Draft::write(trace, &it.path, it.bytes(trace)?));
                let old = mem::replace(kept, draft.transpose()?);
                old.map_or(Ok(()), |old| old.give_way_to(kept.as_ref(), trace))
            };
            error = error.or(write().err());
        }
        self.free_bytes = trace.free_bytes();
        let error = error.or(self.drop_old_parts(coverage).err());
        self.note_failure(error.as_ref());
        error.map_or(Ok(()), Err)
    }

    fn note_failure(&mut self, error: Option<&Error>) {
        if let Some(Error::Write { path, cause }) = error {
            self.failure.get_or_insert((path.clone(), cause.kind()));
        }
    }

    fn store_losses(&mut self) {
        for loss in mem::take(&mut self.new_losses).iter() {
            self.tables.losses.push(loss, &self.shared);
        }
    }

    fn encode_drafts(&mut self, draft: impl FnOnce(&mut Self)) -> Vec<Option<Encoded>> {
        let successors = self.tables.successors();
        let tables = mem::replace(&mut self.tables, successors);
        let lost = self.lost;
        self.is_drafting = true;
        draft(self);
        self.store_losses();
        (self.is_drafting, self.lost) = (false, lost);
        let mut drafted = mem::replace(&mut self.tables, tables);
        let parts = drafted.all_mut().map(|it| it.take_part(&self.shared));
        parts.collect()
    }

    fn window(&self, coverage: &Coverage) -> WindowRow {
        WindowRow {
            start_ns: coverage.start_ns(),
            end_ns: coverage.end_ns(),
            world_size: self.world_size,
            exit: self.exit,
        }
    }

    /// Writes what the trace covers.
    fn describe(&mut self, coverage: &Coverage) -> Result<(), Error> {
        let (window, sources) = self.retention.clip(self.window(coverage), coverage.rows());
        let (trace, shared) = (&self.trace, &self.shared);
        let processes = self.processes.set(vec![window], trace, shared);
        processes.and(self.sources.set(sources, trace, shared))
    }

    fn drop_old_parts(&mut self, coverage: &Coverage) -> Result<(), Error> {
        let old = self
            .retention
            .take_old(self.progress().bytes + self.saved.bytes());
        if old.is_empty() {
            return Ok(());
        }
        // The trace stops claiming the rows before it loses them.
        let mut result = self.describe(coverage);
        for part in old {
            self.bytes -= part.bytes;
            self.written.remove(&part.path);
            result = result.and(self.trace.remove(&part.path));
        }
        result
    }

    /// Writes the last rows, and leaves the trace incomplete.
    pub fn finish_rank(&mut self, coverage: &Coverage) -> Result<Progress, Error> {
        self.roll(coverage)?;
        if let Some((path, kind)) = self.failure.clone() {
            let cause = kind.into();
            return Err(Error::Write { path, cause });
        }
        for path in &self.written {
            (self.trace.file(path)).map_err(|cause| self.trace.cannot_write(path, cause))?;
        }
        for table in self.tables.all() {
            self.bytes += table.seal(&self.trace, &self.shared)?;
        }
        Ok(self.progress())
    }

    /// For the process that takes this one's place. Rows after the last step have a number too.
    pub fn next_attempt(&self) -> Attempt {
        let attempt = &self.shared.attempt;
        Attempt {
            number: attempt.number + 1,
            first_step: self.shared.first_step() + i64::from(self.next_step) + 1,
            devices: self.known_devices.iter().copied().collect(),
            tag: attempt.tag.clone(),
        }
    }

    /// Removes this writer's parts.
    pub fn discard(self) {
        // The caller is already reporting why there is no capture, which matters more.
        for draft in self.drafts.into_iter().flatten() {
            let _ = draft.give_way_to(None, &self.trace);
        }
        let prefix = self.shared.attempt.prefix();
        for folder in Table::ALL.map(|table| rank_folder(table, &self.shared)) {
            let names = self.trace.names(&folder);
            for name in names.iter().filter(|it| it.starts_with(&prefix)) {
                let _ = self.trace.remove(&format!("{folder}/{name}"));
            }
            self.trace.remove_if_empty(&folder);
        }
    }
}

fn check_place(rank: i32, attempt: &Attempt) -> Result<(), Error> {
    let (max, most) = (ids::MAX_RANK, ids::MAX_ATTEMPTS);
    match rank {
        _ if attempt.number >= most => Err(Error::Attempts { rank, most }),
        0..=ids::MAX_RANK => Ok(()),
        _ => Err(Error::Rank { rank, max }),
    }
}

impl NamedSink for Writer {
    fn names(&mut self) -> &mut Names {
        &mut self.shared.names
    }

    fn site(&mut self, site: Site) -> Option<SiteId> {
        self.intern(site)
    }

    fn site_dropped(&mut self) {
        self.lost(Loss::SiteDropped, 1);
    }
}

impl Sink for Writer {
    fn op(&mut self, row: OpRow) {
        self.tables.ops.push(row, &self.shared);
    }

    fn call(&mut self, row: CallRow) {
        self.tables.calls.push(row, &self.shared);
    }

    fn kernel(&mut self, row: KernelRow) {
        self.tables.kernels.push(row, &self.shared);
    }

    fn copy(&mut self, row: CopyRow) {
        self.tables.copies.push(row, &self.shared);
    }

    fn memory(&mut self, row: MemoryRow) {
        self.tables.memory.push(row, &self.shared);
    }

    fn system(&mut self, SystemRow { step, event }: SystemRow) {
        match event {
            SystemEvent::State(state) => self.tables.states.push(state, &self.shared),
            SystemEvent::Stall(stall) => self.tables.stalls.push(stall, &self.shared),
            SystemEvent::Stay(stay) => self.tables.stays.push(stay, &self.shared),
            SystemEvent::Sample(sample) => self.tables.samples.push((sample, step), &self.shared),
            SystemEvent::Counter(counter) => self.tables.counters.push(counter, &self.shared),
        }
    }

    fn collective(&mut self, row: CollectiveRow) {
        self.world_size = self.world_size.max(row.detail.group_size);
        self.has_open_collective |= row.status == Status::Open && !self.is_drafting;
        if let Some((step, dur_ns)) = row.step.zip(row.dur_ns)
            && row.backend != Backend::C10d
            && !row.detail.operation.is_point_to_point()
            && !self.is_drafting
        {
            self.meetings.note(step, row.start_ns + dur_ns);
        }
        // One whose end has only not been heard of yet would pass for a hang.
        if !self.is_drafting || row.dur_ns.is_some() {
            self.tables.collectives.push(row, &self.shared);
        }
    }

    fn step(&mut self, row: StepRow) {
        if !self.is_drafting {
            self.next_step = self.next_step.max(row.step.saturating_add(1));
            self.starts.note(row.step, row.start_ns);
            if self.retention.max_bytes().is_some() {
                self.saved.note(row);
            }
        }
        if self.shared.step(Some(row.step)).is_some() {
            self.tables.steps.push(row, &self.shared);
        }
    }
}
