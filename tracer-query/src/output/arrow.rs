//! Arrow's IPC stream. Text is `large_string`, which every reader takes and pandas keeps as it is.
//!
//! Readers take the end of the input for the end of the rows. So if the query fails midway, the
//! stream ends inside a message.

use std::io::Write;
use std::sync::Arc;

use anyhow::Result;
use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::ipc::writer::StreamWriter;

use crate::engine::Rows;

/// A marker and a length, which promise 8 bytes that never come.
const BROKEN_MESSAGE: [u8; 8] = [0xff, 0xff, 0xff, 0xff, 8, 0, 0, 0];
const CAVEATS_KEY: &str = "systrace.caveats";

pub(super) fn print(rows: Rows<'_>, caveats: &[String], out: &mut impl Write) -> Result<()> {
    let written = write(rows, caveats, out).map_err(|error| match error.downcast() {
        Ok(ArrowError::IoError(_, cause)) => cause.into(),
        Ok(other) => other.into(),
        Err(other) => other,
    });
    written.inspect_err(|_| drop(out.write_all(&BROKEN_MESSAGE)))
}

fn write(rows: Rows<'_>, caveats: &[String], out: &mut impl Write) -> Result<()> {
    let fields = (rows.names.iter().zip(rows.schema.fields()))
        .map(|(name, it)| Field::new(name, portable(it.data_type()), it.is_nullable()));
    let metadata = [(CAVEATS_KEY.to_owned(), serde_json::to_string(caveats)?)].into();
    let schema = Arc::new(Schema::new_with_metadata(Vec::from_iter(fields), metadata));
    let mut writer = StreamWriter::try_new(out, &schema)?;
    for batch in rows {
        let batch = batch?;
        let columns = (batch.columns().iter().zip(schema.fields()))
            .map(|(column, field)| cast(column, field.data_type()))
            .collect::<Result<_, _>>()?;
        let count = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        let batch = RecordBatch::try_new_with_options(Arc::clone(&schema), columns, &count)?;
        writer.write(&batch)?;
    }
    Ok(writer.finish()?)
}

fn portable(kind: &DataType) -> DataType {
    match kind {
        DataType::Utf8 | DataType::Utf8View => DataType::LargeUtf8,
        DataType::BinaryView => DataType::LargeBinary,
        DataType::Dictionary(_, values) => portable(values),
        DataType::List(item) => DataType::new_list(portable(item.data_type()), item.is_nullable()),
        other => other.clone(),
    }
}
