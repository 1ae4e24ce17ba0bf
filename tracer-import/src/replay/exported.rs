//! Turns the rows that an export lists back into those of the writer.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tracer_join::is_interval;
use tracer_store::collectives::Detail;
use tracer_store::names::Names;
use tracer_store::rows::{
    CollectiveRow, Label, NamedSink, Serial, Sink, StepPhase, StepSource, SystemRow,
};
use tracer_store::sites::{Site, SiteId};
use tracer_store::system::{Counter, Sample, Stall, Stay, SystemEvent, Thread, ThreadState};
use tracer_store::writer::Writer;
use tracer_store::{InflationRow, Table};

use crate::parsed::{ExportedRow, site_number, word};

/// What a step's span does not say.
pub struct StepFacts {
    pub probed: bool,
    pub source: StepSource,
    pub microbatches: Option<u64>,
    /// As the job saw it.
    pub tid: Option<i64>,
    pub phase: Option<StepPhase>,
}

/// The rows that the join has to see. The others go straight to the writer.
#[derive(Default)]
pub struct Restored {
    pub steps: BTreeMap<u32, StepFacts>,
    pub collectives: Vec<CollectiveRow>,
    /// By their numbers in the export.
    pub sites: FxHashMap<u32, SiteId>,
    columns: BTreeMap<&'static str, Vec<String>>,
}

impl Restored {
    /// `None` if the row lacks something that its table needs.
    pub fn add(&mut self, exported: &ExportedRow, pid: u32, writer: &mut Writer) -> Option<()> {
        let table = exported.table();
        let columns = self.columns.entry(table.name());
        let row = Row {
            exported,
            columns: columns.or_insert_with(|| ExportedRow::columns_of(table)),
            names: writer.names(),
        };
        match table {
            Table::Steps => {
                let facts = StepFacts {
                    probed: row.number::<u8>("probed")? != 0,
                    source: row.label("source")?,
                    microbatches: row.number("microbatches"),
                    tid: row.number("tid"),
                    phase: row.label("phase"),
                };
                self.steps.insert(row.number("step")?, facts);
            }
            Table::Collectives => self.collectives.push(row.collective()?),
            Table::Sites => {
                let (number, site) = (site_number(row.number("id")?), row.site());
                self.sites.extend(writer.site(site).map(|it| (number, it)));
            }
            Table::Inflation => {
                let row = row.inflation()?;
                writer.inflation(row);
            }
            _ => {
                let (step, event) = (row.number("step"), row.system(pid, &self.sites)?);
                writer.system(SystemRow { step, event });
            }
        }
        Some(())
    }
}

struct Row<'a> {
    exported: &'a ExportedRow,
    columns: &'a [String],
    names: &'a Names,
}

impl Row<'_> {
    fn collective(&self) -> Option<CollectiveRow> {
        Some(CollectiveRow {
            detail: Detail {
                operation: self.label("name")?,
                bytes: self.number("bytes"),
                communicator: self.number("communicator"),
                group_size: self.number("group_size"),
                group_rank: self.number("group_rank"),
                sequence: self.number("sequence"),
            },
            backend: self.label("backend")?,
            status: self.label("status")?,
            step: self.number("step"),
            start_ns: self.times("start_ns")?.start,
            dur_ns: self.number("dur_ns"),
            called: self.number("called_ns").map(|ns| (self.exported.tid(), ns)),
            // The join finds these again, under their new ids.
            call: self.number::<i64>("call_id").map(|_| Serial::MIN),
            op: self.number::<i64>("op_id").map(|_| Serial::MIN),
            stream: self.number("stream"),
        })
    }

    fn inflation(&self) -> Option<InflationRow> {
        Some(InflationRow {
            part: word(self.text("part")?)?,
            steps: self.number("steps")?,
            step_ns: self.number("step_ns"),
            share: self.real("share"),
            interval: self.real("low").zip(self.real("high")),
            note: self.text("note").map(str::to_owned),
        })
    }

    fn site(&self) -> Site {
        let shared = |column| self.text(column).map(Arc::from);
        Site {
            source_line: shared("source_line"),
            function: shared("function"),
            layers: Site::layers_from(self.text("layers").unwrap_or_default()),
            activity: self.label("activity"),
            compiled: shared("compiled"),
            stack: shared("stack"),
        }
    }

    fn system(&self, own_pid: u32, sites: &FxHashMap<u32, SiteId>) -> Option<SystemEvent> {
        let thread = Thread {
            child: self.number("pid").filter(|&pid| pid != own_pid),
            tid: self.exported.tid(),
        };
        let shared = |column| self.text(column).map(Arc::from);
        Some(match self.exported.table() {
            Table::ThreadStates => SystemEvent::State(ThreadState {
                thread,
                name: shared("name"),
                state: self.label("state")?,
                times: self.times("start_ns")?,
            }),
            Table::Stalls => SystemEvent::Stall(Stall {
                thread,
                cause: self.label("cause")?,
                detail: self.text("detail").and_then(word),
                times: self.times("start_ns")?,
            }),
            Table::Stays => SystemEvent::Stay(Stay {
                thread,
                site: *sites.get(&site_number(self.number("site_id")?))?,
                basis: self.label("basis")?,
                times: self.times("start_ns")?,
            }),
            Table::Samples => SystemEvent::Sample(Sample {
                thread,
                time_ns: self.times("time_ns")?.start,
                period_ns: self.number("period_ns")?,
                stack: shared("stack"),
                native_stack: shared("native_stack"),
                source_line: shared("source_line"),
                module: shared("module"),
            }),
            Table::Counters => SystemEvent::Counter(Counter {
                name: word(self.text("name")?)?,
                device: self.number("device"),
                time_ns: self.times("time_ns")?.start,
                value: self.real("value")?,
            }),
            _ => return None,
        })
    }

    fn index(&self, column: &str) -> Option<usize> {
        self.columns.iter().position(|it| it == column)
    }

    fn number<T: TryFrom<i64>>(&self, column: &str) -> Option<T> {
        self.exported.integer(self.index(column)?)?.try_into().ok()
    }

    fn real(&self, column: &str) -> Option<f64> {
        self.exported.real(self.index(column)?)
    }

    fn text(&self, column: &str) -> Option<&str> {
        self.exported.text(self.index(column)?, self.names)
    }

    fn label<L: Label>(&self, column: &str) -> Option<L> {
        L::from_text(self.text(column)?)
    }

    fn times(&self, column: &str) -> Option<Range<i64>> {
        let start_ns: i64 = self.number(column)?;
        let end_ns = start_ns.checked_add(self.number("dur_ns").unwrap_or(0))?;
        is_interval(start_ns, end_ns).then_some(start_ns..end_ns)
    }
}
