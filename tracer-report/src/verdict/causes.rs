//! What the report says of each cause of idle time.

use tracer_store::Source;

use super::model::Bound;
use crate::facts::{Report, Vendor};

pub(crate) struct Wording {
    /// As `IdleCause::label`.
    label: &'static str,
    /// The verdict, if the host is to blame and this is most of why.
    pub bound: Option<Bound>,
    /// Completes "… the job up".
    pub headline: &'static str,
    /// Completes "the host …".
    pub doing: &'static str,
    /// For a table.
    remedy: &'static str,
    /// `{samples}` and `{shows}` stand for whichever has the stacks: this trace, or a later one.
    advice: &'static str,
}

impl Wording {
    pub fn of(label: &str) -> &'static Self {
        let known = WORDINGS.iter().find(|it| it.label == label);
        known.unwrap_or(&WORDINGS[WORDINGS.len() - 1])
    }
}

/// What to try about a cause, in a few words.
pub fn remedy(label: &str) -> &'static str {
    Wording::of(label).remedy
}

/// The words for a cause, fitted to the job and to what the trace has already.
impl Report {
    pub(crate) fn remedy(&self, label: &str) -> &'static str {
        if let Some((remedy, _)) = self.framework_advice(label) {
            return remedy;
        }
        match label {
            "python" | "host_code" if self.has_stacks() => {
                "See the source lines, and move it elsewhere"
            }
            "io" if self.is_serving() => "Keep files and logs off the serving threads",
            _ => remedy(label),
        }
    }

    pub(crate) fn advice(&self, label: &str) -> String {
        if let Some((_, advice)) = self.framework_advice(label) {
            return advice.to_owned();
        }
        let advice = Wording::of(label).advice;
        let has_ops = self.operators.rows.iter().any(|it| it.kind == "op");
        let graphs = match self.vendor() {
            Vendor::Nvidia => "CUDA graphs",
            Vendor::Amd => "HIP graphs",
            _ => "",
        };
        match label {
            "launch_bound" if self.tool() == "xla" => {
                "Launch less often: jit larger functions, or use larger batches.".to_owned()
            }
            "launch_bound" if self.replays_graphs => "Launch less often: the job replays graphs \
                already, so capture the work outside them too, or use larger batches."
                .to_owned(),
            "launch_bound" if !graphs.is_empty() => format!(
                "Launch less often: use {graphs}{}, {} or larger batches.",
                if has_ops {
                    " (torch.compile with mode=\"reduce-overhead\")"
                } else {
                    ""
                },
                if self.is_training() {
                    "a fused optimizer"
                } else {
                    "fused kernels"
                }
            ),
            "io" if self.is_serving() => {
                "Keep file I/O off the serving threads: load what requests need beforehand, and \
                 log in the background."
                    .to_owned()
            }
            "preempted" if self.is_serving() => advice.replace("num_workers and ", ""),
            "dataloader"
                if self.code.input_lines.is_empty()
                    && self.tool() == "systrace"
                    && !self.recorded(Source::Stacks) =>
            {
                format!("{advice} --stacks shows what the workers do.")
            }
            _ if self.has_stacks() => advice
                .replace("{samples}", "the source lines show")
                .replace("{shows}", "the source lines show"),
            _ => advice
                .replace("{samples}", "systrace --stacks samples")
                .replace("{shows}", "--stacks shows"),
        }
    }

    pub(crate) fn has_stacks(&self) -> bool {
        self.statuses(Source::Stacks).next().is_some() || !self.code.python_lines.is_empty()
    }

    /// Whether the trace shows PyTorch's gradients or optimizers.
    pub(crate) fn is_training(&self) -> bool {
        let mut spans = self.operators.rows.iter();
        let sources = self.steps.as_ref().map_or("", |it| &it.sources);
        spans.any(|it| it.kind == "autograd" || it.name.starts_with("Optimizer.step"))
            || ["optimizer", "zero_grad", "backward"]
                .iter()
                .any(|it| sources.contains(it))
    }
}

/// Most labels are those of `tracer_join::idle::Cause`. The last entry stands for any other label.
const WORDINGS: &[Wording] = &[
    Wording {
        label: "dataloader",
        bound: Some(Bound::Input),
        headline: "The input pipeline holds",
        doing: "fetches from the input pipeline",
        remedy: "More workers, or less work on each sample",
        advice: "Load data ahead of the step: give the DataLoader more workers (num_workers, \
            persistent_workers=True), or decode and augment less on the CPU.",
    },
    Wording {
        label: "sync",
        bound: Some(Bound::Syncs),
        headline: "Blocking syncs hold",
        doing: "is in a sync, or refills the queue that one emptied",
        remedy: "Keep .item(), .cpu() and prints out of the loop",
        advice: "Sync less often, so that the host runs ahead: keep .item(), .cpu(), prints and \
            tests of tensors out of the loop, and copy from pinned memory with non_blocking=True.",
    },
    Wording {
        label: "launch_bound",
        bound: Some(Bound::Launches),
        headline: "Dispatching kernels holds",
        doing: "dispatches one launch after another",
        remedy: "Fewer, larger kernels: graphs, fusion, larger batches",
        advice: "Launch less often: use larger batches, fused operators or graph mode.",
    },
    Wording {
        label: "slow_call",
        bound: Some(Bound::SlowCall),
        headline: "A slow call holds",
        doing: "is in a call to the device's runtime that takes 5 ms or more",
        remedy: "Warm up before recording, and reuse memory",
        advice: "If it is a first use, which loads or compiles code, record after a warm-up. If it \
            allocates or frees, keep sizes steady and do not empty the allocator's cache.",
    },
    Wording {
        label: "python",
        bound: Some(Bound::Python),
        headline: "Code between ops holds",
        doing: "runs Python, or other code between ops",
        remedy: "Find it with --stacks, and move it out of the loop",
        advice: "Find what runs between ops: {samples} it. Move it out of the \
            loop, or to another process.",
    },
    Wording {
        label: "host_ops",
        bound: Some(Bound::HostOps),
        headline: "Ops on the host hold",
        doing: "is in ops, and launches nothing",
        remedy: "Start with the op that has the most host time",
        advice: "Cut the host's time in ops, starting with the one that has the most.",
    },
    Wording {
        label: "host_code",
        bound: Some(Bound::Host),
        headline: "The host's own code holds",
        doing: "runs code of its own between launches",
        remedy: "Find it with --stacks, and overlap it with the device",
        advice: "Find what runs between launches: {samples} it. Do it while the \
            device has work queued, or on another thread.",
    },
    Wording {
        label: "between_steps",
        bound: Some(Bound::BetweenSteps),
        headline: "The host's work between steps holds",
        doing: "works between two steps, as on scheduling, sampling or a response",
        remedy: "Overlap it with the next step, or batch more requests",
        advice: "Cut the host's work between steps, or do it while the next step runs: schedule \
            ahead, tokenize and respond on another thread or process, or batch more requests.",
    },
    Wording {
        label: "compilation",
        bound: Some(Bound::Compilation),
        headline: "Compilation holds",
        doing: "compiles a function",
        remedy: "Keep shapes and constants steady, or mark them dynamic",
        advice: "If it compiles once, record after the warm-up. If it recompiles, run with \
            TORCH_LOGS=recompiles to see why, and pad the inputs or pass dynamic=True.",
    },
    Wording {
        label: "gc",
        bound: Some(Bound::Gc),
        headline: "Garbage collections hold",
        doing: "collects garbage",
        remedy: "gc.freeze() after set-up, and collect less often",
        advice: "Collect less: take gc.collect() out of the loop, call gc.freeze() once the model \
            and data are built, or raise gc.set_threshold().",
    },
    Wording {
        label: "gil",
        bound: Some(Bound::Gil),
        headline: "Waits for the GIL hold",
        doing: "waits for the GIL",
        remedy: "Move the other threads' Python to another process",
        advice: "Move the Python work of other threads to another process. The table thread_states \
            shows which thread runs meanwhile, and {shows} what.",
    },
    Wording {
        label: "preempted",
        bound: Some(Bound::Preempted),
        headline: "A shortage of cores holds",
        doing: "is ready to run, but has no core",
        remedy: "Give the job cores of its own, or run fewer threads",
        advice: "Give the job's threads cores of their own: pin it apart from other processes \
            (taskset), raise its container's CPU limit, or lower num_workers and OMP_NUM_THREADS.",
    },
    Wording {
        label: "io",
        bound: Some(Bound::Io),
        headline: "File I/O holds",
        doing: "reads or writes files",
        remedy: "Write checkpoints and logs in the background",
        advice: "Take file I/O out of the loop: save less often or in the background \
            (torch.distributed.checkpoint.async_save), and read ahead in DataLoader workers.",
    },
    Wording {
        label: "communication",
        bound: Some(Bound::Communication),
        headline: "Collectives on the host hold",
        doing: "is in a collective, or waits for one",
        remedy: "Overlap it (async_op=True), or find the late rank",
        advice: "Do not wait for collectives on the host: pass async_op=True and wait later, use \
            the device's own back end for its tensors, or find the rank that comes late.",
    },
    Wording {
        label: "unknown: asleep",
        bound: Some(Bound::Host),
        headline: "A sleeping host holds",
        doing: "sleeps: in time.sleep, or on a lock, a queue or a socket",
        remedy: "Find the sleep, lock, queue or socket that it waits on",
        advice: "Find what the host waits for. The view waits has the stack of each sleep, and the \
            table thread_states shows what runs meanwhile.",
    },
    unexplained("waiting", "None: the server has no work"),
    unexplained(
        "unknown: queued",
        "Look for waits between streams, or fuse tiny kernels",
    ),
    unexplained(
        "unknown: no launch",
        "Record the launches too, and see the losses",
    ),
    unexplained(
        "unknown: not recorded",
        "Record with systrace as root, at --level standard",
    ),
];

const fn unexplained(label: &'static str, remedy: &'static str) -> Wording {
    Wording {
        label,
        bound: None,
        headline: "",
        doing: "",
        remedy,
        advice: "",
    }
}
