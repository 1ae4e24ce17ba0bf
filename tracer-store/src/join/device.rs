//! Ties kernels and copies to their calls, by correlation id.

use std::collections::BTreeMap;

use super::meaning::{call_origin, graph_origin};
use super::pairing::Record;
use super::queue::{Queue, sort_key};
use super::spans::Context;
use super::{Output, ROUND_EVENTS, SECOND, is_interval};
use crate::Source;
use crate::event::{Execution, Kernel, Transfer};
use crate::losses;
use crate::rows::{Attribution, CopyRow, KernelRow, Origin, Serial, Sink};

/// How many calls are remembered for work that is still in the GPU's queue, or in CUPTI's.
const MAX_LINKS: usize = 250_000;
/// Device times are estimates, but never this far before the launch.
const MAX_EARLY_NS: i64 = 60 * SECOND;
const MAX_STRETCHES: usize = 4096;

/// What a call passes on to the work that it launched.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    id: i64,
    /// `None` for a call outside the window, whose work is left out.
    call: Option<Serial>,
    context: Context,
    launched_ns: i64,
    /// An `Option`, spelled out to fit the link in 40 bytes.
    step: u32,
    has_step: bool,
    origin: Origin,
}

impl Link {
    pub fn outside(record: &Record) -> Self {
        Self {
            id: record.id,
            call: None,
            context: Context::default(),
            launched_ns: record.start_ns,
            step: 0,
            has_step: false,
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
}

#[derive(Clone, Default)]
pub struct DeviceWork {
    highest_id: Option<i64>,
    calls: u64,
    /// By id.
    links: Queue<Link>,
    new_links: Vec<Link>,
    highest_forgotten_id: Option<i64>,
    /// By id, which is also the order that takes the least room on disk.
    waiting: Queue<Waiting>,
    arrivals: Vec<Waiting>,
    /// The lowest id in the window, with its call's time, and the highest.
    first_call: Option<(i64, i64)>,
    last_call_id: Option<i64>,
    first_unreported_ns: Option<i64>,
    /// The lowest and highest id of each stretch in which calls were reported and kept, by its start.
    stretches: BTreeMap<i64, (i64, i64)>,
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

    pub fn link(&mut self, link: Link) {
        self.new_links.push(link);
    }

    pub fn link_call(
        &mut self,
        record: &Record,
        call: Serial,
        context: Context,
        step: Option<u32>,
    ) {
        let this = (record.id, record.start_ns);
        self.first_call = Some(self.first_call.map_or(this, |first| first.min(this)));
        self.last_call_id = self.last_call_id.max(Some(record.id));
        let origin = call_origin(record.class, context.in_collective(), context.in_op());
        self.link(Link {
            id: record.id,
            call: Some(call),
            context,
            launched_ns: record.start_ns,
            step: step.unwrap_or(0),
            has_step: step.is_some(),
            origin,
        });
    }

    /// Notes a call in the stretch that began at `since_ns`.
    pub fn note_recorded(&mut self, since_ns: i64, id: i64) {
        let (lowest, highest) = self.stretches.entry(since_ns).or_insert((id, id));
        (*lowest, *highest) = (id.min(*lowest), id.max(*highest));
        if self.stretches.len() > MAX_STRETCHES {
            self.stretches.pop_first();
        }
    }

    /// Notes a launch in the window whose id is unknown.
    pub fn note_unreported(&mut self, time_ns: i64) {
        let first = self.first_unreported_ns.get_or_insert(time_ns);
        *first = time_ns.min(*first);
    }

    /// Whether the call with this id has been dealt with.
    pub fn knows(&self, id: i64) -> bool {
        self.links.binary_search_by_key(&id, |link| link.id).is_ok()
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
        while let Some(&work) = self.waiting.get(taken) {
            next_link = self.seek(next_link, work.id);
            match self.links.get(next_link) {
                Some(link) if link.id == work.id => write(&work.task, Some(link), out),
                _ if work.arrived_ns < cutoff_ns => self.write_orphan(&work, out),
                None => break,
                Some(_) => {
                    self.waiting[kept] = work;
                    kept += 1;
                }
            }
            taken += 1;
        }
        self.waiting.drain(kept..taken);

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

    fn write_orphan(&self, work: &Waiting, out: &mut Output<impl Sink>) {
        if out.selector.is_on() || out.coverage.intervals(Source::Cupti).len() > 1 {
            // Work from between the stretches was not asked for.
            let mut stretches = self.stretches.values().rev();
            let latest = stretches.find(|&&(lowest, _)| lowest <= work.id);
            if latest.is_some_and(|&(_, highest)| work.id <= highest) {
                write(&work.task, None, out);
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
            write(&work.task, None, out);
        }
    }
}

fn write(task: &Task, link: Option<&Link>, out: &mut Output<impl Sink>) {
    let execution = task.execution();
    let is_valid = is_interval(execution.start_ns, execution.end_ns)
        && execution.start_ns >= out.coverage.window.start - MAX_EARLY_NS;
    if let Some(link) = link {
        if is_valid {
            out.selector.note_work(link.launched_ns, execution.end_ns);
        }
        if link.call.is_none() {
            if matches!(task, Task::Kernel(_, Origin::Collective)) {
                out.collectives.claim(link.launched_ns);
            }
            return;
        }
    }
    if !is_valid {
        return out.losses.add(losses::INVALID_TIME, 1);
    }
    if let Some(&Link { launched_ns, .. }) = link
        && let Some(since_ns) = out.coverage.live_since(Source::Cupti, launched_ns)
    {
        out.selector.leads.note(since_ns, launched_ns, execution);
    }
    let by_call = link.map_or(Origin::None, |link| link.origin);
    let by_graph = graph_origin(execution);
    let attribution = |by_name: Origin| Attribution {
        call: link.and_then(|link| link.call),
        op: link.and_then(|link| link.context.innermost()),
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
                op_name: link
                    .filter(|_| out.selector.is_whole_steps())
                    .and_then(|link| link.context.name()),
                op_inferred: false,
            });
            losses::KERNEL_WITHOUT_CALL
        }
        Task::Copy(transfer) => {
            let attribution = attribution(Origin::None);
            out.sink.copy(CopyRow {
                attribution,
                transfer,
            });
            losses::COPY_WITHOUT_CALL
        }
    };
    out.losses.add(orphan, u64::from(link.is_none()));
}
