//! The stream in which steps are looked for: each thread's outermost operators or, in a job that
//! shows none, its CUDA calls.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tracer_store::coverage::NEVER;
use tracer_store::event::{ApiCall, CallClass, NameId, SpanToken, Tid};

use crate::meaning::Purpose;
use crate::steps::call_stack::{CallStack, InFunction, mix};
use crate::time::SECOND;

const MAX_WAITING: usize = 1 << 19;
/// More than a job makes while they wait, and than the join holds.
const MAX_CALLS: usize = 1 << 17;
const MAX_THREADS: usize = 1 << 15;
/// CUPTI reports late and out of order. A call waits until one this much later has come, or for at
/// most the longer time.
const DISORDER_NS: i64 = SECOND / 2;
const LATENESS_NS: i64 = 3 * SECOND;

/// An outermost operator, or a CUDA call.
#[derive(Clone, Debug)]
pub struct Dispatch {
    pub tid: Tid,
    pub start_ns: i64,
    /// When the one before it on its thread ended.
    pub after_ns: Option<i64>,
    pub name: NameId,
    pub purpose: Purpose,
    pub stack: Option<Arc<CallStack>>,
}

impl Dispatch {
    /// The same for the same work at the same place, whatever its shapes.
    pub fn identity(&self) -> u64 {
        mix(self.name, self.stack.as_ref().map(|it| it.id))
    }

    pub fn model(&self) -> Option<u64> {
        self.stack.as_ref()?.model
    }

    pub fn function(&self) -> Option<&InFunction> {
        self.stack.as_ref()?.function.as_ref()
    }

    /// How long its thread had done nothing. For a thread's first, that is for ever.
    pub fn gap_ns(&self) -> i64 {
        self.after_ns.map_or(NEVER, |it| self.start_ns - it)
    }

    pub fn is_model_work(&self) -> bool {
        matches!(self.purpose, Purpose::Computes | Purpose::Embeds) || self.model().is_some()
    }
}

/// A thread's latest dispatch.
#[derive(Clone, Copy)]
struct Latest {
    token: SpanToken,
    start_ns: i64,
    end_ns: Option<i64>,
    /// Whether no span has opened in it yet.
    is_innermost: bool,
}

#[derive(Clone, Default)]
pub struct Dispatches {
    threads: FxHashMap<Tid, Latest>,
    waiting: Vec<Dispatch>,
    pub has_operators: bool,
    pub replays_graphs: bool,
    calls: Vec<ApiCall>,
    latest_call_ns: Option<i64>,
    /// By the correlation id of their launch.
    kernels: FxHashMap<u32, NameId>,
    /// All before this have been taken.
    pub taken_ns: i64,
}

impl Dispatches {
    pub fn open(
        &mut self,
        tid: Tid,
        time_ns: i64,
        token: SpanToken,
        op: Option<(NameId, Purpose)>,
    ) {
        let after_ns = match self.threads.get_mut(&tid) {
            Some(latest) if (latest.end_ns).map_or(latest.token != token, |it| it > time_ns) => {
                latest.is_innermost = false;
                return;
            }
            latest => latest.map(|it| it.end_ns.unwrap_or(time_ns)),
        };
        let has_room = after_ns.is_some() || self.threads.len() < MAX_THREADS;
        let Some((name, purpose)) = op.filter(|_| has_room && self.waiting.len() < MAX_WAITING)
        else {
            return;
        };
        if !std::mem::replace(&mut self.has_operators, true) {
            (self.calls, self.kernels, self.latest_call_ns) = Default::default();
        }
        let latest = Latest {
            token,
            start_ns: time_ns,
            end_ns: None,
            is_innermost: true,
        };
        self.threads.insert(tid, latest);
        self.waiting.push(Dispatch {
            tid,
            start_ns: time_ns,
            after_ns,
            name,
            purpose,
            stack: None,
        });
    }

    /// That of the span which has just opened.
    pub fn stack(&mut self, tid: Tid, stack: &Arc<CallStack>) {
        let is_its_own = |it: &Latest| it.end_ns.is_none() && it.is_innermost;
        if self.threads.get(&tid).is_some_and(is_its_own)
            && let Some(dispatch) = self.waiting.iter_mut().rfind(|it| it.tid == tid)
        {
            dispatch.stack = Some(Arc::clone(stack));
        }
    }

    pub fn close(&mut self, tid: Tid, time_ns: i64, token: SpanToken) {
        if let Some(latest) = self.threads.get_mut(&tid).filter(|it| it.token == token) {
            latest.end_ns.get_or_insert(time_ns);
        }
    }

    pub fn call(&mut self, call: &ApiCall) {
        self.replays_graphs |= call.class == CallClass::GraphLaunch;
        if !self.has_operators && call.class != CallClass::Other && self.calls.len() < MAX_CALLS {
            if self.latest_call_ns.is_none() {
                self.taken_ns = self.taken_ns.min(call.start_ns - DISORDER_NS);
            }
            self.latest_call_ns = self.latest_call_ns.max(Some(call.start_ns));
            self.calls.push(*call);
        }
    }

    pub fn kernel(&mut self, correlation_id: u32, name: NameId) {
        if !self.has_operators {
            if self.kernels.len() >= MAX_CALLS {
                self.kernels.clear();
            }
            self.kernels.insert(correlation_id, name);
        }
    }

    /// Whether some may still come from before the watermark.
    pub fn are_late(&self) -> bool {
        self.latest_call_ns.is_some()
    }

    /// Those that have all come by the watermark, and any before `forced_ns`, in order of start.
    pub fn take(&mut self, watermark_ns: i64, forced_ns: i64) -> Vec<Dispatch> {
        let until_ns = self.latest_call_ns.map_or(watermark_ns, |latest_ns| {
            (latest_ns - DISORDER_NS).clamp(watermark_ns.saturating_sub(LATENESS_NS), watermark_ns)
        });
        let until_ns = until_ns.max(forced_ns).max(self.taken_ns);
        self.take_calls(until_ns);
        self.taken_ns = until_ns;
        self.waiting.sort_by_key(|it| it.start_ns);
        let due = self.waiting.partition_point(|it| it.start_ns < until_ns);
        self.waiting.drain(..due).collect()
    }

    /// When a dispatch ended, if its thread has done nothing since.
    pub fn rest_after(&self, dispatch: &Dispatch) -> Option<i64> {
        let latest = self.threads.get(&dispatch.tid)?;
        latest
            .end_ns
            .filter(|_| latest.start_ns == dispatch.start_ns)
    }

    pub fn forget_threads_before(&mut self, time_ns: i64) {
        (self.threads).retain(|_, it| it.end_ns.is_none_or(|end_ns| end_ns >= time_ns));
    }

    fn take_calls(&mut self, until_ns: i64) {
        self.calls.sort_by_key(|it| (it.start_ns, it.is_driver));
        let due = self.calls.partition_point(|it| it.start_ns < until_ns);
        for call in self.calls.drain(..due) {
            let kernel = self.kernels.remove(&call.correlation_id);
            let after_ns = self.threads.get(&call.tid).and_then(|it| it.end_ns);
            // A driver's call lies inside the runtime's.
            if call.start_ns < after_ns.unwrap_or(0).max(self.taken_ns)
                || after_ns.is_none() && self.threads.len() >= MAX_THREADS
            {
                continue;
            }
            let latest = Latest {
                token: SpanToken(0),
                start_ns: call.start_ns,
                end_ns: Some(call.end_ns),
                is_innermost: false,
            };
            self.threads.insert(call.tid, latest);
            self.waiting.push(Dispatch {
                tid: call.tid,
                start_ns: call.start_ns,
                after_ns,
                name: (kernel.filter(|_| call.class == CallClass::Launch)).unwrap_or(call.name),
                purpose: Purpose::of_call(call.class),
                stack: None,
            });
        }
    }
}
