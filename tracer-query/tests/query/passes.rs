//! When a pass runs, and on which ranks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, mpsc};
use std::time::Duration;
use std::{fs, io};

use tracer_query::Format;
use tracer_store::Table;

use crate::fixture::{Fixture, call, kernel, op, step};

/// Ranks 0 and 1 are whole, and nothing of rank 2 can be read.
fn with_a_damaged_rank() -> Fixture {
    let trace = Fixture::new();
    for rank in 0..3 {
        let id = 10 * i64::from(rank);
        for part in [
            trace.add_to(rank, Table::Steps, [step(0, 0, 100)]),
            trace.add_to(rank, Table::Ops, [op(id + 1, "aten::mm", 0, 10)]),
            trace.add_to(rank, Table::RuntimeCalls, [call(id + 2, "launch", 1, 2)]),
            trace.add_to(rank, Table::Kernels, [kernel(id + 3, "k", 5, 20)]),
        ] {
            if rank == 2 {
                fs::write(part, "cut short").unwrap();
            }
        }
    }
    trace
}

#[test]
fn a_filter_on_rank_reaches_a_pass_through_its_views() {
    let trace = with_a_damaged_rank();
    for view in [
        "operators",
        "kernel_stats",
        "step_times",
        "step_breakdown",
        "device_breakdown",
        "host_breakdown",
        "gpu_idle",
        "idle_causes",
        "busy_intervals",
    ] {
        let query = format!("SELECT DISTINCT rank FROM {view}");
        let error = trace.error(&query);
        assert!(error.contains("cannot read"), "{view}: {error}");
        for filter in ["rank = 1", "rank BETWEEN 1 AND 1.5", "rank % 2 = 1"] {
            assert_eq!(
                trace.lines(&format!("{query} WHERE {filter}")),
                ["1"],
                "{view}"
            );
        }
    }
}

#[test]
fn a_later_query_gets_the_ranks_that_an_earlier_one_left_out() {
    let trace = with_a_damaged_rank();
    let (mut session, mut out) = (trace.open().session().unwrap(), Vec::new());
    for filter in ["rank = 1", "rank < 2", "rank = 0"] {
        let query = format!("SELECT rank FROM operators WHERE {filter} ORDER BY rank");
        session
            .run(&query, Format::Csv, &mut out, || false)
            .unwrap();
    }
    assert_eq!(out, b"rank\n1\nrank\n0\n1\nrank\n0\n");
}

#[test]
fn planning_runs_no_pass() {
    let plan = with_a_damaged_rank().print("EXPLAIN SELECT * FROM operators", Format::Csv);
    assert!(plan.contains("op_groups"), "{plan}");
}

#[test]
fn a_cancelled_query_ends_during_its_pass_and_the_pass_stops() {
    static IS_IN_PASS: AtomicBool = AtomicBool::new(false);
    let fixture = Fixture::new();
    fixture.add(Table::Ops, [op(1, "aten::mm", 0, 10)]);
    let ((release, released), (note, fetched)) = (mpsc::channel::<()>(), mpsc::channel());
    let released = Mutex::new(released);
    // This holds the pass up at the first table that it lists.
    let trace = fixture.open().fetching(move |table| {
        note.send(table)?;
        IS_IN_PASS.store(true, Ordering::SeqCst);
        _ = released
            .lock()
            .unwrap()
            .recv_timeout(Duration::from_secs(30));
        Ok(())
    });
    let mut session = trace.session().unwrap();
    let is_cancelled = || IS_IN_PASS.load(Ordering::SeqCst);
    let query = "SELECT * FROM operators";
    let ended = session.run(query, Format::Csv, &mut io::sink(), is_cancelled);
    assert!(ended.unwrap_err().to_string().contains("cancelled"));

    drop((session, trace, release));
    // The channel closes when the pass's thread has ended.
    assert_eq!(Vec::from_iter(fetched), [Table::Ops]);
}
