//! A report's lists of operators, kernels, syncs, copies and memory.

use anyhow::Result;
use serde::Deserialize;
use tracer_query::engine::Engine;

use super::first::{MOST_ROWS, first};
use crate::facts::{Kernel, Listed, MemoryPoint, MemoryTimeline, Operator, Report};

const MOST_TIMELINES: usize = 8;

/// A report with only the lists that depend on ops.
pub(super) fn of_ops(engine: &Engine) -> Result<Report> {
    Ok(Report {
        operators: operators(engine, "kind, name", "operators")?,
        operators_by_shape: operators(
            engine,
            "kind, name, input_shapes",
            "operators_by_shape WHERE input_shapes IS NOT NULL",
        )?,
        kernels: kernels(engine)?,
        categories: engine.fetch(
            "SELECT category, sum(calls) AS calls, sum(short_calls) AS short_calls,
                    sum(total_ns) AS total_ns, sum(tensor_core_ns) AS tensor_core_ns,
                    sum(tensor_core_unknown_ns) AS tensor_core_unknown_ns
             FROM kernel_categories GROUP BY category ORDER BY total_ns DESC, category",
        )?,
        syncs: first(
            engine,
            "SELECT op, outer_op, call, sum(calls) AS calls, sum(total_ns) AS total_ns,
                    max(max_ns) AS max_ns
             FROM blocking_syncs GROUP BY op, outer_op, call",
            "total_ns DESC NULLS LAST, calls DESC, op, outer_op, call",
            MOST_ROWS,
        )?,
        ..Report::default()
    })
}

fn operators(engine: &Engine, key: &str, rows: &str) -> Result<Listed<Operator>> {
    let query = format!(
        "SELECT {key}, sum(calls) AS calls, sum(flops) AS flops,
                sum(self_host_ns) AS self_host_ns, sum(total_host_ns) AS total_host_ns,
                sum(self_device_ns) AS self_device_ns, sum(total_device_ns) AS total_device_ns,
                1e9 * sum(timed_flops) / sum(timed_ns) AS flops_per_s
         FROM {rows} GROUP BY {key}"
    );
    let order = format!("coalesce(self_host_ns, 0) + coalesce(self_device_ns, 0) DESC, {key}");
    first(engine, &query, &order, MOST_ROWS)
}

fn kernels(engine: &Engine) -> Result<Listed<Kernel>> {
    #[derive(Deserialize)]
    struct Row {
        #[serde(flatten)]
        kernel: Kernel,
        grid_x: Option<i64>,
        grid_y: Option<i64>,
        grid_z: Option<i64>,
        block_x: Option<i64>,
        block_y: Option<i64>,
        block_z: Option<i64>,
    }
    const LAUNCH: &str = "grid_x, grid_y, grid_z, block_x, block_y, block_z, registers,
                          shared_memory, occupancy, occupancy_limiter, blocks_per_sm";
    let query = format!(
        "WITH launches AS (
             SELECT name, {LAUNCH}, sum(calls) AS runs, sum(total_ns) AS ns,
                    min(min_ns) AS shortest, max(max_ns) AS longest
             FROM kernel_launches GROUP BY name, {LAUNCH}
         ),
         named AS (
             SELECT name, {LAUNCH}, row_number() OVER all_of AS place,
                    sum(runs) OVER all_of AS calls, sum(ns) OVER all_of AS total_ns,
                    min(shortest) OVER all_of AS min_ns, max(longest) OVER all_of AS max_ns
             FROM launches
             WINDOW all_of AS (PARTITION BY name ORDER BY ns DESC, grid_x, grid_y, grid_z
                               ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)
         ),
         launchers AS (
             SELECT name, first_value(op ORDER BY runs DESC, op) AS op
             FROM (SELECT name, op, sum(calls) AS runs FROM kernel_groups
                   WHERE op IS NOT NULL GROUP BY name, op)
             GROUP BY name
         )
         SELECT n.*, op, kernel_category(n.name) AS category,
                uses_tensor_cores(n.name) AS tensor_cores
         FROM named n LEFT JOIN launchers l ON l.name = n.name WHERE place = 1"
    );
    let listed: Listed<Row> = first(engine, &query, "total_ns DESC, name", MOST_ROWS)?;
    let whole = |[x, y, z]: [Option<i64>; 3]| Some([x?, y?, z?]);
    let rows = listed.rows.into_iter().map(|it| Kernel {
        grid: whole([it.grid_x, it.grid_y, it.grid_z]),
        block: whole([it.block_x, it.block_y, it.block_z]),
        ..it.kernel
    });
    Ok(Listed {
        rows: rows.collect(),
        left_out: listed.left_out,
    })
}

/// Adds the copies too.
pub(super) fn add_memory(engine: &Engine, report: &mut Report) -> Result<()> {
    #[derive(Deserialize)]
    struct Row {
        rank: i32,
        device: Option<i32>,
        #[serde(flatten)]
        point: MemoryPoint,
    }
    report.copies = engine.fetch(
        "SELECT kind, pageable, sum(copies) AS copies, sum(bytes) AS bytes,
                sum(total_ns) AS total_ns,
                1e9 * sum(bytes) / nullif(sum(sized_ns), 0) AS bytes_per_s
         FROM copy_bandwidth GROUP BY kind, pageable ORDER BY total_ns DESC, kind, pageable",
    )?;
    report.memory_peaks = first(
        engine,
        "SELECT * FROM memory_peaks",
        "device IS NULL, peak_allocated_bytes DESC NULLS LAST, rank, device",
        MOST_ROWS,
    )?;
    let peaks = report.memory_peaks.rows.iter();
    let peaks = peaks.filter(|it| it.peak_allocated_bytes.is_some());
    let peaks: Vec<_> = peaks.take(MOST_TIMELINES).collect();
    if peaks.is_empty() {
        return Ok(());
    }
    let ranks: Vec<_> = peaks.iter().map(|it| it.rank.to_string()).collect();
    let rows: Vec<Row> = engine.fetch(&format!(
        "SELECT * FROM memory_timeline WHERE rank IN ({}) ORDER BY time_ns",
        ranks.join(", ")
    ))?;
    let timelines = peaks.iter().map(|peak| {
        let own = |row: &&Row| (row.rank, row.device) == (peak.rank, peak.device);
        MemoryTimeline {
            rank: peak.rank,
            device: peak.device,
            points: rows.iter().filter(own).map(|it| it.point.clone()).collect(),
        }
    });
    report.memory_timelines = timelines.collect();
    Ok(())
}
