//! The functions of NCCL and gloo that tell of collectives, and where their arguments are.

use iced_x86::{Code, Instruction, Register};
use tracer_store::collectives::Operation;

use super::sites::Body;

/// Where a communicator keeps its own rank and its size, as 32-bit integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Members {
    pub rank_at: u64,
    pub size_at: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// The element type is the argument after the count.
    Nccl {
        operation: Operation,
        count: u8,
        communicator: u8,
        members: Option<Members>,
    },
    GroupStart,
    GroupEnd,
    /// It ends a group, whose calls it only estimates.
    SimulateEnd,
    /// The driver's. Calls between the two go into a graph, and do not run.
    CaptureBegin,
    CaptureEnd,
    /// The driver's. NCCL has a stream wait thus only where copy engines run a collective.
    MemoryOperations,
    /// An algorithm, which runs on a thread of its process group. Its options start with its context.
    Gloo {
        operation: Operation,
        members: Members,
        /// In the library.
        address: u64,
    },
    /// Before an algorithm, each of its buffers is made. The size follows the result, `this` and
    /// the address.
    GlooBuffer,
    /// An algorithm first makes a slot of the process group's count of collectives.
    GlooSlot,
}

/// `members` is what the library's own accessors read.
pub fn of_nccl(symbol: &[u8], members: Option<Members>) -> Option<Part> {
    let name = str::from_utf8(symbol).ok()?.strip_prefix("nccl")?;
    // A `Config` variant takes one more argument, at the end.
    let (count, communicator) = match name.strip_suffix("Config").unwrap_or(name) {
        "GroupStart" => return Some(Part::GroupStart),
        "GroupEnd" => return Some(Part::GroupEnd),
        "GroupSimulateEnd" => return Some(Part::SimulateEnd),
        "Bcast" | "Send" | "Recv" => (1, 4),
        "AllGather" | "AlltoAll" => (2, 4),
        "AllReduce" | "Broadcast" | "ReduceScatter" | "Gather" | "Scatter" => (2, 5),
        "Reduce" => (2, 6),
        _ => return None,
    };
    Some(Part::Nccl {
        operation: Operation::of(name),
        count,
        communicator,
        members,
    })
}

pub fn of_driver(plain_name: &str) -> Option<Part> {
    match plain_name {
        "cuStreamBeginCapture" | "cuStreamBeginCaptureToGraph" => Some(Part::CaptureBegin),
        "cuStreamEndCapture" => Some(Part::CaptureEnd),
        "cuStreamBatchMemOp" => Some(Part::MemoryOperations),
        _ => None,
    }
}

/// The field that `ncclCommCount` or `ncclCommUserRank` gives. NCCL's structure is private and
/// changes with each release, but these load the field and store it through their second argument.
pub fn field_given_by(accessor: &Body) -> Option<u64> {
    const REACH: usize = 4;
    let is_field = |it: &Instruction, code| {
        it.code() == code
            && it.memory_index() == Register::None
            && !matches!(
                it.memory_base(),
                Register::None | Register::RSP | Register::RIP
            )
    };
    let instructions = accessor.instructions();
    instructions.iter().enumerate().find_map(|(index, load)| {
        let stores = |it: &Instruction| {
            is_field(it, Code::Mov_rm32_r32)
                && it.memory_displacement64() == 0
                && it.op1_register() == load.op0_register()
        };
        let is_given = is_field(load, Code::Mov_r32_rm32)
            && instructions[index + 1..].iter().take(REACH).any(stores);
        is_given.then(|| load.memory_displacement64())
    })
}

/// A function of gloo's, in libtorch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gloo {
    Algorithm(Operation),
    Buffer,
    Slot,
    /// It exists only where a context starts with a pointer to its virtual functions.
    DeletingDestructor,
}

pub fn of_gloo(symbol: &[u8]) -> Option<Gloo> {
    let rest = str::from_utf8(symbol.strip_prefix(b"_ZN4gloo")?).ok()?;
    // The exported `allreduce` only jumps to the local one, which compilers spell in two ways.
    const ALGORITHMS: [&str; 11] = [
        "12_GLOBAL__N_1L9allreduce",
        "12_GLOBAL__N_19allreduce",
        "9allgather",
        "10allgatherv",
        "8alltoall",
        "9alltoallv",
        "9broadcast",
        "6reduce",
        "6gather",
        "7scatter",
        "7barrier",
    ];
    let algorithm = rest
        .split_once("ER")
        .filter(|(name, _)| ALGORITHMS.contains(name));
    match rest {
        _ if rest.contains('.') => None,
        "7Context19createUnboundBufferEPvm" => Some(Gloo::Buffer),
        "4Slot5buildEhj" => Some(Gloo::Slot),
        "7ContextD0Ev" => Some(Gloo::DeletingDestructor),
        _ => algorithm.map(|(name, _)| Gloo::Algorithm(Operation::of(name))),
    }
}
