//! Events as records of a fixed size, which can be sorted on disk. Their times are the file's.

use std::cmp::Reverse;

use bytemuck::{Pod, Zeroable};
use rustc_hash::FxHashMap;
use tracer_join::Sourced;
use tracer_store::event::{CallClass, NameId, SpanKind, TransferKind, UNKNOWN};
use tracer_store::rows::{Label, Origin, Status};
use tracer_store::sites::SiteId;

use super::sorter::Record;

/// For an id that an event lacks.
pub const NO_ID: i64 = i64::MIN;
/// For times that an event lacks. The parsed file counts it, and leaves it out.
pub const NO_TIMES: (i64, i64) = (0, -1);

/// One of the processes in a file, each of which becomes a rank.
pub type Slot = u32;

/// A thread, by its number in the parsed file.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Thread {
    pub slot: Slot,
    pub index: u32,
}

/// What a host thread did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Span(SpanKind, Status),
    /// With `Status::Lost` if its duration is unknown.
    Call(CallClass, Status),
    /// Leaves a task, by its id, for another thread.
    Enqueue,
    /// Runs such a task.
    Dequeue,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Host {
    pub start_ns: i64,
    pub end_ns: i64,
    /// A span's key, or a call's correlation id.
    pub id: i64,
    /// The key of a call's op. For a span, see [`Self::source`].
    pub owner: i64,
    pub thread: Thread,
    pub name: u32,
    /// A number from [`super::Shapes`], or [`UNKNOWN`].
    pub inputs: u32,
    /// The last says what `owner` is for a span.
    activity: [u8; 4],
    /// In an export: [`site_number`] of its site, or zero.
    site: u32,
}

/// Enough of a site's id to tell it from the others of its rank.
pub fn site_number(id: i64) -> u32 {
    (id ^ id >> 53 << 20) as u32
}

impl Host {
    pub fn new(activity: Activity, thread: Thread, name: NameId, times: (i64, i64)) -> Self {
        let mut host = Self {
            start_ns: times.0,
            end_ns: times.1,
            id: NO_ID,
            owner: NO_ID,
            thread,
            name: name.0,
            inputs: UNKNOWN,
            activity: [0; 4],
            site: 0,
        };
        host.set_activity(activity);
        host
    }

    pub fn set_activity(&mut self, activity: Activity) {
        // The first number orders events that start together.
        let numbers = match activity {
            Activity::Dequeue => [0; 3],
            Activity::Span(kind, status) => [1, kind.index(), status.index()],
            Activity::Enqueue => [2; 3],
            Activity::Call(class, status) => [3, class.index(), status.index()],
        };
        self.activity[..3].copy_from_slice(&numbers.map(|number| number as u8));
    }

    pub fn set_sequence(&mut self, sequence: i64, is_node: bool) {
        (self.owner, self.activity[3]) = (sequence, if is_node { 1 } else { 2 });
    }

    /// As an export gives them.
    pub fn set_provenance(&mut self, site: Option<i64>, forward: Option<i64>, is_backward: bool) {
        (self.site, self.owner) = (site.map_or(0, site_number), forward.unwrap_or(NO_ID));
        self.activity[3] = 3 + u8::from(is_backward);
    }

    /// `sites` are an export's, by their numbers.
    pub fn source(&self, sites: &FxHashMap<u32, SiteId>) -> Sourced {
        match self.activity[3] {
            0 => Sourced::Unsaid,
            1 => Sourced::Node(self.owner as u64),
            2 => Sourced::Maker(self.owner as u64),
            given => Sourced::Given {
                site: sites.get(&self.site).copied(),
                forward: (self.owner != NO_ID).then_some(self.owner),
                is_backward: given > 3,
            },
        }
    }

    pub fn activity(&self) -> Activity {
        match self.activity {
            [0, ..] => Activity::Dequeue,
            [1, kind, status, ..] => Activity::Span(label(kind), label(status)),
            [2, ..] => Activity::Enqueue,
            [_, class, status, ..] => Activity::Call(label(class), label(status)),
        }
    }
}

impl Record for Host {
    type Key = (Slot, i64, u8, Reverse<i64>);

    #[inline]
    fn key(&self) -> Self::Key {
        let is_open = self.activity[2] == Status::Open.index() as u8;
        let end_ns = if is_open { i64::MAX } else { self.end_ns };
        (
            self.thread.slot,
            self.start_ns,
            self.activity[0],
            Reverse(end_ns),
        )
    }
}

/// Sizes and addresses that are unknown are `u64::MAX`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Memory {
    pub time_ns: i64,
    pub bytes: i64,
    pub address: u64,
    pub allocated_bytes: u64,
    pub reserved_bytes: u64,
    /// Negative for the host.
    pub device: i64,
    pub thread: Thread,
}

impl Record for Memory {
    type Key = (Slot, i64);

    fn key(&self) -> Self::Key {
        (self.thread.slot, self.time_ns)
    }
}

/// Where and when work ran on a device.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Placement {
    pub correlation_id: i64,
    pub start_ns: i64,
    pub end_ns: i64,
    pub slot: Slot,
    pub device: u32,
    pub stream: u32,
    /// Zero outside a graph.
    pub graph_id: u32,
}

/// A kernel's launch configuration. Any figure may be [`UNKNOWN`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Geometry {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub registers: u32,
    pub shared_memory: u32,
}

impl Geometry {
    pub const UNKNOWN: Self = Self {
        grid: [UNKNOWN; 3],
        block: [UNKNOWN; 3],
        registers: UNKNOWN,
        shared_memory: UNKNOWN,
    };
}

#[derive(Clone, Copy)]
pub enum Task {
    Kernel(NameId, Geometry),
    Copy {
        kind: TransferKind,
        bytes: Option<u64>,
        pageable: Option<bool>,
    },
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Work {
    pub placement: Placement,
    geometry: Geometry,
    bytes: u64,
    /// What an export says of these two, or [`UNKNOWN`].
    pub step: u32,
    pub inferred_op: u32,
    name: u32,
    is_copy: u8,
    kind: u8,
    /// 2 for `None`.
    pageable: u8,
    origin: u8,
}

impl Work {
    /// `origin` is what the file itself tells of it.
    pub fn new(placement: Placement, task: Task, origin: Origin) -> Self {
        let mut work = Self {
            placement,
            origin: origin.index() as u8,
            step: UNKNOWN,
            inferred_op: UNKNOWN,
            ..Self::zeroed()
        };
        match task {
            Task::Kernel(name, geometry) => (work.name, work.geometry) = (name.0, geometry),
            Task::Copy {
                kind,
                bytes,
                pageable,
            } => {
                (work.is_copy, work.kind) = (1, kind.index() as u8);
                work.bytes = bytes.unwrap_or(u64::MAX);
                work.pageable = pageable.map_or(2, u8::from);
            }
        }
        work
    }

    /// A kernel has no bytes, so they hold the number of its collective in the parsed file.
    pub fn with_collective(mut self, number: Option<usize>) -> Self {
        if self.is_copy == 0 {
            self.bytes = number.map_or(0, |it| it as u64 + 1);
        }
        self
    }

    pub fn collective(&self) -> Option<usize> {
        (self.bytes as usize)
            .checked_sub(1)
            .filter(|_| self.is_copy == 0)
    }

    pub fn task(&self) -> Task {
        if self.is_copy == 0 {
            return Task::Kernel(NameId(self.name), self.geometry);
        }
        Task::Copy {
            kind: label(self.kind),
            bytes: (self.bytes != u64::MAX).then_some(self.bytes),
            pageable: (self.pageable != 2).then_some(self.pageable == 1),
        }
    }

    pub fn origin(&self) -> Origin {
        label(self.origin)
    }
}

impl Record for Work {
    type Key = (Slot, i64, i64);

    fn key(&self) -> Self::Key {
        let placement = &self.placement;
        (placement.slot, placement.correlation_id, placement.start_ns)
    }
}

pub fn label<L: Label>(index: u8) -> L {
    L::from_index(index.into()).expect("it was stored from a label")
}
