//! A PyTorch job's process groups, read from its memory while it runs.
//!
//! No layout is taken on trust: addresses come from the code of exported functions, and what is
//! found there must agree with itself.

mod nccl;

use iced_x86::{Decoder, DecoderOptions};

pub use self::nccl::Unfinished;
use self::nccl::Vtables;
use super::Job;
use super::memory::Memory;
use super::modules::Modules;

/// `c10::SetGlobalRank`, which `torch.distributed` calls whenever its default group changes.
const SET_RANK: &str = "_ZN3c1013SetGlobalRankEl";
/// `c10d::unregister_all_process_groups`, which empties a `std::map` of the groups by name.
const UNREGISTER: &str = "_ZN4c10d29unregister_all_process_groupsEv";

const MAX_CODE_BYTES: u64 = 1024;
const MAX_GROUPS: usize = 1024;
const MAX_SIZE: u32 = 1 << 17;

/// A process's part in its default group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Group {
    pub rank: u32,
    pub size: Option<u32>,
}

pub struct Groups {
    memory: Memory,
    rank_at: Option<u64>,
    /// One of these is the head of the map.
    registry: Vec<u64>,
    vtables: Vtables,
}

impl Groups {
    /// `None` until the job has loaded PyTorch, and without the right to read its memory.
    pub fn find(job: &Job) -> Option<Self> {
        let memory = Memory::open(job).ok()?;
        let modules = Modules::survey(job.pid(), &memory).ok()?;
        let module = |soname| modules.all.iter().find(|it| it.soname == soname);
        let (c10, torch) = (module("libc10.so")?, module("libtorch_cpu.so")?);
        let globals = |code: Option<_>| code.map_or(Vec::new(), |it| globals_in(&memory, it));
        let rank_at = globals(c10.extent(&memory, SET_RANK)).first().copied();
        let registry = globals(torch.extent(&memory, UNREGISTER));
        let vtables = module("libtorch_cuda.so").map(|it| Vtables::of(it, &memory));
        Some(Self {
            rank_at,
            registry,
            vtables: vtables.unwrap_or_default(),
            memory,
        })
    }

    /// `None` before `init_process_group`, and after `destroy_process_group`.
    pub fn default(&self, earlier: Option<Group>) -> Option<Group> {
        let rank = u32::try_from(self.memory.read::<i64>(self.rank_at?)?).ok()?;
        if earlier.is_some_and(|it| it.rank == rank && it.size > Some(1)) {
            return earlier;
        }
        let named = self.registered().into_iter().find(|it| it.0 == "0");
        let members = named.and_then(|(_, group)| self.members(group));
        let size = members.filter(|it| it.0 == rank).map(|it| it.1);
        Some(Group { rank, size })
    }

    /// Each group's name and address. A node is a colour, three links, the key and the value.
    fn registered(&self) -> Vec<(String, u64)> {
        let root_of =
            |&head: &u64| Some(self.word(head, 1)?).filter(|&it| self.word(it, 1) == Some(head));
        let (mut due, mut found) = (
            Vec::from_iter(self.registry.iter().find_map(root_of)),
            Vec::new(),
        );
        for _ in 0..MAX_GROUPS {
            let Some(node) = due.pop() else { break };
            let Some([_, _, left, right]) = self.memory.read::<[u64; 4]>(node) else {
                continue;
            };
            due.extend([left, right].into_iter().filter(|&it| it != 0));
            // A string is one word in libstdc++'s old ABI, and four in its new one.
            let values = [5, 8].into_iter().filter_map(|it| self.word(node, it));
            let group = values.into_iter().find(|&it| self.members(it).is_some());
            let name = self.word(node, 4).and_then(|it| self.memory.name(it));
            found.extend(name.zip(group));
        }
        found
    }

    /// A group and a back end both have their rank and size side by side, after the header and
    /// perhaps a store.
    fn members(&self, object: u64) -> Option<(u32, u32)> {
        let first = self.header_words(object)?;
        let has_store = self.header_words(self.word(object, first)?).is_some();
        let at = object.wrapping_add(8 * (first + u64::from(has_store)));
        let [rank, size] = self.memory.read::<[u32; 2]>(at)?;
        (rank < size && size <= MAX_SIZE).then_some((rank, size))
    }

    /// An object of c10's starts with its vtable and two counts, which are never 0 while it lives.
    /// Later releases have them share a word.
    fn header_words(&self, object: u64) -> Option<u64> {
        let [vtable, counts] = self.memory.read::<[u64; 2]>(object)?;
        self.word(vtable, 0)?;
        Some(if counts >> 32 == 0 { 3 } else { 2 })
    }

    fn word(&self, object: u64, index: u64) -> Option<u64> {
        self.memory.read(object.wrapping_add(8 * index))
    }
}

/// The addresses of the global variables that some code uses.
fn globals_in(memory: &Memory, code: std::ops::Range<u64>) -> Vec<u64> {
    let length = (code.end - code.start).min(MAX_CODE_BYTES);
    let bytes = memory
        .bytes(code.start, length as usize)
        .unwrap_or_default();
    let instructions = Decoder::with_ip(64, &bytes, code.start, DecoderOptions::NONE).into_iter();
    let uses = instructions.filter(|it| it.is_ip_rel_memory_operand());
    uses.map(|it| it.ip_rel_memory_address()).collect()
}
