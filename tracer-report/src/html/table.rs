//! A table as a card that can be sorted and filtered.

use maud::{Markup, html};
use tracer_query::text::{count, printable, shorten};

use super::notes;
use crate::tables::{Cell, Column, Table};

/// A table with fewer rows is read faster than it is filtered.
const ROWS_TO_FILTER: usize = 8;
const KERNEL_COLUMNS: usize = 56;

/// Nothing, for a table without rows.
pub(super) fn card(table: &Table) -> Markup {
    let columns: Vec<_> = table.columns.iter().map(cells).collect();
    html! {
        @if table.rows() > 0 {
            .card {
                .title {
                    h2 { (table.title) }
                    @if table.rows() >= ROWS_TO_FILTER {
                        output {}
                        input type="search" placeholder="Filter" hidden
                            aria-label={ "Filter " (table.title) };
                    }
                }
                @if !table.about.is_empty() { p.faint { (table.about) } }
                (notes(&table.notes))
                .scroll {
                    table aria-label=(table.title) {
                        thead { tr {
                            @for column in &table.columns {
                                th.figure[column.has_figures()] scope="col" {
                                    button { (column.heading) }
                                }
                            }
                        } }
                        tbody {
                            @for row in 0..table.rows() {
                                tr { @for column in &columns { (column[row]) } }
                            }
                        }
                    }
                }
                @if table.left_out > 0 {
                    p.faint {
                        "Rows left out: " (count(table.left_out as i64)) ". "
                        code { "systrace sql" } " has them all."
                    }
                }
            }
        }
    }
}

fn cells(column: &Column) -> Vec<Markup> {
    let texts: Vec<_> = column.cells.iter().map(|c| printable(c.text())).collect();
    let short = match column.cells.first() {
        Some(Cell::Kernel(_)) => shorten(&texts, KERNEL_COLUMNS),
        _ => Vec::new(),
    };
    let has_figures = column.has_figures();
    let cell = |(row, (cell, text)): (usize, (&Cell, &std::borrow::Cow<'_, str>))| match cell {
        Cell::Unknown => html! { td.faint.figure[has_figures] title="unknown" { "–" } },
        Cell::Figure { value, .. } => html! { td.figure data-value=(value) { (text) } },
        Cell::Kernel(_) if short[row] != *text => html! {
            td.name { details { summary { (short[row]) } code { (text) } } }
        },
        Cell::Text(_) | Cell::Path(_) | Cell::Kernel(_) => {
            html! { td.name[text.len() > 44] { (text) } }
        }
    };
    column
        .cells
        .iter()
        .zip(&texts)
        .enumerate()
        .map(cell)
        .collect()
}
