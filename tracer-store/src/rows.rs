//! Finished rows: what the join, or anything else that makes a trace, gives to the writer.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::collectives::{Backend, Detail, Operation};
pub use crate::event::Status;
use crate::event::{Allocation, CallClass, Kernel, NameId, SpanKind, Tid, Transfer, TransferKind};
use crate::exit::Shortage;
use crate::names::Names;
use crate::sites::{Activity, Provenance, Site, SiteId};
use crate::system::{Basis, StallCause, State, SystemEvent};

/// Takes rows. Their order is free, but rows in order of time take the least room.
pub trait Sink {
    fn op(&mut self, row: OpRow);
    fn call(&mut self, row: CallRow);
    fn kernel(&mut self, row: KernelRow);
    fn copy(&mut self, row: CopyRow);
    fn step(&mut self, row: StepRow);
    fn memory(&mut self, row: MemoryRow);
    /// A sink that has no use for these may leave it out.
    fn system(&mut self, _row: SystemRow) {}
    fn collective(&mut self, _row: CollectiveRow) {}
}

/// A sink that also has the table that its rows' names come from.
pub trait NamedSink: Sink {
    fn names(&mut self) -> &mut Names;
    /// Equal sites have one id. `None` if there is no room for it, or no use.
    fn site(&mut self, _site: Site) -> Option<SiteId> {
        None
    }
    /// Counts a site that its maker had no room for.
    fn site_dropped(&mut self) {}
}

/// Tells a row from the others of its table and rank. The writer makes a trace-wide id of it.
pub type Serial = NonZeroU64;

/// The traced process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    pub rank: i32,
    pub pid: u32,
    pub host: String,
    pub command: String,
    /// What recorded it: `systrace`, or the profiler whose file was imported.
    pub tool: &'static str,
    /// The `--level` of the capture, or the one that an imported file amounts to.
    pub level: &'static str,
}

#[derive(Clone, Debug)]
pub struct OpRow {
    pub serial: Serial,
    pub parent: Option<Serial>,
    pub kind: SpanKind,
    pub name: NameId,
    pub tid: Tid,
    pub step: Option<u32>,
    pub start_ns: i64,
    pub dur_ns: Option<i64>,
    pub status: Status,
    pub inputs: Option<Arc<Inputs>>,
    pub provenance: Provenance,
}

/// The `input_shapes`, `input_dtypes`, `input_values` and `flops` of an op. Equal ones are mostly shared.
#[derive(Debug)]
pub struct Inputs {
    pub shapes: Option<String>,
    pub dtypes: Option<String>,
    pub values: Option<String>,
    pub flops: Option<i64>,
    /// The text of all descriptions that exist.
    live_bytes: Arc<AtomicUsize>,
}

impl Inputs {
    /// Its text counts in `live_bytes` until it is dropped.
    pub fn new(
        [shapes, dtypes, values]: [Option<String>; 3],
        flops: Option<i64>,
        live_bytes: &Arc<AtomicUsize>,
    ) -> Self {
        let inputs = Self {
            shapes,
            dtypes,
            values,
            flops,
            live_bytes: Arc::clone(live_bytes),
        };
        live_bytes.fetch_add(inputs.bytes(), Relaxed);
        inputs
    }

    pub fn bytes(&self) -> usize {
        let texts = self.shapes.iter().chain(&self.dtypes).chain(&self.values);
        texts.map(String::capacity).sum()
    }
}

impl Drop for Inputs {
    fn drop(&mut self) {
        self.live_bytes.fetch_sub(self.bytes(), Relaxed);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallRow {
    pub serial: Serial,
    pub op: Option<Serial>,
    pub name: NameId,
    pub class: CallClass,
    pub correlation_id: Option<u32>,
    pub tid: Tid,
    pub step: Option<u32>,
    pub start_ns: i64,
    pub dur_ns: Option<i64>,
}

/// What a kernel or a copy is put down to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attribution {
    pub call: Option<Serial>,
    pub op: Option<Serial>,
    /// The op that put the work into its graph.
    pub graph_op: Option<Serial>,
    pub step: Option<u32>,
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelRow {
    pub attribution: Attribution,
    /// Its name is stored as it is, so demangle it first.
    pub kernel: Kernel,
    /// That of the innermost span around its launch.
    pub op_name: Option<NameId>,
    pub op_inferred: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CopyRow {
    pub attribution: Attribution,
    pub transfer: Transfer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepRow {
    pub step: u32,
    pub start_ns: i64,
    pub dur_ns: i64,
    pub probed: bool,
    pub source: StepSource,
    pub microbatches: Option<u64>,
    /// The thread of a step that ends with its own work, as a request does. Such steps may have
    /// time between them, and those of several threads may overlap.
    pub tid: Option<Tid>,
    pub phase: Option<StepPhase>,
}

/// The `steps.phase` column: what a language model does in a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StepPhase {
    Prefill,
    Decode,
    /// Prompts and running requests in one batch.
    Mixed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryRow {
    pub op: Option<Serial>,
    pub step: Option<u32>,
    pub allocation: Allocation,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SystemRow {
    /// Only a sample has one.
    pub step: Option<u32>,
    pub event: SystemEvent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CollectiveRow {
    pub detail: Detail,
    pub backend: Backend,
    pub status: Status,
    pub step: Option<u32>,
    /// Of its kernel, if it has one.
    pub start_ns: i64,
    pub dur_ns: Option<i64>,
    /// The thread that called it, and when.
    pub called: Option<(Tid, i64)>,
    /// The launch of its kernel, and the op around that.
    pub call: Option<Serial>,
    pub op: Option<Serial>,
    pub stream: Option<u32>,
}

impl CollectiveRow {
    /// One that has not ended.
    pub fn on_host(backend: Backend, detail: Detail, tid: Tid, start_ns: i64) -> Self {
        Self {
            detail,
            backend,
            status: Status::Open,
            step: None,
            start_ns,
            dur_ns: None,
            called: Some((tid, start_ns)),
            call: None,
            op: None,
            stream: None,
        }
    }

    pub fn ended(self, end_ns: i64, status: Status) -> Self {
        let dur_ns = Some((end_ns - self.start_ns).max(0));
        Self {
            dur_ns,
            status,
            ..self
        }
    }
}

/// One part of what the capture measured of its own cost.
#[derive(Clone, Debug, PartialEq)]
pub struct InflationRow {
    /// `baseline`, `total`, `cupti`, `probes` or `after_detach`.
    pub part: &'static str,
    pub steps: u64,
    pub step_ns: Option<i64>,
    /// Of the baseline's step time. `None` also where the interval is too wide to give a figure.
    pub share: Option<f64>,
    /// The ends of the share's 95% interval.
    pub interval: Option<(f64, f64)>,
    pub note: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceRow {
    pub source: &'static str,
    pub start_ns: Option<i64>,
    pub end_ns: Option<i64>,
    pub note: Option<String>,
    pub tier: Option<Tier>,
}

/// What recorded a job's operators and steps: the `sources.tier` column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    Stubs,
    Uprobes,
    Observer,
}

impl Tier {
    pub const ALL: [Self; 3] = [Self::Stubs, Self::Uprobes, Self::Observer];

    pub fn name(self) -> &'static str {
        match self {
            Self::Stubs => "stubs",
            Self::Uprobes => "uprobes",
            Self::Observer => "observer",
        }
    }
}

/// The `origin` column of kernels and copies. Of those that apply, the first counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    Graph,
    Collective,
    Compiled,
    Op,
    None,
}

/// The `steps.source` column: what ended the step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepSource {
    Optimizer,
    Scaler,
    ZeroGrad,
    Backward,
    DataLoader,
    Named,
    /// A call of a function that is known to be a server's or a framework's step.
    Function,
    /// The period of the operators or the launches.
    Pattern,
    /// An imported file marks its own steps.
    Profiler,
}

/// An enum that is stored as text.
pub trait Label: Copy {
    /// Every text, in the order of [`Self::index`].
    const TEXTS: &[&str];

    fn index(self) -> usize;

    /// The inverse of [`Self::index`].
    fn from_index(index: usize) -> Option<Self>;

    fn text(self) -> &'static str {
        Self::TEXTS[self.index()]
    }

    fn from_text(text: &str) -> Option<Self> {
        Self::from_index(Self::TEXTS.iter().position(|known| *known == text)?)
    }
}

macro_rules! labels {
    ($type:ident { $($variant:ident => $text:literal),* $(,)? }) => {
        impl Label for $type {
            const TEXTS: &[&str] = &[$($text),*];

            fn index(self) -> usize {
                enum Position { $($variant),* }
                match self {
                    $($type::$variant => Position::$variant as usize),*
                }
            }

            fn from_index(index: usize) -> Option<Self> {
                [$($type::$variant),*].get(index).copied()
            }
        }
    };
}

labels!(SpanKind {
    Op => "op",
    Autograd => "autograd",
    Annotation => "annotation",
    Python => "python",
});
labels!(Status { Ok => "ok", Unwound => "unwound", Lost => "lost", Open => "open" });
labels!(State { Running => "running", Preempted => "preempted", Sleeping => "sleeping", Io => "io" });
labels!(StallCause { Gc => "gc", Gil => "gil", Io => "io" });
labels!(Basis { Asleep => "asleep", Sampled => "sampled", Backward => "backward", Frames => "frames" });
labels!(Activity { Input => "input", Checkpoint => "checkpoint", Compilation => "compilation" });
labels!(Shortage { Host => "host", Device => "device", Killed => "killed" });
labels!(CallClass {
    Launch => "launch",
    GraphLaunch => "graph_launch",
    Copy => "copy",
    Memset => "memset",
    Sync => "sync",
    Other => "other",
});
labels!(Origin {
    Graph => "graph",
    Collective => "collective",
    Compiled => "compiled",
    Op => "op",
    None => "none",
});
labels!(TransferKind {
    HostToDevice => "HtoD",
    DeviceToHost => "DtoH",
    DeviceToDevice => "DtoD",
    HostToHost => "HtoH",
    PeerToPeer => "PtoP",
    Memset => "memset",
    Other => "other",
});
labels!(StepSource {
    Optimizer => "optimizer",
    Scaler => "scaler",
    ZeroGrad => "zero_grad",
    Backward => "backward",
    DataLoader => "dataloader",
    Named => "step_on",
    Function => "function",
    Pattern => "pattern",
    Profiler => "profiler",
});
labels!(StepPhase { Prefill => "prefill", Decode => "decode", Mixed => "mixed" });
labels!(Backend {
    Nccl => "nccl",
    Hccl => "hccl",
    Gloo => "gloo",
    C10d => "c10d",
    Custom => "custom",
});
labels!(Operation {
    AllReduce => "all_reduce",
    AllGather => "all_gather",
    ReduceScatter => "reduce_scatter",
    AllToAll => "all_to_all",
    Broadcast => "broadcast",
    Reduce => "reduce",
    Gather => "gather",
    Scatter => "scatter",
    Send => "send",
    Recv => "recv",
    SendRecv => "send_recv",
    Barrier => "barrier",
    Unknown => "unknown",
});
