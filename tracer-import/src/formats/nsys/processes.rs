//! The processes of an Nsight Systems capture, and their devices.

use std::collections::BTreeMap;

use anyhow::Result;
use rustc_hash::FxHashMap;
use tracer_store::event::{Device, UNKNOWN};

use super::database::{CALLS, COPIES, Database, GRAPHS, KERNELS, MEMSETS, RANGES};
use crate::parsed::{Parsed, Slot};

/// A global id holds a machine, a pid and a thread id. The last two take this many bits each.
const ID_BITS: u32 = 24;

pub fn process_of(global_id: i64) -> i64 {
    global_id >> ID_BITS
}

/// The thread id of a global id, or the pid of a process.
pub fn local_id(id: i64) -> i64 {
    id & ((1 << ID_BITS) - 1)
}

/// Gives a slot to each process that used a device, in order of its first device. If none did,
/// all that have events get one.
pub fn slots(database: &Database) -> Result<FxHashMap<i64, Slot>> {
    let mut first_devices = BTreeMap::new();
    for (tables, id) in [
        (&[KERNELS, COPIES, MEMSETS, GRAPHS][..], "globalPid"),
        (&[CALLS, RANGES], "globalTid"),
    ] {
        for table in tables {
            database.scan(table, &[id, "deviceId"], |row| {
                let (process, device) = (process_of(row.integer(0).unwrap_or(0)), row.integer(1));
                let first = first_devices.entry(process).or_insert(device);
                *first = device.min(*first);
                Ok(())
            })?;
        }
        if !first_devices.is_empty() {
            break;
        }
    }
    let mut order: Vec<_> = first_devices.into_iter().collect();
    order.sort_by_key(|&(_, device)| device);
    let processes = order.into_iter().map(|(process, _)| process);
    Ok(processes.zip(0..).collect())
}

pub fn describe(
    database: &Database,
    slots: &FxHashMap<i64, Slot>,
    parsed: &mut Parsed,
) -> Result<()> {
    database.scan("TARGET_INFO_SESSION_START_TIME", &["utcEpochNs"], |row| {
        parsed.base_ns = row.integer(0).unwrap_or(0);
        Ok(())
    })?;
    let mut host = None;
    database.scan("TARGET_INFO_SYSTEM_ENV", &["name", "value"], |row| {
        if row.bytes(0) == Some(b"Hostname") {
            host = row.text(1);
        }
        Ok(())
    })?;
    database.scan("PROCESSES", &["globalPid", "name"], |row| {
        if let Some(&slot) = row.integer(0).and_then(|id| slots.get(&process_of(id))) {
            parsed.process(slot).command = row.text(1);
        }
        Ok(())
    })?;
    let gpus = gpus(database)?;
    // A process numbers only the devices that it may see.
    let mut seen = FxHashMap::<i64, Vec<Device>>::default();
    let columns = ["pid", "gpuId", "cudaId"];
    database.scan("TARGET_INFO_CUDA_DEVICE", &columns, |row| {
        let gpu = gpus.iter().find(|gpu| Some(gpu.id) == row.unsigned(1));
        if let (Some(pid), Some(gpu), Some(id)) = (row.integer(0), gpu, row.unsigned(2)) {
            let device = Device { id, ..gpu.clone() };
            seen.entry(pid).or_default().push(device);
        }
        Ok(())
    })?;
    for (&id, &slot) in slots {
        let process = parsed.process(slot);
        process.pid = Some(local_id(id) as u32);
        process.host = host.clone();
        process.devices = seen.get(&local_id(id)).unwrap_or(&gpus).clone();
    }
    Ok(())
}

fn gpus(database: &Database) -> Result<Vec<Device>> {
    let columns = [
        "id",
        "name",
        "totalMemory",
        "smCount",
        "computeMajor",
        "computeMinor",
    ];
    let mut gpus = Vec::new();
    database.scan("TARGET_INFO_GPU", &columns, |row| {
        let number = |column| row.unsigned(column).unwrap_or(UNKNOWN);
        gpus.extend(row.text(1).map(|name| Device {
            id: number(0),
            name,
            memory_bytes: row.unsigned(2).unwrap_or(u64::MAX),
            multiprocessors: number(3),
            compute_capability: (number(4), number(5)),
        }));
        Ok(())
    })?;
    Ok(gpus)
}
