//! What a capture prints when it ends. This file gathers the facts from the views, and `page` lays
//! them out.

mod page;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use serde::Deserialize;
use tracer_query::Trace;
use tracer_query::engine::{Budget, Engine};

use crate::facts::{Operator, Report, Steps};
use crate::gather::times::steps_by_rank;
use crate::gather::{about_capture, serving};

/// How many ops, and how many kernels, are listed.
const TOP: usize = 5;

/// A trace at a glance. Its `Display` is a page of at most 100 columns, safe for a terminal.
#[derive(Debug)]
pub struct Summary {
    path: PathBuf,
    /// What the small tables say, and the top ops and kernels. The rest needs too much memory.
    facts: Report,
    steps: BTreeMap<i32, Steps>,
    devices: Vec<BusyTime>,
    origins: Vec<OriginTime>,
    unprobed: Unprobed,
}

#[derive(Debug, Deserialize)]
struct BusyTime {
    rank: i32,
    device: i32,
    name: Option<String>,
    busy_ns: i64,
    covered_ns: i64,
}

#[derive(Debug, Deserialize)]
struct OriginTime {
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
    fn of(engine: &Engine, steps: &BTreeMap<i32, Steps>) -> Result<Self> {
        if steps.values().all(|steps| steps.probed == steps.steps) {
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

impl Summary {
    /// For a node's own copy of a trace that is elsewhere, with the ranks of other nodes.
    pub fn known_as(mut self, path: PathBuf) -> Self {
        self.facts.absent_ranks = None;
        Self { path, ..self }
    }

    /// Its memory does not grow with the trace's rows.
    pub fn of(trace: &Trace) -> Result<Self> {
        let trace = trace.snapshot()?;
        let engine = Engine::new(&trace, Budget::FRUGAL)?;
        let steps = steps_by_rank(&engine)?;
        let mut facts = about_capture(&engine, &trace)?;
        facts.losses.rows.sort_by(|a, b| a.source.cmp(&b.source));
        facts.serving = serving::phases(&engine)?;
        facts.operators.rows = top_ops(&engine)?;
        facts.kernels.rows = engine.fetch(&format!(
            "SELECT name, sum(calls) AS calls, sum(total_ns) AS total_ns FROM kernel_totals
             GROUP BY name ORDER BY 3 DESC, name LIMIT {TOP}"
        ))?;
        Ok(Self {
            path: trace.path().to_owned(),
            facts,
            unprobed: Unprobed::of(&engine, &steps)?,
            steps,
            devices: engine.fetch("SELECT * FROM gpu_busy ORDER BY rank, device")?,
            origins: engine.fetch(
                "SELECT origin, sum(total_ns) AS total_ns FROM origin_totals GROUP BY origin",
            )?,
        })
    }
}

/// The report's self times, without its tree of all ops. An op matters for its time on either side,
/// and its device time here has the kernels that were inferred too.
fn top_ops(engine: &Engine) -> Result<Vec<Operator>> {
    engine.fetch(&format!(
        "WITH totals AS (
             SELECT name, sum(calls) AS calls, sum(self_ns) AS self_ns, sum(gpu_ns) AS gpu_ns
             FROM op_totals GROUP BY name
         ),
         cuda_calls AS (
             SELECT op_name(op_id) AS name, sum(dur_ns) AS ns FROM runtime_calls
             WHERE op_kind(op_id) = 'op' AND op_status(op_id) IN ('ok', 'unwound') GROUP BY 1
         )
         SELECT * FROM (
             SELECT 'op' AS kind, t.name, calls, gpu_ns AS self_device_ns,
                    self_ns - least(coalesce(ns, 0), self_ns) AS self_host_ns
             FROM totals t LEFT JOIN cuda_calls c ON c.name = t.name
         ) ORDER BY coalesce(self_host_ns, 0) + coalesce(self_device_ns, 0) DESC, name LIMIT {TOP}"
    ))
}
