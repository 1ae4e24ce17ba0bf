//! The rows that no viewer shows. A Chrome export lists them, so that an import gets them back.

use anyhow::Result;
use arrow::array::Array;
use arrow::datatypes::DataType;
use serde_json::{Map, Value, json};
use tracer_query::parts::{self, Columns, Placement, known};
use tracer_store::Table;

use crate::plan::Plan;
use crate::timeline::Timeline;

/// Each with the column that has its time.
const TABLES: [(Table, &str); 9] = [
    (Table::Steps, "start_ns"),
    (Table::Collectives, "start_ns"),
    (Table::ThreadStates, "start_ns"),
    (Table::Stalls, "start_ns"),
    (Table::Sites, "time_ns"),
    (Table::Stays, "start_ns"),
    (Table::Samples, "time_ns"),
    (Table::Counters, "time_ns"),
    (Table::Inflation, "time_ns"),
];
/// Readers hold a whole batch at once.
const BATCH_ROWS: usize = 256;

/// Hands over the selected rows, some of one rank and table at a time.
pub(crate) fn read(
    timeline: &Timeline,
    plan: &Plan,
    mut take: impl FnMut(Value) -> Result<()>,
) -> Result<()> {
    let place = |rank| plan.ranks.binary_search_by_key(&rank, |it| it.rank).ok();
    for (table, time) in TABLES {
        let schema = table.schema();
        let names: Vec<_> = schema
            .fields()
            .iter()
            .map(|it| it.name().as_str())
            .collect();
        let is_wanted = |rank| place(rank).is_some();
        let groups = (timeline.clocks).row_groups(&timeline.trace, &[table], time, is_wanted)?;
        for (rank, groups) in parts::by_rank(groups) {
            let filter = &plan.ranks[place(rank).unwrap_or(0)].filter;
            for group in groups {
                let columns = group.read(&names)?;
                let placement = placement(&columns, time);
                let is_kept = |&row: &usize| placement(row).is_none_or(|it| filter.keeps(&it));
                let kept: Vec<_> = (0..columns.len()).filter(is_kept).collect();
                for rows in kept.chunks(BATCH_ROWS) {
                    let rows = objects(&columns, rows);
                    take(json!({"table": table.name(), "rank": rank, "rows": rows}))?;
                }
            }
        }
    }
    Ok(())
}

/// What a selection asks about a row, if it has a time.
fn placement(columns: &Columns, time: &str) -> impl Fn(usize) -> Option<Placement> + use<> {
    let [times, durations, steps, calls] =
        [time, "dur_ns", "step", "call_id"].map(|name| columns.integers(name));
    let table = columns.table;
    move |row| {
        let start_ns = known(&times, row)?;
        Some(Placement {
            call_id: known(&calls, row),
            end_ns: start_ns.saturating_add(known(&durations, row).unwrap_or(0)),
            ..Placement::at(table, known(&steps, row), start_ns)
        })
    }
}

/// Without NULLs.
fn objects(columns: &Columns, rows: &[usize]) -> Vec<Map<String, Value>> {
    let mut objects = vec![Map::new(); rows.len()];
    let schema = columns.table.schema();
    for field in schema.fields() {
        let name = field.name();
        let value: Box<dyn Fn(usize) -> Option<Value>> = match field.data_type() {
            DataType::Utf8 => {
                let texts = columns.text(name);
                Box::new(move |row| texts.has(row).then(|| texts.get(row).into()))
            }
            DataType::Float64 => {
                let reals = columns.floats(name);
                Box::new(move |row| reals.is_valid(row).then(|| reals.value(row).into()))
            }
            _ => {
                let integers = columns.integers(name);
                Box::new(move |row| known(&integers, row).map(Value::from))
            }
        };
        for (object, &row) in objects.iter_mut().zip(rows) {
            object.extend(value(row).map(|it| (name.clone(), it)));
        }
    }
    objects
}
