//! Gathers the host's rows, in any order, as unions of intervals for each thread.

use rustc_hash::FxHashMap;
use tracer_store::event::{BACKWARD, CallClass, SpanKind, TransferKind};
use tracer_store::system::{StallCause, State};

use super::host::{Host, Thread};
use super::launchers::Launchers;
use super::layer::Layer;
use crate::intervals::{Span, Union};
use crate::programs;

/// A thread's place in its [`HostLog`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThreadId(pub u32);

#[derive(Default)]
struct ThreadLog {
    tid: i64,
    launches_kernels: bool,
    runs_ops: bool,
    marks_steps: bool,
    submissions: Union,
    syncs: Union,
    slow_calls: Union,
    ops: Union,
    fetches: Union,
    collectives: Union,
    running: Union,
    preempted: Union,
    asleep: Union,
    io: Union,
    gc: Union,
    gil: Union,
}

/// Spans and calls come first: states and stalls are kept only of the threads that have some.
#[derive(Default)]
pub struct HostLog {
    ids: FxHashMap<i64, ThreadId>,
    threads: Vec<ThreadLog>,
    backward: Union,
    any_gc: Union,
    compiling: Union,
    exchanges: Union,
    /// A graph fetches on a thread of TensorFlow's, while its caller waits.
    graph_fetches: Vec<Span>,
    /// Those that Python asks for itself. Only their own thread waits for them.
    eager_fetches: Vec<Span>,
    calls_programs: bool,
}

impl HostLog {
    pub fn span(&mut self, tid: i64, kind: SpanKind, name: &str, times: Span) {
        const COLLECTIVES: [&str; 3] = ["c10d::", "gloo:", "record_param_comms"];
        let id = self.thread(tid);
        let thread = &mut self.threads[id.0 as usize];
        thread.marks_steps |= name.starts_with("Optimizer.step#")
            || name == BACKWARD
            || name.starts_with(programs::STEP_PREFIX);
        if name.starts_with("gloo:") {
            self.exchanges.add(times.clone());
        }
        if programs::is_fetch(name) && name.ends_with("::DoCompute") {
            self.graph_fetches.push(times.clone());
        }
        if name == "IteratorGetNext" {
            self.eager_fetches.push(times.clone());
        }
        match kind {
            SpanKind::Python => {}
            _ if programs::is_fetch(name) => thread.fetches.add(times),
            _ if COLLECTIVES.iter().any(|it| name.starts_with(it)) => thread.collectives.add(times),
            SpanKind::Autograd if name == BACKWARD => self.backward.add(times),
            SpanKind::Annotation => {}
            SpanKind::Op | SpanKind::Autograd if name.starts_with("ProfilerStep") => {}
            SpanKind::Op | SpanKind::Autograd => {
                self.calls_programs |= programs::framework_of(name).is_some();
                thread.runs_ops = true;
                thread.ops.add(times);
            }
        }
    }

    /// A collective that ran on the host, from the table of those.
    pub fn exchange(&mut self, times: Span) {
        self.exchanges.add(times);
    }

    pub fn compilation(&mut self, times: Span) {
        self.compiling.add(times);
    }

    /// A call whose end is unknown has empty `times`.
    pub fn call(&mut self, tid: i64, class: CallClass, blocks: bool, times: Span) -> ThreadId {
        let id = self.thread(tid);
        let thread = &mut self.threads[id.0 as usize];
        let times = times.start..times.end.max(times.start.saturating_add(1));
        thread.launches_kernels |= matches!(class, CallClass::Launch | CallClass::GraphLaunch);
        if blocks {
            thread.syncs.add(times.clone());
        } else if is_slow(class, &times) {
            thread.slow_calls.add(times.clone());
        }
        match class {
            CallClass::Other => thread.ops.add(times),
            _ => thread.submissions.add(times),
        }
        id
    }

    pub fn state(&mut self, tid: i64, state: State, times: Span) {
        if let Some(thread) = self.known(tid) {
            match state {
                State::Running => thread.running.add(times),
                State::Preempted => thread.preempted.add(times),
                State::Sleeping => thread.asleep.add(times),
                State::Io => thread.io.add(times),
            }
        }
    }

    pub fn stall(&mut self, tid: i64, cause: StallCause, times: Span) {
        if cause == StallCause::Gc {
            self.any_gc.add(times.clone());
        }
        if let Some(thread) = self.known(tid) {
            match cause {
                StallCause::Gc => thread.gc.add(times),
                StallCause::Gil => thread.gil.add(times),
                StallCause::Io => thread.io.add(times),
            }
        }
    }

    /// `ops_recorded` says when ops were, if the trace has any.
    pub fn finish(mut self, ops_recorded: impl IntoIterator<Item = Span>) -> Host {
        self.eager_fetches.sort_unstable_by_key(|it| it.start);
        self.graph_fetches.retain(|fetch| {
            let begun = self
                .eager_fetches
                .partition_point(|it| it.start <= fetch.start);
            self.eager_fetches[..begun]
                .last()
                .is_none_or(|it| it.end < fetch.end)
        });
        for thread in self.threads.iter_mut().filter(|it| it.marks_steps) {
            (self.graph_fetches.iter()).for_each(|it| thread.fetches.add(it.clone()));
        }
        let (mut recorded, mut syncs, mut collectives) = <(Union, Union, Union)>::default();
        let has_ops = self.threads.iter().any(|it| it.runs_ops);
        let ops_recorded = ops_recorded.into_iter().filter(|_| has_ops);
        ops_recorded.for_each(|span| recorded.add(span));
        let exchanges = Layer::from(self.exchanges);
        (exchanges.spans().iter()).for_each(|span| collectives.add(span.clone()));
        let threads = self.threads.into_iter().map(|log| {
            let thread = Thread {
                tid: log.tid,
                launches_kernels: log.launches_kernels,
                runs_ops: log.runs_ops,
                marks_steps: log.marks_steps,
                submissions: log.submissions.into(),
                syncs: log.syncs.into(),
                slow_calls: log.slow_calls.into(),
                ops: log.ops.into(),
                fetches: log.fetches.into(),
                collectives: log.collectives.into(),
                running: log.running.into(),
                preempted: log.preempted.into(),
                asleep: log.asleep.into(),
                io: log.io.into(),
                gc: log.gc.into(),
                gil: log.gil.into(),
                last_space: Default::default(),
            };
            if thread.launches_kernels {
                (thread.syncs.spans().iter()).for_each(|span| syncs.add(span.clone()));
            }
            // A c10d op only starts its work. Whoever needs the result waits after it, in no op.
            for span in (thread.collectives.spans().iter()).filter(|_| exchanges.spans().is_empty())
            {
                let next = thread.ops.spans().get(thread.ops.index(span.end));
                collectives.add(span.start..next.map_or(0, |it| it.start).max(span.end));
            }
            thread
        });
        let threads: Vec<_> = threads.collect();
        let mut program_ops = Union::default();
        let ops = threads
            .iter()
            .filter(|_| self.calls_programs)
            .flat_map(|it| it.ops.spans());
        ops.for_each(|span| program_ops.add(span.clone()));
        Host {
            launchers: Launchers::of(&threads),
            main: main_thread(&threads),
            ids: self.ids,
            exchanges,
            threads,
            ops_recorded: recorded.into(),
            program_ops: program_ops.into(),
            backward: self.backward.into(),
            any_gc: self.any_gc.into(),
            compiling: self.compiling.into(),
            any_collective: collectives.into(),
            syncs: Layer::from(syncs),
        }
    }

    fn thread(&mut self, tid: i64) -> ThreadId {
        *self.ids.entry(tid).or_insert_with(|| {
            self.threads.push(ThreadLog {
                tid,
                ..ThreadLog::default()
            });
            ThreadId(self.threads.len() as u32 - 1)
        })
    }

    fn known(&mut self, tid: i64) -> Option<&mut ThreadLog> {
        self.threads.get_mut(self.ids.get(&tid)?.0 as usize)
    }
}

/// The one that marks the steps or, among equals, has the most time in ops.
fn main_thread(threads: &[Thread]) -> Option<ThreadId> {
    let claims = threads.iter().zip(0..).map(|(thread, index)| {
        let spans = thread.ops.spans().iter().chain(thread.fetches.spans());
        let busy_ns: i64 = spans.map(|it| it.end - it.start).sum();
        (thread.marks_steps, busy_ns, index)
    });
    let (.., index) = claims.max().filter(|&(marks, ns, _)| marks || ns > 0)?;
    Some(ThreadId(index))
}

/// A call that takes a thousand times as long as a launch does something else, such as load a module.
pub fn is_slow(class: CallClass, call: &Span) -> bool {
    let least_ms = if class == CallClass::GraphLaunch {
        100
    } else {
        5
    };
    call.end - call.start >= least_ms * 1_000_000
}

/// Whether its call waits for the device, where the copy tells that and the call's name does not.
pub fn copy_blocks(kind: TransferKind, pageable: Option<bool>) -> Option<bool> {
    match kind {
        // Even an asynchronous call returns only once such a copy is done.
        TransferKind::DeviceToHost if pageable == Some(true) => Some(true),
        TransferKind::DeviceToDevice | TransferKind::PeerToPeer => Some(false),
        _ => None,
    }
}

/// `by_copy` gives [`copy_blocks`] of the call's copy.
pub fn call_blocks(class: CallClass, name: &str, by_copy: impl FnOnce() -> Option<bool>) -> bool {
    match class {
        CallClass::Sync => true,
        CallClass::Copy => by_copy().unwrap_or_else(|| !name.contains("Async")),
        _ => false,
    }
}
