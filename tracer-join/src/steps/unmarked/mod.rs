//! Finds the steps of a job that marks none, in its operators.
//!
//! It holds the first dispatches back until they show a rule: the calls of a step function, or
//! else a period. It then applies that rule to them and to all that follow.
//!
//! Invariant: no step will start before [`Unmarked::horizon`].

mod dispatches;
mod functions;
mod levels;
mod period;
mod requests;

use tracer_store::coverage::NEVER;
use tracer_store::rows::{StepPhase, StepSource};

use self::dispatches::{Dispatch, Dispatches};
use self::functions::Functions;
use self::period::Period;
use self::requests::{Requests, Rule};
use super::numbering::Edge;
use crate::time::SECOND;

/// A shorter gap between two operators is only Python at work.
const PAUSE_NS: i64 = 1_000_000;
/// A rule is looked for after this long, and then each time that the wait has doubled.
const FIRST_TRY_NS: i64 = SECOND;
/// By then, or with so many dispatches, a job has had the time to show its longest period.
const RIPE_NS: i64 = 8 * SECOND;
const MAX_HELD: usize = 1 << 16;
/// The most dispatches that are passed over between two searches, in a job that has no period.
const MAX_SKIPPED: usize = 16 * MAX_HELD;
const FORGOTTEN_NS: i64 = 30 * SECOND;

pub type Found = (i64, Edge, StepSource);

/// What a dispatch does to its thread's step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Turn {
    Starts(Option<StepPhase>),
    Continues,
    Leaves,
}

/// How much the gap before a dispatch speaks for a step's start. One long gap must not outweigh
/// many short ones.
fn weigh_gap(dispatch: &Dispatch) -> f64 {
    (dispatch.gap_ns().clamp(1, 10 * PAUSE_NS) as f64).ln()
}

#[derive(Clone)]
pub struct Unmarked {
    pub dispatches: Dispatches,
    /// Whether only the function that the user has named makes steps.
    pub is_named: bool,
    /// For how long rows are held back while no rule is known.
    pub patience_ns: i64,
    began_ns: Option<i64>,
    has_function: bool,
    has_operators: bool,
    /// Those that wait for a rule, and how long after the first it is next looked for.
    held: Vec<Dispatch>,
    wait_ns: i64,
    is_holding: bool,
    /// How many are yet to be passed over, and how many were to be.
    skipped: (usize, usize),
    requests: Option<Requests>,
    /// Rows before this have been let go without a step.
    released_ns: i64,
    unsettled_ns: i64,
}

impl Default for Unmarked {
    fn default() -> Self {
        Self {
            dispatches: Dispatches::default(),
            is_named: false,
            patience_ns: RIPE_NS,
            began_ns: None,
            has_function: false,
            has_operators: false,
            held: Vec::new(),
            wait_ns: FIRST_TRY_NS,
            is_holding: true,
            skipped: (0, 0),
            requests: None,
            released_ns: 0,
            unsettled_ns: NEVER,
        }
    }
}

impl Unmarked {
    /// It cannot tell yet whether there are steps from this time on.
    pub fn undecided_ns(&self) -> i64 {
        let is_searching = self.is_holding && (self.has_function || !self.is_named);
        let first = self
            .held
            .first()
            .filter(|_| is_searching && self.patience_ns > 0);
        first.map_or(NEVER, |it| it.start_ns.max(self.released_ns))
    }

    pub fn horizon(&self) -> i64 {
        let is_following = self.requests.is_some() || self.is_holding && self.patience_ns > 0;
        let late_ns = if self.dispatches.are_late() && is_following {
            self.dispatches.taken_ns
        } else {
            NEVER
        };
        (self.undecided_ns().min(self.unsettled_ns).min(late_ns)).max(self.released_ns)
    }

    /// Takes in the dispatches before the watermark. Nothing before `forced_ns` is held any longer.
    pub fn advance(&mut self, watermark_ns: i64, forced_ns: i64, out: &mut Vec<Found>) {
        self.take_until(watermark_ns, forced_ns, out);
        self.search_if_due(self.dispatches.taken_ns, out);
        if self.undecided_ns() < forced_ns {
            self.search(true, out);
            self.is_holding = false;
        }
        self.unsettled_ns = match &mut self.requests {
            Some(requests) => requests.settle(&self.dispatches, out),
            None => NEVER,
        };
        let now_ns = self.dispatches.taken_ns;
        self.dispatches
            .forget_threads_before(now_ns - 2 * FORGOTTEN_NS);
        self.released_ns = self.released_ns.max(forced_ns);
        if !self.held.is_empty() {
            self.released_ns = self.horizon().min(watermark_ns).max(self.released_ns);
        }
    }

    pub fn finish(mut self, end_ns: i64, out: &mut Vec<Found>) {
        self.take_until(end_ns, end_ns, out);
        self.search(true, out);
        if let Some(requests) = self.requests {
            requests.finish(&self.dispatches, end_ns, out);
        }
    }

    fn take_until(&mut self, watermark_ns: i64, forced_ns: i64, out: &mut Vec<Found>) {
        let dispatches = self.dispatches.take(watermark_ns, forced_ns);
        let first_ns = dispatches.first().map_or(NEVER, |it| it.start_ns);
        self.began_ns.get_or_insert(watermark_ns.min(first_ns));
        for dispatch in dispatches {
            self.search_if_due(dispatch.start_ns, out);
            self.take(dispatch, out);
        }
    }

    fn take(&mut self, dispatch: Dispatch, out: &mut Vec<Found>) {
        // Operators say more than calls, and a step function more than a period.
        let has_operators = self.dispatches.has_operators;
        let has_function = self.has_function || dispatch.function().is_some();
        if (has_operators, has_function) != (self.has_operators, self.has_function) {
            let before = self.held.pop().filter(|_| self.has_operators);
            (self.has_operators, self.has_function) = (has_operators, has_function);
            self.start_over(dispatch.start_ns, out);
            self.held.extend(before);
            (self.is_holding, self.skipped) = (true, (0, 0));
        }
        if self.has_lost_period(dispatch.start_ns) {
            self.start_over(dispatch.start_ns, out);
        }
        if let Some(requests) = &mut self.requests {
            return requests.take(dispatch, self.released_ns, out);
        }
        if self.skipped.0 > 0 || self.is_named && !self.has_function {
            self.skipped.0 = self.skipped.0.saturating_sub(1);
            self.held.clear();
        }
        self.held.push(dispatch);
        if self.held.len() >= MAX_HELD {
            self.search(true, out);
            if self.requests.is_none() {
                self.start_over(NEVER, out);
                let skipped = (2 * self.skipped.1).clamp(MAX_HELD, MAX_SKIPPED);
                self.skipped = (skipped, skipped);
            }
        }
    }

    /// Whether the job has gone on to other work.
    fn has_lost_period(&self, now_ns: i64) -> bool {
        self.requests.as_ref().is_some_and(|it| match &it.rule {
            Rule::Period(period) => now_ns - it.latest.0 > RIPE_NS && it.latest.1 > 8 * period.size,
            Rule::Functions(_) => false,
        })
    }

    fn start_over(&mut self, now_ns: i64, out: &mut Vec<Found>) {
        if let Some(requests) = self.requests.take() {
            requests.finish(&self.dispatches, now_ns, out);
            out.push((now_ns - 1, Edge::Abandons(None), StepSource::Pattern));
        }
        (self.held, self.wait_ns, self.is_holding) = (Vec::new(), FIRST_TRY_NS, false);
    }

    fn search_if_due(&mut self, now_ns: i64, out: &mut Vec<Found>) {
        let waited_ns = self.held.first().map_or(0, |it| now_ns - it.start_ns);
        if waited_ns >= self.wait_ns && self.skipped.0 == 0 {
            self.search(waited_ns >= RIPE_NS, out);
            self.wait_ns = waited_ns
                .saturating_mul(2)
                .min(waited_ns.saturating_add(FORGOTTEN_NS));
            let has_promise = self.has_function
                || self.patience_ns == NEVER
                || self.dispatches.replays_graphs
                || self.held.iter().any(Dispatch::is_model_work);
            self.is_holding &= has_promise && waited_ns < self.patience_ns;
        }
    }

    fn search(&mut self, is_ripe: bool, out: &mut Vec<Found>) {
        let (held, graphs) = (&self.held, self.dispatches.replays_graphs);
        let found = match (self.has_function, self.is_named) {
            _ if held.is_empty() => None,
            (true, _) => Functions::learn(held, is_ripe).map(Rule::Functions),
            (false, true) => None,
            (false, false) => Period::find(held, is_ripe, graphs).map(Rule::Period),
        };
        let Some(rule) = found else { return };
        let source = match rule {
            Rule::Period(_) => StepSource::Pattern,
            Rule::Functions(_) if self.is_named => StepSource::Named,
            Rule::Functions(_) => StepSource::Function,
        };
        let mut requests = Requests::new(rule, source, self.began_ns.unwrap_or(0));
        for dispatch in std::mem::take(&mut self.held) {
            requests.take(dispatch, self.released_ns, out);
        }
        self.requests = Some(requests);
    }
}
