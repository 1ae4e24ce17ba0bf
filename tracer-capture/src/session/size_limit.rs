//! Ends a capture before its trace outgrows `--max-size`, or takes the disk that the job may need.

use std::sync::atomic::{AtomicU64, Ordering};

use tracer_store::Source;

use crate::options::Options;
use crate::source_log::SourceLog;

/// What all the ranks of this systrace need of the disk: their parts, and twice the rows that are
/// still in memory, as those will also lessen what is free.
static NEEDED_BYTES: AtomicU64 = AtomicU64::new(0);

/// One rank's.
#[derive(Default)]
pub struct SizeLimit {
    counted_bytes: u64,
}

impl SizeLimit {
    pub fn is_reached(&mut self, options: &Options, log: &mut SourceLog) -> bool {
        let progress = log.recorder.progress();
        let bytes = progress.bytes + progress.pending_bytes;
        let own = bytes + progress.pending_bytes;
        // A rank's need also shrinks.
        let growth = own.wrapping_sub(std::mem::replace(&mut self.counted_bytes, own));
        let needed = (NEEDED_BYTES.fetch_add(growth, Ordering::Relaxed)).wrapping_add(growth);

        let note = if options.keep.is_none() && bytes >= options.max_bytes {
            "the capture ended when the trace reached --max-size: raise that, or keep only the \
             latest part with --keep"
        } else if log.recorder.free_bytes().is_some_and(|it| it < needed) {
            "the capture ended when the trace had taken half of its disk's free space, which the \
             job may need: free some, or record to another disk"
        } else {
            return false;
        };
        log.warn(Source::Ops, note);
        true
    }
}
