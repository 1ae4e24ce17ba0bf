//! What a capture feeds to the join. Every time is in nanoseconds since the Unix epoch, and every
//! thread id is the one that the job itself sees.

use crate::sites::SiteId;

/// Stands for a figure of a [`Kernel`] or a [`Device`] that an imported file lacks, and is stored
/// as NULL. For a size or an address, `u64::MAX` does.
pub const UNKNOWN: u32 = u32::MAX;

/// A string in the recorder's name table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NameId(pub u32);

/// A thread id in the job's own pid namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tid(pub u32);

/// Ties a [`HostEvent::Close`] to its [`HostEvent::Open`]. Unique among a thread's open spans.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SpanToken(pub u64);

/// The `ops.kind` of a span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpanKind {
    /// A dispatched operator, such as `aten::mm`.
    Op,
    /// Work of the autograd engine. The span named [`BACKWARD`] is one whole backward pass.
    Autograd,
    /// A `record_function` range.
    Annotation,
    /// A Python function. Only imports have these.
    Python,
}

/// The name of the span that covers a backward pass, on the thread that asked for it.
pub const BACKWARD: &str = "backward";

/// How a span ended: the `ops.status` column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Returned,
    /// An exception left it. It ends where the exception was caught.
    Unwound,
    /// Its end was not seen, so its duration is unknown.
    Lost,
}

/// The `ops.status` column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Ok,
    Unwound,
    Lost,
    Open,
}

/// What a CUDA call does. A probe and CUPTI may name one call differently, since the runtime calls
/// the driver, but they agree on its class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CallClass {
    Launch,
    GraphLaunch,
    Copy,
    Memset,
    Sync,
    /// Any other call. A capture has only those that make a stream wait for an event.
    Other,
}

/// Something that a host thread did. Each thread's events come in order; threads interleave with
/// a little skew.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostEvent {
    Open {
        tid: Tid,
        time_ns: i64,
        token: SpanToken,
        kind: SpanKind,
        name: NameId,
    },
    /// `tid` is the thread that opened the span. Annotations need not close in reverse order.
    Close {
        tid: Tid,
        time_ns: i64,
        token: SpanToken,
        ending: Ending,
    },
    /// The entry of a CUDA call, reported once even where the runtime calls the driver. The time
    /// is just before CUPTI's record starts or, for a driver probe under a runtime call, inside it.
    Call {
        tid: Tid,
        time_ns: i64,
        class: CallClass,
        name: NameId,
    },
}

impl HostEvent {
    pub fn tid(self) -> Tid {
        let (Self::Open { tid, .. } | Self::Close { tid, .. } | Self::Call { tid, .. }) = self;
        tid
    }

    pub fn time_ns(mut self) -> i64 {
        *self.time_ns_mut()
    }

    pub fn time_ns_mut(&mut self) -> &mut i64 {
        let (Self::Open { time_ns, .. } | Self::Close { time_ns, .. } | Self::Call { time_ns, .. }) =
            self;
        time_ns
    }
}

/// A CUPTI record. These come late and in any order. A time of zero is one that CUPTI lacked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceEvent {
    Api(ApiCall),
    Kernel(Kernel),
    Copy(Transfer),
    Device(Device),
    Captured(Captured),
}

/// A thread put a node into a graph. It comes before any work of that node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Captured {
    /// Rises from one to the next.
    pub serial: u64,
    pub tid: Tid,
    pub time_ns: i64,
}

/// The node of a graph that a piece of work is a run of. Zero stands for unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GraphNode {
    pub id: u64,
    /// The `serial` of its [`Captured`].
    pub captured: u64,
}

/// One CUDA call. A runtime call and the driver call inside it may both come, with one id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ApiCall {
    pub tid: Tid,
    pub correlation_id: u32,
    pub start_ns: i64,
    pub end_ns: i64,
    pub class: CallClass,
    pub is_driver: bool,
    pub name: NameId,
}

/// Where and when a piece of work ran on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Execution {
    pub correlation_id: u32,
    pub device: u32,
    pub stream: u32,
    /// Zero unless a graph launch ran it.
    pub graph_id: u32,
    pub node: GraphNode,
    pub start_ns: i64,
    pub end_ns: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel {
    pub execution: Execution,
    /// As CUPTI gives it, so usually mangled.
    pub name: NameId,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub registers: u32,
    /// Static plus dynamic, in bytes.
    pub shared_memory: u32,
}

/// A copy or a memset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    pub execution: Execution,
    pub kind: TransferKind,
    pub bytes: u64,
    /// Whether the host side is pageable memory. `None` where no host memory takes part.
    pub pageable: Option<bool>,
}

/// The `copies.kind` column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransferKind {
    HostToDevice,
    DeviceToHost,
    DeviceToDevice,
    HostToHost,
    PeerToPeer,
    Memset,
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub id: u32,
    pub name: String,
    pub memory_bytes: u64,
    pub multiprocessors: u32,
    pub compute_capability: (u32, u32),
}

/// One argument of an operator, as far as shapes and FLOPs need it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Input {
    /// `dtype` is spelt as torch.profiler spells it: `float`, `long int`, `c10::BFloat16`.
    Tensor {
        sizes: Vec<i64>,
        dtype: &'static str,
    },
    /// The sizes of each tensor in a list.
    Tensors(Vec<Vec<i64>>),
    /// An integer, or a boolean as 0 or 1.
    Int(i64),
    Ints(Vec<i64>),
    /// Any other number.
    Scalar,
    Other,
}

/// An allocation by one of PyTorch's allocators or, with negative `bytes`, a free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    pub tid: Tid,
    pub time_ns: i64,
    /// `None` for host memory.
    pub device: Option<u32>,
    pub address: u64,
    pub bytes: i64,
    /// The allocator's totals afterwards, where it reports them.
    pub allocated_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    /// Where it was made, if not at the site of the span around it.
    pub site: Option<SiteId>,
}
