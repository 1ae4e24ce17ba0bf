//! What `--steps` or `--durations` keeps of one rank: which rows, and so which row groups.

use std::ops::Range;

use anyhow::Result;
use arrow::array::Array;
use arrow::compute::max;
use tracer_query::parts::{Placement, RowGroup};
use tracer_store::Table;

use crate::ranges::Ranges;
use crate::timeline::Step;

pub(crate) struct Window {
    /// Set if the window was given as steps.
    steps: Option<Ranges>,
    /// On the host.
    times: Ranges,
    /// When the unfinished last step starts, if that is wanted.
    tail_ns: Option<i64>,
    /// The ids of the calls that start within `times`.
    calls: Ranges,
    /// Host slices end here at the latest, so that a viewer opens on the selection.
    pub(crate) bounds: Range<i64>,
}

impl Window {
    pub(crate) fn of_steps(wanted: Ranges, steps: &[Step], groups: &[RowGroup]) -> Result<Self> {
        // An imported trace has gaps between its steps, which belong to a range around them.
        let times = wanted.ranges().iter().filter_map(|range| {
            let kept = steps.iter().filter(|step| range.contains(&step.number));
            Ranges::from_iter(kept.map(|step| step.time.clone())).hull()
        });
        let mut window = Self::of_times(times.collect(), groups)?;
        // Steps that have rows but no times: the unfinished last, and those that `--keep` dropped.
        let numbers = steps.iter().map(|step| step.number);
        if numbers
            .min()
            .is_some_and(|first| wanted.meets(0, first.saturating_sub(1)))
        {
            window.bounds.start = 0;
        }
        if let Some(last) = steps.iter().max_by_key(|step| step.number)
            && let Some(beyond) = wanted.run_from(last.number.saturating_add(1))
        {
            window.bounds.end = i64::MAX;
            window.tail_ns = (beyond.start - 1 == last.number).then_some(last.time.end);
        }
        window.steps = Some(wanted);
        Ok(window)
    }

    pub(crate) fn of_times(times: Ranges, groups: &[RowGroup]) -> Result<Self> {
        let mut calls = Vec::new();
        for group in groups.iter().filter(|it| it.table == Table::RuntimeCalls) {
            if times.meets(*group.keys.start(), *group.keys.end()) {
                let columns = group.read(&["id", "start_ns"])?;
                let (ids, starts) = (columns.integers("id"), columns.integers("start_ns"));
                let rows = (0..columns.len()).filter(|&row| times.contains(starts.value(row)));
                let ids: Ranges = rows.map(|row| ids.value(row)).collect();
                calls.extend_from_slice(ids.ranges());
            }
        }
        let bounds = times.hull().map_or(0..i64::MAX, |hull| {
            let margin = hull.end - hull.start;
            hull.start.saturating_sub(margin)..hull.end.saturating_add(margin)
        });
        Ok(Self {
            steps: None,
            times,
            tail_ns: None,
            calls: calls.into_iter().collect(),
            bounds,
        })
    }

    /// The times on the host of which it keeps every row.
    pub(crate) fn covered(&self) -> Ranges {
        let tail = self.tail_ns.map(|start_ns| start_ns..i64::MAX);
        self.times.ranges().iter().cloned().chain(tail).collect()
    }

    pub(crate) fn keeps(&self, row: &Placement) -> bool {
        let by_step = self.steps.as_ref().zip(row.step);
        let by_step = by_step.map(|(steps, step)| steps.contains(step));
        let by_call = || Some(self.calls.contains(row.call_id?));
        let by_time = || (self.times).meets(row.start_ns, row.start_ns.max(row.end_ns - 1));
        match row.table {
            // A span of an earlier step may reach into this one.
            Table::Ops | Table::RuntimeCalls => by_step == Some(true) || by_time(),
            _ => by_step.or_else(by_call).unwrap_or_else(by_time),
        }
    }

    /// Whether it may keep a row of `group`. Statistics decide where they can, or else one column.
    pub(crate) fn may_keep(&self, group: &RowGroup) -> Result<bool> {
        if let Some(steps) = &self.steps {
            // A group without any step has no statistic of it either.
            let is_known = *group.steps.start() > i64::MIN;
            let listed = if is_known {
                steps.meets(*group.steps.start(), *group.steps.end())
            } else {
                any_in(group, "step", steps)?
            };
            let spans = matches!(group.table, Table::Ops | Table::RuntimeCalls);
            if listed || !(spans || group.lacks_steps) {
                return Ok(listed);
            }
        }
        let (first_ns, last_ns) = (*group.keys.start(), *group.keys.end());
        if self.times.meets(first_ns, last_ns) {
            return Ok(true);
        }
        if self.times.meets(first_ns, i64::MAX)
            && (self.times).meets(first_ns, last_ns.saturating_add(longest(group)?))
        {
            return Ok(true);
        }
        let is_launched = matches!(group.table, Table::Kernels | Table::Copies);
        Ok(is_launched && any_in(group, "call_id", &self.calls)?)
    }
}

fn any_in(group: &RowGroup, column: &str, wanted: &Ranges) -> Result<bool> {
    let values = group.read(&[column])?.integers(column);
    Ok(values.iter().flatten().any(|value| wanted.contains(value)))
}

fn longest(group: &RowGroup) -> Result<i64> {
    let durations = group.read(&["dur_ns"])?.integers("dur_ns");
    if group.table == Table::Ops && durations.null_count() > 0 {
        // It may never have ended.
        return Ok(i64::MAX);
    }
    Ok(max(&durations).unwrap_or(0))
}
