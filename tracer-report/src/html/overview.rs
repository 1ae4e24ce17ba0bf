//! The page's first part: the verdict, and where a step's time goes.

use maud::{Markup, html};
use tracer_query::text::{count, duration, metric, printable, share};

use super::chart::{self, Bar};
use super::{card, notes, table};
use crate::facts::roofline::Utilization;
use crate::facts::{Basis, Report, StepPoint};
use crate::overview::{Segment, Split};
use crate::verdict::{Bound, Verdict};

pub(super) fn part(report: &Report, verdict: &Verdict) -> Markup {
    let splits = [
        (
            report.device_split(),
            StepPoint::device_segments as fn(&_) -> _,
        ),
        (report.host_split(), StepPoint::host_segments),
    ];
    html! {
        (verdict_card(verdict))
        (table::card(&report.what_if_table()))
        (table::card(&report.serving_table()))
        dl.tiles {
            @for (label, figure, detail) in tiles(report) {
                .card { dt { (label) } dd { (figure) } dd { (detail) } }
            }
        }
        .pair {
            @for (split, of_step) in &splits {
                @if let Some(split) = split { (split_card(report, split, *of_step)) }
            }
            @if splits.iter().all(|(split, _)| split.is_none()) && report.step_series.len() > 1 {
                (card("Step time", steps(report, |_| Vec::new())))
            }
        }
        (table::card(&report.cause_table()))
        (table::card(&report.slow_step_table()))
        (table::card(&report.compilation_table()))
        (table::card(&report.graph_break_table()))
        (table::card(&report.layer_table()))
        (table::card(&report.source_line_table()))
        (table::card(&report.sync_table()))
        (table::card(&report.counter_table()))
        (card("About the trace", html! {
            dl.facts {
                @for (label, lines) in report.facts() {
                    dt { (label) }
                    @for line in lines { dd { (printable(&line)) } }
                }
            }
        }))
    }
}

fn verdict_card(verdict: &Verdict) -> Markup {
    let is_neutral = matches!(verdict.bound, Bound::Cpu | Bound::Unknown);
    html! {
        @for alert in &verdict.alerts { .card.verdict role="alert" { p { strong { (printable(alert)) } } } }
        .card.verdict.healthy[verdict.bound == Bound::Compute].neutral[is_neutral] {
            h2 { (printable(&verdict.headline)) }
            .pair {
                @if !verdict.evidence.is_empty() {
                    div {
                        h3 { "Evidence" }
                        ul { @for line in &verdict.evidence { li { (printable(line)) } } }
                    }
                }
                @if !verdict.advice.is_empty() {
                    div {
                        h3 { "What to try" }
                        ol {
                            @for advice in &verdict.advice {
                                li {
                                    (printable(&advice.text)) " "
                                    @if let Some(stake) = advice.stake() { span.stake { (printable(&stake)) } }
                                }
                            }
                        }
                    }
                }
            }
            (notes(&verdict.caveats))
        }
    }
}

/// The headline figures that the trace has: a label, the figure and a detail each.
fn tiles(report: &Report) -> Vec<(String, String, String)> {
    let mut tiles = Vec::new();
    let mut add = |label: &str, figure, detail| tiles.push((label.to_owned(), figure, detail));
    if let Some(steps) = &report.steps {
        add(
            "Median step",
            duration(steps.median_ns),
            format!("{} recorded", count(steps.steps)),
        );
    }
    if let Some(basis) = Basis::of(report) {
        let (time, at_least) = (&basis.time, if report.lost_work() > 0 { "≥ " } else { "" });
        let busy = format!("{at_least}{}", share(time.busy_ns, time.span_ns));
        add(
            &format!("{} busy", report.unit()),
            busy,
            format!("of {}", basis.whole()),
        );
        if time.communication_ns > 0 {
            let overlap = share(time.overlap_ns, time.communication_ns);
            add("Overlap", overlap, "of communication".to_owned());
        }
    }
    let used = report
        .roofline
        .as_ref()
        .and_then(|it| it.utilization.as_ref());
    if let Some(used) = used
        && let Some((mfu, peak)) = used.mfu.zip(used.peak_flops_per_s)
    {
        let at_least = if used.uncounted_share > Utilization::NEGLIGIBLE {
            "≥ "
        } else {
            ""
        };
        add(
            "MFU",
            format!("{at_least}{}", share((1e9 * mfu) as i64, 1_000_000_000)),
            format!("of {}", metric(peak, "FLOP/s")),
        );
    }
    let kernels: i64 = report.categories.iter().map(|it| it.calls).sum();
    if kernels > 0 {
        let mean = duration(report.kernel_ns() as f64 / kernels as f64);
        add("Kernels", count(kernels), format!("{mean} on average"));
    }
    let tensor_core_ns = report.categories.iter().map(|it| it.tensor_core_ns).sum();
    if tensor_core_ns > 0 {
        let is_unsure = report
            .categories
            .iter()
            .any(|it| it.tensor_core_unknown_ns > 0);
        let at_least = if is_unsure { "≥ " } else { "" };
        let figure = format!("{at_least}{}", share(tensor_core_ns, report.kernel_ns()));
        add("Tensor Cores", figure, "of kernel time".to_owned());
    }
    if let Some(launches) = &report.launches {
        let depth = format!("mean queue depth {:.1}", launches.mean_queue_depth);
        add(
            "Launch latency",
            duration(launches.median_latency_ns),
            depth,
        );
    }
    if let Some(peak) = report.memory_peaks.rows.first()
        && let Some(bytes) = peak.peak_allocated_bytes
    {
        let place = format!("on {}", report.place(peak.rank, peak.device));
        add("Peak memory", metric(bytes as f64, "B"), place);
    }
    tiles
}

fn split_card(report: &Report, split: &Split, of_step: fn(&StepPoint) -> Vec<Segment>) -> Markup {
    let bar = |segment: &Segment| Bar {
        label: segment.name.to_owned(),
        segments: vec![*segment],
        figure: format!("{} · {}", duration(segment.ns), split.share(segment)),
    };
    card(
        &split.title,
        html! {
            (chart::bars(&Vec::from_iter(split.segments.iter().map(bar))))
            (notes(&split.notes))
            @if report.step_series.len() > 1 { div.foot { h3 { "Step by step" } (steps(report, of_step)) } }
        },
    )
}

fn steps(report: &Report, of_step: fn(&StepPoint) -> Vec<Segment>) -> Markup {
    let bar = |step: &StepPoint| {
        let mut segments = of_step(step);
        if segments.is_empty() {
            segments.push(Segment {
                class: "unknown",
                name: "not recorded in detail",
                ns: step.dur_ns,
            });
        }
        let label = match step.first_step == step.last_step {
            true => format!("Step {}", step.first_step),
            false => format!("Mean of steps {} to {}", step.first_step, step.last_step),
        };
        Bar {
            label,
            segments,
            figure: step.first_step.to_string(),
        }
    };
    chart::columns(
        "The time of each step",
        &Vec::from_iter(report.step_series.iter().map(bar)),
    )
}
