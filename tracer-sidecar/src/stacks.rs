//! Notes the Python stack of a thread that calls an operator.
//!
//! A thread's frames are at rest while it is in a native call, with the GIL or without, so it can
//! follow its own. No Python code runs, and nothing is written to the interpreter. A stack is sent
//! once, and after that only its key. The collector finds the names.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{iter, mem, ptr};

use tracer_common::sidecar::Header;
use tracer_common::sidecar::ops::{MODULE_FRAME, NO_STACK, PIECE_WORDS, kind};
use tracer_common::stacks::{MODULE_CALL, PythonLayout, fingerprint};

use crate::image;
use crate::sink::{self, Thread};

/// More than a record holds, so that a stack which is cut short says so.
const MAX_FRAMES: usize = PIECE_WORDS / 2;

struct Python {
    layout: PythonLayout,
    /// Neither needs the GIL.
    own_state: unsafe extern "C" fn() -> u64,
    is_finalizing: unsafe extern "C" fn() -> c_int,
}

static PYTHON: OnceLock<Option<Python>> = OnceLock::new();
/// Every key starts from this. It is zero while stacks are not wanted.
static SEED: AtomicU64 = AtomicU64::new(0);
/// The code of [`MODULE_CALL`], once a stack has shown it.
static MODULE_CODE: AtomicU64 = AtomicU64::new(0);
/// Keys whose stacks have been sent. One that is displaced is sent again.
static SENT: [AtomicU64; 1 << 15] = [const { AtomicU64::new(0) }; 1 << 15];

/// Switches stacks on or off, as far as the collector has said how to read them. To be repeated.
pub fn arrange(header: &Header, is_wanted: bool) {
    let known = |layout| PYTHON.get_or_init(|| Python::find(layout)).as_ref();
    let epoch = header.stacks_epoch.load(Acquire) << 32 | u64::from(sink::generation());
    let python = header.python().filter(|_| is_wanted).and_then(known);
    SEED.store(python.map_or(0, |_| epoch), Release);
}

pub fn shut() {
    SEED.store(0, Release);
}

#[inline(always)]
pub fn are_on() -> bool {
    SEED.load(Relaxed) != 0
}

/// The key of this thread's stack, unless that is the stack of the span around.
#[inline(always)]
pub fn key(thread: &Thread) -> u64 {
    match current(thread) {
        Some((python, frame, seed)) => python.key(thread, frame, seed),
        None => NO_STACK,
    }
}

/// For a span that needs no stack of its own, but tells its operators which is not theirs.
#[inline(always)]
pub fn pass(thread: &Thread) {
    current(thread);
}

#[inline(always)]
fn current(thread: &Thread) -> Option<(&'static Python, u64, u64)> {
    let seed = Some(SEED.load(Acquire)).filter(|&it| it != 0)?;
    let python = PYTHON.get()?.as_ref()?;
    let frame = python.innermost();
    match thread.depth.get() {
        0 => thread.outer_frame.set(frame),
        _ if frame == thread.outer_frame.get() => return None,
        _ => {}
    }
    (frame != 0).then_some((python, frame, seed))
}

impl Python {
    fn find(layout: PythonLayout) -> Option<Self> {
        let address = image::global;
        // After an `exec`, the layout may be another Python's.
        address(c"_PyRuntime").filter(|&it| it as u64 == layout.runtime)?;
        let own_state = address(c"PyGILState_GetThisThreadState")?;
        let is_finalizing = address(c"Py_IsFinalizing").or(address(c"_Py_IsFinalizing"))?;
        // SAFETY: these are CPython's signatures.
        unsafe {
            Some(Self {
                layout,
                own_state: mem::transmute::<usize, unsafe extern "C" fn() -> u64>(own_state),
                is_finalizing: mem::transmute::<usize, unsafe extern "C" fn() -> c_int>(
                    is_finalizing,
                ),
            })
        }
    }

    /// Zero on a thread without Python.
    #[inline(always)]
    fn innermost(&self) -> u64 {
        // SAFETY: a thread's state lives as long as the thread, until Python is finalized.
        unsafe {
            let state = (self.own_state)();
            if state == 0 || (self.is_finalizing)() != 0 {
                return 0;
            }
            match (
                read(state + self.layout.state_frame),
                self.layout.cframe_frame,
            ) {
                (frame, PythonLayout::NONE) | (frame @ 0, _) => frame,
                (holder, within) => read(holder + within),
            }
        }
    }

    /// From `frame` outwards, each frame's code, its instruction, and its module or zero.
    #[inline(always)]
    fn frames(&self, frame: u64) -> impl Iterator<Item = (u64, u32, u64)> {
        let (layout, module_code) = (&self.layout, MODULE_CODE.load(Relaxed));
        let previous = |&frame: &u64| {
            // SAFETY: here and below, the frame is a live one of this thread's.
            Some(unsafe { read(frame + layout.frame_previous) }).filter(|&it| it != 0)
        };
        let all = iter::successors(Some(frame), previous);
        // SAFETY: as above.
        let own = all.filter_map(move |frame| unsafe {
            if layout.frame_owner != PythonLayout::NONE
                && read::<u8>(frame + layout.frame_owner) >= PythonLayout::FIRST_INTERNAL_OWNER
            {
                return None;
            }
            let code = read::<u64>(frame + layout.frame_code) & PythonLayout::ADDRESS_BITS;
            let module = match code == module_code {
                true => read::<u64>(frame + layout.frame_locals) & PythonLayout::ADDRESS_BITS,
                false => 0,
            };
            (code != 0).then_some((code, read(frame + layout.frame_instruction), module))
        });
        own.take(MAX_FRAMES)
    }

    #[inline(never)]
    fn key(&self, thread: &Thread, frame: u64, seed: u64) -> u64 {
        let hash = self.frames(frame).fold(seed, |hash, (code, at, module)| {
            let word = code ^ u64::from(at).rotate_left(40) ^ module.rotate_left(17);
            let product = u128::from(hash ^ word) * 0x9e37_79b9_7f4a_7c15;
            product as u64 ^ (product >> 64) as u64
        });
        let (key, sent) = (hash | 1, &SENT[(hash >> 1) as usize % SENT.len()]);
        if sent.load(Acquire) != key {
            if self.finds_module_code(frame) {
                return self.key(thread, frame, seed);
            }
            if !self.send(thread, frame, key) {
                return NO_STACK;
            }
            sent.store(key, Release);
        }
        key
    }

    #[cold]
    fn finds_module_code(&self, frame: u64) -> bool {
        if MODULE_CODE.load(Relaxed) != 0 {
            return false;
        }
        // SAFETY: a frame keeps its code alive, and that its name. A string is longer than its
        // length says by at least the head of an ASCII string.
        let is_module_call = |&(code, ..): &(u64, _, _)| unsafe {
            let name: u64 = read(code + self.layout.code_name);
            let length: u64 = read(name + PythonLayout::OBJECT_LENGTH);
            let start = length.checked_sub(MODULE_CALL.len() as u64);
            start.is_some_and(|start| {
                let end: [u8; MODULE_CALL.len()] = read(name + self.layout.string_data + start);
                end == MODULE_CALL.as_bytes()
            })
        };
        let found = self.frames(frame).find(is_module_call);
        found
            .inspect(|it| MODULE_CODE.store(it.0, Relaxed))
            .is_some()
    }

    #[cold]
    fn send(&self, thread: &Thread, frame: u64, key: u64) -> bool {
        let (mut words, mut count) = ([0; PIECE_WORDS], 1);
        words[0] = key;
        for (code, instruction, module) in self.frames(frame) {
            let Some(room) = words.get_mut(count..count + 5) else {
                count += 1;
                break;
            };
            // SAFETY: the frame keeps its code and its `self` alive.
            unsafe {
                let [name, lines] = [self.layout.code_name, self.layout.code_lines];
                let fingerprint = fingerprint(read(code + name), read(code + lines));
                (room[0], room[1]) = (code, u64::from(fingerprint) << 32 | u64::from(instruction));
                count += 2;
                if module != 0 {
                    room[0] |= MODULE_FRAME;
                    (room[2], room[3]) = (module, read(module + PythonLayout::OBJECT_TYPE));
                    count += 2;
                }
            }
        }
        thread.describe(kind::STACK, &words[..count])
    }
}

/// # Safety
/// The address must be that of a `T`.
#[inline(always)]
unsafe fn read<T>(address: u64) -> T {
    // SAFETY: the caller vouches for it.
    unsafe { ptr::with_exposed_provenance::<T>(address as usize).read_unaligned() }
}
