//! Chooses the rows that a comparison shows, and words them.

use tracer_query::text::{count, duration, metric, printable, shorten};

use super::change::{Change, Judgement, Presence};
use super::code::Peak;
use super::layout::{DiffPage, Line, NAME_COLUMNS, Section};
use super::side::Side;
use super::tail::Tail;
use super::words::{percent, signed};
use super::{Diff, Unit};

/// A list shows this many of the clear changes, and half as many of the new and the vanished.
const MOST_ROWS: usize = 10;
/// The largest of the rest show too, since few steps can leave a large change unproven.
const UNCLEAR_ROWS: usize = 3;

impl Diff {
    pub fn page(&self) -> DiffPage<'_> {
        let ranks = self.a.ranks.len().max(self.b.ranks.len());
        let title = match (self.per, ranks > 1) {
            (Unit::Step, false) => "Mean of a step",
            (Unit::Step, true) => "Mean of a step and a rank",
            (Unit::Trace, false) => "Total of the trace",
            (Unit::Trace, true) => "Total of the mean rank",
        };
        let totals = [&self.step_time, &self.recorded_time, &self.busy_time];
        let totals = totals.into_iter().flatten().map(|it| line(&it.name, it));
        let slowest = self.a.tail.iter().zip(&self.b.tail).flat_map(tails);
        let mut sections = vec![Section::new(title, totals.chain(slowest))];
        let lists = &self.lists;
        if let Some(changes) = &lists.parts {
            sections.push(Section::new(
                "Parts of a step, which add up",
                parts(changes),
            ));
        }
        for (title, changes, are_kernels) in [
            ("Step time by rank", &lists.ranks, false),
            ("Step time by phase", &lists.phases, false),
            ("Layers (self time)", &lists.layers, false),
            ("Lines on the device", &lists.lines_on_device, false),
            ("Lines on the host", &lists.lines_on_host, false),
            ("Operators on the device", &lists.ops_on_device, false),
            (
                "Operators on the host (self time)",
                &lists.ops_on_host,
                false,
            ),
            ("Kernel categories", &lists.categories, false),
            ("Kernels and copies", &lists.kernels, true),
        ] {
            sections.extend(changes.as_ref().map(|it| list(title, it, are_kernels)));
        }
        if !self.memory_peaks.is_empty() {
            sections.push(Section::new(
                "Peak memory",
                self.memory_peaks.iter().map(peak),
            ));
        }
        DiffPage {
            conclusion: &self.conclusion,
            gate: self.gate.as_ref(),
            warnings: &self.warnings,
            sides: [&self.a, &self.b].map(side),
            sections,
            notes: &self.notes,
        }
    }
}

fn side(side: &Side) -> (&str, String) {
    let plural = if side.steps == 1 { "" } else { "s" };
    let facts = [
        side.tool.clone(),
        side.level.as_ref().map(|level| format!("level {level}")),
        side.devices.clone(),
        (side.ranks.len() > 1).then(|| format!("{} ranks", side.ranks.len())),
        Some(format!("{} step{plural}", count(side.steps as i64))),
        (side.median_step_ns).map(|ns| format!("median {}", duration(ns as f64))),
    ];
    let facts: Vec<_> = facts.into_iter().flatten().collect();
    (&side.name, facts.join(", "))
}

fn tails((a, b): (&Tail, &Tail)) -> [Line; 3] {
    let times = [
        ("Median step", a.median_ns(), b.median_ns()),
        ("95th percentile", a.p95_ns, b.p95_ns),
        ("Slowest step", a.max_ns, b.max_ns),
    ];
    times.map(|(name, a, b)| {
        let (a, b) = (a as f64, b as f64);
        unjudged(name, a, b, (a > 0.0).then(|| percent(b / a - 1.0)))
    })
}

fn peak(peak: &Peak) -> Line {
    let (a, b) = (peak.a_bytes as f64, peak.b_bytes as f64);
    let change = format!(
        "{}{}",
        if b < a { '-' } else { '+' },
        metric((b - a).abs(), "B")
    );
    let (share, [noise, remark]) = ((a > 0.0).then(|| percent(b / a - 1.0)), Default::default());
    [
        peak.name.clone(),
        metric(a, "B"),
        metric(b, "B"),
        change,
        share.unwrap_or_default(),
        noise,
        remark,
    ]
}

fn unjudged(name: &str, a: f64, b: f64, share: Option<String>) -> Line {
    let ([noise, remark], share) = (Default::default(), share.unwrap_or_default());
    [
        name.to_owned(),
        duration(a),
        duration(b),
        signed(b - a),
        share,
        noise,
        remark,
    ]
}

/// The small ones share a row, so that the rows on the page add up too.
fn parts(changes: &[Change]) -> Vec<Line> {
    let whole_ns: f64 = changes.iter().map(|it| it.a_ns.max(it.b_ns)).sum();
    let is_shown = |it: &&Change| it.is_clear() || it.a_ns.max(it.b_ns) >= 0.01 * whole_ns;
    let (shown, rest): (Vec<_>, Vec<_>) = changes.iter().partition(is_shown);

    let (a, b) = (rest.iter()).fold((0.0, 0.0), |(a, b), it| (a + it.a_ns, b + it.b_ns));
    let rest = (!rest.is_empty()).then(|| unjudged("the rest", a, b, None));
    shown
        .iter()
        .map(|it| line(&it.name, it))
        .chain(rest)
        .collect()
}

fn list(title: &'static str, changes: &[Change], are_kernels: bool) -> Section {
    let (mut shown, mut hidden) = (Vec::new(), Vec::new());
    let (mut unclear_room, mut one_sided_room) = (UNCLEAR_ROWS, MOST_ROWS / 2);
    for change in changes {
        let mut main_room = MOST_ROWS.saturating_sub(shown.len());
        let room = match change.verdict {
            _ if change.change_ns == 0.0 => &mut 0,
            Judgement::WithinNoise | Judgement::Negligible => &mut unclear_room,
            _ => &mut main_room,
        };
        let is_one_sided = change.presence != Presence::Both;
        let room = if *room == 0 && is_one_sided {
            &mut one_sided_room
        } else {
            room
        };
        if *room > 0 {
            *room -= 1;
            shown.push(change);
        } else {
            hidden.push(change);
        }
    }

    let mut names: Vec<String> = shown.iter().map(|it| printable(&it.name).into()).collect();
    if are_kernels {
        names = shorten(&names, NAME_COLUMNS - 2);
    }
    let lines = names.iter().zip(&shown).map(|(name, it)| line(name, it));
    let footer = match shown.is_empty() {
        true => Some("no change".to_owned()),
        false => (!hidden.is_empty()).then(|| left_out(&hidden)),
    };
    Section {
        footer,
        ..Section::new(title, lines)
    }
}

fn left_out(hidden: &[&Change]) -> String {
    let mut text = format!("and {} more", count(hidden.len() as i64));
    let clear = hidden.iter().filter(|it| it.is_clear()).count();
    let one_sided = hidden
        .iter()
        .filter(|it| it.presence != Presence::Both)
        .count();
    for (number, what) in [(clear, "changed"), (one_sided, "new or vanished")] {
        if number > 0 {
            text += &format!(", {number} of them {what}");
        }
    }
    text
}

fn line(name: &str, change: &Change) -> Line {
    let time = |ns: f64, absent| match change.presence == absent {
        true => "-".to_owned(),
        false if ns < 0.0 => signed(ns),
        false => duration(ns),
    };
    let share = change.change.filter(|_| change.presence == Presence::Both);
    let cells = [
        time(change.a_ns, Presence::New),
        time(change.b_ns, Presence::Vanished),
        signed(change.change_ns),
        share.map(percent).unwrap_or_default(),
        (change.noise_ns).map_or("unknown".into(), |ns| format!("±{}", duration(ns))),
    ];
    let mut remark = remark(change.presence, change.verdict).to_owned();
    let [a, b] =
        [change.a_calls, change.b_calls].map(|it| (it.unwrap_or(0.0) * 10.0).round() / 10.0);
    if a != b && change.presence == Presence::Both {
        let comma = if remark.is_empty() { "" } else { ", " };
        remark += &format!("{comma}calls {a} → {b}");
    }
    let [a, b, change, share, noise] = cells;
    [name.to_owned(), a, b, change, share, noise, remark]
}

pub(super) fn remark(presence: Presence, verdict: Judgement) -> &'static str {
    match (presence, verdict) {
        (Presence::New, _) => "new",
        (Presence::Vanished, _) => "vanished",
        (_, Judgement::Slower) => "slower",
        (_, Judgement::Faster) => "faster",
        (_, Judgement::WithinNoise) => "within noise",
        (_, Judgement::Negligible) => "negligible",
        (_, Judgement::NoiseUnknown) => "",
    }
}
