//! One of the two traces: how it was made, and what may make it unlike the other.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracer_query::engine::Engine;
use tracer_query::text::count;
use tracer_query::{AbsentRanks, Trace};

use super::steps::{Quantity, Steps};
use super::tail::Tail;

#[derive(Debug, Serialize)]
pub(super) struct Side {
    pub(super) name: String,
    pub(super) tool: Option<String>,
    pub(super) level: Option<String>,
    pub(super) devices: Option<String>,
    pub(super) ranks: BTreeSet<i32>,
    complete: bool,
    absent_ranks: Option<AbsentRanks>,
    step_sources: Option<String>,
    /// The steps that count, on the rank with the most.
    pub(super) steps: usize,
    steps_with_ops: usize,
    steps_with_device_work: usize,
    pub(super) median_step_ns: Option<i64>,
    pub(super) tail: Option<Tail>,
    losses: BTreeMap<String, i64>,
}

#[derive(Deserialize)]
struct Row<K, V> {
    key: K,
    value: V,
}

/// The result of a query with the columns `key` and `value`.
fn lookup<V: for<'a> Deserialize<'a>>(engine: &Engine, query: &str) -> Result<BTreeMap<String, V>> {
    let rows: Vec<Row<String, V>> = engine.fetch(query)?;
    Ok(rows.into_iter().map(|row| (row.key, row.value)).collect())
}

impl Side {
    pub(super) fn of(name: &Path, trace: &Trace, engine: &Engine, steps: &Steps) -> Result<Self> {
        let mut facts: BTreeMap<String, String> = lookup(
            engine,
            "SELECT key, string_agg(value, ', ' ORDER BY value) AS value FROM (
                 SELECT 'tool' AS key, tool AS value FROM processes
                 UNION SELECT 'level', level FROM processes
                 UNION SELECT 'devices', name FROM devices
                 UNION SELECT 'steps', source FROM steps WHERE source <> 'scaler'
             ) WHERE value IS NOT NULL GROUP BY key",
        )?;
        let ranks: Vec<Row<i32, i64>> =
            engine.fetch("SELECT rank AS key, count(*) AS value FROM processes GROUP BY rank")?;
        let most = |quantity| {
            let ranks = steps.ranks.values();
            let counts =
                ranks.map(|all| all.iter().filter_map(|it| it.place.batch(quantity)).count());
            counts.max().unwrap_or(0)
        };
        let all = steps.ranks.values().flatten();
        let tail = Tail::of(all.map(|step| step.dur_ns).collect(), steps.ranks.len());
        Ok(Self {
            name: name.to_string_lossy().into(),
            tool: facts.remove("tool"),
            level: facts.remove("level"),
            devices: facts.remove("devices"),
            ranks: (ranks.iter().map(|row| row.key))
                .chain(steps.ranks.keys().copied())
                .collect(),
            complete: trace.is_complete(),
            absent_ranks: trace.absent_ranks(),
            step_sources: facts.remove("steps"),
            steps: most(Quantity::Time),
            steps_with_ops: most(Quantity::Ops),
            steps_with_device_work: most(Quantity::Device),
            median_step_ns: tail.as_ref().map(Tail::median_ns),
            tail,
            losses: lookup(
                engine,
                "SELECT source || ': ' || reason AS key, sum(count) AS value FROM losses GROUP BY 1",
            )?,
        })
    }

    pub(super) fn is_recorded_like(&self, other: &Self) -> bool {
        self.tool == other.tool && self.level == other.level
    }

    fn share_with_ops(&self) -> f64 {
        self.steps_with_ops as f64 / self.steps as f64
    }
}

/// All that stands between the two and a fair comparison.
pub(super) fn warnings(a: &Side, b: &Side) -> Vec<String> {
    let mut warnings = Vec::new();
    let mut differ = |what: &str, a: &Option<String>, b: &Option<String>, effect: &str| {
        if a != b {
            let [a, b] = [a, b].map(|it| it.as_deref().unwrap_or("unknown"));
            warnings.push(format!("the {what} differ (A: {a}; B: {b}), {effect}"));
        }
    };
    let cost = "and each adds its own cost to step time and host time";
    differ("tools", &a.tool, &b.tool, cost);
    differ("levels", &a.level, &b.level, cost);
    if a.tool == b.tool && a.steps > 0 && b.steps > 0 {
        let effect = "so a step may not be the same work on both sides";
        differ(
            "marks of a step's end",
            &a.step_sources,
            &b.step_sources,
            effect,
        );
        if a.level == b.level && (a.share_with_ops() - b.share_with_ops()).abs() > 0.25 {
            warnings.push(format!(
                "ops were recorded in {} of A's {} steps and {} of B's {}, which slows those steps",
                a.steps_with_ops, a.steps, b.steps_with_ops, b.steps
            ));
        }
    }
    if a.ranks != b.ranks {
        let [a, b] = [a, b].map(|side| match side.ranks.first() {
            Some(rank) if side.ranks.len() == 1 => format!("rank {rank}"),
            Some(first) => format!("{} ranks from {first}", side.ranks.len()),
            None => "none".to_owned(),
        });
        warnings.push(format!(
            "the ranks differ (A: {a}; B: {b}), and each side is the mean of its own"
        ));
    }
    for (label, side) in [("A", a), ("B", b)] {
        warnings.extend(side.absent_ranks.iter().map(|it| format!("{label} {it}")));
        if !side.complete {
            warnings.push(format!(
                "{label} is incomplete, and may lack rows of its last steps"
            ));
        }
        if !side.losses.is_empty() {
            let losses = side.losses.iter();
            let losses: Vec<_> = losses
                .map(|(what, n)| format!("{} {what}", count(*n)))
                .collect();
            warnings.push(format!(
                "{label} has losses ({}), so its ops and kernels may seem faster than they are",
                losses.join("; ")
            ));
        }
    }
    warnings
}
