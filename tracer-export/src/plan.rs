//! The row groups that a selection needs, and how their rows are sifted.

use anyhow::Result;
use tracer_query::parts::{InStartOrder, RowGroup};
use tracer_store::Table;

use crate::filter::RowFilter;
use crate::memory::Allocations;
use crate::ranges::Ranges;
use crate::selection::Selection;
use crate::slices::Slices;
use crate::timeline::Timeline;
use crate::window::Window;

pub(crate) struct Plan {
    pub(crate) selection: Selection,
    pub(crate) ranks: Vec<RankPlan>,
    /// When the first event starts, unless there is none.
    pub(crate) first_ns: Option<i64>,
}

pub(crate) struct RankPlan {
    pub(crate) rank: i32,
    pub(crate) filter: RowFilter,
    /// Of the tables whose rows are slices.
    pub(crate) groups: Vec<RowGroup>,
    /// Of `memory`, each with the time of its first kept row.
    pub(crate) memory: Vec<(i64, RowGroup)>,
}

impl Plan {
    pub(crate) fn new(timeline: &Timeline, selection: &Selection) -> Result<Self> {
        let times = match &selection.durations {
            Some(durations) => {
                let origin_ns = timeline.origin_ns()?.unwrap_or(0);
                let at = |ns: i64| origin_ns.saturating_add(ns);
                let times = durations.iter().map(|it| at(it.start)..at(it.end));
                Some(times.collect::<Ranges>())
            }
            None => None,
        };
        let mut ranks = Vec::new();
        let mut starts = Vec::new();
        for (&rank, groups) in &timeline.groups {
            let mut windows = Vec::new();
            if let Some(wanted) = &selection.steps {
                let steps = timeline.steps.get(&rank).map_or(&[][..], Vec::as_slice);
                windows.push(Window::of_steps(Ranges::of_numbers(wanted), steps, groups)?);
            }
            if let Some(times) = &times {
                windows.push(Window::of_times(times.clone(), groups)?);
            }
            let plan = RankPlan::new(rank, RowFilter(windows), groups)?;
            starts.extend(plan.first_slice_ns()?);
            starts.extend(plan.memory.iter().map(|(first_ns, _)| *first_ns));
            ranks.push(plan);
        }
        Ok(Self {
            selection: selection.clone(),
            ranks,
            first_ns: starts.into_iter().min(),
        })
    }

    /// At least as many as the slices that it gives.
    pub(crate) fn rows(&self) -> i64 {
        let groups = self.ranks.iter().flat_map(|rank| &rank.groups);
        groups.map(|group| group.rows).sum()
    }
}

impl RankPlan {
    fn new(rank: i32, filter: RowFilter, all: &[RowGroup]) -> Result<Self> {
        let (mut groups, mut memory) = (Vec::new(), Vec::new());
        for group in all {
            if !filter.may_keep(group)? {
                continue;
            }
            if group.table != Table::Memory {
                groups.push(group.clone());
            } else if let Some(first_ns) = Allocations::first_ns(group, &filter)? {
                memory.push((first_ns, group.clone()));
            }
        }
        Ok(Self {
            rank,
            filter,
            groups,
            memory,
        })
    }

    fn first_slice_ns(&self) -> Result<Option<i64>> {
        let mut rows = InStartOrder::<Slices>::new(self.groups.iter().cloned());
        let mut first_ns = None;
        while let Some((slices, row)) = rows.next_row()? {
            let Some(mut slice) = slices.get(row) else {
                continue;
            };
            // A cut moves a start, so an uncut slice that comes later may start earlier.
            if first_ns.is_some_and(|first_ns| first_ns <= slice.start_ns) {
                break;
            }
            if self.filter.keeps(&slices.placement(row, &slice)) {
                self.filter.cut(&mut slice);
                first_ns = Some(slice.start_ns.min(first_ns.unwrap_or(i64::MAX)));
            }
        }
        Ok(first_ns)
    }
}
