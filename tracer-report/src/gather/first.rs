//! Keeps a report's lists short, however large the trace is.

use anyhow::Result;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tracer_query::engine::Engine;

use crate::facts::Listed;

/// How many rows a list of ranks or devices has at most.
pub(super) const MOST_RANKS: usize = 4096;
/// How many any other list has.
pub(super) const MOST_ROWS: usize = 200;

/// The first `most` rows of `query` in the order `order`.
pub(super) fn first<T: DeserializeOwned>(
    engine: &Engine,
    query: &str,
    order: &str,
    most: usize,
) -> Result<Listed<T>> {
    #[derive(Deserialize)]
    struct Counted<T> {
        all_rows: u64,
        #[serde(flatten)]
        row: T,
    }
    let rows: Vec<Counted<T>> = engine.fetch(&format!(
        "SELECT *, count(*) OVER () AS all_rows FROM ({query}) ORDER BY {order} LIMIT {most}"
    ))?;
    Ok(Listed {
        left_out: rows.first().map_or(0, |it| it.all_rows - rows.len() as u64),
        rows: rows.into_iter().map(|it| it.row).collect(),
    })
}
