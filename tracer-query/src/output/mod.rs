//! Writes the rows of a query, one file for each format.

mod arrow;
mod csv;
mod json;
mod table;

use std::io::{BufWriter, Write};

use anyhow::Result;
use datafusion::arrow::array::{Array, RecordBatch};
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};

use crate::engine::Rows;
use crate::text::printable;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format<'a> {
    /// Aligned columns for a terminal.
    Table,
    Csv,
    /// CSV, with the characters that a terminal would act on escaped.
    PrintableCsv,
    /// One array of objects.
    Json,
    /// An IPC stream, with these caveats in its schema.
    Arrow(&'a [String]),
}

pub(crate) fn print(rows: Rows<'_>, format: Format<'_>, out: &mut dyn Write) -> Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, out);
    match format {
        Format::Table => table::print(rows, &mut out)?,
        Format::Csv => csv::print(rows, |text| text.into(), &mut out)?,
        Format::PrintableCsv => csv::print(rows, printable, &mut out)?,
        Format::Json => json::print(rows, &mut out)?,
        Format::Arrow(caveats) => arrow::print(rows, caveats, &mut out)?,
    }
    Ok(out.flush()?)
}

/// Calls `visit` with the text of each row's values, `None` for a NULL.
fn for_each_row(
    batch: &RecordBatch,
    mut visit: impl FnMut(Vec<Option<String>>) -> Result<()>,
) -> Result<()> {
    let options = FormatOptions::new();
    let mut columns = Vec::new();
    for array in batch.columns() {
        let formatter = ArrayFormatter::try_new(array, &options)?;
        columns.push((formatter, array.logical_nulls()));
    }
    for row in 0..batch.num_rows() {
        let values = columns.iter().map(|(formatter, nulls)| match nulls {
            Some(nulls) if nulls.is_null(row) => Ok(None),
            _ => formatter.value(row).try_to_string().map(Some),
        });
        visit(values.collect::<Result<_, _>>()?)?;
    }
    Ok(())
}
