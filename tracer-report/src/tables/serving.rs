//! The table of a server's steps, in the report and in the summary.

use tracer_query::text::{duration, percent};

use super::table::{Cell, Table};
use crate::facts::{Report, Serving};

impl Report {
    pub(crate) fn serving_table(&self) -> Table {
        let about = "A step lasts until its last work on the device has ended. Between is the \
            host's mean working time before one, and Waiting the share of the time with no work.";
        let rows = &self.serving.rows;
        let has_ranks = rows.iter().any(|it| it.rank != rows[0].rank);
        let has_phases = rows.iter().any(|it| it.phase.is_some());
        let name = |it: &Serving| {
            let phase = if has_phases { it.name() } else { "requests" };
            Cell::Text(match has_ranks {
                true => format!("rank {}, {phase}", it.rank),
                false => phase.to_owned(),
            })
        };
        Table::of("Serving", about, rows)
            .column("Phase", name)
            .column("Steps", |it| Cell::count(it.steps))
            .column("p50", |it| Cell::figure(it.p50_ns, duration))
            .column("p95", |it| Cell::figure(it.p95_ns, duration))
            .column("p99", |it| Cell::figure(it.p99_ns, duration))
            .page_column("Slowest", |it| Cell::time(it.max_ns))
            .page_column("Total", |it| Cell::time(it.total_ns))
            .column("Between", |it| Cell::figure(it.mean_between_ns, duration))
            .column("Waiting", |it| Cell::figure(it.waiting_share, percent))
            .leaving_out(self.serving.left_out)
    }
}
