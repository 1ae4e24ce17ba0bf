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
use crate::meaning::Purpose;
use crate::time::SECOND;

/// A shorter gap between two operators is only Python at work.
const PAUSE_NS: i64 = 1_000_000;
/// A rule is looked for after this long, then as the wait doubles, and from then on every 4 s.
const FIRST_TRY_NS: i64 = SECOND;
/// By then, or with so many dispatches, a job has had the time to show its longest period.
const RIPE_NS: i64 = 8 * SECOND;
/// A model's work after this long without any may be the start of the job's real work.
const BREAK_NS: i64 = 2 * SECOND;
/// What came this soon before its first work may belong to its first step.
const PRELUDE_NS: i64 = 50 * PAUSE_NS;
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
    /// When the job last did a model's work.
    worked_ns: Option<i64>,
    /// Those that wait for a rule.
    held: Vec<Dispatch>,
    /// It is next looked for so long after this time. Both follow from the dispatches alone, so
    /// that all who count one job's steps find the same.
    search_ns: (i64, i64),
    is_holding: bool,
    /// How many are yet to be passed over, and how many were to be.
    skipped: (usize, usize),
    requests: Option<Requests>,
    /// Rows before this have been let go without a step.
    released_ns: i64,
    watermark_ns: i64,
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
            worked_ns: None,
            search_ns: (NEVER, 0),
            is_holding: true,
            skipped: (0, 0),
            requests: None,
            released_ns: 0,
            watermark_ns: 0,
            unsettled_ns: NEVER,
        }
    }
}

impl Unmarked {
    /// It cannot tell yet whether there are steps from this time on.
    pub fn undecided_ns(&self) -> i64 {
        let first = self.held.first().filter(|_| self.holds());
        first.map_or(NEVER, |it| it.start_ns.max(self.released_ns))
    }

    fn holds(&self) -> bool {
        self.is_holding && self.patience_ns > 0 && (self.has_function || !self.is_named)
    }

    pub fn horizon(&self) -> i64 {
        let is_following = self.requests.is_some() || self.holds();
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
            self.search(forced_ns, true, out);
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
        self.watermark_ns = self.watermark_ns.max(watermark_ns);
    }

    pub fn finish(mut self, end_ns: i64, out: &mut Vec<Found>) {
        self.take_until(end_ns, end_ns, out);
        self.search(end_ns, true, out);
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
        let now_ns = dispatch.start_ns;
        // Operators say more than calls, and a step function more than a period.
        let has_operators = self.dispatches.has_operators;
        let has_function = self.has_function || dispatch.function().is_some();
        if (has_operators, has_function) != (self.has_operators, self.has_function) {
            let before = self.held.pop().filter(|_| self.has_operators);
            self.start_over(now_ns, out);
            self.hold_from(now_ns);
            self.held.extend(before);
            (self.has_operators, self.has_function) = (has_operators, has_function);
        }
        if dispatch.is_model_work() || dispatch.purpose == Purpose::Launches {
            let worked_ns = self.worked_ns.replace(now_ns);
            let is_searching = self.requests.is_none() && !has_function;
            if is_searching && worked_ns.is_none() {
                self.held.retain(|it| now_ns - it.start_ns < PRELUDE_NS);
            }
            if is_searching && worked_ns.is_none_or(|it| now_ns - it > BREAK_NS && !self.holds()) {
                self.hold_from(now_ns);
            }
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
        if self.held.is_empty() {
            self.search_ns = (now_ns, FIRST_TRY_NS);
        }
        self.held.push(dispatch);
        if self.held.len() >= MAX_HELD {
            self.search(now_ns, true, out);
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
        (self.held, self.is_holding) = (Vec::new(), false);
    }

    fn hold_from(&mut self, now_ns: i64) {
        self.release_unless_held(now_ns);
        (self.is_holding, self.skipped) = (true, (0, 0));
        self.search_ns = (now_ns, FIRST_TRY_NS);
    }

    fn release_unless_held(&mut self, now_ns: i64) {
        if !self.holds() {
            self.released_ns = self.released_ns.max(now_ns).max(self.watermark_ns);
        }
    }

    fn search_if_due(&mut self, now_ns: i64, out: &mut Vec<Found>) {
        let (since_ns, mut wait_ns) = self.search_ns;
        let due = |wait_ns| since_ns.saturating_add(wait_ns);
        while let Some(first) = self.held.first().filter(|_| due(wait_ns) <= now_ns) {
            let is_ripe = due(wait_ns) - first.start_ns >= RIPE_NS;
            let has_news = self
                .held
                .last()
                .is_some_and(|it| due(wait_ns) - it.start_ns <= RIPE_NS);
            if has_news && self.skipped.0 == 0 {
                self.search(due(wait_ns), is_ripe, out);
            }
            let has_promise = self.has_function
                || self.worked_ns.is_some()
                || self.dispatches.replays_graphs
                || self.patience_ns == NEVER;
            self.is_holding &= has_promise && wait_ns < self.patience_ns;
            wait_ns = match has_news {
                true => wait_ns + wait_ns.min(RIPE_NS / 2),
                false => ((now_ns - since_ns) / (RIPE_NS / 2) + 1) * (RIPE_NS / 2),
            };
        }
        self.search_ns.1 = wait_ns;
    }

    fn search(&mut self, now_ns: i64, is_ripe: bool, out: &mut Vec<Found>) {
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
        self.release_unless_held(now_ns);
        let mut requests = Requests::new(rule, source, self.began_ns.unwrap_or(0));
        requests.preview(&self.held);
        for dispatch in std::mem::take(&mut self.held) {
            requests.take(dispatch, self.released_ns, out);
        }
        self.requests = Some(requests);
    }
}
