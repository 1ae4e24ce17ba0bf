//! The report's tables of idle causes and counters.

use tracer_query::text::{duration, metric};
use tracer_store::Source;

use super::table::{Cell, Table};
use crate::facts::{Basis, CounterRange, Report};

/// A device that idles for less of the time than this is not worth a table of causes.
const LEAST_IDLE: f64 = 0.05;

impl Report {
    pub(crate) fn cause_table(&self) -> Table {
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
        let sources =
            [Source::ThreadStates, Source::Gc, Source::Gil].map(|it| self.source_notes(it));
        let mut notes = sources.concat();
        notes.dedup();
        let is_blind = self.statuses(Source::ThreadStates).next().is_none();
        notes.extend(is_blind.then(|| {
            "There are no thread states, so sleep, collections, GIL waits, preemption and file I/O \
             pass for other causes. systrace records them above --level minimal."
                .to_owned()
        }));
        Table::of(title, about, &rows)
            .column("Cause", |it| Cell::Text(it.label()))
            .column("A step", |it| {
                Cell::figure(step_ns.map(|ns| ns * it.share), duration)
            })
            .column("Share", |it| {
                Cell::share((it.share * 1e9) as i64, 1_000_000_000)
            })
            .column("Remedy", |it| Cell::Text(it.remedy.clone()))
            .noting(notes)
            .whole()
    }

    pub(crate) fn counter_table(&self) -> Table {
        let cell = |it: &CounterRange, value| match it.name.ends_with("_bytes") {
            true => Cell::figure(value, |bytes| metric(bytes, "B")),
            false => Cell::figure(value, |it| {
                format!("{it:.0$}", if it < 10.0 { 2 } else { 0 })
            }),
        };
        Table::of(
            "Counters",
            "Over all ranks and devices. The mean of a 0 or 1 is a share of the time.",
            &self.counters,
        )
        .column("Counter", |it| Cell::Text(it.name.clone()))
        .column("Mean", |it| cell(it, it.mean))
        .column("Least", |it| cell(it, it.min))
        .column("Most", |it| cell(it, it.max))
        .noting(self.source_notes(Source::Nvml))
        .whole()
    }
}
