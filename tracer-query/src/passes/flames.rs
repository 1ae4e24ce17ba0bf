//! Sums a rank's time by stack, for a flame graph.

use std::collections::BTreeMap;

use anyhow::Result;
use rustc_hash::FxHashMap;
use tracer_store::Table;

use super::names::{Name, Names};
use super::rank::{Rank, span};
use super::sampled::{self, Sampled};
use crate::parts::{Placement, Snapshot, known};
use crate::text::shorten;

const KERNEL_COLUMNS: usize = 120;

/// Nanoseconds by stack, whose frames are joined by `;`.
pub type Flames = BTreeMap<String, i64>;
pub type Keeps<'a> = &'a dyn Fn(&Placement) -> bool;

/// From the samples of running threads.
pub fn of_cpu(trace: &Snapshot, rank: i32, keeps: Keeps<'_>) -> Result<Flames> {
    const NUMBERS: [&str; 3] = ["step", "time_ns", "period_ns"];
    const TEXTS: [&str; 2] = ["stack", "native_stack"];
    let mut flames = Flames::new();
    let rank = Rank::one(trace, rank, &[(Table::Samples, "time_ns")])?;
    rank.scan(Table::Samples, &[&NUMBERS[..], &TEXTS].concat(), |it| {
        let [steps, times, periods] = NUMBERS.map(|name| it.integers(name));
        let texts = TEXTS.map(|name| it.text(name));
        for row in 0..it.len() {
            if keeps(&Placement::at(
                Table::Samples,
                known(&steps, row),
                times.value(row),
            )) {
                let stack = joined(texts.each_ref().map(|it| it.get(row)));
                *flames.entry(stack).or_default() += known(&periods, row).unwrap_or(0);
            }
        }
    })?;
    Ok(flames)
}

/// Each kernel and copy stands on the spans around its call, and those on their likely Python stack.
pub fn of_gpu(trace: &Snapshot, rank: i32, keeps: Keeps<'_>) -> Result<Flames> {
    const NUMBERS: [&str; 4] = ["call_id", "step", "start_ns", "dur_ns"];
    let work = [Table::Kernels, Table::Copies];
    let rank = Rank::one(
        trace,
        rank,
        &[sampled::READS, &work.map(|it| (it, "start_ns"))].concat(),
    )?;
    let (sites, mut names) = (Sampled::read(&rank)?, Names::default());
    let paths = paths_of_calls(&rank, &mut names)?;
    let mut totals = FxHashMap::<_, i64>::default();
    for table in work {
        let label = if table == Table::Kernels {
            "name"
        } else {
            "kind"
        };
        rank.scan(table, &[&NUMBERS[..], &[label]].concat(), |it| {
            let [calls, steps, starts, durations] = NUMBERS.map(|name| it.integers(name));
            let labels = it.text(label);
            let name_of = names.numbers(&labels);
            for row in 0..it.len() {
                let (call_id, ran) = (
                    known(&calls, row),
                    span(starts.value(row), durations.value(row)),
                );
                let placement = Placement {
                    call_id,
                    end_ns: ran.end,
                    ..Placement::at(table, known(&steps, row), ran.start)
                };
                if keeps(&placement) {
                    let stack = call_id.and_then(|id| sites.stack(id)).unwrap_or("");
                    let path = call_id.and_then(|id| paths.get(&id).copied());
                    *totals
                        .entry((stack, path, name_of[labels.key(row)]))
                        .or_default() += ran.end - ran.start;
                }
            }
        })?;
    }
    let mut flames = Flames::new();
    for ((stack, path, name), ns) in totals {
        let name = shorten(&[names.text(name)], KERNEL_COLUMNS).remove(0);
        let path = path.map_or("", |it| names.text(it));
        *flames
            .entry(joined([stack, path, &as_frame(&name)]))
            .or_default() += ns;
    }
    Ok(flames)
}

/// By the id of each call, the names of the spans around it.
fn paths_of_calls(rank: &Rank, names: &mut Names) -> Result<FxHashMap<i64, Name>> {
    let mut open = FxHashMap::<i64, Vec<(i64, Name)>>::default();
    let (mut longer, mut paths) = (FxHashMap::default(), FxHashMap::default());
    let (root, mut ordered) = (names.number(""), sampled::host_rows(rank));
    while let Some((rows, row)) = ordered.next_row()? {
        let (open, times) = (
            open.entry(rows.tids.value(row)).or_default(),
            rows.times(row),
        );
        while open.pop_if(|(end, _)| *end <= times.start).is_some() {}
        let outer = open.last().map_or(root, |it| it.1);
        let name = rows.names.get(row);
        if rows.table == Table::RuntimeCalls {
            paths.insert(rows.ids.value(row), outer);
        } else if !name.starts_with("ProfilerStep") {
            let path = *longer
                .entry((outer, names.number(name)))
                .or_insert_with(|| names.number(&joined([names.text(outer), &as_frame(name)])));
            open.push((times.end, path));
        }
    }
    Ok(paths)
}

fn as_frame(name: &str) -> String {
    name.replace(';', ",")
}

fn joined<const N: usize>(stacks: [&str; N]) -> String {
    Vec::from_iter(stacks.into_iter().filter(|it| !it.is_empty())).join(";")
}
