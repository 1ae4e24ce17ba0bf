//! The names of the spans of frameworks that run whole programs, as TensorFlow and JAX do.

/// Goes before a function's name in the span around a call that starts a step.
pub const STEP_PREFIX: &str = "Step#";
/// The same for the span in which it is traced and compiled.
pub const COMPILE_PREFIX: &str = "Compile#";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framework {
    TensorFlow,
    Jax,
}

const CALLS: [(&str, Framework); 3] = [
    ("tf.function(", Framework::TensorFlow),
    ("PjitFunction(", Framework::Jax),
    ("PmapFunction(", Framework::Jax),
];

/// The framework whose compiled function a span calls.
pub fn framework_of(span: &str) -> Option<Framework> {
    CALLS
        .iter()
        .find(|it| span.starts_with(it.0))
        .map(|it| it.1)
}

/// That function's name.
pub fn function_of(span: &str) -> Option<&str> {
    let rest = CALLS.iter().find_map(|it| span.strip_prefix(it.0))?;
    Some(rest.strip_suffix(')').unwrap_or(rest))
}

/// Whether a span's own time may be a wait for the operators of the framework's other threads.
pub fn is_delegating(span: &str) -> bool {
    framework_of(span).is_some() || ["np.asarray(jax.Array)", "BlockHostUntilReady"].contains(&span)
}

/// Whether a span waits for a batch, from a DataLoader or from `tf.data`, whose pipeline is
/// built anew for each epoch.
pub fn is_fetch(span: &str) -> bool {
    span.starts_with("enumerate(DataLoader)")
        || span.starts_with("IteratorGetNext")
        || span == "MakeIterator"
}
