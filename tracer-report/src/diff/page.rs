//! Lays a comparison out for a terminal.

use std::fmt::{self, Display, Formatter};
use std::iter::once;

use tracer_query::text::table::{Column, align};
use tracer_query::text::{count, duration, elide, metric, paragraph, printable, shorten};

use super::change::{Change, Judgement, Presence};
use super::code::Peak;
use super::side::Side;
use super::tail::Tail;
use super::words::{percent, signed};
use super::{Diff, Unit};

pub(super) const NAME_COLUMNS: usize = 36;
/// A list shows this many of the clear changes, and half as many of the new and the vanished.
const MOST_ROWS: usize = 10;
/// The largest of the rest show too, since few steps can leave a large change unproven.
const UNCLEAR_ROWS: usize = 3;

/// The name, A, B, the change, its share, the noise and a remark.
pub(super) type Line = [String; 7];

impl Display for Diff {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", paragraph("", &self.conclusion))?;
        side(f, "A", &self.a)?;
        side(f, "B", &self.b)?;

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
        section(f, title, totals.chain(slowest))?;
        let lists = &self.lists;
        if let Some(changes) = &lists.parts {
            section(f, "Parts of a step, which add up", parts(changes))?;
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
            if let Some(changes) = changes {
                list(f, title, changes, are_kernels)?;
            }
        }
        if !self.memory_peaks.is_empty() {
            section(f, "Peak memory", self.memory_peaks.iter().map(peak))?;
        }
        if !self.notes.is_empty() {
            writeln!(f)?;
        }
        self.notes
            .iter()
            .try_for_each(|note| f.write_str(&paragraph("", note)))
    }
}

fn side(f: &mut Formatter<'_>, label: &str, side: &Side) -> fmt::Result {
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
    writeln!(f, "{label}  {}", printable(&side.name))?;
    writeln!(f, "   {}", printable(&facts.join(", ")))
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

fn list(f: &mut Formatter<'_>, title: &str, changes: &[Change], are_kernels: bool) -> fmt::Result {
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
    section(
        f,
        title,
        names.iter().zip(&shown).map(|(name, it)| line(name, it)),
    )?;
    if shown.is_empty() {
        return writeln!(f, "  no change");
    }
    if hidden.is_empty() {
        return Ok(());
    }
    write!(f, "  and {} more", count(hidden.len() as i64))?;
    let clear = hidden.iter().filter(|it| it.is_clear()).count();
    let one_sided = hidden
        .iter()
        .filter(|it| it.presence != Presence::Both)
        .count();
    for (number, what) in [(clear, "changed"), (one_sided, "new or vanished")] {
        if number > 0 {
            write!(f, ", {number} of them {what}")?;
        }
    }
    writeln!(f)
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

pub(super) fn section(
    f: &mut Formatter<'_>,
    title: &str,
    lines: impl IntoIterator<Item = Line>,
) -> fmt::Result {
    let [a, b, change, share, noise] = [8, 8, 9, 7, 9].map(|width| Column::right(1, width));
    let (name, remark) = (Column::left(0, NAME_COLUMNS), Column::left(2, 0));
    let heading = [title, "A", "B", "Change", "", "Noise", ""].map(str::to_owned);
    let lines = lines.into_iter().map(|mut it| {
        it[0] = elide(&format!("  {}", it[0]), NAME_COLUMNS);
        it
    });
    let columns = [name, a, b, change, share, noise, remark];
    write!(f, "\n{}", align(&columns, once(heading).chain(lines)))
}
