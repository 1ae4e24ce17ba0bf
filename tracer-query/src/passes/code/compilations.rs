//! Finds what was compiled, and where the graphs of `torch.compile` break.

use std::collections::BTreeMap;

use anyhow::Result;
use datafusion::arrow::array::RecordBatch;
use tracer_join::programs::COMPILE_PREFIX;
use tracer_store::Table;
use tracer_store::sites::Activity;
use tracer_store::system::Basis;

use super::sites::Sites;
use super::timeline::{self, scan_stays};
use crate::parts::known;
use crate::passes::intervals::Span;
use crate::passes::pace::Paces;
use crate::passes::pass::Pass;
use crate::passes::rank::{Rank, span};
use crate::passes::rows::{Layout, Rows};
use crate::passes::step_lookup::StepLookup;

pub(in crate::passes) static PASS: Pass = Pass {
    reads: timeline::READS,
    makes: &[
        Layout::view("compilations", "step start_ns dur_ns function source_line"),
        Layout::view("graph_breaks", "function source_line"),
    ],
    run,
};

/// How the names of Dynamo's own ranges end. From PyTorch 2.6 it has them only for torch.profiler.
const TIMED: &str = "(dynamo_timed)";
/// A compiler is seen more often than this.
const LONGEST_GAP_NS: i64 = 100_000_000;

pub(in crate::passes) struct Compilation {
    pub times: Span,
    step: Option<i64>,
    site: Option<u32>,
    /// Where a span names it. Otherwise the site may.
    function: Option<String>,
}

fn run(rank: &Rank, _: &Paces) -> Result<Vec<RecordBatch>> {
    let sites = Sites::read(rank)?;
    let (mut rows, mut breaks) = (Rows::new(&PASS.makes[0]), Rows::new(&PASS.makes[1]));
    for Compilation {
        times,
        step,
        site,
        function,
    } in find(rank, &sites)?
    {
        let site = site.map(|it| sites.get(it));
        rows.integers([step, Some(times.start), Some(times.end - times.start)])
            .text(
                function
                    .as_deref()
                    .or(site.and_then(|it| it.compiled.as_deref())),
            )
            .text(site.and_then(|it| it.line.as_deref()));
    }
    for (line, function) in BTreeMap::from_iter(&sites.graph_breaks) {
        breaks.text(function.as_str()).text(line.as_str());
    }
    Ok(vec![rows.finish(rank.rank)?, breaks.finish(rank.rank)?])
}

/// In order.
pub(in crate::passes) fn find(rank: &Rank, sites: &Sites) -> Result<Vec<Compilation>> {
    let mut all = sighted(rank, sites)?;
    all.extend(marked(rank, sites)?);
    all.sort_by_key(|it| it.times.start);
    Ok(all)
}

/// Those of TensorFlow and JAX, which have a span each.
fn marked(rank: &Rank, sites: &Sites) -> Result<Vec<Compilation>> {
    const NUMBERS: [&str; 4] = ["step", "start_ns", "dur_ns", "site_id"];
    let mut all = Vec::new();
    for group in rank.groups(Table::Ops) {
        let names = group.read(&["name"])?.text("name");
        if !(names.distinct.iter().flatten()).any(|it| it.starts_with(COMPILE_PREFIX)) {
            continue;
        }
        let columns = group.read(&NUMBERS)?;
        let [steps, starts, durations, ids] = NUMBERS.map(|name| columns.integers(name));
        all.extend((0..columns.len()).filter_map(|row| {
            Some(Compilation {
                function: Some(names.get(row).strip_prefix(COMPILE_PREFIX)?.to_owned()),
                times: span(starts.value(row), known(&durations, row)?),
                step: known(&steps, row),
                site: sites.find(known(&ids, row)),
            })
        }));
    }
    Ok(all)
}

/// Sightings of PyTorch's compiler are one compilation until the thread is seen elsewhere, the
/// step ends, or another function is compiled.
fn sighted(rank: &Rank, sites: &Sites) -> Result<Vec<Compilation>> {
    let is_compiler = |site: u32| sites.get(site).activity == Some(Activity::Compilation);
    let mut seen = Vec::new();
    sightings(rank, sites, |tid, times, site| {
        seen.extend(site.is_none_or(is_compiler).then_some((tid, times, site)));
    })?;
    if seen.is_empty() {
        return Ok(Vec::new());
    }
    seen.sort_by_key(|it| (it.0, it.1.start));
    let mut is_first = vec![false; seen.len() + 1];
    sightings(rank, sites, |tid, times, site| {
        if site.is_some_and(|it| !is_compiler(it) && !sites.get(it).is_cut) {
            is_first[seen.partition_point(|it| (it.0, it.1.start) < (tid, times.start))] = true;
        }
    })?;

    let steps = rank.steps_in_order()?;
    let lookup = StepLookup::of(&steps);
    let function = |site: Option<u32>| sites.get(site?).compiled.as_ref();
    let (mut all, mut last_tid) = (Vec::<Compilation>::new(), None);
    for ((tid, times, site), is_first) in seen.into_iter().zip(is_first) {
        let mut step = None;
        lookup.share_of(tid, &(times.end - 1..times.end), |it, _| {
            step = Some(it.step)
        });
        let is_same_thread = last_tid.replace(tid) == Some(tid);
        let goes_on = |last: &&mut Compilation| {
            let is_near =
                times.start - last.times.end <= LONGEST_GAP_NS && !is_first && last.step == step;
            is_same_thread
                && (is_near || times.start < last.times.end)
                && function(last.site)
                    .zip(function(site))
                    .is_none_or(|(a, b)| a == b)
        };
        match all.last_mut().filter(goes_on) {
            Some(last) => {
                last.times.end = last.times.end.max(times.end);
                last.site = last
                    .site
                    .filter(|_| function(last.site).is_some())
                    .or(site)
                    .or(last.site);
            }
            None => all.push(Compilation {
                times,
                step,
                site,
                function: None,
            }),
        }
    }
    Ok(all)
}

/// Hands over the thread, the times and the site of stays and operators. Without a site, it is one
/// of Dynamo's own ranges.
fn sightings(
    rank: &Rank,
    sites: &Sites,
    mut take: impl FnMut(i64, Span, Option<u32>),
) -> Result<()> {
    const NUMBERS: [&str; 4] = ["tid", "start_ns", "dur_ns", "site_id"];
    let has_compiler = sites
        .all
        .iter()
        .any(|it| it.activity == Some(Activity::Compilation));
    if has_compiler {
        scan_stays(rank, sites, |tid, times, site, basis| {
            if basis != Basis::Backward {
                take(tid, times, Some(site));
            }
        })?;
    }
    for group in rank.groups(Table::Ops) {
        let names = group.read(&["name"])?.text("name");
        if !has_compiler
            && !names
                .distinct
                .iter()
                .flatten()
                .any(|it| it.ends_with(TIMED))
        {
            continue;
        }
        let columns = group.read(&NUMBERS)?;
        let [tids, starts, durations, ids] = NUMBERS.map(|name| columns.integers(name));
        for row in 0..columns.len() {
            let times = span(starts.value(row), known(&durations, row).unwrap_or(0));
            match sites.find(known(&ids, row)) {
                _ if names.get(row).ends_with(TIMED) => take(tids.value(row), times, None),
                Some(site) => take(tids.value(row), times, Some(site)),
                None => {}
            }
        }
    }
    Ok(())
}
