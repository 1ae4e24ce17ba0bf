//! Aligned columns for a terminal: text to the left, numbers to the right.
//!
//! Widths are set a page of rows at a time, so that a long result streams. A page that needs
//! wider columns starts with the header again.

use std::io::{self, Write};

use anyhow::Result;
use unicode_width::UnicodeWidthStr;

use super::for_each_row;
use crate::engine::Rows;
use crate::printable;

const PAGE_ROWS: usize = 10_000;

pub(super) fn print(rows: Rows<'_>, out: &mut impl Write) -> Result<()> {
    let fields = rows.schema.fields().iter();
    let mut table = Table {
        header: rows.names.iter().map(|n| printable(n).into()).collect(),
        numeric: fields.map(|field| field.data_type().is_numeric()).collect(),
        widths: None,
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
                table.write_page(&std::mem::take(&mut page), out)?;
            }
            Ok(())
        })?;
    }
    Ok(table.write_page(&page, out)?)
}

fn escaped(cells: &[&str]) -> Vec<String> {
    cells.iter().map(|cell| printable(cell).into()).collect()
}

struct Table {
    header: Vec<String>,
    numeric: Vec<bool>,
    /// Those of the header that was written last.
    widths: Option<Vec<usize>>,
}

impl Table {
    fn write_page(&mut self, page: &[Vec<String>], out: &mut impl Write) -> io::Result<()> {
        let mut widths = (self.widths.clone()).unwrap_or_else(|| vec![0; self.header.len()]);
        for row in page.iter().chain([&self.header]) {
            for (width, cell) in widths.iter_mut().zip(row) {
                *width = cell.width().max(*width);
            }
        }
        if self.widths.as_ref() != Some(&widths) {
            if self.widths.is_some() {
                writeln!(out)?;
            }
            let rule: Vec<String> = widths.iter().map(|&width| "-".repeat(width)).collect();
            self.write_row(&self.header, &widths, out)?;
            self.write_row(&rule, &widths, out)?;
        }
        for row in page {
            self.write_row(row, &widths, out)?;
        }
        self.widths = Some(widths);
        Ok(())
    }

    fn write_row(&self, row: &[String], widths: &[usize], out: &mut impl Write) -> io::Result<()> {
        // Spaces wait for the next cell, so that no line ends in padding.
        let mut owed = 0;
        for ((cell, width), &numeric) in row.iter().zip(widths).zip(&self.numeric) {
            let padding = width - cell.width();
            let (before, after) = if numeric { (padding, 0) } else { (0, padding) };
            write!(out, "{}{cell}", " ".repeat(owed + before))?;
            owed = after + 2;
        }
        writeln!(out)
    }
}
