//! Writes small files in the formats of other profilers. Times are microseconds.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use flate2::write::GzEncoder;
use rusqlite::Connection;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::checks::items;

pub trait With {
    /// Adds or replaces members.
    fn with(self, members: Value) -> Self;
    fn args(self, members: Value) -> Self;
}

impl With for Value {
    fn with(mut self, members: Value) -> Self {
        for (key, value) in members.as_object().unwrap() {
            self[key] = value.clone();
        }
        self
    }

    fn args(mut self, members: Value) -> Self {
        self["args"] = self["args"].take().with(members);
        self
    }
}

pub fn span(category: &str, name: &str, ts: i64, dur: i64) -> Value {
    json!({"ph": "X", "cat": category, "name": name, "pid": 1, "tid": 1, "ts": ts, "dur": dur, "args": {}})
}

pub fn step(number: usize, ts: i64, dur: i64) -> Value {
    span(
        "user_annotation",
        &format!("ProfilerStep#{number}"),
        ts,
        dur,
    )
}

pub fn launch(ts: i64, dur: i64, id: usize) -> Value {
    span("cuda_runtime", "cudaLaunchKernel", ts, dur).args(json!({"correlation": id}))
}

pub fn kernel(name: &str, ts: i64, dur: i64) -> Value {
    span("kernel", name, ts, dur).args(json!({"device": 0, "stream": 7}))
}

pub fn launched(name: &str, ts: i64, dur: i64, id: usize) -> Value {
    let track = json!({"pid": 0, "tid": 7});
    kernel(name, ts, dur)
        .with(track)
        .args(json!({"correlation": id}))
}

pub fn process_name(pid: i64, name: &str) -> Value {
    json!({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": name}})
}

/// The member by which PyTorch tells a file's rank.
pub fn rank(rank: usize) -> Value {
    json!({"distributedInfo": {"rank": rank}})
}

pub fn gzip(content: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

/// A folder of input files.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    pub fn profile(&self, name: &str, events: &[Value]) -> PathBuf {
        self.profile_with(name, events, json!({}))
    }

    pub fn profile_with(&self, name: &str, events: &[Value], members: Value) -> PathBuf {
        self.write(
            name,
            json!({"traceEvents": events}).with(members).to_string(),
        )
    }

    /// `tables` has a list of rows for each table's name. Its texts hold no quotes.
    pub fn database(&self, name: &str, tables: Value) -> PathBuf {
        let mut script = String::from("PRAGMA synchronous = OFF;");
        for (table, rows) in tables.as_object().unwrap() {
            let columns = rows[0].as_object().unwrap().keys();
            let columns: Vec<_> = columns.map(|it| format!("\"{it}\"")).collect();
            script += &format!("CREATE TABLE {table} ({});", columns.join(", "));
            for row in items(rows) {
                let values = row.as_object().unwrap().values();
                let values: Vec<_> = values.map(|it| it.to_string().replace('"', "'")).collect();
                script += &format!("INSERT INTO {table} VALUES ({});", values.join(", "));
            }
        }
        let path = self.path().join(name);
        Connection::open(&path)
            .unwrap()
            .execute_batch(&script)
            .unwrap();
        path
    }
}
