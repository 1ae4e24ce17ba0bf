//! Reading a trace whose capture adds, replaces and drops parts meanwhile.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, io, thread};

use serde_json::json;
use tracer_query::Format;
use tracer_report::{Report, Summary};
use tracer_store::{Folder, Registration, Table};

use crate::fixture::{EPOCH, Fixture, export_chrome, op};

fn growing() -> Fixture {
    let trace = Fixture::new();
    Registration::enter(Folder::open(&trace.path).unwrap().into(), "host".into()).unwrap();
    trace
}

#[test]
fn a_statement_sees_the_parts_as_they_were_when_it_began() {
    let trace = growing();
    let dropped = trace.add(Table::Ops, [op(1, "dropped", 0, 1)]);
    let source = |name: &str| [json!({"source": name, "start_ns": EPOCH})];
    let replaced = trace.add(Table::Sources, source("replaced"));
    let mut session = trace.open().session().unwrap();
    fs::remove_file(dropped).unwrap();
    fs::rename(trace.add(Table::Sources, source("in its place")), replaced).unwrap();
    trace.add(Table::Ops, [op(2, "later", 5, 1)]);

    let query = "SELECT ops.name, source, op_totals.name AS summed FROM ops, sources, op_totals";
    for expected in ["dropped,replaced,dropped", "later,in its place,later"] {
        let mut out = Vec::new();
        session.run(query, Format::Csv, &mut out, || false).unwrap();
        let rows = String::from_utf8(out).unwrap();
        assert_eq!(rows.lines().skip(1).collect::<Vec<_>>(), [expected]);
    }
}

#[test]
fn no_command_fails_while_parts_come_and_go() {
    let (trace, staging) = (growing(), Fixture::new());
    let folder = trace
        .add(Table::Ops, [op(1, "kept", 0, 1)])
        .with_file_name("");
    let is_over = AtomicBool::new(false);
    let outcome = thread::scope(|scope| {
        scope.spawn(|| {
            let name = |id: i64| folder.join(format!("part-{id}.parquet"));
            for id in (2..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                let part = staging.add(Table::Ops, [op(id, "passing", id, 1)]);
                fs::rename(part, name(id)).unwrap();
                let _ = fs::remove_file(name(id - 3));
                thread::sleep(Duration::from_millis(1));
            }
        });
        let outcome = (0..3).try_for_each(|_| {
            let open = trace.open();
            Report::of(&open)?;
            Summary::of(&open)?;
            export_chrome(&open, &mut io::sink())?;
            open.sql("SELECT * FROM ops, op_totals", Format::Csv, &mut io::sink())
        });
        is_over.store(true, Ordering::Relaxed);
        outcome
    });
    outcome.unwrap();
}
