//! The collectives of a capture: NCCL's calls wait for their kernels, and the rest for their step.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use tracer_store::Source;
use tracer_store::collectives::{Backend, Call, Course, Operation};
use tracer_store::coverage::NEVER;
use tracer_store::event::{Ending, Kernel, NameId, SpanToken, Tid};
use tracer_store::rows::{Attribution, CollectiveRow, Origin, Sink, Status};

use super::{Output, PATIENCE_NS, SECOND};
use crate::collectives::{Witnesses, of_kernel};
use crate::steps::Steps;

/// How long a span waits to learn that a back end tells of the same collectives.
const DOUBT_NS: i64 = 4 * SECOND;
const MAX_WAITING: usize = 50_000;
const MAX_OPEN: usize = 1024;

#[derive(Clone)]
struct Enqueued {
    row: CollectiveRow,
    batch: u64,
    /// It then stays a little, so that an older call is not taken for the latest.
    has_kernel: bool,
    /// Set when no kernel is to be expected, with whether it ran without one.
    ran: Option<bool>,
}

#[derive(Clone, Default)]
pub struct Collectives {
    /// In order of time.
    enqueued: VecDeque<Enqueued>,
    /// By communicator: when the latest call was made whose kernel has ended.
    done_ns: FxHashMap<Option<u32>, i64>,
    /// Rows of the host, each with whether only a span tells of it.
    ended: VecDeque<(CollectiveRow, bool)>,
    /// What the job's own groups say is unfinished at the end.
    stuck: Vec<CollectiveRow>,
    open: FxHashMap<(Tid, SpanToken), CollectiveRow>,
    kernels: FxHashMap<NameId, (Backend, Operation)>,
    witnesses: Witnesses,
}

impl Collectives {
    pub fn oldest_ended_ns(&self) -> Option<i64> {
        self.ended.front().map(|(row, _)| row.start_ns)
    }

    pub fn call(&mut self, call: Call) {
        let row = |backend| CollectiveRow::on_host(backend, call.detail, call.tid, call.start_ns);
        let row = match call.course {
            Course::Enqueued { batch } => {
                self.witnesses.device = true;
                let (row, has_kernel) = (row(Backend::Nccl), false);
                let is_earlier = |it: &Enqueued| it.row.start_ns <= call.start_ns;
                let place = self.enqueued.partition_point(is_earlier);
                return self.enqueued.insert(
                    place,
                    Enqueued {
                        row,
                        batch,
                        has_kernel,
                        ran: None,
                    },
                );
            }
            Course::NoKernel {
                batches: (first, last),
                ran,
            } => {
                let named = self
                    .enqueued
                    .iter_mut()
                    .rev()
                    .take_while(|it| it.batch >= first);
                return named
                    .filter(|it| it.batch <= last)
                    .for_each(|it| it.ran = it.ran.or(Some(ran)));
            }
            Course::Stuck => return self.stuck.push(row(Backend::Nccl)),
            Course::Ran { end_ns, status } => row(Backend::Gloo).ended(end_ns, status),
            Course::Open => row(Backend::Gloo),
        };
        self.witnesses.gloo_probes = true;
        self.ended.push_back((row, false));
    }

    pub fn open_span(&mut self, token: SpanToken, tid: Tid, row: CollectiveRow) {
        self.witnesses.gloo_ranges |= row.backend == Backend::Gloo;
        if self.open.len() < MAX_OPEN && !self.witnesses.supersede(&row) {
            self.open.insert((tid, token), row);
        }
    }

    #[inline]
    pub fn close_span(&mut self, token: SpanToken, tid: Tid, time_ns: i64, ending: Ending) {
        if !self.open.is_empty()
            && let Some(row) = self.open.remove(&(tid, token))
        {
            let row = match ending {
                Ending::Returned => row.ended(time_ns, Status::Ok),
                Ending::Unwound => row.ended(time_ns, Status::Unwound),
                Ending::Lost => lost(row),
            };
            self.ended.push_back((row, true));
        }
    }

    /// Notes the name of a kernel that runs collectives.
    pub fn name_kernel(&mut self, id: NameId, named: (Backend, Operation)) {
        self.witnesses.device = true;
        self.kernels.insert(id, named);
    }

    /// A row for each call that the kernel runs, or one for the kernel if none is known.
    pub fn kernel(
        &mut self,
        kernel: &Kernel,
        launched_ns: Option<i64>,
        by: Attribution,
    ) -> Vec<CollectiveRow> {
        let Some(&(backend, operation)) = self.kernels.get(&kernel.name) else {
            return Vec::new();
        };
        let row = |detail| of_kernel(backend, detail, &kernel.execution, by);
        let launched_ns = launched_ns.filter(|_| by.origin != Origin::Graph);
        let calls = launched_ns.map_or(Vec::new(), |ns| self.claim(kernel, ns));
        if calls.is_empty() {
            return vec![row(operation.into())];
        }
        let rows = calls.into_iter().map(|call| CollectiveRow {
            called: call.called,
            ..row(call.detail)
        });
        rows.collect()
    }

    /// A launch is for the latest group of calls, and NCCL makes one for each communicator in it.
    pub fn claim(&mut self, kernel: &Kernel, launched_ns: i64) -> Vec<CollectiveRow> {
        if !matches!(self.kernels.get(&kernel.name), Some((Backend::Nccl, _))) {
            return Vec::new();
        }
        let end = (self.enqueued).partition_point(|it| it.row.start_ns <= launched_ns);
        let Some(batch) = end.checked_sub(1).map(|last| self.enqueued[last].batch) else {
            return Vec::new();
        };
        let earlier = self.enqueued.range_mut(..end).rev();
        let mut group: Vec<_> = earlier.take_while(|it| it.batch == batch).collect();
        group.retain(|it| !it.has_kernel);
        let communicator = group.last().and_then(|it| it.row.detail.communicator);
        group.retain(|it| it.row.detail.communicator == communicator);
        let done_ns = self.done_ns.entry(communicator).or_default();
        let claimed = group.into_iter().rev().map(|it| {
            (it.has_kernel, *done_ns) = (true, it.row.start_ns.max(*done_ns));
            it.row
        });
        claimed.collect()
    }

    /// The next row of the host that is ready. `now_ns` is [`NEVER`] at the end.
    fn next_ended(&mut self, now_ns: i64, horizon_ns: i64) -> Option<CollectiveRow> {
        loop {
            let &(row, is_span) = self.ended.front()?;
            let is_repeat = is_span && self.witnesses.supersede(&row);
            let is_sure =
                !is_span || self.witnesses.gloo_probes || row.start_ns < now_ns - DOUBT_NS;
            let is_ready = is_sure && row.start_ns < horizon_ns;
            if !(is_repeat || is_ready || self.ended.len() > MAX_WAITING) {
                return None;
            }
            self.ended.pop_front();
            if !is_repeat {
                return Some(row);
            }
        }
    }

    /// The next call whose kernel will not come. It may hang for as long as no later one has ended.
    fn next_stranded(
        &mut self,
        now_ns: i64,
        horizon_ns: i64,
        sees_kernels: impl Fn(i64) -> bool,
    ) -> Option<CollectiveRow> {
        // A call from before a graph's capture may still get its kernel.
        let is_void = |Enqueued { row, ran, .. }: &Enqueued| {
            *ran == Some(false)
                && (row.start_ns < now_ns - PATIENCE_NS || !sees_kernels(row.start_ns))
        };
        while (self
            .enqueued
            .pop_front_if(|it| it.has_kernel || is_void(it)))
        .is_some()
        {}
        let &Enqueued { row, ran, .. } = self.enqueued.front()?;
        let done_ns = self.done_ns.get(&row.detail.communicator);
        let is_overtaken = done_ns.is_some_and(|&ns| ns > row.start_ns);
        let is_lost = !sees_kernels(row.start_ns)
            || ran == Some(true) && row.start_ns < now_ns - PATIENCE_NS
            || is_overtaken && row.start_ns < now_ns - PATIENCE_NS
            || self.enqueued.len() > MAX_WAITING;
        if row.start_ns >= horizon_ns || !is_lost && now_ns != NEVER {
            return None;
        }
        self.enqueued.pop_front();
        if !is_lost {
            // The call says more, and when it was made.
            (self.stuck).retain(|it| it.detail.group_size != row.detail.group_size);
        }
        Some(if is_lost { lost(row) } else { row })
    }

    /// Writes the rows that are ready. `now_ns` is [`NEVER`] at the end.
    pub(super) fn release(now_ns: i64, steps: &Steps, out: &mut Output<impl Sink>) {
        let (all, coverage) = (&mut *out.collectives, out.coverage);
        if now_ns == NEVER {
            all.ended
                .extend(all.open.drain().map(|(_, row)| (row, true)));
        }
        let horizon_ns = if now_ns == NEVER {
            NEVER
        } else {
            steps.horizon()
        };
        let sees_kernels = |time_ns| coverage.covers(Source::Cupti, time_ns, time_ns);
        while let Some(mut row) = (all.next_ended(now_ns, horizon_ns))
            .or_else(|| all.next_stranded(now_ns, horizon_ns, sees_kernels))
            .or_else(|| all.stuck.pop_if(|_| now_ns == NEVER))
        {
            // One that hangs matters whenever it began.
            let hangs =
                row.status == Status::Open && row.start_ns < coverage.window.end - SECOND / 2;
            if hangs {
                row.start_ns = row.start_ns.max(coverage.window.start);
            }
            if coverage.window.contains(&row.start_ns)
                && (hangs || out.selector.keeps_op(row.start_ns))
            {
                row.step = steps.index.at(row.called.map(|it| it.0), row.start_ns);
                out.sink.collective(row);
            }
        }
    }
}

fn lost(row: CollectiveRow) -> CollectiveRow {
    let status = Status::Lost;
    CollectiveRow { status, ..row }
}
