//! Follows each thread through its steps, once it is known how to tell where they start.

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_store::coverage::NEVER;
use tracer_store::event::Tid;
use tracer_store::rows::{StepPhase, StepSource};

use super::dispatches::{Dispatch, Dispatches};
use super::functions::Functions;
use super::levels::MAX_CONTEXT;
use super::period::Period;
use super::{FORGOTTEN_NS, Found, Turn};
use crate::steps::call_stack::Kind;
use crate::steps::numbering::Edge;
use crate::steps::servers::Batch;
use crate::time::SECOND;

/// A thread that has done nothing for this long has finished its request.
const QUIET_NS: i64 = SECOND;
/// The same at the end of a recording, which cannot be waited on.
const LAST_QUIET_NS: i64 = 5_000_000;
/// A thread that has shown nothing for this long into a recording was not in a step.
const FRESH_NS: i64 = 50_000_000;
const MAX_LASTS: usize = 1024;

#[derive(Clone)]
pub enum Rule {
    Period(Period),
    Functions(Functions),
}

#[derive(Clone, Copy, Default)]
struct Request {
    phase: Option<StepPhase>,
    batch: Batch,
    /// How many dispatches it has, and how many of them are usual.
    count: usize,
    usual: usize,
    /// Whether it has done what a period ends with. On an event loop, another may come between.
    has_last: bool,
}

#[derive(Clone)]
struct Thread {
    latest: Dispatch,
    /// The latest that had a stack.
    placed: Option<Dispatch>,
    identities: Vec<u64>,
    request: Option<Request>,
}

#[derive(Clone)]
pub struct Requests {
    pub rule: Rule,
    source: StepSource,
    threads: FxHashMap<Tid, Thread>,
    /// The identities that requests have ended with.
    lasts: FxHashSet<u64>,
    began_ns: i64,
    /// Whether a step has been [`Batch::Replayed`].
    replays: bool,
    /// The latest start, and how many dispatches have come since.
    pub latest: (i64, usize),
}

impl Requests {
    pub fn new(rule: Rule, source: StepSource, began_ns: i64) -> Self {
        Self {
            lasts: match &rule {
                Rule::Period(period) => period.lasts.clone(),
                Rule::Functions(_) => FxHashSet::default(),
            },
            rule,
            source,
            threads: FxHashMap::default(),
            began_ns,
            replays: false,
            latest: (began_ns, 0),
        }
    }

    /// Looks at the first dispatches before it takes them, as a prompt comes before any replay.
    pub fn preview(&mut self, first: &[Dispatch]) {
        let has_batch = |it: &Dispatch| it.function().is_some_and(|it| it.batch != Batch::Other);
        if first.iter().any(has_batch) {
            let mut trial = self.clone();
            (first.iter()).for_each(|it| trial.take(it.clone(), 0, &mut Vec::new()));
            self.replays = trial.replays;
        }
    }

    /// Dispatches come in order of start. No step starts before `since_ns`.
    pub fn take(&mut self, dispatch: Dispatch, since_ns: i64, out: &mut Vec<Found>) {
        let (tid, start_ns, identity) = (dispatch.tid, dispatch.start_ns, dispatch.identity());
        let mut thread = self.threads.remove(&tid).unwrap_or_else(|| Thread {
            latest: dispatch.clone(),
            placed: None,
            identities: Vec::new(),
            request: None,
        });
        if thread.identities.len() == MAX_CONTEXT {
            thread.identities.remove(0);
        }
        thread.identities.push(identity);
        let (turn, is_usual) = match &mut self.rule {
            Rule::Period(it) => (
                it.turn(&dispatch, &thread.identities),
                it.is_usual(identity),
            ),
            Rule::Functions(it) => {
                let is_fresh = dispatch.after_ns.is_none() && start_ns - self.began_ns >= FRESH_NS;
                let (previous, is_in_step) = (thread.placed.as_ref(), thread.request.is_some());
                (it.turn(&dispatch, previous, is_in_step, is_fresh), true)
            }
        };
        if turn != Turn::Continues && thread.request.is_some() {
            let last = thread.latest.identity();
            let is_followed = turn != Turn::Leaves;
            self.end(
                &mut thread,
                dispatch.after_ns.unwrap_or(start_ns),
                is_followed,
                out,
            );
            if self.lasts.len() < MAX_LASTS {
                self.lasts.insert(last);
            }
        }
        self.latest.1 += 1;
        if let Turn::Starts(phase) = turn {
            self.latest = (start_ns, 0);
            if start_ns >= since_ns {
                let is_shared = matches!(&self.rule, Rule::Period(it) if it.has_workers);
                let edge = if is_shared {
                    Edge::Between
                } else {
                    Edge::Begins(tid)
                };
                out.push((start_ns, edge, self.source));
                thread.request = (!is_shared).then_some(Request {
                    phase,
                    ..Request::default()
                });
            }
        }
        if let Some(request) = &mut thread.request {
            request.count += 1;
            // A draft model runs in the sequel.
            let own = dispatch.function().filter(|it| it.kind != Kind::Sequel);
            request.batch = request.batch.max(own.map_or(Batch::Other, |it| it.batch));
            request.usual += usize::from(is_usual);
            request.has_last |=
                matches!(&self.rule, Rule::Period(it) if it.lasts.contains(&identity));
            request.phase = match (request.phase, dispatch.function().and_then(|it| it.phase)) {
                (Some(known), Some(other)) if known != other => Some(StepPhase::Mixed),
                (known, other) => known.or(other),
            };
        }
        if dispatch.stack.is_some() {
            thread.placed = Some(dispatch.clone());
        }
        thread.latest = dispatch;
        self.threads.insert(tid, thread);
    }

    /// Ends the requests of threads that have gone quiet. Returns the time from which a thread's
    /// rows may or may not be its request's.
    pub fn settle(&mut self, dispatches: &Dispatches, out: &mut Vec<Found>) -> i64 {
        let (now_ns, mut horizon_ns) = (dispatches.taken_ns, NEVER);
        self.learn_lasts(dispatches, now_ns);
        let mut threads = std::mem::take(&mut self.threads);
        threads.retain(|_, thread| {
            let rest_ns = dispatches.rest_after(&thread.latest);
            let has_rested = |ns: i64| rest_ns.is_some_and(|it| now_ns - it >= ns);
            // One that stops where no request has ended is likelier to be waiting in the middle.
            let quiet_ns = if self.may_end(thread) {
                QUIET_NS
            } else {
                FORGOTTEN_NS
            };
            if let Some(end_ns) = rest_ns.filter(|_| has_rested(quiet_ns)) {
                self.end(thread, end_ns, false, out);
            }
            if thread.request.is_some() && now_ns - thread.latest.start_ns < 2 * QUIET_NS {
                horizon_ns = horizon_ns.min(thread.latest.start_ns + 1);
            }
            !has_rested(FORGOTTEN_NS)
        });
        self.threads = threads;
        horizon_ns
    }

    /// Ends every request, for a recording that ends at `now_ns`.
    pub fn finish(mut self, dispatches: &Dispatches, now_ns: i64, out: &mut Vec<Found>) {
        self.learn_lasts(dispatches, now_ns);
        for (tid, mut thread) in std::mem::take(&mut self.threads) {
            let quiet_ns = match self.may_end(&thread) {
                true => LAST_QUIET_NS,
                false if self.lasts.is_empty() => QUIET_NS,
                false => NEVER,
            };
            match (dispatches.rest_after(&thread.latest)).filter(|it| now_ns - it >= quiet_ns) {
                Some(end_ns) => self.end(&mut thread, end_ns, false, out),
                None if thread.request.is_some() => {
                    out.push((now_ns - 1, Edge::Abandons(Some(tid)), self.source));
                }
                None => {}
            }
        }
    }

    /// A thread that serves one request never shows its end by starting another. But several
    /// such come to rest at the same place.
    fn learn_lasts(&mut self, dispatches: &Dispatches, now_ns: i64) {
        let mut counts: FxHashMap<u64, usize> = FxHashMap::default();
        for thread in self.threads.values().filter(|it| it.request.is_some()) {
            let rest_ns = dispatches.rest_after(&thread.latest);
            if rest_ns.is_some_and(|it| now_ns - it >= FRESH_NS) {
                *counts.entry(thread.latest.identity()).or_default() += 1;
            }
        }
        let shared = counts.into_iter().filter(|it| it.1 >= 3).map(|it| it.0);
        self.lasts
            .extend(shared.take(MAX_LASTS.saturating_sub(self.lasts.len())));
    }

    fn may_end(&self, thread: &Thread) -> bool {
        self.lasts.contains(&thread.latest.identity())
    }

    /// `is_followed` says that the thread's next request has begun.
    fn end(&mut self, thread: &mut Thread, end_ns: i64, is_followed: bool, out: &mut Vec<Found>) {
        let (Some(request), tid) = (thread.request.take(), thread.latest.tid) else {
            return;
        };
        // Without its stack, the last operator of a step has namesakes in the middle.
        let may_be_cut = !(is_followed || thread.latest.stack.is_some() && self.may_end(thread));
        let edge = match &self.rule {
            Rule::Period(it)
                if !(request.has_last && it.is_step(request.count, request.usual, may_be_cut)) =>
            {
                Edge::Abandons(Some(tid))
            }
            // Before Python 3.10, a loop goes back to its top for the test that ends it.
            _ if request.phase == Some(StepPhase::Decode) && request.count < 3 => {
                Edge::Abandons(Some(tid))
            }
            _ if request.batch == Batch::Empty => Edge::Abandons(Some(tid)),
            _ => Edge::Ends(tid, request.phase.or(request.batch.phase(self.replays))),
        };
        self.replays |= request.batch == Batch::Replayed;
        out.push((end_ns, edge, self.source));
    }
}
