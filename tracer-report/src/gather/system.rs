//! A report's causes of idle time and its counters.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::Deserialize;
use tracer_query::engine::Engine;
use tracer_store::Source;

use crate::facts::{Basis, IdleCause, Report};

#[derive(Deserialize)]
pub(super) struct CauseTotal {
    rank: i32,
    device: Option<i32>,
    cause: String,
    detail: Option<String>,
    total_ns: i64,
    in_steps_ns: i64,
    in_probed_ns: i64,
}

/// Waiting for work holds nothing up, so it is no part of a verdict.
pub(super) fn cause_totals(engine: &Engine) -> Result<Vec<CauseTotal>> {
    engine.fetch("SELECT * FROM cause_totals WHERE cause <> 'waiting'")
}

/// Of the same devices and the same time as the verdict. Where only some steps are probed, those
/// stand for all, as the others show no causes.
pub(super) fn ranked(totals: Vec<CauseTotal>, report: &Report) -> Vec<IdleCause> {
    let basis = Basis::of(report);
    let devices = basis.iter().flat_map(|it| &it.devices);
    let devices: BTreeSet<_> = devices.map(|it| (it.rank, Some(it.device))).collect();
    let of_steps = basis.as_ref().is_some_and(|it| it.of_steps);
    let is_sampled = (report.steps.as_ref()).is_some_and(|it| it.probed < it.steps)
        && totals.iter().any(|it| it.in_probed_ns > 0);
    let mut sums = BTreeMap::<_, i64>::new();
    for it in totals {
        if devices.contains(&(it.rank, it.device)) || basis.is_none() && it.device.is_none() {
            let detail = it.detail.filter(|_| it.cause == "unknown");
            let ns = match of_steps {
                _ if is_sampled => it.in_probed_ns,
                true => it.in_steps_ns,
                false => it.total_ns,
            };
            *sums.entry((it.cause, detail)).or_default() += ns;
        }
    }
    let all_ns = sums.values().sum::<i64>() as f64;
    let whole = basis.map_or(1.0, |it| it.share(it.time.idle_ns));
    let causes = sums.into_iter().filter(|(_, ns)| *ns > 0);
    let causes = causes.map(|((cause, detail), total_ns)| {
        let mut it = IdleCause {
            cause,
            detail,
            total_ns,
            share: whole * total_ns as f64 / all_ns,
            remedy: String::new(),
        };
        it.remedy = report.remedy(&it.label()).to_owned();
        it
    });
    let mut causes: Vec<_> = causes.collect();
    causes.sort_by_key(|it| -it.total_ns);
    causes
}

pub(super) fn add_calls(engine: &Engine, report: &mut Report) -> Result<()> {
    #[derive(Deserialize)]
    struct Named {
        name: String,
    }
    let Some(of_steps) = Basis::of(report).map(|it| it.of_steps) else {
        return Ok(());
    };
    if report.idle_causes.iter().any(|it| it.cause == "slow_call") {
        let idle = if of_steps { "in_steps_ns" } else { "idle_ns" };
        let longest = engine.fetch(&format!(
            "SELECT *, op_name(op_id) AS op FROM (
                 SELECT *, count(*) OVER () AS calls FROM slow_calls WHERE {idle} > 0
                 ORDER BY {idle} DESC, rank LIMIT 1
             )"
        ))?;
        report.slow_call = longest.into_iter().next();
    }
    let launches: Vec<Named> = engine.fetch(
        "SELECT name FROM runtime_calls WHERE class IN ('launch', 'graph_launch') LIMIT 1",
    )?;
    report.launch_call = launches.into_iter().next().map(|it| it.name);
    let replays: Vec<Named> =
        engine.fetch("SELECT name FROM runtime_calls WHERE class = 'graph_launch' LIMIT 1")?;
    report.replays_graphs = !replays.is_empty();
    Ok(())
}

pub(super) fn add_counters(engine: &Engine, report: &mut Report) -> Result<()> {
    if report.recorded(Source::Counters) {
        report.counters = engine.fetch(
            "SELECT name, avg(value) AS mean, min(value) AS min, max(value) AS max
             FROM counters GROUP BY name ORDER BY name",
        )?;
    }
    Ok(())
}
