//! What a capture prints when it ends. This file gathers the facts from the views, and `page` lays
//! them out.

pub(crate) mod inflation;
pub(crate) mod kernel_names;
mod page;
pub(crate) mod units;
pub(crate) mod width;

use std::path::PathBuf;

use anyhow::Result;
use serde::Deserialize;
use tracer_store::losses::{self, Doubt};

use crate::AbsentRanks;
use crate::engine::{Budget, Engine};
use crate::parts::Snapshot;
use crate::report::model::Inflation;

/// How many ops, and how many kernels, are listed.
const TOP: usize = 5;

/// A trace at a glance. Its `Display` is a page of at most 100 columns, safe for a terminal.
#[derive(Debug)]
pub struct Summary {
    path: PathBuf,
    complete: bool,
    absent_ranks: Option<AbsentRanks>,
    processes: Vec<Process>,
    sources: Vec<Source>,
    steps: Vec<Steps>,
    devices: Vec<Device>,
    origins: Vec<Origin>,
    ops: Vec<Op>,
    kernels: Vec<Kernel>,
    losses: Vec<Loss>,
    inflation: Vec<Inflation>,
    unprobed: Unprobed,
}

#[derive(Debug, Deserialize)]
struct Process {
    pid: i64,
    host: String,
    command: String,
    dur_ns: Option<i64>,
}

#[derive(Debug, Deserialize)]
struct Source {
    source: String,
    missing: bool,
    note: Option<String>,
}

#[derive(Debug, Deserialize)]
struct Steps {
    rank: i32,
    steps: i64,
    probed: i64,
    sources: String,
    min_ns: f64,
    p25_ns: f64,
    median_ns: f64,
    p75_ns: f64,
    max_ns: f64,
}

#[derive(Debug, Deserialize)]
struct Device {
    rank: i32,
    device: i32,
    name: Option<String>,
    busy_ns: i64,
    covered_ns: i64,
}

#[derive(Debug, Deserialize)]
struct Origin {
    origin: String,
    total_ns: i64,
}

/// GPU time outside the probed steps.
#[derive(Debug, Default, Deserialize)]
struct Unprobed {
    inferred_ns: Option<i64>,
    unexplained_ns: Option<i64>,
}

impl Unprobed {
    fn of(engine: &Engine, steps: &[Steps]) -> Result<Self> {
        if steps.iter().all(|steps| steps.probed == steps.steps) {
            return Ok(Self::default());
        }
        let mut rows = engine.fetch(
            "SELECT sum(inferred_ns) AS inferred_ns, sum(unexplained_ns) AS unexplained_ns
             FROM steps s RIGHT JOIN (
                 SELECT rank, step, sum(CASE WHEN op_inferred THEN dur_ns END) AS inferred_ns,
                        sum(CASE WHEN origin = 'none' AND op_id IS NULL AND op_inferred IS NULL
                                 THEN dur_ns END) AS unexplained_ns
                 FROM gpu_work GROUP BY rank, step
             ) w ON s.rank = w.rank AND s.step = w.step
             WHERE s.probed IS NOT TRUE",
        )?;
        Ok(rows.pop().unwrap_or_default())
    }
}

#[derive(Debug, Deserialize)]
struct Op {
    name: String,
    calls: i64,
    self_ns: Option<i64>,
    gpu_ns: Option<i64>,
}

#[derive(Debug, Deserialize)]
struct Kernel {
    name: String,
    calls: i64,
    total_ns: i64,
}

#[derive(Debug, Deserialize)]
struct Loss {
    source: String,
    reason: String,
    count: i64,
}

impl Loss {
    fn may_hide_work(&self) -> bool {
        losses::Loss::from_stored(&self.source, &self.reason).doubts(Doubt::DeviceTime)
    }
}

impl Summary {
    /// For a node's own copy of a trace that is elsewhere, with the ranks of other nodes.
    pub fn known_as(self, path: PathBuf) -> Self {
        Self {
            path,
            absent_ranks: None,
            ..self
        }
    }

    pub(crate) fn of(trace: &Snapshot, complete: bool) -> Result<Self> {
        let engine = Engine::new(trace, Budget::FRUGAL)?;
        let steps = engine.fetch("SELECT * FROM step_times ORDER BY rank")?;
        Ok(Self {
            path: trace.path().to_owned(),
            complete,
            absent_ranks: AbsentRanks::of(trace),
            processes: engine.fetch(
                "SELECT pid, host, command, end_ns - start_ns AS dur_ns FROM processes
                 ORDER BY rank, start_ns",
            )?,
            sources: engine.fetch(
                "SELECT DISTINCT source, start_ns IS NULL AS missing, note FROM sources
                 ORDER BY missing DESC, source, note",
            )?,
            unprobed: Unprobed::of(&engine, &steps)?,
            steps,
            inflation: engine.fetch("SELECT * FROM inflation ORDER BY rank")?,
            devices: engine.fetch("SELECT * FROM gpu_busy ORDER BY rank, device")?,
            origins: engine.fetch(
                "SELECT origin, sum(total_ns) AS total_ns FROM origin_totals GROUP BY origin",
            )?,
            // An op matters for its time on either side.
            ops: engine.fetch(&format!(
                "SELECT * FROM (
                     SELECT name, sum(calls) AS calls, sum(self_ns) AS self_ns,
                            sum(gpu_ns) AS gpu_ns
                     FROM op_totals GROUP BY name
                 ) ORDER BY coalesce(self_ns, 0) + coalesce(gpu_ns, 0) DESC, name LIMIT {TOP}"
            ))?,
            kernels: engine.fetch(&format!(
                "SELECT name, sum(calls) AS calls, sum(total_ns) AS total_ns FROM kernel_totals
                 GROUP BY name ORDER BY 3 DESC, name LIMIT {TOP}"
            ))?,
            losses: engine.fetch(
                "SELECT source, reason, sum(count) AS count FROM losses
                 GROUP BY source, reason ORDER BY source, 3 DESC, reason",
            )?,
        })
    }
}
