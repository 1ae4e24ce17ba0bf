//! The Python functions of inference servers that tell of their steps.

use tracer_store::rows::StepPhase::{self, Decode, Prefill};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Known {
    /// Each call is a step.
    Step,
    /// It finishes the step that came before it.
    Sequel,
    /// It runs a prompt, and then calls a [`Self::TokenLoop`].
    Generation,
    /// Each turn of its loop gives a token.
    TokenLoop,
    /// Only a step of this phase calls it. Of several, the outermost counts.
    Phase(StepPhase),
    /// A step of vLLM that calls it has got this far.
    Batch(Batch),
}

/// vLLM runs both phases through the same functions. But by default it replays a decode step as one
/// CUDA graph, and so calls its model only for a batch that holds a prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Batch {
    /// The step is not vLLM's.
    #[default]
    Other,
    /// It only lets go of finished requests, and is no step.
    Empty,
    Replayed,
    Called,
}

impl Batch {
    /// A server that `replays` no step calls its model in both phases.
    pub fn phase(self, replays: bool) -> Option<StepPhase> {
        match self {
            Self::Replayed => Some(Decode),
            Self::Called if replays => Some(Prefill),
            _ => None,
        }
    }
}

/// A package, the end of a file's name in it, and a function there.
#[rustfmt::skip]
const FUNCTIONS: &[(&str, &str, &str, Known)] = &[
    ("transformers/", "generation/utils.py", "generate", Known::Generation),
    ("transformers/", "generation/utils.py", "_sample", Known::TokenLoop),
    ("transformers/", "generation/utils.py", "_beam_search", Known::TokenLoop),
    ("transformers/", "generation/utils.py", "_assisted_decoding", Known::TokenLoop),
    ("vllm/", "worker.py", "execute_model", Known::Step),
    ("vllm/", "worker.py", "sample_tokens", Known::Sequel),
    ("vllm/", "model_runner.py", "execute_model", Known::Batch(Batch::Empty)),
    ("vllm/", "model_runner.py", "prepare_inputs", Known::Batch(Batch::Replayed)),
    ("vllm/", "model_runner.py", "_prepare_inputs", Known::Batch(Batch::Replayed)),
    ("vllm/model_executor/models/", ".py", "forward", Known::Batch(Batch::Called)),
    ("vllm/models/", ".py", "forward", Known::Batch(Batch::Called)),
    ("sglang/", "/model_runner.py", "forward", Known::Step),
    ("sglang/", "/model_runner.py", "sample", Known::Sequel),
    ("sglang/", "/eager_runner.py", "_execute_extend", Known::Phase(Prefill)),
    ("sglang/", "/eager_runner.py", "_execute_decode", Known::Phase(Decode)),
    ("sglang/", "/prefill_cuda_graph_runner.py", "execute", Known::Phase(Prefill)),
    ("sglang/", "/decode_cuda_graph_runner.py", "execute", Known::Phase(Decode)),
    // Speculation extends a sequence by its drafts, to decode.
    ("sglang/srt/speculative/", ".py", "verify", Known::Phase(Decode)),
    ("sglang/srt/speculative/", ".py", "_draft_extend_for_decode", Known::Phase(Decode)),
    // Older releases.
    ("sglang/", "/model_runner.py", "forward_extend", Known::Phase(Prefill)),
    ("sglang/", "/model_runner.py", "forward_decode", Known::Phase(Decode)),
    ("sglang/", "/cuda_graph_runner.py", "replay", Known::Phase(Decode)),
];

/// `function` may have its class before it.
pub fn known(function: &str, file: &str) -> Option<Known> {
    let function = function.rsplit('.').next()?;
    let mut all = FUNCTIONS.iter();
    all.find(|&&(package, end, name, _)| {
        name == function && file.ends_with(end) && file.contains(package)
    })
    .map(|it| it.3)
}
