//! The Python functions of inference servers that tell of their steps.

use tracer_store::rows::StepPhase;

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
    /// Only a step of this phase calls it.
    Phase(StepPhase),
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
    ("sglang/", "/model_runner.py", "forward", Known::Step),
    ("sglang/", "/model_runner.py", "sample", Known::Sequel),
    ("sglang/", "/model_runner.py", "forward_extend", Known::Phase(StepPhase::Prefill)),
    ("sglang/", "/model_runner.py", "forward_decode", Known::Phase(StepPhase::Decode)),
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
