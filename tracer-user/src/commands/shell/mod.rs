//! `systrace sql` without a query: statements from a terminal, or from a pipe.

mod completion;
mod ctrl_c;
mod terminal;

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use tracer_capture::say;
use tracer_query::{Format, Session, Trace, split_statements};

use super::sql::ResultFormat;

const COMMANDS: [&str; 5] = [".tables", ".schema", ".format", ".help", ".quit"];
const HELP: &str = "\
A statement may span lines, and ends with `;`.

.tables                  List the tables and views
.schema NAME             List the columns of one
.format table|csv|json   Choose how results are written
.help                    Show this
.quit                    Leave, as Ctrl-D does

Tab completes a name. Ctrl-C cancels the line, or the running query. Ctrl-R searches the history.
";

pub fn run(trace: &Trace, format: Format<'static>) -> Result<()> {
    let mut shell = Shell {
        session: trace.session()?,
        format,
        unfinished: String::new(),
        failures: 0,
        has_quit: false,
    };
    if io::stdin().is_terminal() {
        return terminal::converse(&mut shell);
    }
    match shell.read_pipe() {
        // A closed stdout counts as success, which must not hide what failed before it.
        Err(error) if shell.failures == 0 || !error.is::<io::Error>() => Err(error),
        _ => {
            ensure!(
                shell.failures == 0,
                "{} of the statements failed",
                shell.failures
            );
            Ok(())
        }
    }
}

struct Shell {
    session: Session,
    format: Format<'static>,
    /// The lines of a statement that still lacks its `;`.
    unfinished: String,
    failures: usize,
    has_quit: bool,
}

impl Shell {
    fn read_pipe(&mut self) -> Result<()> {
        for line in io::stdin().lines() {
            self.take(&line.map_err(|cause| anyhow!("cannot read SQL from stdin: {cause}"))?)?;
            if self.has_quit {
                break;
            }
        }
        let last = std::mem::take(&mut self.unfinished);
        if last.is_empty() {
            return Ok(());
        }
        let outcome = self.query(&last);
        self.note(outcome)
    }

    /// Runs all that `line` completes. It fails only if stdout does.
    fn take(&mut self, line: &str) -> Result<()> {
        if self.unfinished.is_empty() && line.trim_start().starts_with('.') {
            let outcome = self.command(line);
            return self.note(outcome);
        }
        let text = std::mem::take(&mut self.unfinished) + line + "\n";
        let (statements, rest) = split_statements(&text);
        self.unfinished = rest.unwrap_or_default().to_owned();
        for statement in statements {
            if !ctrl_c::was_pressed() {
                let outcome = self.query(statement);
                self.note(outcome)?;
            }
        }
        Ok(())
    }

    fn command(&mut self, line: &str) -> Result<()> {
        let line = line.trim().trim_end_matches(';');
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [".tables"] => self.query("SHOW TABLES")?,
            [".schema", name] => self.query(&format!("DESCRIBE {name}"))?,
            [".schema", ..] => bail!("give one of the names that .tables lists: .schema kernels"),
            [".format", ref words @ ..] => {
                let format = ResultFormat::from_str(&words.join(" "), true);
                let format = format.ok().and_then(|it| it.for_text().ok());
                self.format = format.context("give table, csv or json: .format csv")?;
            }
            [".help"] => io::stdout().write_all(HELP.as_bytes())?,
            [".quit" | ".exit"] => self.has_quit = true,
            _ => bail!("`{line}` is no command; there are {}", COMMANDS.join(", ")),
        }
        Ok(())
    }

    fn query(&mut self, statement: &str) -> Result<()> {
        let (format, out) = (self.format, &mut io::stdout());
        (self.session).run(statement.trim(), format, out, ctrl_c::was_pressed)
    }

    fn note(&mut self, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error) if !error.is::<io::Error>() => {
                say(&format!("error: {error:#}"));
                self.failures += 1;
                Ok(())
            }
            other => other,
        }
    }
}
