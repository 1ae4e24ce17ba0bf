//! The verdict on a trace without device work.

use super::host::{Shares, costliest_op, fetch_evidence, split_evidence, working_ops};
use super::{Advice, Bound, NOTABLE, Verdict, named, percent, ratio};
use crate::report::causes::Wording;
use crate::report::model::Report;

pub(super) fn verdict(report: &Report) -> Verdict {
    if may_have_used_a_device(report) {
        let remedy = match report.tool() {
            "systrace" => {
                "Record again while the job works, with device activity: without \
                --no-inject, and with no other profiler running."
            }
            _ => "Record again with the profiler's device activity switched on.",
        };
        return Verdict::unknown(
            "no device work was recorded",
            report.device_caveats(),
            remedy,
        );
    }
    let Some(host) = report.host.as_ref().filter(|it| it.ops_ns.is_some()) else {
        let remedy = "Record again while the job works, with its ops: --level standard has them.";
        let why = "the trace has neither ops nor device work";
        return Verdict::unknown(why, report.host_caveats(), remedy);
    };

    let host = Shares::of(host);
    if host.ops + host.input == 0.0 {
        let remedy = "Record again while the job works, with device activity if it has a GPU.";
        let why = "its steps have no ops and no device work";
        return Verdict::unknown(why, report.host_caveats(), remedy);
    }
    let mut evidence = vec![split_evidence(report, &host)];
    let mut advice = Vec::new();
    if host.input >= NOTABLE {
        evidence.push(fetch_evidence(&host));
        advice.push(Advice::new(
            report,
            host.input,
            Wording::of("dataloader").advice,
        ));
    }
    let ops_ns = working_ops(report).filter_map(|op| op.self_host_ns).sum();
    if let Some(op) = costliest_op(report) {
        let (name, of_ops) = (named(&op.name), ratio(op.self_host_ns.unwrap_or(0), ops_ns));
        evidence.push(format!(
            "The costliest op is {name}, with {} of all ops' time.",
            percent(of_ops)
        ));
        if of_ops * host.ops >= NOTABLE {
            let text = format!("Start with {name}: fewer calls, smaller inputs, or more threads.");
            advice.push(Advice::new(report, of_ops * host.ops, text));
        }
    }
    let mut places = vec![
        (host.ops, "in ops"),
        (host.outside, "between ops"),
        (host.input, "in the input pipeline"),
    ];
    // The causes divide the same time further, but only those of the main thread.
    for cause in &report.idle_causes {
        let wording = Wording::of(&cause.label());
        let place = match cause.label().as_str() {
            "host_ops" => {
                places[0].0 = cause.share;
                continue;
            }
            "python" => {
                places[1].0 = cause.share;
                continue;
            }
            "gc" => "in garbage collections",
            "gil" => "waiting for the GIL",
            "preempted" => "waiting for a core",
            "io" => "in file I/O",
            "communication" => "in collectives",
            "unknown: asleep" => "asleep",
            _ => continue,
        };
        places.push((cause.share, place));
        if cause.share >= NOTABLE {
            let share = percent(cause.share);
            evidence.push(format!(
                "For {share} of the time, the host {}.",
                wording.doing
            ));
            advice.push(Advice::new(report, cause.share, wording.advice));
        }
    }
    if places[1].0 >= 2.0 * NOTABLE {
        advice.push(Advice::new(
            report,
            places[1].0,
            Wording::of("python").advice,
        ));
    }

    let (share, place) =
        (places.iter().copied()).fold(places[0], |a, b| if b.0 > a.0 { b } else { a });
    let mut caveats = report.host_caveats();
    let opening = if report.tool() == "systrace" {
        "The job runs on the CPU alone"
    } else {
        caveats
            .push("If the job has a GPU, record again with its activity switched on.".to_owned());
        "The trace shows only the CPU"
    };
    caveats.push("A profiler adds to each op's time, and so most to the smallest ops'.".to_owned());
    Verdict {
        bound: Bound::Cpu,
        headline: format!(
            "{opening}, which spends {} of its time {place}.",
            percent(share)
        ),
        evidence,
        caveats,
        advice,
        hottest_kernel: None,
    }
}

fn may_have_used_a_device(report: &Report) -> bool {
    let sources = &report.sources.rows;
    let in_calls = (report.host.iter()).flat_map(|host| [host.sync_ns, host.calls_ns]);
    // A capture says so in a note when it saw no sign of CUDA. Other tools say nothing.
    let is_unused = |note: &String| note.starts_with("the job has not used");
    let was_unwatched = report.tool() == "systrace"
        && sources.iter().any(|it| it.source == "cupti" && it.missing)
        && !sources
            .iter()
            .any(|it| it.source != "ops" && it.note.iter().any(is_unused));
    was_unwatched || report.lost_work() > 0 || in_calls.flatten().any(|ns| ns > 0)
}
