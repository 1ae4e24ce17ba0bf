//! Fills a report from the views. The parts that need different passes are fetched side by side.

mod code;
mod first;
mod lists;
mod peers;
mod replay;
mod roofline;
pub(crate) mod serving;
mod system;
pub(crate) mod times;

use std::{panic, thread};

use anyhow::Result;
use tracer_query::engine::{Budget, Engine};
use tracer_query::parts::Snapshot;
use tracer_query::passes::path::{Change, Steps};
use tracer_query::{AbsentRanks, Trace};

use self::first::{MOST_RANKS, MOST_ROWS, first};
use crate::facts::Report;
use crate::kernels::KernelLimits;

/// What a report has only if it is asked.
#[derive(Default)]
pub struct Request<'a> {
    pub what_if: Vec<Change>,
    pub has_timelines: bool,
    /// A trace that holds Nsight Compute's metrics.
    pub metrics: Option<&'a Trace>,
}

impl Report {
    pub fn of(trace: &Trace) -> Result<Self> {
        Self::requested(trace, &Request::default())
    }

    pub fn requested(trace: &Trace, request: &Request<'_>) -> Result<Self> {
        let snapshot = trace.snapshot()?;
        let mut report = gather(&Engine::new(&snapshot, Budget::for_report())?, &snapshot)?;
        replay::add(&Steps::of(&snapshot)?, request, &mut report)?;
        let limits = request.metrics.map(|it| KernelLimits::of(it, Some(trace)));
        report.kernel_limits = limits.transpose()?;
        Ok(report)
    }
}

fn gather(engine: &Engine, trace: &Snapshot) -> Result<Report> {
    thread::scope(|scope| {
        let tables = scope.spawn(|| lists::of_ops(engine));
        let times = scope.spawn(|| times::gather(engine));
        let mut report = about_capture(engine, trace)?;
        lists::add_memory(engine, &mut report)?;
        system::add_counters(engine, &mut report)?;
        report.serving = serving::phases(engine)?;
        code::add(engine, &mut report)?;
        let causes = system::cause_totals(engine)?;
        let peers = peers::gather(engine)?;
        let tables = tables.join().unwrap_or_else(|it| panic::resume_unwind(it));
        let times = times.join().unwrap_or_else(|it| panic::resume_unwind(it));
        let (tables, times) = (tables?, times?);
        let mut report = Report {
            steps: times.steps,
            step_series: times.step_series,
            host: times.host,
            device: times.device,
            device_in_steps: times.device_in_steps,
            launches: times.launches,
            ranks: times.ranks,
            devices: times.devices,
            operators: tables.operators,
            operators_by_shape: tables.operators_by_shape,
            kernels: tables.kernels,
            categories: tables.categories,
            syncs: tables.syncs,
            collectives: peers.collectives,
            stragglers: peers.stragglers,
            hangs: peers.hangs,
            clock_offsets: peers.clock_offsets,
            ..report
        };
        report.idle_causes = system::ranked(causes, &report);
        system::add_calls(engine, &mut report)?;
        report.roofline = roofline::gather(engine, &report)?;
        Ok(report)
    })
}

/// A report with only what the small tables say.
pub(crate) fn about_capture(engine: &Engine, trace: &Snapshot) -> Result<Report> {
    Ok(Report {
        complete: trace.is_complete(),
        absent_ranks: AbsentRanks::of(trace),
        processes: first(
            engine,
            "SELECT *, end_ns - start_ns AS dur_ns FROM processes",
            "rank, start_ns",
            MOST_RANKS,
        )?,
        sources: first(
            engine,
            "SELECT source, start_ns IS NULL AS missing, note, count(DISTINCT rank) AS ranks
             FROM sources GROUP BY 1, 2, 3",
            "missing DESC, source, note",
            MOST_ROWS,
        )?,
        losses: first(
            engine,
            "SELECT source, reason, sum(count) AS count FROM losses GROUP BY source, reason",
            "count DESC, source, reason",
            MOST_ROWS,
        )?,
        inflation: first(engine, "SELECT * FROM inflation", "rank, part", MOST_RANKS)?,
        ..Report::default()
    })
}
