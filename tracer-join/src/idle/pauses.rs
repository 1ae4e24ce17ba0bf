//! Divides the pauses between a server's steps into waiting for work, and the host's own work.

use rustc_hash::FxHashSet;
use tracer_store::event::SpanKind;
use tracer_store::rows::StepPhase;
use tracer_store::system::State;

use super::Cause;
use super::layer::Layer;
use crate::intervals::{Span, Union, length_within, within};
use crate::programs::is_fetch;

/// Where sleep cannot be seen, a stretch this long with no sign of work is a wait.
const LONG_NS: i64 = 5_000_000;
/// A server that only decodes, for another that does its prefill, has no request after this long.
const DECODER_IDLE_NS: i64 = 1_000_000_000;

/// A step that ends with its own work.
#[derive(Clone, Debug)]
pub struct Request {
    pub step: i64,
    pub tid: i64,
    pub phase: Option<StepPhase>,
    /// Until its last work on the device has ended.
    pub times: Span,
}

/// Time in which no step is under way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pause {
    pub times: Span,
    /// The step that ends it.
    pub step: i64,
    pub tid: i64,
    /// Whether a step in it would have been recorded. If not, nothing is said of it.
    pub is_seen: bool,
    /// Before a decode step, the server has a request to go on with.
    may_wait: bool,
}

impl Pause {
    /// In order. `seen` is a finished union.
    pub fn between(requests: &[Request], seen: &[Span]) -> Vec<Self> {
        let is_decode = |it: &Request| it.phase == Some(StepPhase::Decode);
        let only_decodes = requests.iter().all(is_decode);
        let mut ordered = Vec::from_iter(requests);
        ordered.sort_by_key(|it| it.times.start);
        let (mut all, mut done_ns) = (Vec::new(), None::<i64>);
        for next in ordered {
            let times = done_ns.unwrap_or(i64::MAX)..next.times.start;
            done_ns = done_ns.max(Some(next.times.end));
            if !times.is_empty() {
                let ns = times.end - times.start;
                all.push(Self {
                    step: next.step,
                    tid: next.tid,
                    is_seen: length_within(&times, seen) == ns,
                    may_wait: !is_decode(next) || only_decodes && ns >= DECODER_IDLE_NS,
                    times,
                });
            }
        }
        all
    }
}

/// Whether a Python stack is that of a server that polls for work, and so is awake while it waits.
pub fn polls(stack: &str) -> bool {
    stack.contains("vllm/v1/") || stack.contains("sglang/srt/")
}

/// Gathers what the serving threads did in the pauses. It holds nothing of any other time.
pub struct PauseLog {
    pauses: Vec<Pause>,
    /// The pauses that may hold a wait.
    open: Vec<Span>,
    threads: FxHashSet<i64>,
    polls: bool,
    work: Union,
    awake: Union,
}

impl PauseLog {
    pub fn new(requests: &[Request], seen: &[Span], polls: bool) -> Self {
        let pauses = Pause::between(requests, seen);
        let open = pauses.iter().filter(|it| it.is_seen && it.may_wait);
        Self {
            open: open.map(|it| it.times.clone()).collect(),
            threads: requests.iter().map(|it| it.tid).collect(),
            work: Union::default(),
            awake: Union::default(),
            pauses,
            polls,
        }
    }

    /// If not, no row can change the answer.
    pub fn needs_rows(&self) -> bool {
        !self.open.is_empty()
    }

    /// Polling runs operators too, as when rank 0 tells the others that nothing has come.
    pub fn span(&mut self, tid: i64, kind: SpanKind, name: &str, times: Span) {
        let is_operator = matches!(kind, SpanKind::Op | SpanKind::Autograd);
        if is_operator && !self.polls || is_fetch(name) {
            self.work(tid, times);
        }
    }

    /// A CUDA call, or a stall.
    pub fn work(&mut self, tid: i64, times: Span) {
        if self.threads.contains(&tid) {
            within(&times, &self.open).for_each(|it| self.work.add(it));
        }
    }

    pub fn state(&mut self, tid: i64, state: State, times: Span) {
        if state != State::Sleeping && self.threads.contains(&tid) {
            within(&times, &self.open).for_each(|it| self.awake.add(it));
        }
    }

    /// `with_states`, a finished union, is when thread states were recorded.
    pub fn finish(self, with_states: &[Span]) -> Pauses {
        let (work, awake) = (self.work.finish(), self.awake.finish());
        let mut waits = Union::default();
        for free in self.open.iter().flat_map(|it| outside(it, &work)) {
            let ns = free.end - free.start;
            let has_states = length_within(&free, with_states) == ns;
            if ns >= LONG_NS && (self.polls || !has_states) {
                waits.add(free);
            } else if has_states {
                outside(&free, &awake).for_each(|it| waits.add(it));
            }
        }
        let seen = self.pauses.iter().filter(|it| it.is_seen);
        Pauses {
            seen: Layer::of_sorted(seen.map(|it| it.times.clone()).collect()),
            waits: waits.into(),
            all: self.pauses,
        }
    }
}

/// The parts of `span` that `taken`, a finished union, leaves.
fn outside(span: &Span, taken: &[Span]) -> impl Iterator<Item = Span> {
    let parts = within(span, taken).chain(std::iter::once(span.end..span.end));
    let free = parts.scan(span.start, |from, it| {
        Some(std::mem::replace(from, it.end)..it.start)
    });
    free.filter(|it| !it.is_empty())
}

/// A job whose steps run from start to start has none.
#[derive(Default)]
pub struct Pauses {
    /// In order.
    pub all: Vec<Pause>,
    seen: Layer,
    waits: Layer,
}

impl Pauses {
    /// The waits for work, as a finished union.
    pub fn waits(&self) -> &[Span] {
        self.waits.spans()
    }

    /// The rest of the pauses, in order.
    pub fn work(&self) -> Vec<Span> {
        let seen = self.seen.spans().iter();
        seen.flat_map(|it| outside(it, self.waits())).collect()
    }

    pub fn at(&self, time_ns: i64) -> Option<&Pause> {
        let place = self.all.partition_point(|it| it.times.end <= time_ns);
        let pause = self.all.get(place)?;
        (pause.is_seen && pause.times.start <= time_ns).then_some(pause)
    }

    /// Cuts a piece of one cause where pauses and waits begin and end. What holds the host up, as
    /// a collection does, keeps its name between steps too.
    pub fn split(&self, mut times: Span, cause: Cause, out: &mut dyn FnMut(Span, Cause)) {
        use Cause::*;
        let is_plain = matches!(
            cause,
            Python | HostOps | HostCode | LaunchBound | Asleep | Unrecorded
        );
        while !times.is_empty() {
            let mut until = times.end;
            let cause = match self.seen.holds(times.start, &mut until) {
                true if self.waits.holds(times.start, &mut until) => Waiting,
                true if is_plain => BetweenSteps,
                _ => cause,
            };
            out(times.start..until, cause);
            times.start = until;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: i64 = 1_000_000;
    const EVER: &[Span] = &[Span {
        start: 0,
        end: i64::MAX,
    }];

    /// Steps of 1 ms on thread 1.
    fn requests(starts_ms: &[(i64, Option<StepPhase>)]) -> Vec<Request> {
        let request = |(&(ms, phase), step): (&(i64, _), i64)| Request {
            step,
            tid: 1,
            phase,
            times: ms * MS..(ms + 1) * MS,
        };
        starts_ms.iter().zip(0..).map(request).collect()
    }

    fn waits_ms(log: PauseLog, with_states: &[Span]) -> Vec<(i64, i64)> {
        let pauses = log.finish(with_states);
        Vec::from_iter(pauses.waits().iter().map(|it| (it.start / MS, it.end / MS)))
    }

    #[test]
    fn a_server_waits_while_its_threads_sleep_outside_any_work() {
        let mut log = PauseLog::new(&requests(&[(0, None), (20, None)]), EVER, false);
        log.state(1, State::Running, 0..3 * MS);
        log.state(1, State::Sleeping, 3 * MS..20 * MS);
        log.state(2, State::Running, 0..20 * MS);
        log.span(1, SpanKind::Annotation, "serve", 0..21 * MS);
        log.span(
            1,
            SpanKind::Annotation,
            "enumerate(DataLoader)",
            10 * MS..12 * MS,
        );
        assert_eq!(waits_ms(log, EVER), [(3, 10), (12, 20)]);
    }

    #[test]
    fn a_long_pause_in_which_the_thread_runs_is_a_wait_only_if_it_polls() {
        for (polls, waits) in [(false, &[][..]), (true, &[(4, 20)])] {
            let all = requests(&[(0, None), (3, None), (20, None)]);
            let mut log = PauseLog::new(&all, EVER, polls);
            log.state(1, State::Running, 0..21 * MS);
            log.span(1, SpanKind::Op, "c10d::broadcast_", 5 * MS..19 * MS);
            assert_eq!(waits_ms(log, EVER), waits);
        }
    }

    #[test]
    fn without_states_only_a_long_stretch_with_no_work_is_a_wait() {
        let all = requests(&[(0, None), (3, None), (20, None)]);
        let mut log = PauseLog::new(&all, EVER, false);
        log.span(1, SpanKind::Op, "aten::argmax", 5 * MS..6 * MS);
        assert_eq!(waits_ms(log, &[]), [(6, 20)]);
    }

    #[test]
    fn a_server_has_work_before_a_decode_step() {
        let [prefill, decode] = [StepPhase::Prefill, StepPhase::Decode].map(Some);
        let waits = |all: &[_]| waits_ms(PauseLog::new(&requests(all), EVER, true), &[]);
        let both = [(0, prefill), (2000, decode), (2100, prefill)];
        assert_eq!(waits(&both), [(2001, 2100)]);
        let decoder = [(0, decode), (2000, decode), (2100, decode)];
        assert_eq!(waits(&decoder), [(1, 2000)]);
    }

    #[test]
    fn no_pause_lies_in_a_step_or_says_anything_of_unrecorded_time() {
        let mut all = requests(&[(0, None), (5, None), (20, None), (40, None)]);
        all[0].times.end = 10 * MS;
        let seen = [0..25 * MS, 35 * MS..50 * MS];
        let pauses = PauseLog::new(&all, &seen, false).finish(&[]);
        let mut pieces = Vec::new();
        pauses.split(0..41 * MS, Cause::Python, &mut |it, cause| {
            pieces.push((it.end / MS, cause));
        });
        let (python, waiting) = (Cause::Python, Cause::Waiting);
        assert_eq!(pieces, [(10, python), (20, waiting), (41, python)]);
    }
}
