//! Which steps count. A step that was only partly recorded would pass for a fast one.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Deserialize;
use tracer_query::engine::Engine;
use tracer_query::parts::{self, Snapshot};
use tracer_query::passes::step_parts;
use tracer_store::Table;
use tracer_store::rows::{Label, StepPhase};

use super::noise::{BATCHES, Batches, batch_of};
use super::sweep::ByName;

/// What a step can be a sample of.
#[derive(Clone, Copy, Debug)]
pub(super) enum Quantity {
    Time,
    Ops,
    Device,
    OpsAndDevice,
}

/// A step's batch for each [`Quantity`] that it counts for.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct StepBatches([Option<u8>; 4]);

impl StepBatches {
    /// Of every row, when whole traces are compared.
    pub(super) const WHOLE: Self = Self([Some(0); 4]);

    pub(super) fn batch(self, quantity: Quantity) -> Option<usize> {
        self.0[quantity as usize].map(usize::from)
    }
}

#[derive(Debug)]
pub(super) struct Step {
    number: i64,
    start_ns: i64,
    /// At the job's pace.
    pub(super) dur_ns: i64,
    pub(super) phase: Option<StepPhase>,
    counts: [bool; 4],
    pub(super) place: StepBatches,
}

/// The steps that count, in order, for each rank that has any.
#[derive(Debug, Default)]
pub(super) struct Steps {
    pub(super) ranks: BTreeMap<i32, Vec<Step>>,
    /// How many there are in each batch, for each [`Quantity`].
    pub(super) sizes: [Batches; 4],
    /// They add up to the steps' time.
    pub(super) parts: ByName,
}

impl Steps {
    pub(super) fn of(trace: &Snapshot, engine: &Engine) -> Result<Self> {
        let complete = trace.is_complete();
        // Another profiler has all work that was launched while it ran, also behind a backlog.
        let intervals: Vec<Interval> = engine.fetch(
            "SELECT rank, source, start_ns, end_ns FROM sources WHERE start_ns IS NOT NULL
             UNION ALL
             SELECT rank, 'cupti', start_ns, end_ns FROM processes
             WHERE start_ns IS NOT NULL AND tool <> 'systrace'
             UNION ALL
             SELECT rank, 'process', start_ns, end_ns FROM processes WHERE start_ns IS NOT NULL
             ORDER BY rank, start_ns",
        )?;
        let mut with_work = steps_with_rows(trace, &[Table::Kernels, Table::Copies])?;
        let with_ops = steps_with_rows(trace, if complete { &[] } else { &[Table::Ops] })?;
        let mut all = Self::default();
        for (rank, groups) in parts::by_rank(parts::row_groups(trace, &[Table::Steps], "step")?) {
            let own = &intervals[intervals.partition_point(|it| it.rank < rank)..];
            let own = &own[..own.partition_point(|it| it.rank == rank)];
            let covered = |source| Covered::of(own, source);
            let with_work = with_work.remove(&rank).unwrap_or_default();
            // The rest of a growing trace's last step may be on its way.
            let limit = |steps: Option<&FxHashSet<i64>>| {
                let last = steps.and_then(|steps| steps.iter().max().copied());
                if complete {
                    i64::MAX
                } else {
                    last.unwrap_or(i64::MIN)
                }
            };
            let (work_limit, ops_limit) = (limit(Some(&with_work)), limit(with_ops.get(&rank)));
            let (process, calls, cupti) = ["process", "cuda_calls", "cupti"].map(covered).into();

            let mut steps = Vec::new();
            for group in groups {
                let rows = group.read(&["step", "start_ns", "dur_ns", "probed", "phase"])?;
                let phases = rows.text("phase");
                let [numbers, starts, durations, probed] =
                    ["step", "start_ns", "dur_ns", "probed"].map(|name| rows.integers(name));
                for row in 0..rows.len() {
                    let (number, start) = (numbers.value(row), starts.value(row));
                    let times = start..start.saturating_add(durations.value(row));
                    // `--keep` leaves some rows of the steps before the window.
                    if times.is_empty() || !process.holds_if_known(&times) {
                        continue;
                    }
                    let ops = probed.value(row) == 1 && number < ops_limit;
                    let device = !with_work.is_empty()
                        && number < work_limit
                        && has_all_work(&times, with_work.contains(&number), &calls, &cupti);
                    steps.push(Step {
                        number,
                        start_ns: times.start,
                        dur_ns: times.end - times.start,
                        phase: StepPhase::from_text(phases.get(row)),
                        counts: [ops || device, ops, device, ops && device],
                        place: StepBatches::default(),
                    });
                }
            }
            // Steps outside a window ran without the tracer's cost, so they count only if all did.
            if steps
                .iter()
                .any(|step| step.counts[Quantity::Time as usize])
            {
                steps.retain(|step| step.counts[Quantity::Time as usize]);
            }
            (steps.iter_mut()).for_each(|step| step.counts[Quantity::Time as usize] = true);
            steps.sort_by_key(|step| step.start_ns);
            all.ranks
                .extend((!steps.is_empty()).then_some((rank, steps)));
        }
        (0..all.sizes.len()).for_each(|quantity| all.assign_batches(quantity));
        all.divide(trace)?;
        Ok(all)
    }

    fn divide(&mut self, trace: &Snapshot) -> Result<()> {
        step_parts::each_rank(trace, |rank, divided| {
            for step in self.ranks.get_mut(&rank).into_iter().flatten() {
                let (Some(it), Some(batch)) =
                    (divided.get(&step.number), step.place.batch(Quantity::Time))
                else {
                    continue;
                };
                step.dur_ns = it.dur_ns;
                for (name, &ns) in &it.parts {
                    self.parts.entry(name).add_time(batch, ns);
                }
            }
        })
    }

    /// Ranks wait for each other, so they add no samples: a batch holds the same stretch of each.
    fn assign_batches(&mut self, quantity: usize) {
        let count = |steps: &Vec<Step>| steps.iter().filter(|step| step.counts[quantity]).count();
        let batches = BATCHES.min(self.ranks.values().map(count).max().unwrap_or(0));
        for steps in self.ranks.values_mut() {
            let count = count(steps);
            for (index, step) in steps
                .iter_mut()
                .filter(|it| it.counts[quantity])
                .enumerate()
            {
                let batch = batch_of(index, count, batches);
                step.place.0[quantity] = Some(batch as u8);
                self.sizes[quantity][batch] += 1.0;
            }
        }
    }

    pub(super) fn of_phase(&self, phase: StepPhase) -> impl Iterator<Item = &Step> {
        let all = self.ranks.values().flatten();
        all.filter(move |it| it.phase == Some(phase))
    }

    pub(super) fn places(&self, rank: i32) -> FxHashMap<i64, StepBatches> {
        let steps = self.ranks.get(&rank).into_iter().flatten();
        steps.map(|step| (step.number, step.place)).collect()
    }
}

/// Whether the trace has all the work that a step launched. In a window, `cupti` trails the host,
/// so it neither holds every step that was recorded nor only those.
fn has_all_work(step: &Range<i64>, has_some: bool, calls: &Covered, cupti: &Covered) -> bool {
    if !has_some {
        return cupti.holds(step) && calls.holds_if_known(step);
    }
    let opens_window = calls.meeting(step).is_some_and(|it| it.start == step.start);
    !calls.cuts(step) && (opens_window || !cupti.cuts(step))
}

#[derive(Deserialize)]
struct Interval {
    rank: i32,
    source: String,
    start_ns: i64,
    end_ns: Option<i64>,
}

/// Times, in order and apart.
struct Covered(Vec<Range<i64>>);

impl Covered {
    fn of(intervals: &[Interval], source: &str) -> Self {
        let mut merged: Vec<Range<i64>> = Vec::new();
        for it in intervals.iter().filter(|it| it.source == source) {
            let end = it.end_ns.unwrap_or(i64::MAX);
            match merged.last_mut() {
                Some(last) if it.start_ns < last.end => last.end = last.end.max(end),
                _ => merged.push(it.start_ns..end),
            }
        }
        Self(merged)
    }

    /// The first that shares some time with `step`.
    fn meeting(&self, step: &Range<i64>) -> Option<&Range<i64>> {
        let first = self
            .0
            .get(self.0.partition_point(|it| it.end <= step.start));
        first.filter(|it| it.start < step.end)
    }

    fn holds(&self, step: &Range<i64>) -> bool {
        (self.meeting(step)).is_some_and(|it| it.start <= step.start && step.end <= it.end)
    }

    fn holds_if_known(&self, step: &Range<i64>) -> bool {
        self.0.is_empty() || self.holds(step)
    }

    fn cuts(&self, step: &Range<i64>) -> bool {
        self.meeting(step).is_some() && !self.holds(step)
    }
}

fn steps_with_rows(trace: &Snapshot, tables: &[Table]) -> Result<BTreeMap<i32, FxHashSet<i64>>> {
    let mut ranks = BTreeMap::<_, FxHashSet<_>>::new();
    for (rank, groups) in parts::by_rank(parts::row_groups(trace, tables, "step")?) {
        let steps = ranks.entry(rank).or_default();
        for group in groups {
            for step in group.read(&["step"])?.integers("step").iter().flatten() {
                steps.insert(step);
            }
        }
    }
    Ok(ranks)
}
