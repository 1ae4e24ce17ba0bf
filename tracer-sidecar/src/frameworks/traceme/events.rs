//! What `TraceMeRecorder::Consume` returns, as libstdc++ lays it out.
//!
//! No pointer is followed until the words around it have proved to be what they are taken for. So
//! a release with another layout is refused, and never misread.

use std::{ptr, slice};

use crate::process;

const UNKNOWN: &str = "its TraceMe events have another layout";
/// A deque's nodes hold as many elements as fit into 512 bytes.
const NODE_BYTES: usize = 512 / size_of::<Event>() * size_of::<Event>();
const DAY_NS: u64 = 86_400_000_000_000;

type Checked<T> = Result<T, &'static str>;

fn check(holds: bool) -> Checked<()> {
    holds.then_some(()).ok_or(UNKNOWN)
}

/// A `std::vector<ThreadEvents>`, with room for a release that returns more.
#[derive(Default)]
#[repr(C)]
pub struct Vector {
    begin: usize,
    end: usize,
    capacity: usize,
    spare: [usize; 29],
}

#[repr(C)]
pub struct ThreadEvents {
    id: u64,
    name: Text,
    /// The rest is a `std::deque<Event>`.
    nodes: usize,
    node_count: usize,
    start: Cursor,
    finish: Cursor,
}

#[repr(C)]
struct Cursor {
    current: usize,
    first: usize,
    last: usize,
    node: usize,
}

#[repr(C)]
struct Event {
    name: Text,
    /// One of them is negative in half of a span.
    start_ns: i64,
    end_ns: i64,
}

/// A `std::string`. A short one lies in `local`, where a long one has its capacity.
#[repr(C)]
struct Text {
    data: usize,
    length: usize,
    local: [usize; 2],
}

impl Vector {
    pub fn threads(&self) -> Checked<&[ThreadEvents]> {
        check(self.spare == [0; _] && self.begin <= self.end && self.end <= self.capacity)?;
        let bytes = self.end - self.begin;
        if bytes == 0 {
            return Ok(&[]);
        }
        check(is_allocation(self.begin) && bytes.is_multiple_of(size_of::<ThreadEvents>()))?;
        let count = bytes / size_of::<ThreadEvents>();
        // SAFETY: the vector owns these bytes, and any are a value of the type.
        Ok(unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.begin), count) })
    }
}

impl ThreadEvents {
    /// Some releases have only these 32 bits.
    pub fn id(&self) -> u32 {
        self.id as u32
    }

    pub fn name(&self) -> Checked<&[u8]> {
        self.check_deque()?;
        self.name.bytes()
    }

    /// Visits the name, the start and the end of each whole span.
    pub fn for_each(&self, mut visit: impl FnMut(&[u8], i64, i64)) -> Checked<()> {
        self.check_deque()?;
        let (start, finish, now_ns) = (&self.start, &self.finish, process::now_ns());
        for node in (start.node..=finish.node).step_by(size_of::<usize>()) {
            // SAFETY: it lies in the deque's table of nodes, between two that are in use.
            let first: usize = unsafe { *ptr::with_exposed_provenance(node) };
            let from = if node == start.node {
                start.current
            } else {
                first
            };
            let until = if node == finish.node {
                finish.current
            } else {
                first + NODE_BYTES
            };
            check(first <= from && until <= first + NODE_BYTES)?;
            for address in (from..until).step_by(size_of::<Event>()) {
                // SAFETY: it lies in that node, and any bytes are a value of the type.
                let event: &Event = unsafe { &*ptr::with_exposed_provenance(address) };
                check(event.end_ns.abs_diff(now_ns) < DAY_NS)?;
                if (1..=event.end_ns).contains(&event.start_ns) {
                    visit(event.name.bytes()?, event.start_ns, event.end_ns);
                }
            }
        }
        Ok(())
    }

    fn check_deque(&self) -> Checked<()> {
        let holds = |it: &Cursor| {
            it.last.wrapping_sub(it.first) == NODE_BYTES
                && (it.first..it.last).contains(&it.current)
                && (it.current - it.first).is_multiple_of(size_of::<Event>())
                && it.node.wrapping_sub(self.nodes) / size_of::<usize>() < self.node_count
                && is_allocation(it.node)
        };
        check(holds(&self.start) && holds(&self.finish) && self.start.node <= self.finish.node)
    }
}

impl Text {
    fn bytes(&self) -> Checked<&[u8]> {
        check(match self.data == self.local.as_ptr().addr() {
            true => self.length < size_of_val(&self.local),
            false => {
                let capacity = self.local[0];
                is_allocation(self.data)
                    && self.length <= capacity
                    && (16..1 << 30).contains(&capacity)
            }
        })?;
        // SAFETY: the string owns that many bytes.
        Ok(unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.data), self.length) })
    }
}

fn is_allocation(address: usize) -> bool {
    address.is_multiple_of(8) && (1 << 16..1 << 56).contains(&address)
}
