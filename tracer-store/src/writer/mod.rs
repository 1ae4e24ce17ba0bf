//! Stores rows as a trace. It knows nothing of where they come from.

mod arrays;
mod attempt;
mod collectives;
mod columns;
mod encoding;
mod ids;
mod parts;
mod retention;
mod system;

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io, mem};

use rustc_hash::FxHashSet;

pub use self::attempt::Attempt;
use self::columns::{Shared, WindowRow};
pub(crate) use self::parts::ROW_BYTES;
use self::parts::{Parts, Snapshot};
use self::retention::Retention;
use self::system::SampleRow;
use crate::collectives::CollectiveRow;
use crate::coverage::Coverage;
use crate::event::Device;
use crate::losses::{self, Loss, Losses};
use crate::names::Names;
use crate::rows::{
    CallRow, CopyRow, InflationRow, KernelRow, MemoryRow, OpRow, Process, Sink, SourceRow, StepRow,
    SystemRow,
};
use crate::system::{Counter, Stall, SystemEvent, ThreadState};
use crate::{Error, Manifest, Table};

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
    trace: PathBuf,
    shared: Shared,
    ops: Parts<OpRow>,
    calls: Parts<CallRow>,
    kernels: Parts<KernelRow>,
    copies: Parts<CopyRow>,
    steps: Parts<StepRow>,
    memory: Parts<MemoryRow>,
    collectives: Parts<CollectiveRow>,
    states: Parts<ThreadState>,
    stalls: Parts<Stall>,
    samples: Parts<SampleRow>,
    counters: Parts<Counter>,
    inflation: Parts<InflationRow>,
    retention: Retention,
    devices: Parts<Device>,
    losses: Parts<(Loss, u64)>,
    processes: Snapshot<WindowRow>,
    sources: Snapshot<SourceRow>,
    known_devices: FxHashSet<u32>,
    new_losses: Losses,
    /// One more than the latest whole step.
    next_step: u32,
    lost: u64,
    bytes: u64,
    /// The first write that failed. The trace lacks rows from then on, so it is never complete.
    failure: Option<(PathBuf, io::ErrorKind)>,
}

impl Writer {
    /// Makes the folder `trace`, which must not exist, and an incomplete trace in it.
    pub fn create(trace: &Path, process: Process) -> Result<Self, Error> {
        let writer = Self::for_rank(trace, process)?;
        Self::create_folder(trace)?;
        Ok(writer)
    }

    /// Makes an incomplete trace with no ranks. [`Self::for_rank`] adds them.
    pub fn create_folder(trace: &Path) -> Result<(), Error> {
        let path = trace.to_owned();
        fs::create_dir(trace).map_err(|cause| match cause.kind() {
            io::ErrorKind::AlreadyExists => Error::Exists(path),
            _ => Error::Create { path, cause },
        })?;
        Manifest::new(false).write(trace).inspect_err(|_| {
            // Or the next try would be told that the output exists.
            let _ = fs::remove_dir(trace);
        })
    }

    /// Writes a rank that `trace` lacks so far. It ends with [`Self::finish_rank`].
    pub fn for_rank(trace: &Path, process: Process) -> Result<Self, Error> {
        Self::for_attempt(trace, process, Attempt::default())
    }

    /// As [`Self::for_rank`], in a trace that others write too.
    pub fn for_attempt(trace: &Path, process: Process, attempt: Attempt) -> Result<Self, Error> {
        if attempt.number >= ids::MAX_ATTEMPTS {
            let (rank, most) = (process.rank, ids::MAX_ATTEMPTS);
            return Err(Error::Attempts { rank, most });
        }
        if !(0..=ids::MAX_RANK).contains(&process.rank) {
            return Err(Error::Rank {
                rank: process.rank,
                max: ids::MAX_RANK,
            });
        }
        Ok(Self {
            trace: trace.to_owned(),
            known_devices: attempt.devices.iter().copied().collect(),
            shared: Shared {
                process,
                attempt,
                names: Names::default(),
                thread_ids: Vec::new(),
            },
            ops: Parts::default(),
            calls: Parts::default(),
            kernels: Parts::default(),
            copies: Parts::default(),
            steps: Parts::default(),
            memory: Parts::default(),
            collectives: Parts::default(),
            states: Parts::default(),
            stalls: Parts::default(),
            samples: Parts::default(),
            counters: Parts::default(),
            inflation: Parts::default(),
            retention: Retention::default(),
            devices: Parts::default(),
            losses: Parts::default(),
            processes: Snapshot::default(),
            sources: Snapshot::default(),
            new_losses: Losses::default(),
            next_step: 0,
            lost: 0,
            bytes: 0,
            failure: None,
        })
    }

    /// The table that the names in rows must come from.
    pub fn names(&mut self) -> &mut Names {
        &mut self.shared.names
    }

    /// Makes each row's `Tid` an index into `ids`, for thread ids that take more than 32 bits.
    pub fn thread_ids(&mut self, ids: Vec<i64>) {
        self.shared.thread_ids = ids;
    }

    /// Adds a device, unless it is known already.
    pub fn device(&mut self, device: Device) {
        if self.known_devices.len() >= MAX_DEVICES {
            self.lost(losses::QUEUE_FULL, 1);
        } else if self.known_devices.insert(device.id) {
            self.devices.push(device, &self.shared);
        }
    }

    pub fn inflation(&mut self, row: InflationRow) {
        self.inflation.push(row, &self.shared);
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
        let pending = [
            self.ops.pending_bytes(),
            self.calls.pending_bytes(),
            self.kernels.pending_bytes(),
            self.copies.pending_bytes(),
            self.memory.pending_bytes(),
            self.collectives.pending_bytes(),
            self.steps.pending_bytes(),
            self.states.pending_bytes(),
            self.stalls.pending_bytes(),
            self.samples.pending_bytes(),
            self.counters.pending_bytes(),
        ];
        Progress {
            ops: self.ops.row_count(),
            calls: self.calls.row_count(),
            kernels: self.kernels.row_count(),
            steps: self.steps.row_count(),
            lost: self.lost,
            bytes: self.bytes + self.processes.bytes + self.sources.bytes,
            pending_bytes: pending.iter().sum::<usize>() as u64,
        }
    }

    pub fn is_full(&self) -> bool {
        let host = self.ops.part_bytes() + self.calls.part_bytes() + self.steps.part_bytes();
        let system =
            self.states.part_bytes() + self.stalls.part_bytes() + self.samples.part_bytes();
        host + system
            + self.memory.part_bytes()
            + self.collectives.part_bytes()
            + self.kernels.part_bytes()
            + self.copies.part_bytes()
            >= FULL_BYTES
    }

    /// Puts the rows so far on disk, where readers see them.
    ///
    /// Every table is tried even if one fails, so that no rows pile up in memory.
    pub fn roll(&mut self, coverage: &Coverage) -> Result<(), Error> {
        let replaced = self.shared.names.take_replaced();
        self.lost(losses::NAME_REPLACED, replaced);
        for loss in mem::take(&mut self.new_losses).iter() {
            self.losses.push(loss, &self.shared);
        }
        let described = self.describe(coverage);
        let (trace, shared) = (&self.trace, &self.shared);
        // A row goes before those that refer to it, for the sake of a reader that comes between.
        let results = [
            self.losses.roll(trace, shared),
            self.devices.roll(trace, shared),
            self.inflation.roll(trace, shared),
            self.ops.roll(trace, shared),
            self.calls.roll(trace, shared),
            self.kernels.roll(trace, shared),
            self.copies.roll(trace, shared),
            self.memory.roll(trace, shared),
            self.collectives.roll(trace, shared),
            self.states.roll(trace, shared),
            self.stalls.roll(trace, shared),
            self.samples.roll(trace, shared),
            self.counters.roll(trace, shared),
            self.steps.roll(trace, shared),
        ];
        let mut error = described.err();
        for result in results {
            match result {
                Ok(Some(part)) => {
                    self.bytes += part.bytes;
                    self.retention.add(part);
                }
                Ok(None) => {}
                Err(cause) => error = error.or(Some(cause)),
            }
        }
        let error = error.or(self.drop_old_parts(coverage).err());
        if let Some(Error::Write { path, cause }) = &error {
            self.failure.get_or_insert((path.clone(), cause.kind()));
        }
        error.map_or(Ok(()), Err)
    }

    /// Writes what the trace covers.
    fn describe(&mut self, coverage: &Coverage) -> Result<(), Error> {
        let window = WindowRow {
            start_ns: coverage.start_ns(),
            end_ns: coverage.end_ns(),
        };
        let (window, sources) = self.retention.clip(window, coverage.rows());
        let (trace, shared) = (&self.trace, &self.shared);
        let processes = self.processes.set(vec![window], trace, shared);
        processes.and(self.sources.set(sources, trace, shared))
    }

    fn drop_old_parts(&mut self, coverage: &Coverage) -> Result<(), Error> {
        let old = self.retention.take_old(self.progress().bytes);
        if old.is_empty() {
            return Ok(());
        }
        // The trace stops claiming the rows before it loses them.
        let mut result = self.describe(coverage);
        for part in old {
            self.bytes -= part.bytes;
            result = result.and(part.remove());
        }
        result
    }

    /// Writes the last rows and, if no write has ever failed, marks the trace complete.
    pub fn finish(mut self, coverage: &Coverage) -> Result<Progress, Error> {
        let progress = self.finish_rank(coverage)?;
        Manifest::new(true).write(&self.trace)?;
        Ok(progress)
    }

    /// Writes the last rows, and leaves the trace incomplete.
    pub fn finish_rank(&mut self, coverage: &Coverage) -> Result<Progress, Error> {
        self.roll(coverage)?;
        if let Some((path, kind)) = self.failure.clone() {
            let cause = kind.into();
            return Err(Error::Write { path, cause });
        }
        let (trace, shared) = (&self.trace, &self.shared);
        self.bytes += self.losses.seal(trace, shared)?;
        self.bytes += self.devices.seal(trace, shared)?;
        self.bytes += self.ops.seal(trace, shared)?;
        self.bytes += self.calls.seal(trace, shared)?;
        self.bytes += self.kernels.seal(trace, shared)?;
        self.bytes += self.copies.seal(trace, shared)?;
        self.bytes += self.steps.seal(trace, shared)?;
        self.bytes += self.memory.seal(trace, shared)?;
        self.bytes += self.collectives.seal(trace, shared)?;
        self.bytes += self.states.seal(trace, shared)?;
        self.bytes += self.stalls.seal(trace, shared)?;
        self.bytes += self.samples.seal(trace, shared)?;
        self.bytes += self.counters.seal(trace, shared)?;
        self.bytes += self.inflation.seal(trace, shared)?;
        Ok(self.progress())
    }

    /// For the process that takes this one's place. Rows after the last step have a number too.
    pub fn next_attempt(&self) -> Attempt {
        let attempt = &self.shared.attempt;
        Attempt {
            number: attempt.number + 1,
            first_step: attempt.first_step + i64::from(self.next_step) + 1,
            devices: self.known_devices.iter().copied().collect(),
            tag: attempt.tag.clone(),
        }
    }

    /// Whether others may write the trace too.
    pub fn is_shared(&self) -> bool {
        !self.shared.attempt.tag.is_empty()
    }

    /// Removes the trace or, if it is shared, this writer's parts.
    pub fn discard(self) {
        // The caller is already reporting why there is no capture, which matters more.
        if !self.is_shared() {
            return drop(fs::remove_dir_all(&self.trace));
        }
        let (rank, prefix) = (self.shared.process.rank, self.shared.attempt.prefix());
        for table in Table::ALL {
            let folder = self.trace.join(format!("{}/rank={rank}", table.name()));
            let parts = fs::read_dir(folder).into_iter().flatten().flatten();
            for part in parts.filter(|it| it.file_name().to_string_lossy().starts_with(&prefix)) {
                let _ = fs::remove_file(part.path());
            }
        }
    }
}

impl Sink for Writer {
    fn op(&mut self, row: OpRow) {
        self.ops.push(row, &self.shared);
    }

    fn call(&mut self, row: CallRow) {
        self.calls.push(row, &self.shared);
    }

    fn kernel(&mut self, row: KernelRow) {
        self.kernels.push(row, &self.shared);
    }

    fn copy(&mut self, row: CopyRow) {
        self.copies.push(row, &self.shared);
    }

    fn memory(&mut self, row: MemoryRow) {
        self.memory.push(row, &self.shared);
    }

    fn system(&mut self, SystemRow { step, event }: SystemRow) {
        match event {
            SystemEvent::State(state) => self.states.push(state, &self.shared),
            SystemEvent::Stall(stall) => self.stalls.push(stall, &self.shared),
            SystemEvent::Sample(sample) => self.samples.push((sample, step), &self.shared),
            SystemEvent::Counter(counter) => self.counters.push(counter, &self.shared),
        }
    }

    fn collective(&mut self, row: CollectiveRow) {
        self.collectives.push(row, &self.shared);
    }

    fn step(&mut self, row: StepRow) {
        self.next_step = self.next_step.max(row.step.saturating_add(1));
        self.steps.push(row, &self.shared);
    }
}
