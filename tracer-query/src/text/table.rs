//! Rows of printable text in aligned columns, without borders.

use comfy_table::presets::NOTHING;
use comfy_table::{CellAlignment, ColumnConstraint, Row, Table, Width};

#[derive(Clone, Copy)]
pub struct Column {
    /// The spaces before it.
    pub gap: u16,
    /// A longer cell widens it.
    pub least_width: usize,
    pub is_right: bool,
}

impl Column {
    pub const fn left(gap: u16, least_width: usize) -> Self {
        Self {
            gap,
            least_width,
            is_right: false,
        }
    }

    pub const fn right(gap: u16, least_width: usize) -> Self {
        Self {
            is_right: true,
            ..Self::left(gap, least_width)
        }
    }
}

/// A line for each row. None ends in padding.
pub fn align(columns: &[Column], rows: impl IntoIterator<Item = impl Into<Row>>) -> String {
    let mut table = Table::new();
    table.load_preset(NOTHING).add_rows(rows);
    for (laid_out, column) in table.column_iter_mut().zip(columns) {
        let least = u16::try_from(column.least_width + usize::from(column.gap));
        let least = Width::Fixed(least.unwrap_or(u16::MAX));
        laid_out
            .set_padding((column.gap, 0))
            .set_constraint(ColumnConstraint::LowerBoundary(least));
        if column.is_right {
            laid_out.set_cell_alignment(CellAlignment::Right);
        }
    }
    let lines = table.lines();
    lines
        .map(|it| it.trim_end_matches(' ').to_owned() + "\n")
        .collect()
}
