//! Which kernels move data between devices, by their names.

use tracer_store::collectives::{Backend, Operation};

/// Each must begin a word of the function's name, which is compared in lower case and without `_`
/// and `-`.
#[rustfmt::skip]
const WORDS: [&str; 25] = [
    // Libraries.
    "hccl", "msccl", "uccl", "nvshmem", "rocshmem", "userbuffers", "kuserbuffers", "symmetricmemory",
    "quickreduce",
    // NVSHMEM's collectives, and the signals of PyTorch's symmetric memory.
    "onstreamkernel", "putsignalkernel", "waitsignalkernel",
    // Exchanges between experts: DeepEP, DeepSeek's own, MORI and TensorRT-LLM.
    "deepep::", "hybridep::", "dpsk::ep::inter", "dpsk::ep::intra", "epdispatch", "epcombine", "moea2a",
    // Kernels of their own, as vLLM, SGLang, TensorRT-LLM and XLA have.
    "allreduce", "allgather", "reducescatter", "alltoall", "collectivepermute", "crossdevicereduce",
];

/// These only prepare an exchange, reduce within a device, or multiply matrices meanwhile.
const LOCAL_WORDS: [&str; 5] = ["layout", "warpall", "blockall", "gemm", "matmul"];
/// Inductor lists the ops around a fusion in its name, even a collective that runs elsewhere.
const FUSIONS: [&str; 5] = [
    "triton_poi",
    "triton_red",
    "triton_per",
    "triton_for",
    "triton_tem",
];

/// `None` for a kernel that does not communicate.
pub fn backend_of(name: &str) -> Option<Backend> {
    let function = Function::of(name);
    if FUSIONS.iter().any(|it| name.starts_with(it)) {
        None
    } else if function.has(&["nccl", "rccl"]) {
        Some(Backend::Nccl)
    } else if function.letters.starts_with("hcom") {
        Some(Backend::Hccl)
    } else {
        let is_local = LOCAL_WORDS.iter().any(|it| function.letters.contains(it));
        (function.has(&WORDS) && !is_local).then_some(Backend::Custom)
    }
}

/// The row of `collectives` that a kernel makes. An exchange between experts makes none, as its
/// ranks need not end it together.
pub(crate) fn collective_of(name: &str) -> Option<(Backend, Operation)> {
    use Operation::*;
    let backend = backend_of(name)?;
    if backend != Backend::Custom {
        return Some((backend, Operation::of(name)));
    }
    let letters = Function::of(name).letters;
    let operation = Operation::of(&letters.replace("crossdevicereduce", "allreduce"));
    matches!(operation, AllReduce | AllGather | ReduceScatter).then_some((backend, operation))
}

/// A name without parameters and template arguments: a compute kernel may take a communicator.
#[derive(Default)]
struct Function {
    letters: String,
    /// Where in `letters` a word begins.
    starts: Vec<usize>,
}

impl Function {
    fn of(name: &str) -> Self {
        let (mut function, mut depth, mut last) = (Self::default(), 0, ' ');
        for c in name.replace("(anonymous namespace)", "").chars() {
            match c {
                '<' => depth += 1,
                '>' => depth -= 1,
                _ if depth > 0 => {}
                '(' => break,
                '_' | '-' => {}
                _ => {
                    if c.is_ascii_uppercase() || !last.is_ascii_alphabetic() {
                        function.starts.push(function.letters.len());
                    }
                    function.letters.push(c.to_ascii_lowercase());
                }
            }
            last = c;
        }
        function
    }

    fn has(&self, words: &[&str]) -> bool {
        let mut rests = self.starts.iter().map(|&at| &self.letters[at..]);
        rests.any(|rest| words.iter().any(|word| rest.starts_with(word)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_that_communicate_are_told_from_their_neighbours() {
        for name in [
            "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
            "void deep_ep::internode::dispatch<false, 8>(int4*, float*)",
            "void dpsk::ep::internode::combine<2, __nv_bfloat16>(int4*)",
            "void barrier_on_stream_kernel_threadgroup<(threadgroup_t)1>(int, int)",
            "void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(int)",
            "c10d::symmetric_memory::barrier_kernel(unsigned int**, int)",
            "void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>(vllm::RankData*)",
            "void flashinfer::allreduce_fusion_kernel_oneshot_lamport<1>(Params<half>)",
            "void tensorrt_llm::kernels::twoShotAllReduceKernel<half, 8>(AllReduceParams)",
            "std::enable_if<true, void>::type ar::oneShotAllReduceKernel<half>(int)",
            "all-gather-done.3",
        ] {
            assert!(backend_of(name).is_some(), "{name}");
        }
        for name in [
            "void deep_ep::layout::get_dispatch_layout<256, 4, 8>(long const*)",
            "void cdpsk::ep::CUB_200302::DeviceScanKernel<int>(int*)",
            "triton_poi_fused_all_reduce_wait_tensor_0",
            "void scale<ncclComm>(ncclComm*)",
            "func_clamp",
            "small_gather_kernel",
            "block_all_reduce_sum_kernel",
            "void at::native::reduce_kernel<512, 1>(int)",
        ] {
            assert_eq!(backend_of(name), None, "{name}");
        }
    }

    #[test]
    fn only_what_all_ranks_end_together_is_a_collective() {
        let reduce = collective_of("void sglang::cross_device_reduce_2stage<half, 8>(int)");
        assert_eq!(reduce, Some((Backend::Custom, Operation::AllReduce)));
        assert_eq!(collective_of("void deep_ep::intranode::combine<8>()"), None);
    }
}
