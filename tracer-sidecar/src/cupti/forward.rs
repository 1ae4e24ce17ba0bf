//! Rewrites CUPTI's records as ours. Each is read through the oldest layout that we support:
//! later releases only add fields at the end.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::cupti::sys::{
    self, CUpti_ActivityKind as Kind, CUpti_ActivityMemcpyKind as CopyKind,
    CUpti_ActivityMemoryKind as MemoryKind,
};
use rustc_hash::FxHashMap;
use tracer_common::sidecar::Dropped;
use tracer_common::sidecar::calls::CALLS;
use tracer_common::sidecar::record::{self, Execution, Transfer};

use super::api::{Api, InvalidRecord};
use super::clock::{Clock, Reading};
use super::correlation::{is_after, renumber};
use super::graphs;
use crate::process;
use crate::writer::Writer;

const KERNEL: u32 = Kind::CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL as u32;
const MEMCPY: u32 = Kind::CUPTI_ACTIVITY_KIND_MEMCPY as u32;
const PEER_COPY: u32 = Kind::CUPTI_ACTIVITY_KIND_MEMCPY2 as u32;
const MEMSET: u32 = Kind::CUPTI_ACTIVITY_KIND_MEMSET as u32;
const RUNTIME: u32 = Kind::CUPTI_ACTIVITY_KIND_RUNTIME as u32;
const DRIVER: u32 = Kind::CUPTI_ACTIVITY_KIND_DRIVER as u32;
const DEVICE: u32 = Kind::CUPTI_ACTIVITY_KIND_DEVICE as u32;

/// CUPTI's callbacks take this lock, so nothing that waits for them is called while it is held.
static FORWARDER: Mutex<Option<Forwarder>> = Mutex::new(None);
static SEEN_DEVICES: AtomicBool = AtomicBool::new(false);

fn current() -> MutexGuard<'static, Option<Forwarder>> {
    FORWARDER.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn install(forwarder: Forwarder) {
    *current() = Some(forwarder);
}

/// Whether asking for the devices has ever produced a record.
pub fn has_seen_devices() -> bool {
    SEEN_DEVICES.load(Relaxed)
}

pub fn count_dropped(api: &Api) {
    let dropped = api.take_dropped();
    if let Some(forwarder) = &*current() {
        let header = forwarder.writer.header();
        header.count_loss(Dropped::ByCupti, dropped);
    }
}

pub fn devices(devices: &[(record::Device, Vec<u8>)]) {
    if let Some(forwarder) = &mut *current() {
        for (device, name) in devices {
            forwarder.writer.send_with_text(device, name);
        }
    }
}

pub fn new_nodes() {
    if let Some(forwarder) = &mut *current() {
        forwarder.send_new_nodes();
    }
}

/// Work that is launched from this time on is owed to nobody.
pub fn pause_at(time_ns: i64) {
    if let Some(forwarder) = &mut *current() {
        forwarder.pause_ns = time_ns;
    }
}

/// From here on flushes are forced, and work without an end is held back.
pub fn expect_unfinished() {
    if let Some(forwarder) = &mut *current() {
        forwarder.unfinished = Some(Vec::new());
    }
}

/// Counts the held-back work that was launched within the capture, and stops forwarding.
pub fn finish() {
    if let Some(forwarder) = current().take() {
        let unfinished = forwarder.unfinished.iter().flatten();
        let lost = unfinished
            .filter(|&&id| forwarder.was_launched_in_time(id))
            .count();
        forwarder
            .writer
            .header()
            .count_loss(Dropped::Unfinished, lost as u64);
    }
}

/// # Safety
/// `buffer` must hold `size` bytes of records that CUPTI has just handed over.
pub unsafe fn buffer(buffer: *mut u8, size: usize) {
    if let (Some(forwarder), Some(api), 1..) = (&mut *current(), Api::loaded(), size) {
        // SAFETY: the caller vouches for the buffer, and CUPTI for each record in it.
        forwarder.read(|it| unsafe { api.walk(buffer, size, |record| _ = it.record(record)) });
    }
}

/// Reads the fields that kernels, copies and memsets share. No reference to the record is made,
/// since its enums may hold values that cudarc does not know.
macro_rules! execution {
    ($forwarder:expr, $record:expr) => {
        $forwarder.timed(
            [(*$record).start, (*$record).end],
            Execution {
                start_ns: 0,
                end_ns: 0,
                correlation_id: renumber($forwarder.writer.header(), (*$record).correlationId),
                device: (*$record).deviceId,
                stream: (*$record).streamId,
                graph_id: (*$record).graphId,
                graph_node_id: (*$record).graphNodeId,
                captured: 0,
            },
        )
    };
}

pub struct Forwarder {
    writer: Writer,
    clock: Clock,
    /// From a record's kind and callback id to its place in `CALLS`.
    calls: FxHashMap<(u32, u32), u64>,
    /// Each is zero until it has come.
    stop_ns: i64,
    pause_ns: i64,
    /// The newest correlation id of a call made before the stop or the pause.
    last_call: Option<u32>,
    /// The correlation ids of the work that a forced flush cut short.
    unfinished: Option<Vec<u32>>,
}

impl Forwarder {
    pub fn new(writer: Writer) -> Self {
        let calls = CALLS.iter().zip(0..).flat_map(|(call, index)| {
            let kind = if call.is_driver { DRIVER } else { RUNTIME };
            call.ids
                .iter()
                .map(move |&id| ((kind, u32::from(id)), index))
        });
        let start = Reading::now();
        Self {
            writer,
            clock: Clock {
                start,
                latest: start,
            },
            calls: calls.collect(),
            stop_ns: 0,
            pause_ns: 0,
            last_call: None,
            unfinished: None,
        }
    }

    /// Runs the walk through one buffer, and counts it if it ends early.
    fn read(&mut self, walk: impl FnOnce(&mut Self) -> Result<(), InvalidRecord>) {
        self.send_new_nodes();
        self.clock.latest = Reading::now();
        self.stop_ns = self.writer.header().stop_ns.load(Relaxed);
        if !matches!(process::contain(|| walk(self)), Some(Ok(()))) {
            self.writer.header().count_loss(Dropped::InvalidRecord, 1);
        }
    }

    fn send_new_nodes(&mut self) {
        for node in graphs::take_new() {
            self.writer.send(&node);
        }
    }

    fn was_launched_in_time(&self, id: u32) -> bool {
        self.last_call.is_some_and(|last| !is_after(id, last))
    }

    /// # Safety
    /// `record` must be a whole activity record, whose names are still valid.
    unsafe fn record(&mut self, record: *const u32) -> Option<()> {
        // SAFETY: the kind says which layout the record has.
        unsafe {
            match *record {
                kind @ (RUNTIME | DRIVER) => self.call(kind, record.cast())?,
                KERNEL => self.kernel(record.cast())?,
                MEMCPY => {
                    let copy = record.cast::<sys::CUpti_ActivityMemcpy5>();
                    let (kind, sides) = ((*copy).copyKind, [(*copy).srcKind, (*copy).dstKind]);
                    let execution = execution!(self, copy)?;
                    self.transfer(execution, (*copy).bytes, transfer_kind(kind), &sides);
                }
                PEER_COPY => {
                    let copy = record.cast::<sys::CUpti_ActivityMemcpyPtoP4>();
                    let execution = execution!(self, copy)?;
                    self.transfer(execution, (*copy).bytes, Transfer::PEER_TO_PEER, &[]);
                }
                MEMSET => {
                    let set = record.cast::<sys::CUpti_ActivityMemset4>();
                    let execution = execution!(self, set)?;
                    self.transfer(execution, (*set).bytes, Transfer::MEMSET, &[]);
                }
                DEVICE => SEEN_DEVICES.store(true, Relaxed),
                _ => {}
            }
        }
        Some(())
    }

    unsafe fn call(&mut self, kind: u32, call: *const sys::CUpti_ActivityAPI) -> Option<()> {
        // SAFETY: `record` has checked the kind, which is the only enum in this layout.
        let call = unsafe { call.read_unaligned() };
        let index = *self.calls.get(&(kind, call.cbid))?;
        let [start_ns, end_ns] = self.unix_ns([call.start, call.end])?;
        let correlation_id = renumber(self.writer.header(), call.correlationId);
        let is_before = |until_ns| until_ns == 0 || (1..until_ns).contains(&start_ns);
        let is_in_time = is_before(self.stop_ns) && is_before(self.pause_ns);
        if is_in_time && !self.was_launched_in_time(correlation_id) {
            self.last_call = Some(correlation_id);
        }
        self.keep_if_finished(end_ns, correlation_id)?;
        self.writer.send(&record::Api {
            start_ns,
            end_ns,
            tid: call.threadId,
            correlation_id,
            call: index,
        });
        Some(())
    }

    unsafe fn kernel(&mut self, kernel: *const sys::CUpti_ActivityKernel8) -> Option<()> {
        // SAFETY: `record` has checked the kind.
        let kernel = unsafe {
            record::Kernel {
                execution: execution!(self, kernel)?,
                name: self.writer.name(text((*kernel).name))?,
                grid: [(*kernel).gridX, (*kernel).gridY, (*kernel).gridZ].map(|n| n as u32),
                block: [(*kernel).blockX, (*kernel).blockY, (*kernel).blockZ].map(|n| n as u32),
                registers: (*kernel).registersPerThread.into(),
                shared_memory: (*kernel)
                    .staticSharedMemory
                    .wrapping_add((*kernel).dynamicSharedMemory)
                    as u32,
            }
        };
        self.writer.send(&kernel);
        Some(())
    }

    fn transfer(&mut self, execution: Execution, bytes: u64, kind: u32, sides: &[u8]) {
        let pageable = sides.contains(&(MemoryKind::CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE as u8));
        self.writer.send(&Transfer {
            execution,
            bytes,
            kind,
            pageable: pageable.into(),
        });
    }

    fn timed(&mut self, times: [u64; 2], execution: Execution) -> Option<Execution> {
        let [start_ns, end_ns] = self.unix_ns(times)?;
        self.keep_if_finished(end_ns, execution.correlation_id)?;
        Some(Execution {
            start_ns,
            end_ns,
            captured: graphs::captured(execution.graph_node_id),
            ..execution
        })
    }

    fn unix_ns(&self, times: [u64; 2]) -> Option<[i64; 2]> {
        let converted = self.clock.unix_ns(times);
        if converted.is_none() {
            self.writer.header().count_loss(Dropped::UnknownClock, 1);
        }
        converted
    }

    fn keep_if_finished(&mut self, end_ns: i64, correlation_id: u32) -> Option<()> {
        match &mut self.unfinished {
            Some(unfinished) if end_ns == 0 => {
                unfinished.push(correlation_id);
                None
            }
            _ => Some(()),
        }
    }
}

/// CUDA arrays live on the device.
fn transfer_kind(kind: u8) -> u32 {
    let kinds = [
        (
            CopyKind::CUPTI_ACTIVITY_MEMCPY_KIND_HTOD,
            Transfer::HOST_TO_DEVICE,
        ),
        (
            CopyKind::CUPTI_ACTIVITY_MEMCPY_KIND_HTOA,
            Transfer::HOST_TO_DEVICE,
        ),
        (
            CopyKind::CUPTI_ACTIVITY_MEMCPY_KIND_DTOH,
            Transfer::DEVICE_TO_HOST,
        ),
        (
            CopyKind::CUPTI_ACTIVITY_MEMCPY_KIND_ATOH,
            Transfer::DEVICE_TO_HOST,
        ),
        (
            CopyKind::CUPTI_ACTIVITY_MEMCPY_KIND_DTOD,
            Transfer::DEVICE_TO_DEVICE,
        ),
        (
            CopyKind::CUPTI_ACTIVITY_MEMCPY_KIND_ATOA,
            Transfer::DEVICE_TO_DEVICE,
        ),
        (
            CopyKind::CUPTI_ACTIVITY_MEMCPY_KIND_ATOD,
            Transfer::DEVICE_TO_DEVICE,
        ),
        (
            CopyKind::CUPTI_ACTIVITY_MEMCPY_KIND_DTOA,
            Transfer::DEVICE_TO_DEVICE,
        ),
        (
            CopyKind::CUPTI_ACTIVITY_MEMCPY_KIND_HTOH,
            Transfer::HOST_TO_HOST,
        ),
        (
            CopyKind::CUPTI_ACTIVITY_MEMCPY_KIND_PTOP,
            Transfer::PEER_TO_PEER,
        ),
    ];
    let known = kinds.iter().find(|&&(theirs, _)| theirs as u8 == kind);
    known.map_or(Transfer::OTHER, |&(_, ours)| ours)
}

/// # Safety
/// `name` must be null or a C string that outlives `'a`.
unsafe fn text<'a>(name: *const c_char) -> &'a [u8] {
    if name.is_null() {
        return b"(unnamed)";
    }
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(name) }.to_bytes()
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::fd::{FromRawFd, IntoRawFd};
    use std::os::unix::fs::FileExt;
    use std::sync::Arc;

    use tracer_common::sidecar::{MAGIC, Shared};

    use super::*;
    use crate::channel::Channel;

    fn channel() -> Arc<Channel> {
        // SAFETY: the descriptor is new.
        let file = unsafe { File::from_raw_fd(libc::memfd_create(c"test".as_ptr(), 0)) };
        file.set_len(size_of::<Shared>() as u64).unwrap();
        let at = std::mem::offset_of!(Shared, header.magic) as u64;
        file.write_all_at(&MAGIC.to_le_bytes(), at).unwrap();
        Arc::new(Channel::open(file.into_raw_fd()).unwrap())
    }

    #[test]
    fn a_buffer_that_is_cut_short_is_counted_and_a_panic_goes_no_further() {
        let channel = channel();
        let mut forwarder = Forwarder::new(Writer::new(Arc::clone(&channel)));
        let counted = || channel.header().losses[Dropped::InvalidRecord as usize].load(Relaxed);
        forwarder.read(|_| Err(InvalidRecord));
        assert_eq!(counted(), 1);
        forwarder.read(|_| panic!("in the middle of a buffer"));
        assert_eq!(counted(), 2);
        forwarder.read(|_| Ok(()));
        assert_eq!(counted(), 2);
    }
}
