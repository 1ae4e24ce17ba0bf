//! Collective operations, as far as a probe, a span or a kernel's name tells of them.

use crate::event::{Status, Tid};

/// The `collectives.name` column.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Operation {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    Send,
    Recv,
    /// The kernel that runs sends and receives, and so also an all-to-all.
    SendRecv,
    Barrier,
    #[default]
    Unknown,
}

impl Operation {
    /// From any spelling: `c10d::allreduce_`, `gloo:all_reduce`, `ncclAllReduceConfig`.
    pub fn of(name: &str) -> Self {
        // A word comes before those that it holds.
        const WORDS: [(&str, Operation); 13] = [
            ("allreduce", Operation::AllReduce),
            ("allgather", Operation::AllGather),
            ("reducescatter", Operation::ReduceScatter),
            ("alltoall", Operation::AllToAll),
            ("sendrecv", Operation::SendRecv),
            ("broadcast", Operation::Broadcast),
            ("bcast", Operation::Broadcast),
            ("barrier", Operation::Barrier),
            ("reduce", Operation::Reduce),
            ("gather", Operation::Gather),
            ("scatter", Operation::Scatter),
            ("send", Operation::Send),
            ("recv", Operation::Recv),
        ];
        let stem = name.split('(').next().unwrap_or(name);
        let plain = stem.replace('_', "").to_ascii_lowercase();
        let found = WORDS.iter().find(|(word, _)| plain.contains(word));
        found.map_or(Self::Unknown, |it| it.1)
    }

    pub fn is_point_to_point(self) -> bool {
        matches!(self, Self::Send | Self::Recv)
    }
}

/// The `collectives.backend` column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Backend {
    /// AMD's RCCL too.
    Nccl,
    Hccl,
    Gloo,
    /// Any other. Only the operator that starts it is seen.
    C10d,
    /// A kernel of the job's own, or of a library such as vLLM.
    Custom,
}

impl Backend {
    pub fn of_span(name: &str) -> Option<(Self, Operation)> {
        let (prefix, rest) = name.split_once(':')?;
        let backend = match prefix {
            "c10d" => Self::C10d,
            "gloo" => Self::Gloo,
            "nccl" => Self::Nccl,
            _ => return None,
        };
        Some((backend, Operation::of(rest))).filter(|it| it.1 != Operation::Unknown)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Detail {
    pub operation: Operation,
    /// Of the larger of its two buffers.
    pub bytes: Option<u64>,
    pub communicator: Option<u32>,
    pub group_size: Option<u32>,
    pub group_rank: Option<u32>,
    /// Its number in the communicator, which is the same on every rank.
    pub sequence: Option<u32>,
}

/// A call that a probe saw.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub tid: Tid,
    pub start_ns: i64,
    pub detail: Detail,
    pub course: Course,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Course {
    /// NCCL will launch a kernel for it. The calls of one group have the same `batch`.
    Enqueued { batch: u64 },
    /// The calls of these batches make no kernel after all. They ran in some other way, or never.
    NoKernel { batches: (u64, u64), ran: bool },
    /// PyTorch had given it to NCCL, and it had not ended when the capture did.
    Stuck,
    /// gloo ran it until then.
    Ran { end_ns: i64, status: Status },
    /// gloo was still in it when the capture ended.
    Open,
}

impl From<Operation> for Detail {
    fn from(operation: Operation) -> Self {
        Self {
            operation,
            ..Self::default()
        }
    }
}

/// The size of an element, by any of the names that PyTorch's profiler gives its type.
pub fn element_bytes(dtype: &str) -> Option<u64> {
    let plain = dtype.trim_start_matches("c10::").to_ascii_lowercase();
    Some(match plain.as_str() {
        "bool" | "byte" | "char" | "signed char" | "unsigned char" => 1,
        _ if plain.starts_with("float8") => 1,
        "half" | "bfloat16" | "short" | "short int" => 2,
        "float" | "int" => 4,
        "double" | "long" | "long int" => 8,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_an_operation_is_known() {
        for (name, operation) in [
            ("c10d::_reduce_scatter_base_", Operation::ReduceScatter),
            ("gloo:all_reduce", Operation::AllReduce),
            ("ncclAlltoAllConfig", Operation::AllToAll),
            ("ncclKernel_SendRecv_RING_SIMPLE_Sum", Operation::SendRecv),
            ("ncclDevKernel_Generic(ncclSendArgs)", Operation::Unknown),
        ] {
            assert_eq!(Operation::of(name), operation);
        }
    }
}
