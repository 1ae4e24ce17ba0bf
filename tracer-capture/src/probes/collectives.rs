//! Turns the hits on NCCL and gloo into calls of collectives.

use rustc_hash::FxHashMap;
use tracer_common::probe::{Action, Arguments, Hit};
use tracer_process::job::memory::Memory;
use tracer_store::collectives::{Call, Course, Detail, Operation};
use tracer_store::event::Tid;
use tracer_store::rows::Status;

use super::plan::{Members, Part};

/// By `ncclDataType_t`.
const ELEMENT_BYTES: [u64; 12] = [1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1];
/// A communicator may be destroyed, and its address given to another.
const REREAD_NS: i64 = 1_000_000_000;
/// NCCL starts a call's work within this long. Other libraries have streams wait too.
const LAUNCH_NS: i64 = 100_000_000;
const MAX_KNOWN: usize = 4096;
const MAX_GROUP_SIZE: u32 = 1 << 24;

#[derive(Clone, Copy)]
struct Communicator {
    number: u32,
    /// Its own rank, and its size.
    members: Option<(u32, u32)>,
    read_ns: i64,
}

#[derive(Default)]
struct Thread {
    group_depth: u32,
    batch: u64,
    /// The function, the detail and the stack pointer of the latest call of NCCL.
    latest: Option<(u32, Detail, u64)>,
    /// The batch of that call, and when it was made.
    latest_batch: Option<(u64, i64)>,
    /// The largest that gloo has made since the last algorithm.
    buffer_bytes: Option<u64>,
    /// gloo's algorithm, and the stack pointer that it was entered with.
    running: Option<(Call, u64)>,
}

#[derive(Default)]
pub struct Collectives {
    pub memory: Option<Memory>,
    threads: FxHashMap<Tid, Thread>,
    communicators: FxHashMap<u64, Communicator>,
    numbered: u32,
    batches: u64,
    /// Whether a graph is being captured. Its backward pass makes its calls on another thread.
    is_capturing: bool,
}

impl Collectives {
    /// `rest` is what followed the hit in its record.
    pub fn feed(&mut self, part: Part, hit: &Hit, time_ns: i64, rest: &[u8]) -> Option<Call> {
        let words: Arguments = bytemuck::try_pod_read_unaligned(rest).unwrap_or_default();
        let (tid, stack_pointer) = (Tid(hit.tid), hit.address);
        let is_exit = hit.tag.action() == Some(Action::Exit);
        let detail = match part {
            Part::Nccl {
                operation,
                count,
                communicator,
                members,
            } => {
                let mut detail =
                    self.detail(operation, words[communicator as usize], members, time_ns);
                detail.bytes =
                    nccl_bytes(&detail, words[count as usize], words[count as usize + 1]);
                detail
            }
            Part::Gloo {
                operation, members, ..
            } if !is_exit => self.detail(operation, words[0], Some(members), time_ns),
            _ => Detail::default(),
        };
        if self.threads.len() > MAX_KNOWN {
            (self.threads).retain(|_, it| it.running.is_some() || it.group_depth > 0);
        }
        let thread = self.threads.entry(tid).or_default();
        let call = |detail, course| Call {
            tid,
            start_ns: time_ns,
            detail,
            course,
        };
        let no_kernel = |first, last, ran| {
            let batches = (first, last);
            Some(call(detail, Course::NoKernel { batches, ran }))
        };
        if thread.group_depth == 0 {
            self.batches += 1;
            thread.batch = self.batches;
        }
        match part {
            Part::GroupStart => thread.group_depth += 1,
            Part::GroupEnd => thread.group_depth = thread.group_depth.saturating_sub(1),
            Part::SimulateEnd => {
                thread.group_depth = thread.group_depth.saturating_sub(1);
                return no_kernel(thread.batch, thread.batch, false);
            }
            Part::CaptureBegin => self.is_capturing = true,
            Part::CaptureEnd if std::mem::take(&mut self.is_capturing) => {}
            // It began before we came.
            Part::CaptureEnd => return no_kernel(0, self.batches, false),
            Part::MemoryOperations => {
                let (batch, called_ns) = thread.latest_batch.take()?;
                return no_kernel(batch, batch, true).filter(|_| time_ns - called_ns < LAUNCH_NS);
            }
            Part::Nccl { .. } => {
                // One variant may be only a wrapper around another.
                let function = hit.tag.function();
                let latest = thread.latest.replace((function, detail, stack_pointer));
                let is_nested = latest.is_some_and(|(outer, same, above)| {
                    outer != function && same == detail && stack_pointer <= above
                });
                // A group of one exchanges nothing, and launches no kernel of NCCL's.
                let is_real = !is_nested && detail.group_size != Some(1) && !self.is_capturing;
                let batch = thread.batch;
                thread.latest_batch = Some((batch, time_ns));
                return is_real.then(|| call(detail, Course::Enqueued { batch }));
            }
            Part::GlooBuffer => thread.buffer_bytes = thread.buffer_bytes.max(Some(words[3])),
            Part::GlooSlot => {
                if let Some((call, _)) = &mut thread.running {
                    call.detail.sequence.get_or_insert(words[1] as u32);
                }
            }
            Part::Gloo { .. } if is_exit => return thread.end(time_ns, Status::Ok),
            Part::Gloo { operation, .. } => {
                let bytes = thread
                    .buffer_bytes
                    .take()
                    .filter(|_| operation != Operation::Barrier);
                thread.running = Some((
                    call(Detail { bytes, ..detail }, Course::Open),
                    stack_pointer,
                ));
            }
        }
        None
    }

    /// An exception was caught. gloo throws one when it times out, or loses a peer.
    pub fn catch(&mut self, hit: &Hit, time_ns: i64) -> Option<Call> {
        let thread = self.threads.get_mut(&Tid(hit.tid))?;
        thread
            .running
            .filter(|&(_, entered)| entered <= hit.address)?;
        thread.end(time_ns, Status::Unwound)
    }

    /// Forgets all that is under way, and gives the algorithms that run.
    pub fn take_running(&mut self) -> Vec<Call> {
        self.is_capturing = false;
        let threads = self.threads.drain();
        threads.filter_map(|(_, it)| Some(it.running?.0)).collect()
    }

    fn detail(
        &mut self,
        operation: Operation,
        address: u64,
        at: Option<Members>,
        time_ns: i64,
    ) -> Detail {
        let known = self.communicators.get(&address).copied();
        let communicator = known.filter(|it| time_ns - it.read_ns < REREAD_NS);
        let communicator = communicator.unwrap_or_else(|| {
            // A job that has exited cannot be read.
            let members = self
                .members(address, at)
                .or(known.and_then(|it| it.members));
            let number = known.filter(|it| it.members == members).map(|it| it.number);
            self.numbered += u32::from(number.is_none());
            if self.communicators.len() > MAX_KNOWN {
                self.communicators.clear();
            }
            let (number, read_ns) = (number.unwrap_or(self.numbered - 1), time_ns);
            let read = Communicator {
                number,
                members,
                read_ns,
            };
            self.communicators.insert(address, read);
            read
        });
        Detail {
            communicator: Some(communicator.number),
            group_rank: communicator.members.map(|it| it.0),
            group_size: communicator.members.map(|it| it.1),
            ..operation.into()
        }
    }

    fn members(&self, address: u64, at: Option<Members>) -> Option<(u32, u32)> {
        let (memory, at) = self.memory.as_ref().zip(at)?;
        let [rank, size] =
            [at.rank_at, at.size_at].map(|it| memory.read::<u32>(address.wrapping_add(it)));
        rank.zip(size)
            .filter(|&(rank, size)| rank < size && size <= MAX_GROUP_SIZE)
    }
}

impl Thread {
    fn end(&mut self, end_ns: i64, status: Status) -> Option<Call> {
        self.buffer_bytes = None;
        let (call, _) = self.running.take()?;
        let course = Course::Ran { end_ns, status };
        Some(Call { course, ..call })
    }
}

/// Some calls count the elements for one peer, and their larger buffer has those of all.
fn nccl_bytes(detail: &Detail, count: u64, datatype: u64) -> Option<u64> {
    use Operation::*;
    let peers = match detail.operation {
        AllGather | ReduceScatter | AllToAll | Gather | Scatter => detail.group_size?,
        _ => 1,
    };
    let element = ELEMENT_BYTES.get(datatype as u32 as usize)?;
    count.checked_mul(element * u64::from(peers))
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    const CALL: Part = Part::Nccl {
        operation: Operation::AllGather,
        count: 2,
        communicator: 4,
        members: None,
    };

    fn courses(parts: &[Part]) -> Vec<Course> {
        let mut collectives = Collectives::default();
        let calls = parts
            .iter()
            .filter_map(|&it| collectives.feed(it, &Hit::zeroed(), 1, &[]));
        calls.map(|it| it.course).collect()
    }

    #[test]
    fn a_call_that_gets_no_kernel_is_known_by_what_follows_it() {
        use Part::*;
        let enqueued = |batch| Course::Enqueued { batch };
        let no_kernel = |batches, ran| Course::NoKernel { batches, ran };
        let by_copies = courses(&[
            MemoryOperations,
            GroupStart,
            CALL,
            GroupEnd,
            MemoryOperations,
        ]);
        assert_eq!(by_copies, [enqueued(2), no_kernel((2, 2), true)]);
        let estimated = courses(&[GroupStart, CALL, SimulateEnd, CALL]);
        assert_eq!(
            estimated,
            [enqueued(1), no_kernel((1, 1), false), enqueued(2)]
        );
        assert_eq!(
            courses(&[CaptureBegin, CALL, CaptureEnd, CALL]),
            [enqueued(4)]
        );
        assert_eq!(
            courses(&[CALL, CaptureEnd]),
            [enqueued(1), no_kernel((0, 2), false)]
        );
    }
}
