//! Tells the calls of a Python function apart, by the stacks of the operators that run in it.
//!
//! Nothing in the interpreter is hooked, so a call shows only through its operators. Where none
//! runs between two calls, the second shows as a jump back in the *fork*: the outermost frame that
//! runs operators from more than one place.

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_store::event::Tid;
use tracer_store::rows::StepPhase;

use super::dispatches::Dispatch;
use super::{PAUSE_NS, Turn, weigh_gap};
use crate::steps::call_stack::{InFunction, Kind, Move, mix};

/// A loop may be held up now and then, but not so many times in a row.
const LEAST_RESTS: u64 = 4;

#[derive(Clone, Default)]
pub struct Functions {
    /// The fork's depth, and the first of its instructions that has run an operator.
    fork: Option<(usize, u32)>,
    /// The places at which calls are known to begin.
    firsts: FxHashSet<u64>,
    /// Where the fork last went back to, and how many times in a row it rested first.
    rests: (u64, u64),
}

impl Functions {
    /// `is_ripe` says that the function has had its time to return. Before that, its inner loop
    /// could pass for the fork.
    pub fn learn(dispatches: &[Dispatch], is_ripe: bool) -> Option<Self> {
        let mut functions = Self::default();
        let mut previous: FxHashMap<Tid, &Dispatch> = FxHashMap::default();
        // How often each place came, how often after a sign of a new call, and its gaps.
        let mut places: FxHashMap<u64, (u32, u32, f64)> = FxHashMap::default();
        let mut is_known = true;
        for dispatch in dispatches.iter().filter(|it| it.stack.is_some()) {
            let before = previous.insert(dispatch.tid, dispatch);
            let Some(now) = dispatch.function() else {
                continue;
            };
            is_known &= now.kind != Kind::Named;
            let inside = before.and_then(Dispatch::function);
            inside.inspect(|before| functions.note_fork(before, now));
            let is_entry = before.is_some()
                && inside.is_none_or(|it| it.kind == Kind::Sequel && now.kind == Kind::Step);
            let has_rested =
                dispatch.gap_ns() >= PAUSE_NS && dispatch.start_ns > dispatches[0].start_ns;
            let place = places.entry(place_of(dispatch, now)).or_default();
            place.0 += 1;
            place.1 += u32::from(is_entry || has_rested);
            place.2 += weigh_gap(dispatch);
        }
        let firsts = places.iter().filter(|(_, it)| 2 * it.1 > it.0);
        functions.firsts = firsts.map(|it| *it.0).collect();
        if functions.firsts.is_empty() {
            (is_ripe || is_known).then_some(())?;
            let gap = |it: &(u32, u32, f64)| it.2 / f64::from(it.0);
            let likeliest = places.iter().max_by(|a, b| gap(a.1).total_cmp(&gap(b.1)));
            functions.firsts.extend(likeliest.map(|it| *it.0));
        }
        Some(functions)
    }

    /// `previous` is the thread's latest operator that had a stack. Without one, `is_fresh` says
    /// whether the recording has gone on for long enough that the thread was not just in a call.
    pub fn turn(
        &mut self,
        dispatch: &Dispatch,
        previous: Option<&Dispatch>,
        is_in_step: bool,
        is_fresh: bool,
    ) -> Turn {
        let Some(now) = dispatch.function() else {
            return if dispatch.stack.is_some() {
                Turn::Leaves
            } else {
                Turn::Continues
            };
        };
        let before = previous.and_then(Dispatch::function);
        let same = before.filter(|it| (it.kind, it.caller) == (now.kind, now.caller));
        same.inspect(|before| self.note_fork(before, now));
        let moved = same.and_then(|before| Move::between(&before.path, &now.path));
        if moved.is_some_and(|(depth, way)| {
            way == Move::Back && self.fork.is_some_and(|it| it.0 == depth)
        }) {
            self.note_return(place_of(dispatch, now), dispatch.gap_ns() >= PAUSE_NS);
        }
        let is_first = || self.firsts.contains(&place_of(dispatch, now));
        let starts = match (now.kind, same) {
            (Kind::Sequel, _) => false,
            (Kind::Generation, _) => {
                return next_token(now, same, is_in_step, previous.is_some() || is_fresh);
            }
            _ if now.path.is_empty() => same.is_none(),
            (_, None) if previous.is_some() => true,
            (_, None) => self.is_at_top(now) && (is_first() || is_fresh),
            (kind, Some(_)) => match moved {
                None => self.fork.is_none() && is_first(),
                Some((depth, _)) if self.fork.is_none_or(|fork| depth > fork.0) => false,
                Some((_, Move::Forward)) => false,
                Some((_, Move::Sideways)) => is_first(),
                // The servers' step functions have no loop of their own.
                Some((_, Move::Back)) => kind == Kind::Step || self.is_at_top(now) || is_first(),
            },
        };
        if starts {
            Turn::Starts(None)
        } else {
            Turn::Continues
        }
    }

    /// The first call may have begun with work that no later one does, such as loading the model.
    fn note_return(&mut self, place: u64, has_rested: bool) {
        let (latest, count) = self.rests;
        let count = if latest == place { count } else { 0 };
        self.rests = (place, if has_rested { count + 1 } else { 0 });
        if self.rests.1 == LEAST_RESTS {
            self.firsts.insert(place);
        }
    }

    fn is_at_top(&self, now: &InFunction) -> bool {
        let instruction = |depth: usize| now.path.get(depth).map(|it| it.instruction);
        (self.fork).is_none_or(|(depth, first)| instruction(depth) <= Some(first))
    }

    fn note_fork(&mut self, before: &InFunction, now: &InFunction) {
        let is_same = (before.kind, before.caller) == (now.kind, now.caller);
        let Some((depth, _)) = Move::between(&before.path, &now.path).filter(|_| is_same) else {
            return;
        };
        if now.kind != Kind::Sequel && now.token_loop.is_none_or(|it| depth < it) {
            let fork = (
                depth,
                before.path[depth]
                    .instruction
                    .min(now.path[depth].instruction),
            );
            self.fork = Some(self.fork.map_or(fork, |known| known.min(fork)));
        }
    }
}

/// A generation's first step runs its prompt, and each further turn of its loop gives one token.
fn next_token(
    now: &InFunction,
    before: Option<&InFunction>,
    is_in_step: bool,
    has_seen_start: bool,
) -> Turn {
    let in_loop = |it: &InFunction| Some(it.path.get(it.token_loop?)?.instruction);
    let prefill = Turn::Starts(Some(StepPhase::Prefill));
    match (before.map(in_loop), in_loop(now)) {
        (Some(Some(before)), Some(now)) if now < before => Turn::Starts(Some(StepPhase::Decode)),
        (Some(Some(_)), None) => prefill,
        (Some(None), Some(_)) if !is_in_step => prefill,
        (None, None) if has_seen_start => prefill,
        _ => Turn::Continues,
    }
}

fn place_of(dispatch: &Dispatch, function: &InFunction) -> u64 {
    mix(dispatch.name, &function.path)
}
