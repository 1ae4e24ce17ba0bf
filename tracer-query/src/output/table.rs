//! Aligned columns for a terminal: text to the left, numbers to the right.
//!
//! Widths are set a page of rows at a time, so that a long result streams. A page that needs
//! wider columns starts with the header again.

use std::io::{self, Write};

use anyhow::Result;
use datafusion::arrow::datatypes::FieldRef;
use unicode_width::UnicodeWidthStr;

use super::for_each_row;
use crate::engine::Rows;
use crate::text::printable;
use crate::text::table::{Column, align};

const PAGE_ROWS: usize = 10_000;

pub(super) fn print(rows: Rows<'_>, out: &mut impl Write) -> Result<()> {
    let fields = rows.schema.fields().iter();
    let column = |(index, field): (usize, &FieldRef)| Column {
        gap: if index == 0 { 0 } else { 2 },
        least_width: 0,
        is_right: field.data_type().is_numeric(),
    };
    let mut table = Pages {
        header: rows.names.iter().map(|n| printable(n).into()).collect(),
        columns: fields.enumerate().map(column).collect(),
        has_begun: false,
    };
    // A plan is drawn over several lines, and escaping them would ruin it.
    let is_plan = rows.names == ["plan_type", "plan"];
    let mut page = Vec::new();
    for batch in rows {
        for_each_row(&batch?, |values| {
            let cells = values.iter().map(|v| v.as_deref().unwrap_or("NULL"));
            let cells: Vec<&str> = cells.collect();
            match cells[..] {
                [kind, plan] if is_plan && !plan.is_empty() => {
                    let kinds = std::iter::once(kind).chain(std::iter::repeat(""));
                    page.extend(kinds.zip(plan.lines()).map(|(k, line)| escaped(&[k, line])));
                }
                _ => page.push(escaped(&cells)),
            }
            if page.len() >= PAGE_ROWS {
                table.write(std::mem::take(&mut page), out)?;
            }
            Ok(())
        })?;
    }
    Ok(table.write(page, out)?)
}

fn escaped(cells: &[&str]) -> Vec<String> {
    cells.iter().map(|cell| printable(cell).into()).collect()
}

struct Pages {
    header: Vec<String>,
    /// As wide as the header that was written last.
    columns: Vec<Column>,
    has_begun: bool,
}

impl Pages {
    fn write(&mut self, mut page: Vec<Vec<String>>, out: &mut impl Write) -> io::Result<()> {
        let mut is_wider = false;
        for row in page.iter().chain([&self.header]) {
            for (column, cell) in self.columns.iter_mut().zip(row) {
                is_wider |= cell.width() > column.least_width;
                column.least_width = cell.width().max(column.least_width);
            }
        }
        if is_wider {
            if std::mem::replace(&mut self.has_begun, true) {
                writeln!(out)?;
            }
            let rule = self.columns.iter().map(|it| "-".repeat(it.least_width));
            page.splice(..0, [self.header.clone(), rule.collect()]);
        }
        out.write_all(align(&self.columns, page).as_bytes())
    }
}
