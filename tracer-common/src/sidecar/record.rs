//! The records in the ring: a [`Tag`], a fixed part and, for some, text padded with zeros.
//! Times are nanoseconds since the Unix epoch, or zero where CUPTI had none.

use bytemuck::{Pod, Zeroable};

/// Longer text is cut.
pub const MAX_TEXT_BYTES: usize = 32 << 10;

/// The first word of a record.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct Tag {
    pub kind: u32,
    /// How many words follow.
    pub words: u32,
}

/// The fixed part of a record. It is a whole number of aligned words.
pub trait Record: Pod {
    const KIND: u32;

    fn words(&self) -> &[u64] {
        bytemuck::cast_slice(core::slice::from_ref(self))
    }
}

/// Gives `id` to the text that follows. Ids count from zero, and may start again from there.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Name {
    pub id: u64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Api {
    pub start_ns: i64,
    pub end_ns: i64,
    pub tid: u32,
    pub correlation_id: u32,
    /// An index into [`super::calls::CALLS`].
    pub call: u64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Execution {
    pub start_ns: i64,
    pub end_ns: i64,
    pub correlation_id: u32,
    pub device: u32,
    pub stream: u32,
    pub graph_id: u32,
    pub graph_node_id: u64,
    /// The `serial` of the [`Captured`] that the node is a copy of, or zero.
    pub captured: u64,
}

/// A thread has just put a node into a graph.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Captured {
    /// Rises through a whole trace.
    pub serial: u64,
    pub time_ns: i64,
    pub tid: u64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Kernel {
    pub execution: Execution,
    pub name: u64,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub registers: u32,
    pub shared_memory: u32,
}

/// A copy or a memset.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Transfer {
    pub execution: Execution,
    pub bytes: u64,
    /// One of the constants below.
    pub kind: u32,
    /// Non-zero if either side is pageable host memory.
    pub pageable: u32,
}

impl Transfer {
    pub const OTHER: u32 = 0;
    pub const HOST_TO_DEVICE: u32 = 1;
    pub const DEVICE_TO_HOST: u32 = 2;
    pub const DEVICE_TO_DEVICE: u32 = 3;
    pub const HOST_TO_HOST: u32 = 4;
    pub const PEER_TO_PEER: u32 = 5;
    pub const MEMSET: u32 = 6;
}

/// Its name follows. One device may be sent several times.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Device {
    pub memory_bytes: u64,
    pub id: u32,
    pub multiprocessors: u32,
    pub compute_capability: [u32; 2],
    pub uuid: [u8; 16],
}

impl Record for Name {
    const KIND: u32 = 1;
}
impl Record for Api {
    const KIND: u32 = 2;
}
impl Record for Kernel {
    const KIND: u32 = 3;
}
impl Record for Transfer {
    const KIND: u32 = 4;
}
impl Record for Device {
    const KIND: u32 = 5;
}
impl Record for Captured {
    const KIND: u32 = 6;
}
