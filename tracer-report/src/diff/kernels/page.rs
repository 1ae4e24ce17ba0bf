//! The comparison in sentences and in rows.

use tracer_query::text::{self, count, duration, printable, shorten};

use super::{Kernel, KernelChange, KernelDiff, Side, Time};
use crate::diff::change::{Judgement, Presence};
use crate::diff::layout::{DiffPage, Line, NAME_COLUMNS, Section};
use crate::diff::page::remark;
use crate::diff::words::{percent, signed};
use crate::kernels::{Figures, several};

const MOST_ROWS: usize = 12;
/// A share is shown if it changed by this much.
const LEAST_SHIFT: f64 = 0.02;

pub(super) fn short_name(kernel: &KernelChange) -> String {
    shorten(&[printable(&kernel.name)], 60).concat()
}

pub(super) fn conclusion(diff: &KernelDiff) -> String {
    let Some(total) = diff.kernel_time else {
        return "The kernels' times cannot be compared, as a side lacks them.".to_owned();
    };
    let lead = match total.verdict {
        Judgement::Slower => "B is slower than A",
        Judgement::Faster => "B is faster than A",
        _ => "In all, A and B do not differ by more than noise",
    };
    let times = |it: &Time| {
        let [a, b] = [it.a_ns, it.b_ns].map(duration);
        format!("{b} instead of {a} ({})", percent(it.change))
    };
    let mut conclusion = format!("{lead}: the kernels take {}.", times(&total));
    if let Some(largest) = diff.kernels.first().filter(|it| it.is_clear()) {
        let how = match (largest.time, largest.presence) {
            (Some(time), _) => format!("takes {}", times(&time)),
            (_, Presence::New) => "is new".to_owned(),
            _ => "has vanished".to_owned(),
        };
        conclusion += &format!(
            " The largest change is {}, which {how}.",
            short_name(largest)
        );
    }
    conclusion
}

pub(super) fn warnings(diff: &KernelDiff) -> Vec<String> {
    let mut warnings = Vec::new();
    let [a, b] = [&diff.a, &diff.b].map(devices);
    if a != b && !a.is_empty() && !b.is_empty() {
        warnings.push(format!("the devices differ (A: {a}; B: {b})"));
    }
    let launches = |it: &KernelChange| Some([it.a.as_ref()?.launches, it.b.as_ref()?.launches]);
    let uneven = diff
        .kernels
        .iter()
        .filter_map(launches)
        .filter(|[a, b]| a != b);
    if let uneven @ 1.. = uneven.count() {
        warnings.push(format!(
            "the number of launches differs for {}, and the time of all kernels counts A's",
            several(uneven, "kernel", "s")
        ));
    }
    for (label, side) in [("A", &diff.a), ("B", &diff.b)] {
        let lacks = |it| format!("{label} may lack launches or metrics: {it}");
        warnings.extend(side.losses.iter().map(lacks));
    }
    warnings
}

fn devices(side: &Side) -> String {
    Vec::from_iter(side.devices.iter().map(String::as_str)).join(", ")
}

fn side(side: &Side) -> (&str, String) {
    let facts = [
        "ncu",
        &devices(side),
        &several(side.launches, "launch", "es"),
    ];
    (&side.name, facts.join(", ").replace(", , ", ", "))
}

impl KernelDiff {
    pub fn page(&self) -> DiffPage<'_> {
        let total = |it| Section::new("Total", [line("Time of all kernels", it)]);
        let mut sections = Vec::from_iter(self.kernel_time.as_ref().map(total));
        let shown = &self.kernels[..self.kernels.len().min(MOST_ROWS)];
        let names = Vec::from_iter(shown.iter().map(|it| printable(&it.name)));
        let names = shorten(&names, NAME_COLUMNS - 2);
        let lines = shown
            .iter()
            .zip(&names)
            .flat_map(|(it, name)| lines(name, it));
        let rest = &self.kernels[shown.len()..];
        let changed = rest.iter().filter(|it| it.is_clear()).count();
        let footer = format!(
            "and {} more, {changed} of them changed",
            count(rest.len() as i64)
        );
        sections.push(Section {
            footer: (!rest.is_empty()).then_some(footer),
            ..Section::new("Mean of a launch", lines)
        });
        DiffPage {
            conclusion: &self.conclusion,
            gate: self.gate.as_ref(),
            warnings: &self.warnings,
            sides: [&self.a, &self.b].map(side),
            sections,
            notes: &[],
        }
    }
}

fn line(name: &str, time: &Time) -> Line {
    [
        name.to_owned(),
        duration(time.a_ns),
        duration(time.b_ns),
        signed(time.change_ns),
        percent(time.change),
        format!("±{}", duration(time.noise_ns)),
        remark(Presence::Both, time.verdict).to_owned(),
    ]
}

/// Its time, and below that whatever else changed.
fn lines(name: &str, kernel: &KernelChange) -> Vec<Line> {
    let plain = |name: String, [a, b]: [String; 2], change: String, remark: &str| -> Line {
        [
            name,
            a,
            b,
            change,
            String::new(),
            String::new(),
            remark.to_owned(),
        ]
    };
    let mut lines = vec![match &kernel.time {
        Some(time) => line(name, time),
        None => {
            let means = [&kernel.a, &kernel.b].map(|it| it.as_ref().and_then(|it| it.mean_ns));
            let means = means.map(|ns| ns.map_or("-".to_owned(), duration));
            let remark = remark(kernel.presence, Judgement::NoiseUnknown);
            plain(name.to_owned(), means, String::new(), remark)
        }
    }];
    let Some((a, b)) = kernel.a.as_ref().zip(kernel.b.as_ref()) else {
        return lines;
    };
    type Of<T, V> = (&'static str, fn(&T) -> Option<V>);
    let shares: [Of<Figures, f64>; 7] = [
        ("SM", |it| it.sm_share),
        ("tensor cores", |it| it.tensor_share),
        ("memory", |it| it.memory_share),
        ("DRAM", |it| it.dram_share),
        ("occupancy", |it| it.occupancy),
        ("L1 hits", |it| it.l1_hit_share),
        ("L2 hits", |it| it.l2_hit_share),
    ];
    for (what, share) in shares {
        let both = share(&a.figures).zip(share(&b.figures));
        if let Some((a, b)) = both.filter(|(a, b)| (b - a).abs() >= LEAST_SHIFT) {
            let change = format!("{:+.0} pts", 100.0 * (b - a));
            lines.push(plain(
                format!("  {what}"),
                [a, b].map(text::percent),
                change,
                "",
            ));
        }
    }
    let words: [Of<Kernel, String>; 3] = [
        ("limit", |it| Some(it.limit?.name().to_owned())),
        ("blocks × threads", |it| it.identity.geometry()),
        ("launches", |it| Some(count(it.launches as i64))),
    ];
    for (what, word) in words {
        if let Some((a, b)) = word(a).zip(word(b)).filter(|(a, b)| a != b) {
            lines.push(plain(format!("  {what}"), [a, b], String::new(), ""));
        }
    }
    lines
}
