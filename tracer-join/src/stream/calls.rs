//! Decides when one thread's calls have waited long enough, and writes them.

use std::collections::VecDeque;

use tracer_store::Source;
use tracer_store::event::{CallClass, Captured, Tid};
use tracer_store::losses::Loss;
use tracer_store::rows::{CallRow, Sink};

use super::device::DeviceWork;
use super::host::Host;
use super::pairing::{Hit, MAX_SKEW_NS, Pairing, Record, Sighting};
use super::spans::{Context, Spans};
use super::{Output, SECOND};

/// How long after its hit a call has surely started, and has surely returned if it is a launch.
const STARTED_NS: i64 = SECOND / 1000;
const RETURNED_NS: i64 = SECOND;

/// How far the calls of every thread may be taken.
#[derive(Clone, Copy)]
pub struct Deadlines {
    /// Every hit before this has come.
    pub watermark_ns: i64,
    /// A record that came by this time has waited for its twin and its neighbours.
    pub settled_ns: i64,
    /// Nothing before this waits any longer.
    pub cutoff_ns: i64,
}

#[derive(Clone, Default)]
pub struct Calls {
    pub pairing: Pairing,
    /// Records that are not yet in `pairing`.
    pub arrivals: Vec<Record>,
    /// The nodes that the thread put into graphs, each with when that was heard of.
    pub captured: VecDeque<(Captured, i64)>,
    /// The latest hit that was written without a record.
    given_up: Option<Hit>,
    highest_written_id: Option<i64>,
}

impl Calls {
    pub fn waiting_records(&self) -> usize {
        self.arrivals.len() + self.pairing.records.len() + self.captured.len()
    }

    pub fn is_empty(&self) -> bool {
        self.pairing.hits.is_empty() && self.waiting_records() == 0
    }

    /// Puts new records in order, but for those whose call has been written already.
    pub fn admit(&mut self, device: &mut DeviceWork, out: &mut Output<impl Sink>) {
        let mut arrivals = std::mem::take(&mut self.arrivals);
        let mut late = Vec::new();
        arrivals.retain(|record| {
            if Some(record.id) <= self.highest_written_id && device.knows(record) {
                return false;
            }
            let is_late = self.given_up.is_some_and(|hit| {
                !record.is_aside()
                    && record.start_ns <= hit.time_ns + STARTED_NS
                    && record.end_ns - self.pairing.offset_ns <= hit.until_ns
            });
            if is_late {
                late.push(*record);
            }
            !is_late
        });
        self.pairing.add_records(arrivals);

        late.sort_unstable_by_key(|record| record.id);
        late.dedup_by_key(|record| record.id);
        for record in late {
            let time_ns = record.start_ns;
            let is_owed = out.coverage.extent(Source::Cupti).contains(&time_ns)
                && out.coverage.live_since(Source::Cupti, time_ns).is_some();
            if is_owed && out.selector.keeps_calls_since(time_ns).is_some() {
                out.losses.add(Loss::RecordLate, 1);
            } else {
                device.leave_out(&record);
            }
        }
    }

    /// Writes the calls that are ready, in order.
    pub fn release(
        &mut self,
        (tid, spans): (Tid, &Spans),
        deadlines: Deadlines,
        Host { ops, steps, .. }: &Host,
        device: &mut DeviceWork,
        out: &mut Output<impl Sink>,
    ) {
        let horizon = steps.horizon();
        let known_ns = horizon.min(deadlines.watermark_ns);
        while let Some(&(node, arrived_ns)) = self.captured.front()
            && (node.time_ns < known_ns || arrived_ns < deadlines.cutoff_ns)
        {
            self.captured.pop_front();
            if let Some(context) = spans.context_at(node.time_ns)
                && node.time_ns < known_ns
            {
                device.note_captured(node.serial, ops.stored(context, out.selector));
            }
        }
        let is_ready = |record: &Record| {
            record.start_ns.min(record.arrived_ns) < deadlines.cutoff_ns
                || (record.arrived_ns <= deadlines.settled_ns
                    && record.end_ns + MAX_SKEW_NS < deadlines.watermark_ns)
        };
        while let Some(sighting) = self.pairing.peek() {
            let (time_ns, is_ready) = match &sighting {
                Sighting::Both(hit, record) => (hit.time_ns, is_ready(record)),
                // No span opens or closes during a call, and its middle bears the most skew.
                Sighting::Cupti(record) => {
                    let middle_ns = record.start_ns.midpoint(record.end_ns);
                    (middle_ns - self.pairing.placement_ns, is_ready(record))
                }
                Sighting::Probe(hit) => {
                    let expected = out.coverage.covers(Source::Cupti, hit.time_ns, hit.time_ns);
                    let limit = if expected {
                        deadlines.cutoff_ns
                    } else {
                        deadlines.settled_ns
                    };
                    (hit.time_ns, hit.time_ns < limit.max(deadlines.cutoff_ns))
                }
            };
            // Past the window no step is needed, and the horizon stops at its end.
            if !is_ready || (horizon..out.coverage.window.end).contains(&time_ns) {
                break;
            }
            self.pairing.pop(&sighting);
            let step = steps.index.at(Some(tid), time_ns).or_else(|| {
                // A step that was found in calls starts with a record, which follows its hit.
                let start_ns = match &sighting {
                    Sighting::Both(_, it) | Sighting::Cupti(it) => it.start_ns.max(time_ns),
                    Sighting::Probe(_) => time_ns,
                };
                let step = steps.index.at_bare_call(tid, start_ns)?;
                (!spans.context_at(time_ns)?.in_op()).then_some(step)
            });
            let kept_since_ns = out.selector.keeps_calls_since(time_ns);
            // CUPTI starts a little before it says so, and stops a little after. Where steps are
            // kept whole, such a part of one would pass for all of it.
            let is_stray = out.selector.is_whole_steps()
                && step.is_some()
                && out.coverage.live_since(Source::Cupti, time_ns).is_none();
            let sighting = match sighting {
                Sighting::Both(_, record) | Sighting::Cupti(record) if is_stray => {
                    self.highest_written_id = self.highest_written_id.max(Some(record.id));
                    device.leave_out(&record);
                    let Sighting::Both(hit, _) = sighting else {
                        continue;
                    };
                    Sighting::Probe(hit)
                }
                _ => sighting,
            };
            let (record, context) = match sighting {
                Sighting::Probe(mut hit) => {
                    self.given_up = Some(hit);
                    if kept_since_ns.is_some() {
                        hit.context = ops.stored(hit.context, out.selector);
                        Self::write_hit(tid, hit, step, device, out);
                    }
                    continue;
                }
                Sighting::Both(hit, record) => (record, Some(hit.context)),
                Sighting::Cupti(record) => (record, spans.context_at(time_ns)),
            };
            self.highest_written_id = self.highest_written_id.max(Some(record.id));
            match kept_since_ns {
                Some(since_ns) if out.coverage.window.contains(&record.start_ns) => {
                    if let Some(live_ns) = out.coverage.live_since(Source::Cupti, time_ns) {
                        device.note_recorded(since_ns.max(live_ns), &record);
                    }
                    let context = match context {
                        Some(context) => Some(ops.stored(context, out.selector)),
                        None => (!out.selector.keeps_op(time_ns)).then(Context::default),
                    };
                    Self::write_record(tid, record, context, step, device, out);
                }
                _ => device.leave_out(&record),
            }
        }
    }

    fn write_hit(
        tid: Tid,
        hit: Hit,
        step: Option<u32>,
        device: &mut DeviceWork,
        out: &mut Output<impl Sink>,
    ) {
        if !out.coverage.window.contains(&hit.time_ns) {
            return;
        }
        // CUPTI owes no record for a call that was under way when it stopped.
        let returned_ns = hit.until_ns.min(hit.time_ns + RETURNED_NS);
        if matches!(hit.class, CallClass::Launch | CallClass::GraphLaunch)
            && out.coverage.covers(Source::Cupti, hit.time_ns, returned_ns)
        {
            out.losses.add(Loss::LaunchUnreported, 1);
            device.note_unreported(hit.time_ns);
        }
        let serial = device.next_call();
        out.sink.call(CallRow {
            serial,
            op: hit.context.innermost(),
            name: hit.name,
            class: hit.class,
            correlation_id: None,
            tid,
            step,
            start_ns: hit.time_ns,
            dur_ns: None,
        });
    }

    fn write_record(
        tid: Tid,
        record: Record,
        context: Option<Context>,
        step: Option<u32>,
        device: &mut DeviceWork,
        out: &mut Output<impl Sink>,
    ) {
        out.losses
            .add(Loss::OpForgotten, u64::from(context.is_none()));
        let context = context.unwrap_or_default();
        let serial = device.next_call();
        device.link_call(&record, serial, context, step);
        out.sink.call(CallRow {
            serial,
            op: context.innermost(),
            name: record.name,
            class: record.class,
            correlation_id: Some(record.id as u32),
            tid,
            step,
            start_ns: record.start_ns,
            dur_ns: Some(record.end_ns - record.start_ns),
        });
    }
}
