//! Sees allocations and frees, by standing between the allocators and their reports to
//! torch.profiler. PyTorch's own way in is a thread-local that torch.profiler takes for its own.

use std::ffi::{CStr, c_void};
use std::mem;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tracer_common::sidecar::ops::{HOST, kind};

use super::libtorch::{symbol, unknown};
use super::linkage::Slot;
use super::sink;
use crate::cupti::Library;

type New = unsafe extern "C-unwind" fn(*mut c_void, u64, u64);
type Delete = unsafe extern "C-unwind" fn(*mut c_void, u64);
/// The last argument is a `c10::Device`: its type, then its index.
type Report = unsafe extern "C-unwind" fn(u64, i64, u64, u64, u16);

/// The functions that we stand in for.
static NEW: AtomicUsize = AtomicUsize::new(0);
static DELETE: AtomicUsize = AtomicUsize::new(0);
static REPORT: AtomicUsize = AtomicUsize::new(0);

struct Hook {
    slot: Slot,
    ours: usize,
    theirs: usize,
}

/// Dropping it takes the hooks out.
pub struct Hooks {
    hooks: Vec<Hook>,
    has_cuda: bool,
}

impl Hooks {
    pub fn find() -> Result<Self, String> {
        let c10 = loaded("libc10.so").ok_or_else(|| unknown("it has no libc10.so"))?;
        let hooks = vec![
            hook(
                &c10,
                c"_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm",
                &NEW,
                on_new as New as usize,
            )?,
            hook(
                &c10,
                c"_ZN3c1025ProfiledCPUMemoryReporter6DeleteEPv",
                &DELETE,
                on_delete as Delete as usize,
            )?,
        ];
        Ok(Self {
            hooks,
            has_cuda: false,
        })
    }

    /// To be repeated: CUDA's allocator may be loaded late, and the loader fills a slot at its
    /// first use.
    pub fn insert(&mut self) -> Result<(), String> {
        if !self.has_cuda
            && let Some(cuda) = loaded("libc10_cuda.so")
        {
            let name = c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";
            self.hooks
                .push(hook(&cuda, name, &REPORT, on_report as Report as usize)?);
            self.has_cuda = true;
        }
        match self.hooks.iter().all(|hook| hook.slot.point_to(hook.ours)) {
            true => Ok(()),
            false => Err("the job forbids the change to libc10's linkage that memory needs".into()),
        }
    }

    pub fn remove(&self) {
        for hook in &self.hooks {
            // If that fails, ours goes on passing each call through.
            hook.slot.point_to(hook.theirs);
        }
    }
}

impl Drop for Hooks {
    fn drop(&mut self) {
        self.remove();
    }
}

fn loaded(name: &str) -> Option<Library> {
    Library::open(Path::new(name), libc::RTLD_NOLOAD)
}

fn hook(
    caller: &Library,
    name: &CStr,
    original: &AtomicUsize,
    ours: usize,
) -> Result<Hook, String> {
    // SAFETY: only the address is taken.
    let theirs = unsafe { symbol(caller, name) }?;
    original.store(theirs, SeqCst);
    let slot = Slot::find(caller, name)
        .ok_or_else(|| unknown("its allocators are linked in a way that hides memory from us"))?;
    Ok(Hook { slot, ours, theirs })
}

unsafe extern "C-unwind" fn on_new(reporter: *mut c_void, address: u64, bytes: u64) {
    if bytes != 0 && sink::accepts_spans() {
        sink::mark(kind::ALLOCATION, &[address, bytes, 0, 0, HOST]);
    }
    // SAFETY: the call that was meant.
    unsafe { mem::transmute::<usize, New>(NEW.load(SeqCst))(reporter, address, bytes) }
}

unsafe extern "C-unwind" fn on_delete(reporter: *mut c_void, address: u64) {
    if sink::accepts_spans() {
        sink::mark(kind::ALLOCATION, &[address, 0, 0, 0, HOST]);
    }
    // SAFETY: the call that was meant.
    unsafe { mem::transmute::<usize, Delete>(DELETE.load(SeqCst))(reporter, address) }
}

unsafe extern "C-unwind" fn on_report(
    address: u64,
    bytes: i64,
    allocated: u64,
    reserved: u64,
    device: u16,
) {
    if sink::accepts_spans() {
        sink::mark(
            kind::ALLOCATION,
            &[
                address,
                bytes as u64,
                allocated,
                reserved,
                (device >> 8).into(),
            ],
        );
    }
    // SAFETY: the call that was meant.
    unsafe {
        mem::transmute::<usize, Report>(REPORT.load(SeqCst))(
            address, bytes, allocated, reserved, device,
        )
    }
}
