//! Gives each instant of the threads that run operators a place, and each piece of device work too.
//!
//! In an operator, a thread is at its site. Between two, it is where a stay says or, failing that,
//! in the layers whose calls hold both.

use std::collections::VecDeque;

use anyhow::Result;
use datafusion::arrow::array::Int64Array;
use rustc_hash::FxHashMap;
use tracer_store::rows::{Label, Origin};
use tracer_store::system::Basis;
use tracer_store::{Source, Table};

use super::sites::Sites;
use crate::parts::{Columns, Decode, InStartOrder, Text, known};
pub(super) use crate::passes::idle::READS;
use crate::passes::ids::Ids;
use crate::passes::intervals::{Span, Union, length_within, within};
use crate::passes::rank::{Rank, span};
use crate::passes::step_lookup::StepLookup;
use crate::passes::{pace, serving};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Place {
    pub site: u32,
    /// If the line is not known: how many of the site's layers are.
    pub layers: Option<u16>,
    pub is_backward: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Doing {
    Operator,
    Sleep,
    Other,
}

pub(super) enum Event {
    Time {
        tid: i64,
        place: Place,
        times: Span,
        doing: Doing,
    },
    /// The time of an operator that has no site.
    Unplaced(i64),
    Operator {
        place: Option<Place>,
        step: Option<i64>,
        is_backward: bool,
    },
    /// Of a layer, in the forward pass.
    Call(usize),
}

impl Place {
    fn at(site: u32, is_backward: bool) -> Self {
        Self {
            site,
            layers: None,
            is_backward,
        }
    }

    pub fn line(self, sites: &Sites) -> Option<&str> {
        sites
            .get(self.site)
            .line
            .as_deref()
            .filter(|_| self.layers.is_none())
    }

    /// Outermost first.
    pub fn layers(self, sites: &Sites) -> impl DoubleEndedIterator<Item = usize> {
        let calls = &sites.get(self.site).calls;
        calls[..self.layers.map_or(calls.len(), usize::from)]
            .iter()
            .map(|it| it.0)
    }

    pub fn layer(self, sites: &Sites) -> Option<usize> {
        self.layers(sites).next_back()
    }
}

/// A call of a layer that is under way.
struct Call {
    /// As in [`super::sites::Site::calls`].
    which: (usize, u64),
    first_site: u32,
    /// Whether it has gone on to another site. If the first then comes again, it is called anew.
    has_moved: bool,
}

#[derive(Default)]
struct Thread {
    tid: i64,
    /// In order, and apart.
    stays: VecDeque<(Span, u32, Basis)>,
    is_main: bool,
    /// Time is accounted for up to here.
    now_ns: i64,
    /// The operators that it is in, each with its end.
    open: Vec<(i64, Option<Place>)>,
    last: Option<Place>,
    step: Option<i64>,
    calls: Vec<Call>,
}

struct Sweep<'a, F> {
    sites: &'a Sites,
    recorded: Vec<Span>,
    out: F,
}

/// Returns when any thread last began or ended an operator, and the main one's place at the end.
pub(super) fn sweep(
    rank: &Rank,
    sites: &Sites,
    out: impl FnMut(Event),
) -> Result<Option<(i64, u32)>> {
    if sites.all.is_empty() {
        return Ok(None);
    }
    let mut threads = threads(rank, sites)?;
    let recorded = rank.coverage(Source::Ops)?;
    let mut sweep = Sweep {
        sites,
        recorded,
        out,
    };
    let mut ordered = InStartOrder::<Ops>::new(rank.groups(Table::Ops).cloned());
    while let Some((ops, row)) = ordered.next_row()? {
        let is_backward = known(&ops.backward, row) == Some(1);
        let is_op = ops.kinds.get(row) == "op";
        if let Some(thread) = threads.get_mut(&ops.tids.value(row))
            && (is_op || is_backward && ops.kinds.get(row) == "autograd")
        {
            let place = sites
                .find(known(&ops.sites, row))
                .map(|it| Place::at(it, is_backward));
            let (times, step) = (
                span(
                    ops.starts.value(row),
                    known(&ops.durations, row).unwrap_or(0),
                ),
                known(&ops.steps, row),
            );
            if is_op {
                (sweep.out)(Event::Operator {
                    place,
                    step,
                    is_backward,
                });
            }
            sweep.enter(thread, times, place, step);
        }
    }
    let mut standstill = None;
    threads
        .values_mut()
        .for_each(|it| sweep.leave(it, i64::MAX));
    let active_ns = threads.values().map(|it| it.now_ns).max().unwrap_or(0);
    for thread in threads.values_mut() {
        let last = thread
            .stays
            .back()
            .filter(|it| thread.is_main && it.0.end > thread.now_ns);
        standstill = standstill.or(last.map(|it| (active_ns, it.1)));
        sweep.between(thread, i64::MAX, None);
    }
    Ok(standstill)
}

impl<F: FnMut(Event)> Sweep<'_, F> {
    fn enter(&mut self, thread: &mut Thread, times: Span, place: Option<Place>, step: Option<i64>) {
        self.leave(thread, times.start);
        let shared = self.shared_layers(thread, place, step);
        match thread.open.last() {
            Some(&(_, outer)) => self.in_operator(thread, times.start, outer),
            None => self.between(thread, times.start, shared),
        }
        let outer_end = thread.open.last().map_or(i64::MAX, |it| it.0);
        thread.open.push((times.end.min(outer_end), place));
        (thread.last, thread.step) = (place, step);
    }

    fn leave(&mut self, thread: &mut Thread, time_ns: i64) {
        while let Some((end_ns, place)) = thread.open.pop_if(|it| it.0 <= time_ns) {
            self.in_operator(thread, end_ns, place);
        }
    }

    fn in_operator(&mut self, thread: &mut Thread, until_ns: i64, place: Option<Place>) {
        let (times, doing) = (thread.now_ns..until_ns, Doing::Operator);
        thread.now_ns = thread.now_ns.max(until_ns);
        (self.out)(match place {
            _ if times.is_empty() => return,
            Some(place) => Event::Time {
                tid: thread.tid,
                place,
                times,
                doing,
            },
            None => Event::Unplaced(times.end - times.start),
        });
    }

    /// Follows the calls of layers. Returns the place that the last operator shares with this one.
    fn shared_layers(
        &mut self,
        thread: &mut Thread,
        place: Option<Place>,
        step: Option<i64>,
    ) -> Option<Place> {
        let (place, last) = (place?, thread.last.filter(|_| thread.step == step));
        let last = last.filter(|it| it.is_backward == place.is_backward);
        let calls = &self.sites.get(place.site).calls;
        let goes_on = |(open, which): &(&Call, &(usize, u64))| {
            open.which == **which
                && (place.is_backward || !open.has_moved || open.first_site != place.site)
        };
        let kept = last.map_or(0, |_| {
            thread.calls.iter().zip(calls).take_while(goes_on).count()
        });
        thread.calls.truncate(kept);
        (thread.calls.iter_mut()).for_each(|it| it.has_moved |= it.first_site != place.site);
        for &which in &calls[kept..] {
            let (first_site, has_moved) = (place.site, false);
            thread.calls.push(Call {
                which,
                first_site,
                has_moved,
            });
            if !place.is_backward {
                (self.out)(Event::Call(which.0));
            }
        }
        let layers = Some(kept as u16);
        // Outside any layer, a line may come again after any amount of other code.
        (kept > 0).then_some(if last == Some(place) {
            place
        } else {
            Place { layers, ..place }
        })
    }

    fn between(&mut self, thread: &mut Thread, until_ns: i64, shared: Option<Place>) {
        let gap = thread.now_ns..until_ns;
        // Whatever happened while operators were off is unknown.
        let is_whole = || {
            self.recorded.is_empty() || length_within(&gap, &self.recorded) == gap.end - gap.start
        };
        let shared = shared.filter(|_| is_whole());
        let mut put = |place: Option<Place>, times: Span, doing| {
            if let Some(place) = place.filter(|_| !times.is_empty()) {
                (self.out)(Event::Time {
                    tid: thread.tid,
                    place,
                    times,
                    doing,
                });
            }
        };
        while let Some((times, site, basis)) = thread
            .stays
            .front()
            .filter(|it| it.0.start < until_ns)
            .cloned()
        {
            let part = times.start.max(thread.now_ns)..times.end.min(until_ns);
            put(shared, thread.now_ns..part.start, Doing::Other);
            let at = self.sites.get(site);
            let is_sleep = basis == Basis::Asleep && !at.runs_backward;
            // Another thread that sleeps outside the model and the dataset has only nothing to do.
            let is_at_work = at.is_fetching || !at.calls.is_empty();
            let counts = thread.is_main || basis != Basis::Asleep || is_at_work;
            let place = counts.then_some(Place::at(site, basis == Basis::Backward));
            thread.now_ns = thread.now_ns.max(part.end);
            put(
                place,
                part,
                if is_sleep { Doing::Sleep } else { Doing::Other },
            );
            if times.end > until_ns {
                break;
            }
            thread.stays.pop_front();
        }
        put(shared, thread.now_ns..until_ns, Doing::Other);
        thread.now_ns = thread.now_ns.max(until_ns);
    }
}

/// Those that have spans. The one with the most operators outside the backward pass is the main one.
fn threads(rank: &Rank, sites: &Sites) -> Result<FxHashMap<i64, Thread>> {
    let mut counts = FxHashMap::<i64, u64>::default();
    rank.scan(Table::Ops, &["tid", "in_backward"], |it| {
        let (tids, backward) = (it.integers("tid"), it.integers("in_backward"));
        for row in 0..it.len() {
            *counts.entry(tids.value(row)).or_default() +=
                u64::from(known(&backward, row).is_none());
        }
    })?;
    let main = counts
        .iter()
        .max_by_key(|&(tid, count)| (count, tid))
        .map(|it| *it.0);
    let mut stays = FxHashMap::<i64, Vec<_>>::default();
    let steps = rank.steps()?;
    let own = StepLookup::of(&steps);
    let is_server = steps.iter().any(|it| it.tid.is_some());
    let between = match is_server {
        true => serving::pauses(rank, &pace::steps(rank)?)?.work(),
        false => Vec::new(),
    };
    scan_stays(rank, sites, |tid, times, site, basis| {
        if !counts.contains_key(&tid) {
            return;
        }
        let mut keep = |times: Span| stays.entry(tid).or_default().push((times, site, basis));
        // The line at which a server waits for work costs it nothing.
        if is_server && sites.get(site).calls.is_empty() {
            own.share_of(tid, &times, |_, part| keep(part));
            if basis != Basis::Asleep {
                within(&times, &between).for_each(keep);
            }
        } else {
            keep(times);
        }
    })?;
    let thread = |tid| Thread {
        tid,
        stays: set_apart(stays.remove(&tid).unwrap_or_default()),
        is_main: Some(tid) == main,
        ..Thread::default()
    };
    Ok(counts
        .keys()
        .copied()
        .zip(counts.keys().copied().map(thread))
        .collect())
}

/// Hands over each one's thread, times, site and basis.
pub(in crate::passes) fn scan_stays(
    rank: &Rank,
    sites: &Sites,
    mut take: impl FnMut(i64, Span, u32, Basis),
) -> Result<()> {
    const NUMBERS: [&str; 4] = ["tid", "site_id", "start_ns", "dur_ns"];
    rank.scan(Table::Stays, &[&NUMBERS[..], &["basis"]].concat(), |it| {
        let ([tids, ids, starts, durations], bases) =
            (NUMBERS.map(|name| it.integers(name)), it.text("basis"));
        for row in 0..it.len() {
            if let Some((site, basis)) = sites
                .find(known(&ids, row))
                .zip(Basis::from_text(bases.get(row)))
            {
                take(
                    tids.value(row),
                    span(starts.value(row), durations.value(row)),
                    site,
                    basis,
                );
            }
        }
    })
}

/// Where they overlap, a node comes before a sleep, and that before a sample.
fn set_apart(stays: Vec<(Span, u32, Basis)>) -> VecDeque<(Span, u32, Basis)> {
    let (mut apart, mut free) = (Vec::new(), Vec::from_iter(std::iter::once(0..i64::MAX)));
    for basis in [
        Basis::Backward,
        Basis::Asleep,
        Basis::Frames,
        Basis::Sampled,
    ] {
        for (times, site, _) in stays.iter().filter(|it| it.2 == basis) {
            apart.extend(within(times, &free).map(|part| (part, *site, basis)));
        }
        let mut taken = Union::default();
        apart.iter().for_each(|it| taken.add(it.0.clone()));
        let taken = taken.finish();
        let ends = taken.iter().map(|it| it.start).chain([i64::MAX]);
        free = [0]
            .into_iter()
            .chain(taken.iter().map(|it| it.end))
            .zip(ends)
            .map(|(a, b)| a..b)
            .collect();
        free.retain(|it| !it.is_empty());
    }
    apart.sort_unstable_by_key(|it| it.0.start);
    apart.into()
}

/// Hands over the place, the step and the time of each kernel and copy. A collective has no place,
/// since DDP starts one from whichever layer fills a bucket, and it waits for the other ranks.
pub(super) fn work(
    rank: &Rank,
    sites: &Sites,
    mut take: impl FnMut(Option<Place>, Option<i64>, i64),
) -> Result<()> {
    if sites.all.is_empty() || rank.work().next().is_none() {
        return Ok(());
    }
    let ids = Ids::of(rank, Table::Ops)?;
    // Twice the site, plus one for the backward pass.
    let mut places = vec![u32::MAX; ids.len];
    const OPS: [&str; 3] = ["id", "site_id", "in_backward"];
    rank.scan(Table::Ops, &OPS, |it| {
        let [ops, of_ops, backward] = OPS.map(|name| it.integers(name));
        for row in 0..it.len() {
            if let Some((op, site)) = ids
                .place(ops.value(row))
                .zip(sites.find(known(&of_ops, row)))
            {
                places[op] = 2 * site + u32::from(known(&backward, row) == Some(1));
            }
        }
    })?;
    const WORK: [&str; 4] = ["op_id", "graph_op_id", "step", "dur_ns"];
    for group in rank.work() {
        let columns = group.read(&[&WORK[..], &["origin"]].concat())?;
        let origins = columns.text("origin");
        let [ops, graph_ops, steps, durations] = WORK.map(|name| columns.integers(name));
        for row in (0..columns.len()).filter(|&row| origins.get(row) != Origin::Collective.text()) {
            let packed = known(&graph_ops, row)
                .or(known(&ops, row))
                .and_then(|it| ids.place(it))
                .map(|it| places[it]);
            let place = packed
                .filter(|&it| it != u32::MAX)
                .map(|it| Place::at(it / 2, it % 2 == 1));
            take(place, known(&steps, row), durations.value(row));
        }
    }
    Ok(())
}

struct Ops {
    tids: Int64Array,
    steps: Int64Array,
    kinds: Text,
    starts: Int64Array,
    durations: Int64Array,
    sites: Int64Array,
    backward: Int64Array,
}

impl Decode for Ops {
    const COLUMNS: &[&str] = &[
        "id",
        "tid",
        "step",
        "kind",
        "start_ns",
        "dur_ns",
        "site_id",
        "in_backward",
    ];

    fn decode(columns: &Columns) -> Self {
        Self {
            tids: columns.integers("tid"),
            steps: columns.integers("step"),
            kinds: columns.text("kind"),
            starts: columns.integers("start_ns"),
            durations: columns.integers("dur_ns"),
            sites: columns.integers("site_id"),
            backward: columns.integers("in_backward"),
        }
    }
}
