//! Pairs each call with the device work that it launched, as both stream past in order of start.

use std::io;

use crate::recent::Recent;
use crate::slices::Slice;
use crate::writer::Track;

/// A slice at one end of an arrow.
#[derive(Clone, Copy)]
pub(super) struct End {
    pub(super) track: Track,
    pub(super) start_ns: i64,
    end_ns: i64,
}

impl End {
    pub(super) fn new(track: Track, slice: &Slice<'_>) -> Self {
        Self {
            track,
            start_ns: slice.start_ns,
            end_ns: slice.end_ns.unwrap_or(i64::MAX),
        }
    }

    /// When an arrow from `call` reaches this work. The device's clock may put the work first,
    /// and no viewer draws an arrow back in time, so `None` if all of the work precedes the call.
    pub(super) fn arrival_from(&self, call: &End) -> Option<i64> {
        let arrival_ns = self.start_ns.max(call.start_ns);
        (arrival_ns == self.start_ns || arrival_ns < self.end_ns).then_some(arrival_ns)
    }
}

#[derive(Default)]
pub(super) struct Arrows {
    /// A call stays after its first kernel, since a graph launch has many.
    calls: Recent<End>,
    early_work: Recent<Vec<End>>,
}

impl Arrows {
    /// `draw` is given the call and the work of each pair that this completes.
    pub(super) fn call(
        &mut self,
        call_id: i64,
        call: End,
        mut draw: impl FnMut(End, End) -> io::Result<()>,
    ) -> io::Result<()> {
        self.calls.insert(call_id, call);
        let early = self.early_work.remove(call_id).unwrap_or_default();
        early.into_iter().try_for_each(|work| draw(call, work))
    }

    pub(super) fn work(
        &mut self,
        call_id: i64,
        work: End,
        mut draw: impl FnMut(End, End) -> io::Result<()>,
    ) -> io::Result<()> {
        if let Some(&call) = self.calls.get(call_id) {
            return draw(call, work);
        }
        let mut early = self.early_work.remove(call_id).unwrap_or_default();
        early.push(work);
        self.early_work.insert(call_id, early);
        Ok(())
    }
}
