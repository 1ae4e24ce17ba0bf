//! The report's tables of collectives, and of the ranks that they tie together.

use tracer_query::text::{count, duration, metric, rank_list};

use super::table::{Cell, Table};
use crate::facts::{Report, Straggler};

impl Report {
    pub(crate) fn collective_table(&self) -> Table {
        let rows = &self.collectives;
        let about = "Over all ranks. Waiting lasts until the last rank comes. Bus bandwidth leaves \
            that out, and is counted as nccl-tests does.";
        let is_alone =
            self.stragglers.rows.is_empty() && rows.iter().any(|it| it.bus_bytes_per_s.is_some());
        let note = "No other rank's part in these was found, so their bandwidth counts waiting as \
            transfer: record all ranks together.";
        Table::of("Collectives", about, rows)
            .column("Collective", |it| {
                Cell::Text(format!("{} ({})", it.name, it.backend))
            })
            .column("Calls", |it| Cell::count(it.calls))
            .column("Total", |it| Cell::time(it.total_ns))
            .column("Waiting", |it| Cell::share(it.wait_ns, it.total_ns))
            .column("Bytes", |it| Cell::bytes(it.bytes))
            .column("Bus bandwidth", |it| {
                Cell::figure(it.bus_bytes_per_s, |it| metric(it, "B/s"))
            })
            .noting(is_alone.then(|| note.to_owned()))
            .whole()
    }

    pub(crate) fn straggler_table(&self) -> Table {
        let about = "Delay is how long the others waited for a rank, and wait how long it waited for \
            them. The last column is what it spends more time on than they do.";
        let doing = |it: &Straggler| Cell::words(it.doing.as_ref());
        Table::of("Late ranks", about, &self.stragglers.rows)
            .column("Rank", |it| Cell::number(it.rank))
            .column("Delay", |it| Cell::time(it.delay_ns))
            .column("A step", |it| Cell::time(it.step_delay_ns))
            .column("Came last", |it| Cell::fraction(Some(it.last_share)))
            .column("Wait", |it| Cell::time(it.wait_ns))
            .column("More time in", doing)
            .noting(self.clock_notes())
            .leaving_out(self.stragglers.left_out)
    }

    pub(crate) fn clock_notes(&self) -> Vec<String> {
        let rows = self.clock_offsets.rows.iter();
        let offsets: Vec<_> = rows
            .clone()
            .filter_map(|it| Some((it.offset_ns?, it.rank)))
            .filter(|it| it.0 != 0)
            .collect();
        let corrected = offsets
            .iter()
            .max_by_key(|it| it.0.abs())
            .map(|&(ns, rank)| {
                format!(
                    "The clocks of {} of {} ranks were corrected, by at most {} (rank {rank}).",
                    count(offsets.len() as i64),
                    count(self.rank_count()),
                    duration(ns.abs() as f64)
                )
            });
        let unknown: Vec<_> = rows
            .filter(|it| it.offset_ns.is_none())
            .map(|it| it.rank)
            .collect();
        let unknown = (!unknown.is_empty()).then(|| {
            format!(
                "No collectives tie the clock of {} to the others', so their waits may be wrong.",
                rank_list(&unknown)
            )
        });
        corrected.into_iter().chain(unknown).collect()
    }
}
