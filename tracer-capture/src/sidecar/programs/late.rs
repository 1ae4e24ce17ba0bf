//! Puts spans that are told of after their end among the other events, in order of time.
//!
//! While such spans may come, all events wait for [`HOLD_NS`]. A longer span finds its start passed.
//! It then comes whole at its end, with its true times and its true parent, but with no children.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use tracer_common::sidecar::ops::NO_STACK;
use tracer_join::SourceEvent;
use tracer_store::event::{Ending, HostEvent, NameId, SpanKind, SpanToken, Tid};

use crate::sidecar::Observed;

const HOLD_NS: i64 = 250_000_000;
/// With more than this waiting, none waits any longer.
const MAX_HELD: usize = 1 << 19;

#[derive(Clone)]
pub struct Finished {
    pub tid: Tid,
    pub token: SpanToken,
    pub kind: SpanKind,
    pub name: NameId,
    pub times: Range<i64>,
    pub stack: u64,
}

/// At one time, spans end before others start, and the longer starts first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Edge {
    End,
    Whole,
    Start(Reverse<i64>),
}

#[derive(Default)]
pub struct Merger {
    /// In order, each with its time or else that of the one before.
    events: VecDeque<(i64, Observed)>,
    spans: BTreeMap<(i64, Edge, u64), Finished>,
    /// All that is earlier has been passed on.
    passed_ns: i64,
    /// When late spans were last to be expected.
    expected_ns: Option<i64>,
}

impl Merger {
    pub fn add(&mut self, mut span: Finished) {
        span.times.end = span.times.end.max(span.times.start + 1);
        let (time_ns, edge) = match span.times.start >= self.passed_ns {
            true => (span.times.start, Edge::Start(Reverse(span.times.end))),
            false => (span.times.end, Edge::Whole),
        };
        self.spans.insert((time_ns, edge, span.token.0), span);
    }

    /// Takes the events up to `read_ns` out of `events`, and puts back what is due. Returns the time
    /// up to which that is all.
    pub fn merge(&mut self, read_ns: i64, expects_more: bool, events: &mut Vec<Observed>) -> i64 {
        self.expected_ns = Some(read_ns).filter(|_| expects_more).or(self.expected_ns);
        // The sidecar sends its last ones just after it has said that there will be no more.
        let holds = self
            .expected_ns
            .is_some_and(|it| read_ns - it < HOLD_NS / 4);
        if !holds && self.events.is_empty() && self.spans.is_empty() {
            self.passed_ns = read_ns;
            return read_ns;
        }
        let mut latest_ns = self.events.back().map_or(self.passed_ns, |it| it.0);
        // A late span may need a stack that was described after its start.
        let waiting = events.extract_if(.., |it| !matches!(it, Observed::Stack { .. }));
        self.events.extend(waiting.map(|observed| {
            if let Observed::Event(event) | Observed::Backward(event) = observed {
                latest_ns = event.time_ns();
            }
            (latest_ns, observed)
        }));
        let has_room = self.events.len() + self.spans.len() <= MAX_HELD;
        let until_ns = read_ns - if holds && has_room { HOLD_NS } else { 0 };
        self.passed_ns = self.passed_ns.max(until_ns);
        self.pass_on(if has_room { self.passed_ns } else { i64::MAX }, events);
        self.passed_ns.min(read_ns)
    }

    /// No more will come, so all that has waited is appended.
    pub fn flush(&mut self, events: &mut Vec<Observed>) {
        self.expected_ns = None;
        self.pass_on(i64::MAX, events);
    }

    fn pass_on(&mut self, until_ns: i64, out: &mut Vec<Observed>) {
        loop {
            let span_ns = self.spans.first_key_value().map(|it| it.0.0);
            let is_due = |it: &mut (i64, _)| it.0 < until_ns && span_ns.is_none_or(|ns| it.0 <= ns);
            if let Some((_, event)) = self.events.pop_front_if(is_due) {
                out.push(event);
                continue;
            }
            let Some(entry) = self.spans.first_entry().filter(|it| it.key().0 < until_ns) else {
                return;
            };
            match entry.remove_entry() {
                ((_, Edge::Start(_), number), span) => {
                    span.open(out);
                    self.spans
                        .insert((span.times.end, Edge::End, !number), span);
                }
                ((_, Edge::End, _), span) => span.close(out),
                ((_, Edge::Whole, _), span) => {
                    span.open(out);
                    span.close(out);
                }
            }
        }
    }
}

impl Finished {
    fn open(&self, out: &mut Vec<Observed>) {
        let Self {
            tid,
            token,
            kind,
            name,
            stack,
            ..
        } = *self;
        let time_ns = self.times.start;
        out.push(Observed::Event(HostEvent::Open {
            tid,
            time_ns,
            token,
            kind,
            name,
        }));
        let event = SourceEvent::Called(stack);
        out.extend((stack != NO_STACK).then_some(Observed::Source {
            tid,
            time_ns,
            event,
        }));
    }

    fn close(&self, out: &mut Vec<Observed>) {
        out.push(Observed::Event(HostEvent::Close {
            tid: self.tid,
            time_ns: self.times.end,
            token: self.token,
            ending: Ending::Returned,
        }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: i64 = 1_000_000;

    fn span(token: u64, times: Range<i64>) -> Finished {
        Finished {
            tid: Tid(1),
            token: SpanToken(token),
            kind: SpanKind::Op,
            name: NameId(0),
            times: times.start * MS..times.end * MS,
            stack: NO_STACK,
        }
    }

    /// Tokens, negated at their ends.
    fn tokens(events: &[Observed]) -> Vec<i64> {
        let token = |it: &Observed| match it {
            Observed::Event(HostEvent::Open { token, .. }) => token.0 as i64,
            Observed::Event(HostEvent::Close { token, .. }) => -(token.0 as i64),
            _ => unreachable!(),
        };
        events.iter().map(token).collect()
    }

    #[test]
    fn late_spans_nest_in_and_around_those_that_came_on_time() {
        let (mut merger, mut events) = (Merger::default(), Vec::new());
        let call = span(2, 1010..1050);
        call.open(&mut events);
        call.close(&mut events);
        assert_eq!(merger.merge(1060 * MS, true, &mut events), 810 * MS);
        assert_eq!(events, []);
        for (token, times) in [
            (4, 1020..1025),
            (3, 1020..1030),
            (5, 1030..1040),
            (1, 1000..1070),
        ] {
            merger.add(span(token, times));
        }
        merger.merge(1400 * MS, true, &mut events);
        assert_eq!(tokens(&events), [1, 2, 3, 4, -4, -3, 5, -5, -2, -1]);
    }

    #[test]
    fn a_span_longer_than_the_wait_keeps_its_times_and_its_parent() {
        let (mut merger, mut events, mut all) = (Merger::default(), Vec::new(), Vec::new());
        let call = span(1, 1000..3010);
        call.open(&mut events);
        merger.merge(3000 * MS, true, &mut events);
        all.append(&mut events);
        call.close(&mut events);
        merger.add(span(2, 1010..3000));
        merger.merge(3020 * MS, true, &mut events);
        assert_eq!(merger.merge(3200 * MS, false, &mut events), 3200 * MS);
        all.append(&mut events);
        assert_eq!(tokens(&all), [1, 2, -2, -1]);
        assert!(matches!(all[1], Observed::Event(it) if it.time_ns() == 1010 * MS));
    }
}
