//! The stored tables and their columns. `docs/tables.md` says what each column means.

use std::sync::Arc;

use arrow::datatypes::DataType::{Boolean, Float64, Int32, Int64, Utf8};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};

use crate::metrics::FIGURES;

/// The `INT` column that every table has. It is in a part's path, `rank=<N>`, not in its file.
pub const RANK: &str = "rank";

/// A stored table. Its parts are `<trace>/<name>/rank=<N>/*.parquet`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Table {
    Ops,
    RuntimeCalls,
    Kernels,
    Copies,
    Steps,
    Collectives,
    Memory,
    Samples,
    ThreadStates,
    Counters,
    Processes,
    Devices,
    Sources,
    Losses,
    Inflation,
    Stalls,
    Sites,
    Stays,
    KernelMetrics,
    KernelMetricValues,
}

impl Table {
    pub const ALL: [Table; 20] = [
        Table::Ops,
        Table::RuntimeCalls,
        Table::Kernels,
        Table::Copies,
        Table::Steps,
        Table::Collectives,
        Table::Memory,
        Table::Samples,
        Table::ThreadStates,
        Table::Stalls,
        Table::Sites,
        Table::Stays,
        Table::Counters,
        Table::Processes,
        Table::Devices,
        Table::Sources,
        Table::Losses,
        Table::Inflation,
        Table::KernelMetrics,
        Table::KernelMetricValues,
    ];

    /// The table's name in SQL, and its folder's.
    pub fn name(self) -> &'static str {
        match self {
            Table::Ops => "ops",
            Table::RuntimeCalls => "runtime_calls",
            Table::Kernels => "kernels",
            Table::Copies => "copies",
            Table::Steps => "steps",
            Table::Collectives => "collectives",
            Table::Memory => "memory",
            Table::Samples => "samples",
            Table::ThreadStates => "thread_states",
            Table::Stalls => "stalls",
            Table::Sites => "sites",
            Table::Stays => "stays",
            Table::Counters => "counters",
            Table::Processes => "processes",
            Table::Devices => "devices",
            Table::Sources => "sources",
            Table::Losses => "losses",
            Table::Inflation => "inflation",
            Table::KernelMetrics => "kernel_metrics",
            Table::KernelMetricValues => "kernel_metric_values",
        }
    }

    /// The columns in a part's file: all but [`RANK`].
    pub fn schema(self) -> SchemaRef {
        Arc::new(Schema::new(self.fields()))
    }

    fn fields(self) -> Vec<Field> {
        match self {
            Table::Ops => vec![
                required("id", Int64),
                optional("parent_id", Int64),
                required("kind", Utf8),
                required("name", Utf8),
                required("pid", Int64),
                required("tid", Int64),
                optional("step", Int64),
                required("start_ns", Int64),
                optional("dur_ns", Int64),
                required("status", Utf8),
                optional("input_shapes", Utf8),
                optional("input_dtypes", Utf8),
                optional("flops", Int64),
                optional("site_id", Int64),
                optional("forward_id", Int64),
                optional("in_backward", Boolean),
                optional("input_values", Utf8),
            ],
            Table::RuntimeCalls => vec![
                required("id", Int64),
                optional("op_id", Int64),
                required("name", Utf8),
                required("class", Utf8),
                optional("correlation_id", Int64),
                required("pid", Int64),
                required("tid", Int64),
                optional("step", Int64),
                required("start_ns", Int64),
                optional("dur_ns", Int64),
            ],
            Table::Kernels => {
                let mut fields = device_work(required("name", Utf8));
                fields.extend(geometry());
                fields.extend([optional("op_name", Utf8), optional("op_inferred", Boolean)]);
                fields.extend(graph_node());
                fields
            }
            Table::Copies => {
                let mut fields = device_work(required("kind", Utf8));
                fields.extend([optional("bytes", Int64), optional("pageable", Boolean)]);
                fields.extend(graph_node());
                fields
            }
            Table::Steps => vec![
                required("step", Int64),
                required("start_ns", Int64),
                required("dur_ns", Int64),
                required("probed", Boolean),
                required("source", Utf8),
                optional("microbatches", Int64),
                optional("tid", Int64),
                optional("phase", Utf8),
            ],
            Table::Collectives => vec![
                required("name", Utf8),
                optional("step", Int64),
                required("start_ns", Int64),
                optional("dur_ns", Int64),
                optional("bytes", Int64),
                optional("backend", Utf8),
                optional("status", Utf8),
                optional("communicator", Int64),
                optional("group_size", Int64),
                optional("group_rank", Int64),
                optional("sequence", Int64),
                optional("tid", Int64),
                optional("called_ns", Int64),
                optional("call_id", Int64),
                optional("op_id", Int64),
                optional("stream", Int64),
            ],
            Table::Memory => vec![
                optional("op_id", Int64),
                optional("device", Int32),
                optional("step", Int64),
                required("time_ns", Int64),
                optional("address", Int64),
                required("bytes", Int64),
                optional("allocated_bytes", Int64),
                optional("reserved_bytes", Int64),
                optional("site_id", Int64),
            ],
            Table::Samples => vec![
                required("pid", Int64),
                required("tid", Int64),
                optional("step", Int64),
                required("time_ns", Int64),
                optional("stack", Utf8),
                optional("native_stack", Utf8),
                optional("source_line", Utf8),
                optional("module", Utf8),
                optional("period_ns", Int64),
            ],
            Table::ThreadStates => vec![
                required("pid", Int64),
                required("tid", Int64),
                required("state", Utf8),
                required("start_ns", Int64),
                optional("dur_ns", Int64),
                optional("name", Utf8),
            ],
            Table::Stalls => vec![
                required("pid", Int64),
                required("tid", Int64),
                required("cause", Utf8),
                optional("detail", Utf8),
                required("start_ns", Int64),
                required("dur_ns", Int64),
            ],
            Table::Sites => vec![
                required("id", Int64),
                optional("source_line", Utf8),
                optional("function", Utf8),
                optional("model", Utf8),
                optional("layer", Utf8),
                optional("module", Utf8),
                optional("layers", Utf8),
                optional("activity", Utf8),
                optional("compiled", Utf8),
                optional("stack", Utf8),
            ],
            Table::Stays => vec![
                required("pid", Int64),
                required("tid", Int64),
                required("site_id", Int64),
                required("basis", Utf8),
                required("start_ns", Int64),
                required("dur_ns", Int64),
            ],
            Table::Counters => vec![
                required("name", Utf8),
                optional("device", Int32),
                required("time_ns", Int64),
                required("value", Float64),
            ],
            // Here and in `sources`, `end_ns` is NULL while the capture runs, or if it was killed.
            Table::Processes => vec![
                required("pid", Int64),
                required("host", Utf8),
                required("command", Utf8),
                optional("start_ns", Int64),
                optional("end_ns", Int64),
                optional("tool", Utf8),
                optional("level", Utf8),
                optional("world_size", Int64),
                optional("exit_code", Int64),
                optional("signal", Int64),
                optional("out_of_memory", Utf8),
                optional("failed_bytes", Int64),
                optional("site_id", Int64),
            ],
            Table::Devices => vec![
                required("device", Int32),
                required("name", Utf8),
                optional("memory_bytes", Int64),
                optional("multiprocessors", Int64),
                optional("compute_capability", Utf8),
            ],
            Table::Sources => vec![
                required("source", Utf8),
                optional("start_ns", Int64),
                optional("end_ns", Int64),
                optional("note", Utf8),
                optional("tier", Utf8),
            ],
            Table::Losses => vec![
                required("source", Utf8),
                required("reason", Utf8),
                required("count", Int64),
            ],
            Table::Inflation => vec![
                required("part", Utf8),
                required("steps", Int64),
                optional("step_ns", Int64),
                optional("share", Float64),
                optional("low", Float64),
                optional("high", Float64),
                optional("note", Utf8),
            ],
            Table::KernelMetrics => {
                let mut fields = vec![
                    required("id", Int64),
                    required("file", Utf8),
                    required("launch", Int64),
                    required("name", Utf8),
                    optional("dur_ns", Int64),
                ];
                fields.extend(FIGURES.map(|name| optional(name, Float64)));
                fields.extend(geometry());
                fields.extend([
                    optional("pid", Int64),
                    optional("stream", Int64),
                    optional("device", Int32),
                    optional("device_name", Utf8),
                    optional("multiprocessors", Int64),
                ]);
                fields
            }
            Table::KernelMetricValues => vec![
                required("launch_id", Int64),
                required("metric", Utf8),
                optional("value", Float64),
                optional("text", Utf8),
            ],
        }
    }
}

/// How a kernel was launched.
fn geometry() -> [Field; 8] {
    [
        "grid_x",
        "grid_y",
        "grid_z",
        "block_x",
        "block_y",
        "block_z",
        "registers",
        "shared_memory",
    ]
    .map(|name| optional(name, Int64))
}

fn graph_node() -> [Field; 2] {
    ["graph_node_id", "graph_op_id"].map(|name| optional(name, Int64))
}

/// The columns that kernels and copies share. `label` is the one that says what the work is.
fn device_work(label: Field) -> Vec<Field> {
    vec![
        required("id", Int64),
        optional("call_id", Int64),
        optional("op_id", Int64),
        required("origin", Utf8),
        label,
        optional("correlation_id", Int64),
        required("pid", Int64),
        required("device", Int32),
        required("stream", Int64),
        optional("graph_id", Int64),
        optional("step", Int64),
        required("start_ns", Int64),
        required("dur_ns", Int64),
    ]
}

fn required(name: &str, data_type: DataType) -> Field {
    Field::new(name, data_type, false)
}

fn optional(name: &str, data_type: DataType) -> Field {
    Field::new(name, data_type, true)
}
