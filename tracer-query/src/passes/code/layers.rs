//! Sums a rank's time by layer and by site.

use std::collections::BTreeMap;

use anyhow::Result;
use datafusion::arrow::array::RecordBatch;
use rustc_hash::FxHashMap;
use tracer_store::{Source, Table};

use super::siblings;
use super::sites::Sites;
use super::timeline::{self, Doing, Event, Place};
use crate::passes::intervals::{Span, Union, length_within};
use crate::passes::pace::Paces;
use crate::passes::pass::Pass;
use crate::passes::rank::{Rank, span};
use crate::passes::rows::{Layout, Rows};

pub(in crate::passes) static PASS: Pass = Pass {
    reads: timeline::READS,
    makes: &[LAYERS, siblings::ODD, SITES, COVERAGE],
    run,
};

/// Device time, or host time in a job without a device. `family` is the layer's name with `*` for
/// each number, and `source_line` its costliest line.
const LAYERS: Layout = Layout::view(
    "layers",
    "model layer class calls forward_ns backward_ns self_forward_ns self_backward_ns family source_line",
);
/// `between_ns` is the part of `host_ns` that is outside operators and not asleep.
const SITES: Layout = Layout::table(
    "site_totals",
    "site_id host_ns device_ns asleep_ns between_ns",
);
/// The time of the device or else of the operators, the part of it that has a site, and for how long
/// before the end the main thread had run no operator, at which site.
const COVERAGE: Layout = Layout::table("site_coverage", "total_ns placed_ns standstill_ns site_id");

/// A place's sums are by [`Doing`], and then these.
const DEVICE: usize = 3;
const HELD_UP: usize = 4;

/// Each pair is of the forward pass, and of the backward pass.
#[derive(Clone, Default)]
pub(super) struct LayerTime<'a> {
    calls: i64,
    pub total: [i64; 2],
    own: [i64; 2],
    pub lines: BTreeMap<&'a str, [i64; 2]>,
}

fn run(rank: &Rank, _: &Paces) -> Result<Vec<RecordBatch>> {
    let sites = Sites::read(rank)?;
    let mut layers = vec![LayerTime::default(); sites.layers.len()];
    let has_device = rank.work().next().is_some();
    let held_up = if has_device || layers.is_empty() {
        FxHashMap::default()
    } else {
        held_up(rank)?
    };
    let mut times = FxHashMap::<Place, [i64; 5]>::default();
    let mut unplaced = [0; 2];
    let standstill = timeline::sweep(rank, &sites, |event| match event {
        Event::Time {
            tid,
            place,
            times: it,
            doing,
        } => {
            let sums = times.entry(place).or_default();
            sums[doing as usize] += it.end - it.start;
            sums[HELD_UP] += held_up
                .get(&tid)
                .map_or(0, |spans| length_within(&it, spans));
        }
        Event::Unplaced(ns) => unplaced[0] += ns,
        Event::Call(layer) => layers[layer].calls += 1,
        Event::Operator { .. } => {}
    })?;
    timeline::work(rank, &sites, |place, _, ns| match place {
        Some(place) => times.entry(place).or_default()[DEVICE] += ns,
        None => unplaced[1] += ns,
    })?;

    let mut fair = layers.clone();
    let (mut by_site, mut placed_ns) = (BTreeMap::<u32, [i64; 4]>::new(), 0);
    let holders = holders(&sites);
    for (&place, times) in &times {
        let host_ns = times[..DEVICE].iter().sum();
        let ns = if has_device { times[DEVICE] } else { host_ns };
        placed_ns += times[if has_device {
            DEVICE
        } else {
            Doing::Operator as usize
        }];
        add_to_layers(&mut layers, place, ns, (&sites, &holders));
        add_to_layers(&mut fair, place, ns - times[HELD_UP], (&sites, &holders));
        if place.layers.is_none() {
            let parts = [
                host_ns,
                times[DEVICE],
                times[Doing::Sleep as usize],
                times[Doing::Other as usize],
            ];
            (by_site.entry(place.site).or_default().iter_mut().zip(parts))
                .for_each(|(sum, ns)| *sum += ns);
        }
    }

    let (mut site_rows, mut coverage) = (Rows::new(&SITES), Rows::new(&COVERAGE));
    for (site, [host_ns, device_ns, asleep_ns, between_ns]) in by_site {
        site_rows
            .integers([sites.get(site).id, host_ns])
            .integers([has_device.then_some(device_ns)])
            .integers([asleep_ns, between_ns]);
    }
    let total_ns = placed_ns + unplaced[usize::from(has_device)];
    let end_ns = rank
        .coverage(Source::Ops)?
        .last()
        .map(|it| it.end)
        .filter(|&it| it < i64::MAX);
    let standstill = standstill
        .zip(end_ns)
        .map(|((since_ns, site), end_ns)| (end_ns - since_ns, sites.get(site).id));
    if !sites.all.is_empty() {
        coverage
            .integers([total_ns, placed_ns])
            .integers(<[_; 2]>::from(standstill.unzip()));
    }
    let odd = siblings::odd_ones(&sites, &fair, total_ns);
    let tables = [layer_rows(&sites, &layers), odd, site_rows, coverage];
    tables.into_iter().map(|it| it.finish(rank.rank)).collect()
}

/// By thread, when it had no core or collected garbage. That befalls whichever layer is running.
fn held_up(rank: &Rank) -> Result<FxHashMap<i64, Vec<Span>>> {
    const NUMBERS: [&str; 3] = ["tid", "start_ns", "dur_ns"];
    let mut threads = FxHashMap::<i64, Union>::default();
    for (table, column, label) in [
        (Table::ThreadStates, "state", "preempted"),
        (Table::Stalls, "cause", "gc"),
    ] {
        rank.scan(table, &[&NUMBERS[..], &[column]].concat(), |it| {
            let ([tids, starts, durations], labels) =
                (NUMBERS.map(|name| it.integers(name)), it.text(column));
            for row in (0..it.len()).filter(|&row| labels.get(row) == label) {
                threads
                    .entry(tids.value(row))
                    .or_default()
                    .add(span(starts.value(row), durations.value(row)));
            }
        })?;
    }
    Ok(threads
        .into_iter()
        .map(|(tid, it)| (tid, it.finish()))
        .collect())
}

fn add_to_layers<'a>(
    layers: &mut [LayerTime<'a>],
    place: Place,
    ns: i64,
    (sites, holders): (&'a Sites, &[Vec<usize>]),
) {
    let direction = usize::from(place.is_backward);
    let mut around: Vec<_> = place.layers(sites).collect();
    let (Some(&outermost), Some(&innermost)) = (around.first(), around.last()) else {
        return;
    };
    layers[innermost].own[direction] += ns;
    // A layer that autograd's thread computes again has no callers in its stack.
    around.extend(holders[outermost].iter().filter(|_| place.is_backward));
    around.sort_unstable();
    around.dedup();
    for layer in around {
        layers[layer].total[direction] += ns;
        if let Some(line) = place.line(sites) {
            layers[layer].lines.entry(line).or_default()[direction] += ns;
        }
    }
}

/// For each layer, those whose names its own starts with.
fn holders(sites: &Sites) -> Vec<Vec<usize>> {
    let numbers: FxHashMap<_, _> = sites
        .layers
        .iter()
        .map(|it| (&*it.model, &*it.name))
        .zip(0..)
        .collect();
    let of = |(model, name): (&str, &str)| {
        let ends = name.match_indices('.').map(|it| it.0).chain([0]);
        Vec::from_iter(ends.filter_map(|end| numbers.get(&(model, &name[..end])).copied()))
    };
    sites
        .layers
        .iter()
        .map(|it| of((&it.model, &it.name)))
        .collect()
}

fn layer_rows(sites: &Sites, layers: &[LayerTime<'_>]) -> Rows {
    let mut rows = Rows::new(&LAYERS);
    let mut all: Vec<_> = sites
        .layers
        .iter()
        .zip(&sites.families)
        .zip(layers)
        .collect();
    all.retain(|(_, time)| time.calls > 0 || time.total != [0; 2]);
    all.sort_by_key(|it| it.0.0);
    let has_backward = layers.iter().any(|it| it.total[1] > 0);
    let passes = |[forward, backward]: [i64; 2]| [Some(forward), has_backward.then_some(backward)];
    for ((layer, family), time) in all {
        let costliest = time.lines.iter().max_by_key(|(_, ns)| ns[0] + ns[1]);
        rows.text(&*layer.model)
            .text(&*layer.name)
            .text(&*layer.class)
            .integers([time.calls])
            .integers(passes(time.total))
            .integers(passes(time.own))
            .text(family.as_str())
            .text(costliest.map(|it| *it.0));
    }
    rows
}
