//! The rows that a pass makes for one rank.

use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::array::{
    ArrayRef, Float64Builder, Int32Array, Int64Builder, RecordBatch, StringViewBuilder,
};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::logical_expr::TableType;
use tracer_store::schema::RANK;

#[derive(Debug)]
pub(super) struct Layout {
    pub(super) name: &'static str,
    pub(super) table_type: TableType,
    /// All but the rank, which comes first, separated by spaces. [`type_of`] gives their types.
    pub(super) columns: &'static str,
}

fn type_of(column: &str) -> DataType {
    match column {
        "device" => DataType::Int32,
        "entered" => DataType::Boolean,
        "kind" | "name" | "input_shapes" | "op" | "outer_op" | "call" => DataType::Utf8View,
        "cause" | "detail" | "basis" | "source_line" | "module" | "stack" => DataType::Utf8View,
        "model" | "layer" | "class" | "family" | "direction" | "function" | "label" => {
            DataType::Utf8View
        }
        "input_dtypes" | "input_values" | "category" | "dtype" | "kernel" => DataType::Utf8View,
        "bytes_per_s" | "bytes_per_step" => DataType::Float64,
        "backend" | "state" | "op_name" | "phase" => DataType::Utf8View,
        "flops" | "timed_flops" | "bus_bytes" => DataType::Float64,
        _ if column.starts_with("mean_") => DataType::Float64,
        _ => DataType::Int64,
    }
}

impl Layout {
    /// One that the manual documents as a view.
    pub(super) const fn view(name: &'static str, columns: &'static str) -> Self {
        Self {
            name,
            table_type: TableType::View,
            columns,
        }
    }

    /// One that is there for the views in `sql/`.
    pub(super) const fn table(name: &'static str, columns: &'static str) -> Self {
        Self {
            table_type: TableType::Base,
            ..Self::view(name, columns)
        }
    }

    pub(super) fn schema(&self) -> SchemaRef {
        let columns = self.columns.split_whitespace();
        let mut fields = vec![Field::new(RANK, DataType::Int32, false)];
        fields.extend(columns.map(|name| Field::new(name, type_of(name), true)));
        Arc::new(Schema::new(fields))
    }
}

/// A row is given a value at a time, in the order of its layout's columns.
pub(super) struct Rows {
    schema: SchemaRef,
    columns: Vec<Column>,
    /// How many values have been given.
    given: usize,
}

enum Column {
    Integers(Int64Builder),
    Floats(Float64Builder),
    Text(StringViewBuilder),
}

impl Rows {
    pub(super) fn new(layout: &Layout) -> Self {
        // Without spare room, as a thousand ranks each keep theirs.
        let column = |name| match type_of(name) {
            DataType::Utf8View => {
                Column::Text(StringViewBuilder::with_capacity(0).with_deduplicate_strings())
            }
            DataType::Float64 => Column::Floats(Float64Builder::with_capacity(0)),
            _ => Column::Integers(Int64Builder::with_capacity(0)),
        };
        Self {
            schema: layout.schema(),
            columns: layout.columns.split_whitespace().map(column).collect(),
            given: 0,
        }
    }

    pub(super) fn integers<T: Into<Option<i64>>>(
        &mut self,
        values: impl IntoIterator<Item = T>,
    ) -> &mut Self {
        for value in values {
            match self.next_column() {
                Column::Integers(column) => column.append_option(value.into()),
                _ => unreachable!("the layout has no integer here"),
            }
        }
        self
    }

    pub(super) fn float(&mut self, value: Option<f64>) -> &mut Self {
        match self.next_column() {
            Column::Floats(column) => column.append_option(value),
            _ => unreachable!("the layout has no float here"),
        }
        self
    }

    pub(super) fn text<'a>(&mut self, value: impl Into<Option<&'a str>>) -> &mut Self {
        match self.next_column() {
            Column::Text(column) => column.append_option(value.into()),
            _ => unreachable!("the layout has no text here"),
        }
        self
    }

    pub(super) fn finish(mut self, rank: i32) -> Result<RecordBatch> {
        let count = self.given / self.columns.len();
        let mut arrays: Vec<ArrayRef> = vec![Arc::new(Int32Array::from_value(rank, count))];
        for (column, field) in self.columns.iter_mut().zip(&self.schema.fields()[1..]) {
            arrays.push(match column {
                Column::Integers(column) => cast(&column.finish(), field.data_type())?,
                Column::Floats(column) => Arc::new(column.finish()),
                Column::Text(column) => Arc::new(column.finish()),
            });
        }
        Ok(RecordBatch::try_new(self.schema, arrays)?)
    }

    fn next_column(&mut self) -> &mut Column {
        let index = self.given % self.columns.len();
        self.given += 1;
        &mut self.columns[index]
    }
}
