//! Reads the SQLite export of Nsight Systems.

mod about;
mod database;
mod names;
mod report;

use std::path::Path;

use anyhow::{Result, bail};
use rustc_hash::FxHashMap;
use tracer_store::event::{CallClass, NameId, TransferKind, UNKNOWN};
use tracer_store::losses::Loss;
use tracer_store::rows::{Origin, Status};

use self::about::{local_id, process_of};
use self::database::{Database, Row};
pub use self::report::{export, is_report};
use crate::naming;
use crate::refusal::NoTrace;
use crate::spool::{
    Activity, Arguments, Flops, Geometry, Host, NO_ID, NO_TIMES, Placement, Slot, Spool, Task,
    Thread, Work,
};

pub const MAGIC: &[u8] = b"SQLite format 3\0";

const KERNELS: &str = "CUPTI_ACTIVITY_KIND_KERNEL";
const COPIES: &str = "CUPTI_ACTIVITY_KIND_MEMCPY";
const MEMSETS: &str = "CUPTI_ACTIVITY_KIND_MEMSET";
const GRAPHS: &str = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE";
const CALLS: &str = "CUPTI_ACTIVITY_KIND_RUNTIME";
const RANGES: &str = "NVTX_EVENTS";

/// The columns that all device work begins with.
const PLACEMENT: [&str; 8] = [
    "start",
    "end",
    "globalPid",
    "correlationId",
    "deviceId",
    "streamId",
    "graphId",
    "graphNodeId",
];
/// The first column after them.
const OWN: usize = PLACEMENT.len();
/// The types of NVTX event that are ranges: pushed, started, and the same two from text files.
const RANGE_TYPES: [i64; 4] = [59, 60, 70, 71];

pub fn read(path: &Path, folder: &Path, progress: &dyn Fn(f64)) -> Result<Spool> {
    read_database(path, folder, progress).map_err(|error| match error.is::<rusqlite::Error>() {
        true => error.context("its database is damaged or cut short (run `nsys export` again)"),
        false => error,
    })
}

fn read_database(path: &Path, folder: &Path, progress: &dyn Fn(f64)) -> Result<Spool> {
    let database = &Database::open(path)?;
    if !database.has("StringIds")? {
        bail!(NoTrace::new(
            "it is a SQLite database, but not one of Nsight Systems"
        ));
    }
    let slots = about::slots(database)?;
    if slots.is_empty() {
        bail!(NoTrace {
            cause: "this Nsight Systems capture has no CUDA or NVTX events".to_owned(),
            remedy: Some("record with `nsys profile --trace=cuda,nvtx`".to_owned()),
        });
    }
    let mut spool = Spool::new(folder);
    (spool.tool, spool.trusts_early_times) = ("nsys", true);
    about::describe(database, &slots, &mut spool)?;
    let sizes = [KERNELS, GRAPHS, COPIES, MEMSETS, CALLS, RANGES].map(|table| database.size(table));
    let total = sizes.iter().map(|&rows| rows as f64).sum::<f64>().max(1.0);
    let mut reader = Reader {
        database,
        slots,
        spool,
        kernel_names: FxHashMap::default(),
        call_names: FxHashMap::default(),
        rows: 0,
        progress: &|rows| progress((rows as f64 / total).min(1.0)),
    };
    reader.kernels()?;
    reader.graphs()?;
    reader.copies()?;
    reader.calls()?;
    reader.ranges()?;
    Ok(reader.spool)
}

struct Reader<'a> {
    database: &'a Database,
    slots: FxHashMap<i64, Slot>,
    spool: Spool,
    kernel_names: FxHashMap<i64, NameId>,
    call_names: FxHashMap<i64, (NameId, CallClass)>,
    rows: u64,
    progress: &'a dyn Fn(u64),
}

impl Reader<'_> {
    fn kernels(&mut self) -> Result<()> {
        #[rustfmt::skip]
        let columns = [
            "demangledName", "shortName", "gridX", "gridY", "gridZ", "blockX", "blockY", "blockZ",
            "registersPerThread", "staticSharedMemory", "dynamicSharedMemory",
        ];
        self.work(KERNELS, &columns, |reader, row| {
            let id = row.integer(OWN).or(row.integer(OWN + 1)).unwrap_or(-1);
            if !reader.kernel_names.contains_key(&id) {
                let text = reader.text(&reader.database.string(id)?);
                let name = reader.spool.names.intern(&text);
                reader.kernel_names.insert(id, name);
            }
            let number = |column| row.unsigned(OWN + column).unwrap_or(UNKNOWN);
            let geometry = Geometry {
                grid: [2, 3, 4].map(number),
                block: [5, 6, 7].map(number),
                registers: number(8),
                shared_memory: number(9).saturating_add(number(10)),
            };
            Ok(Task::Kernel(reader.kernel_names[&id], geometry))
        })
    }

    /// Unless it is asked for their nodes, Nsight Systems times graphs only as a whole.
    fn graphs(&mut self) -> Result<()> {
        self.work(GRAPHS, &[], |reader, row| {
            reader.spool.flaws.add(Loss::WholeGraph, 1);
            let name = format!("(graph {})", row.integer(6).unwrap_or(0));
            let name = reader.spool.names.intern(&name);
            Ok(Task::Kernel(name, Geometry::UNKNOWN))
        })
    }

    fn copies(&mut self) -> Result<()> {
        let copy = |kind, row: &Row<'_>| {
            let memory = [row.integer(OWN + 1), row.integer(OWN + 2)];
            let (pageable, pinned) = (memory.contains(&Some(0)), memory.contains(&Some(1)));
            Ok(Task::Copy {
                kind,
                bytes: row.unsigned(OWN),
                pageable: (pageable || pinned).then_some(pageable),
            })
        };
        let columns = ["bytes", "srcKind", "dstKind", "copyKind"];
        self.work(COPIES, &columns, |_, row| {
            // These include copies of arrays and of unified memory.
            let kind = match row.integer(OWN + 3) {
                Some(1 | 3 | 11) => TransferKind::HostToDevice,
                Some(2 | 4 | 12) => TransferKind::DeviceToHost,
                Some(5..=8 | 13) => TransferKind::DeviceToDevice,
                Some(9) => TransferKind::HostToHost,
                Some(10) => TransferKind::PeerToPeer,
                _ => TransferKind::Other,
            };
            copy(kind, row)
        })?;
        self.work(MEMSETS, &["bytes", "memKind"], |_, row| {
            copy(TransferKind::Memset, row)
        })
    }

    fn work(
        &mut self,
        table: &str,
        columns: &[&str],
        task: impl Fn(&mut Self, &Row<'_>) -> Result<Task>,
    ) -> Result<()> {
        let columns = [&PLACEMENT, columns].concat();
        self.database.scan(table, &columns, |row| {
            let Some(slot) = self.slot(&row) else {
                return Ok(());
            };
            // Here a time of 0 is one that CUPTI lacked.
            let (start_ns, end_ns) = Some(times(&row))
                .filter(|it| *it != (0, 0))
                .unwrap_or(NO_TIMES);
            let placement = Placement {
                correlation_id: row.integer(3).unwrap_or(NO_ID),
                start_ns,
                end_ns,
                slot,
                device: row.integer(4).unwrap_or(0) as u32,
                stream: row.integer(5).unwrap_or(0) as u32,
                graph_id: row.integer(6).unwrap_or(0) as u32,
            };
            let origin = match row.integer(7) {
                None | Some(0) => Origin::None,
                Some(_) => Origin::Graph,
            };
            let work = Work::new(placement, task(self, &row)?, origin);
            self.spool.add_work(work)
        })
    }

    fn calls(&mut self) -> Result<()> {
        let columns = ["start", "end", "globalTid", "correlationId", "nameId"];
        self.database.scan(CALLS, &columns, |row| {
            let Some(thread) = self.thread(&row) else {
                return Ok(());
            };
            let id = row.integer(4).unwrap_or(-1);
            if !self.call_names.contains_key(&id) {
                let text = self.text(&self.database.string(id)?);
                let name = self.spool.names.intern(names::call(&text));
                self.call_names
                    .insert(id, (name, naming::call_class(&text)));
            }
            let (name, class) = self.call_names[&id];
            let mut host = Host::new(Activity::Call(class, Status::Ok), thread, name, times(&row));
            host.id = row.integer(3).unwrap_or(NO_ID);
            self.spool.add_host(host)
        })
    }

    fn ranges(&mut self) -> Result<()> {
        let columns = ["start", "end", "globalTid", "eventType", "text", "textId"];
        self.database.scan(RANGES, &columns, |row| {
            let is_range = row
                .integer(3)
                .map_or(row.integer(1).is_some(), |it| RANGE_TYPES.contains(&it));
            let Some(thread) = is_range.then(|| self.thread(&row)).flatten() else {
                return Ok(());
            };
            let text = match (row.bytes(4), row.integer(5)) {
                (None, Some(id)) => self.text(&self.database.string(id)?),
                (text, _) => self.text(text.unwrap_or_default()),
            };
            let range = names::range(&text);
            let (status, times) = match (row.integer(0), row.integer(1)) {
                (Some(start_ns), None) => (Status::Open, (start_ns, start_ns)),
                _ => (Status::Ok, times(&row)),
            };
            if let Some(step) = naming::step_number(range.name).filter(|_| status == Status::Ok) {
                self.spool.add_step(thread.slot, step, times);
                return Ok(());
            }
            let name = self.spool.names.intern(range.name);
            let mut host = Host::new(Activity::Span(range.kind, status), thread, name, times);
            if let Some(sizes) = range.sizes {
                let spelling = [range.name.as_bytes(), sizes.as_bytes()];
                host.inputs = self.spool.inputs(&spelling, |_| {
                    Some(Arguments {
                        dims: serde_json::from_str(sizes).ok()?,
                        types: serde_json::Value::Null,
                        concrete: serde_json::Value::Null,
                        flops: Flops::Of(range.name.to_owned()),
                    })
                });
            }
            self.spool.add_host(host)
        })
    }

    /// That of a row whose third column is a global id.
    fn slot(&mut self, row: &Row<'_>) -> Option<Slot> {
        self.rows += 1;
        if self.rows.is_multiple_of(1 << 14) {
            (self.progress)(self.rows);
        }
        let slot = self.slots.get(&process_of(row.integer(2).unwrap_or(0)));
        self.spool
            .flaws
            .add(Loss::IdleProcess, slot.is_none().into());
        slot.copied()
    }

    fn thread(&mut self, row: &Row<'_>) -> Option<Thread> {
        let (slot, id) = (self.slot(row)?, row.integer(2).unwrap_or(0));
        Some(
            self.spool
                .thread(slot, local_id(process_of(id)), local_id(id)),
        )
    }

    fn text(&mut self, bytes: &[u8]) -> String {
        let is_invalid = str::from_utf8(bytes).is_err();
        self.spool.flaws.add(Loss::BadName, is_invalid.into());
        String::from_utf8_lossy(bytes).into_owned()
    }
}

fn times(row: &Row<'_>) -> (i64, i64) {
    row.integer(0).zip(row.integer(1)).unwrap_or(NO_TIMES)
}
