//! A report's breakdowns of time: by step, by rank and by device, and their sums.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Add;

use anyhow::Result;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tracer_query::engine::Engine;

use super::first::MOST_RANKS;
use super::serving;
use crate::facts::{Device, DeviceTime, HostTime, Listed, Rank, Report, StepPoint, Steps};

const MOST_POINTS: i64 = 500;

/// A rank, and maybe one of its devices.
pub(super) type Key = (i32, Option<i32>);

/// A report with only these breakdowns.
pub(super) fn gather(engine: &Engine) -> Result<Report> {
    let times: BTreeMap<_, DeviceTime> =
        keyed(engine, "SELECT * FROM device_times WHERE step IS NULL")?;
    let devices = devices(engine, &times)?;
    let steps = steps_by_rank(engine)?;
    let hosts: BTreeMap<_, HostTime> = keyed(engine, "SELECT * FROM host_breakdown")?;
    let (all_steps, step_series) = all_steps(engine, &steps)?;

    let keys = hosts.keys().chain(times.keys());
    let ranks: BTreeSet<i32> = keys.map(|key| key.0).chain(steps.keys().copied()).collect();
    let ranks = ranks.into_iter().map(|rank| Rank {
        rank,
        steps: steps.get(&rank).cloned(),
        host: hosts.get(&(rank, None)).cloned(),
        device: times.get(&(rank, None)).cloned(),
    });
    let each = || devices.iter();
    Ok(Report {
        steps: all_steps,
        step_series,
        host: hosts.values().cloned().reduce(Add::add),
        device: each().map(|it| it.time.clone()).reduce(Add::add),
        device_in_steps: each().filter_map(|it| it.in_steps.clone()).reduce(Add::add),
        launches: each().filter_map(|it| it.launches.clone()).reduce(Add::add),
        ranks: listed(ranks.collect()),
        devices: listed(devices),
        ..Report::default()
    })
}

pub(crate) fn steps_by_rank(engine: &Engine) -> Result<BTreeMap<i32, Steps>> {
    let steps: BTreeMap<_, Steps> = keyed(
        engine,
        "SELECT t.*, total_ns, host_total_ns FROM step_times t JOIN (
             SELECT rank, sum(dur_ns) AS total_ns, sum(host_ns) AS host_total_ns
             FROM step_paces GROUP BY rank
         ) s ON s.rank = t.rank",
    )?;
    Ok(steps.into_iter().map(|(key, it)| (key.0, it)).collect())
}

pub(super) fn keyed<T: DeserializeOwned>(engine: &Engine, query: &str) -> Result<BTreeMap<Key, T>> {
    #[derive(Deserialize)]
    struct Row<T> {
        rank: i32,
        device: Option<i32>,
        #[serde(flatten)]
        rest: T,
    }
    let rows = engine.fetch::<Row<T>>(query)?.into_iter();
    Ok(rows.map(|it| ((it.rank, it.device), it.rest)).collect())
}

fn listed<T>(mut rows: Vec<T>) -> Listed<T> {
    let left_out = rows.len().saturating_sub(MOST_RANKS) as u64;
    rows.truncate(MOST_RANKS);
    Listed { rows, left_out }
}

fn devices(engine: &Engine, times: &BTreeMap<Key, DeviceTime>) -> Result<Vec<Device>> {
    #[derive(Default, Deserialize)]
    struct Card {
        name: Option<String>,
        memory_bytes: Option<i64>,
        multiprocessors: Option<i64>,
        compute_capability: Option<String>,
    }
    if times.is_empty() {
        return Ok(Vec::new());
    }
    let mut cards: BTreeMap<_, Card> = keyed(engine, "SELECT * FROM devices")?;
    let parts = "span busy idle compute communication memory overlap exposed_communication \
                 exposed_memory starved";
    let sums = parts
        .split(' ')
        .map(|it| format!("sum({it}_ns) AS {it}_ns"));
    let mut in_steps: BTreeMap<_, DeviceTime> = keyed(
        engine,
        &format!(
            "SELECT rank, device, {} FROM device_times WHERE step IS NOT NULL GROUP BY rank, device",
            sums.collect::<Vec<_>>().join(", ")
        ),
    )?;
    in_steps.extend(serving::device_times(engine)?);
    let mut launches = keyed(
        engine,
        "SELECT l.rank, l.device, launches, mean_ns AS mean_latency_ns,
                median_ns AS median_latency_ns, max_ns AS max_latency_ns, max_queue_depth,
                depths / launches AS mean_queue_depth, empty / launches AS empty_queue_share
         FROM launch_latency l JOIN (
             SELECT rank, device, max(max_depth) AS max_queue_depth,
                    sum(mean_depth * launches) AS depths, sum(empty_share * launches) AS empty
             FROM queue_depth GROUP BY rank, device
         ) q ON q.rank = l.rank AND q.device = l.device",
    )?;
    let devices = times.iter().filter_map(|(key, time)| {
        let card = cards.remove(key).unwrap_or_default();
        Some(Device {
            rank: key.0,
            device: key.1?,
            name: card.name,
            memory_bytes: card.memory_bytes,
            multiprocessors: card.multiprocessors,
            compute_capability: card.compute_capability,
            time: time.clone(),
            in_steps: in_steps.remove(key),
            launches: launches.remove(key),
        })
    });
    Ok(devices.collect())
}

fn all_steps(
    engine: &Engine,
    by_rank: &BTreeMap<i32, Steps>,
) -> Result<(Option<Steps>, Vec<StepPoint>)> {
    #[derive(Deserialize)]
    struct Row {
        first_step: i64,
        last_step: i64,
        #[serde(flatten)]
        steps: Steps,
    }
    if by_rank.is_empty() {
        return Ok((None, Vec::new()));
    }
    let mut rows: Vec<Row> = engine.fetch(
        "SELECT min(step) AS first_step, max(step) AS last_step, count(*) AS steps, '' AS sources,
                sum(probed) AS probed, sum(dur_ns) AS total_ns, sum(host_ns) AS host_total_ns,
                min(ns) AS min_ns, percentile_cont(ns, 0.25) AS p25_ns,
                percentile_cont(ns, 0.5) AS median_ns, percentile_cont(ns, 0.75) AS p75_ns,
                percentile_cont(ns, 0.95) AS p95_ns, percentile_cont(ns, 0.99) AS p99_ns,
                max(ns) AS max_ns
         FROM (SELECT *, CAST(dur_ns AS DOUBLE) AS ns FROM step_paces)",
    )?;
    let mut all = rows.remove(0);
    let sources = by_rank.values().flat_map(|it| it.sources.split(", "));
    all.steps.sources = Vec::from_iter(sources.collect::<BTreeSet<_>>()).join(", ");

    // A step that was watched only in part would show as a short one.
    let on_device = ["compute", "exposed_communication", "exposed_memory", "idle"]
        .map(|it| format!("avg(CASE WHEN span_ns >= 0.99 * dur_ns THEN {it}_ns END) AS {it}_ns"));
    let on_host = ["dataloader", "sync", "ops", "calls", "outside"]
        .map(|it| format!("avg({it}_ns) AS {it}_ns"));
    let series = engine.fetch(&format!(
        "SELECT min(step) AS first_step, max(step) AS last_step, avg(dur_ns) AS dur_ns,
                max(dur_ns) AS max_ns, {}, {}
         FROM step_breakdown GROUP BY (step - {}) / {} ORDER BY first_step",
        on_device.join(", "),
        on_host.join(", "),
        all.first_step,
        (all.last_step - all.first_step) / MOST_POINTS + 1,
    ))?;
    Ok((Some(all.steps), series))
}
