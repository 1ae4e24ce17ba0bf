//! Turns rows into Arrow columns, in the order of their table's schema.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array, Int64Array};

use super::arrays::{
    devices, flags, floats, ints, known, labels, names, optional_ints, shared_texts, signed, texts,
};
use super::attempt::Attempt;
use super::ids::{self, IdSpace};
use crate::Table;
use crate::event::{Device, Execution, Tid};
use crate::exit::Exit;
use crate::losses::Loss;
use crate::names::Names;
use crate::rows::{
    Attribution, CallRow, CopyRow, InflationRow, KernelRow, Label, MemoryRow, OpRow, Process,
    Serial, SourceRow, StepRow,
};
use crate::sites::SiteId;

/// What all the rows of a writer have in common.
pub struct Shared {
    pub process: Process,
    pub attempt: Attempt,
    /// Set while the process is not known to be a rank.
    pub is_aside: bool,
    /// What makes its count of steps that of the other ranks.
    pub step_shift: i64,
    pub names: Names,
    /// The id to store for each `Tid`. Empty if they are stored as they are.
    pub thread_ids: Vec<i64>,
}

impl Shared {
    /// What tells its ids from those of every other writer.
    pub fn owner(&self) -> (i32, u32) {
        (self.process.rank, self.attempt.number)
    }

    pub fn first_step(&self) -> i64 {
        self.attempt.first_step + self.step_shift
    }

    pub fn step(&self, step: Option<u32>) -> Option<i64> {
        Some(self.first_step() + i64::from(step?)).filter(|&it| it >= 0)
    }

    pub fn site_id(&self, site: Option<SiteId>) -> Option<i64> {
        Some(ids::of_site(self.owner(), site?))
    }

    pub fn thread_id(&self, Tid(tid): Tid) -> i64 {
        let given = self.thread_ids.get(tid as usize);
        given.copied().unwrap_or(tid.into())
    }
}

pub trait Row: Sized {
    const TABLE: Table;
    /// About how much memory one takes.
    const BYTES: usize = size_of::<Self>();

    /// In a table that grows with time: the trace is whole after this, even without the row.
    fn time_ns(&self) -> i64 {
        0
    }

    /// `written` rows of the table came before these.
    fn columns(rows: &[Self], written: u64, shared: &Shared) -> Vec<ArrayRef>;
}

impl Row for OpRow {
    const TABLE: Table = Table::Ops;

    fn time_ns(&self) -> i64 {
        self.start_ns
    }

    fn columns(rows: &[Self], _: u64, shared: &Shared) -> Vec<ArrayRef> {
        let id = |serial| IdSpace::Ops.id(shared.owner(), serial);
        vec![
            ints(rows, |row| id(row.serial)),
            optional_ints(rows, |row| row.parent.map(id)),
            labels(rows, |row| row.kind),
            names(rows, &shared.names, |row| row.name),
            ints(rows, |_| shared.process.pid),
            ints(rows, |row| shared.thread_id(row.tid)),
            optional_ints(rows, |row| shared.step(row.step)),
            ints(rows, |row| row.start_ns),
            optional_ints(rows, |row| row.dur_ns),
            labels(rows, |row| row.status),
            shared_texts(rows, |row| row.inputs.as_ref()?.shapes.as_deref()),
            shared_texts(rows, |row| row.inputs.as_ref()?.dtypes.as_deref()),
            optional_ints(rows, |row| row.inputs.as_ref()?.flops),
            optional_ints(rows, |row| shared.site_id(row.provenance.site)),
            optional_ints(rows, |row| row.provenance.forward.map(id)),
            flags(rows, |row| row.provenance.is_backward.then_some(true)),
            shared_texts(rows, |row| row.inputs.as_ref()?.values.as_deref()),
        ]
    }
}

impl Row for CallRow {
    const TABLE: Table = Table::RuntimeCalls;

    fn time_ns(&self) -> i64 {
        self.start_ns
    }

    fn columns(rows: &[Self], _: u64, shared: &Shared) -> Vec<ArrayRef> {
        let owner = shared.owner();
        vec![
            ints(rows, |row| IdSpace::Calls.id(owner, row.serial)),
            optional_ints(rows, |row| row.op.map(|op| IdSpace::Ops.id(owner, op))),
            names(rows, &shared.names, |row| row.name),
            labels(rows, |row| row.class),
            optional_ints(rows, |row| row.correlation_id),
            ints(rows, |_| shared.process.pid),
            ints(rows, |row| shared.thread_id(row.tid)),
            optional_ints(rows, |row| shared.step(row.step)),
            ints(rows, |row| row.start_ns),
            optional_ints(rows, |row| row.dur_ns),
        ]
    }
}

impl Row for KernelRow {
    const TABLE: Table = Table::Kernels;

    fn time_ns(&self) -> i64 {
        self.kernel.execution.end_ns
    }

    fn columns(rows: &[Self], written: u64, shared: &Shared) -> Vec<ArrayRef> {
        let ids = new_ids(IdSpace::Kernels, shared, written, rows.len());
        let names = names(rows, &shared.names, |row| row.kernel.name);
        let mut columns = device_work(rows, shared, ids, names, |row| {
            (&row.attribution, &row.kernel.execution)
        });
        columns.extend((0..3).map(|axis| optional_ints(rows, |row| known(row.kernel.grid[axis]))));
        columns.extend((0..3).map(|axis| optional_ints(rows, |row| known(row.kernel.block[axis]))));
        columns.push(optional_ints(rows, |row| known(row.kernel.registers)));
        columns.push(optional_ints(rows, |row| known(row.kernel.shared_memory)));
        columns.push(shared_texts(rows, |row| {
            Some(shared.names.get(row.op_name?))
        }));
        columns.push(flags(rows, |row| row.op_name.map(|_| row.op_inferred)));
        columns.extend(graph_node(rows, shared, |row| {
            (&row.attribution, &row.kernel.execution)
        }));
        columns
    }
}

impl Row for CopyRow {
    const TABLE: Table = Table::Copies;

    fn time_ns(&self) -> i64 {
        self.transfer.execution.end_ns
    }

    fn columns(rows: &[Self], written: u64, shared: &Shared) -> Vec<ArrayRef> {
        let ids = new_ids(IdSpace::Copies, shared, written, rows.len());
        let kinds = labels(rows, |row| row.transfer.kind);
        let mut columns = device_work(rows, shared, ids, kinds, |row| {
            (&row.attribution, &row.transfer.execution)
        });
        columns.push(optional_ints(rows, |row| signed(row.transfer.bytes)));
        columns.push(flags(rows, |row| row.transfer.pageable));
        columns.extend(graph_node(rows, shared, |row| {
            (&row.attribution, &row.transfer.execution)
        }));
        columns
    }
}

impl Row for StepRow {
    const TABLE: Table = Table::Steps;

    fn time_ns(&self) -> i64 {
        self.start_ns
    }

    fn columns(rows: &[Self], _: u64, shared: &Shared) -> Vec<ArrayRef> {
        vec![
            optional_ints(rows, |row| shared.step(Some(row.step))),
            ints(rows, |row| row.start_ns),
            ints(rows, |row| row.dur_ns),
            flags(rows, |row| Some(row.probed)),
            labels(rows, |row| row.source),
            optional_ints(rows, |row| row.microbatches.and_then(signed)),
            optional_ints(rows, |row| Some(shared.thread_id(row.tid?))),
            texts(rows, |row| row.phase.map(Label::text)),
        ]
    }
}

impl Row for MemoryRow {
    const TABLE: Table = Table::Memory;

    fn time_ns(&self) -> i64 {
        self.allocation.time_ns
    }

    fn columns(rows: &[Self], _: u64, shared: &Shared) -> Vec<ArrayRef> {
        let id = |serial| IdSpace::Ops.id(shared.owner(), serial);
        let devices = rows.iter().map(|row| Some(row.allocation.device? as i32));
        vec![
            optional_ints(rows, |row| row.op.map(id)),
            Arc::new(devices.collect::<Int32Array>()),
            optional_ints(rows, |row| shared.step(row.step)),
            ints(rows, |row| row.allocation.time_ns),
            optional_ints(rows, |row| {
                (row.allocation.address != u64::MAX).then_some(row.allocation.address as i64)
            }),
            ints(rows, |row| row.allocation.bytes),
            optional_ints(rows, |row| row.allocation.allocated_bytes.and_then(signed)),
            optional_ints(rows, |row| row.allocation.reserved_bytes.and_then(signed)),
            optional_ints(rows, |row| shared.site_id(row.allocation.site)),
        ]
    }
}

impl Row for InflationRow {
    const TABLE: Table = Table::Inflation;

    fn columns(rows: &[Self], _: u64, _: &Shared) -> Vec<ArrayRef> {
        vec![
            texts(rows, |row| Some(row.part)),
            ints(rows, |row| signed(row.steps).unwrap_or(i64::MAX)),
            optional_ints(rows, |row| row.step_ns),
            floats(rows, |row| row.share),
            floats(rows, |row| Some(row.interval?.0)),
            floats(rows, |row| Some(row.interval?.1)),
            texts(rows, |row| row.note.as_ref()),
        ]
    }
}

/// What changes of the `processes` row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct WindowRow {
    pub start_ns: Option<i64>,
    pub end_ns: Option<i64>,
    pub world_size: Option<u32>,
    pub exit: Exit,
}

impl Row for WindowRow {
    const TABLE: Table = Table::Processes;

    fn columns(rows: &[Self], _: u64, shared: &Shared) -> Vec<ArrayRef> {
        vec![
            ints(rows, |_| shared.process.pid),
            texts(rows, |_| Some(&shared.process.host)),
            texts(rows, |_| Some(&shared.process.command)),
            optional_ints(rows, |row| row.start_ns),
            optional_ints(rows, |row| row.end_ns),
            texts(rows, |_| Some(shared.process.tool)),
            texts(rows, |_| Some(shared.process.level)),
            optional_ints(rows, |row| row.world_size),
            optional_ints(rows, |row| row.exit.code),
            optional_ints(rows, |row| row.exit.signal),
            texts(rows, |row| row.exit.out_of_memory.map(Label::text)),
            optional_ints(rows, |row| row.exit.failed_bytes),
            optional_ints(rows, |row| shared.site_id(row.exit.site)),
        ]
    }
}

impl Row for Device {
    const TABLE: Table = Table::Devices;

    fn columns(rows: &[Self], _: u64, _: &Shared) -> Vec<ArrayRef> {
        vec![
            devices(rows, |row| row.id),
            texts(rows, |row| Some(&row.name)),
            optional_ints(rows, |row| signed(row.memory_bytes)),
            optional_ints(rows, |row| known(row.multiprocessors)),
            texts(rows, |row| {
                let (major, minor) = row.compute_capability;
                Some(format!("{}.{minor}", known(major)?))
            }),
        ]
    }
}

impl Row for SourceRow {
    const TABLE: Table = Table::Sources;

    fn columns(rows: &[Self], _: u64, _: &Shared) -> Vec<ArrayRef> {
        vec![
            texts(rows, |row| Some(row.source)),
            optional_ints(rows, |row| row.start_ns),
            optional_ints(rows, |row| row.end_ns),
            texts(rows, |row| row.note.as_ref()),
            texts(rows, |row| Some(row.tier?.name())),
        ]
    }
}

impl Row for (Loss, u64) {
    const TABLE: Table = Table::Losses;

    fn columns(rows: &[Self], _: u64, _: &Shared) -> Vec<ArrayRef> {
        vec![
            texts(rows, |(loss, _)| Some(loss.describe().source)),
            texts(rows, |(loss, _)| Some(loss.describe().reason)),
            ints(rows, |&(_, count)| signed(count).unwrap_or(i64::MAX)),
        ]
    }
}

/// The columns that kernels and copies share.
fn device_work<R>(
    rows: &[R],
    shared: &Shared,
    ids: ArrayRef,
    labels_of_work: ArrayRef,
    parts: impl Fn(&R) -> (&Attribution, &Execution),
) -> Vec<ArrayRef> {
    let owner = shared.owner();
    let attribution = |row: &R| *parts(row).0;
    let execution = |row: &R| *parts(row).1;
    vec![
        ids,
        optional_ints(rows, |row| {
            Some(IdSpace::Calls.id(owner, attribution(row).call?))
        }),
        optional_ints(rows, |row| {
            Some(IdSpace::Ops.id(owner, attribution(row).op?))
        }),
        labels(rows, |row| attribution(row).origin),
        labels_of_work,
        optional_ints(rows, |row| {
            Some(execution(row).correlation_id)
                .filter(|&id| id != 0 || attribution(row).call.is_some())
        }),
        ints(rows, |_| shared.process.pid),
        devices(rows, |row| execution(row).device),
        ints(rows, |row| execution(row).stream),
        optional_ints(rows, |row| {
            Some(execution(row).graph_id).filter(|&id| id != 0)
        }),
        optional_ints(rows, |row| shared.step(attribution(row).step)),
        ints(rows, |row| execution(row).start_ns),
        ints(rows, |row| execution(row).end_ns - execution(row).start_ns),
    ]
}

fn graph_node<R>(
    rows: &[R],
    shared: &Shared,
    parts: impl Fn(&R) -> (&Attribution, &Execution),
) -> [ArrayRef; 2] {
    [
        optional_ints(rows, |row| {
            signed(parts(row).1.node.id).filter(|&id| id != 0)
        }),
        optional_ints(rows, |row| {
            Some(IdSpace::Ops.id(shared.owner(), parts(row).0.graph_op?))
        }),
    ]
}

/// Ids for rows that nothing refers to, and that so have no serial of their own.
fn new_ids(space: IdSpace, shared: &Shared, written: u64, count: usize) -> ArrayRef {
    let serials = (written..written + count as u64).map(|n| Serial::MIN.saturating_add(n));
    let ids = serials.map(|serial| space.id(shared.owner(), serial));
    Arc::new(Int64Array::from_iter_values(ids))
}
