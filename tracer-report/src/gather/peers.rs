//! A report's collectives, and the ranks that they tie together.

use anyhow::Result;
use tracer_query::engine::Engine;

use super::first::{MOST_RANKS, first};
use crate::facts::Report;

pub(super) fn gather(engine: &Engine) -> Result<Report> {
    if engine
        .fetch::<serde_json::Value>("SELECT rank FROM collectives LIMIT 1")?
        .is_empty()
    {
        return Ok(Report::default());
    }
    Ok(Report {
        collectives: engine.fetch(
            "SELECT name, backend, sum(calls) AS calls, sum(total_ns) AS total_ns,
                    sum(wait_ns) AS wait_ns, sum(bytes) AS bytes,
                    1e9 * sum(bus_bytes) / nullif(sum(moving_ns), 0) AS bus_bytes_per_s
             FROM collective_groups GROUP BY name, backend ORDER BY total_ns DESC, name, backend",
        )?,
        hangs: first(engine, "SELECT * FROM hangs", "entered, rank", MOST_RANKS)?,
        clock_offsets: first(engine, "SELECT * FROM clock_offsets", "rank", MOST_RANKS)?,
        stragglers: first(
            engine,
            "SELECT * FROM stragglers",
            "delay_ns DESC, rank",
            MOST_RANKS,
        )?,
        ..Report::default()
    })
}
