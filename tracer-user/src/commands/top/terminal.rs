//! The whole terminal, taken over for as long as a value lives.

use std::io;
use std::time::Duration;

use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::crossterm::execute;
use ratatui::crossterm::terminal::{Clear, ClearType};
use ratatui::{DefaultTerminal, Frame};

pub enum Input {
    Quit,
    Key(KeyCode),
    Resized,
}

pub struct Terminal(DefaultTerminal);

impl Terminal {
    pub fn take() -> io::Result<Self> {
        let terminal = Self(ratatui::try_init()?);
        // Not every terminal has a second screen to switch to.
        execute!(io::stdout(), Clear(ClearType::All))?;
        Ok(terminal)
    }

    pub fn draw(&mut self, draw: impl FnOnce(&mut Frame<'_>)) -> io::Result<()> {
        self.0.draw(draw).map(drop)
    }

    /// What the user has done, if anything, within `patience`.
    pub fn input(&mut self, patience: Duration) -> io::Result<Option<Input>> {
        if !event::poll(patience)? {
            return Ok(None);
        }
        Ok(match event::read()? {
            Event::Key(key) => Some(match key.code {
                KeyCode::Char('q') | KeyCode::Esc => Input::Quit,
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => Input::Quit,
                code => Input::Key(code),
            }),
            Event::Resize(..) => Some(Input::Resized),
            _ => None,
        })
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // A terminal that has gone needs no restoring.
        let _ = ratatui::try_restore();
    }
}
