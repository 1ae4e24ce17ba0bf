//! Finds the steps that stand out, and says how each differs from a usual one of its phase.

use std::collections::BTreeMap;

use anyhow::Result;
use datafusion::arrow::array::RecordBatch;
use rustc_hash::{FxHashMap, FxHashSet};
use tracer_store::Table;
use tracer_store::rows::{Label, StepPhase};
use tracer_store::sites::Activity;

use super::compilations;
use super::sites::Sites;
use super::timeline::{self, Event, Place};
use crate::parts::known;
use crate::passes::idle;
use crate::passes::pace::Paces;
use crate::passes::pass::Pass;
use crate::passes::rank::{Rank, Step, span};
use crate::passes::rows::{Layout, Rows};
use crate::passes::step_lookup::StepLookup;
use crate::passes::step_parts::{self, StepParts};

pub(in crate::passes) static PASS: Pass = Pass {
    reads: idle::READS,
    makes: &[Layout::view(
        "slow_steps",
        "step dur_ns usual_ns label cause cause_ns source_line layer phase",
    )],
    run,
};

const LEAST_STEPS: usize = 4;
/// So many of the longest steps are followed to their lines.
const MOST_PLACED: usize = 1000;
/// A step is labelled by what takes this share of it.
const LABELLED: f64 = 0.15;
/// A line is named if it has this share of what the step took beyond the usual.
const NAMED: f64 = 0.25;
/// The most that recording one operator's shapes costs, which a capture does in only a few steps.
const SHAPES_NS: i64 = 2_000;

/// What one step did.
#[derive(Clone, Copy, Default)]
struct Contents {
    compilation_ns: i64,
    checkpoint_ns: i64,
    /// Operators in layers outside the backward pass, and operators in it.
    forward: i64,
    backward: i64,
}

/// A line and a layer, and whether the time is a device's.
type Spot<'a> = (&'a str, Option<usize>, bool);

#[derive(Default)]
struct Survey<'a> {
    contents: FxHashMap<i64, Contents>,
    /// Of the steps that have one.
    phases: FxHashMap<i64, StepPhase>,
    /// Over all steps of each phase, and in each of the longest.
    totals: FxHashMap<Option<StepPhase>, FxHashMap<Spot<'a>, i64>>,
    longest: FxHashMap<i64, FxHashMap<Spot<'a>, i64>>,
}

/// The steps of one phase.
struct Kind<'a> {
    steps: Vec<&'a Step>,
    usual_ns: i64,
    slow: Vec<&'a Step>,
}

fn run(rank: &Rank, paces: &Paces) -> Result<Vec<RecordBatch>> {
    let (steps, mut rows) = (paces.of(rank)?, Rows::new(&PASS.makes[0]));
    let mut by_phase = BTreeMap::<_, Vec<_>>::new();
    (steps.iter()).for_each(|it| {
        by_phase
            .entry(it.phase.map(Label::text))
            .or_default()
            .push(it)
    });
    by_phase.retain(|_, steps| {
        let least_ns = steps.iter().map(|it| length(it)).min().unwrap_or(0);
        steps.len() >= LEAST_STEPS && steps.iter().any(|it| length(it) > least_ns + least_ns / 4)
    });
    if by_phase.is_empty() {
        return Ok(vec![rows.finish(rank.rank)?]);
    }
    let sites = Sites::read(rank)?;
    let survey = Survey::of(rank, &sites, &steps)?;
    let labels = survey.labels(&steps);
    let mut kinds = Vec::new();
    for steps in by_phase.into_values() {
        let all = || steps.iter().copied();
        let unlabelled = all().filter(|it| !labels.contains_key(&it.step));
        let (usual_ns, limit_ns) = usual(unlabelled.map(length).collect())
            .or_else(|| usual(all().map(length).collect()))
            .unwrap_or_default();
        let mut slow: Vec<_> = all().filter(|it| length(it) > limit_ns).collect();
        if !slow.is_empty() {
            let excused = cost_of_shapes(rank, &steps)?;
            slow.retain(|it| length(it) - excused.get(&it.step).unwrap_or(&0) > limit_ns);
        }
        if !slow.is_empty() {
            kinds.push(Kind {
                steps,
                usual_ns,
                slow,
            });
        }
    }
    if !kinds.is_empty() {
        let parts = step_parts::of_rank(rank)?;
        for kind in &kinds {
            describe(kind, (&survey, &sites), (&labels, &parts), &mut rows);
        }
    }
    Ok(vec![rows.finish(rank.rank)?])
}

/// Adds a row for each slow step.
fn describe(
    kind: &Kind<'_>,
    (survey, sites): (&Survey<'_>, &Sites),
    (labels, parts): (&FxHashMap<i64, &'static str>, &BTreeMap<i64, StepParts>),
    rows: &mut Rows,
) {
    let (steps, usual_ns, slow) = (&kind.steps, kind.usual_ns, &kind.slow);
    let numbers: FxHashSet<_> = slow.iter().map(|it| it.step).collect();
    let usual_steps = steps.iter().filter(|it| !numbers.contains(&it.step));
    let probed = usual_steps.clone().filter(|it| it.probed).count();
    let usual_parts = mean_parts(
        usual_steps
            .filter(|it| it.probed || probed == 0)
            .filter_map(|it| parts.get(&it.step)),
    );
    let mut usual_spots = survey
        .totals
        .get(&steps[0].phase)
        .cloned()
        .unwrap_or_default();
    for (spot, ns) in numbers
        .iter()
        .filter_map(|it| survey.longest.get(it))
        .flatten()
    {
        usual_spots.entry(*spot).and_modify(|it| *it -= ns);
    }
    for (place, step) in slow.iter().enumerate() {
        let more = |(name, ns): (&String, &f64)| {
            (
                ns - usual_parts.get(name.as_str()).unwrap_or(&0.0),
                name.clone(),
            )
        };
        let own = parts.get(&step.step).into_iter().flat_map(|it| &it.parts);
        let (cause_ns, cause) = own.map(more).max_by(|a, b| a.0.total_cmp(&b.0)).unzip();
        let on_device = cause.as_ref().is_some_and(|it| it.starts_with("device"));
        let more = |(spot, ns): (&Spot<'_>, &i64)| {
            (
                ns - usual_spots[spot] / probed.max(1) as i64,
                spot.0.to_owned(),
                spot.1,
            )
        };
        let spots = survey.longest.get(&step.step).into_iter().flatten();
        let spot = spots.filter(|it| it.0.2 == on_device).map(more).max();
        let spot = spot.filter(|it| it.0 as f64 >= NAMED * (length(step) - usual_ns) as f64);
        let cause = cause.as_deref().map_or("unknown", cause_name);
        // The first steps of a job fill its caches.
        let is_first = step.step == place as i64
            && !matches!(cause, "gc" | "gil" | "preempted" | "io" | "asleep");
        rows.integers([step.step, length(step), usual_ns])
            .text(
                labels
                    .get(&step.step)
                    .copied()
                    .or(is_first.then_some("warm_up")),
            )
            .text(cause)
            .integers([cause_ns.map(|it| it as i64)])
            .text(spot.as_ref().map(|it| &*it.1))
            .text(
                spot.as_ref()
                    .and_then(|it| Some(sites.layers[it.2?].label()))
                    .as_deref(),
            )
            .text(step.phase.map(Label::text));
    }
}

fn length(step: &Step) -> i64 {
    step.span.end - step.span.start
}

/// How much more than the others each step may have paid for its operators' shapes.
fn cost_of_shapes(rank: &Rank, steps: &[&Step]) -> Result<FxHashMap<i64, i64>> {
    let mut costs = FxHashMap::default();
    rank.scan(Table::Ops, &["step", "input_shapes"], |it| {
        let (numbers, shapes) = (it.integers("step"), it.text("input_shapes"));
        let described = (0..it.len()).filter(|&row| shapes.has(row));
        for step in described.filter_map(|row| known(&numbers, row)) {
            *costs.entry(step).or_default() += SHAPES_NS;
        }
    })?;
    let probed = steps.iter().filter(|it| it.probed);
    let all = probed.map(|it| costs.get(&it.step).copied().unwrap_or(0));
    // The few steps of a sample may be half of a short capture's.
    let least_ns = all.min().unwrap_or(0);
    (costs.values_mut()).for_each(|ns| *ns = 0.max(*ns - least_ns));
    Ok(costs)
}

/// The median, and the time from which a step stands out.
fn usual(mut lengths: Vec<i64>) -> Option<(i64, i64)> {
    lengths.sort_unstable();
    let last = lengths.len().checked_sub(1)?;
    let [low, median, high] = [1, 2, 3].map(|it| lengths[it * last / 4]);
    Some((
        median,
        median + (median / 4).max(3 * (high - low)).max(1_000_000),
    ))
}

fn mean_parts<'a>(steps: impl Iterator<Item = &'a StepParts> + Clone) -> BTreeMap<&'a str, f64> {
    let (mut means, count) = (BTreeMap::new(), steps.clone().count() as f64);
    for (name, ns) in steps.flat_map(|it| &it.parts) {
        *means.entry(name.as_str()).or_default() += ns / count;
    }
    means
}

fn cause_name(part: &str) -> &str {
    match part.split_once(": ") {
        Some(("device", name) | (_, name @ "asleep")) | Some((name, _)) => name,
        None => part,
    }
}

impl<'a> Survey<'a> {
    fn of(rank: &Rank, sites: &'a Sites, steps: &[Step]) -> Result<Self> {
        let (mut survey, on_host) = (Self::default(), rank.steps_in_order()?);
        let on_host = StepLookup::of(&on_host);
        survey.phases = (steps.iter().filter_map(|it| Some((it.step, it.phase?)))).collect();
        let mut longest: Vec<_> = steps.iter().collect();
        longest.sort_by_key(|it| -length(it));
        let longest = longest.iter().take(MOST_PLACED);
        survey.longest = longest.map(|it| (it.step, FxHashMap::default())).collect();
        timeline::sweep(rank, sites, |event| match event {
            Event::Time {
                tid, place, times, ..
            } => on_host.share_of(tid, &times, |step, it| {
                survey.add(sites, (place, false), Some(step.step), it.end - it.start);
            }),
            Event::Operator {
                place,
                step: Some(step),
                is_backward,
            } => {
                let it = survey.contents.entry(step).or_default();
                it.backward += i64::from(is_backward);
                it.forward +=
                    i64::from(!is_backward && place.is_some_and(|it| it.layer(sites).is_some()));
            }
            _ => {}
        })?;
        timeline::work(rank, sites, |place, step, ns| {
            place
                .into_iter()
                .for_each(|it| survey.add(sites, (it, true), step, ns));
        })?;
        for compilation in compilations::find(rank, sites)? {
            on_host.share(&compilation.times, |step, it| {
                survey.contents.entry(step.step).or_default().compilation_ns += it.end - it.start
            });
        }
        // Uprobes see `torch.save` where there are no sites.
        rank.scan(Table::Stalls, &["detail", "start_ns", "dur_ns"], |it| {
            let (details, starts, durations) = (
                it.text("detail"),
                it.integers("start_ns"),
                it.integers("dur_ns"),
            );
            for row in (0..it.len()).filter(|&row| details.get(row) == "torch.save") {
                let times = span(starts.value(row), durations.value(row));
                on_host.share(&times, |step, it| {
                    survey.contents.entry(step.step).or_default().checkpoint_ns += it.end - it.start
                });
            }
        })?;
        Ok(survey)
    }

    fn add(
        &mut self,
        sites: &'a Sites,
        (place, on_device): (Place, bool),
        step: Option<i64>,
        ns: i64,
    ) {
        let Some((step, line)) = step.zip(place.line(sites)) else {
            return;
        };
        if !on_device && sites.get(place.site).activity == Some(Activity::Checkpoint) {
            self.contents.entry(step).or_default().checkpoint_ns += ns;
        }
        let spot = (line, place.layer(sites), on_device);
        let phase = self.phases.get(&step).copied();
        *self
            .totals
            .entry(phase)
            .or_default()
            .entry(spot)
            .or_default() += ns;
        if let Some(spots) = self.longest.get_mut(&step) {
            *spots.entry(spot).or_default() += ns;
        }
    }

    fn labels(&self, steps: &[Step]) -> FxHashMap<i64, &'static str> {
        let median = |of: fn(&Contents) -> i64| {
            usual(self.contents.values().map(of).collect()).map_or(0, |it| it.0)
        };
        let (forward, backward) = (median(|it| it.forward), median(|it| it.backward));
        let label = |step: &Step| {
            let it = self.contents.get(&step.step)?;
            let takes = |ns: i64| ns as f64 >= LABELLED * length(step) as f64;
            // It runs the model further than training does, and has no gradients for that.
            let evaluates =
                backward > 0 && 2 * it.forward > 3 * forward && 10 * it.backward <= 11 * backward;
            match () {
                () if takes(it.compilation_ns) => Some("compilation"),
                () if takes(it.checkpoint_ns) => Some("checkpoint"),
                () => evaluates.then_some("evaluation"),
            }
        };
        steps
            .iter()
            .filter_map(|it| Some((it.step, label(it)?)))
            .collect()
    }
}
