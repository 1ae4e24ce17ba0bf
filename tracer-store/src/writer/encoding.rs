//! How each column is laid out in Parquet.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Schema};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::errors::Result;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::ColumnPath;

use crate::Table;

/// Numbers that jump about among a few values, so that a dictionary suits them.
const RECURRING: [&str; 9] = [
    "grid_x",
    "grid_y",
    "block_x",
    "registers",
    "shared_memory",
    "bytes",
    "flops",
    "address",
    "site_id",
];
/// Columns whose ranges let a reader skip row groups.
const FILTERED: [&str; 3] = ["id", "step", "start_ns"];

/// A Parquet file in memory.
pub struct Encoder {
    table: Table,
    parquet: ArrowWriter<Vec<u8>>,
}

impl Encoder {
    pub fn new(table: Table) -> Result<Self> {
        let schema = table.schema();
        let options = ArrowWriterOptions::new()
            .with_properties(properties(&schema)?)
            .with_skip_arrow_metadata(true);
        let parquet = ArrowWriter::try_new_with_options(Vec::new(), schema, options)?;
        Ok(Self { table, parquet })
    }

    /// Adds one row group. Text columns may be dictionaries.
    pub fn add(&mut self, columns: Vec<ArrayRef>) -> Result<()> {
        let schema = self.table.schema();
        let fields = schema.fields().iter().zip(&columns).map(|(field, column)| {
            field
                .as_ref()
                .clone()
                .with_data_type(column.data_type().clone())
        });
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        self.parquet
            .write(&RecordBatch::try_new(schema, columns)?)?;
        self.parquet.flush()
    }

    pub fn len(&self) -> usize {
        self.parquet.bytes_written()
    }

    pub fn finish(self) -> Result<Vec<u8>> {
        self.parquet.into_inner()
    }
}

fn properties(schema: &Schema) -> Result<WriterProperties> {
    let mut builder = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::try_new(1)?))
        .set_statistics_enabled(EnabledStatistics::None)
        .set_offset_index_disabled(true)
        .set_write_batch_size(8192)
        .set_data_page_row_count_limit(usize::MAX);
    for field in schema.fields() {
        let name = field.name().as_str();
        let path = ColumnPath::from(name);
        if FILTERED.contains(&name) {
            builder = builder.set_column_statistics_enabled(path.clone(), EnabledStatistics::Chunk);
        }
        let encoding = match field.data_type() {
            _ if RECURRING.contains(&name) => continue,
            // BYTE_STREAM_SPLIT might suit durations, but many readers take it only for floats.
            DataType::Int32 | DataType::Int64 => Encoding::DELTA_BINARY_PACKED,
            _ => continue,
        };
        builder = builder
            .set_column_dictionary_enabled(path.clone(), false)
            .set_column_encoding(path, encoding);
    }
    Ok(builder.build())
}
