//! Counts of what a trace lacks.

use std::collections::BTreeMap;

/// A `source` and a `reason` of the `losses` table.
pub type Loss = (&'static str, &'static str);

/// A span's end was not seen.
pub const SPAN_END: Loss = ("ops", "span end not seen");
/// A span was given up because too many were open.
pub const SPAN_EVICTED: Loss = ("ops", "too many open spans");
/// A host event's time is zero or absurd.
pub const INVALID_HOST_TIME: Loss = ("ops", "invalid time");
/// The probes saw a launch that CUPTI should have reported and did not.
pub const LAUNCH_UNREPORTED: Loss = ("cupti", "launch not reported");
/// An API record came after its call had been written without it.
pub const RECORD_LATE: Loss = ("cupti", "record too late");
/// A record's times are zero, reversed or absurd.
pub const INVALID_TIME: Loss = ("cupti", "invalid time");
pub const KERNEL_WITHOUT_CALL: Loss = ("cupti", "kernel without call");
pub const COPY_WITHOUT_CALL: Loss = ("cupti", "copy without call");
/// A call that only CUPTI saw came after its thread's spans had been forgotten.
pub const OP_FORGOTTEN: Loss = ("join", "op of call forgotten");
/// An event was dropped because its queue was full.
pub const QUEUE_FULL: Loss = ("join", "queue full");
/// An event was dropped because too many threads were active.
pub const TOO_MANY_THREADS: Loss = ("join", "too many threads");
/// An op was stored without its shapes, because too many distinct ones were waiting.
pub const SHAPES_DROPPED: Loss = ("join", "too many shapes");
/// A name was stored as its pattern, or not at all.
pub const NAME_REPLACED: Loss = ("join", "too many names");

/// Counts by source and reason. None is zero.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Losses(BTreeMap<Loss, u64>);

impl Losses {
    pub fn add(&mut self, loss: Loss, count: u64) {
        if count > 0 {
            let total = self.0.entry(loss).or_default();
            *total = total.saturating_add(count);
        }
    }

    pub fn get(&self, loss: Loss) -> u64 {
        self.0.get(&loss).copied().unwrap_or(0)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Loss, u64)> {
        self.0.iter().map(|(&loss, &count)| (loss, count))
    }
}
