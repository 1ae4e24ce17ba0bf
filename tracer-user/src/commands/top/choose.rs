//! The list of processes that could be watched.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use ratatui::crossterm::event::KeyCode;
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Style, Stylize};
use ratatui::widgets::{List, ListState};
use tracer_capture::say;
use tracer_process::job::Candidate;
use tracer_query::printable;

use super::terminal::{Input, Terminal};

const HEADING: &str = "    PID  USES              COMMAND";

fn line(candidate: &Candidate) -> String {
    let uses = match (candidate.framework, candidate.has_cuda) {
        (Some(name), true) => format!("{name}, CUDA"),
        (name, _) => name.unwrap_or("CUDA").to_owned(),
    };
    let copies = match candidate.copies {
        0 => String::new(),
        many => format!("(+{many} forked) "),
    };
    let command = printable(&candidate.command);
    format!("{:>7}  {uses:16}  {copies}{command}", candidate.pid)
}

pub fn print(candidates: &[Candidate]) -> Result<()> {
    let mut out = io::stdout().lock();
    writeln!(out, "{HEADING}")?;
    (candidates.iter()).try_for_each(|it| writeln!(out, "{}", line(it)))?;
    say("watch one with `systrace top --pid PID`");
    Ok(())
}

/// `None` if the user quits.
pub fn ask(candidates: &[Candidate]) -> Result<Option<u32>> {
    let mut terminal = Terminal::take()?;
    let mut state = ListState::default().with_selected(Some(0));
    loop {
        terminal.draw(|frame| {
            let parts = [
                Constraint::Length(2),
                Constraint::Length(1),
                Constraint::Fill(1),
            ];
            let [help, heading, rows] = Layout::vertical(parts).areas(frame.area());
            frame.render_widget(
                "Choose a process with ↑ and ↓. Enter watches it, and q quits.",
                help,
            );
            frame.render_widget(HEADING.bold(), heading);
            let list = List::new(candidates.iter().map(line));
            let list = list.highlight_style(Style::new().reversed());
            frame.render_stateful_widget(list, rows, &mut state);
        })?;
        match terminal.input(Duration::from_secs(1))? {
            Some(Input::Quit) => return Ok(None),
            Some(Input::Key(KeyCode::Up | KeyCode::Char('k'))) => state.select_previous(),
            Some(Input::Key(KeyCode::Down | KeyCode::Char('j'))) => state.select_next(),
            Some(Input::Key(KeyCode::Enter)) => {
                let chosen = state.selected().and_then(|index| candidates.get(index));
                return Ok(chosen.map(|it| it.pid));
            }
            _ => {}
        }
    }
}
