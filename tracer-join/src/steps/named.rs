//! What `--step-on` names, and whether its spans are requests or only mark where steps start.

use rustc_hash::FxHashMap;
use tracer_store::coverage::NEVER;
use tracer_store::event::{SpanToken, Tid};

use super::call_stack::PythonCall;
use super::clues::Mark;
use super::numbering::Edge;
use crate::frames::{self, MODULE_SPAN};
use crate::meaning::Phase;
use crate::time::SECOND;

/// How long the first span's thread is watched for the work that follows it.
const WATCHED_NS: i64 = SECOND;
/// Where no operators are recorded, a shorter span is taken to be empty.
const LEAST_REQUEST_NS: i64 = 100_000;
const SUGGESTIONS: usize = 3;
/// Comparing takes time by the square of a name's length.
const COMPARED_CHARS: usize = 80;

/// A name such as `predict` or `Worker.execute_model`.
#[derive(Clone, Copy)]
pub struct FunctionName<'a> {
    whole: &'a str,
    class: Option<&'a str>,
    function: &'a str,
}

impl<'a> FunctionName<'a> {
    pub fn new(whole: &'a str) -> Self {
        let mut parts = whole.rsplit('.');
        Self {
            whole,
            function: parts.next().unwrap_or(whole),
            class: parts.next(),
        }
    }

    pub fn is_of_class(self, class: &str) -> bool {
        self.function == "forward" && self.class.is_some_and(|it| it == class || it == "Module")
    }

    /// `is_in_class` says whether the frame runs in a layer that [is of its class](Self::is_of_class).
    pub fn is_of(self, call: &PythonCall, is_in_class: bool) -> bool {
        match call.function.strip_suffix(self.whole) {
            Some(rest) if rest.is_empty() || rest.ends_with('.') => true,
            _ if call.function.rsplit('.').next() != Some(self.function) => false,
            _ => is_in_class || !call.is_qualified && self.may_be_in(call.file),
        }
    }

    /// For a frame that does not show its class. Every layer has a `forward`, so there the file
    /// must be named after the class.
    fn may_be_in(self, file: &str) -> bool {
        let is_its_file = |class: &str| {
            let name = file.rsplit('/').next().unwrap_or(file);
            name.replace('_', "").contains(&class.to_lowercase())
        };
        self.function != "forward" || self.class.is_none_or(is_its_file)
    }
}

/// Whether `step_on` is the function of one of torch.profiler's Python spans.
pub fn names_python_span(step_on: &str, span: &str) -> bool {
    let name = FunctionName::new(step_on);
    let module = span.strip_prefix(MODULE_SPAN);
    match (
        module.and_then(|it| it.rsplit_once('_')),
        frames::parse_span(span),
    ) {
        (Some((class, _)), _) => name.is_of_class(class),
        (_, Some((function, file, _))) => function == name.function && name.may_be_in(file),
        _ => false,
    }
}

/// The end of a sentence that says that `step_on` is none of the names that were seen.
pub fn nearest_names(step_on: &str, mut seen: Vec<&str>) -> String {
    let short =
        |text: &str| -> String { text.to_lowercase().chars().take(COMPARED_CHARS).collect() };
    let wanted = short(step_on);
    seen.sort_by_cached_key(|&it| {
        (
            (-1e6 * strsim::sorensen_dice(&wanted, &short(it))) as i64,
            it,
        )
    });
    seen.dedup();
    let nearest: Vec<_> = seen
        .iter()
        .take(SUGGESTIONS)
        .map(|it| format!("{it:?}"))
        .collect();
    match nearest.is_empty() {
        true => "nor any other".into(),
        false => format!("and the nearest were {}", nearest.join(", ")),
    }
}

#[derive(Clone, Copy)]
struct First {
    tid: Tid,
    start_ns: i64,
    end_ns: i64,
    /// How many operators its thread began in it and after it, and other threads meanwhile.
    inside: u64,
    after: u64,
    elsewhere: u64,
}

/// The first span decides for all. It is a request if it holds its thread's work, in a job that
/// neither trains nor fetches from a DataLoader.
#[derive(Clone, Default)]
pub struct NamedSpans {
    first: Option<First>,
    are_requests: Option<bool>,
    /// Those that are open on each thread, outermost first.
    open: FxHashMap<Tid, Vec<SpanToken>>,
}

impl NamedSpans {
    /// Whether they are known to mark only the starts of steps.
    pub fn are_markers(&self) -> bool {
        self.are_requests == Some(false)
    }

    pub fn is_undecided(&self) -> bool {
        self.are_requests.is_none()
    }

    /// Marks and operators come in the order of their thread.
    pub fn mark(&mut self, mark: &Mark) {
        match (mark.phase, &mut self.first) {
            _ if self.are_requests.is_some() => {}
            (Phase::NamedOp, _) => self.are_requests = Some(false),
            (Phase::Named, None) if mark.is_start => {
                self.first = Some(First {
                    tid: mark.tid,
                    start_ns: mark.time_ns,
                    end_ns: NEVER,
                    inside: 0,
                    after: 0,
                    elsewhere: 0,
                });
            }
            (Phase::Named, Some(first)) if first.tid == mark.tid => match mark.is_start {
                true if mark.time_ns >= first.end_ns => self.decide(),
                false if first.end_ns == NEVER => first.end_ns = mark.time_ns,
                _ => {}
            },
            (Phase::Named | Phase::Function, _) => {}
            _ => self.are_requests = Some(false),
        }
    }

    pub fn operator(&mut self, tid: Tid, time_ns: i64) {
        match &mut self.first {
            Some(first) if first.tid != tid => first.elsewhere += 1,
            Some(first) if time_ns < first.end_ns => first.inside += 1,
            Some(first) => first.after += 1,
            None => {}
        }
    }

    /// The marks from this time on cannot be read yet.
    pub fn undecided_ns(&self) -> i64 {
        let first = self.first.filter(|_| self.is_undecided());
        first.map_or(NEVER, |it| it.start_ns)
    }

    pub fn advance(&mut self, watermark_ns: i64) {
        if (self.first).is_some_and(|it| it.end_ns < watermark_ns.saturating_sub(WATCHED_NS)) {
            self.decide();
        }
    }

    pub fn decide(&mut self) {
        if let Some(it) = self.first.filter(|_| self.is_undecided()) {
            self.are_requests = Some(match it.inside {
                0 => it.after + it.elsewhere == 0 && it.end_ns - it.start_ns >= LEAST_REQUEST_NS,
                inside => inside >= it.after,
            });
        }
    }

    /// What a request's mark does. Marks come in order of time.
    pub fn edge(&mut self, mark: &Mark) -> Option<Edge> {
        let (tid, open) = (mark.tid, self.open.entry(mark.tid).or_default());
        if mark.is_start {
            open.push(mark.token);
            return (open.len() == 1).then_some(Edge::Begins(tid));
        }
        // An event loop's requests take turns on its thread, and their work cannot be told apart.
        let is_innermost = open.last() == Some(&mark.token);
        open.retain(|&it| it != mark.token);
        let is_last = open.is_empty();
        if is_last {
            self.open.remove(&tid);
        }
        match mark.is_lost || !is_innermost {
            true => Some(Edge::Abandons(Some(tid))),
            false => is_last.then_some(Edge::Ends(tid, None)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_is_named_with_its_class_or_without() {
        let worker = "vllm/v1/worker/gpu_worker.py(7): execute_model";
        for (step_on, span, is_named) in [
            ("execute_model", worker, true),
            ("Worker.execute_model", worker, true),
            ("model", worker, false),
            ("Net.forward", "nn.Module: Net_0", true),
            ("Module.forward", "nn.Module: My_Net_12", true),
            ("Block.forward", "nn.Module: Net_0", false),
            ("Block.forward", "net.py(3): forward", false),
            (
                "ModelRunner.forward",
                "srt/model_runner.py(3): forward",
                true,
            ),
        ] {
            assert_eq!(
                names_python_span(step_on, span),
                is_named,
                "{step_on} {span}"
            );
        }
    }
}
