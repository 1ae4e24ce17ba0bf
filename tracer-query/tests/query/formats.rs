//! How rows are written.

use serde_json::json;
use tracer_query::{Format, printable};
use tracer_store::Table;

use crate::fixture::{Fixture, op};

fn trace_of_names(names: &[&str]) -> Fixture {
    let trace = Fixture::new();
    let ops = names.iter().zip(1..).map(|(name, id)| op(id, name, 0, 1));
    trace.add(Table::Ops, ops);
    trace
}

#[test]
fn json_is_exact_and_always_parses() {
    let name = "\"quoted\" \\ \n \0 é 😀";
    let rows = trace_of_names(&[name]).json(
        "SELECT name, 9223372036854775807 AS big, step, NULL AS nothing,
                CAST('NaN' AS DOUBLE) AS nan, -1.0 / 0.0 AS infinite, 0.5 AS half
         FROM ops",
    );
    let row = json!({"name": name, "big": i64::MAX, "step": null, "nothing": null,
                     "nan": null, "infinite": null, "half": 0.5});
    assert_eq!(rows, json!([row]));
}

#[test]
fn json_keeps_columns_that_share_a_name() {
    let rows = trace_of_names(&["x", "y"])
        .json("SELECT a.name, b.name, a.id FROM ops a JOIN ops b ON a.id + 1 = b.id");
    assert_eq!(rows, json!([{"a.name": "x", "b.name": "y", "id": 1}]));
}

#[test]
fn csv_text_stays_text() {
    let names = ["=1+1", " @x", "+1", "-a", "\tb", "-5", "a,\"b\"\nc", ""];
    let query = r#"SELECT name AS "=name", -id AS n, step FROM ops ORDER BY id"#;
    assert_eq!(
        trace_of_names(&names).print(query, Format::Csv),
        "'=name,n,step\n'=1+1,-1,\n' @x,-2,\n'+1,-3,\n'-a,-4,\n'\tb,-5,\n-5,-6,\n\
         \"a,\"\"b\"\"\nc\",-7,\n\"\",-8,\n"
    );
}

#[test]
fn a_table_is_aligned_and_cannot_drive_the_terminal() {
    let trace = trace_of_names(&["\x1b[2J\n", "宽字"]);
    let query = "SELECT name, id * id * id * 5 AS n, step FROM ops ORDER BY id";
    assert_eq!(
        trace
            .print(query, Format::Table)
            .lines()
            .collect::<Vec<_>>(),
        [
            r"name          n  step",
            r"-----------  --  ----",
            r"\u{1b}[2J\n   5  NULL",
            r"宽字         40  NULL",
        ]
    );
}

#[test]
fn a_long_table_repeats_its_header_only_to_widen() {
    let query = "SELECT value % 10 AS a, value / 25000 * 100 AS b FROM range(50000) ORDER BY value";
    let table = Fixture::new().print(query, Format::Table);
    let headers: Vec<_> = table.lines().filter(|l| l.starts_with('a')).collect();
    assert_eq!(headers, ["a  b", "a    b"]);
    assert_eq!(table.lines().count(), 50_000 + 5);
}

#[test]
fn an_empty_result_keeps_its_shape() {
    let printed = [Format::Table, Format::Csv, Format::Json]
        .map(|format| Fixture::new().print("SELECT id, name FROM ops", format));
    assert_eq!(printed, ["id  name\n--  ----\n", "id,name\n", "[]\n"]);
}

#[test]
fn a_plan_keeps_its_lines() {
    let plan = Fixture::new().print("EXPLAIN SELECT * FROM op_totals", Format::Table);
    assert!(plan.lines().count() > 10 && !plan.contains(r"\n"), "{plan}");
}

#[test]
fn printable_escapes_only_what_a_terminal_acts_on() {
    assert_eq!(printable("é \\ \"字\""), "é \\ \"字\"");
    assert_eq!(printable("\r\u{9b}\u{202e}"), r"\r\u{9b}\u{202e}");
}
