//! The work that PyTorch has given to NCCL, and that its watchdog has not yet seen end.

use tracer_store::collectives::{Detail, Operation};

use super::Groups;
use crate::job::memory::Memory;
use crate::job::modules::Module;

/// How many words of a `ProcessGroup`, and of a back end, are searched.
const GROUP_WORDS: u64 = 64;
const BACKEND_WORDS: u64 = 512;

/// By `c10d::OpType`.
const OPERATIONS: [Operation; 17] = {
    use Operation::*;
    [
        Broadcast,
        AllReduce,
        AllReduce,
        Reduce,
        AllGather,
        AllGather,
        AllGather,
        Gather,
        Scatter,
        ReduceScatter,
        AllToAll,
        AllToAll,
        Send,
        Recv,
        Recv,
        Barrier,
        ReduceScatter,
    ]
};

/// What the objects of each class start with.
#[derive(Default)]
pub struct Vtables {
    backend: Option<u64>,
    work: Option<u64>,
    /// The back end of PyTorch 2.16.
    nccl2: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unfinished {
    /// Tells it from other work of the same kind.
    address: u64,
    pub detail: Detail,
}

impl Vtables {
    pub fn of(torch_cuda: &Module, memory: &Memory) -> Self {
        // An object points past the table's two words of header.
        let vtable = |name| Some(torch_cuda.symbol(memory, name)?.wrapping_add(16));
        Self {
            backend: vtable("_ZTVN4c10d16ProcessGroupNCCLE"),
            work: vtable("_ZTVN4c10d16ProcessGroupNCCL8WorkNCCLE"),
            nccl2: vtable("_ZTVN4c10d5nccl216ProcessGroupNCCLE"),
        }
    }
}

impl Groups {
    /// The oldest of each group.
    pub fn unfinished(&self) -> Vec<Unfinished> {
        let of_group = |(_, group)| {
            let listed = self.backend(group, self.vtables.backend);
            let backend = listed.or_else(|| self.backend(group, self.vtables.nccl2))?;
            let (rank, size) = self.members(backend).filter(|it| it.1 > 1)?;
            let (address, operation, sequence) = match listed {
                Some(_) => self.first_listed(backend, rank)?,
                None => self.first_queued(backend)?,
            };
            let detail = Detail {
                sequence: sequence.filter(|_| !operation.is_point_to_point()),
                group_rank: Some(rank),
                group_size: Some(size),
                ..operation.into()
            };
            Some(Unfinished { address, detail })
        };
        self.registered().into_iter().filter_map(of_group).collect()
    }

    /// A group has its back ends in hash maps, whose nodes are a link, a key and a value.
    fn backend(&self, group: u64, vtable: Option<u64>) -> Option<u64> {
        let vtable = vtable?;
        let mut values = self
            .nodes(group, GROUP_WORDS)
            .filter_map(|it| self.word(it, 2));
        values.find(|&it| self.word(it, 0) == Some(vtable))
    }

    /// Whatever may be among the first nodes of a list that `object` holds.
    fn nodes(&self, object: u64, words: u64) -> impl Iterator<Item = u64> {
        let firsts = (0..words).map(move |it| self.word(object, it));
        firsts.flat_map(|it| std::iter::successors(it, |&it| self.word(it, 0)).take(4))
    }

    /// The back end has a `std::list` of its work, whose first node links back to it.
    fn first_listed(&self, backend: u64, rank: u32) -> Option<(u64, Operation, Option<u32>)> {
        let fields = (0..BACKEND_WORDS).map(|it| backend.wrapping_add(8 * it));
        let work = fields.clone().find_map(|head| {
            let [_, previous, vtable] = self.memory.read::<[u64; 3]>(self.word(head, 0)?)?;
            (previous == head && Some(vtable) == self.vtables.work).then(|| self.word(head, 0))?
        })?;
        // Its rank and type follow the links, the reference counts, a mutex, a condition
        // variable, a flag and an exception.
        let at = work.wrapping_add(8 * (2 + self.header_words(backend)? + 13));
        let [own, kind] = self.memory.read::<[u32; 2]>(at)?;
        let operation = OPERATIONS.get(kind as u8 as usize).filter(|_| own == rank);
        let mut places = fields.flat_map(|at| [Some(at), self.word(at, 0)]);
        let sequence = places.find_map(|at| self.next_in_status(at?));
        Some((work, operation.copied().unwrap_or_default(), sequence))
    }

    /// A `ProcessGroupStatus` has the numbers of the last work to be enqueued, started and
    /// completed, which count from 1, and then the name of the first of these.
    fn next_in_status(&self, at: u64) -> Option<u32> {
        let [enqueued, started, completed, name] = self.memory.read::<[i64; 4]>(at)?;
        let is_earlier = |it| (-1..=enqueued).contains(&it);
        let name =
            (enqueued > 0 && is_earlier(started) && is_earlier(completed)).then_some(name)?;
        let name = self.memory.name(name as u64)?;
        let is_work = name == "COALESCED" || Operation::of(&name) != Operation::Unknown;
        (is_work && !name.contains(char::is_lowercase))
            .then(|| (completed.max(0) + 1).try_into().ok())?
    }

    /// The back end maps each stream to a `std::deque` of states, which start with the back end.
    fn first_queued(&self, backend: u64) -> Option<(u64, Operation, Option<u32>)> {
        let states = self.nodes(backend, BACKEND_WORDS).filter_map(|node| {
            let [.., front, _, _, _, end] = self.memory.read::<[u64; 9]>(node)?;
            let state = self.word(front, 0).filter(|_| front != end)?;
            let [owner, .., sequence] = self.memory.read::<[u64; 10]>(state)?;
            (owner == backend).then_some((state, u32::try_from(sequence).ok()))
        });
        let (state, sequence) = states.min_by_key(|it| it.1)?;
        Some((state, Operation::Unknown, sequence))
    }
}
