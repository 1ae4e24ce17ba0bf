//! Serves as NVTX's injection library, for the ranges that are pushed and popped.

use std::arch::naked_asm;
use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};

use libc::wchar_t;
use tracer_common::sidecar::ops::kind;

use crate::sink::Thread;
use crate::torch::policy::{self, Level};

// From nvtxTypes.h and nvToolsExt.h.
const CALLBACKS_TABLE: u32 = 1;
const CORE: c_int = 1;
const CORE2: c_int = 5;
const ASCII: i32 = 1;
const UNICODE: i32 = 2;
const REGISTERED: i32 = 3;

const UNNAMED: &CStr = c"(unnamed range)";

type Slot = *mut *const ();

#[repr(C)]
struct Callbacks {
    size: usize,
    module_table: Option<unsafe extern "C" fn(c_int, *mut *const Slot, *mut c_uint) -> c_int>,
}

#[repr(C)]
struct Attributes {
    version: u16,
    size: u16,
    category_colour_and_payload: [u32; 7],
    message_type: i32,
    message: *const c_void,
}

thread_local! {
    /// All domains share one stack.
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    /// A bit for each of the outer ranges that began in the ring.
    static IN_RING: Cell<u64> = const { Cell::new(0) };
}

/// A place for a uprobe. The kernel emulates a `push`, which is cheaper than stepping over it.
#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "C" fn systrace_range_push(name: *const c_char) {
    naked_asm!("push rbp", "pop rbp", "ret")
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "C" fn systrace_range_pop() {
    naked_asm!("push rbx", "pop rbx", "ret")
}

/// Called by each copy of NVTX in the job, because `NVTX_INJECTION64_PATH` names us.
#[unsafe(no_mangle)]
unsafe extern "C" fn InitializeInjectionNvtx2(
    export_table: unsafe extern "C" fn(u32) -> *const Callbacks,
) -> c_int {
    let handlers = [
        (CORE, 8, push_with as *const ()),
        (CORE, 9, push as _),
        (CORE, 10, push_wide as _),
        (CORE, 11, pop as _),
        (CORE2, 4, push_in_domain as _),
        (CORE2, 5, pop as _),
        (CORE2, 10, register as _),
        (CORE2, 11, register_wide as _),
        (CORE2, 12, create_domain as _),
        (CORE2, 13, create_domain as _),
    ];
    // SAFETY: NVTX's protocol. Each handler has the signature of its slot, or takes less.
    unsafe {
        let callbacks = export_table(CALLBACKS_TABLE).as_ref();
        let callbacks = callbacks.filter(|table| table.size >= size_of::<Callbacks>());
        let Some(module_table) = callbacks.and_then(|table| table.module_table) else {
            return 0;
        };
        for (module, id, handler) in handlers {
            let (mut slots, mut count) = (std::ptr::null(), 0);
            if module_table(module, &mut slots, &mut count) != 0
                && id < count as usize
                && let Some(slot) = (*slots.add(id)).as_mut()
            {
                *slot = handler;
            }
        }
    }
    1
}

/// No `RecordFunction` has such an address.
fn key(depth: u32) -> u64 {
    let thread = std::ptr::from_ref(Thread::current()).addr() as u64;
    1 << 63 | thread << 6 | u64::from(depth % 64)
}

unsafe extern "C" fn push(name: *const c_char) -> c_int {
    let name = if name.is_null() {
        UNNAMED
    } else {
        // SAFETY: the job passes a C string.
        unsafe { CStr::from_ptr(name) }
    };
    let depth = DEPTH.replace(DEPTH.get().wrapping_add(1));
    // The ring is there only while the sidecar serves PyTorch. Otherwise a uprobe sees the range.
    if policy::level() != Level::Off && depth < u64::BITS {
        Thread::current().named(kind::ANNOTATION, key(depth), name.to_bytes());
        IN_RING.set(IN_RING.get() | 1 << depth);
    } else {
        systrace_range_push(name.as_ptr());
    }
    depth as c_int
}

extern "C" fn pop() -> c_int {
    let Some(depth) = DEPTH.get().checked_sub(1) else {
        return -1;
    };
    DEPTH.set(depth);
    let bit = 1_u64.unbounded_shl(depth);
    match IN_RING.replace(IN_RING.get() & !bit) & bit {
        0 => systrace_range_pop(),
        _ => Thread::current().end(kind::CLOSE, [key(depth)]),
    }
    depth as c_int
}

unsafe extern "C" fn push_wide(name: *const wchar_t) -> c_int {
    // SAFETY: the job passes a wide string.
    unsafe { push(narrow(name).as_ptr()) }
}

unsafe extern "C" fn push_with(attributes: *const Attributes) -> c_int {
    // SAFETY: the attributes say how long they are, and what their message is. A registered
    // string is one of ours.
    unsafe {
        if attributes.is_null() || usize::from((*attributes).size) < size_of::<Attributes>() {
            return push(UNNAMED.as_ptr());
        }
        match (*attributes).message_type {
            ASCII | REGISTERED => push((*attributes).message.cast()),
            UNICODE => push_wide((*attributes).message.cast()),
            _ => push(UNNAMED.as_ptr()),
        }
    }
}

unsafe extern "C" fn push_in_domain(_: *const c_void, attributes: *const Attributes) -> c_int {
    // SAFETY: the job's own argument.
    unsafe { push_with(attributes) }
}

/// NVTX has no call that gives a registered string up.
unsafe extern "C" fn register(_: *const c_void, text: *const c_char) -> *const c_char {
    if text.is_null() {
        text
    } else {
        // SAFETY: the job passes a C string.
        unsafe { libc::strdup(text) }
    }
}

unsafe extern "C" fn register_wide(_: *const c_void, text: *const wchar_t) -> *const c_char {
    // SAFETY: the job passes a wide string.
    unsafe { narrow(text) }.into_raw()
}

extern "C" fn create_domain() -> *const c_void {
    UNNAMED.as_ptr().cast()
}

/// # Safety
/// `text` must be null, or end with a zero.
unsafe fn narrow(text: *const wchar_t) -> CString {
    if text.is_null() {
        return UNNAMED.into();
    }
    // SAFETY: nothing is read past the zero.
    let units = (0..)
        .map(|index| unsafe { *text.add(index) })
        .take_while(|&unit| unit != 0);
    let letters =
        units.map(|unit| char::from_u32(unit as u32).unwrap_or(char::REPLACEMENT_CHARACTER));
    CString::new(letters.collect::<String>()).unwrap_or_default()
}
