//! The report's tables of idle causes, counters and source lines.

use super::model::{CounterRange, Report};
use super::table::{Cell, Table, metric};
use super::verdict::Basis;
use crate::summary::units::duration;

/// A device that idles for less of the time than this is not worth a table of causes.
const LEAST_IDLE: f64 = 0.05;

impl Report {
    pub(super) fn cause_table(&self) -> Table {
        let basis = Basis::of(self);
        let (title, about) = match basis {
            Some(_) => (
                "Causes of idle time",
                "What the launching thread did while the device was idle.",
            ),
            None => (
                "Where a step's time goes",
                "What the main thread did. host_ops is the computing itself.",
            ),
        };
        let is_notable = self.idle_causes.iter().map(|it| it.share).sum::<f64>() >= LEAST_IDLE;
        let rows: Vec<_> = (self.idle_causes.iter())
            .filter(|it| is_notable && it.share >= 0.001)
            .collect();
        let step_ns = (self.mean_step_ns()).filter(|_| basis.is_none_or(|it| it.of_steps));
        let sources = ["thread_states", "gc", "gil"].map(|it| self.source_notes(it));
        let mut notes = sources.concat();
        notes.dedup();
        let is_blind = !self
            .sources
            .rows
            .iter()
            .any(|it| it.source == "thread_states");
        notes.extend(is_blind.then(|| {
            "There are no thread states, so sleep, collections, GIL waits, preemption and file I/O \
             pass for other causes. systrace records them above --level minimal."
                .to_owned()
        }));
        Table::new(title, about)
            .column("Cause", &rows, |it| Cell::Text(it.label()))
            .column("A step", &rows, |it| {
                Cell::figure(step_ns.map(|ns| ns * it.share), duration)
            })
            .column("Share", &rows, |it| {
                Cell::share((it.share * 1e9) as i64, 1_000_000_000)
            })
            .column("Remedy", &rows, |it| Cell::Text(it.remedy.clone()))
            .noting(notes)
    }

    pub(super) fn counter_table(&self) -> Table {
        let rows = &self.counters;
        let cell = |it: &CounterRange, value| match it.name.ends_with("_bytes") {
            true => Cell::figure(value, |bytes| metric(bytes, "B")),
            false => Cell::figure(value, |it| {
                format!("{it:.0$}", if it < 10.0 { 2 } else { 0 })
            }),
        };
        Table::new(
            "Counters",
            "Over all ranks and devices. The mean of a 0 or 1 is a share of the time.",
        )
        .column("Counter", rows, |it| Cell::Text(it.name.clone()))
        .column("Mean", rows, |it| cell(it, it.mean))
        .column("Least", rows, |it| cell(it, it.min))
        .column("Most", rows, |it| cell(it, it.max))
        .noting(self.source_notes("nvml"))
    }

    pub(super) fn source_table(&self) -> Table {
        let rows = &self.source_lines.rows;
        let about = "The innermost line of the job's own code. GPU time is of the kernels that it \
            likely launched.";
        Table::new("Source lines, sampled", about)
            .column("Line", rows, |it| Cell::Path(it.source_line.clone()))
            .column("Module", rows, |it| {
                it.module.clone().map_or(Cell::Unknown, Cell::Path)
            })
            .column("CPU", rows, |it| Cell::time(it.cpu_ns))
            .column("GPU", rows, |it| Cell::time(it.gpu_ns))
            .noting(self.source_notes("stacks"))
            .leaving_out(self.source_lines.left_out)
    }
}
