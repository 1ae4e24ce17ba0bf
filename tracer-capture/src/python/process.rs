//! Reads the stack of any thread of one process.

use rustc_hash::FxHashMap;
use tracer_common::stacks::PythonFrame;
use tracer_store::event::Tid;

use super::{RETRY_NS, StackNamer};

pub struct Process {
    pub namer: StackNamer,
    /// The address of each thread's state.
    states: FxHashMap<Tid, u64>,
    listed_ns: i64,
}

impl Process {
    pub fn new(namer: StackNamer) -> Self {
        Self {
            namer,
            states: FxHashMap::default(),
            listed_ns: 0,
        }
    }

    /// Whether a thread is known to run Python.
    pub fn knows(&mut self, tid: Tid, now_ns: i64) -> bool {
        if now_ns - self.listed_ns >= RETRY_NS && !self.states.contains_key(&tid) {
            let threads = self.namer.objects.threads().into_iter();
            self.states = threads.map(|(tid, state)| (Tid(tid), state)).collect();
            self.listed_ns = now_ns;
        }
        self.states.contains_key(&tid)
    }

    pub fn stack(&mut self, tid: Tid) -> Option<Vec<PythonFrame>> {
        let (objects, state) = (&self.namer.objects, *self.states.get(&tid)?);
        if objects.thread_of(state) != Some(tid.0) {
            self.states.remove(&tid);
            return None;
        }
        objects.stack(state)
    }
}
