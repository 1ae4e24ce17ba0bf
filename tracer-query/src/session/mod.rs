//! Many statements on one engine.

mod statements;

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use serde::Deserialize;

pub use self::statements::split_statements;
use crate::engine::{Budget, Engine};
use crate::output::{self, Format};
use crate::parts::{Origin, Snapshot};

/// Runs statements on a trace, and keeps what it has learned of the files between them.
pub struct Session {
    origin: Origin,
    complete: bool,
    engine: Engine,
    /// Whether the engine's snapshot may be out of date.
    is_stale: bool,
}

/// What a statement can name.
#[derive(Debug, Default)]
pub struct Names {
    /// The tables and views, each with its columns.
    pub tables: BTreeMap<String, Vec<String>>,
    pub functions: Vec<String>,
}

impl Session {
    pub(crate) fn new(origin: Origin, complete: bool) -> Result<Self> {
        Ok(Self {
            engine: Engine::new(&Snapshot::take(&origin, complete)?, Budget::interactive())?,
            origin,
            complete,
            is_stale: false,
        })
    }

    /// Runs one read-only statement and streams its rows to `out`. It fails as soon as
    /// `is_cancelled`, which is asked many times a second from another thread.
    pub fn run(
        &mut self,
        statement: &str,
        format: Format,
        out: &mut dyn Write,
        is_cancelled: fn() -> bool,
    ) -> Result<()> {
        if self.is_stale {
            self.engine =
                Engine::new(&Snapshot::take(&self.origin, false)?, Budget::interactive())?;
        }
        self.is_stale = !self.complete;
        let engine = &self.engine;
        engine.interrupt.when(is_cancelled, || {
            let rows = engine.run(statement);
            output::print(rows.map_err(|error| engine.suggest(error))?, format, out)
        })
    }

    pub fn names(&self) -> Result<Names> {
        #[derive(Deserialize)]
        struct Column {
            table_name: String,
            column_name: String,
        }
        let columns: Vec<Column> = self.engine.fetch(
            "SELECT table_name, column_name FROM information_schema.columns
             WHERE table_schema = 'public' ORDER BY ordinal_position",
        )?;
        let mut names = Names {
            functions: self.engine.function_names(),
            ..Names::default()
        };
        for column in columns {
            let table = names.tables.entry(column.table_name).or_default();
            table.push(column.column_name);
        }
        Ok(names)
    }
}
