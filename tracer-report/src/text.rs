//! The report for a terminal, in 100 columns.

use std::fmt::{self, Display, Formatter};
use std::iter::once;

use tracer_query::text::{
    PAGE_COLUMNS, count, duration, elide, paragraph, percent, printable, shorten, table,
};
use unicode_width::UnicodeWidthStr;

use crate::facts::Report;
use crate::overview::Split;
use crate::tables::{Cell, Column, Table};
use crate::verdict::{Inspection, Verdict};

const BAR_COLUMNS: usize = 40;
const MOST_ROWS: usize = 8;
/// Prefill and decode on eight ranks.
pub(crate) const MOST_PHASES: usize = 16;
const FEW_ROWS: usize = 3;
const LEAST_ROOM: usize = 12;

pub(crate) struct Text<'a>(pub &'a Report);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let report = self.0;
        let mut page = Page::new(f);
        let verdict = Verdict::of(report);
        page.verdict(&verdict)?;
        page.table(&report.what_if_table(), usize::MAX)?;
        page.table(&report.serving_table(), MOST_PHASES)?;
        let measured = report.kernel_limits.iter().flat_map(|it| &it.kernels);
        let mut measured = measured.filter(|it| it.metrics.is_some());
        if let Some(kernel) = &verdict.hottest_kernel
            && measured.all(|it| it.identity.name != kernel.name)
        {
            page.hottest_kernel(kernel)?;
        }
        if let Some(limits) = &report.kernel_limits {
            write!(page.f, "\nInside the kernels\n{limits}")?;
        }
        writeln!(page.f)?;
        for (label, lines) in report.facts() {
            for (index, line) in lines.iter().enumerate() {
                let label = if index == 0 { label } else { "" };
                page.hanging(&format!("{label:11}"), line)?;
            }
        }
        for split in [report.device_split(), report.host_split()]
            .iter()
            .flatten()
        {
            page.split(split)?;
        }

        let has_many_devices = report.devices.rows.len() > report.ranks.rows.len();
        let longer = [
            Some(report.cause_table()),
            Some(report.path_table()),
            Some(report.slow_step_table()),
            Some(report.compilation_table()),
            Some(report.graph_break_table()),
            (report.rank_count() > 1).then(|| report.rank_table()),
            Some(report.straggler_table()),
            Some(report.collective_table()),
            has_many_devices.then(|| report.device_table()),
            Some(report.layer_table()),
            Some(report.operator_table()),
            Some(report.roofline_table()),
            Some(report.kernel_table()),
            Some(report.source_line_table()),
        ];
        let shorter = [
            report.copy_table(),
            report.sync_table(),
            report.memory_table(),
            report.live_memory_table(),
        ];
        (longer.iter().flatten()).try_for_each(|it| page.table(it, MOST_ROWS))?;
        shorter.iter().try_for_each(|it| page.table(it, FEW_ROWS))
    }
}

pub(crate) struct Page<'a, 'b> {
    f: &'a mut Formatter<'b>,
    /// The notes that stand under a chart or a table. Each is given once, where it first applies.
    said: Vec<String>,
}

impl<'a, 'b> Page<'a, 'b> {
    pub fn new(f: &'a mut Formatter<'b>) -> Self {
        let said = Vec::new();
        Self { f, said }
    }

    fn hanging(&mut self, lead: &str, text: &str) -> fmt::Result {
        self.f.write_str(&paragraph(lead, text))
    }

    fn verdict(&mut self, verdict: &Verdict) -> fmt::Result {
        for alert in &verdict.alerts {
            self.hanging("", alert)?;
            writeln!(self.f)?;
        }
        self.hanging("", &verdict.headline)?;
        writeln!(self.f)?;
        (verdict.evidence.iter()).try_for_each(|line| self.hanging("  - ", line))?;
        (verdict.caveats.iter()).try_for_each(|line| self.hanging("  ! ", line))?;
        if !verdict.advice.is_empty() {
            writeln!(self.f, "\nWhat to try")?;
        }
        for (index, advice) in verdict.advice.iter().enumerate() {
            self.hanging(&format!("  {}. ", index + 1), &advice.text)?;
            if let Some(stake) = advice.stake() {
                self.hanging("     ", &format!("({stake})"))?;
            }
        }
        Ok(())
    }

    fn hottest_kernel(&mut self, kernel: &Inspection) -> fmt::Result {
        writeln!(
            self.f,
            "\nHottest kernel, with {} of kernel time",
            percent(kernel.share)
        )?;
        writeln!(
            self.f,
            "  {}",
            shorten(&[printable(&kernel.name)], PAGE_COLUMNS - 2)[0]
        )?;
        self.hanging("  ", &kernel.text)?;
        // A command is never wrapped, so that it can be copied.
        (kernel.command.iter()).try_for_each(|command| writeln!(self.f, "    {command}"))
    }

    pub fn notes(&mut self, notes: &[String]) -> fmt::Result {
        for note in notes {
            if !self.said.contains(note) {
                self.hanging("  ! ", note)?;
                self.said.push(note.clone());
            }
        }
        Ok(())
    }

    fn split(&mut self, split: &Split) -> fmt::Result {
        writeln!(self.f, "\n{}", split.title)?;
        for segment in &split.segments {
            let length = (segment.ns / split.total_ns() * BAR_COLUMNS as f64).round();
            let (time, share) = (duration(segment.ns), split.share(segment));
            let bar = "█".repeat(length as usize);
            let line = format!("  {:20}{time:>11}{share:>8}  {bar}", segment.name);
            writeln!(self.f, "{}", line.trim_end())?;
        }
        self.notes(&split.notes)
    }

    /// Writes the first column, under the table's title, and the others that are for a terminal.
    pub fn table(&mut self, table: &Table, most: usize) -> fmt::Result {
        let Some((first, others)) = table.columns.split_first() else {
            return Ok(());
        };
        let rows = table.rows().min(most);
        let others: Vec<_> = others.iter().filter(|it| !it.is_page_only).collect();
        // Words in the last column are our own, and may take more room.
        let is_ours = |it: &Column| !it.cells.iter().any(|it| matches!(it, Cell::Path(_)));
        let widest = |place| {
            if place + 1 == others.len() && is_ours(others[place]) {
                54
            } else {
                36
            }
        };
        let cut = others
            .iter()
            .enumerate()
            .map(|(place, it)| cut_to(it, rows, widest(place)));
        let cut: Vec<_> = cut.collect();
        let widths = cut
            .iter()
            .filter_map(|it| it.iter().map(|it| it.width()).max());
        let taken: usize = widths.map(|width| 2 + width).sum();
        let room = (PAGE_COLUMNS - 2).saturating_sub(taken).max(LEAST_ROOM);

        let mut names = texts(first, rows);
        match first.cells[0] {
            Cell::Kernel(_) => names = shorten(&names, room),
            Cell::Path(_) => names.iter_mut().for_each(|it| *it = end_of(it, room)),
            _ => {}
        }
        let all = table.rows() as i64 + table.left_out as i64;
        let title = match all > rows as i64 {
            true => format!("{} ({rows} of {})", table.title, count(all)),
            false => table.title.to_owned(),
        };
        let names = names.iter().map(|name| format!("  {}", elide(name, room)));
        let least_width = 2 + room.min(title.width().max(20));
        let names = once(elide(&title, room + 2)).chain(names).enumerate();
        let lines = names.map(|(row, name)| {
            once(name)
                .chain(cut.iter().map(|it| it[row].clone()))
                .collect::<Vec<_>>()
        });
        let layout = others.iter().map(|it| match it.has_figures() {
            true => table::Column::right(2, 0),
            false => table::Column::left(2, 0),
        });
        let layout: Vec<_> = once(table::Column::left(0, least_width))
            .chain(layout)
            .collect();
        write!(self.f, "\n{}", table::align(&layout, lines))?;
        self.notes(&table.notes)
    }
}

fn texts(column: &Column, rows: usize) -> Vec<String> {
    let cells = column.cells.iter().take(rows);
    cells
        .map(|cell| printable(cell.text()).into_owned())
        .collect()
}

/// The heading and the first `rows` cells, none of them wider than `widest`.
fn cut_to(column: &Column, rows: usize, widest: usize) -> Vec<String> {
    let cells = column.cells.iter().zip(texts(column, rows));
    let cells = cells.map(|(cell, text)| match cell {
        Cell::Path(_) => elide(&end_of(&text, widest), widest),
        _ => elide(&text, widest),
    });
    once(column.heading.to_owned()).chain(cells).collect()
}

/// Drops whole parts from the front of a path until it fits.
fn end_of(path: &str, columns: usize) -> String {
    let ends = path
        .match_indices('/')
        .map(|(at, _)| format!("…{}", &path[at..]));
    let mut candidates = once(path.to_owned()).chain(ends);
    let found = candidates.find(|it| it.width() <= columns);
    found.unwrap_or_else(|| path.to_owned())
}
