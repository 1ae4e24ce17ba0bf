//! The report for a terminal, in 100 columns.

use std::fmt::{self, Display, Formatter};

use unicode_width::UnicodeWidthStr;

use super::model::Report;
use super::overview::Split;
use super::table::{Cell, Column, Table};
use super::verdict::{Verdict, percent};
use crate::printable;
use crate::summary::kernel_names::shorten;
use crate::summary::units::{count, duration};
use crate::summary::width::{pad, wrap};

const PAGE_COLUMNS: usize = 100;
const BAR_COLUMNS: usize = 40;
const MOST_ROWS: usize = 8;
const FEW_ROWS: usize = 3;

pub(super) struct Text<'a>(pub &'a Report);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let report = self.0;
        let mut page = Page {
            f,
            said: Vec::new(),
        };
        page.verdict(&Verdict::of(report))?;
        writeln!(page.f)?;
        for (label, lines) in report.facts() {
            for (index, line) in lines.iter().enumerate() {
                page.hanging(&pad(if index == 0 { label } else { "" }, 11), line)?;
            }
        }
        for split in [report.device_split(), report.host_split()]
            .iter()
            .flatten()
        {
            page.split(split)?;
        }

        page.table(
            &report.cause_table(),
            &["A step", "Share", "Remedy"],
            MOST_ROWS,
        )?;

        let shares = ["Compute", "Comm. only", "Copies only", "Idle", "Overlap"];
        if report.rank_count() > 1 {
            page.table(
                &report.rank_table(),
                &[&["Median step"][..], &shares].concat(),
                MOST_ROWS,
            )?;
        }
        let delays = ["Delay", "A step", "Came last", "Wait", "More time in"];
        page.table(&report.straggler_table(), &delays, MOST_ROWS)?;
        let totals = ["Calls", "Total", "Waiting", "Bytes", "Bus bandwidth"];
        page.table(&report.collective_table(), &totals, MOST_ROWS)?;
        if report.devices.rows.len() > report.ranks.rows.len() {
            page.table(&report.device_table(), &shares, MOST_ROWS)?;
        }
        let times = [
            "Calls",
            "Host self",
            "Host total",
            "Device self",
            "Device total",
        ];
        page.table(&report.operator_table(), &times, MOST_ROWS)?;
        let times = ["Calls", "Total", "Share", "Tensor Cores"];
        page.table(&report.kernel_table(), &times, MOST_ROWS)?;
        page.table(&report.source_table(), &["Module", "CPU", "GPU"], MOST_ROWS)?;
        page.table(
            &report.copy_table(),
            &["Calls", "Total", "Bytes", "Bandwidth"],
            FEW_ROWS,
        )?;
        page.table(&report.sync_table(), &["Under", "Calls", "Total"], FEW_ROWS)?;
        page.table(
            &report.memory_table(),
            &["Peak in", "Allocated", "Reserved", "Capacity"],
            FEW_ROWS,
        )
    }
}

struct Page<'a, 'b> {
    f: &'a mut Formatter<'b>,
    /// The notes that stand under a chart or a table. Each is given once, where it first applies.
    said: Vec<String>,
}

impl Page<'_, '_> {
    /// Writes `text` after `lead`, and indents its other lines as far.
    fn hanging(&mut self, lead: &str, text: &str) -> fmt::Result {
        let blank = " ".repeat(lead.width());
        let leads = std::iter::once(lead).chain(std::iter::repeat(blank.as_str()));
        let lines = wrap(&printable(text), PAGE_COLUMNS - lead.width());
        (leads.zip(lines)).try_for_each(|(lead, line)| writeln!(self.f, "{lead}{line}"))
    }

    fn verdict(&mut self, verdict: &Verdict) -> fmt::Result {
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
        let Some(kernel) = &verdict.hottest_kernel else {
            return Ok(());
        };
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

    fn notes(&mut self, notes: &[String]) -> fmt::Result {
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

    /// Writes the first column, under the table's title, and those of `wanted` that it has.
    fn table(&mut self, table: &Table, wanted: &[&str], most: usize) -> fmt::Result {
        let Some((first, others)) = table.columns.split_first() else {
            return Ok(());
        };
        let rows = table.rows().min(most);
        let others = others.iter().filter(|it| wanted.contains(&it.heading));
        let others: Vec<_> = others.map(|column| aligned(column, rows)).collect();
        let taken: usize = others.iter().map(|lines| 2 + lines[0].width()).sum();
        let room = PAGE_COLUMNS - 2 - taken;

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
        let widest = names.iter().map(|name| name.width()).max().unwrap_or(0);
        let room = room.min(widest.max(title.width()).max(20));
        let names = names.iter().map(|name| format!("  {}", pad(name, room)));
        writeln!(self.f)?;
        for (row, mut line) in std::iter::once(pad(&title, room + 2))
            .chain(names)
            .enumerate()
        {
            line.extend(others.iter().flat_map(|lines| ["  ", &lines[row]]));
            writeln!(self.f, "{}", line.trim_end())?;
        }
        self.notes(&table.notes)
    }
}

fn texts(column: &Column, rows: usize) -> Vec<String> {
    let cells = column.cells.iter().take(rows);
    cells
        .map(|cell| printable(cell.text()).into_owned())
        .collect()
}

/// The heading and the first `rows` cells, all of one width.
fn aligned(column: &Column, rows: usize) -> Vec<String> {
    // Only our own words may take more room.
    let widest = if column.heading == "Remedy" { 54 } else { 36 };
    let mut lines = texts(column, rows);
    if column.cells.iter().any(|it| matches!(it, Cell::Path(_))) {
        lines.iter_mut().for_each(|it| *it = end_of(it, widest));
    }
    lines.insert(0, column.heading.to_owned());
    let width = lines
        .iter()
        .map(|line| line.width())
        .max()
        .unwrap_or(0)
        .min(widest);
    let align = |line: &String| match column.has_figures() {
        true => format!("{line:>width$}"),
        false => pad(line, width),
    };
    lines.iter().map(align).collect()
}

/// Drops whole parts from the front of a path until it fits.
fn end_of(path: &str, columns: usize) -> String {
    let ends = path
        .match_indices('/')
        .map(|(at, _)| format!("…{}", &path[at..]));
    let mut candidates = std::iter::once(path.to_owned()).chain(ends);
    let found = candidates.find(|it| it.width() <= columns);
    found.unwrap_or_else(|| path.to_owned())
}
