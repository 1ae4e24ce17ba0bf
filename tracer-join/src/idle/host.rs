//! What a thread was doing at each instant.

use std::cell::Cell;

use rustc_hash::FxHashMap;

use super::launchers::Launchers;
use super::layer::Layer;
use super::{Cause, ThreadId};
use crate::intervals::Span;

/// With up to this much work of its own between two submissions, a thread is only dispatching.
pub(super) const DISPATCH_NS: i64 = 250_000;

pub(super) struct Thread {
    pub tid: i64,
    pub launches_kernels: bool,
    pub runs_ops: bool,
    pub marks_steps: bool,
    /// Launches, copies, memsets and syncs.
    pub submissions: Layer,
    pub syncs: Layer,
    pub slow_calls: Layer,
    pub ops: Layer,
    pub fetches: Layer,
    pub collectives: Layer,
    pub running: Layer,
    pub preempted: Layer,
    pub asleep: Layer,
    pub io: Layer,
    pub gc: Layer,
    pub gil: Layer,
    /// The start of the space between submissions that was judged last, and whether it is dispatch.
    pub last_space: Cell<Option<(i64, bool)>>,
}

pub struct Host {
    pub(super) threads: Vec<Thread>,
    pub(super) ids: FxHashMap<i64, ThreadId>,
    pub(super) launchers: Launchers,
    pub(super) main: Option<ThreadId>,
    /// When a collective ran on the host, on any thread.
    pub(super) exchanges: Layer,
    pub(super) ops_recorded: Layer,
    /// In a job that calls programs, when any thread ran an op.
    pub(super) program_ops: Layer,
    pub(super) backward: Layer,
    pub(super) any_gc: Layer,
    pub(super) compiling: Layer,
    pub(super) any_collective: Layer,
    /// Of the threads that launch kernels.
    pub(super) syncs: Layer,
}

/// How much a thread's own rows say of why the job does not go on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    /// It may wait for another thread.
    None,
    /// It is in no op, and may or may not be running.
    Weak,
    Firm,
}

impl Host {
    pub fn main_thread(&self) -> Option<ThreadId> {
        self.main
    }

    /// The thread that does a step's work: a request's own, or else the main one.
    pub fn thread_of(&self, tid: Option<i64>) -> Option<ThreadId> {
        tid.map_or(self.main, |it| self.ids.get(&it).copied())
    }

    pub fn tid(&self, thread: ThreadId) -> i64 {
        self.threads[thread.0 as usize].tid
    }

    /// Cuts `span` into pieces of one cause. Where the thread only waits, as the main thread and
    /// autograd's do for each other, another thread that launches kernels gives the cause.
    pub fn split(&self, thread: ThreadId, span: Span, out: &mut dyn FnMut(Span, Cause)) {
        let (own, mut time) = (thread.0 as usize, span.start);
        // A thread without ops may launch for the main thread, as Ascend's task queue does.
        let principal = self.main.filter(|_| !self.threads[own].runs_ops);
        let principal = principal.map(|it| it.0 as usize);
        while time < span.end {
            let mut until = span.end;
            let mut best = self.doing(&self.threads[own], time, &mut until);
            let others = (best.1 < Evidence::Firm).then(|| self.launchers.at(time, &mut until));
            let others = others.into_iter().flatten().chain(principal);
            for other in others.filter(|&it| it != own) {
                if best.1 == Evidence::Firm {
                    break;
                }
                let found = self.doing(&self.threads[other], time, &mut until);
                if found.1 > best.1 {
                    best = found;
                }
            }
            out(time..until, best.0);
            time = until;
        }
    }

    /// When the thread's submission that began at `start` returned.
    pub(super) fn end_of_call(&self, thread: ThreadId, start: i64) -> i64 {
        let (calls, mut end) = (&self.threads[thread.0 as usize].submissions, i64::MAX);
        if calls.holds(start, &mut end) {
            end
        } else {
            start
        }
    }

    fn doing(&self, thread: &Thread, time: i64, until: &mut i64) -> (Cause, Evidence) {
        if let Some(cause) = self.held_up(thread, time, until) {
            return (cause, Evidence::Firm);
        }
        if thread.submissions.holds(time, until) {
            return (Cause::LaunchBound, Evidence::Firm);
        }
        let is_asleep = thread.asleep.holds(time, until);
        if !is_asleep && self.is_dispatching(thread, time) {
            return (Cause::LaunchBound, Evidence::Firm);
        }
        let mut holds = |layer: &Layer| layer.holds(time, until);
        if holds(&thread.collectives) || is_asleep && holds(&self.any_collective) {
            // The launching thread may also be waiting for the one that started the collective.
            let evidence = if is_asleep {
                Evidence::Weak
            } else {
                Evidence::Firm
            };
            return (Cause::Communication, evidence);
        }
        if holds(&thread.ops) {
            return (Cause::HostOps, Evidence::Firm);
        }
        let (is_running, has_ops) = (holds(&thread.running), holds(&self.ops_recorded));
        let has_states = !(thread.running.spans().is_empty() && thread.asleep.spans().is_empty());
        if !has_states && holds(&self.exchanges) {
            return (Cause::Communication, Evidence::Weak);
        }
        let evidence = match (is_running, has_states) {
            (true, _) => Evidence::Firm,
            (false, false) if has_ops => Evidence::Weak,
            // It sleeps, has not started or has ended, or its states were lost.
            (false, _) => Evidence::None,
        };
        let cause = match has_ops {
            _ if is_asleep && holds(&self.program_ops) => Cause::HostOps,
            _ if is_asleep => Cause::Asleep,
            true if holds(&self.backward) => Cause::HostOps,
            true => Cause::Python,
            false if is_running => Cause::HostCode,
            false => Cause::Unrecorded,
        };
        (cause, evidence)
    }

    /// What keeps the thread from its own work. Of several, the first counts.
    fn held_up(&self, thread: &Thread, time: i64, until: &mut i64) -> Option<Cause> {
        let mut holds = |layer: &Layer| layer.holds(time, until);
        // A compiler also sleeps, collects garbage and writes files, and others wait for it.
        if holds(&self.compiling) {
            return Some(Cause::Compilation);
        }
        if holds(&thread.gil) {
            let holder_collects = holds(&self.any_gc);
            return Some(if holder_collects {
                Cause::Gc
            } else {
                Cause::Gil
            });
        }
        let layers = [
            (&thread.preempted, Cause::Preempted),
            (&thread.gc, Cause::Gc),
            (&thread.fetches, Cause::DataLoader),
            (&thread.io, Cause::Io),
            (&thread.syncs, Cause::Blocked),
            (&thread.slow_calls, Cause::SlowCall),
        ];
        let found = layers.into_iter().find(|(layer, _)| holds(layer));
        found.map(|(_, cause)| cause)
    }

    fn is_dispatching(&self, thread: &Thread, time: i64) -> bool {
        let Some(space) = thread.submissions.space_around(time) else {
            return false;
        };
        match thread.last_space.get() {
            _ if space.end - space.start <= DISPATCH_NS => return true,
            Some((start, is_dispatch)) if start == space.start => return is_dispatch,
            _ => {}
        }
        let (mut time, mut own_ns) = (space.start, 0);
        while time < space.end && own_ns <= DISPATCH_NS {
            let mut until = space.end;
            let is_held = self.held_up(thread, time, &mut until).is_some();
            if !is_held && !thread.asleep.holds(time, &mut until) {
                own_ns += until - time;
            }
            time = until;
        }
        let is_dispatch = own_ns <= DISPATCH_NS;
        thread.last_space.set(Some((space.start, is_dispatch)));
        is_dispatch
    }
}
