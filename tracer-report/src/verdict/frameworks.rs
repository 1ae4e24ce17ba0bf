//! Advice for TensorFlow and JAX, where that for PyTorch does not apply.

use tracer_join::programs::{Framework, framework_of, is_fetch};

use crate::facts::Report;

impl Report {
    fn framework(&self) -> Option<Framework> {
        let mut spans = self.operators.rows.iter();
        // The costliest comes first. A PyTorch job may use another framework for its data.
        let first =
            spans.find(|it| it.name.starts_with("aten::") || framework_of(&it.name).is_some());
        framework_of(&first?.name)
    }

    pub(super) fn compiler(&self) -> &'static str {
        match self.framework() {
            Some(Framework::TensorFlow) => "tf.function",
            Some(Framework::Jax) => "jax.jit",
            None => "torch.compile",
        }
    }

    /// For a cause of idle time: its remedy in a few words, and the whole advice.
    pub(super) fn framework_advice(&self, label: &str) -> Option<(&'static str, &'static str)> {
        let mut spans = self.operators.rows.iter();
        if label == "dataloader" && spans.any(|it| it.kind == "op" && is_fetch(&it.name)) {
            return Some((
                "Map in parallel, cache and prefetch",
                "Load data ahead of the step: give the dataset's map num_parallel_calls=\
                 tf.data.AUTOTUNE, cache what every epoch repeats, and end with prefetch. \
                 --level full times each stage.",
            ));
        }
        Some(match (label, self.framework()?) {
            ("compilation", Framework::TensorFlow) => (
                "Keep shapes steady, and pass tensors",
                "If it is traced once, record after the warm-up. If it is retraced, pad the \
                 inputs or give an input_signature, and pass tensors in place of Python numbers.",
            ),
            ("compilation", Framework::Jax) => (
                "Keep shapes and static arguments steady",
                "If it compiles once, record after the warm-up. If it recompiles, run with \
                 JAX_EXPLAIN_CACHE_MISSES=1 to see why, and pad the inputs.",
            ),
            ("launch_bound", Framework::TensorFlow) => (
                "jit_compile=True, or larger batches",
                "Launch less often: pass jit_compile=True, raise Keras's steps_per_execution, or \
                 use larger batches.",
            ),
            ("launch_bound", Framework::Jax) => (
                "Jit larger functions, or use larger batches",
                "Launch less often: jit larger functions, or use larger batches.",
            ),
            ("sync", _) => (
                "Keep reads of results out of the loop",
                "Sync less often, so that the host runs ahead: keep float(), conversions to NumPy \
                 and prints of results out of the loop.",
            ),
            ("preempted", _) => (
                "Fewer threads, or more cores",
                "Give the job more cores, or use fewer threads in its input pipeline and its ops.",
            ),
            _ => return None,
        })
    }
}
