//! What a trace lacks, for an answer that is only rows.

use anyhow::Result;
use tracer_query::Trace;
use tracer_query::engine::{Budget, Engine};
use tracer_query::text::count;
use tracer_store::Source;
use tracer_store::coverage::{NO_CUDA, NO_GPU};

use crate::gather::about_capture;

pub const INCOMPLETE: &str =
    "this trace is incomplete: its capture is still running, or was killed";

/// Many captures go without these sources, which matters only to the tables and views beside them.
const OF_THE_SYSTEM: [(&[Source], &str); 3] = [
    (
        &[
            Source::ThreadStates,
            Source::Gc,
            Source::Gil,
            Source::FileIo,
        ],
        "thread_states stalls stays waits gpu_idle idle_causes step_causes critical_path \
         slow_steps stragglers",
    ),
    (&[Source::Stacks], "samples sampled_sources"),
    (&[Source::Counters, Source::Nvml], "counters memory_growth"),
];

/// Sentences about what the rows of `query` may be missing.
pub fn caveats(trace: &Trace, query: &str) -> Result<Vec<String>> {
    let snapshot = trace.snapshot()?;
    let engine = Engine::new(&snapshot, Budget::FRUGAL)?;
    let mut facts = about_capture(&engine, &snapshot)?;
    // Only as it ends does a capture say which sources had nothing to record.
    (facts.sources.rows).retain(|it| match it.note.as_deref() {
        None => facts.complete,
        Some(note) => note != NO_CUDA && note != NO_GPU,
    });

    let mut notes = Vec::from_iter((!facts.complete).then(|| INCOMPLETE.to_owned()));
    notes.extend((facts.absent_ranks.iter()).map(|it| format!("this trace {it}")));
    let losses = facts.listed_losses(|_| true);
    notes.extend(losses.map(|it| format!("events were lost or repaired: {it}")));

    let words = Vec::from_iter(query.split(|it: char| !it.is_alphanumeric() && it != '_'));
    let is_named = |name| words.iter().any(|it| it.eq_ignore_ascii_case(name));
    let system = (OF_THE_SYSTEM.iter()).filter(|it| it.1.split(' ').any(is_named));
    for &source in Source::ALL.iter().chain(system.flat_map(|it| it.0)) {
        for note in facts.source_notes(source) {
            if !notes.contains(&note) {
                notes.push(note);
            }
        }
    }
    if facts.recorded(Source::Ops) {
        notes.extend(unprobed_steps(&engine)?);
    }
    Ok(notes)
}

fn unprobed_steps(engine: &Engine) -> Result<Option<String>> {
    #[derive(serde::Deserialize)]
    struct Steps {
        total: i64,
        probed: i64,
    }
    let mut steps: Vec<Steps> = engine.fetch(
        "SELECT count(*) AS total, count(CASE WHEN probed THEN 1 END) AS probed FROM steps",
    )?;
    Ok(steps.pop().filter(|it| it.probed < it.total).map(|it| {
        let (probed, total) = (count(it.probed), count(it.total));
        format!("ops are whole in only {probed} of {total} steps, which `steps.probed` marks")
    }))
}
