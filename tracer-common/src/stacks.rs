//! What the stack sampler and the collector share.

use bytemuck::{Pod, Zeroable};

pub const RING_BYTES: u32 = 8 << 20;
pub const PAGE: u64 = 4096;
pub const MAX_PYTHON_FRAMES: usize = 192;
/// How much of a thread's native stack is copied, for the collector to unwind.
pub const MAX_STACK_BYTES: usize = 24 << 10;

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
}

impl PythonLayout {
    pub const NONE: u64 = u64::MAX;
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
    pub tid: u32,
    pub python_frames: u16,
    pub is_in_kernel: u8,
    /// Whether the Python frames stop short of the outermost.
    pub is_cut: u8,
}

/// They come innermost first.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct PythonFrame {
    pub code: u64,
    /// The type of its first local, which in a method is `self`.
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
