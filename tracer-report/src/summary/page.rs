//! Lays a summary out, and says nothing that its facts do not support.

use std::fmt::{self, Display, Formatter};
use std::iter::{once, repeat};
use std::path::Path;

use tracer_query::text::table::{Column, align};
use tracer_query::text::{
    PAGE_COLUMNS, count, duration, elide, paragraph, printable, share, shell_word, shorten,
};
use tracer_store::Source;
use unicode_width::UnicodeWidthStr;

use super::{BusyTime, Summary};
use crate::facts::{LossCount, Steps, inflation};
use crate::text::{MOST_PHASES, Page};

const LABEL_COLUMNS: usize = 12;
const TEXT_COLUMNS: usize = PAGE_COLUMNS - LABEL_COLUMNS;
const FIGURE_COLUMNS: usize = 11;
const NAME_COLUMNS: usize = PAGE_COLUMNS - 2 - 3 * FIGURE_COLUMNS;

/// The most ranks, devices, losses or notes that one heading lists.
const MOST_ITEMS: usize = 4;

impl Display for Summary {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        heading(f, "Traced", self.traced(), "processes")?;
        if !self.facts.complete {
            let text = "the capture is still running or was cut short, so its end is missing";
            heading(f, "Incomplete", vec![text.to_owned()], "")?;
        }
        let absent = self
            .facts
            .absent_ranks
            .iter()
            .map(|it| format!("this trace {it}"));
        heading(f, "Ranks", absent.collect(), "")?;
        heading(f, "Steps", self.step_times(), "step_times")?;
        heading(f, "Probed", self.probed(), "")?;
        heading(f, "Inflation", self.inflation(), "inflation")?;
        heading(f, "GPU busy", self.gpu_busy(), "gpu_busy")?;
        heading(f, "Unexplained", self.unexplained(), "")?;
        heading(f, "Losses", self.losses(), "losses")?;
        heading(f, "Missing", self.notes(true), "sources")?;
        heading(f, "Note", self.notes(false), "sources")?;
        Page::new(f).table(&self.facts.serving_table(), MOST_PHASES)?;
        self.write_ops(f)?;
        self.write_kernels(f)?;
        self.write_next(f)
    }
}

impl Summary {
    fn traced(&self) -> Vec<String> {
        let Some(first) = self.facts.processes.rows.first() else {
            return Vec::new();
        };
        let mut rest = match self.facts.processes.rows.len() as u64 + self.facts.processes.left_out
        {
            1 => format!(" (pid {} on {})", first.pid, elide(&first.host, 30)),
            all => format!(" ({all} processes)"),
        };
        if let Some(ns) = self
            .facts
            .processes
            .rows
            .iter()
            .filter_map(|p| p.dur_ns)
            .max()
        {
            rest += &format!(" for {}", duration(ns as f64));
        }
        let room = TEXT_COLUMNS - rest.width();
        vec![elide(&printable(&first.command), room) + &rest]
    }

    fn step_times(&self) -> Vec<String> {
        if self.steps.is_empty() {
            let why = if self.is_missing(Source::Ops) && self.facts.inflation.rows.is_empty() {
                "none: they are inferred from ops, which were not traced"
            } else if !self.facts.complete {
                "none so far"
            } else {
                "none: no optimizer, backward pass or DataLoader marked both ends of a step"
            };
            return vec![why.to_owned()];
        }
        let describe = |(&rank, steps): (&i32, &Steps)| {
            let [min, p25, median, p75, max] = [
                steps.min_ns,
                steps.p25_ns,
                steps.median_ns,
                steps.p75_ns,
                steps.max_ns,
            ]
            .map(duration);
            let times = match steps.steps {
                1 => median,
                // Quartiles of a handful would only look precise.
                2..8 => format!("median {median}, range {min} to {max}"),
                _ => format!("median {median}, middle half {p25} to {p75}, slowest {max}"),
            };
            let (rank, number) = (self.rank_prefix(rank), count(steps.steps));
            format!("{rank}{number} by {}: {times}", steps.sources)
        };
        self.steps.iter().map(describe).collect()
    }

    /// Nothing if all steps were probed, or if no ops were asked for.
    fn probed(&self) -> Vec<String> {
        let all: i64 = self.steps.values().map(|steps| steps.steps).sum();
        let probed: i64 = self.steps.values().map(|steps| steps.probed).sum();
        if probed == all || (probed == 0 && self.facts.operators.rows.is_empty()) {
            return Vec::new();
        }
        let mut items = vec![format!(
            "{} of {} steps; ops' calls and host times cover only the time that was probed",
            count(probed),
            count(all)
        )];
        items.extend(self.unprobed.inferred_ns.map(|inferred_ns| {
            format!(
                "ops' GPU times cover the other steps too: {} of GPU time has an inferred op",
                share(inferred_ns, self.gpu_ns())
            )
        }));
        items
    }

    fn inflation(&self) -> Vec<String> {
        let ranks = self.facts.inflation.rows.chunk_by(|a, b| a.rank == b.rank);
        let lines = ranks.flat_map(|parts| {
            let prefix = self.rank_prefix(parts[0].rank);
            let lines = inflation::describe(parts).into_iter();
            lines.map(move |line| format!("{prefix}{line}"))
        });
        lines.collect()
    }

    fn gpu_busy(&self) -> Vec<String> {
        let at_least = if self.facts.lost_work() > 0 {
            "at least "
        } else {
            ""
        };
        let describe = |device: &BusyTime| {
            let name = device.name.as_deref();
            format!(
                "{}{at_least}{} of {} on GPU {}{}",
                self.rank_prefix(device.rank),
                share(device.busy_ns, device.covered_ns),
                duration(device.covered_ns as f64),
                device.device,
                name.map_or(String::new(), |name| format!(" ({name})")),
            )
        };
        let used = self.devices.iter().filter(|device| device.busy_ns > 0);
        let items: Vec<String> = used.map(describe).collect();
        if !items.is_empty() {
            items
        } else if self.devices.is_empty() && !self.origins.is_empty() {
            vec!["unknown: the trace does not say how long CUPTI was watching".to_owned()]
        } else if self.facts.recorded(Source::Cupti) {
            vec!["no kernel or copy was recorded while CUPTI was watching".to_owned()]
        } else {
            Vec::new()
        }
    }

    fn unexplained(&self) -> Vec<String> {
        if self.origins.is_empty() {
            return Vec::new();
        }
        if self.is_missing(Source::Ops) && self.facts.operators.rows.is_empty() {
            return vec![
                "unknown: ops were not recorded, so GPU time is by kernel only".to_owned(),
            ];
        }
        let unprobed = self.unprobed.unexplained_ns.map_or(String::new(), |ns| {
            format!("; {} is outside the probed steps", duration(ns as f64))
        });
        let none = self.origins.iter().find(|origin| origin.origin == "none");
        vec![match none {
            None => "none: all GPU time has an op or another origin".to_owned(),
            Some(none) => format!(
                "{} of GPU time ({}) has no op or other origin{unprobed}",
                share(none.total_ns, self.gpu_ns()),
                duration(none.total_ns as f64)
            ),
        }]
    }

    fn losses(&self) -> Vec<String> {
        if self.facts.losses.rows.is_empty() {
            let text = if self.facts.complete {
                "none"
            } else {
                "none so far"
            };
            return vec![text.to_owned()];
        }
        let describe = |of_source: &[LossCount]| {
            let counts = of_source
                .iter()
                .map(|loss| format!("{} {}", count(loss.count), loss.reason));
            format!(
                "{}: {}",
                of_source[0].source,
                counts.collect::<Vec<_>>().join(", ")
            )
        };
        self.facts
            .losses
            .rows
            .chunk_by(|a, b| a.source == b.source)
            .map(describe)
            .collect()
    }

    /// Sources with the same note share an item.
    fn notes(&self, missing: bool) -> Vec<String> {
        let mut notes: Vec<(Vec<&str>, &str)> = Vec::new();
        for source in self
            .facts
            .sources
            .rows
            .iter()
            .filter(|s| s.missing == missing)
        {
            let unexplained = missing.then_some("not recorded");
            let Some(note) = source.note.as_deref().or(unexplained) else {
                continue;
            };
            match notes.iter_mut().find(|(_, known)| *known == note) {
                Some((names, _)) => names.push(&source.source),
                None => notes.push((vec![&source.source], note)),
            }
        }
        let describe = |(names, note): (Vec<&str>, _)| format!("{}: {note}", names.join(", "));
        notes.into_iter().map(describe).collect()
    }

    fn write_ops(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let time = |ns: Option<i64>| ns.map_or("-".to_owned(), |ns| duration(ns as f64));
        let columns = if self.origins.is_empty() { 2 } else { 3 };
        let rows = self.facts.operators.rows.iter().map(|op| {
            let figures = [
                count(op.calls),
                time(op.self_host_ns),
                time(op.self_device_ns),
            ];
            (printable(&op.name).into(), figures)
        });
        ranking(
            f,
            "Top ops",
            &["calls", "host self", "GPU"][..columns],
            rows,
        )
    }

    fn write_kernels(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self
            .facts
            .kernels
            .rows
            .iter()
            .map(|k| printable(&k.name))
            .collect();
        let names = shorten(&names, NAME_COLUMNS);
        let rows = self
            .facts
            .kernels
            .rows
            .iter()
            .zip(names)
            .map(|(kernel, name)| {
                let figures = [
                    count(kernel.calls),
                    share(kernel.total_ns, self.gpu_ns()),
                    duration(kernel.total_ns as f64),
                ];
                (name, figures)
            });
        ranking(f, "Top kernels", &["calls", "share", "GPU"], rows)
    }

    fn write_next(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let trace = shell_word(&self.path);
        let mut export = (self.path.file_name().unwrap_or("trace".as_ref())).to_owned();
        export.push(".json");
        let export = shell_word(Path::new(&export));
        let query = match (
            self.facts.kernels.rows.is_empty(),
            self.facts.operators.rows.is_empty(),
        ) {
            (false, _) => "SELECT * FROM kernel_totals ORDER BY total_ns DESC LIMIT 20",
            (true, false) => "SELECT * FROM op_totals ORDER BY self_ns DESC NULLS LAST LIMIT 20",
            (true, true) => "SELECT * FROM sources",
        };
        writeln!(f, "\nNext, query it, or export it for ui.perfetto.dev:")?;
        writeln!(f, "  systrace sql {trace} \"{query}\"")?;
        writeln!(f, "  systrace export {trace} --format chrome -o {export}")
    }

    fn gpu_ns(&self) -> i64 {
        self.origins.iter().map(|origin| origin.total_ns).sum()
    }

    fn is_missing(&self, source: Source) -> bool {
        self.facts.statuses(source).any(|it| it.missing)
    }

    /// Nothing, for a trace of one rank.
    fn rank_prefix(&self, rank: i32) -> String {
        let step_ranks = self.steps.keys().copied();
        let mut ranks = step_ranks.chain(self.devices.iter().map(|device| device.rank));
        if ranks.all(|other| other == rank) {
            return String::new();
        }
        format!("rank {rank}: ")
    }
}

/// Writes `items` beside `label`, if there are any. `table` is where to find those left out.
fn heading(f: &mut Formatter<'_>, label: &str, mut items: Vec<String>, table: &str) -> fmt::Result {
    if items.len() > MOST_ITEMS {
        let more = items.drain(MOST_ITEMS - 1..).count();
        items.push(format!("and {more} more: SELECT * FROM {table}"));
    }
    let labels = once(label)
        .chain(repeat(""))
        .map(|it| format!("{it:LABEL_COLUMNS$}"));
    (labels.zip(items)).try_for_each(|(label, item)| f.write_str(&paragraph(&label, &item)))
}

/// Writes a table of names, each with a figure for each of `columns`, if it has any rows.
fn ranking(
    f: &mut Formatter<'_>,
    title: &str,
    columns: &[&str],
    rows: impl Iterator<Item = (String, [String; 3])>,
) -> fmt::Result {
    let mut lines = vec![Vec::from_iter(
        once(&title).chain(columns).map(|it| it.to_string()),
    )];
    for (name, figures) in rows {
        let name = format!("  {}", elide(&name, NAME_COLUMNS));
        lines.push(once(name).chain(figures).take(1 + columns.len()).collect());
    }
    if lines.len() == 1 {
        return Ok(());
    }
    let figure = Column::right(1, FIGURE_COLUMNS - 1);
    let layout = [Column::left(0, NAME_COLUMNS + 2), figure, figure, figure];
    write!(f, "\n{}", align(&layout, lines))
}
