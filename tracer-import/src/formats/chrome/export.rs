//! What systrace's own export holds beyond PyTorch's spelling.

use std::ops::Range;

use anyhow::Result;
use serde_json::Value as Json;
use tracer_store::losses::Loss;
use tracer_store::rows::{Label, Status};
use tracer_store::{Source, Table};

use super::{Reader, Span};
use crate::json::Value;
use crate::parsed::{Capture, ExportedRow, Process, word};

impl Span<'_> {
    pub(super) fn status(&self) -> Status {
        let args = &self.event.args;
        if self.is_beginning() {
            Status::Open
        } else if args.duration.bare() == b"unknown" {
            Status::Lost
        } else if args.status.bare() == Status::TEXTS[Status::Unwound.index()].as_bytes() {
            Status::Unwound
        } else {
            Status::Ok
        }
    }
}

impl Reader {
    pub(super) fn export_metadata(&mut self, value: Value<'_>) {
        let metadata: Json = serde_json::from_slice(value.0).unwrap_or_default();
        let exporter = metadata["exporter"].as_str().unwrap_or("");
        if !exporter.starts_with("systrace") {
            return;
        }
        self.tracks.is_export = true;
        self.parsed.tool = "systrace";
        self.parsed.trusts_early_times = true;
        if metadata["complete"] == false {
            let detail = || "the exported trace was incomplete".to_owned();
            self.parsed.flaws.note(Loss::Truncated, detail);
        }
        let rows = |table| metadata[table].as_array().into_iter().flatten();
        let text = |value: &Json| value.as_str().map(str::to_owned);
        let word = |value: &Json| word(value.as_str()?);
        let lists_rows = metadata["lists_rows"] == true;
        let system = Source::SYSTEM.into_iter().filter(|_| lists_rows);
        let sources: Vec<_> = Source::ALL.into_iter().chain(system).collect();
        for row in rows("processes") {
            let process = self.process_of(row);
            process.pid = row["pid"].as_u64().map(|pid| pid as u32);
            process.world_size = row["world_size"].as_u64().map(|size| size as u32);
            (process.host, process.command) = (text(&row["host"]), text(&row["command"]));
            let capture = process.capture.get_or_insert_default();
            (capture.tool, capture.level) = (word(&row["tool"]), word(&row["level"]));
            // A rank has a row for each cycle or restart.
            let windows = capture.window.take().into_iter().chain(times(row));
            capture.window = windows.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
            capture.lists_rows = lists_rows;
        }
        for row in rows("sources") {
            let capture = self.capture_of(row);
            let tier = tracer_store::Tier::ALL
                .into_iter()
                .find(|it| row["tier"] == it.name());
            let since_ns = times(row).map_or(0, |it| it.start);
            capture.tiers.extend(tier.map(|it| (since_ns, it)));
            for &source in sources.iter().filter(|it| row["source"] == it.name()) {
                capture.sources.extend(times(row).map(|it| (source, it)));
                capture
                    .notes
                    .extend(text(&row["note"]).map(|it| (source, it)));
            }
        }
        for row in rows("losses") {
            if let Some((source, reason)) = row["source"].as_str().zip(row["reason"].as_str()) {
                let loss = Loss::from_stored(source, reason);
                let count = row["count"].as_u64().unwrap_or(0);
                self.capture_of(row).losses.add(loss, count);
            }
        }
    }

    /// Some rows of one rank and table.
    pub(super) fn export_rows(&mut self, value: Value<'_>) -> Result<()> {
        let batch: Json = serde_json::from_slice(value.0).unwrap_or_default();
        let table = Table::ALL
            .into_iter()
            .find(|it| batch["table"] == it.name());
        let Some((table, rows)) = table.zip(batch["rows"].as_array()) else {
            self.parsed.flaws.add(Loss::Damaged, 1);
            return Ok(());
        };
        let slot = self.tracks.slot(batch["rank"].as_i64().unwrap_or(0) as i32);
        let columns = ExportedRow::columns_of(table);
        for row in rows {
            let [pid, tid] = ["pid", "tid"].map(|key| row[key].as_i64().unwrap_or(0));
            let thread = self.parsed.thread(slot, pid, tid);
            let exported = ExportedRow::new(table, &columns, thread, row, &mut self.parsed.names);
            self.parsed.exported.push(exported)?;
        }
        Ok(())
    }

    /// Rows after the last whole step have a number that no `ProfilerStep` has.
    pub(super) fn note_step_of_row(&mut self, span: &Span<'_>) {
        if let Some((step, (start_ns, _))) = span.event.args.step.unsigned().zip(span.times) {
            let process = self.parsed.process(span.track.slot);
            let rows = &mut process.capture.get_or_insert_default().step_rows;
            rows.entry(step).or_default().add((start_ns, start_ns));
        }
    }

    fn process_of(&mut self, row: &Json) -> &mut Process {
        let slot = self.tracks.slot(row["rank"].as_i64().unwrap_or(0) as i32);
        self.parsed.process(slot)
    }

    fn capture_of(&mut self, row: &Json) -> &mut Capture {
        self.process_of(row).capture.get_or_insert_default()
    }
}

fn times(row: &Json) -> Option<Range<i64>> {
    let times = row["start_ns"].as_i64()?..row["end_ns"].as_i64()?;
    tracer_join::is_interval(times.start, times.end).then_some(times)
}
