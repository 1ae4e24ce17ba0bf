//! The rows of `counters`.

use anyhow::Result;
use arrow::array::Array;
use tracer_query::parts::{Placement, known};
use tracer_store::Table;

use crate::plan::RankPlan;
use crate::timeline::Timeline;

pub(crate) struct Reading<'a> {
    pub(crate) name: &'a str,
    /// `None` for the host.
    pub(crate) device: Option<i64>,
    pub(crate) time_ns: i64,
    pub(crate) value: f64,
}

/// Hands over the selected readings from `first_ns` on. Each counter's come in order of time.
pub(crate) fn read(
    timeline: &Timeline,
    plan: &RankPlan,
    first_ns: i64,
    mut take: impl FnMut(&Reading<'_>) -> Result<()>,
) -> Result<()> {
    let is_rank = |rank| rank == plan.rank;
    for group in
        timeline
            .clocks
            .row_groups(&timeline.trace, &[Table::Counters], "time_ns", is_rank)?
    {
        let columns = group.read(&["name", "device", "time_ns", "value"])?;
        let (names, values) = (columns.text("name"), columns.floats("value"));
        let (devices, times) = (columns.integers("device"), columns.integers("time_ns"));
        for row in (0..columns.len()).filter(|&row| values.is_valid(row)) {
            let (time_ns, value) = (times.value(row), values.value(row));
            let is_kept = plan
                .filter
                .keeps(&Placement::at(Table::Counters, None, time_ns));
            if is_kept && time_ns >= first_ns && value.is_finite() {
                take(&Reading {
                    name: names.get(row),
                    device: known(&devices, row),
                    time_ns,
                    value,
                })?;
            }
        }
    }
    Ok(())
}
