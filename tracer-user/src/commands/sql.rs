//! `systrace sql`.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};
use tracer_capture::say;
use tracer_query::{Format, printable};

use super::input::{PeaksOption, open, open_and_warn};
use super::shell;

#[derive(Args)]
pub struct Sql {
    /// The trace's folder, or another profiler's file
    trace: PathBuf,
    /// The query; "SHOW TABLES" lists what there is. Without it, a shell reads from stdin
    query: Option<String>,
    #[arg(long, value_enum, default_value_t = ResultFormat::Table)]
    format: ResultFormat,
    #[command(flatten)]
    peaks: PeaksOption,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ResultFormat {
    Table,
    Csv,
    /// One array of objects
    Json,
    /// Arrow's IPC stream, which keeps the types, for pandas, Polars or DuckDB
    Arrow,
}

impl ResultFormat {
    /// A file gets text exactly as it is stored, but a terminal would obey it.
    pub fn for_text(self) -> Result<Format<'static>> {
        Ok(match self {
            Self::Table => Format::Table,
            Self::Csv if io::stdout().is_terminal() => Format::PrintableCsv,
            Self::Csv => Format::Csv,
            Self::Json => Format::Json,
            Self::Arrow => bail!("an Arrow stream holds one answer: give the query as an argument"),
        })
    }
}

pub fn run(sql: &Sql) -> Result<()> {
    match (&sql.query, sql.format) {
        (Some(query), ResultFormat::Arrow) => stream(sql, query),
        (query, format) => {
            let format = format.for_text()?;
            let trace = open_and_warn(&sql.trace)?.with(&sql.peaks);
            match query {
                Some(query) => trace.sql(query, format, &mut io::stdout()),
                None => shell::run(&trace, format),
            }
        }
    }
}

/// The rows go on to another program, and their caveats with them.
fn stream(sql: &Sql, query: &str) -> Result<()> {
    ensure!(
        !io::stdout().is_terminal(),
        "an Arrow stream is not text: send it to a file or a pipe"
    );
    let trace = open(&sql.trace)?.with(&sql.peaks);
    let caveats = tracer_report::caveats(&trace, query)?;
    let unsaid = caveats.iter().filter(|it| *it != tracer_report::INCOMPLETE);
    unsaid.for_each(|it| say(&format!("warning: {}", printable(it))));
    // Stdout itself would search the bytes for the ends of lines.
    let mut out = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    trace.sql(query, Format::Arrow(&caveats), &mut out)
}
