//! `top` on a terminal.

use std::time::Duration;

use anyhow::Result;
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::Layout;
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Cell, Paragraph, Row, Table, Wrap};
use tracer_capture::{Sight, Viewer};
use tracer_query::printable;
use tracer_report::GlancePage;

use super::terminal::{Input, Terminal};

/// What the columns beside a kernel's name take.
const FIGURE_COLUMNS: u16 = 33;

#[derive(Default)]
pub struct Screen {
    /// Taken once the job is attached, so that warnings and refusals stay on the ordinary screen.
    shown: Option<(Terminal, Sight)>,
}

impl Viewer for Screen {
    fn show(&mut self, sight: Sight) -> Result<()> {
        let terminal = self.shown.take().map(|(terminal, _)| terminal);
        let mut terminal = terminal.map_or_else(Terminal::take, Ok)?;
        terminal.draw(|frame| draw(frame, &sight))?;
        self.shown = Some((terminal, sight));
        Ok(())
    }

    fn goes_on(&mut self) -> Result<bool> {
        let Some((terminal, sight)) = &mut self.shown else {
            return Ok(true);
        };
        match terminal.input(Duration::ZERO)? {
            Some(Input::Quit) => return Ok(false),
            Some(Input::Resized) => terminal.draw(|frame| draw(frame, sight))?,
            Some(Input::Key(_)) | None => {}
        }
        Ok(true)
    }

    fn covers_messages(&self) -> bool {
        true
    }

    fn close(&mut self) {
        self.shown = None;
    }
}

fn draw(frame: &mut Frame<'_>, sight: &Sight) {
    let [title, body, help] = Layout::vertical([Length(2), Fill(1), Length(1)]).areas(frame.area());
    let command = printable(&sight.command);
    frame.render_widget(format!("pid {}  {command}", sight.pid).bold(), title);
    let Some(glance) = &sight.glance else {
        frame.render_widget("Waiting for the first seconds of the job.", body);
        return frame.render_widget("q quits".dim(), help);
    };
    let [length, age] = [
        glance.window.end - glance.window.start,
        sight.now_ns - glance.window.end,
    ]
    .map(|ns| ns as f64 / 1e9);
    let period = format!("q quits. Shares are of {length:.1} s, which ended {age:.1} s ago.");
    frame.render_widget(period.dim(), help);

    let name_columns = body.width.saturating_sub(FIGURE_COLUMNS);
    let page = GlancePage::of(glance, sight.untraced_step_ns, name_columns.max(20).into());
    let notes = page.notes.iter().map(|it| Line::from(format!("! {it}")));
    let note_lines = notes
        .clone()
        .map(|it| (it.width() + 10).div_ceil(body.width.max(1).into()));
    let heights = [
        Length(page.facts.len() as u16 + 1),
        Length(if page.causes.is_empty() {
            0
        } else {
            page.causes.len() as u16 + 2
        }),
        Fill(1),
        Length(note_lines.sum::<usize>() as u16),
    ];
    let [facts, causes, kernels, note_area] = Layout::vertical(heights).areas(body);

    let rows =
        (page.facts.iter()).map(|(label, text)| Row::new([label.as_str().bold(), text.into()]));
    frame.render_widget(Table::new(rows, [Length(6), Fill(1)]), facts);

    let cause_row = |[cause, share, remedy]: [&str; 3]| {
        Row::new([
            cause.to_owned().into(),
            figure(share),
            remedy.to_owned().into(),
        ])
    };
    let rows = page
        .causes
        .iter()
        .map(|it| cause_row(it.each_ref().map(String::as_str)));
    let table = Table::new(rows, [Length(21), Length(6), Fill(1)]).column_spacing(2);
    let heading = cause_row([page.cause_title, "Share", "Remedy"]).bold();
    frame.render_widget(table.header(heading), causes);

    let kernel_row = |[name, share, rate, mean]: [&str; 4]| {
        Row::new([
            name.to_owned().into(),
            figure(share),
            figure(rate),
            figure(mean),
        ])
    };
    if !page.kernels.is_empty() {
        let rows = page
            .kernels
            .iter()
            .map(|it| kernel_row(it.each_ref().map(String::as_str)));
        let table =
            Table::new(rows, [Fill(1), Length(7), Length(10), Length(10)]).column_spacing(2);
        let heading = kernel_row(["Kernels", "Share", "A second", "Mean"]).bold();
        frame.render_widget(table.header(heading), kernels);
    }
    let notes = Paragraph::new(notes.collect::<Vec<_>>()).wrap(Wrap { trim: true });
    frame.render_widget(notes.yellow(), note_area);
}

fn figure(text: &str) -> Cell<'static> {
    Line::from(text.to_owned()).right_aligned().into()
}
