//! Why the host leaves the device idle.
//!
//! The causes of `gpu_idle` say. Where they leave most of it unknown, as at level `minimal`,
//! totals stand in: a cause can account for no more than the time that the host spends on it.

use tracer_join::programs::{is_delegating, is_fetch};
use tracer_query::text::{count, duration, percent, ratio};
use tracer_store::collectives::Backend;

use super::causes::Wording;
use super::model::{Advice, Bound, Finding, NOTABLE, Part, Verdict, named};
use crate::facts::{Basis, HostShares, LossCount, Operator, Report};

/// Up to this much idle time for each piece of work, dispatching it explains the idleness.
const DISPATCH_NS: f64 = 250e3;
/// From this share of the work lost, idle time cannot be believed.
const TOO_MUCH_LOST: f64 = 0.05;

pub(super) fn finding(basis: &Basis<'_>) -> Finding {
    let report = basis.report;
    let idle = basis.host_share().max(0.0);
    let host = report.host.as_ref().map(HostShares::of).unwrap_or_default();
    let causes = by_instants(basis, &host, idle).unwrap_or_else(|| by_totals(basis, &host, idle));
    let explained: f64 = causes.iter().map(|it| it.0).sum();
    let mut finding = Finding {
        bound: causes[0].1.bound,
        share: idle,
        headline: format!(
            "{} the job up: the {} waits for the host for {} of {}.",
            causes[0].1.headline,
            report.unit(),
            percent(idle),
            basis.whole()
        ),
        evidence: Vec::new(),
        parts: vec![Part::new("unknown", idle - explained)],
        advice: Vec::new(),
    };
    for (place, (share, cause)) in causes.into_iter().enumerate() {
        finding.parts.push(Part::new(&cause.part, share));
        if place == 0 || share >= NOTABLE {
            finding.evidence.extend(cause.evidence);
            finding.advice.push(match cause.saves_time {
                true => Advice::new(&cause.part, share, cause.advice),
                false => Advice::for_data(&cause.advice),
            });
        }
    }
    finding
}

/// Each with its share of the time, the largest first.
fn by_instants(basis: &Basis<'_>, host: &HostShares, idle: f64) -> Option<Vec<(f64, Cause)>> {
    let all = basis.report.idle_causes.iter();
    let of_host = all.filter(|it| it.detail.as_deref() != Some("queued"));
    let known = of_host
        .clone()
        .filter(|it| Wording::of(&it.label()).bound.is_some());
    let [known_share, whole] = [
        known.clone().map(|it| it.share).sum::<f64>(),
        of_host.map(|it| it.share).sum(),
    ];
    // Some of the idle time may be put down to turns or to gaps already.
    let scale = (idle / known_share).min(1.0);
    let causes = known.map(|it| {
        let share = scale * it.share;
        let (label, unit) = (it.label(), basis.report.unit());
        let mut cause = Cause::named(&label, basis, host);
        let sentence = format!(
            "For {} of {}, the {unit} is idle while the host {}.",
            percent(share),
            basis.whole(),
            Wording::of(&label).doing
        );
        cause.evidence.insert(0, sentence);
        (share, cause)
    });
    (2.0 * known_share > whole).then(|| causes.collect())
}

/// The first is the main one.
fn by_totals(basis: &Basis<'_>, host: &HostShares, idle: f64) -> Vec<(f64, Cause)> {
    let input = host.input.min(idle);
    let mut fetching = Cause::named("dataloader", basis, host);
    fetching.evidence.push(fetch_evidence(host));
    let sync = host.sync.min(idle - input);
    let rest = idle - input - sync;
    let mut causes = vec![
        (input, fetching),
        (sync, Cause::named("sync", basis, host)),
        (rest, working(basis, host)),
    ];
    let main = causes.iter().position(|(share, _)| 2.0 * share >= idle);
    causes[..=main.unwrap_or(if sync > rest { 1 } else { 2 })].rotate_right(1);
    causes
}

struct Cause {
    part: String,
    bound: Bound,
    /// Completes "… the job up".
    headline: &'static str,
    evidence: Vec<String>,
    advice: String,
    /// Otherwise its advice is on getting a better trace.
    saves_time: bool,
}

impl Cause {
    /// With what else the report knows of it.
    fn named(label: &str, basis: &Basis<'_>, host: &HostShares) -> Self {
        let (report, wording) = (basis.report, Wording::of(label));
        let mut cause = Self {
            bound: wording.bound.unwrap_or(Bound::Host),
            part: Part::name_of(label).to_owned(),
            headline: wording.headline,
            evidence: Vec::new(),
            advice: report.advice(label),
            saves_time: true,
        };
        match cause.bound {
            Bound::Syncs => cause.evidence.push(sync_evidence(report, host)),
            Bound::Launches => {
                cause.evidence.push(launch_evidence(report));
                if short_share(report) >= 0.5 {
                    cause.headline = "Many small launches hold";
                }
            }
            Bound::SlowCall => {
                if let Some(it) = &report.slow_call {
                    let under = it.op.as_ref().map(|op| format!(" under {}", named(op)));
                    let (call, under) = (named(&it.call), under.unwrap_or_default());
                    let time = duration(it.dur_ns as f64);
                    cause.evidence.push(match it.calls {
                        1 => format!("That is one call: {call}{under}, which takes {time}."),
                        many => format!(
                            "Of {} such calls, the worst is {call}{under}, which takes {time}.",
                            count(many)
                        ),
                    });
                    if it.calls > 1 {
                        cause.headline = "Slow calls hold";
                    }
                }
            }
            Bound::HostOps => {
                if let Some(op) = costliest_op(report) {
                    cause.advice = format!(
                        "Cut the host's time in ops, starting with {}, which has the most. Larger \
                         batches give the device more to do meanwhile.",
                        named(&op.name)
                    );
                }
            }
            _ => {}
        }
        cause
    }
}

fn fetch_evidence(host: &HostShares) -> String {
    format!(
        "The host spends {} of its time fetching from the input pipeline.",
        percent(host.input)
    )
}

fn sync_evidence(report: &Report, host: &HostShares) -> String {
    let longest = report.syncs.rows.first().map_or(String::new(), |sync| {
        let op = sync.outer_op.as_ref().or(sync.op.as_ref());
        let under = op.map_or(String::new(), |op| format!(" under {}", named(op)));
        format!(", longest in {}{under}", named(&sync.call))
    });
    format!(
        "The host is blocked for {} of its time{longest}. Each sync empties the queue.",
        percent(host.sync)
    )
}

/// What the host does when it neither fetches nor waits.
fn working(basis: &Basis<'_>, host: &HostShares) -> Cause {
    let report = basis.report;
    let has_ops = (report.host.as_ref()).is_some_and(|it| it.ops_ns.is_some_and(|ns| ns > 0));
    let idle_ns = report.device.as_ref().map_or(0, |it| it.idle_ns);
    let is_dispatch = ratio(idle_ns, report.pieces_of_work()) <= DISPATCH_NS;
    let mut cause = if has_ops && host.outside > 2.0 * host.ops {
        Cause::named("python", basis, host)
    } else if is_dispatch && (has_ops || short_share(report) >= 0.5) {
        Cause::named("launch_bound", basis, host)
    } else if has_ops && costliest_op(report).is_some() {
        Cause::named("host_ops", basis, host)
    } else {
        unseen(report)
    };
    let split = has_ops.then(|| split_evidence(host));
    cause.evidence.splice(..0, split);
    cause
}

fn unseen(report: &Report) -> Cause {
    let spans = report.operators.rows.iter();
    let evidence = match spans.max_by_key(|span| span.self_host_ns) {
        Some(span) => format!(
            "The trace has no PyTorch ops. Of its other spans, {} has the most self time.",
            named(&span.name)
        ),
        None => "The trace has no ops, so it cannot show what the host does.".to_owned(),
    };
    let advice = match report.tool() {
        "systrace" => "Record again with --level standard, to see what the host does.",
        "pytorch" => "Record again with torch.profiler's CPU activity, to see the host's ops.",
        _ => "Look at the host's threads during the idle time, in a timeline (systrace export).",
    };
    Cause {
        bound: Bound::Host,
        part: "unknown".to_owned(),
        headline: "The host holds",
        evidence: vec![evidence],
        advice: advice.to_owned(),
        saves_time: false,
    }
}

fn split_evidence(host: &HostShares) -> String {
    format!(
        "The host spends {} of its time in ops and launches, and {} between them, in Python or \
         unrecorded code.",
        percent(host.ops),
        percent(host.outside)
    )
}

fn kernel_count(report: &Report) -> i64 {
    report.categories.iter().map(|it| it.calls).sum()
}

fn short_share(report: &Report) -> f64 {
    let short = report.categories.iter().map(|it| it.short_calls);
    ratio(short.sum(), kernel_count(report))
}

fn launch_evidence(report: &Report) -> String {
    let queue = report.launches.as_ref().map_or(String::new(), |it| {
        format!(
            ", and {} of launches find the queue empty",
            percent(it.empty_queue_share)
        )
    });
    format!(
        "Of {} kernels, {} run for under 10 µs{queue}.",
        count(kernel_count(report)),
        percent(short_share(report))
    )
}

/// Gloo's work shows only as an annotation.
pub(super) fn working_ops<'a>(report: &'a Report) -> impl Iterator<Item = &'a Operator> {
    let is_gloo = |name| matches!(Backend::of_span(name), Some((Backend::Gloo, _)));
    // Without a device, a program's time is that of its operators on other threads.
    let is_idle = |name| report.device.is_none() && is_delegating(name) || is_fetch(name);
    let works = move |op: &&'a Operator| op.kind == "op" && !is_idle(&op.name) || is_gloo(&op.name);
    report.operators.rows.iter().filter(works)
}

pub(super) fn costliest_op(report: &Report) -> Option<&Operator> {
    working_ops(report).max_by_key(|op| op.self_host_ns)
}

/// The share of the traced step that tracing added, where that was measured and is not noise.
fn overhead(report: &Report) -> Option<(f64, f64)> {
    let totals = report
        .inflation
        .rows
        .iter()
        .filter(|row| row.part == "total");
    let sure = totals.filter(|row| row.low.is_some_and(|low| low > 0.0));
    let added = sure.filter_map(|row| row.share).max_by(f64::total_cmp)?;
    Some((added, added / (1.0 + added)))
}

/// A verdict to give instead, if the idle time may be the trace's own making.
pub(super) fn doubt(basis: &Basis<'_>, idle: f64) -> Option<Verdict> {
    let report = basis.report;
    let mut evidence = vec![basis.breakdown()];
    if ratio(report.lost_work(), report.pieces_of_work()) >= TOO_MUCH_LOST
        || report.losses.rows.iter().any(LossCount::is_open_ended)
    {
        evidence.extend(report.device_caveats());
        let remedy = match report.tool() {
            "systrace" => "Record again, for a shorter time and with no other profiler running.",
            "nsys" => "Record again, or import the file again if it has graphs.",
            _ => "Record again, and let the profiler finish writing its file.",
        };
        return Some(Verdict::unknown(
            "lost records look like idle time",
            evidence,
            remedy,
        ));
    }
    let (added, of_step) = overhead(report).filter(|(_, of_step)| idle - of_step < NOTABLE)?;
    evidence.push(format!(
        "Tracing made steps {} longer, which is {} of the traced step.",
        percent(added),
        percent(of_step)
    ));
    let remedy = "Record again with --level minimal or --budget 1%, which slow the host less.";
    Some(Verdict::unknown(
        "tracing may have caused the idle time",
        evidence,
        remedy,
    ))
}

/// For a finding that blames the host.
pub(super) fn caveats(basis: &Basis<'_>, bound: Bound) -> Vec<String> {
    let report = basis.report;
    let mut notes = report.link_caveats();
    notes.extend(report.host_caveats());
    let total = report.inflation.rows.iter().find(|row| row.part == "total");
    if let Some((added, _)) = overhead(report) {
        let untraced = report
            .inflation
            .rows
            .iter()
            .find(|row| row.part == "baseline");
        let untraced = untraced.and_then(|row| row.step_ns);
        notes.push(format!(
            "Tracing made steps {} longer{}, so the untraced job idles less.",
            percent(added),
            untraced.map_or(String::new(), |ns| format!(" than {}", duration(ns as f64)))
        ));
    } else if bound != Bound::Input && total.is_none_or(|row| row.share.is_none()) {
        notes.push(
            "A profiler slows the host, by an amount that this trace does not give. Compare the \
             step time with an untraced run's."
                .to_owned(),
        );
    }
    notes
}
