//! What each row of the timeline's tables looks like as a slice.

use std::borrow::Cow;
use std::io::{self, Write};

use datafusion::arrow::array::{Array, Int64Array};
use serde::de::IgnoredAny;
use tracer_store::Table;

use super::events::json;
use crate::parts::{Columns, Decode, Text};

pub(super) struct Slice<'a> {
    /// Quoted and escaped for JSON.
    pub(super) name: Cow<'a, str>,
    pub(super) category: &'static str,
    pub(super) place: Place,
    pub(super) role: Role,
    pub(super) link: Link,
    pub(super) start_ns: i64,
    /// `None` if it still ran when the capture ended. Equal to the start if its end was not seen.
    pub(super) end_ns: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Place {
    Steps,
    Thread { pid: i64, tid: i64 },
    Stream { device: i64, stream: i64 },
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Role {
    /// A row of `ops`, which other slices may nest in.
    Span { id: i64 },
    /// Nothing nests in it. It belongs in the span `op_id`, if there is one.
    Leaf { op_id: Option<i64> },
}

/// A slice's part in an arrow, by the id of the call.
pub(super) enum Link {
    None,
    Launches(i64),
    LaunchedBy(i64),
}

/// Arguments that are simply a column, by column. Each table has some of them.
const INTEGER_ARGS: [(&str, &str); 10] = [
    ("op_id", "External id"),
    ("correlation_id", "correlation"),
    ("device", "device"),
    ("stream", "stream"),
    ("graph_id", "graph id"),
    ("registers", "registers per thread"),
    ("shared_memory", "shared memory"),
    ("bytes", "bytes"),
    ("step", "step"),
    ("flops", "flops"),
];
const SHAPE_ARGS: [([&str; 3], &str); 2] = [
    (["grid_x", "grid_y", "grid_z"], "grid"),
    (["block_x", "block_y", "block_z"], "block"),
];

/// Some rows of one table.
pub(super) struct Slices {
    table: Table,
    ids: Int64Array,
    op_ids: Int64Array,
    call_ids: Int64Array,
    pids: Int64Array,
    tids: Int64Array,
    devices: Int64Array,
    streams: Int64Array,
    steps: Int64Array,
    starts: Int64Array,
    durations: Int64Array,
    pageable: Int64Array,
    kinds: Text,
    classes: Text,
    statuses: Text,
    origins: Text,
    input_shapes: Text,
    input_dtypes: Text,
    op_names: Text,
    op_inferred: Int64Array,
    names: Text,
    /// For each of `names.distinct`: demangled, as JSON.
    shown_names: Vec<String>,
    integer_args: [(Int64Array, &'static str); INTEGER_ARGS.len()],
    shape_args: [([Int64Array; 3], &'static str); SHAPE_ARGS.len()],
}

impl Decode for Slices {
    #[rustfmt::skip]
    const COLUMNS: &[&str] = &[
        "id", "op_id", "call_id", "correlation_id", "graph_id", "pid", "tid", "device", "stream",
        "step", "start_ns", "dur_ns", "name", "kind", "class", "status", "origin", "bytes",
        "pageable", "registers", "shared_memory", "grid_x", "grid_y", "grid_z", "block_x",
        "block_y", "block_z", "input_shapes", "input_dtypes", "flops", "op_name", "op_inferred",
    ];

    fn decode(columns: &Columns) -> Self {
        let names = columns.text("name");
        let shown = |name: Option<&str>| {
            let name = name.unwrap_or_default();
            json(
                tracer_store::demangle::demangle(name)
                    .as_deref()
                    .unwrap_or(name),
            )
        };
        Self {
            table: columns.table,
            ids: columns.integers("id"),
            op_ids: columns.integers("op_id"),
            call_ids: columns.integers("call_id"),
            pids: columns.integers("pid"),
            tids: columns.integers("tid"),
            devices: columns.integers("device"),
            streams: columns.integers("stream"),
            steps: columns.integers("step"),
            starts: columns.integers("start_ns"),
            durations: columns.integers("dur_ns"),
            pageable: columns.integers("pageable"),
            kinds: columns.text("kind"),
            classes: columns.text("class"),
            statuses: columns.text("status"),
            origins: columns.text("origin"),
            input_shapes: columns.text("input_shapes"),
            input_dtypes: columns.text("input_dtypes"),
            op_names: columns.text("op_name"),
            op_inferred: columns.integers("op_inferred"),
            shown_names: names.distinct.iter().map(shown).collect(),
            names,
            integer_args: INTEGER_ARGS.map(|(column, key)| (columns.integers(column), key)),
            shape_args: SHAPE_ARGS.map(|(axes, key)| (axes.map(|a| columns.integers(a)), key)),
        }
    }
}

impl Slices {
    /// `None` if the row's times are impossible.
    pub(super) fn get(&self, row: usize) -> Option<Slice<'_>> {
        let start_ns = self.starts.value(row);
        let end_ns = start_ns.checked_add(optional(&self.durations, row).unwrap_or(0))?;
        if start_ns <= 0 || end_ns < start_ns {
            return None;
        }
        let mut slice = Slice {
            name: self.shown_names[self.names.key(row)].as_str().into(),
            category: "user_annotation",
            place: Place::Thread {
                pid: self.pids.value(row),
                tid: self.tids.value(row),
            },
            role: Role::Leaf { op_id: None },
            link: Link::None,
            start_ns,
            end_ns: Some(end_ns),
        };
        let id = self.ids.value(row);
        match self.table {
            Table::Steps => {
                slice.name = format!(r#""ProfilerStep#{}""#, self.steps.value(row)).into();
                slice.place = Place::Steps;
            }
            Table::Ops => {
                slice.role = Role::Span { id };
                slice.category = match self.kinds.get(row) {
                    "annotation" => "user_annotation",
                    "python" => "python_function",
                    _ => "cpu_op",
                };
                if self.durations.is_null(row) && self.statuses.get(row) == "open" {
                    slice.end_ns = None;
                }
            }
            Table::RuntimeCalls => {
                slice.role = Role::Leaf {
                    op_id: optional(&self.op_ids, row),
                };
                slice.category = match self.names.get(row).strip_prefix("cu") {
                    Some(rest) if rest.starts_with(char::is_uppercase) => "cuda_driver",
                    _ => "cuda_runtime",
                };
                if self.classes.get(row) != "sync" {
                    slice.link = Link::Launches(id);
                }
            }
            _ => self.describe_device_work(row, &mut slice),
        }
        Some(slice)
    }

    fn describe_device_work(&self, row: usize, slice: &mut Slice<'_>) {
        slice.place = Place::Stream {
            device: self.devices.value(row),
            stream: self.streams.value(row),
        };
        slice.link = optional(&self.call_ids, row).map_or(Link::None, Link::LaunchedBy);
        if self.table == Table::Kernels {
            slice.category = "kernel";
            return;
        }
        let kind = self.kinds.get(row);
        let host =
            optional(&self.pageable, row).map(|p| if p == 0 { "Pinned" } else { "Pageable" });
        let name = match (kind, host) {
            ("memset", _) => format!("Memset ({})", host.unwrap_or("Device")),
            ("HtoD", Some(host)) => format!("Memcpy HtoD ({host} -> Device)"),
            ("DtoH", Some(host)) => format!("Memcpy DtoH (Device -> {host})"),
            ("DtoD" | "PtoP", _) => format!("Memcpy {kind} (Device -> Device)"),
            _ => format!("Memcpy {kind}"),
        };
        slice.name = json(name).into();
        slice.category = match kind {
            "memset" => "gpu_memset",
            _ => "gpu_memcpy",
        };
    }

    /// Writes the members of the row's `args`, each followed by a comma.
    pub(super) fn write_args(&self, row: usize, out: &mut Vec<u8>) -> io::Result<()> {
        if self.table == Table::Ops {
            write!(out, r#""External id":{},"#, self.ids.value(row))?;
        }
        for (column, key) in &self.integer_args {
            let Some(value) = optional(column, row) else {
                continue;
            };
            write!(out, r#""{key}":{value},"#)?;
            // Bytes a nanosecond are gigabytes a second.
            let duration = self.durations.value(row);
            if *key == "bytes" && duration > 0 {
                let speed = value as f64 / duration as f64;
                write!(out, r#""memory bandwidth (GB/s)":{speed:.3},"#)?;
            }
        }
        for (axes, key) in &self.shape_args {
            if let [Some(x), Some(y), Some(z)] = axes.each_ref().map(|axis| optional(axis, row)) {
                write!(out, r#""{key}":[{x},{y},{z}],"#)?;
            }
        }
        for (column, key) in [(&self.origins, "origin"), (&self.statuses, "status")] {
            if !matches!(column.get(row), "" | "ok") {
                write!(out, r#""{key}":{},"#, json(column.get(row)))?;
            }
        }
        for (column, key) in [
            (&self.input_shapes, "Input Dims"),
            (&self.input_dtypes, "Input type"),
        ] {
            // The text comes from a file, and goes in as it is only if it is JSON.
            match column.get(row) {
                "" => {}
                text if serde_json::from_str::<IgnoredAny>(text).is_ok() => {
                    write!(out, r#""{key}":{text},"#)?
                }
                text => write!(out, r#""{key}":{},"#, json(text))?,
            }
        }
        if optional(&self.op_inferred, row) == Some(1) {
            write!(out, r#""inferred op":{},"#, json(self.op_names.get(row)))?;
        }
        if self.durations.is_null(row) {
            out.extend(br#""duration":"unknown","#);
        }
        Ok(())
    }
}

fn optional(column: &Int64Array, row: usize) -> Option<i64> {
    column.is_valid(row).then(|| column.value(row))
}
