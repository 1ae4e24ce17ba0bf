//! The timeline in Chrome's trace event format, spelt as PyTorch's own profiler (Kineto) does.
//!
//! Each rank's rows stream past in order of start. `slices` says what a row looks like, `tracks`
//! and `lanes` where it goes, `arrows` what it is linked to, and `events` writes it down.

mod arrows;
mod events;
mod lanes;
mod slices;
mod tracks;

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use tracer_store::Table;

use self::arrows::{Arrows, End};
use self::events::Events;
use self::slices::{Link, Slices};
use self::tracks::Tracks;
use crate::engine::{Budget, Engine};
use crate::parts::{self, InStartOrder, RowGroup};

/// Where times are equal, a row of an earlier table encloses one of a later.
const TABLES: [Table; 5] = [
    Table::Steps,
    Table::Ops,
    Table::RuntimeCalls,
    Table::Kernels,
    Table::Copies,
];

/// What an export wrote.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExportStats {
    /// Rows written: one slice for each op, call, kernel, copy and step.
    pub events: u64,
    /// Arrows from a call to the device work that it launched.
    pub arrows: u64,
    /// Rows left out because their times are impossible. A capture stores none.
    pub left_out: u64,
}

pub(crate) fn export(trace: &Path, complete: bool, out: &mut dyn Write) -> Result<ExportStats> {
    let engine = Engine::new(trace, Budget::FRUGAL)?;
    let ranks = parts::by_rank(parts::row_groups(trace, &TABLES, "start_ns")?);
    let starts = ranks.values().map(|groups| first_start(groups));
    let starts = starts.collect::<Result<Vec<_>>>()?;
    let base_ns = starts.into_iter().flatten().min().unwrap_or(0);

    let mut tracks = Tracks::new(&engine)?;
    let mut events = Events::begin(out, base_ns, header(&engine, complete)?)?;
    let mut stats = ExportStats::default();
    for (rank, groups) in ranks {
        let mut rows = InStartOrder::<Slices>::new(groups);
        let mut arrows = Arrows::default();
        while let Some((slices, row)) = rows.next_row()? {
            let Some(slice) = slices.get(row) else {
                stats.left_out += 1;
                continue;
            };
            let track = tracks.place(rank, &slice, &mut events)?;
            events.slice(track, &slice, |args| slices.write_args(row, args))?;
            stats.events += 1;

            let end = End::new(track, &slice);
            let mut draw = |call: End, work: End| {
                if let Some(arrival_ns) = work.arrival_from(&call) {
                    stats.arrows += 1;
                    let (from, to) = ((call.track, call.start_ns), (work.track, arrival_ns));
                    events.arrow(stats.arrows, from, to)?;
                }
                Ok(())
            };
            match slice.link {
                Link::None => {}
                Link::Launches(call_id) => arrows.call(call_id, end, &mut draw)?,
                Link::LaunchedBy(call_id) => arrows.work(call_id, end, &mut draw)?,
            }
        }
    }
    events.finish()?;
    Ok(stats)
}

fn first_start(groups: &[RowGroup]) -> Result<Option<i64>> {
    let mut rows = InStartOrder::<Slices>::new(groups.iter().cloned());
    while let Some((slices, row)) = rows.next_row()? {
        if let Some(slice) = slices.get(row) {
            return Ok(Some(slice.start_ns));
        }
    }
    Ok(None)
}

/// The members of the file's top level that come before its events.
fn header(engine: &Engine, complete: bool) -> Result<Vec<(&'static str, Value)>> {
    let rows = |sql: &str| engine.fetch::<Value>(sql);
    let devices = rows(
        r#"SELECT rank, device AS id, name, memory_bytes AS "totalGlobalMem",
                  TRY_CAST(split_part(compute_capability, '.', 1) AS INT) AS "computeMajor",
                  TRY_CAST(split_part(compute_capability, '.', 2) AS INT) AS "computeMinor",
                  multiprocessors AS "numSms"
           FROM devices ORDER BY rank, device"#,
    )?;
    let metadata = json!({
        "exporter": concat!("systrace ", env!("CARGO_PKG_VERSION")),
        "complete": complete,
        "processes": rows("SELECT * FROM processes ORDER BY rank, pid")?,
        "sources": rows("SELECT * FROM sources ORDER BY rank, source, start_ns")?,
        "losses": rows(
            "SELECT rank, source, reason, sum(count) AS count FROM losses
             GROUP BY rank, source, reason ORDER BY rank, source, reason"
        )?,
    });
    Ok(vec![
        ("schemaVersion", 1.into()),
        ("displayTimeUnit", "ns".into()),
        ("deviceProperties", devices.into()),
        ("metadata", metadata),
    ])
}
