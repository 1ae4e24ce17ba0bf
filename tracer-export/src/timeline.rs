//! What a trace has to export, as far as its small tables and the footers of its parts tell.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};
use tracer_query::engine::{Budget, Engine};
use tracer_query::parts::{self, Offsets, RowGroup, Snapshot};
use tracer_query::passes::clock_offsets;
use tracer_store::Table;

use crate::ranges::{self, Ranges};
use crate::selection::Selection;

/// Where times are equal, a row of an earlier table encloses one of a later.
const TABLES: [Table; 6] = [
    Table::Steps,
    Table::Ops,
    Table::RuntimeCalls,
    Table::Kernels,
    Table::Copies,
    Table::Memory,
];

#[derive(Deserialize)]
pub(crate) struct Named {
    pub(crate) rank: i32,
    pub(crate) id: i64,
    pub(crate) name: String,
}

pub(crate) struct Step {
    pub(crate) number: i64,
    pub(crate) time: Range<i64>,
}

/// What a file says of itself before its events.
pub(crate) struct Header {
    /// Set if the file is of one rank.
    pub(crate) rank: Option<i32>,
    /// As Kineto's `deviceProperties`.
    pub(crate) devices: Value,
    pub(crate) metadata: Value,
}

pub(crate) struct Timeline {
    pub(crate) trace: Snapshot,
    /// Of the selected ranks.
    pub(crate) groups: BTreeMap<i32, Vec<RowGroup>>,
    /// Of all ranks, so that a time means the same whichever are selected.
    pub(crate) steps: BTreeMap<i32, Vec<Step>>,
    pub(crate) processes: Vec<Named>,
    pub(crate) devices: Vec<Named>,
    pub(crate) header: Header,
    pub(crate) clocks: Clocks,
    /// Every rank that has a part.
    ranks: Ranges,
}

/// By rank, how far its clock is ahead of the one that an export is on, unless that is 0: at the
/// trace's middle, and at any time.
pub(crate) struct Clocks(BTreeMap<i32, (i64, Arc<Offsets>)>);

impl Clocks {
    pub(crate) fn offsets(&self, rank: i32) -> Option<&Arc<Offsets>> {
        self.0.get(&rank).map(|it| &it.1)
    }

    /// The row groups of the `wanted` ranks, listed by the time `key`, on the export's clock.
    pub(crate) fn row_groups(
        &self,
        trace: &Snapshot,
        tables: &[Table],
        key: &str,
        wanted: impl Fn(i32) -> bool,
    ) -> Result<Vec<RowGroup>> {
        let mut groups = parts::row_groups_of(trace, tables, key, wanted)?;
        for group in &mut groups {
            self.offsets(group.rank()).inspect(|it| group.correct(it));
        }
        Ok(groups)
    }

    fn correct(&self, row: &mut Value) {
        let offsets = self.offsets(row["rank"].as_i64().unwrap_or(0) as i32);
        for column in ["start_ns", "end_ns"] {
            if let Some((ns, offsets)) = row[column].as_i64().zip(offsets) {
                row[column] = offsets.correct(ns).into();
            }
        }
    }
}

impl Timeline {
    pub(crate) fn open(trace: &Snapshot, selection: &Selection) -> Result<Self> {
        let mut ranks = Vec::new();
        for table in TABLES {
            ranks.extend(trace.parts(table)?.iter().map(|it| i64::from(it.rank)));
        }
        let wanted = selection.ranks.as_deref().map(Ranges::of_numbers);
        let is_wanted = |rank: i32| wanted.as_ref().is_none_or(|it| it.contains(rank.into()));
        let clocks = clock_offsets(trace)?.into_iter();
        let clocks = Clocks(
            clocks
                .map(|(rank, it)| (rank, (it.0, it.1.into())))
                .collect(),
        );
        let groups = parts::by_rank(clocks.row_groups(trace, &TABLES, "start_ns", is_wanted)?);

        let engine = Engine::new(trace, Budget::FRUGAL)?;
        let only_rank = groups.keys().next().filter(|_| groups.len() == 1);
        Ok(Self {
            trace: trace.clone(),
            steps: steps(trace, &clocks)?,
            processes: engine.fetch(
                "SELECT rank, pid AS id, command AS name FROM processes ORDER BY start_ns",
            )?,
            devices: engine.fetch("SELECT rank, device AS id, name FROM devices")?,
            header: header(
                &engine,
                trace.is_complete(),
                only_rank.copied(),
                &is_wanted,
                &clocks,
            )?,
            clocks,
            ranks: ranks.into_iter().collect(),
            groups,
        })
    }

    /// The time from which `--durations` counts, unless the trace is empty.
    pub(crate) fn origin_ns(&self) -> Result<Option<i64>> {
        let steps = self.steps.values().flatten();
        match steps.map(|step| step.time.start).min() {
            Some(first) => Ok(Some(first)),
            None => Ok(extent(&self.all_groups()?)?.map(|it| it.start)),
        }
    }

    /// From the start of the selected ranks' first row to that of their last.
    pub(crate) fn extent(&self) -> Result<Option<Range<i64>>> {
        extent(self.groups.values().flatten())
    }

    /// The steps of the selected ranks.
    pub(crate) fn step_numbers(&self) -> Ranges {
        let steps = self.groups.keys().filter_map(|rank| self.steps.get(rank));
        steps.flatten().map(|step| step.number).collect()
    }

    pub(crate) fn has_more_than_steps(&self) -> bool {
        let mut groups = self.groups.values().flatten();
        groups.any(|group| group.table != Table::Steps)
    }

    /// What can be selected, to follow "the trace has".
    pub(crate) fn contents(&self) -> Result<String> {
        let (Some(origin_ns), Some(extent)) = (self.origin_ns()?, extent(&self.all_groups()?)?)
        else {
            return Ok("no rows".to_owned());
        };
        let steps = self.steps.values().flatten();
        let end_ns = steps
            .clone()
            .map(|it| it.time.end)
            .fold(extent.end, i64::max);
        let length = end_ns - origin_ns;
        let unit = ranges::round_unit(length);
        let times = ranges::times(&(0..(length.saturating_add(unit - 1) / unit * unit)));
        let steps = Ranges::from_iter(steps.map(|step| step.number)).counted("step");
        let ranks = self.ranks.counted("rank");
        Ok(format!("{steps}, the times {times}, and {ranks}"))
    }

    /// The listed ranges of steps and ranks of which nothing exists.
    pub(crate) fn missing_from(&self, selection: &Selection) -> Vec<String> {
        // Rows after the last whole step have a number too.
        let whole = self.step_numbers();
        let tail = whole.hull().map(|all| all.end..all.end.saturating_add(1));
        let steps = whole.ranges().iter().cloned().chain(tail).collect();
        let mut missing = Vec::new();
        for (option, asked, present) in [
            ("--steps", &selection.steps, &steps),
            ("--ranks", &selection.ranks, &self.ranks),
        ] {
            let absent: Vec<_> = (asked.iter().flatten())
                .filter(|it| !present.meets((*it.start()).into(), (*it.end()).into()))
                .cloned()
                .collect();
            if !absent.is_empty() {
                missing.push(format!("{option} {}", Ranges::of_numbers(&absent)));
            }
        }
        missing
    }

    fn all_groups(&self) -> Result<Vec<RowGroup>> {
        self.clocks
            .row_groups(&self.trace, &TABLES, "start_ns", |_| true)
    }
}

/// The span of the possible starts in `groups`.
fn extent<'a>(groups: impl IntoIterator<Item = &'a RowGroup>) -> Result<Option<Range<i64>>> {
    let (mut first, mut last) = (i64::MAX, 0);
    let mut widen = |ns: i64| (first, last) = (first.min(ns), last.max(ns));
    for group in groups {
        if *group.keys.start() > 0 {
            widen(*group.keys.start());
            widen(*group.keys.end());
            continue;
        }
        let column = match group.table {
            Table::Memory => "time_ns",
            _ => "start_ns",
        };
        let times = group.read(&[column])?.integers(column);
        (times.iter().flatten().filter(|&ns| ns > 0)).for_each(&mut widen);
    }
    Ok((first <= last).then(|| first..last.saturating_add(1)))
}

fn steps(trace: &Snapshot, clocks: &Clocks) -> Result<BTreeMap<i32, Vec<Step>>> {
    let mut ranks = BTreeMap::<_, Vec<_>>::new();
    for (rank, groups) in
        parts::by_rank(clocks.row_groups(trace, &[Table::Steps], "start_ns", |_| true)?)
    {
        for group in groups {
            const COLUMNS: [&str; 3] = ["step", "start_ns", "dur_ns"];
            let columns = group.read(&COLUMNS)?;
            let [numbers, starts, durations] = COLUMNS.map(|name| columns.integers(name));
            let steps = (0..columns.len()).map(|row| Step {
                number: numbers.value(row),
                time: starts.value(row)..starts.value(row).saturating_add(durations.value(row)),
            });
            let possible = steps.filter(|step| step.time.start > 0);
            ranks.entry(rank).or_default().extend(possible);
        }
    }
    Ok(ranks)
}

fn header(
    engine: &Engine,
    complete: bool,
    rank: Option<i32>,
    is_wanted: &dyn Fn(i32) -> bool,
    clocks: &Clocks,
) -> Result<Header> {
    let rows = |sql: &str| -> Result<Value> {
        let mut rows = engine.fetch::<Value>(sql)?;
        rows.retain(|row| row["rank"].as_i64().is_some_and(|it| is_wanted(it as i32)));
        rows.iter_mut().for_each(|row| clocks.correct(row));
        Ok(rows.into())
    };
    let devices = rows(
        r#"SELECT rank, device AS id, name, memory_bytes AS "totalGlobalMem",
                  TRY_CAST(split_part(compute_capability, '.', 1) AS INT) AS "computeMajor",
                  TRY_CAST(split_part(compute_capability, '.', 2) AS INT) AS "computeMinor",
                  multiprocessors AS "numSms"
           FROM devices ORDER BY rank, device"#,
    )?;
    let mut metadata = json!({
        "exporter": concat!("systrace ", env!("CARGO_PKG_VERSION")),
        "complete": complete,
        "processes": rows("SELECT * FROM processes ORDER BY rank, pid")?,
        "sources": rows("SELECT * FROM sources ORDER BY rank, source, start_ns")?,
        "losses": rows(
            "SELECT rank, source, reason, sum(count) AS count FROM losses
             GROUP BY rank, source, reason ORDER BY rank, source, reason"
        )?,
    });
    if !clocks.0.is_empty() {
        let offsets = clocks.0.iter().map(|(rank, it)| (rank, it.0));
        metadata["clock_offsets"] = json!(offsets.collect::<BTreeMap<_, _>>());
    }
    Ok(Header {
        rank,
        devices,
        metadata,
    })
}
