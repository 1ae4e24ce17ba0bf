//! Decides when one thread's calls have waited long enough, and writes them.

use super::device::{DeviceWork, Link};
use super::pairing::{Hit, MAX_SKEW_NS, Pairing, Record, Sighting};
use super::spans::{Context, Spans};
use super::steps::Steps;
use super::{Output, SECOND};
use crate::Source;
use crate::event::{CallClass, Tid};
use crate::losses;
use crate::rows::{CallRow, Sink};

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

#[derive(Default)]
pub struct Calls {
    pub pairing: Pairing,
    /// Records that are not yet in `pairing`.
    pub arrivals: Vec<Record>,
    /// The latest hit that was written without a record.
    given_up: Option<Hit>,
    highest_written_id: Option<i64>,
}

impl Calls {
    pub fn waiting_records(&self) -> usize {
        self.arrivals.len() + self.pairing.records.len()
    }

    pub fn is_empty(&self) -> bool {
        self.pairing.hits.is_empty() && self.waiting_records() == 0
    }

    /// Puts new records in order, but for those whose call has been written already.
    pub fn admit(&mut self, device: &mut DeviceWork, out: &mut Output<impl Sink>) {
        let mut arrivals = std::mem::take(&mut self.arrivals);
        let mut late = Vec::new();
        arrivals.retain(|record| {
            if Some(record.id) <= self.highest_written_id && device.knows(record.id) {
                return false;
            }
            let is_late = self.given_up.is_some_and(|hit| {
                record.start_ns <= hit.time_ns + STARTED_NS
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
            if out
                .coverage
                .extent(Source::Cupti)
                .contains(&record.start_ns)
            {
                out.losses.add(losses::RECORD_LATE, 1);
            } else {
                device.link(Link::outside(record.id));
            }
        }
    }

    /// Writes the calls that are ready, in order.
    pub fn release(
        &mut self,
        (tid, spans): (Tid, &Spans),
        deadlines: Deadlines,
        steps: &Steps,
        device: &mut DeviceWork,
        out: &mut Output<impl Sink>,
    ) {
        let horizon = steps.horizon();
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
                    (middle_ns - self.pairing.offset_ns, is_ready(record))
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
            let step = steps.at(time_ns);
            match sighting {
                Sighting::Probe(hit) => self.write_hit(tid, hit, step, device, out),
                Sighting::Both(hit, record) => {
                    self.write_record(tid, record, Some(hit.context), step, device, out);
                }
                Sighting::Cupti(record) => {
                    let context = spans.context_at(time_ns);
                    self.write_record(tid, record, context, step, device, out);
                }
            }
        }
    }

    fn write_hit(
        &mut self,
        tid: Tid,
        hit: Hit,
        step: Option<u32>,
        device: &mut DeviceWork,
        out: &mut Output<impl Sink>,
    ) {
        self.given_up = Some(hit);
        if !out.coverage.window.contains(&hit.time_ns) {
            return;
        }
        // CUPTI owes no record for a call that was under way when it stopped.
        let returned_ns = hit.until_ns.min(hit.time_ns + RETURNED_NS);
        if matches!(hit.class, CallClass::Launch | CallClass::GraphLaunch)
            && out.coverage.covers(Source::Cupti, hit.time_ns, returned_ns)
        {
            out.losses.add(losses::LAUNCH_UNREPORTED, 1);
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
        &mut self,
        tid: Tid,
        record: Record,
        context: Option<Context>,
        step: Option<u32>,
        device: &mut DeviceWork,
        out: &mut Output<impl Sink>,
    ) {
        self.highest_written_id = self.highest_written_id.max(Some(record.id));
        if !out.coverage.window.contains(&record.start_ns) {
            return device.link(Link::outside(record.id));
        }
        out.losses
            .add(losses::OP_FORGOTTEN, u64::from(context.is_none()));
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
