//! What SQL can see, and what it may do.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;

use serde_json::json;
use tracer_query::{Format, Trace};
use tracer_store::{Manifest, Table};

use crate::fixture::{Fixture, export_chrome, op};

#[test]
fn every_table_and_view_of_an_empty_trace_can_be_read() {
    let trace = Fixture::new();
    let names = trace.lines("SHOW TABLES");
    for table in Table::ALL {
        assert!(names.contains(&format!("{},BASE TABLE", table.name())));
    }
    assert!(names.contains(&"op_totals,VIEW".to_owned()));
    for (name, _) in names.iter().filter_map(|line| line.split_once(',')) {
        assert_eq!(trace.json(&format!("SELECT * FROM {name}")), json!([]));
        let columns = trace.lines(&format!("DESCRIBE {name}"));
        assert!(
            columns.iter().any(|c| c.starts_with("rank,Int32")),
            "{name}"
        );
    }
}

#[test]
fn a_filter_on_rank_leaves_other_ranks_unread() {
    let trace = Fixture::new();
    trace.add_to(2, Table::Ops, [op(1, "two", 0, 1)]);
    trace.add_to(10, Table::Ops, [op(2, "ten", 0, 1)]);
    let all = "SELECT rank, name FROM ops ORDER BY rank";
    assert_eq!(trace.lines(all), ["2,two", "10,ten"]);

    let damaged = trace.add_to(3, Table::Ops, [op(3, "three", 0, 1)]);
    fs::write(damaged, "not Parquet at all").unwrap();
    assert_eq!(trace.lines("SELECT name FROM ops WHERE rank = 10"), ["ten"]);
    assert_eq!(trace.lines("SELECT name FROM ops WHERE rank < 3"), ["two"]);
    assert!(trace.error(all).contains("damaged"), "{}", trace.error(all));
}

#[test]
fn a_growing_trace_shows_its_finished_parts() {
    let fixture = Fixture::new();
    Manifest::new(false).write(&fixture.path).unwrap();
    let trace = fixture.open();
    assert!(!trace.is_complete());
    for id in 1..=2 {
        let part = fixture.add(Table::Ops, [op(id, "aten::mm", id, 1)]);
        fs::write(part.with_file_name(".next.tmp"), "half a part").unwrap();
        let mut out = Vec::new();
        let query = "SELECT count(op_name(id)) AS n FROM ops";
        trace.sql(query, Format::Csv, &mut out).unwrap();
        assert_eq!(out, format!("n\n{id}\n").as_bytes());
    }
}

#[test]
fn any_folder_name_works() {
    let names: [&[u8]; 5] = [
        b"a b [1]*?{x}",
        b"100%25 #? it's",
        b"rank=7",
        b"line\nbreak\\",
        b"\xff\xfe.parquet",
    ];
    for name in names {
        let trace = Fixture::named(OsStr::from_bytes(name));
        trace.add(Table::Ops, [op(1, "aten::mm", 0, 1)]);
        let rows = trace.lines("SELECT rank, op_name(id) FROM ops");
        assert_eq!(rows, ["0,aten::mm"], "{name:?}");
    }
}

#[test]
fn nothing_can_be_changed() {
    let trace = Fixture::new();
    trace.add(Table::Ops, [op(1, "aten::mm", 0, 1)]);
    for statement in [
        "COPY ops TO 'copy.csv'",
        "EXPLAIN ANALYZE COPY ops TO 'copy.csv'",
        "INSERT INTO ops SELECT * FROM ops",
        "DELETE FROM ops",
        "UPDATE ops SET name = 'x'",
        "DROP TABLE ops",
        "CREATE TABLE t AS SELECT 1",
        "CREATE VIEW v AS SELECT 1",
        "SELECT 1 INTO t",
        "CREATE EXTERNAL TABLE t STORED AS JSON LOCATION 'manifest.json'",
        "SET datafusion.execution.batch_size = 1",
    ] {
        let error = trace.error(statement);
        assert!(error.contains("read-only"), "{statement}: {error}");
    }
    assert_eq!(fs::read_dir(&trace.path).unwrap().count(), 2);
    assert_eq!(trace.lines("SELECT name FROM ops"), ["aten::mm"]);
}

#[test]
fn mistakes_are_explained() {
    let trace = Fixture::new();
    for (query, words) in [
        ("SELEC 1", "not valid SQL"),
        (
            "SELECT * FROM kernel",
            "'kernel' not found; \"SHOW TABLES\"",
        ),
        ("SELECT nme FROM ops", "ops.name"),
        ("SELECT 1; SELECT 2", "one statement"),
        ("", "one statement"),
        ("SELECT 1 / 0", "Divide by zero"),
    ] {
        let error = trace.error(query);
        assert!(error.contains(words), "{query}: {error}");
    }
    let error = Trace::open(&trace.path.join("missing")).unwrap_err();
    assert!(error.to_string().contains("is not a trace"), "{error}");
}

#[test]
fn a_closed_pipe_is_reported_as_such() {
    let fixture = Fixture::new();
    fixture.add(Table::Ops, (1..3000).map(|id| op(id, "aten::mm", id, 1)));
    let trace = fixture.open();
    let (reader, mut pipe) = io::pipe().unwrap();
    drop(reader);
    let mut errors = vec![export_chrome(&trace, &mut pipe).unwrap_err()];
    for format in [Format::Table, Format::Csv, Format::Json] {
        for query in ["SELECT 1", "SELECT * FROM ops"] {
            errors.push(trace.sql(query, format, &mut pipe).unwrap_err());
        }
    }
    for error in errors {
        let kind = error.downcast_ref().map(io::Error::kind);
        assert_eq!(kind, Some(ErrorKind::BrokenPipe), "{error}");
    }
}
