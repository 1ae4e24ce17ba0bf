//! Finds out for how long a device went on with work that was launched before it was watched.
//!
//! That work has no rows, and in a GPU-bound job can last for seconds. It would pass for idle time.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tracer_store::event::Execution;

/// Work that starts later than this after its launch stood behind other work.
const QUEUED_NS: i64 = 1_000_000;
const MAX_STREAMS: usize = 1024;

/// A stream's work within one interval of CUPTI.
#[derive(Clone)]
struct Stream {
    pieces: u64,
    /// Of the piece that started first.
    launched_ns: i64,
    started_ns: i64,
}

/// By the start of each interval, and then by device and stream.
#[derive(Clone, Default)]
pub struct Backlogs(BTreeMap<i64, FxHashMap<(u32, u32), Stream>>);

impl Backlogs {
    /// Notes work that is kept, and was launched in the interval that began at `since_ns`.
    pub fn note(&mut self, since_ns: i64, launched_ns: i64, work: &Execution) {
        let streams = self.0.entry(since_ns).or_default();
        let first = Stream {
            pieces: 1,
            launched_ns,
            started_ns: work.start_ns,
        };
        match streams.get_mut(&(work.device, work.stream)) {
            Some(known) if known.started_ns <= first.started_ns => known.pieces += 1,
            Some(known) => {
                *known = Stream {
                    pieces: known.pieces + 1,
                    ..first
                }
            }
            None => {
                if streams.len() < MAX_STREAMS {
                    streams.insert((work.device, work.stream), first);
                }
            }
        }
    }

    /// For each interval that began behind a queue, its start and when the queue had drained. The
    /// busiest stream tells, as a side stream may be empty, or may wait for that one.
    pub fn drained(&self) -> impl Iterator<Item = (i64, i64)> {
        self.0.iter().filter_map(|(&since_ns, streams)| {
            let busiest = streams.values().max_by_key(|it| it.pieces)?;
            let was_queued = busiest.started_ns - busiest.launched_ns > QUEUED_NS;
            was_queued.then_some((since_ns, busiest.started_ns))
        })
    }
}
