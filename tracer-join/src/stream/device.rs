//! Ties kernels and copies to their calls, by correlation id.
//!
//! Before CUDA 13.1 Update 1, CUPTI can give graph launches and their work wrong ids once it has
//! been restarted. So a graph's work takes only a call that can have launched it, and without one
//! is kept or left out by its time. Apart from that call, it has the op that put it into the graph.

use std::collections::{BTreeMap, BTreeSet};

use tracer_store::Source;
use tracer_store::coverage::Coverage;
use tracer_store::event::{CallClass, Execution, Kernel, Transfer};
use tracer_store::losses::Loss;
use tracer_store::rows::{Attribution, CopyRow, KernelRow, Origin, Serial, Sink};

use super::pairing::Record;
use super::queue::{Queue, sort_key};
use super::spans::Context;
use super::{Output, ROUND_EVENTS, SECOND, is_interval};
use crate::meaning::{call_origin, graph_origin};

/// How many calls are remembered for work that is still in the GPU's queue, or in CUPTI's.
const MAX_LINKS: usize = 250_000;
/// Device times are estimates, but never this far before the launch.
const MAX_EARLY_NS: i64 = 60 * SECOND;
/// A graph launch that comes this long after some work is not that work's.
const MAX_GRAPH_EARLY_NS: i64 = SECOND / 10;
/// How many nodes of graphs have their op remembered.
const MAX_CAPTURED: usize = 500_000;
const MAX_STRETCHES: usize = 4096;
/// How many calls that launch nothing are remembered, for a twin that comes late.
const MAX_ASIDES: usize = 16_384;

/// What a call passes on to the work that it launched.
#[derive(Clone, Copy, Debug)]
struct Link {
    id: i64,
    /// `None` for a call outside the window, whose work is left out.
    call: Option<Serial>,
    context: Context,
    launched_ns: i64,
    /// An `Option`, spelled out to fit the link in 40 bytes.
    step: u32,
    has_step: bool,
    is_graph: bool,
    origin: Origin,
}

impl Link {
    fn outside(record: &Record) -> Self {
        Self {
            id: record.id,
            call: None,
            context: Context::default(),
            launched_ns: record.start_ns,
            step: 0,
            has_step: false,
            is_graph: record.class == CallClass::GraphLaunch,
            origin: Origin::None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Task {
    /// With the origin that its name suggests.
    Kernel(Kernel, Origin),
    Copy(Transfer),
}

impl Task {
    fn execution(&self) -> &Execution {
        match self {
            Task::Kernel(kernel, _) => &kernel.execution,
            Task::Copy(transfer) => &transfer.execution,
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Waiting {
    id: i64,
    arrived_ns: i64,
    task: Task,
}

impl Waiting {
    fn order(&self) -> i128 {
        sort_key(self.id, self.task.execution().start_ns)
    }

    fn is_of_graph(&self) -> bool {
        self.task.execution().graph_id != 0
    }
}

#[derive(Clone, Default)]
pub struct DeviceWork {
    highest_id: Option<i64>,
    calls: u64,
    /// By id.
    links: Queue<Link>,
    new_links: Vec<Link>,
    highest_forgotten_id: Option<i64>,
    /// The ids of the latest calls that launch nothing, and so need no link.
    asides: BTreeSet<i64>,
    /// By id, which is also the order that takes the least room on disk.
    waiting: Queue<Waiting>,
    arrivals: Vec<Waiting>,
    /// The lowest id in the window, with its call's time, and the highest.
    first_call: Option<(i64, i64)>,
    last_call_id: Option<i64>,
    first_unreported_ns: Option<i64>,
    /// The lowest and highest id of each stretch in which calls were reported and kept, by its start.
    stretches: BTreeMap<i64, (i64, i64)>,
    /// The times of the kept graph launches to which no work has been tied.
    bare_graph_launches: BTreeSet<i64>,
    /// What the thread was in as it made a graph's node, by the serial of that.
    captured: BTreeMap<u64, Context>,
}

impl DeviceWork {
    /// Widens a correlation id to the nearest number with the same low 32 bits.
    pub fn widen(&mut self, correlation_id: u32) -> i64 {
        let highest = self.highest_id.get_or_insert(correlation_id.into());
        let id = *highest + i64::from(correlation_id.wrapping_sub(*highest as u32) as i32);
        *highest = id.max(*highest);
        id
    }

    pub fn add(&mut self, task: Task, arrived_ns: i64) {
        let id = self.widen(task.execution().correlation_id);
        self.arrivals.push(Waiting {
            id,
            arrived_ns,
            task,
        });
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len() + self.arrivals.len()
    }

    pub fn oldest_ns(&self) -> Option<i64> {
        self.waiting.front().map(|work| work.arrived_ns)
    }

    pub fn next_call(&mut self) -> Serial {
        self.calls += 1;
        Serial::MIN.saturating_add(self.calls - 1)
    }

    /// Notes a call that is not stored, so that its work is not either.
    pub fn leave_out(&mut self, record: &Record) {
        match record.is_aside() {
            true => self.note_aside(record.id),
            false => self.new_links.push(Link::outside(record)),
        }
    }

    fn note_aside(&mut self, id: i64) {
        self.asides.insert(id);
        if self.asides.len() > MAX_ASIDES {
            self.asides.pop_first();
        }
    }

    pub fn link_call(
        &mut self,
        record: &Record,
        call: Serial,
        context: Context,
        step: Option<u32>,
    ) {
        if record.is_aside() {
            return self.note_aside(record.id);
        }
        let this = (record.id, record.start_ns);
        self.first_call = Some(self.first_call.map_or(this, |first| first.min(this)));
        self.last_call_id = self.last_call_id.max(Some(record.id));
        let is_graph = record.class == CallClass::GraphLaunch;
        if is_graph {
            self.bare_graph_launches.insert(record.start_ns);
            if self.bare_graph_launches.len() > MAX_LINKS {
                self.bare_graph_launches.pop_first();
            }
        }
        let origin = call_origin(record.class, context.in_collective(), context.in_op());
        self.new_links.push(Link {
            id: record.id,
            call: Some(call),
            context,
            launched_ns: record.start_ns,
            step: step.unwrap_or(0),
            has_step: step.is_some(),
            is_graph,
            origin,
        });
    }

    /// Notes a call in the stretch that began at `since_ns`.
    pub fn note_recorded(&mut self, since_ns: i64, record: &Record) {
        if record.is_aside() {
            return;
        }
        let id = record.id;
        let (lowest, highest) = self.stretches.entry(since_ns).or_insert((id, id));
        (*lowest, *highest) = (id.min(*lowest), id.max(*highest));
        if self.stretches.len() > MAX_STRETCHES {
            self.stretches.pop_first();
        }
    }

    pub fn note_captured(&mut self, serial: u64, context: Context) {
        if serial != 0 && context.innermost().is_some() {
            self.captured.insert(serial, context);
            if self.captured.len() > MAX_CAPTURED {
                self.captured.pop_first();
            }
        }
    }

    /// Notes a launch in the window whose id is unknown.
    pub fn note_unreported(&mut self, time_ns: i64) {
        let first = self.first_unreported_ns.get_or_insert(time_ns);
        *first = time_ns.min(*first);
    }

    /// Whether the record's call has been dealt with.
    pub fn knows(&self, record: &Record) -> bool {
        if record.is_aside() {
            return self.asides.contains(&record.id);
        }
        let mut links = self.links_with(record.id);
        // The runtime's record spans its twin's.
        let may_reuse_id = record.class == CallClass::GraphLaunch && !record.is_driver;
        links.any(|it| !may_reuse_id || (record.start_ns..=record.end_ns).contains(&it.launched_ns))
    }

    /// Writes the work whose call is known, and gives up on what came before `cutoff_ns`.
    pub fn release(&mut self, cutoff_ns: i64, out: &mut Output<impl Sink>) {
        self.new_links.sort_unstable_by_key(|link| link.id);
        self.links.merge(&self.new_links, |link| link.id);
        self.new_links.clear();
        self.new_links.shrink_to(ROUND_EVENTS);
        self.arrivals.sort_unstable_by_key(Waiting::order);
        self.waiting.merge(&self.arrivals, Waiting::order);
        self.arrivals.clear();
        self.arrivals.shrink_to(ROUND_EVENTS);

        // One walk along both sorted queues. What stays is packed at the front.
        let (mut next_link, mut taken, mut kept) = (0, 0, 0);
        let mut graph_orphans = Vec::new();
        while let Some(&work) = self.waiting.get(taken) {
            next_link = self.seek(next_link, work.id);
            match self.link_of(&work, next_link, out.coverage) {
                Some(link) => {
                    if link.is_graph {
                        self.bare_graph_launches.remove(&link.launched_ns);
                    }
                    self.write(&work.task, Some(&link), out);
                }
                None if work.arrived_ns < cutoff_ns => match work.is_of_graph() {
                    true => graph_orphans.push(work),
                    false => self.write_orphan(&work, out),
                },
                None if next_link == self.links.len() => break,
                None => {
                    self.waiting[kept] = work;
                    kept += 1;
                }
            }
            taken += 1;
        }
        self.waiting.drain(kept..taken);
        // Only now is it known which launches have no work.
        (graph_orphans.iter()).for_each(|work| self.write_orphan(work, out));

        if let Some(last) = self.links.len().checked_sub(MAX_LINKS + 1) {
            self.highest_forgotten_id = self.highest_forgotten_id.max(Some(self.links[last].id));
            self.links.drain(..=last);
        }
    }

    /// Gives up on the work that is older than a call that has been forgotten.
    pub fn evict_forgotten(&mut self, out: &mut Output<impl Sink>) {
        let forgotten = |work: &Waiting| Some(work.id) <= self.highest_forgotten_id;
        let count = self.waiting.partition_point(forgotten);
        self.evict_down_to(self.waiting.len() - count, out);
    }

    /// Gives up on the oldest work.
    pub fn evict_down_to(&mut self, count: usize, out: &mut Output<impl Sink>) {
        while self.waiting.len() > count
            && let Some(work) = self.waiting.pop_front()
        {
            self.write_orphan(&work, out);
        }
    }

    /// The position of the first link with at least `id`, which is `from` or later.
    fn seek(&self, from: usize, id: i64) -> usize {
        let is_it = |&index: &usize| self.links.get(index).is_none_or(|link| link.id >= id);
        let near = (from..from + 8).find(is_it);
        near.unwrap_or_else(|| self.links.partition_point(|link| link.id < id))
    }

    /// The work's link, given the position of the first that may have its id.
    fn link_of(&self, work: &Waiting, first: usize, coverage: &Coverage) -> Option<Link> {
        let with_id = |index| self.links.get(index).filter(|link| link.id == work.id);
        let link = *with_id(first)?;
        if !work.is_of_graph() {
            return Some(link);
        }
        let &Execution {
            start_ns, end_ns, ..
        } = work.task.execution();
        let is_in_time = || {
            let is_across_restart = (coverage.live_since(Source::Cupti, link.launched_ns))
                .is_some_and(|since_ns| 0 < since_ns && since_ns < last_start(coverage, start_ns));
            !is_across_restart && link.launched_ns <= end_ns + MAX_GRAPH_EARLY_NS
        };
        let is_only_one = link.is_graph && with_id(first + 1).is_none();
        (is_only_one && (!is_interval(start_ns, end_ns) || is_in_time())).then_some(link)
    }

    /// Whether this is a graph's work that follows a launch which lacks its own, or has the id of
    /// a call that is kept.
    fn is_missed(&self, work: &Waiting, coverage: &Coverage) -> bool {
        let start_ns = work.task.execution().start_ns;
        let before = self.bare_graph_launches.range(..=start_ns).next_back();
        work.is_of_graph()
            && (before.is_some_and(|&it| it >= last_start(coverage, start_ns))
                || self.links_with(work.id).any(|link| link.call.is_some()))
    }

    fn links_with(&self, id: i64) -> impl Iterator<Item = &Link> {
        let first = self.links.partition_point(|link| link.id < id);
        self.links.range(first..).take_while(move |it| it.id == id)
    }

    fn write_orphan(&self, work: &Waiting, out: &mut Output<impl Sink>) {
        if self.is_missed(work, out.coverage) {
            return self.write(&work.task, None, out);
        }
        if out.selector.is_on() || out.coverage.intervals(Source::Cupti).len() > 1 {
            // Work from between the stretches was not asked for.
            let mut stretches = self.stretches.values().rev();
            let latest = stretches.find(|&&(lowest, _)| lowest <= work.id);
            if latest.is_some_and(|&(_, highest)| work.id <= highest) {
                self.write(&work.task, None, out);
            }
            return;
        }
        // At the window's edges CUPTI may report work without its call, which is no loss.
        let extent = out.coverage.extent(Source::Cupti);
        let start_ns = Some(work.task.execution().start_ns).filter(|&start_ns| start_ns > 0);
        let is_before = match self.first_call {
            Some((id, _)) if work.id > id => false,
            Some((_, time_ns)) if self.first_unreported_ns.is_none_or(|first| first > time_ns) => {
                true
            }
            _ => start_ns.is_some_and(|start_ns| start_ns < extent.start),
        };
        let is_after = Some(work.id) > self.last_call_id
            && start_ns.map_or(out.coverage.end_ns().is_some(), |start| start >= extent.end);
        if !is_before && !is_after {
            self.write(&work.task, None, out);
        }
    }

    fn write(&self, task: &Task, link: Option<&Link>, out: &mut Output<impl Sink>) {
        let execution = task.execution();
        let is_valid = is_interval(execution.start_ns, execution.end_ns)
            && execution.start_ns >= out.coverage.window.start - MAX_EARLY_NS;
        if let Some(link) = link {
            if is_valid {
                out.selector.note_work(link.launched_ns, execution.end_ns);
            }
            if link.call.is_none() {
                if let Task::Kernel(kernel, Origin::Collective) = task {
                    out.collectives.claim(kernel, link.launched_ns);
                }
                return;
            }
        }
        if !is_valid {
            return out.losses.add(Loss::InvalidDeviceTime, 1);
        }
        if let Some(&Link { launched_ns, .. }) = link
            && let Some(since_ns) = out.coverage.live_since(Source::Cupti, launched_ns)
        {
            out.selector.backlogs.note(since_ns, launched_ns, execution);
        }
        let by_call = link.map_or(Origin::None, |link| link.origin);
        let by_graph = graph_origin(execution);
        let captured = self.captured.get(&execution.node.captured).copied();
        let attribution = |by_name: Origin| Attribution {
            call: link.and_then(|link| link.call),
            op: link.and_then(|link| link.context.innermost()),
            graph_op: captured.and_then(Context::innermost),
            step: link.and_then(|link| link.has_step.then_some(link.step)),
            origin: by_call.min(by_graph).min(by_name),
        };
        let orphan = match *task {
            Task::Kernel(kernel, by_name) => {
                let attribution = attribution(by_name);
                if by_name == Origin::Collective {
                    let launched_ns = link.map(|it| it.launched_ns);
                    let rows = out.collectives.kernel(&kernel, launched_ns, attribution);
                    rows.into_iter().for_each(|row| out.sink.collective(row));
                }
                out.sink.kernel(KernelRow {
                    attribution,
                    kernel,
                    op_name: (captured.or(link.map(|link| link.context))).and_then(Context::name),
                    op_inferred: false,
                });
                Loss::KernelWithoutCall
            }
            Task::Copy(transfer) => {
                let attribution = attribution(Origin::None);
                out.sink.copy(CopyRow {
                    attribution,
                    transfer,
                });
                Loss::CopyWithoutCall
            }
        };
        out.losses.add(orphan, u64::from(link.is_none()));
    }
}

/// When CUPTI had last been started, as of `time_ns`, or zero.
fn last_start(coverage: &Coverage, time_ns: i64) -> i64 {
    let live = coverage.intervals(Source::Cupti);
    let begun = &live[..live.partition_point(|it| it.start <= time_ns)];
    begun.last().map_or(0, |it| it.start)
}
