//! What the system shows of a job: its threads' states and stalls, its stacks, and counters.
//!
//! Times are nanoseconds since the Unix epoch, and ids are those that the job itself sees.

use std::ops::Range;
use std::sync::Arc;

use crate::event::Tid;
use crate::sites::SiteId;

#[derive(Clone, Debug, PartialEq)]
pub enum SystemEvent {
    State(ThreadState),
    Stall(Stall),
    Stay(Stay),
    Sample(Sample),
    Counter(Counter),
}

impl SystemEvent {
    /// The stretch that it describes, unless it is an instant.
    pub fn times_mut(&mut self) -> Option<&mut Range<i64>> {
        match self {
            Self::State(ThreadState { times, .. })
            | Self::Stall(Stall { times, .. })
            | Self::Stay(Stay { times, .. }) => Some(times),
            Self::Sample(_) | Self::Counter(_) => None,
        }
    }

    /// When it was over.
    pub fn end_ns(&self) -> i64 {
        match self {
            Self::State(ThreadState { times, .. })
            | Self::Stall(Stall { times, .. })
            | Self::Stay(Stay { times, .. }) => times.end,
            Self::Sample(Sample { time_ns, .. }) | Self::Counter(Counter { time_ns, .. }) => {
                *time_ns
            }
        }
    }
}

/// A thread of the job, or of one of its descendants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Thread {
    /// `None` for the job itself, whose pid the writer knows.
    pub child: Option<u32>,
    pub tid: Tid,
}

/// A stretch that a thread spent in one state. Those of one thread never overlap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ThreadState {
    pub thread: Thread,
    /// The thread's name at the time.
    pub name: Option<Arc<str>>,
    pub state: State,
    pub times: Range<i64>,
}

/// The `thread_states.state` column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Running,
    /// Ready to run, and waiting for a core.
    Preempted,
    Sleeping,
    /// Blocked on I/O.
    Io,
}

/// A stretch in which a thread was kept from its own work, whether it ran or slept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stall {
    pub thread: Thread,
    pub cause: StallCause,
    /// Such as `fsync` or `torch.save`.
    pub detail: Option<&'static str>,
    pub times: Range<i64>,
}

/// The `stalls.cause` column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StallCause {
    /// It ran a garbage collection.
    Gc,
    /// It waited for the GIL.
    Gil,
    /// It read or wrote a file.
    Io,
}

/// A stretch for which it is known where in Python a thread was. It may overlap operators.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stay {
    pub thread: Thread,
    pub site: SiteId,
    pub basis: Basis,
    pub times: Range<i64>,
}

/// The `stays.basis` column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    /// The thread slept there throughout.
    Asleep,
    /// It ran no operator, and was seen there at the end.
    Sampled,
    /// It evaluated an autograd node that had been made there.
    Backward,
    /// An imported file has its Python frames.
    Frames,
}

/// Where a running thread was. Stacks are frames joined by `;`, outermost first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sample {
    pub thread: Thread,
    pub time_ns: i64,
    /// The CPU time that it stands for.
    pub period_ns: i64,
    /// Python's frames, each as `function (file:line)`.
    pub stack: Option<Arc<str>>,
    /// The native frames below the innermost Python frame, or all of them without one.
    pub native_stack: Option<Arc<str>>,
    /// As that of a [`crate::sites::Site`].
    pub source_line: Option<Arc<str>>,
    /// The classes of the `nn.Module`s that are being called, joined by `/`, outermost first.
    pub module: Option<Arc<str>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Counter {
    pub name: &'static str,
    /// `None` for a figure of the host.
    pub device: Option<u32>,
    pub time_ns: i64,
    pub value: f64,
}
