//! Stores rows as a trace. It knows nothing of where they come from.

mod columns;
mod encoding;
mod ids;
mod parts;

use std::path::{Path, PathBuf};
use std::{fs, io, mem};

use rustc_hash::FxHashSet;

use self::columns::{Shared, WindowRow};
use self::parts::{Parts, Snapshot};
use crate::coverage::Coverage;
use crate::event::Device;
use crate::losses::{self, Loss, Losses};
use crate::names::Names;
use crate::rows::{CallRow, CopyRow, KernelRow, OpRow, Process, Sink, SourceRow, StepRow};
use crate::{Error, Manifest};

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
    /// The size of the Parquet files so far.
    pub bytes: u64,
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
    devices: Parts<Device>,
    losses: Parts<(Loss, u64)>,
    processes: Snapshot<WindowRow>,
    sources: Snapshot<SourceRow>,
    known_devices: FxHashSet<u32>,
    new_losses: Losses,
    lost: u64,
    bytes: u64,
    /// The first write that failed. The trace lacks rows from then on, so it is never complete.
    failure: Option<(PathBuf, io::ErrorKind)>,
}

impl Writer {
    /// Makes the folder `trace`, which must not exist, and an incomplete trace in it.
    pub fn create(trace: &Path, process: Process) -> Result<Self, Error> {
        if !(0..=ids::MAX_RANK).contains(&process.rank) {
            return Err(Error::Rank {
                rank: process.rank,
                max: ids::MAX_RANK,
            });
        }
        let path = trace.to_owned();
        fs::create_dir(trace).map_err(|cause| match cause.kind() {
            io::ErrorKind::AlreadyExists => Error::Exists(path),
            _ => Error::Create { path, cause },
        })?;
        Manifest::new(false).write(trace).inspect_err(|_| {
            // Or the next try would be told that the output exists.
            let _ = fs::remove_dir(trace);
        })?;
        Ok(Self {
            trace: trace.to_owned(),
            shared: Shared {
                process,
                names: Names::default(),
            },
            ops: Parts::default(),
            calls: Parts::default(),
            kernels: Parts::default(),
            copies: Parts::default(),
            steps: Parts::default(),
            devices: Parts::default(),
            losses: Parts::default(),
            processes: Snapshot::default(),
            sources: Snapshot::default(),
            known_devices: FxHashSet::default(),
            new_losses: Losses::default(),
            lost: 0,
            bytes: 0,
            failure: None,
        })
    }

    /// The table that the names in rows must come from.
    pub fn names(&mut self) -> &mut Names {
        &mut self.shared.names
    }

    /// Adds a device, unless it is known already.
    pub fn device(&mut self, device: Device) {
        if self.known_devices.len() >= MAX_DEVICES {
            self.lost(losses::QUEUE_FULL, 1);
        } else if self.known_devices.insert(device.id) {
            self.devices.push(device, &self.shared);
        }
    }

    pub fn lost(&mut self, loss: Loss, count: u64) {
        self.new_losses.add(loss, count);
        self.lost = self.lost.saturating_add(count);
    }

    pub fn progress(&self) -> Progress {
        Progress {
            ops: self.ops.row_count(),
            calls: self.calls.row_count(),
            kernels: self.kernels.row_count(),
            steps: self.steps.row_count(),
            lost: self.lost,
            bytes: self.bytes + self.processes.bytes + self.sources.bytes,
        }
    }

    pub fn is_full(&self) -> bool {
        let host = self.ops.part_bytes() + self.calls.part_bytes() + self.steps.part_bytes();
        host + self.kernels.part_bytes() + self.copies.part_bytes() >= FULL_BYTES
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
        let window = WindowRow {
            start_ns: coverage.start_ns(),
            end_ns: coverage.end_ns(),
        };
        let (trace, shared) = (&self.trace, &self.shared);
        // A row goes before those that refer to it, for the sake of a reader that comes between.
        let results = [
            self.processes.set(vec![window], trace, shared).map(|()| 0),
            self.sources.set(coverage.rows(), trace, shared).map(|()| 0),
            self.losses.roll(trace, shared),
            self.devices.roll(trace, shared),
            self.ops.roll(trace, shared),
            self.calls.roll(trace, shared),
            self.kernels.roll(trace, shared),
            self.copies.roll(trace, shared),
            self.steps.roll(trace, shared),
        ];
        self.bytes += results.iter().flatten().sum::<u64>();
        let error = results.into_iter().find_map(Result::err);
        if let Some(Error::Write { path, cause }) = &error {
            self.failure.get_or_insert((path.clone(), cause.kind()));
        }
        error.map_or(Ok(()), Err)
    }

    /// Writes the last rows and, if no write has ever failed, marks the trace complete.
    pub fn finish(mut self, coverage: &Coverage) -> Result<Progress, Error> {
        self.roll(coverage)?;
        if let Some((path, kind)) = self.failure {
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
        Manifest::new(true).write(&self.trace)?;
        Ok(self.progress())
    }

    /// Removes the trace.
    pub fn discard(self) {
        // The caller is already reporting why there is no capture, which matters more.
        let _ = fs::remove_dir_all(&self.trace);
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

    fn step(&mut self, row: StepRow) {
        self.steps.push(row, &self.shared);
    }
}
