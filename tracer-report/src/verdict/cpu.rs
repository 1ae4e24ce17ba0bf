//! The verdict on a trace without device work.

use tracer_query::passes::path::{Change, Target};
use tracer_query::text::{percent, ratio};
use tracer_store::Source;
use tracer_store::coverage::{NO_CUDA, NO_GPU};

use super::host::{costliest_op, working_ops};
use super::model::{Advice, Bound, NOTABLE, Part, Verdict, named};
use crate::facts::{HostShares, Report};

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
        let remedy = match report.tool() {
            "systrace" => {
                "Record again while the job works, with its ops: --level standard has them."
            }
            "pytorch" => "Record again while the job works, with torch.profiler's CPU activity.",
            _ => "The table of operators has its spans, and systrace export gives their timeline.",
        };
        let why = "the trace has neither ops nor device work";
        return Verdict::unknown(why, report.host_caveats(), remedy);
    };

    let host = HostShares::of(host);
    if host.ops + host.input == 0.0 {
        let remedy = "Record again while the job works, with device activity if it has a GPU.";
        let why = "its steps have no ops and no device work";
        return Verdict::unknown(why, report.host_caveats(), remedy);
    }
    let shares = report.cpu_shares();
    let listed = shares.iter().filter(|it| it.1 >= 0.005);
    let listed = listed.map(|(label, share)| format!("{} {}", percent(*share), place(label)));
    let time = if report.is_serving() {
        "working time"
    } else {
        "time"
    };
    let mut evidence = vec![format!(
        "Its {time} goes: {}.",
        Vec::from_iter(listed).join(", ")
    )];
    let mut advice = Vec::new();
    for (label, share) in &shares {
        let least = match label.as_str() {
            "host_ops" => continue,
            "python" => 2.0 * NOTABLE,
            _ => NOTABLE,
        };
        let text = Some(report.advice(label)).filter(|it| *share >= least && !it.is_empty());
        advice.extend(text.map(|text| Advice::new(Part::name_of(label), *share, text)));
    }
    let ops_ns = working_ops(report).filter_map(|op| op.self_host_ns).sum();
    if let Some(op) = costliest_op(report) {
        let (name, of_ops) = (named(&op.name), ratio(op.self_host_ns.unwrap_or(0), ops_ns));
        evidence.push(format!(
            "The costliest op is {name}, with {} of all ops' time.",
            percent(of_ops)
        ));
        let in_ops = shares.iter().find(|it| it.0 == "host_ops");
        let share = of_ops * in_ops.map_or(0.0, |it| it.1);
        if share >= NOTABLE && op.kind == "op" {
            let text = format!("Start with {name}: fewer calls, smaller inputs, or more threads.");
            let twice = Change::Faster(vec![(Target::Operator(op.name.clone()), 2.0)]);
            advice.push(Advice::new("host_ops", share, text).making(twice));
        }
    }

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
        alerts: Vec::new(),
        bound: match shares[0].0.as_str() {
            "dataloader" => Bound::Input,
            _ => Bound::Cpu,
        },
        headline: format!(
            "{opening}, which spends {} of its {time} {}.",
            percent(shares[0].1),
            place(&shares[0].0)
        ),
        evidence,
        caveats,
        parts: Vec::from_iter(
            shares
                .iter()
                .map(|it| Part::new(Part::name_of(&it.0), it.1)),
        ),
        advice,
        hottest_kernel: None,
    }
}

/// Completes "it spends its time …".
fn place(label: &str) -> &'static str {
    match label {
        "host_ops" => "in ops",
        "python" | "host_code" => "between ops",
        "between_steps" => "between steps",
        "dataloader" => "in the input pipeline",
        "compilation" => "compiling",
        "gc" => "in garbage collections",
        "gil" => "waiting for the GIL",
        "preempted" => "waiting for a core",
        "io" => "in file I/O",
        "communication" => "in collectives",
        "unknown: asleep" => "asleep",
        _ => "where nothing was recorded",
    }
}

fn may_have_used_a_device(report: &Report) -> bool {
    let sources = &report.sources.rows;
    let in_calls = (report.host.iter()).flat_map(|host| [host.sync_ns, host.calls_ns]);
    // A capture says so in a note when it saw no sign of CUDA. Other tools say nothing.
    let is_unused = |note: &String| [NO_CUDA, NO_GPU].iter().any(|it| note.starts_with(it));
    let was_unwatched = report.tool() == "systrace"
        && report.statuses(Source::Cupti).any(|it| it.missing)
        && !sources
            .iter()
            .any(|it| it.source != Source::Ops.name() && it.note.iter().any(is_unused));
    was_unwatched || report.lost_work() > 0 || in_calls.flatten().any(|ns| ns > 0)
}
