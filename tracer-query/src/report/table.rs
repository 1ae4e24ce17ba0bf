//! A table of the report, whichever way it is shown.

use crate::summary::units::{count, duration, share};

pub(super) struct Table {
    pub title: &'static str,
    /// What the figures mean.
    pub about: &'static str,
    /// What is missing from them.
    pub notes: Vec<String>,
    pub columns: Vec<Column>,
    /// How many more rows the trace has.
    pub left_out: u64,
}

pub(super) struct Column {
    pub heading: &'static str,
    pub cells: Vec<Cell>,
}

/// Text is as the trace has it: whoever shows it makes it safe.
pub(super) enum Cell {
    Unknown,
    Text(String),
    /// A kernel's whole name, which is shown shortened.
    Kernel(String),
    /// Text of which the end says most.
    Path(String),
    Figure {
        value: f64,
        text: String,
    },
}

impl Table {
    pub fn new(title: &'static str, about: &'static str) -> Self {
        Self {
            title,
            about,
            notes: Vec::new(),
            columns: Vec::new(),
            left_out: 0,
        }
    }

    /// Adds a column, unless it is unknown in every row.
    pub fn column<R>(
        mut self,
        heading: &'static str,
        rows: &[R],
        cell: impl Fn(&R) -> Cell,
    ) -> Self {
        let cells: Vec<Cell> = rows.iter().map(cell).collect();
        if cells.iter().any(|cell| !matches!(cell, Cell::Unknown)) {
            self.columns.push(Column { heading, cells });
        }
        self
    }

    pub fn noting(mut self, notes: impl IntoIterator<Item = String>) -> Self {
        self.notes.extend(notes);
        self
    }

    pub fn leaving_out(self, left_out: u64) -> Self {
        Self { left_out, ..self }
    }

    pub fn rows(&self) -> usize {
        self.columns.first().map_or(0, |column| column.cells.len())
    }
}

impl Column {
    pub fn has_figures(&self) -> bool {
        (self.cells.iter()).any(|cell| matches!(cell, Cell::Figure { .. }))
    }
}

impl Cell {
    pub fn text(&self) -> &str {
        match self {
            Self::Unknown => "-",
            Self::Text(text)
            | Self::Kernel(text)
            | Self::Path(text)
            | Self::Figure { text, .. } => text,
        }
    }

    pub fn words(text: Option<impl Into<String>>) -> Self {
        text.map_or(Self::Unknown, |text| Self::Text(text.into()))
    }

    pub fn figure(value: impl Into<Option<f64>>, spell: impl Fn(f64) -> String) -> Self {
        match value.into() {
            Some(value) if value.is_finite() => Self::Figure {
                value,
                text: spell(value),
            },
            _ => Self::Unknown,
        }
    }

    /// A rank, a device or a step.
    pub fn number(number: impl Into<i64>) -> Self {
        Self::figure(number.into() as f64, |number| number.to_string())
    }

    pub fn count(number: impl Into<Option<i64>>) -> Self {
        Self::figure(number.into().map(|n| n as f64), |n| count(n as i64))
    }

    pub fn time(ns: impl Into<Option<i64>>) -> Self {
        Self::figure(ns.into().map(|ns| ns as f64), duration)
    }

    pub fn share(part: impl Into<Option<i64>>, whole: i64) -> Self {
        part.into().map_or(Self::Unknown, |part| {
            Self::figure(part as f64 / whole as f64, |_| share(part, whole))
        })
    }

    pub fn fraction(share: Option<f64>) -> Self {
        Self::figure(share, |share| format!("{:.0}%", 100.0 * share))
    }

    pub fn bytes(bytes: impl Into<Option<i64>>) -> Self {
        Self::figure(bytes.into().map(|n| n as f64), |n| metric(n, "B"))
    }
}

/// To three significant digits, with a decimal prefix: `1.50 GB`.
pub(crate) fn metric(mut value: f64, unit: &str) -> String {
    let mut prefixes = ["k", "M", "G", "T", "P"].into_iter();
    let mut prefix = "";
    while value.abs() >= 999.5
        && let Some(larger) = prefixes.next()
    {
        (value, prefix) = (value / 1e3, larger);
    }
    let decimals = match value.abs() {
        _ if prefix.is_empty() => 0,
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{value:.decimals$} {prefix}{unit}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_keep_three_digits() {
        let texts = [0.0, 999.0, 999.6e3, -12_345.0, 3e18].map(|bytes| metric(bytes, "B"));
        assert_eq!(texts, ["0 B", "999 B", "1.00 MB", "-12.3 kB", "3000 PB"]);
    }

    #[test]
    fn a_share_of_nothing_is_unknown_and_an_unknown_column_is_left_out() {
        let table = Table::new("", "")
            .column("share", &[1, 0], |part| Cell::share(*part, 0))
            .column("time", &[Some(5), None], |ns| Cell::time(*ns));
        let [column] = &table.columns[..] else {
            panic!("expected one column");
        };
        assert_eq!(
            column.cells.iter().map(Cell::text).collect::<Vec<_>>(),
            ["5 ns", "-"]
        );
    }
}
