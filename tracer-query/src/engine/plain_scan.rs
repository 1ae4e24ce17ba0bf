//! A stored table that is read from end to end, one part at a time.
//!
//! DataFusion's own Parquet scan skips what a filter rules out, but keeps some 10 kB of metrics for
//! every file. A long capture has too many parts for that, and its summary reads them all anyway.

use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::array::{
    ArrayRef, Int32Array, RecordBatch, RecordBatchOptions, new_null_array,
};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::common::stats::Precision;
use datafusion::logical_expr::TableType;
use futures::stream::{self, StreamExt, TryStreamExt};
use tracer_store::Table;
use tracer_store::schema::RANK;

use crate::lazy_table::{LazyTable, OnlyRanks};
use crate::parts::{Part, Snapshot, with_text_as};

const BATCH_ROWS: usize = 8192;

pub(super) fn table(trace: Snapshot, table: Table) -> LazyTable {
    let stored = with_text_as(&table.schema(), &DataType::Utf8View);
    let mut fields = stored.fields().to_vec();
    fields.push(Field::new(RANK, DataType::Int32, false).into());
    let rows = move |ranks: &OnlyRanks, columns: &SchemaRef| {
        let (mut parts, columns) = (trace.parts(table)?.to_vec(), Arc::clone(columns));
        parts.retain(|it| ranks.has(it.rank));
        let batches = stream::iter(parts).flat_map(move |part| {
            let batches = read(&part, Arc::clone(&columns)).map(stream::iter);
            let batches = stream::iter([batches]).try_flatten();
            batches.map_err(move |cause| part.unreadable(cause))
        });
        Ok(batches.boxed())
    };
    LazyTable {
        schema: Arc::new(Schema::new(fields)),
        table_type: TableType::Base,
        expected_rows: Precision::Absent,
        rows: Arc::new(rows),
    }
}

fn read(
    part: &Part,
    schema: SchemaRef,
) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
    let names: Vec<&str> = schema.fields().iter().map(|f| f.name().as_str()).collect();
    let reader = part.reader(&names, &DataType::Utf8View)?;
    let reader = reader.with_batch_size(BATCH_ROWS).build()?;
    let rank = part.rank;
    Ok(reader.map(move |batch| conform(&batch?, rank, &schema)))
}

/// Adds the rank, and NULLs for a column that the file is too old to have.
fn conform(batch: &RecordBatch, rank: i32, schema: &SchemaRef) -> Result<RecordBatch> {
    let rows = batch.num_rows();
    let column = |field: &FieldRef| match batch.column_by_name(field.name()) {
        _ if field.name() == RANK => Ok(Arc::new(Int32Array::from_value(rank, rows)) as ArrayRef),
        Some(stored) => cast(stored, field.data_type()),
        None => Ok(new_null_array(field.data_type(), rows)),
    };
    let columns = schema
        .fields()
        .iter()
        .map(column)
        .collect::<Result<_, _>>()?;
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(
        Arc::clone(schema),
        columns,
        &options,
    )?)
}
