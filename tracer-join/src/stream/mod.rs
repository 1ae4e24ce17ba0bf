//! Turns events into rows: spans into ops, hits and records into calls, and calls' correlation ids
//! into the links of kernels and copies. It has no files and no clock but the watermark.
//!
//! Everything that waits is bounded by time and by count. At either bound it is written with what
//! is known, and what it then lacks is counted as a loss.

mod calls;
mod collectives;
mod device;
mod host;
mod inference;
mod memory;
mod ops;
mod pairing;
mod queue;
mod selection;
mod sources;
mod spans;
mod system;
mod waiting;

use std::sync::Arc;

use tracer_store::collectives::Call;
use tracer_store::coverage::Coverage;
use tracer_store::event::{
    Allocation, ApiCall, Captured, Ending, HostEvent, Input, Kernel, SpanToken, Tid, Transfer,
};
use tracer_store::losses::{Loss, Losses};
use tracer_store::names::Names;
use tracer_store::rows::{CollectiveRow, Origin, Sink};
use tracer_store::sites::SiteId;
use tracer_store::system::SystemEvent;

use self::calls::Deadlines;
use self::collectives::Collectives;
use self::device::Task;
use self::host::Opening;
pub use self::inference::Inference;
use self::ops::Fate;
pub use self::ops::MAX_WAITING_OPS;
use self::pairing::Record;
pub use self::selection::Selection;
use self::selection::Selector;
pub use self::sources::{SourceEvent, Whereabouts};
use self::waiting::{MAX_RECORDS, Waiting};
use crate::inputs::Describer;
use crate::lineage::Lineage;
use crate::meaning::{Meanings, Role};
use crate::steps::{CallStack, StepSpans, Steps};
use crate::time::{MAX_TIME_NS, SECOND, is_interval};

/// The longest that anything waits: for CUPTI's record, for its call, or for its step.
pub const PATIENCE_NS: i64 = 30 * SECOND;
/// How long a record waits for others that were delivered out of order.
const SETTLE_NS: i64 = SECOND / 2;
/// The join works in rounds, of this long or this many events: a batch sorts and stores better.
const ROUND_NS: i64 = SECOND / 10;
const ROUND_EVENTS: usize = 16_384;

/// Where a round's results go.
struct Output<'a, S> {
    sink: &'a mut S,
    losses: &'a mut Losses,
    coverage: &'a Coverage,
    selector: &'a mut Selector,
    collectives: &'a mut Collectives,
}

impl<S> Output<'_, S> {
    fn follow(&mut self, steps: &mut Steps) {
        self.selector.follow(steps, self.coverage);
    }
}

/// The join for one process. [`crate::Recorder`] describes how to drive it.
#[derive(Clone, Default)]
pub struct Join {
    pub coverage: Coverage,
    losses: Losses,
    meanings: Meanings,
    waiting: Waiting,
    selector: Selector,
    collectives: Collectives,
    step_spans: StepSpans,
    spans_tell_no_steps: bool,
    describer: Describer,
    lineage: Lineage,
    watermark_ns: i64,
    latest_host_ns: i64,
    round_ns: i64,
    round_events: usize,
    /// The records that wait, as of the last round, and those that have come since.
    records: usize,
}

impl Join {
    pub fn select(&mut self, selection: Selection) {
        self.selector = Selector::new(selection, &mut self.waiting.host.steps);
        self.selector.clip(&mut self.coverage);
        self.waiting.host.is_intermittent = true;
    }

    pub fn await_shift(&mut self) {
        self.waiting.host.steps.await_shift(true);
    }

    pub fn shift_steps(&mut self, shift: i64) {
        self.selector.shift = shift;
        self.waiting.host.steps.await_shift(false);
    }

    pub fn step_on(&mut self, name: &str) {
        self.meanings.step_on(name);
        self.waiting.host.steps.only_named();
    }

    pub fn only_marked_steps(&mut self) {
        self.waiting.host.steps.signs.only_marked();
    }

    pub fn has_open_step(&self) -> bool {
        self.waiting.host.steps.has_open_step()
    }

    pub fn hurry_steps(&mut self) {
        self.waiting.host.steps.hurry();
    }

    pub fn stack(&mut self, tid: Tid, stack: &Arc<CallStack>) {
        self.waiting.host.steps.signs.stack(tid, stack);
    }

    pub fn steps_from_spans(&mut self, from_spans: bool) {
        self.spans_tell_no_steps = !from_spans;
    }

    pub fn step_event(&mut self, event: HostEvent, names: &Names) {
        if let HostEvent::Open { time_ns, .. } = event
            && !self.coverage.window.contains(&time_ns)
        {
            return;
        }
        self.round_events += 1;
        let steps = &mut self.waiting.host.steps;
        self.step_spans
            .event(event, &mut self.meanings, names, steps);
    }

    pub fn inputs(&mut self, tid: Tid, token: SpanToken, inputs: &[Input], names: &Names) {
        let Some(thread) = self.waiting.threads.by_tid.get_mut(&tid) else {
            return;
        };
        let Some(depth) = thread.spans.find(token) else {
            return;
        };
        let (span, outer) = thread.spans.at_depth(depth);
        let is_counted = outer.iter().any(|outer| outer.has_flops);
        let name = (!is_counted).then(|| names.get(span.name));
        let (described, is_whole) = self.describer.describe(name, inputs);
        if !is_whole {
            self.losses.add(Loss::ShapesDropped, 1);
        }
        span.has_flops = described.flops.is_some();
        self.waiting.host.ops.describe(span.serial, described);
    }

    /// The site of a thread's innermost span.
    pub fn site_of(&self, tid: Tid) -> Option<SiteId> {
        self.waiting
            .threads
            .by_tid
            .get(&tid)?
            .spans
            .provenance()?
            .1
            .site
    }

    pub fn allocation(&mut self, mut allocation: Allocation) {
        let Allocation { tid, time_ns, .. } = allocation;
        if !is_interval(time_ns, time_ns) {
            return self.losses.add(Loss::InvalidHostTime, 1);
        }
        self.round_events += 1;
        self.latest_host_ns = self.latest_host_ns.max(time_ns);
        if allocation.bytes > 0 {
            allocation.site = allocation.site.or(self.site_of(tid));
        }
        let thread = self.waiting.threads.by_tid.get(&tid);
        let context = thread.and_then(|thread| thread.spans.context_at(time_ns));
        self.waiting
            .allocations
            .add(allocation, context.unwrap_or_default());
    }

    pub fn system(&mut self, event: SystemEvent) {
        self.round_events += 1;
        self.waiting.system.add(event);
    }

    pub fn collective(&mut self, call: Call) {
        self.round_events += 1;
        self.collectives.call(call);
    }

    /// The time, and the time before which no row waits for its step and no call for its record.
    pub(crate) fn settled(&self) -> (i64, i64) {
        let threads = self.waiting.threads.by_tid.values();
        let hits = threads.filter_map(|thread| thread.calls.pairing.hits.front());
        let horizon_ns = self.waiting.host.steps.horizon();
        (
            self.now_ns(),
            hits.fold(horizon_ns, |ns, hit| ns.min(hit.time_ns)),
        )
    }

    /// About the time of the earliest row that is held back.
    pub(crate) fn oldest_held_ns(&self) -> i64 {
        let Waiting { host, device, .. } = &self.waiting;
        let oldest = [
            host.ops.oldest_long_ns(),
            device.oldest_ns(),
            self.collectives.oldest_ended_ns(),
        ];
        oldest
            .into_iter()
            .flatten()
            .fold(self.settled().1, i64::min)
    }

    /// About how many rows are held back.
    pub fn held_rows(&self) -> usize {
        self.waiting.host.ops.waiting() + self.waiting.device.waiting() + self.records
    }

    pub fn host(&mut self, event: HostEvent, names: &Names) {
        let (tid, time_ns) = (event.tid(), event.time_ns());
        if !is_interval(time_ns, time_ns) {
            return self.losses.add(Loss::InvalidHostTime, 1);
        }
        self.round_events += 1;
        self.latest_host_ns = self.latest_host_ns.max(time_ns);
        let Waiting {
            threads,
            host,
            system,
            ..
        } = &mut self.waiting;
        let Some(thread) = threads.get(tid, time_ns) else {
            let is_row = !matches!(event, HostEvent::Close { .. });
            return self.losses.add(Loss::TooManyThreads, is_row.into());
        };
        thread.calls.pairing.touch(time_ns);
        if let Some(stay) = (thread.nodes).cut(tid, time_ns, thread.spans.is_in_op()) {
            system.add(stay);
        }
        if self.coverage.window.contains(&time_ns) && !self.spans_tell_no_steps {
            host.steps.signs.event(event, &mut self.meanings, names);
        }
        match event {
            HostEvent::Open {
                token, kind, name, ..
            } => {
                // One from before the window may last into it, and launch work there.
                if self.coverage.start_ns().is_some() && time_ns < self.coverage.window.end {
                    let role = match self.meanings.role(kind, name, names) {
                        Role::Phase(_) if time_ns < self.coverage.window.start => Role::Plain,
                        Role::Phase(_) if self.spans_tell_no_steps => Role::Plain,
                        role => role,
                    };
                    if let Some((backend, operation)) = self.meanings.collective(name, names) {
                        let row = CollectiveRow::on_host(backend, operation.into(), tid, time_ns);
                        self.collectives.open_span(token, tid, row);
                    }
                    host.open(
                        thread,
                        time_ns,
                        Opening {
                            tid,
                            token,
                            kind,
                            name,
                            role,
                        },
                    );
                }
            }
            HostEvent::Close { token, ending, .. } => {
                self.collectives.close_span(token, tid, time_ns, ending);
                let fate = match ending {
                    Ending::Returned => Fate::Returned,
                    Ending::Unwound => Fate::Unwound,
                    Ending::Lost => Fate::Lost,
                };
                // An unknown span opened outside the window, or has been counted as lost already.
                if let Some(depth) = thread.spans.find(token) {
                    host.close(thread, depth, time_ns, fate);
                }
            }
            // Also outside the window, so that its record is not taken for another call's.
            HostEvent::Call { class, name, .. } => host.call(thread, time_ns, class, name),
        }
    }

    pub fn api(&mut self, call: ApiCall) {
        self.round_events += 1;
        if !is_interval(call.start_ns, call.end_ns) {
            return self.losses.add(Loss::InvalidDeviceTime, 1);
        }
        if self.coverage.window.contains(&call.start_ns) {
            self.waiting.host.steps.signs.call(&call);
        }
        // Rounds keep it lower, unless the watermark has stopped.
        if self.records >= 2 * MAX_RECORDS {
            return self.losses.add(Loss::QueueFull, 1);
        }
        let arrived_ns = self.now_ns();
        let Some(thread) = self.waiting.threads.get(call.tid, arrived_ns) else {
            return self.losses.add(Loss::TooManyThreads, 1);
        };
        self.records += 1;
        thread.calls.arrivals.push(Record {
            id: self.waiting.device.widen(call.correlation_id),
            start_ns: call.start_ns,
            end_ns: call.end_ns,
            arrived_ns,
            name: call.name,
            class: call.class,
            is_driver: call.is_driver,
        });
    }

    /// A node that there is no room for only leaves its work without an op.
    pub fn captured(&mut self, node: Captured) {
        self.round_events += 1;
        let now_ns = self.now_ns();
        if self.records < 2 * MAX_RECORDS
            && let Some(thread) = self.waiting.threads.get(node.tid, now_ns)
        {
            self.records += 1;
            thread.calls.captured.push_back((node, now_ns));
        }
    }

    pub fn kernel(&mut self, kernel: Kernel, names: &mut Names) {
        self.waiting.host.steps.signs.kernel(&kernel);
        let (name, origin) = self.meanings.kernel(kernel.name, names);
        if origin == Origin::Collective
            && let Some(named) = self.meanings.collective_kernel(name, names)
        {
            self.collectives.name_kernel(name, named);
        }
        self.task(Task::Kernel(Kernel { name, ..kernel }, origin));
    }

    pub fn copy(&mut self, transfer: Transfer) {
        self.task(Task::Copy(transfer));
    }

    /// Gives `sink` the rows that are ready, now that every host event before the watermark has
    /// come.
    pub fn advance(&mut self, watermark_ns: i64, sink: &mut impl Sink) {
        self.watermark_ns = self.watermark_ns.max(watermark_ns.min(MAX_TIME_NS));
        let now_ns = self.now_ns();
        if now_ns - self.round_ns < ROUND_NS && self.round_events < ROUND_EVENTS {
            return;
        }
        (self.round_ns, self.round_events) = (now_ns, 0);
        let deadlines = Deadlines {
            watermark_ns: self.watermark_ns,
            settled_ns: now_ns - SETTLE_NS,
            cutoff_ns: now_ns - PATIENCE_NS,
        };
        let out = &mut Output {
            sink,
            losses: &mut self.losses,
            coverage: &self.coverage,
            selector: &mut self.selector,
            collectives: &mut self.collectives,
        };
        self.waiting
            .round(now_ns, self.latest_host_ns, deadlines, out);
        self.records = self.waiting.records();
        self.selector.clip(&mut self.coverage);
    }

    /// Gives `sink` all that is left. A window that is still open ends with the last event.
    pub fn finish(&mut self, sink: &mut impl Sink) {
        if self.coverage.start_ns().is_some() {
            self.coverage
                .end(self.watermark_ns.max(self.latest_host_ns + 1));
        }
        let out = &mut Output {
            sink,
            losses: &mut self.losses,
            coverage: &self.coverage,
            selector: &mut self.selector,
            collectives: &mut self.collectives,
        };
        self.waiting.finish(out);
        self.selector.clip(&mut self.coverage);
    }

    /// What has been lost since the last call.
    pub fn take_losses(&mut self) -> Losses {
        std::mem::take(&mut self.losses)
    }

    /// The clock for every wait. It stops soon after the window, so that CUPTI's last records are
    /// waited for however long they take.
    fn now_ns(&self) -> i64 {
        let begun_ns = self.coverage.start_ns().unwrap_or(0);
        let stop_ns = self.coverage.window.end.saturating_add(SECOND);
        self.watermark_ns.max(begun_ns).min(stop_ns)
    }

    fn task(&mut self, task: Task) {
        self.round_events += 1;
        self.waiting.device.add(task, self.now_ns());
    }
}
