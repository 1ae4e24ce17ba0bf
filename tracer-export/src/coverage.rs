//! Narrows the times that a file claims to cover to its selection. Otherwise whoever imports it
//! would take all that was left out for idle time.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use serde_json::Value;
use tracer_query::parts::{Placement, known};
use tracer_store::{Source, Table};

use crate::plan::{Plan, RankPlan};
use crate::ranges::Ranges;
use crate::window::Window;

/// Changes `processes` and `sources` in `metadata`.
pub(crate) fn narrow(metadata: &mut Value, plan: &Plan) -> Result<()> {
    let mut covered = BTreeMap::new();
    for rank in &plan.ranks {
        if let Some(host) = rank.filter.covered() {
            let device = host.ranges().iter().map(|times| on_device(times, rank));
            let device = device.collect::<Result<Ranges>>()?;
            covered.insert(Some(i64::from(rank.rank)), (host, device));
        }
    }
    for table in ["processes", "sources"] {
        let rows = metadata[table].as_array().into_iter().flatten();
        let rows = rows.flat_map(|row| match covered.get(&row["rank"].as_i64()) {
            None => vec![row.clone()],
            Some((host, _)) if table == "processes" => {
                within(row, &host.hull().unwrap_or_default().into())
            }
            Some((_, device)) if row["source"] == Source::Cupti.name() => within(row, device),
            Some((host, _)) => within(row, host),
        });
        metadata[table] = rows.collect();
    }
    Ok(())
}

/// A copy of `row` for each part of its time that lies in `times`, or one without a time.
fn within(row: &Value, times: &Ranges) -> Vec<Value> {
    let with = |start_ns: Option<i64>, end_ns: Option<i64>| {
        let mut row = row.clone();
        (row["start_ns"], row["end_ns"]) = (start_ns.into(), end_ns.into());
        row
    };
    let [start_ns, end_ns] =
        ["start_ns", "end_ns"].map(|key| row[key].as_i64().unwrap_or(i64::MAX));
    let parts = times.and(&(start_ns..end_ns).into());
    if parts.ranges().is_empty() {
        return vec![with(None, None)];
    }
    let part = |it: &Range<i64>| with(Some(it.start), (it.end < i64::MAX).then_some(it.end));
    parts.ranges().iter().map(part).collect()
}

/// The device trails the host: this is from when it had run earlier work to when it had run the
/// work of `host`.
fn on_device(host: &Range<i64>, plan: &RankPlan) -> Result<Range<i64>> {
    const COLUMNS: [&str; 3] = ["start_ns", "dur_ns", "call_id"];
    let window = Window::of_times(host.clone().into(), &plan.groups)?;
    let (mut own_start_ns, mut end_ns, mut earlier_end_ns) = (i64::MAX, host.end, host.start);
    let mut groups: Vec<_> = plan.groups.iter().collect();
    groups.retain(|group| matches!(group.table, Table::Kernels | Table::Copies));
    // The first pass finds its own work, and the second what ran before that.
    for is_first_pass in [true, false] {
        for group in &groups {
            if !is_first_pass && *group.keys.start() >= own_start_ns.min(end_ns) {
                continue;
            }
            let columns = group.read(&COLUMNS)?;
            let [starts, durations, call_ids] = COLUMNS.map(|name| columns.integers(name));
            for index in 0..columns.len() {
                let row = Placement {
                    table: group.table,
                    step: None,
                    call_id: known(&call_ids, index),
                    start_ns: starts.value(index),
                    end_ns: starts.value(index).saturating_add(durations.value(index)),
                };
                if window.keeps(&row) {
                    own_start_ns = own_start_ns.min(row.start_ns);
                    end_ns = end_ns.max(row.end_ns);
                } else if !is_first_pass && row.start_ns < own_start_ns.min(end_ns) {
                    earlier_end_ns = earlier_end_ns.max(row.end_ns);
                }
            }
        }
    }
    Ok(earlier_end_ns.min(own_start_ns.max(host.start))..end_ns)
}
