//! Gives each piece of advice the change that stands for it in a replay, and then its predicted gain.

use tracer_query::passes::path::{Change, Prediction};

use super::model::{Advice, Bound, Verdict};
use crate::facts::Report;

/// For advice that removes the whole of a part of the time.
pub(super) fn change_of(part: &str) -> Option<Change> {
    Some(match part {
        "compute" | "straggler" | "turns" | "unknown" | "between_steps" => return None,
        "communication" | "collectives" => Change::FreeCommunication,
        "copies" => Change::FreeCopies,
        "gaps" => Change::NoGaps,
        "dataloader" => Change::NoInputWait,
        "sync" => Change::NoSyncs,
        "launch_bound" => Change::Graphs,
        cause => Change::Without(cause.to_owned()),
    })
}

/// The report has no predictions yet when it asks which changes to replay.
pub(super) fn add(report: &Report, verdict: &mut Verdict) {
    for advice in verdict.advice.iter_mut().filter(|it| it.share.is_some()) {
        let mut known = report.advised.iter();
        advice.prediction = match (&advice.change, advice.part.as_deref()) {
            (Some(change), _) => known.find(|it| it.0 == *change).map(|it| it.1.clone()),
            (None, Some("compute")) => Some(Prediction::lacking(
                "that takes the operators' shapes and the device's peaks",
            )),
            (None, _) => Some(Prediction::lacking("a replay cannot make that change")),
        };
    }
    let gain = |it: &Advice| it.prediction.as_ref()?.gain_share;
    // Advice on a late rank refers to the advice after it.
    if verdict.bound != Bound::Straggler {
        let size = |it: &Advice| gain(it).or(it.share).unwrap_or(-1.0);
        verdict.advice.sort_by(|a, b| size(b).total_cmp(&size(a)));
    }
    let is_asked = report.what_if.iter().any(|it| it.gain_share.is_some());
    if let Some(replay) = &report.replay
        && (is_asked || verdict.advice.iter().any(|it| gain(it).is_some()))
    {
        verdict.caveats.extend(replay.caveats.iter().cloned());
    }
}
