//! The uprobe program. It runs on the job's threads at every hit, so the common actions do the
//! least possible: one fixed-size record, and no wake-up of the collector.

use core::mem::{MaybeUninit, size_of};

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::{BPF_RB_NO_WAKEUP, bpf_pidns_info};
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, generated as helpers};
use aya_ebpf::macros::{map, uprobe};
use aya_ebpf::maps::{Array, LruHashMap, RingBuf};
use aya_ebpf::programs::ProbeContext;
use aya_log_ebpf::debug;
use tracer_common::probe::{
    Action, COUNTED_FUNCTIONS, Cookie, Hit, HitWithArguments, NAME_BYTES, NamedHit, RING_BYTES,
    Settings, Tag,
};

use crate::kernel::{ROOT_PID_NAMESPACE, count, count_at, word_at};

#[map]
static SETTINGS: Array<Settings> = Array::with_max_entries(1, 0);

#[map]
static HITS: RingBuf = RingBuf::with_byte_size(RING_BYTES, 0);

/// Hits that found the ring full.
#[map]
static DROPPED: Array<u64> = Array::with_max_entries(1, 0);

/// Those of them that would have started something, by function.
#[map]
static DROPPED_STARTS: Array<u64> = Array::with_max_entries(COUNTED_FUNCTIONS, 0);

/// The arguments of each thread's running `record_function_enter_new`.
#[map]
static REQUESTS: LruHashMap<u32, RangeRequest> = LruHashMap::with_max_entries(4096, 0);

#[derive(Clone, Copy)]
struct RangeRequest {
    /// Where the function will put the pointer to the new range.
    result: u64,
    /// A `std::string`. Under either C++ ABI its first word points to the text.
    name: u64,
}

/// A `RecordFunction` this close above the stack pointer is a C++ guard, not a user's range.
const GUARD_REACH: u64 = 64 << 10;

#[uprobe]
pub fn on_hit(context: ProbeContext) -> u32 {
    record(&context);
    0
}

#[inline(always)]
fn record(context: &ProbeContext) -> Option<()> {
    // SAFETY: the kernel passes a uprobe program its registers, and the helper takes that context.
    let (registers, cookie) = unsafe {
        let cookie = helpers::bpf_get_attach_cookie(context.as_ptr());
        (&*context.regs, Cookie(cookie))
    };
    if !cookie.condition().holds(registers.eflags) {
        return None;
    }
    let mut hit = Hit {
        tid: recorded_thread()?,
        // SAFETY: the helper has no arguments.
        time_ns: unsafe { helpers::bpf_ktime_get_ns() },
        address: registers.rsp,
        dropped: *DROPPED.get(0)?,
        tag: cookie.tag(),
    };
    let action = cookie.tag().action()?;
    let text = match action {
        Action::Enter | Action::Exit | Action::Catch | Action::Pop => return emit(hit, hit.tag),
        Action::EnterWithArguments | Action::EnterWithPointee => {
            let first = match action {
                Action::EnterWithPointee => word_at(registers.rdi),
                _ => registers.rdi,
            };
            let (r, seventh) = (registers, word_at(registers.rsp + 8));
            let arguments = [first, r.rsi, r.rdx, r.rcx, r.r8, r.r9, seventh];
            return emit(HitWithArguments { hit, arguments }, hit.tag);
        }
        Action::Push => registers.rdi,
        Action::EnterBoxedFirst => operator_name(registers.rdi),
        Action::EnterBoxedSecond => operator_name(registers.rsi),
        Action::RangeRequested => {
            let request = RangeRequest {
                result: registers.rdi,
                name: registers.rsi,
            };
            return REQUESTS.insert(hit.tid, request, 0).ok();
        }
        Action::RangeOpened => {
            // SAFETY: only this thread writes its entry.
            let request = *unsafe { REQUESTS.get(hit.tid) }?;
            let _ = REQUESTS.remove(hit.tid);
            hit.address = word_at(request.result);
            word_at(request.name)
        }
        Action::RangeStarted => {
            hit.address = registers.rdx;
            word_at(registers.rdi)
        }
        Action::RangeEnded => {
            if registers.rdi.wrapping_sub(registers.rsp) < GUARD_REACH {
                return None;
            }
            hit.address = registers.rdi;
            return emit(hit, hit.tag);
        }
    };
    if !emit_named(hit, text) {
        debug!(context, "no name could be read at {:x}", text);
    }
    Some(())
}

/// The current thread's id, if it belongs to the job and the window is open.
#[inline(always)]
fn recorded_thread() -> Option<u32> {
    let settings = SETTINGS.get(0)?;
    if settings.namespace_inode == ROOT_PID_NAMESPACE {
        let ids = bpf_get_current_pid_tgid();
        return (ids >> 32 == settings.recorded_pid).then_some(ids as u32);
    }
    let mut ids = bpf_pidns_info { pid: 0, tgid: 0 };
    // SAFETY: the size is that of `ids`.
    let failed = unsafe {
        helpers::bpf_get_ns_current_pid_tgid(
            settings.namespace_device,
            settings.namespace_inode,
            &raw mut ids,
            size_of::<bpf_pidns_info>() as u32,
        )
    };
    (failed == 0 && u64::from(ids.tgid) == settings.recorded_pid).then_some(ids.pid)
}

/// An `OperatorHandle` starts with a pointer to its definition, which starts with its name.
#[inline(always)]
fn operator_name(handle: u64) -> u64 {
    word_at(word_at(handle))
}

#[inline(always)]
fn emit<T: 'static>(hit: T, tag: Tag) -> Option<()> {
    let Some(mut slot) = HITS.reserve::<T>(0) else {
        count_dropped(tag);
        return None;
    };
    slot.write(hit);
    slot.submit(BPF_RB_NO_WAKEUP.into());
    Some(())
}

/// Returns whether the name could be read. The hit is sent either way.
#[inline(always)]
fn emit_named(hit: Hit, text: u64) -> bool {
    let mut record = MaybeUninit::<NamedHit>::uninit();
    let record = record.as_mut_ptr();
    // SAFETY: both writes stay inside the record, and only written bytes are sent.
    unsafe {
        (&raw mut (*record).hit).write(hit);
        let name = (&raw mut (*record).name).cast();
        let read = helpers::bpf_probe_read_user_str(name, NAME_BYTES as u32, text as *const _);
        let length = if read as u64 <= NAME_BYTES as u64 {
            read as u64
        } else {
            0
        };
        let ring = (&raw const HITS).cast_mut().cast();
        let size = size_of::<Hit>() as u64 + length;
        if helpers::bpf_ringbuf_output(ring, record.cast(), size, BPF_RB_NO_WAKEUP.into()) != 0 {
            count_dropped(hit.tag);
        }
        length != 0
    }
}

#[inline(always)]
fn count_dropped(tag: Tag) {
    if tag.action().is_some_and(|it| !it.is_end()) {
        count_at(&DROPPED_STARTS, tag.function().min(COUNTED_FUNCTIONS - 1));
    }
    // Last, since the collector reads the others only when this has changed.
    count(&DROPPED);
}
