//! Ends a capture before its trace outgrows `--max-size`, or takes the disk that the job may need.

use std::sync::atomic::{AtomicU64, Ordering};

use tracer_store::Source;

use super::ledger::Ledger;
use super::options::Options;

/// What all the ranks of this systrace have stored.
static STORED_BYTES: AtomicU64 = AtomicU64::new(0);

/// One rank's.
#[derive(Default)]
pub struct Room {
    counted_bytes: u64,
}

impl Room {
    pub fn is_used_up(&mut self, options: &Options, ledger: &mut Ledger) -> bool {
        let progress = ledger.recorder.progress();
        // With `--keep`, a rank also shrinks.
        let growth = progress.bytes.wrapping_sub(self.counted_bytes);
        let stored = STORED_BYTES.fetch_add(growth, Ordering::Relaxed);
        self.counted_bytes = progress.bytes;

        let bytes = progress.bytes + progress.pending_bytes;
        let note = if options.keep.is_none() && bytes >= options.max_bytes {
            "the capture ended when the trace reached --max-size: raise that, or keep only the \
             latest part with --keep"
        } else if ledger.recorder.free_bytes().is_some_and(|it| it < stored) {
            "the capture ended when the trace had taken half of its disk's free space, which the \
             job may need: free some, or record to another disk"
        } else {
            return false;
        };
        ledger.warn(Source::Ops, note);
        true
    }
}
