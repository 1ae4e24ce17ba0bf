//! What a trace lacks, for an answer that is only rows.

use anyhow::Result;
use tracer_query::Trace;
use tracer_query::engine::{Budget, Engine};
use tracer_query::text::count;
use tracer_store::coverage::{NO_CUDA, NO_GPU};
use tracer_store::{Source, Table};

use crate::gather::about_capture;

/// Many captures go without these sources, which matters only to a reader of their tables.
const FILLED_BY_SYSTEM: [(Table, &[Source]); 4] = [
    (Table::ThreadStates, &[Source::ThreadStates]),
    (Table::Stalls, &[Source::Gc, Source::Gil, Source::FileIo]),
    (Table::Samples, &[Source::Stacks]),
    (Table::Counters, &[Source::Counters, Source::Nvml]),
];

/// Sentences about what the rows of `query` may be missing.
pub fn caveats(trace: &Trace, query: &str) -> Result<Vec<String>> {
    let snapshot = trace.snapshot()?;
    let engine = Engine::new(&snapshot, Budget::FRUGAL)?;
    let mut facts = about_capture(&engine, &snapshot)?;
    (facts.sources.rows).retain(|it| !matches!(it.note.as_deref(), Some(NO_CUDA | NO_GPU)));

    let unfinished = "This trace is incomplete: its capture is still running, or was killed.";
    let mut notes = Vec::from_iter((!facts.complete).then(|| unfinished.to_owned()));
    notes.extend((facts.absent_ranks.iter()).map(|it| format!("This trace {it}.")));
    let losses = facts.listed_losses(|_| true);
    notes.extend(losses.map(|it| format!("Events were lost or repaired: {it}.")));

    let query = query.to_lowercase();
    let system = (FILLED_BY_SYSTEM.iter()).filter(|it| query.contains(it.0.name()));
    for &source in Source::ALL.iter().chain(system.flat_map(|it| it.1)) {
        notes.extend(facts.source_notes(source));
    }
    let steps: Vec<Probed> = engine
        .fetch("SELECT count(*) AS all, count(CASE WHEN probed THEN 1 END) AS probed FROM steps")?;
    let partial = steps.iter().filter(|it| (1..it.all).contains(&it.probed));
    notes.extend(partial.map(|it| {
        let (probed, all) = (count(it.probed), count(it.all));
        format!("Ops were recorded in {probed} of {all} steps, which `steps.probed` marks.")
    }));
    notes.dedup();
    Ok(notes)
}

#[derive(serde::Deserialize)]
struct Probed {
    all: i64,
    probed: i64,
}
