//! Turns rows into Arrow columns, in the order of their table's schema.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanArray, DictionaryArray, Int32Array, Int64Array, StringArray, UInt32Array,
};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use rustc_hash::FxHashMap;

use super::ids::IdSpace;
use crate::Table;
use crate::event::{Device, Execution, NameId};
use crate::losses::Loss;
use crate::names::Names;
use crate::rows::{
    Attribution, CallRow, CopyRow, KernelRow, Label, OpRow, Process, Serial, SourceRow, StepRow,
};

/// What all the rows of a writer have in common.
pub struct Shared {
    pub process: Process,
    pub names: Names,
}

pub trait Row: Sized {
    const TABLE: Table;

    /// `written` rows of the table came before these.
    fn columns(rows: &[Self], written: u64, shared: &Shared) -> Vec<ArrayRef>;
}

impl Row for OpRow {
    const TABLE: Table = Table::Ops;

    fn columns(rows: &[Self], _: u64, shared: &Shared) -> Vec<ArrayRef> {
        let id = |serial| IdSpace::Ops.id(shared.process.rank, serial);
        vec![
            ints(rows, |row| id(row.serial)),
            optional_ints(rows, |row| row.parent.map(id)),
            labels(rows, |row| row.kind),
            names(rows, &shared.names, |row| row.name),
            ints(rows, |_| shared.process.pid),
            ints(rows, |row| row.tid.0),
            optional_ints(rows, |row| row.step),
            ints(rows, |row| row.start_ns),
            optional_ints(rows, |row| row.dur_ns),
            labels(rows, |row| row.status),
        ]
    }
}

impl Row for CallRow {
    const TABLE: Table = Table::RuntimeCalls;

    fn columns(rows: &[Self], _: u64, shared: &Shared) -> Vec<ArrayRef> {
        let rank = shared.process.rank;
        vec![
            ints(rows, |row| IdSpace::Calls.id(rank, row.serial)),
            optional_ints(rows, |row| row.op.map(|op| IdSpace::Ops.id(rank, op))),
            names(rows, &shared.names, |row| row.name),
            labels(rows, |row| row.class),
            optional_ints(rows, |row| row.correlation_id),
            ints(rows, |_| shared.process.pid),
            ints(rows, |row| row.tid.0),
            optional_ints(rows, |row| row.step),
            ints(rows, |row| row.start_ns),
            optional_ints(rows, |row| row.dur_ns),
        ]
    }
}

impl Row for KernelRow {
    const TABLE: Table = Table::Kernels;

    fn columns(rows: &[Self], written: u64, shared: &Shared) -> Vec<ArrayRef> {
        let ids = new_ids(IdSpace::Kernels, shared, written, rows.len());
        let names = names(rows, &shared.names, |row| row.kernel.name);
        let mut columns = device_work(rows, shared, ids, names, |row| {
            (&row.attribution, &row.kernel.execution)
        });
        columns.extend((0..3).map(|axis| ints(rows, |row| row.kernel.grid[axis])));
        columns.extend((0..3).map(|axis| ints(rows, |row| row.kernel.block[axis])));
        columns.push(ints(rows, |row| row.kernel.registers));
        columns.push(ints(rows, |row| row.kernel.shared_memory));
        columns
    }
}

impl Row for CopyRow {
    const TABLE: Table = Table::Copies;

    fn columns(rows: &[Self], written: u64, shared: &Shared) -> Vec<ArrayRef> {
        let ids = new_ids(IdSpace::Copies, shared, written, rows.len());
        let kinds = labels(rows, |row| row.transfer.kind);
        let mut columns = device_work(rows, shared, ids, kinds, |row| {
            (&row.attribution, &row.transfer.execution)
        });
        columns.push(optional_ints(rows, |row| signed(row.transfer.bytes)));
        columns.push(flags(rows, |row| row.transfer.pageable));
        columns
    }
}

impl Row for StepRow {
    const TABLE: Table = Table::Steps;

    fn columns(rows: &[Self], _: u64, _: &Shared) -> Vec<ArrayRef> {
        vec![
            ints(rows, |row| row.step),
            ints(rows, |row| row.start_ns),
            ints(rows, |row| row.dur_ns),
            flags(rows, |row| Some(row.probed)),
            labels(rows, |row| row.source),
            optional_ints(rows, |row| row.microbatches.and_then(signed)),
        ]
    }
}

/// The capture's window, which is all of the `processes` row that changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct WindowRow {
    pub start_ns: Option<i64>,
    pub end_ns: Option<i64>,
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
            ints(rows, |row| row.multiprocessors),
            texts(rows, |row| {
                let (major, minor) = row.compute_capability;
                Some(format!("{major}.{minor}"))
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
        ]
    }
}

impl Row for (Loss, u64) {
    const TABLE: Table = Table::Losses;

    fn columns(rows: &[Self], _: u64, _: &Shared) -> Vec<ArrayRef> {
        vec![
            texts(rows, |((source, _), _)| Some(source)),
            texts(rows, |((_, reason), _)| Some(reason)),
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
    let rank = shared.process.rank;
    let attribution = |row: &R| *parts(row).0;
    let execution = |row: &R| *parts(row).1;
    vec![
        ids,
        optional_ints(rows, |row| {
            Some(IdSpace::Calls.id(rank, attribution(row).call?))
        }),
        optional_ints(rows, |row| {
            Some(IdSpace::Ops.id(rank, attribution(row).op?))
        }),
        labels(rows, |row| attribution(row).origin),
        labels_of_work,
        ints(rows, |row| execution(row).correlation_id),
        ints(rows, |_| shared.process.pid),
        devices(rows, |row| execution(row).device),
        ints(rows, |row| execution(row).stream),
        optional_ints(rows, |row| {
            Some(execution(row).graph_id).filter(|&id| id != 0)
        }),
        optional_ints(rows, |row| attribution(row).step),
        ints(rows, |row| execution(row).start_ns),
        ints(rows, |row| execution(row).end_ns - execution(row).start_ns),
    ]
}

/// Ids for rows that nothing refers to, and that so have no serial of their own.
fn new_ids(space: IdSpace, shared: &Shared, written: u64, count: usize) -> ArrayRef {
    let serials = (written..written + count as u64).map(|n| Serial::MIN.saturating_add(n));
    let ids = serials.map(|serial| space.id(shared.process.rank, serial));
    Arc::new(Int64Array::from_iter_values(ids))
}

fn signed(value: u64) -> Option<i64> {
    value.try_into().ok()
}

fn ints<R, T: Into<i64>>(rows: &[R], value: impl Fn(&R) -> T) -> ArrayRef {
    let values: Vec<i64> = rows.iter().map(|row| value(row).into()).collect();
    Arc::new(Int64Array::from(values))
}

fn optional_ints<R, T: Into<i64>>(rows: &[R], value: impl Fn(&R) -> Option<T>) -> ArrayRef {
    let values: Vec<i64> = rows
        .iter()
        .map(|row| value(row).map_or(0, T::into))
        .collect();
    let valid = BooleanBuffer::collect_bool(rows.len(), |index| value(&rows[index]).is_some());
    let nulls = Some(NullBuffer::new(valid)).filter(|nulls| nulls.null_count() > 0);
    Arc::new(Int64Array::new(values.into(), nulls))
}

fn devices<R>(rows: &[R], id: impl Fn(&R) -> u32) -> ArrayRef {
    Arc::new(Int32Array::from_iter_values(
        rows.iter().map(|row| id(row) as i32),
    ))
}

fn flags<R>(rows: &[R], value: impl Fn(&R) -> Option<bool>) -> ArrayRef {
    Arc::new(rows.iter().map(value).collect::<BooleanArray>())
}

fn texts<'a, R, T: AsRef<str>>(rows: &'a [R], value: impl Fn(&'a R) -> Option<T>) -> ArrayRef {
    Arc::new(rows.iter().map(value).collect::<StringArray>())
}

fn labels<R, L: Label>(rows: &[R], value: impl Fn(&R) -> L) -> ArrayRef {
    let keys = rows.iter().map(|row| value(row).index() as u32);
    dictionary(keys.collect(), L::TEXTS)
}

fn names<R>(rows: &[R], names: &Names, name: impl Fn(&R) -> NameId) -> ArrayRef {
    let mut known = FxHashMap::default();
    let mut texts = Vec::new();
    let keys = rows.iter().map(|row| {
        *known.entry(name(row)).or_insert_with_key(|&id| {
            texts.push(names.get(id));
            texts.len() as u32 - 1
        })
    });
    dictionary(keys.collect(), &texts)
}

fn dictionary(keys: Vec<u32>, texts: &[&str]) -> ArrayRef {
    let texts = Arc::new(StringArray::from_iter_values(texts));
    Arc::new(DictionaryArray::new(UInt32Array::from(keys), texts))
}
