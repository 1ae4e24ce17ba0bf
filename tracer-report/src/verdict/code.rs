//! The sentences that point into the job's code.

use tracer_query::text::{count, duration, metric, percent, printable, ratio};
use tracer_store::sites::label;

use super::model::{Bound, NOTABLE, Verdict, named};
use crate::facts::Report;
use crate::facts::code::{Death, Growth, Spot};

const MOST_ODD_LAYERS: usize = 4;
/// A job stands still when it has run no op for this long, and for ten times its slowest step.
const STANDSTILL_NS: f64 = 5e9;

/// What matters more than the job's speed, the gravest first.
pub(super) fn alerts(report: &Report) -> Vec<String> {
    let code = &report.code;
    // When one rank runs out of memory, the others die of that.
    let first = code.deaths.iter().find(|it| it.out_of_memory.is_some());
    let death = first.or(code.deaths.first()).map(|it| death(report, it));
    let least_ns = report
        .steps
        .as_ref()
        .map(|it| STANDSTILL_NS.max(10.0 * it.median_ns));
    let is_long = |it: &&Spot| least_ns.is_some_and(|ns| it.total_ns as f64 >= ns);
    let standstill = code
        .standstill
        .as_ref()
        .filter(is_long)
        .filter(|_| report.hangs.rows.is_empty());
    let standstill = standstill.map(|it| {
        format!(
            "The job stands still: for the last {} it has run no op, and is {}.",
            duration(it.total_ns as f64),
            spot(it)
        )
    });
    // An allocator's figures lead to a line.
    let exact = code
        .memory_growth
        .iter()
        .find(|it| it.basis == "allocated_bytes");
    let growth = exact
        .or(code.memory_growth.first())
        .map(|it| growth(report, it));
    [death, standstill, growth].into_iter().flatten().collect()
}

fn death(report: &Report, death: &Death) -> String {
    let who = match report.rank_count() {
        ..=1 => "The job".to_owned(),
        _ => format!("Rank {}", death.rank),
    };
    let failed = |memory: &str| {
        let size = metric(death.failed_bytes.unwrap_or(0) as f64, "B");
        let place = at(death.source_line.as_deref(), death.layer.as_deref());
        format!("{who} died, out of memory: it could not allocate {size} on the {memory}{place}.")
    };
    match (death.out_of_memory.as_deref(), death.signal) {
        (Some("device"), _) => failed(report.unit()),
        (Some("host"), _) => failed("host"),
        (Some(_), _) => format!("{who} died, out of memory: Linux killed it."),
        (None, Some(signal)) => format!("{who} died of {}.", signal_name(signal)),
        (None, None) => format!(
            "{who} died, with exit status {}.",
            death.exit_code.unwrap_or(0)
        ),
    }
}

/// As Linux numbers them.
fn signal_name(signal: i64) -> String {
    let names = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM".split(' ');
    let name = (1..).zip(names).find(|it| it.0 == signal);
    name.map_or(format!("signal {signal}"), |it| format!("SIG{}", it.1))
}

fn growth(report: &Report, growth: &Growth) -> String {
    let [bytes, a_step, a_second] = [
        growth.bytes as f64,
        growth.bytes_per_step,
        growth.bytes_per_s,
    ]
    .map(|it| metric(it, "B"));
    let mut kept = report.code.kept_memory.iter();
    let kept = kept.find(|it| {
        (it.rank, it.device) == (growth.rank, growth.device) && it.kept_bytes >= growth.bytes / 10
    });
    let who = match kept {
        Some(it) if it.source_line.is_some() => format!(
            "Of what is still alive from {} earlier steps, {} was allocated{}. Look for a list or a sum that keeps those tensors, or their graph.",
            count(it.kept_steps),
            metric(it.kept_bytes as f64, "B"),
            at(it.source_line.as_deref(), it.layer.as_deref()),
        ),
        _ if report.memory_peaks.rows.is_empty() => {
            "Record with --memory to see which line allocates it.".to_owned()
        }
        _ if growth.basis == "allocated_bytes" => "The trace has no line for it.".to_owned(),
        _ => "It is not in PyTorch's tensors.".to_owned(),
    };
    format!(
        "Memory grows step by step ({}): by {bytes} in {}, or {a_step} a step and {a_second}/s. {who}",
        report.place(growth.rank, growth.device),
        duration(growth.dur_ns as f64),
    )
}

/// Adds where the verdict's parts happen, and the layers that stand out.
pub(super) fn add_evidence(report: &Report, verdict: &mut Verdict) {
    let code = &report.code;
    let matters = |name: &str| {
        verdict
            .parts
            .iter()
            .any(|it| it.name == name && it.share >= NOTABLE)
    };
    let step_ns = report.steps.as_ref().map_or(0, |it| it.total_ns);
    let mut found = Vec::new();
    if let Some(most) = code.input_lines.first().filter(|_| matters("dataloader")) {
        let share = percent(ratio(
            most.total_ns,
            code.input_lines.iter().map(|it| it.total_ns).sum(),
        ));
        found.push(format!(
            "Of the time that fetching data takes, {share} is spent {}.",
            spot(most)
        ));
    }
    for (part, lines, doing) in [
        ("asleep", &code.sleep_lines, "sleeps"),
        ("python", &code.python_lines, "runs between ops"),
    ] {
        let most = lines
            .first()
            .filter(|it| matters(part) && it.total_ns >= step_ns / 50);
        found.extend(most.map(|it| {
            format!(
                "The host {doing} longest {}, for {}.",
                spot(it),
                duration(it.total_ns as f64)
            )
        }));
    }
    if let Some(most) = code.compilations.first().filter(|_| matters("compilation")) {
        let what = most
            .function
            .as_deref()
            .map_or("the model".into(), |it| printable(it));
        let times = match most.count {
            1 => "is compiled once".to_owned(),
            many => format!("is recompiled: {} compilations", count(many)),
        };
        found.push(format!(
            "Under {}, {what} {times}, in {}.",
            report.compiler(),
            duration(most.total_ns as f64)
        ));
    }
    // A device's time is worth knowing even while the host holds it up.
    let least_ns = if verdict.bound == Bound::Cpu {
        step_ns / 50 / (report.ranks.rows.len() as i64 + report.ranks.left_out as i64).max(1)
    } else {
        0
    };
    let odd_ones = code
        .odd_layers
        .iter()
        .filter(|it| it.total_ns - it.usual_ns >= least_ns);
    for odd in odd_ones.take(MOST_ODD_LAYERS) {
        found.push(format!(
            "The {} pass of {} ({}) takes {}, against {} for each of the {} like it.{}",
            odd.direction,
            named(&label(&odd.model, &odd.layer)),
            named(&odd.class),
            duration(odd.total_ns as f64),
            duration(odd.usual_ns as f64),
            odd.siblings,
            odd.source_line.as_ref().map_or(String::new(), |it| format!(
                " The excess is at {}.",
                printable(it)
            )),
        ));
    }
    verdict.evidence.extend(found);
}

/// Completes "it is …".
fn spot(spot: &Spot) -> String {
    let function = spot
        .function
        .as_deref()
        .map(|it| format!("in {}", named(it)));
    let place = function.unwrap_or_default() + &at(Some(&spot.source_line), spot.layer.as_deref());
    place.trim_start().to_owned()
}

fn at(line: Option<&str>, layer: Option<&str>) -> String {
    let layer = layer.map_or(String::new(), |it| format!(", in layer {}", named(it)));
    line.map_or(String::new(), |it| format!(" at {}{layer}", printable(it)))
}
