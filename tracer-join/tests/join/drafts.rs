//! Rows and losses that the join still holds when a capture is killed, or ends well.

use std::path::{Path, PathBuf};

use tempfile::TempDir;
use tracer_join::Recorder;
use tracer_store::event::*;
use tracer_store::{Table, held};

use crate::files::{begun, lines};
use crate::job::{MS, START_NS};

const UNREPORTED: [&str; 1] = ["cupti|launch not reported|1"];

/// A capture that has waited for CUPTI's record of a launch through several writes.
fn waiting() -> (Recorder, PathBuf, TempDir) {
    let (mut recorder, trace, scratch) = begun();
    let name = recorder.names().intern("cudaLaunchKernel");
    recorder.host(HostEvent::Call {
        tid: Tid(42),
        time_ns: START_NS + 100 * MS,
        class: CallClass::Launch,
        name,
    });
    for tick in 2..100 {
        recorder.advance(START_NS + tick * 100 * MS).unwrap();
    }
    (recorder, trace, scratch)
}

fn calls_and_losses(trace: &Path) -> (usize, Vec<String>) {
    held::recover(trace).unwrap();
    let calls = lines(trace, Table::RuntimeCalls);
    (calls.len(), lines(trace, Table::Losses))
}

#[test]
fn a_killed_capture_counts_what_its_held_rows_lack() {
    let (recorder, trace, _scratch) = waiting();
    drop(recorder);
    for _reader in 0..2 {
        let (calls, losses) = calls_and_losses(&trace);
        assert_eq!(calls, 1);
        assert_eq!(losses, UNREPORTED);
    }
}

#[test]
fn a_capture_that_ends_well_counts_a_drafted_loss_once() {
    let (recorder, trace, _scratch) = waiting();
    assert_eq!(calls_and_losses(&trace), (0, vec![]));
    assert_eq!(recorder.finish().unwrap().lost, 1);
    let (calls, losses) = calls_and_losses(&trace);
    assert_eq!(calls, 1);
    assert_eq!(losses, UNREPORTED);
}
