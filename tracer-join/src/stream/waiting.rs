//! Everything that waits in the join, and the limits that keep it small.

use tracer_store::Source;
use tracer_store::coverage::NEVER;
use tracer_store::rows::Sink;

use super::calls::Deadlines;
use super::collectives::Collectives;
use super::device::DeviceWork;
use super::host::{Host, ROOMY_THREADS, Thread, Threads};
use super::memory::Allocations;
use super::pairing::Pairing;
use super::system::SystemEvents;
use super::{Output, SECOND};

// At 32, 40, 96, 16 and 32 bytes each.
const MAX_HITS: usize = 350_000;
pub const MAX_RECORDS: usize = 100_000;
const MAX_TASKS: usize = 100_000;
const MAX_HISTORY: usize = 500_000;
const MAX_MARKS: usize = 65_536;
/// Threads with calls that wait. They cannot be forgotten, and must leave room for the newest.
const MAX_WAITING_THREADS: usize = ROOMY_THREADS / 2;
/// Room for the most hits, records and history, whichever threads have had them.
const MAX_THREAD_BYTES: usize = 26 << 20;

/// One in this many of a queue's items is looked at to find its oldest quarter.
const SAMPLE: usize = 64;
/// How many quarters one round takes off a queue, at most.
const MAX_CUTS: usize = 12;

#[derive(Clone, Default)]
pub struct Waiting {
    pub threads: Threads,
    pub host: Host,
    pub device: DeviceWork,
    pub allocations: Allocations,
    pub system: SystemEvents,
}

impl Waiting {
    pub fn records(&self) -> usize {
        self.threads.sum(|thread| thread.calls.waiting_records())
    }

    /// Writes what is ready, and then as much of the rest as is over the limits.
    pub fn round(
        &mut self,
        now_ns: i64,
        latest_host_ns: i64,
        deadlines: Deadlines,
        out: &mut Output<impl Sink>,
    ) {
        let present_ns = now_ns.max(latest_host_ns);
        let is_stuck = self.host.steps.signs.waiting() > MAX_MARKS;
        self.host.steps.advance(
            if is_stuck { present_ns } else { now_ns },
            out.coverage.window.end,
        );
        // Work waits a little longer than its call, which the watermark may have trailed.
        let work_cutoff_ns = deadlines.cutoff_ns - SECOND;
        self.release_calls(deadlines, out);
        self.device.release(work_cutoff_ns, out);

        // First stop waiting for stragglers, which seldom costs anything, and then for the oldest.
        let mut hurried = Deadlines {
            settled_ns: now_ns,
            ..deadlines
        };
        let is_crowded = self.is_crowded_by_cupti();
        if is_crowded {
            self.device.evict_forgotten(out);
        }
        // A record that waited any longer could outlast the spans that give it its op.
        if is_crowded
            || self.is_crowded_by_threads()
            || self.threads.sum(|thread| thread.spans.history.len()) > MAX_HISTORY
        {
            self.release_calls(hurried, out);
            self.device.release(work_cutoff_ns, out);
        }
        for _ in 0..MAX_CUTS {
            let Some(cutoff_ns) = self.cutoff_for_room() else {
                break;
            };
            let cutoff_ns = cutoff_ns.min(present_ns + 1);
            // If it is their step that the calls wait for, they need not give up their records.
            if self.host.steps.horizon() < cutoff_ns {
                self.host.steps.force(cutoff_ns);
            } else {
                hurried.cutoff_ns = cutoff_ns.max(deadlines.cutoff_ns);
            }
            self.release_calls(hurried, out);
            self.device.release(work_cutoff_ns, out);
        }
        self.device.evict_down_to(MAX_TASKS, out);

        self.forget_history(deadlines.cutoff_ns);
        self.threads.retire(present_ns, &mut self.host);
        self.threads.trim(MAX_THREAD_BYTES);
        let Host { ops, steps, .. } = &mut self.host;
        ops.release(now_ns, steps, out);
        self.allocations.release(ops, steps, out);
        self.system.release(steps, out);
        Collectives::release(now_ns, steps, out);
        self.release_steps(out);
    }

    pub fn finish(&mut self, out: &mut Output<impl Sink>) {
        let deadlines = Deadlines {
            watermark_ns: NEVER,
            settled_ns: NEVER,
            cutoff_ns: NEVER,
        };
        let Host { ops, steps, .. } = &mut self.host;
        steps.finish(out.coverage.window.end);
        out.follow(steps);
        steps.force(NEVER);
        out.follow(steps);
        ops.finish(steps, out);
        self.allocations.release(ops, steps, out);
        self.system.release(steps, out);
        self.release_calls(deadlines, out);
        self.device.release(NEVER, out);
        Collectives::release(NEVER, &self.host.steps, out);
        self.release_steps(out);
    }

    fn release_calls(&mut self, deadlines: Deadlines, out: &mut Output<impl Sink>) {
        self.host.steps.force(deadlines.cutoff_ns);
        out.follow(&mut self.host.steps);
        for (&tid, Thread { spans, calls, .. }) in &mut self.threads.by_tid {
            if !calls.is_empty() {
                calls.admit(&mut self.device, out);
                calls.release((tid, spans), deadlines, &self.host, &mut self.device, out);
            }
        }
    }

    fn release_steps(&mut self, out: &mut Output<impl Sink>) {
        for mut step in self.host.steps.take_whole() {
            let end_ns = step.start_ns + step.dur_ns;
            step.probed = out.coverage.covers(Source::Ops, step.start_ns, end_ns)
                && out.selector.keeps_ops(step.start_ns, end_ns);
            out.sink.step(step);
        }
    }

    fn is_crowded_by_cupti(&self) -> bool {
        self.device.waiting() > MAX_TASKS || self.records() > MAX_RECORDS
    }

    fn is_crowded_by_threads(&self) -> bool {
        self.threads.sum(|it| usize::from(!it.calls.is_empty())) > MAX_WAITING_THREADS
    }

    /// If a queue is over its limit, the time before which calls must stop waiting.
    fn cutoff_for_room(&self) -> Option<i64> {
        if self.threads.sum(|thread| thread.calls.pairing.hits.len()) > MAX_HITS {
            self.threads.quartile(|thread| {
                let hits = thread.calls.pairing.hits.iter();
                hits.step_by(SAMPLE).map(|hit| hit.time_ns)
            })
        } else if self.is_crowded_by_cupti() {
            self.threads.quartile(|thread| {
                let records = thread.calls.pairing.records.iter();
                records.step_by(SAMPLE).map(|record| record.start_ns)
            })
        } else if self.is_crowded_by_threads() {
            self.threads.quartile(|thread| {
                let Pairing { hits, records, .. } = &thread.calls.pairing;
                let hit = hits.front().map(|it| it.time_ns);
                hit.or(records.front().map(|it| it.start_ns)).into_iter()
            })
        } else {
            None
        }
    }

    fn forget_history(&mut self, mut cutoff_ns: i64) {
        for _ in 0..MAX_CUTS {
            for thread in self.threads.by_tid.values_mut() {
                thread.spans.forget_before(cutoff_ns);
            }
            if self.threads.sum(|thread| thread.spans.history.len()) <= MAX_HISTORY {
                break;
            }
            // A thread keeps its last change for good, so the first is no guide.
            let quartile = self.threads.quartile(|thread| {
                let changes = thread.spans.history.iter().skip(1);
                changes.step_by(SAMPLE).map(|&(time_ns, _)| time_ns)
            });
            cutoff_ns = quartile.unwrap_or(cutoff_ns);
        }
    }
}
