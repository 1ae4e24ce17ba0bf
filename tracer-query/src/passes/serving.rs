//! Each step of a server, with the pause before it.

use anyhow::Result;
use datafusion::arrow::array::RecordBatch;
use rustc_hash::FxHashMap;
use tracer_join::idle::{self, Pause, PauseLog, Pauses, Request};
use tracer_store::event::{CallClass, SpanKind};
use tracer_store::rows::{Label, StepSource};
use tracer_store::system::StallCause;
use tracer_store::{Source, Table};

use super::idle::{READS, scan_threads};
use super::intervals::{Span, Union, length_within};
use super::pace::Paces;
use super::pass::Pass;
use super::rank::{EVER, Rank, Step, labels};
use super::rows::{Layout, Rows};

/// `elapsed_ns` is what a step and its pause add to the time, which counts once where steps overlap.
pub(super) static PASS: Pass = Pass {
    reads: READS,
    makes: &[Layout::table(
        "serving_steps",
        "step phase dur_ns between_ns waiting_ns elapsed_ns",
    )],
    run,
};

fn run(rank: &Rank, paces: &Paces) -> Result<Vec<RecordBatch>> {
    let (steps, mut rows) = (paces.of(rank)?, Rows::new(&PASS.makes[0]));
    let pauses = pauses(rank, &steps)?;
    let before: FxHashMap<_, _> = pauses.all.iter().map(|it| (it.step, it)).collect();
    let mut served = Vec::from_iter(steps.iter());
    served.retain(|it| it.tid.is_some() || it.phase.is_some());
    served.sort_by_key(|it| it.span.start);
    let mut done_ns = None::<i64>;
    for step in served {
        let pause = match before.get(&step.step) {
            Some(it) => it.is_seen.then(|| it.times.clone()),
            None => step.tid.and(done_ns).map(|ns| ns..ns),
        };
        let pause_ns = pause.as_ref().map(|it| it.end - it.start);
        let waiting_ns = pause.map(|it| length_within(&it, pauses.waits()));
        let own_ns = step.span.end - step.span.start.max(done_ns.unwrap_or(i64::MIN));
        done_ns = done_ns.max(Some(step.span.end));
        rows.integers([step.step])
            .text(step.phase.map(Label::text))
            .integers([step.span.end - step.span.start])
            .integers([pause_ns.zip(waiting_ns).map(|(a, b)| a - b), waiting_ns])
            .integers([own_ns.max(0) + pause_ns.unwrap_or(0)]);
    }
    Ok(vec![rows.finish(rank.rank)?])
}

/// The requests and the pauses between them, as a finished union. `steps` are at the job's pace.
pub(super) fn served(rank: &Rank, steps: &[Step]) -> Result<Vec<Span>> {
    let (requests, mut union) = (requests(steps), Union::default());
    if !requests.is_empty() {
        let pauses = Pause::between(&requests, &seen(rank, &sources(rank)?)?);
        let pauses = pauses.into_iter().filter(|it| it.is_seen);
        let times = pauses.map(|it| it.times);
        (times.chain(requests.into_iter().map(|it| it.times))).for_each(|it| union.add(it));
    }
    Ok(union.finish())
}

/// `steps` are at the job's pace, and `rank` has the tables of [`READS`].
pub(super) fn pauses(rank: &Rank, steps: &[Step]) -> Result<Pauses> {
    let requests = requests(steps);
    if requests.is_empty() {
        return Ok(Pauses::default());
    }
    let sources = sources(rank)?;
    // Only the servers' own profilers mark steps that have phases.
    let mut polls =
        sources.contains(&StepSource::Profiler) && requests.iter().any(|it| it.phase.is_some());
    rank.scan(Table::Sites, &["stack"], |it| {
        polls |= it.text("stack").distinct.iter().flatten().any(idle::polls);
    })?;
    let mut log = PauseLog::new(&requests, &seen(rank, &sources)?, polls);
    if log.needs_rows() {
        let span_seen = |tid, kind: SpanKind, name: &str, times| log.span(tid, kind, name, times);
        scan_threads(rank, Table::Ops, "kind", span_seen)?;
        let call_seen = |tid, _: CallClass, _: &str, times| log.work(tid, times);
        scan_threads(rank, Table::RuntimeCalls, "class", call_seen)?;
        let stall_seen = |tid, _: StallCause, _: &str, times| log.work(tid, times);
        scan_threads(rank, Table::Stalls, "cause", stall_seen)?;
        let state_seen = |tid, state, _: &str, times| log.state(tid, state, times);
        scan_threads(rank, Table::ThreadStates, "state", state_seen)?;
    }
    Ok(log.finish(&rank.coverage(Source::ThreadStates)?))
}

fn requests(steps: &[Step]) -> Vec<Request> {
    let request = |it: &Step| {
        Some(Request {
            step: it.step,
            tid: it.tid?,
            phase: it.phase,
            times: it.span.clone(),
        })
    };
    steps.iter().filter_map(request).collect()
}

fn sources(rank: &Rank) -> Result<Vec<StepSource>> {
    let mut all = Vec::new();
    rank.scan(Table::Steps, &["source"], |it| {
        let found = labels::<StepSource>(&it.text("source"));
        all.extend(found.into_iter().flatten());
        all.dedup();
    })?;
    Ok(all)
}

/// When every step would have been recorded. A capture times a named span without the operators.
fn seen(rank: &Rank, sources: &[StepSource]) -> Result<Vec<Span>> {
    let recorded = rank.coverage(Source::Ops)?;
    let is_named = sources.iter().all(|&it| it == StepSource::Named) && !rank.is_imported()?;
    Ok(match is_named || recorded.is_empty() {
        true => Vec::from([EVER]),
        false => recorded,
    })
}
