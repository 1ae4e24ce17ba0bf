//! Reads the SQLite export of Nsight Systems.

mod database;
mod names;
mod processes;
mod report;

use std::path::Path;

use anyhow::{Result, bail};
use rustc_hash::FxHashMap;
use tracer_store::event::{CallClass, NameId, TransferKind, UNKNOWN};
use tracer_store::losses::Loss;
use tracer_store::rows::{Origin, Status};

use self::database::{CALLS, COPIES, Database, GRAPHS, KERNELS, MAGIC, MEMSETS, RANGES, Row};
use self::processes::{local_id, process_of};
pub use self::report::is_report;
use crate::formats::naming;
use crate::parsed::{
    Activity, Arguments, Flops, Geometry, Host, NO_ID, NO_TIMES, Parsed, Placement, Slot, Task,
    Thread, Work,
};
use crate::refusal::NoTrace;
use crate::stream::Stream;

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

pub fn is_database(stream: &Stream) -> bool {
    stream.bytes().starts_with(MAGIC)
}

pub fn read(mut stream: Stream, folder: &Path) -> Result<Parsed> {
    match stream.unpack(".sqlite", folder)? {
        Some(unpacked) => read_file(unpacked.path(), folder, &|_| {}),
        None => read_file(stream.path, folder, stream.progress),
    }
}

pub fn read_report(mut stream: Stream, folder: &Path) -> Result<Parsed> {
    let unpacked = stream.unpack(".nsys-rep", folder)?;
    let file = unpacked.as_ref().map_or(stream.path, |it| it.path());
    read_file(&report::export(file, stream.path, folder)?, folder, &|_| {})
}

fn read_file(path: &Path, folder: &Path, progress: &dyn Fn(f64)) -> Result<Parsed> {
    read_database(path, folder, progress).map_err(|error| match error.is::<rusqlite::Error>() {
        true => error.context("its database is damaged or cut short (run `nsys export` again)"),
        false => error,
    })
}

fn read_database(path: &Path, folder: &Path, progress: &dyn Fn(f64)) -> Result<Parsed> {
    let database = &Database::open(path)?;
    if !database.has("StringIds")? {
        bail!(NoTrace::new(
            "it is a SQLite database, but not one of Nsight Systems"
        ));
    }
    let slots = processes::slots(database)?;
    if slots.is_empty() {
        bail!(NoTrace {
            cause: "this Nsight Systems capture has no CUDA or NVTX events".to_owned(),
            remedy: Some("record with `nsys profile --trace=cuda,nvtx`".to_owned()),
        });
    }
    let mut parsed = Parsed::new("nsys", folder);
    parsed.trusts_early_times = true;
    processes::describe(database, &slots, &mut parsed)?;
    let sizes = [KERNELS, GRAPHS, COPIES, MEMSETS, CALLS, RANGES].map(|table| database.size(table));
    let total = sizes.iter().map(|&rows| rows as f64).sum::<f64>().max(1.0);
    let mut reader = Reader {
        database,
        slots,
        parsed,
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
    Ok(reader.parsed)
}

struct Reader<'a> {
    database: &'a Database,
    slots: FxHashMap<i64, Slot>,
    parsed: Parsed,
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
                let name = reader.parsed.names.intern(&text);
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
            reader.parsed.flaws.add(Loss::WholeGraph, 1);
            let name = format!("(graph {})", row.integer(6).unwrap_or(0));
            let name = reader.parsed.names.intern(&name);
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
            self.parsed.add_work(work)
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
                let name = self.parsed.names.intern(names::call(&text));
                self.call_names
                    .insert(id, (name, naming::call_class(&text)));
            }
            let (name, class) = self.call_names[&id];
            let mut host = Host::new(Activity::Call(class, Status::Ok), thread, name, times(&row));
            host.id = row.integer(3).unwrap_or(NO_ID);
            self.parsed.add_host(host)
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
                self.parsed.add_step(thread.slot, step, times);
                return Ok(());
            }
            let name = self.parsed.names.intern(range.name);
            let mut host = Host::new(Activity::Span(range.kind, status), thread, name, times);
            if let Some(sizes) = range.sizes {
                let spelling = [range.name.as_bytes(), sizes.as_bytes()];
                host.inputs = self.parsed.inputs(&spelling, |_| {
                    Some(Arguments {
                        dims: serde_json::from_str(sizes).ok()?,
                        types: serde_json::Value::Null,
                        concrete: serde_json::Value::Null,
                        flops: Flops::Of(range.name.to_owned()),
                    })
                });
            }
            self.parsed.add_host(host)
        })
    }

    /// That of a row whose third column is a global id.
    fn slot(&mut self, row: &Row<'_>) -> Option<Slot> {
        self.rows += 1;
        if self.rows.is_multiple_of(1 << 14) {
            (self.progress)(self.rows);
        }
        let slot = self.slots.get(&process_of(row.integer(2).unwrap_or(0)));
        let is_idle = slot.is_none();
        self.parsed.flaws.add(Loss::IdleProcess, is_idle.into());
        slot.copied()
    }

    fn thread(&mut self, row: &Row<'_>) -> Option<Thread> {
        let (slot, id) = (self.slot(row)?, row.integer(2).unwrap_or(0));
        let (pid, tid) = (local_id(process_of(id)), local_id(id));
        Some(self.parsed.thread(slot, pid, tid))
    }

    fn text(&mut self, bytes: &[u8]) -> String {
        let is_invalid = str::from_utf8(bytes).is_err();
        self.parsed.flaws.add(Loss::BadName, is_invalid.into());
        String::from_utf8_lossy(bytes).into_owned()
    }
}

fn times(row: &Row<'_>) -> (i64, i64) {
    row.integer(0).zip(row.integer(1)).unwrap_or(NO_TIMES)
}
