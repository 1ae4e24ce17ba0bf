//! One JSON array, an object a line. NULL, NaN and the infinities are `null`.
//!
//! If the query fails midway the array stays open, so that no parser takes it for the whole.

use std::io::Write;

use anyhow::Result;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::json::writer::{LineDelimited, WriterBuilder};

use crate::engine::Rows;
use crate::text::write_inert_json;

pub(super) fn print(rows: Rows<'_>, out: &mut impl Write) -> Result<()> {
    let names = rows.names.clone();
    let mut is_first = true;
    for batch in rows {
        let batch = batch?;
        let named = RecordBatch::try_from_iter(names.iter().zip(batch.columns().to_vec()))?;
        let writer = WriterBuilder::new().with_explicit_nulls(true);
        let mut objects = writer.build::<_, LineDelimited>(Vec::new());
        objects.write(&named)?;
        for object in str::from_utf8(&objects.into_inner())?.lines() {
            out.write_all(if is_first { b"[\n" } else { b",\n" })?;
            is_first = false;
            write_inert_json(object, out)?;
        }
    }
    Ok(out.write_all(if is_first { b"[]\n" } else { b"\n]\n" })?)
}
