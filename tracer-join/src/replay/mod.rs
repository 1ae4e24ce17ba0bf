//! The join for a recording that is complete, and whose host events come in order of start.
//!
//! Its rules are those of a live capture. But spans come with their ends and steps are known, so
//! nothing waits, and none of the limits on waiting applies.

mod collectives;
mod frames;

use std::sync::Arc;

use tracer_store::collectives::Detail;
use tracer_store::coverage::{Coverage, NEVER};
use tracer_store::event::{
    Allocation, CallClass, Execution, Kernel, NameId, SpanKind, Tid, Transfer,
};
use tracer_store::rows::{
    Attribution, CallRow, CollectiveRow, CopyRow, Inputs, KernelRow, MemoryRow, NamedSink, OpRow,
    Origin, Serial, Status,
};
use tracer_store::sites::{Provenance, SiteId};

use self::collectives::Replayed;
use self::frames::{OpenFrames, Stacks};
use crate::backlog::Backlogs;
use crate::lineage::{ACCUMULATION, Lineage};
use crate::meaning::{Meanings, Role, call_origin, graph_origin};
use crate::steps::Timetable;

/// How many consecutive keys are remembered. Far more ops than a launch can trail its own by.
const KEYS: usize = 1 << 18;

/// An op's inputs, as the outermost op with FLOPs shows them, and as one inside it does.
pub struct Described {
    pub outermost: Arc<Inputs>,
    pub nested: Arc<Inputs>,
}

pub struct WholeSpan<'a> {
    /// Threads are numbered from 0, without gaps.
    pub tid: Tid,
    pub start_ns: i64,
    pub end_ns: i64,
    pub status: Status,
    pub kind: SpanKind,
    pub name: NameId,
    /// What calls may name it by.
    pub key: Option<i64>,
    pub inputs: Option<&'a Described>,
    pub source: Sourced,
}

/// What a file says of where a span comes from, besides its Python spans.
#[derive(Clone, Copy, Default)]
pub enum Sourced {
    #[default]
    Unsaid,
    /// It evaluates the autograd node that has this sequence number.
    Node(u64),
    /// The next node to be made has this one.
    Maker(u64),
    /// As an export gives it. `forward` is a key.
    Given {
        site: Option<SiteId>,
        forward: Option<i64>,
        is_backward: bool,
    },
}

pub struct WholeCall {
    pub tid: Tid,
    pub start_ns: i64,
    pub dur_ns: Option<i64>,
    pub class: CallClass,
    pub name: NameId,
    pub correlation_id: Option<i64>,
    /// The key of its op. That decides where rounded times cannot.
    pub owner: Option<i64>,
}

/// What a call passes on to the work that it launched.
#[derive(Clone, Copy)]
pub struct Launch {
    pub attribution: Attribution,
    pub op_name: Option<NameId>,
    pub op_inferred: bool,
    pub returned_ns: Option<i64>,
}

#[derive(Clone, Copy, Default)]
struct Context {
    innermost: Option<Serial>,
    name: Option<NameId>,
    in_op: bool,
    in_collective: bool,
    has_flops: bool,
    provenance: Provenance,
}

#[derive(Clone, Copy)]
struct Open {
    end_ns: i64,
    name: Option<NameId>,
    context: Context,
}

/// Invariant: each span lies wholly within the one before it.
#[derive(Default)]
struct Stack(Vec<Open>);

impl Stack {
    /// Drops the spans that do not enclose these times, and returns what does.
    fn enter(&mut self, start_ns: i64, end_ns: i64) -> Context {
        let is_left = |open: &mut Open| open.end_ns <= start_ns || open.end_ns < end_ns;
        while self.0.pop_if(is_left).is_some() {}
        self.0.last().map(|open| open.context).unwrap_or_default()
    }

    /// Calls are timed by another clock than spans, and their middle bears the most skew.
    fn around(&mut self, start_ns: i64, middle_ns: i64) -> Context {
        self.enter(start_ns, start_ns);
        let enclosing = self.0.partition_point(|open| open.end_ns >= middle_ns);
        let innermost = self.0[..enclosing].last();
        innermost.map(|open| open.context).unwrap_or_default()
    }
}

#[derive(Default)]
struct Thread {
    spans: Stack,
    /// Apart, since a `with record_function` begins inside one function and ends inside another.
    python: Stack,
    frames: OpenFrames,
    /// The correlation id and the end of the latest call.
    call: Option<(i64, i64)>,
}

pub struct Replay {
    meanings: Meanings,
    timetable: Timetable,
    collectives: Replayed,
    backlogs: Backlogs,
    /// The sum of the work so far.
    work_ns: i64,
    threads: Vec<Thread>,
    /// By the key's low bits.
    keyed: Vec<Option<(i64, Open)>>,
    stacks: Stacks,
    lineage: Lineage,
    next_op: Serial,
    next_call: Serial,
}

impl Replay {
    /// `collectives` are given if the recording lists them itself.
    pub fn new(
        timetable: Timetable,
        collectives: Option<Vec<CollectiveRow>>,
        out: &mut impl NamedSink,
    ) -> Self {
        timetable.rows().iter().for_each(|&row| out.step(row));
        Self {
            meanings: Meanings::default(),
            timetable,
            collectives: Replayed::new(collectives),
            backlogs: Backlogs::default(),
            work_ns: 0,
            threads: Vec::new(),
            keyed: vec![None; KEYS],
            stacks: Stacks::default(),
            lineage: Lineage::default(),
            next_op: Serial::MIN,
            next_call: Serial::MIN,
        }
    }

    /// Of spans that start together, the longest must come first.
    pub fn span(&mut self, span: WholeSpan<'_>, out: &mut impl NamedSink) {
        let WholeSpan { kind, name, .. } = span;
        let serial = next(&mut self.next_op);
        let is_collective = self.meanings.role(kind, name, out.names()) == Role::Collective;
        let thread = self.thread(span.tid);
        let stack = match kind {
            SpanKind::Python => &mut thread.python,
            _ => &mut thread.spans,
        };
        let end_ns = match span.status {
            Status::Open => NEVER,
            _ => span.end_ns,
        };
        let outer = stack.enter(span.start_ns, end_ns);
        let provenance = self.provenance(&span, serial, outer.provenance, out);
        let inputs = span.inputs.map(|described| match outer.has_flops {
            true => Arc::clone(&described.nested),
            false => Arc::clone(&described.outermost),
        });
        let context = Context {
            innermost: Some(serial),
            name: Some(name),
            in_op: outer.in_op || kind == SpanKind::Op,
            in_collective: outer.in_collective || is_collective,
            has_flops: outer.has_flops || inputs.as_ref().is_some_and(|it| it.flops.is_some()),
            provenance,
        };
        let open = Open {
            end_ns,
            name: Some(name),
            context,
        };
        let thread = self.thread(span.tid);
        match kind {
            SpanKind::Python => thread.python.0.push(open),
            _ => thread.spans.0.push(open),
        }
        if let Some(key) = span.key.filter(|_| kind != SpanKind::Python) {
            self.remember(key, open);
        }
        let has_ended = matches!(span.status, Status::Ok | Status::Unwound);
        let row = OpRow {
            serial,
            parent: outer.innermost,
            kind,
            name,
            tid: span.tid,
            step: self.timetable.index.at(Some(span.tid), span.start_ns),
            start_ns: span.start_ns,
            dur_ns: has_ended.then(|| span.end_ns - span.start_ns),
            status: span.status,
            inputs,
            provenance,
        };
        let named = self.meanings.collective(name, out.names());
        self.collectives.span(&row, named, outer.in_collective);
        out.op(row);
    }

    fn provenance(
        &mut self,
        span: &WholeSpan<'_>,
        serial: Serial,
        outer: Provenance,
        out: &mut impl NamedSink,
    ) -> Provenance {
        let frames = &mut self.threads[span.tid.0 as usize].frames;
        match (span.kind, span.source) {
            (
                _,
                Sourced::Given {
                    site,
                    forward,
                    is_backward,
                },
            ) => {
                let forward = forward.and_then(|key| self.recall(key)?.context.innermost);
                Provenance {
                    site,
                    forward,
                    is_backward,
                }
            }
            (SpanKind::Python, _) => {
                let times = (span.start_ns, span.end_ns);
                self.stacks.enter((span.tid, frames), times, span.name, out);
                Provenance::default()
            }
            (SpanKind::Annotation, _) if outer.is_backward => outer,
            (SpanKind::Annotation, _) => Provenance::default(),
            (_, Sourced::Node(sequence)) => self.lineage.evaluated(sequence),
            (SpanKind::Autograd, Sourced::Unsaid)
                if out.names().get(span.name).ends_with("AccumulateGrad") =>
            {
                self.lineage.evaluated(ACCUMULATION)
            }
            (SpanKind::Autograd, Sourced::Unsaid) => outer,
            (_, source) => {
                self.stacks.advance((span.tid, frames), span.start_ns, out);
                let (own, has_layer) = self.stacks.site(frames, out);
                let site = match outer.is_backward && !has_layer {
                    true => outer.site.or(own),
                    false => own.or(outer.site),
                };
                // Of the operators that saw a number, the last made its node. In a backward pass
                // only a layer that is computed again makes any.
                if let Sourced::Maker(sequence) = source
                    && (!outer.is_backward || has_layer)
                {
                    self.lineage.made(span.tid, sequence, Some(serial), site);
                }
                Provenance { site, ..outer }
            }
        }
    }

    /// An op leaves a task for another thread to launch. The task belongs to PyTorch's operator,
    /// not to the backend's wrapper inside it, whose name has no namespace.
    pub fn enqueue(&mut self, tid: Tid, time_ns: i64, key: i64, out: &mut impl NamedSink) {
        let spans = &mut self.thread(tid).spans;
        spans.enter(time_ns, time_ns);
        let names = out.names();
        let is_operator = |open: &&Open| open.name.is_some_and(|it| names.get(it).contains("::"));
        let operator = spans.0.iter().rev().take(4).find(is_operator);
        if let Some(&open) = operator.or(spans.0.last()) {
            self.remember(key, open);
        }
    }

    /// The calls of `tid` between these times are made for the op that enqueued `key`.
    pub fn dequeue(&mut self, tid: Tid, start_ns: i64, end_ns: i64, key: i64) {
        if let Some(Open { context, .. }) = self.recall(key) {
            let spans = &mut self.thread(tid).spans;
            spans.enter(start_ns, end_ns);
            spans.0.push(Open {
                end_ns,
                name: None,
                context,
            });
        }
    }

    /// `None` for a driver call inside a runtime call with its id, which is not a row of its own.
    pub fn call(&mut self, call: WholeCall, out: &mut impl NamedSink) -> Option<Launch> {
        let (start_ns, dur_ns) = (call.start_ns, call.dur_ns.unwrap_or(0));
        let thread = self.thread(call.tid);
        if let Some(id) = call.correlation_id.filter(|&id| id != 0) {
            let encloses = |(outer, end_ns)| outer == id && start_ns + dur_ns <= end_ns;
            if thread.call.is_some_and(encloses) {
                return None;
            }
            thread.call = Some((id, start_ns + dur_ns));
        }
        let by_time = thread.spans.around(start_ns, start_ns + dur_ns / 2);
        let by_key = call.owner.and_then(|key| self.recall(key));
        // A key that several ops share must not lead away from the one that is running.
        let is_credible = |open: &Open| open.end_ns >= start_ns || by_time.innermost.is_none();
        let context = by_key.filter(is_credible).map_or(by_time, |it| it.context);
        let serial = next(&mut self.next_call);
        let step = match context.in_op {
            true => self.timetable.index.at(Some(call.tid), start_ns),
            false => self.timetable.index.at_bare_call(call.tid, start_ns),
        };
        out.call(CallRow {
            serial,
            op: context.innermost,
            name: call.name,
            class: call.class,
            correlation_id: call.correlation_id.map(|id| id as u32),
            tid: call.tid,
            step,
            start_ns,
            dur_ns: call.dur_ns,
        });
        Some(Launch {
            attribution: Attribution {
                call: Some(serial),
                op: context.innermost,
                graph_op: None,
                step,
                origin: call_origin(call.class, context.in_collective, context.in_op),
            },
            op_name: context.name,
            op_inferred: false,
            returned_ns: Some(start_ns + dur_ns),
        })
    }

    pub fn allocation(&mut self, mut allocation: Allocation, out: &mut impl NamedSink) {
        let Allocation { tid, time_ns, .. } = allocation;
        let around = self.thread(tid).spans.enter(time_ns, time_ns);
        allocation.site = around.provenance.site.filter(|_| allocation.bytes > 0);
        out.memory(MemoryRow {
            op: around.innermost,
            step: self.timetable.index.at(Some(tid), time_ns),
            allocation,
        });
    }

    /// `given` is what the file says of the collective that it runs.
    pub fn kernel(
        &mut self,
        kernel: Kernel,
        launch: Launch,
        given: Option<Detail>,
        out: &mut impl NamedSink,
    ) {
        let (name, by_name) = self.meanings.kernel(kernel.name, out.names());
        let mut attribution = self.work(&kernel.execution, launch);
        attribution.origin = attribution.origin.min(by_name);
        if let Some(named) = self.meanings.collective_kernel(name, out.names()) {
            (self.collectives).kernel(&kernel, named, given, attribution, out);
        }
        out.kernel(KernelRow {
            attribution,
            kernel: Kernel { name, ..kernel },
            op_name: launch.op_name,
            op_inferred: launch.op_inferred,
        });
    }

    pub fn copy(&mut self, transfer: Transfer, launch: Launch, out: &mut impl NamedSink) {
        out.copy(CopyRow {
            attribution: self.work(&transfer.execution, launch),
            transfer,
        });
    }

    /// Takes out of `coverage` the time in which the device ran work from before the recording.
    pub fn note_backlog(&self, coverage: &mut Coverage) {
        let drained = coverage.start_ns().zip(self.backlogs.drained().next());
        (coverage.drained).extend(drained.map(|(since_ns, (_, until_ns))| (since_ns, until_ns)));
    }

    pub fn finish(mut self, out: &mut impl NamedSink) {
        for (thread, index) in self.threads.iter_mut().zip(0..) {
            self.stacks
                .advance((Tid(index), &mut thread.frames), i64::MAX, out);
        }
        self.collectives.finish(out);
    }

    /// Work comes in order of launch.
    fn work(&mut self, execution: &Execution, launch: Launch) -> Attribution {
        // To stand behind work that was recorded is no sign of a backlog.
        let launched_ns = launch.returned_ns.unwrap_or(execution.start_ns);
        (self.backlogs).note(0, launched_ns.saturating_add(self.work_ns), execution);
        self.work_ns = (self.work_ns).saturating_add(execution.end_ns - execution.start_ns);
        Attribution {
            origin: launch.attribution.origin.min(graph_origin(execution)),
            ..launch.attribution
        }
    }

    fn thread(&mut self, Tid(index): Tid) -> &mut Thread {
        let index = index as usize;
        if index >= self.threads.len() {
            self.threads.resize_with(index + 1, Thread::default);
        }
        &mut self.threads[index]
    }

    fn remember(&mut self, key: i64, open: Open) {
        self.keyed[key as usize % KEYS] = Some((key, open));
    }

    fn recall(&self, key: i64) -> Option<Open> {
        let (known, open) = self.keyed[key as usize % KEYS]?;
        (known == key).then_some(open)
    }
}

impl Launch {
    /// For work whose call is missing.
    pub const UNKNOWN: Self = Self {
        attribution: Attribution {
            call: None,
            op: None,
            graph_op: None,
            step: None,
            origin: Origin::None,
        },
        op_name: None,
        op_inferred: false,
        returned_ns: None,
    };
}

fn next(counter: &mut Serial) -> Serial {
    std::mem::replace(counter, counter.saturating_add(1))
}
