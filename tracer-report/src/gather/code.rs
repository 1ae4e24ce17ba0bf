//! A report's layers and lines, its slow steps, and what became of its memory.

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;
use tracer_query::engine::Engine;
use tracer_store::Source;

use super::first::{MOST_ROWS, first};
use crate::facts::Report;
use crate::facts::code::{Code, Spot};

const FEW: usize = 20;
/// As `sites::label`, for a row of `sites`.
const LAYER: &str =
    "CASE WHEN layer = '' THEN model WHEN layer < ':' THEN model || '.' || layer ELSE layer END";

pub(super) fn add(engine: &Engine, report: &mut Report) -> Result<()> {
    let has_rows = |table| {
        engine
            .fetch::<Value>(&format!("SELECT rank FROM {table} LIMIT 1"))
            .map(|it| !it.is_empty())
    };
    let (has_sites, has_stacks) = (has_rows("sites")?, report.recorded(Source::Stacks));
    let code = &mut report.code;
    add_steps(engine, code)?;
    code.memory_growth = engine.fetch(&format!(
        "SELECT * FROM memory_growth ORDER BY bytes_per_s DESC, rank LIMIT {FEW}"
    ))?;
    if has_rows("memory")? {
        code.live_memory = first(
            engine,
            "SELECT * FROM live_memory WHERE peak_bytes > 0",
            "device IS NULL, peak_bytes DESC, rank, source_line, layer",
            MOST_ROWS,
        )?;
        code.kept_memory = engine.fetch(&format!(
            "SELECT * FROM live_memory WHERE kept_steps >= 3 ORDER BY kept_bytes DESC, rank, source_line, layer LIMIT {FEW}"
        ))?;
    }
    code.deaths = engine.fetch(&format!(
        "SELECT p.rank, exit_code, signal, out_of_memory, failed_bytes, source_line, {LAYER} AS layer
         FROM processes p LEFT JOIN sites s ON s.id = p.site_id
         WHERE exit_code <> 0 OR signal IS NOT NULL ORDER BY end_ns LIMIT {MOST_ROWS}"
    ))?;
    if has_sites {
        add_layers(engine, code)?;
        add_spots(engine, code)?;
    }
    if has_sites || has_stacks {
        code.input_lines = input_lines(engine)?;
        report.source_lines = first(
            engine,
            "SELECT source_line, module, sum(cpu_ns) AS cpu_ns, sum(gpu_ns) AS gpu_ns, sum(host_ns) AS host_ns
             FROM source_lines GROUP BY source_line, module",
            "coalesce(greatest(cpu_ns, host_ns), 0) + coalesce(gpu_ns, 0) DESC, source_line, module",
            MOST_ROWS,
        )?;
    }
    Ok(())
}

fn add_steps(engine: &Engine, code: &mut Code) -> Result<()> {
    code.slow_steps = first(
        engine,
        "SELECT * FROM slow_steps",
        "dur_ns DESC, rank, step",
        MOST_ROWS,
    )?;
    if !code.slow_steps.rows.is_empty() {
        code.step_labels = engine.fetch(
            "SELECT label, count(*) AS steps, sum(dur_ns - usual_ns) AS excess_ns
             FROM slow_steps GROUP BY label ORDER BY excess_ns DESC, label",
        )?;
    }
    code.compilations = engine.fetch(&format!(
        "SELECT function, max(count) AS count, max(ns) AS total_ns, min(line) AS source_line FROM (
             SELECT function, count(*) AS count, sum(dur_ns) AS ns, min(source_line) AS line
             FROM compilations GROUP BY rank, function
         ) GROUP BY function ORDER BY total_ns DESC, function LIMIT {FEW}"
    ))?;
    Ok(())
}

fn add_layers(engine: &Engine, code: &mut Code) -> Result<()> {
    code.layers = first(
        engine,
        "SELECT model, CASE WHEN count(DISTINCT layer) = 1 THEN min(layer) ELSE family END AS layer,
                class, count(DISTINCT layer) AS repeats, sum(calls) AS calls,
                sum(forward_ns) AS forward_ns, sum(backward_ns) AS backward_ns,
                sum(self_forward_ns + coalesce(self_backward_ns, 0)) AS self_ns,
                first_value(source_line ORDER BY forward_ns + coalesce(backward_ns, 0) DESC) AS source_line
         FROM layers GROUP BY model, family, class",
        "self_ns DESC, model, layer, class",
        MOST_ROWS,
    )?;
    code.odd_layers = engine.fetch(&format!(
        "SELECT * FROM (
             SELECT *, row_number() OVER (PARTITION BY model, layer, direction ORDER BY total_ns DESC, rank) AS place
             FROM odd_layers
         ) WHERE place = 1 ORDER BY total_ns - usual_ns DESC, layer LIMIT {FEW}"
    ))?;
    code.graph_breaks = engine.fetch(&format!(
        "SELECT DISTINCT function, source_line FROM graph_breaks ORDER BY source_line LIMIT {MOST_ROWS}"
    ))?;
    let shares: Vec<Code> = engine.fetch(
        "SELECT CAST(sum(placed_ns) AS DOUBLE) / nullif(sum(total_ns), 0) AS sourced_share FROM site_coverage",
    )?;
    code.sourced_share = shares.first().and_then(|it| it.sourced_share);
    Ok(())
}

fn add_spots(engine: &Engine, code: &mut Code) -> Result<()> {
    let spots = |table: &str, ns: &str, condition: &str| {
        engine.fetch::<Spot>(&format!(
            "SELECT source_line, function, layer, sum(ns) AS total_ns FROM (
                 SELECT source_line, function, {LAYER} AS layer, {ns} AS ns
                 FROM {table} t JOIN sites s ON s.id = t.site_id
                 WHERE {ns} > 0 AND source_line IS NOT NULL AND {condition}
             ) GROUP BY source_line, function, layer ORDER BY total_ns DESC, source_line LIMIT {FEW}"
        ))
    };
    code.sleep_lines = spots("site_totals", "asleep_ns", "activity IS NULL")?;
    code.python_lines = spots(
        "site_totals",
        "between_ns",
        "activity IS NULL AND stack NOT LIKE '%run_backward%'",
    )?;
    let longest = "standstill_ns = (SELECT max(standstill_ns) FROM site_coverage)
        AND t.rank NOT IN (SELECT rank FROM processes WHERE exit_code = 0)";
    code.standstill = spots("site_coverage", "standstill_ns", longest)?
        .into_iter()
        .next();
    Ok(())
}

fn input_lines(engine: &Engine) -> Result<Vec<Spot>> {
    #[derive(Deserialize)]
    struct Row {
        source_line: String,
        module: Option<String>,
        total_ns: i64,
        stack: String,
    }
    let rows: Vec<Row> = engine.fetch(&format!(
        "SELECT source_line, module, sum(total_ns) AS total_ns, min(stack) AS stack FROM input_lines
         WHERE source_line IS NOT NULL GROUP BY source_line, module ORDER BY total_ns DESC, source_line LIMIT {MOST_ROWS}"
    ))?;
    let spot = |row: Row| {
        let place = format!(" ({})", row.source_line);
        Spot {
            function: row
                .stack
                .rsplit(';')
                .find_map(|it| it.strip_suffix(&place))
                .map(str::to_owned),
            layer: row
                .module
                .and_then(|it| it.rsplit('/').next().map(str::to_owned)),
            source_line: row.source_line,
            total_ns: row.total_ns,
        }
    };
    Ok(rows.into_iter().map(spot).collect())
}
