//! What bounds the step, why we think so, and what to try: a pure function of a report's facts.
//!
//! `docs/report.md` gives the rules and their thresholds. To add a verdict, add its [`Bound`],
//! its row there, and:
//!
//! - for a new way in which a device's time goes, a function in `FINDINGS` below;
//! - for a new reason why the host leaves the device idle, a line of `WORDINGS` in `causes.rs`;
//! - for a job without a device, a place in `cpu.rs`;
//! - for one that overrules all shares of time, as a hang does, a branch of [`Verdict::of`].

pub(crate) mod causes;
mod code;
mod cpu;
mod device;
mod frameworks;
mod gains;
mod host;
mod inspect;
mod kernels;
mod model;
mod peers;
#[cfg(test)]
mod properties;
#[cfg(test)]
mod tests;

use tracer_query::text::{count, percent};
use tracer_store::Source;

pub use self::model::{Advice, Bound, Inspection, Part, Verdict};
use self::model::{Finding, NOTABLE};
use crate::facts::{Basis, LossCount, Report};

/// From this share, it is the verdict even if the device computes for longer.
const DECISIVE: f64 = 0.25;
/// With less work than this, and fewer steps, a trace shows no pattern.
const LEAST_WORK: i64 = 10;
const LEAST_STEPS: i64 = 3;

/// With compute, their shares add up to all of the time. The largest is the verdict, if it is decisive.
const FINDINGS: [fn(&Basis<'_>) -> Finding; 5] = [
    device::communication,
    device::copies,
    device::turns,
    device::gaps,
    host::finding,
];

impl Verdict {
    pub fn of(report: &Report) -> Self {
        let basis = Basis::of(report);
        let void = report.losses.rows.iter().find_map(LossCount::voids_verdict);
        let mut verdict = match (&basis, void) {
            (_, Some((why, remedy))) => Self::unknown(why, Vec::new(), remedy),
            (Some(basis), None) => Self::of_device(basis),
            (None, None) => cpu::verdict(report),
        };
        let stake = |advice: &Advice| advice.share.unwrap_or(0.0);
        verdict.advice.sort_by(|a, b| stake(b).total_cmp(&stake(a)));
        match peers::hang(report) {
            Some(hang) => verdict = hang,
            None => peers::add_stragglers(report, &mut verdict),
        }
        verdict.add_waiting(report);
        let absent = report.absent_ranks.iter();
        verdict
            .caveats
            .extend(absent.map(|it| format!("This trace {it}.")));
        if !report.complete {
            let note = "The capture is still running or was cut short, so its end is missing.";
            verdict.caveats.push(note.to_owned());
        }
        let of_steps = basis.as_ref().is_none_or(|it| it.of_steps);
        verdict.settle(report.mean_step_ns().filter(|_| of_steps));
        gains::add(report, &mut verdict);
        verdict.alerts = code::alerts(report);
        code::add_evidence(report, &mut verdict);
        let basis = basis.filter(|_| verdict.bound != Bound::Hang && void.is_none());
        verdict.hottest_kernel = basis.and_then(|it| Inspection::of(&it));
        verdict
    }

    fn add_waiting(&mut self, report: &Report) {
        let waiting = report.waiting_share();
        if waiting < 0.01 || matches!(self.bound, Bound::Hang | Bound::Unknown) {
            return;
        }
        self.evidence.push(format!(
            "The job waits for work for {} of the time, which these shares leave out.",
            percent(waiting)
        ));
        let has_phases = report.serving.rows.iter().any(|it| it.phase.is_some());
        if !has_phases && !report.recorded(Source::ThreadStates) {
            let note = "The trace shows no sleep, so any long pause between steps counts as waiting. \
                If the job is no server, that time is its host's own.";
            self.caveats.push(note.to_owned());
        }
    }

    fn of_device(basis: &Basis<'_>) -> Self {
        let report = basis.report;
        let work = report.pieces_of_work();
        if work < LEAST_WORK && basis.steps() < LEAST_STEPS {
            return Self::unknown(
                "the trace is too short",
                vec![format!("Kernels and copies in it: {}.", count(work))],
                "Record several whole steps, after the job has warmed up.",
            );
        }

        let mut findings = Vec::from(FINDINGS.map(|find| find(basis)));
        let mut parts: Vec<_> = findings.iter().flat_map(|it| it.parts.clone()).collect();
        findings.retain(|finding| finding.share >= NOTABLE);
        findings.sort_by(|a, b| b.share.total_cmp(&a.share));
        let compute = device::compute(basis, findings.first());
        parts.extend(compute.parts.clone());
        let is_decisive = |it: &Finding| it.share >= DECISIVE.min(compute.share);
        let place = match findings.first().is_some_and(is_decisive) {
            true => findings.len(),
            false => 0,
        };
        findings.insert(place, compute);

        let mut caveats = report.device_caveats();
        if let Some(host) = findings.iter().find(|it| it.bound.is_host()) {
            if findings[0].bound.is_host()
                && let Some(doubt) = host::doubt(basis, host.share)
            {
                return doubt;
            }
            caveats.extend(host::caveats(basis, host.bound));
        }
        if findings.iter().any(|it| it.bound == Bound::Gaps) && !report.link_caveats().is_empty() {
            let note = "Some work has no recorded launch. Idle time before it counts as a gap, but may be the host's.";
            caveats.push(note.to_owned());
        }
        caveats.extend(basis.caveats());
        caveats.extend(device::throttling(report));
        let evidence = findings.iter().flat_map(|it| it.evidence.clone());
        Self {
            alerts: Vec::new(),
            bound: findings[0].bound,
            headline: findings[0].headline.clone(),
            evidence: std::iter::once(basis.breakdown()).chain(evidence).collect(),
            caveats,
            parts,
            advice: findings.into_iter().flat_map(|it| it.advice).collect(),
            hottest_kernel: None,
        }
    }
}
