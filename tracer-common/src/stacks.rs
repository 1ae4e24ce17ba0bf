//! What the stack sampler and the collector share.

use bytemuck::{Pod, Zeroable};

pub const RING_BYTES: u32 = 8 << 20;
pub const PAGE: u64 = 4096;
pub const MAX_PYTHON_FRAMES: usize = 192;
/// How much of a thread's native stack is copied, for the collector to unwind.
pub const MAX_STACK_BYTES: usize = 24 << 10;

/// The function through which every `nn.Module` is called. In `_call_impl`, `self` is a cell.
pub const MODULE_CALL: &str = "_wrapped_call_impl";

/// The one entry of the `STACKS_SETTINGS` map.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Settings {
    /// Identifies the job's pid namespace.
    pub namespace_device: u64,
    pub namespace_inode: u64,
    pub python: PythonLayout,
}

/// Where an interpreter keeps each field, named as `structure_field`, in bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct PythonLayout {
    /// The address of `_PyRuntime`, which tells whose layout it is.
    pub runtime: u64,
    /// The address of the pointer to the first thread state, or zero without a known Python.
    pub first_state: u64,
    pub state_next: u64,
    pub state_thread: u64,
    pub state_frame: u64,
    /// Where the frame is in the structure that `state_frame` leads to, or [`Self::NONE`].
    pub cframe_frame: u64,
    pub frame_previous: u64,
    pub frame_code: u64,
    pub frame_instruction: u64,
    /// Or [`Self::NONE`], if every frame is a function's.
    pub frame_owner: u64,
    pub frame_locals: u64,
    pub code_name: u64,
    pub code_lines: u64,
    /// Where the characters of an ASCII string are.
    pub string_data: u64,
}

impl PythonLayout {
    pub const NONE: u64 = u64::MAX;
    pub const WORDS: usize = size_of::<Self>() / 8;
    /// These two are the same in every release.
    pub const OBJECT_TYPE: u64 = 8;
    pub const OBJECT_LENGTH: u64 = 16;
    /// Where glibc keeps the thread's id in a `pthread_t`.
    pub const PTHREAD_TID: u64 = 0x2d0;
    /// From 3.14, the low bits of a reference say whether it is counted.
    pub const ADDRESS_BITS: u64 = !3;
    /// Frames with an owner from this one on are the interpreter's own.
    pub const FIRST_INTERNAL_OWNER: u8 = 3;
}

/// How every record starts. Its Python frames follow, and then its native stack from the
/// start of the stack pointer's page.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Header {
    /// `CLOCK_MONOTONIC`.
    pub time_ns: u64,
    /// Where the thread is in its own code. All are zero if that is not known.
    pub instruction_pointer: u64,
    pub stack_pointer: u64,
    pub frame_pointer: u64,
    /// Both are those of the job's pid namespace.
    pub pid: u64,
    pub tid: u32,
    pub python_frames: u16,
    pub is_in_kernel: u8,
    /// Whether the Python frames stop short of the outermost.
    pub is_cut: u8,
}

/// They come innermost first.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct PythonFrame {
    pub code: u64,
    /// Its first local, which in a method is `self`, and the type of that.
    pub first: u64,
    pub first_type: u64,
    /// The low half of the frame's field: an index, or part of an address within the code.
    pub instruction: u32,
    /// Tells this code from other code that has had its address.
    pub fingerprint: u32,
}

/// `name` and `lines` are the addresses of those parts of a code object.
#[inline(always)]
pub const fn fingerprint(name: u64, lines: u64) -> u32 {
    (name as u32).rotate_left(16) ^ lines as u32
}
