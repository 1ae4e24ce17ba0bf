//! The host's side of the join: its threads, and what each event does to them.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use tracer_store::coverage::NEVER;
use tracer_store::event::{CallClass, NameId, SpanKind, SpanToken, Tid};

use super::calls::Calls;
use super::ops::{Fate, Ops};
use super::pairing::{Hit, Pairing};
use super::sources::Nodes;
use super::spans::{Span, Spans};
use crate::meaning::Role;
use crate::steps::Mark;
use crate::steps::Steps;

/// Beyond this many threads the least active are forgotten, and at the most new ones are dropped.
/// A thread that has ended is needed until CUPTI has reported its calls.
pub const ROOMY_THREADS: usize = 16_384;
const MAX_THREADS: usize = 2 * ROOMY_THREADS;
/// How many spans may be open on one thread, and on all together.
const MAX_DEPTH: usize = 1024;
const MAX_OPEN: usize = 16_384;

#[derive(Clone)]
pub struct Thread {
    tid: Tid,
    pub spans: Spans,
    pub calls: Calls,
    pub nodes: Nodes,
    active_ns: i64,
}

#[derive(Clone, Default)]
pub struct Threads {
    pub by_tid: FxHashMap<Tid, Thread>,
    /// The last time that a thread which has been forgotten was active.
    forgotten_ns: i64,
}

impl Threads {
    /// The thread `tid`, unless it is new and there is no room for it.
    pub fn get(&mut self, tid: Tid, time_ns: i64) -> Option<&mut Thread> {
        let is_full = self.by_tid.len() >= MAX_THREADS;
        let thread = match self.by_tid.entry(tid) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(_) if is_full => return None,
            Entry::Vacant(entry) => entry.insert(Thread {
                tid,
                spans: Spans::new(self.forgotten_ns),
                calls: Calls::default(),
                nodes: Nodes::default(),
                active_ns: 0,
            }),
        };
        thread.active_ns = thread.active_ns.max(time_ns);
        Some(thread)
    }

    pub fn sum(&self, count: impl Fn(&Thread) -> usize) -> usize {
        self.by_tid.values().map(count).sum()
    }

    /// A time before which about a quarter of what the threads hold lies. `times` gives a sample
    /// of one thread's.
    pub fn quartile<'a, I: Iterator<Item = i64>>(
        &'a self,
        times: impl Fn(&'a Thread) -> I,
    ) -> Option<i64> {
        let mut times: Vec<i64> = self.by_tid.values().flat_map(times).collect();
        times.sort_unstable();
        Some(times.get(times.len() / 4)? + 1)
    }

    /// Frees the queues' spare memory if they take more than `max_bytes` together.
    pub fn trim(&mut self, max_bytes: usize) {
        let bytes = |Thread { spans, calls, .. }: &Thread| {
            let Pairing { hits, records, .. } = &calls.pairing;
            spans.history.bytes() + hits.bytes() + records.bytes()
        };
        if self.sum(bytes) > max_bytes {
            for Thread { spans, calls, .. } in self.by_tid.values_mut() {
                spans.history.trim();
                calls.pairing.hits.trim();
                calls.pairing.records.trim();
            }
        }
    }

    /// If there are too many threads, forgets those that have been idle longest.
    pub fn retire(&mut self, now_ns: i64, host: &mut Host) {
        let excess = self.by_tid.len().saturating_sub(ROOMY_THREADS);
        if excess == 0 {
            return;
        }
        let settled = self
            .by_tid
            .iter()
            .filter(|(_, thread)| thread.calls.is_empty());
        let mut order: Vec<_> = settled
            .map(|(&tid, thread)| (thread.spans.depth() > 0, thread.active_ns, tid))
            .collect();
        order.sort_unstable();
        for (_, active_ns, tid) in order.into_iter().take(excess) {
            self.forgotten_ns = self.forgotten_ns.max(active_ns);
            if let Some(mut thread) = self.by_tid.remove(&tid) {
                for depth in (0..thread.spans.depth()).rev() {
                    host.close(&mut thread, depth, now_ns, Fate::Evicted);
                }
            }
        }
    }
}

/// What the threads share.
#[derive(Clone, Default)]
pub struct Host {
    pub ops: Ops,
    pub steps: Steps,
    /// Whether ops are recorded only now and then, so that a lack of them tells nothing.
    pub is_intermittent: bool,
    open_spans: usize,
    /// How many ops and calls there have been.
    activity: u64,
}

/// A span as it opens.
pub struct Opening {
    pub tid: Tid,
    pub token: SpanToken,
    pub kind: SpanKind,
    pub name: NameId,
    pub role: Role,
}

impl Host {
    pub fn open(&mut self, thread: &mut Thread, time_ns: i64, opening: Opening) {
        let Opening {
            tid,
            token,
            kind,
            name,
            role,
        } = opening;
        if let Some(depth) = thread.spans.find(token) {
            self.close(thread, depth, time_ns, Fate::Lost);
        }
        let depth = thread.spans.depth();
        // Spans that never close pile up from the outside. Ordinary nesting is spared.
        if depth >= MAX_DEPTH || (self.open_spans >= MAX_OPEN && depth >= 8) {
            self.close(thread, 0, time_ns, Fate::Evicted);
        }
        let parent = thread.spans.context().innermost();
        let provenance = thread.nodes.inherit(thread.spans.provenance());
        let serial = self
            .ops
            .open(tid, time_ns, (kind, name), parent, provenance);
        thread.spans.open(
            Span {
                token,
                serial,
                kind,
                name,
                role,
                has_flops: false,
                provenance,
            },
            time_ns,
        );
        self.open_spans += 1;
        self.activity += u64::from(kind == SpanKind::Op);
        self.mark((tid, token), role, time_ns, None);
    }

    pub fn close(&mut self, thread: &mut Thread, depth: usize, time_ns: i64, fate: Fate) {
        let span = thread.spans.close(depth, time_ns);
        self.open_spans -= 1;
        self.ops.close(span.serial, time_ns, fate);
        self.mark((thread.tid, span.token), span.role, time_ns, Some(fate));
    }

    pub fn call(&mut self, thread: &mut Thread, time_ns: i64, class: CallClass, name: NameId) {
        self.activity += 1;
        thread.calls.pairing.hits.push(Hit {
            time_ns,
            until_ns: NEVER,
            context: thread.spans.context(),
            name,
            class,
        });
    }

    /// A start has no `fate`.
    fn mark(
        &mut self,
        (tid, token): (Tid, SpanToken),
        role: Role,
        time_ns: i64,
        fate: Option<Fate>,
    ) {
        if let Role::Phase(phase) = role {
            let activity = (!self.is_intermittent).then_some(self.activity);
            self.steps.signs.mark(Mark {
                tid,
                token,
                time_ns,
                phase,
                is_start: fate.is_none(),
                is_lost: matches!(fate, Some(Fate::Lost | Fate::Evicted)),
                activity,
            });
        }
    }
}
