//! Sees allocations, frees and failures, by standing between the allocators and their reports to
//! torch.profiler. PyTorch's own way in is a thread-local that torch.profiler takes for its own.

use std::ffi::{CStr, c_void};
use std::mem;

use tracer_common::sidecar::ops::{HOST, NO_STACK, kind};

use super::libtorch::Torch;
use super::policy::{self, Level};
use super::sink::Thread;
use super::symbols::{DEVICE_FAILURE, DEVICE_REPORT, HOST_DELETE, HOST_FAILURE, HOST_NEW, Symbols};
use super::{stacks, stubs};
use crate::linkage::Linkage;

type New = unsafe extern "C-unwind" fn(*mut c_void, u64, u64);
type Delete = unsafe extern "C-unwind" fn(*mut c_void, u64);
/// The last argument is a `c10::Device`: its type, then its index.
type Report = unsafe extern "C-unwind" fn(u64, i64, u64, u64, u16);
type Failure = unsafe extern "C-unwind" fn(u64, u64, u64, u16);

const HIDDEN: &str = "this libtorch's allocators are linked in a way that hides memory from us";

/// In the order of their numbers, each with the library whose calls it is for.
pub fn replacements() -> [(&'static CStr, Option<&'static [u8]>, usize); 5] {
    [
        (
            c"_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm",
            Some(b"libc10.so"),
            on_new as New as usize,
        ),
        (
            c"_ZN3c1025ProfiledCPUMemoryReporter6DeleteEPv",
            Some(b"libc10.so"),
            on_delete as Delete as usize,
        ),
        (
            c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE",
            Some(b"libc10_cuda.so"),
            on_report as Report as usize,
        ),
        (
            c"_ZN3c1025ProfiledCPUMemoryReporter11OutOfMemoryEm",
            Some(b"libc10.so"),
            on_host_failure as Delete as usize,
        ),
        (
            c"_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE",
            Some(b"libc10_cuda.so"),
            on_device_failure as Failure as usize,
        ),
    ]
}

pub fn check(linkage: &mut Linkage) -> Result<(), String> {
    let has_slots = linkage.has_slot(HOST_NEW) && linkage.has_slot(HOST_DELETE);
    has_slots.then_some(()).ok_or(HIDDEN.into())
}

/// The allocators' slots alone, beside a global callback.
pub struct Hooks(Linkage);

impl Hooks {
    pub fn new(torch: &'static Torch) -> Result<Self, String> {
        let mut linkage = Linkage::new(Symbols::of(torch).ok_or(HIDDEN)?);
        check(&mut linkage).map(|()| Self(linkage))
    }

    pub fn arrange(&mut self, level: Level) -> Result<(), String> {
        let is_ours = |symbol| (HOST_NEW..=DEVICE_FAILURE).contains(&symbol);
        self.0
            .arrange(|symbol| level > Level::Steps && is_ours(symbol))
    }
}

fn note(kind: u8, [address, bytes, allocated, reserved, device]: [u64; 5]) {
    if policy::level() > Level::Steps {
        let thread = Thread::current();
        // A free may come while Python takes a frame apart.
        let stack = match bytes.cast_signed() {
            1.. => stacks::key(thread),
            _ => NO_STACK,
        };
        thread.mark(kind, &[address, bytes, allocated, reserved, device, stack]);
    }
}

unsafe extern "C-unwind" fn on_new(reporter: *mut c_void, address: u64, bytes: u64) {
    if bytes != 0 {
        note(kind::ALLOCATION, [address, bytes, 0, 0, HOST]);
    }
    // SAFETY: the call that was meant.
    unsafe { mem::transmute::<usize, New>(stubs::function(HOST_NEW))(reporter, address, bytes) }
}

unsafe extern "C-unwind" fn on_delete(reporter: *mut c_void, address: u64) {
    note(kind::ALLOCATION, [address, 0, 0, 0, HOST]);
    // SAFETY: the call that was meant.
    unsafe { mem::transmute::<usize, Delete>(stubs::function(HOST_DELETE))(reporter, address) }
}

unsafe extern "C-unwind" fn on_report(
    address: u64,
    bytes: i64,
    allocated: u64,
    reserved: u64,
    device: u16,
) {
    note(
        kind::ALLOCATION,
        [
            address,
            bytes as u64,
            allocated,
            reserved,
            (device >> 8).into(),
        ],
    );
    // SAFETY: the call that was meant.
    unsafe {
        let report = mem::transmute::<usize, Report>(stubs::function(DEVICE_REPORT));
        report(address, bytes, allocated, reserved, device);
    }
}

unsafe extern "C-unwind" fn on_host_failure(reporter: *mut c_void, bytes: u64) {
    note(kind::OUT_OF_MEMORY, [0, bytes, 0, 0, HOST]);
    // SAFETY: the call that was meant.
    unsafe { mem::transmute::<usize, Delete>(stubs::function(HOST_FAILURE))(reporter, bytes) }
}

unsafe extern "C-unwind" fn on_device_failure(
    bytes: u64,
    allocated: u64,
    reserved: u64,
    device: u16,
) {
    note(
        kind::OUT_OF_MEMORY,
        [0, bytes, allocated, reserved, (device >> 8).into()],
    );
    // SAFETY: the call that was meant.
    unsafe {
        let report = mem::transmute::<usize, Failure>(stubs::function(DEVICE_FAILURE));
        report(bytes, allocated, reserved, device);
    }
}
