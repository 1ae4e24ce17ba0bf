//! Matches the ends of `record_function` ranges to their starts. Ranges are heap objects that may
//! end in any order and on any thread, so they are known by address.

use std::collections::BTreeMap;

use tracer_store::event::{Ending, HostEvent, NameId, SpanKind, SpanToken, Tid};

use super::frames::Sink;

/// A range's `RecordFunction` follows a small header in the object that Python holds.
const MAX_HEADER_BYTES: u64 = 64;
/// More open ranges than this are ranges that never end.
const MAX_OPEN: usize = 16 << 10;

#[derive(Default)]
pub struct Ranges(BTreeMap<u64, (Tid, SpanToken)>);

impl Ranges {
    pub fn open(
        &mut self,
        object: u64,
        token: SpanToken,
        name: NameId,
        (tid, time_ns): (Tid, i64),
        sink: &mut impl Sink,
    ) {
        if self.0.len() >= MAX_OPEN {
            self.abandon(time_ns, sink);
        }
        if let Some(freed) = self.0.insert(object, (tid, token)) {
            sink.event(close(freed, time_ns, Ending::Lost));
        }
        let kind = SpanKind::Annotation;
        sink.event(HostEvent::Open {
            tid,
            time_ns,
            token,
            kind,
            name,
        });
    }

    /// An unknown range began before the window, or has ended once already.
    pub fn end(&mut self, record: u64, time_ns: i64, sink: &mut impl Sink) {
        let mut candidates = self
            .0
            .range(record.saturating_sub(MAX_HEADER_BYTES)..=record);
        if let Some((&object, &range)) = candidates.next_back() {
            self.0.remove(&object);
            sink.event(close(range, time_ns, Ending::Returned));
        }
    }

    pub fn abandon(&mut self, time_ns: i64, sink: &mut impl Sink) {
        for range in std::mem::take(&mut self.0).into_values() {
            sink.event(close(range, time_ns, Ending::Lost));
        }
    }
}

fn close((tid, token): (Tid, SpanToken), time_ns: i64, ending: Ending) -> HostEvent {
    HostEvent::Close {
        tid,
        time_ns,
        token,
        ending,
    }
}
