//! Small traces, written from rows of JSON.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::arrow::json::ReaderBuilder;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::file::properties::WriterProperties;
use serde_json::{Value, json};
use tempfile::TempDir;
use tracer_export::{ExportFormat, ExportOptions, ExportStats};
use tracer_query::{Format, Trace};
use tracer_store::{Manifest, Table};

/// Late enough that a double cannot hold a time exactly.
pub const EPOCH: i64 = 1_800_000_000_000_000_001;

pub struct Fixture {
    pub path: PathBuf,
    pub group_rows: usize,
    parts: AtomicUsize,
    _folder: TempDir,
}

impl Fixture {
    pub fn new() -> Self {
        Self::named("trace")
    }

    pub fn named(name: impl AsRef<Path>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(name);
        fs::create_dir(&path).unwrap();
        Manifest::new(true).write(&path).unwrap();
        Self {
            path,
            group_rows: 1 << 16,
            parts: AtomicUsize::new(0),
            _folder: folder,
        }
    }

    pub fn add(&self, table: Table, rows: impl IntoIterator<Item = Value>) -> PathBuf {
        self.add_to(0, table, rows)
    }

    /// Writes one part, and returns its path.
    pub fn add_to(
        &self,
        rank: i32,
        table: Table,
        rows: impl IntoIterator<Item = Value>,
    ) -> PathBuf {
        let folder = self.path.join(table.name()).join(format!("rank={rank}"));
        fs::create_dir_all(&folder).unwrap();
        let number = self.parts.fetch_add(1, Ordering::Relaxed);
        let part = folder.join(format!("{number:06}.parquet"));
        let properties = WriterProperties::builder()
            .set_max_row_group_row_count(Some(self.group_rows))
            .build();
        let file = File::create(&part).unwrap();
        let mut writer = ArrowWriter::try_new(file, table.schema(), Some(properties)).unwrap();
        let lines: String = rows.into_iter().map(|row| row.to_string()).collect();
        let reader = ReaderBuilder::new(table.schema()).with_strict_mode(true);
        for batch in reader.build(lines.as_bytes()).unwrap() {
            writer.write(&batch.unwrap()).unwrap();
        }
        writer.close().unwrap();
        part
    }

    pub fn open(&self) -> Trace {
        Trace::open(&self.path).unwrap()
    }

    pub fn print(&self, query: &str, format: Format) -> String {
        let mut out = Vec::new();
        self.open().sql(query, format, &mut out).unwrap();
        String::from_utf8(out).unwrap()
    }

    pub fn json(&self, query: &str) -> Value {
        serde_json::from_str(&self.print(query, Format::Json)).unwrap()
    }

    /// The lines of CSV after the header.
    pub fn lines(&self, query: &str) -> Vec<String> {
        let csv = self.print(query, Format::Csv);
        csv.lines().skip(1).map(str::to_owned).collect()
    }

    /// The error of a query that must fail before it writes anything.
    pub fn error(&self, query: &str) -> String {
        let mut out = Vec::new();
        let error = self.open().sql(query, Format::Csv, &mut out).unwrap_err();
        assert_eq!(out, b"", "{query}");
        format!("{error:#}")
    }
}

pub trait With {
    /// The row, with the members of `changes` in place of its own.
    fn with(self, changes: Value) -> Value;
}

impl With for Value {
    fn with(mut self, changes: Value) -> Value {
        for (key, value) in changes.as_object().unwrap() {
            self[key] = value.clone();
        }
        self
    }
}

pub fn op(id: i64, name: &str, start: i64, dur: i64) -> Value {
    json!({"id": id, "kind": "op", "name": name, "pid": 40, "tid": 41,
           "start_ns": EPOCH + start, "dur_ns": dur, "status": "ok"})
}

pub fn call(id: i64, name: &str, start: i64, dur: i64) -> Value {
    json!({"id": id, "name": name, "class": "launch", "pid": 40, "tid": 41,
           "start_ns": EPOCH + start, "dur_ns": dur})
}

pub fn kernel(id: i64, name: &str, start: i64, dur: i64) -> Value {
    device_work(id, start, dur).with(json!({"name": name}))
}

pub fn copy(id: i64, kind: &str, start: i64, dur: i64) -> Value {
    device_work(id, start, dur).with(json!({"kind": kind, "bytes": 4096}))
}

fn device_work(id: i64, start: i64, dur: i64) -> Value {
    json!({"id": id, "origin": "op", "pid": 40, "device": 0, "stream": 7,
           "start_ns": EPOCH + start, "dur_ns": dur})
}

pub fn step(step: i64, start: i64, dur: i64) -> Value {
    json!({"step": step, "start_ns": EPOCH + start, "dur_ns": dur, "probed": true,
           "source": "optimizer"})
}

pub fn source(name: &str, start: i64, end: i64) -> Value {
    json!({"source": name, "start_ns": EPOCH + start, "end_ns": EPOCH + end})
}

pub fn process(command: &str, dur: i64) -> Value {
    json!({"pid": 40, "host": "node-1", "command": command,
           "start_ns": EPOCH, "end_ns": EPOCH + dur})
}

pub fn export_chrome(trace: &Trace, out: &mut dyn Write) -> anyhow::Result<ExportStats> {
    tracer_export::export(
        trace,
        &ExportOptions::new(ExportFormat::Chrome),
        out,
        &mut |_| {},
    )
}
