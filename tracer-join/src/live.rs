//! The last few seconds of a capture, held in memory and summed up on demand.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;
use tracer_store::Source;
use tracer_store::collectives::Backend;
use tracer_store::coverage::Coverage;
use tracer_store::event::{Device, Execution, NameId, SpanKind, Tid};
use tracer_store::names::Names;
use tracer_store::rows::{
    CallRow, CollectiveRow, CopyRow, KernelRow, MemoryRow, OpRow, Serial, Sink, StepPhase, StepRow,
    SystemRow,
};
use tracer_store::sites::Site;
use tracer_store::system::{Counter, SystemEvent};
use tracer_store::writer::Progress;

use crate::idle::{self, Cause, Gaps, Host, HostLog, Launch, PauseLog, Pauses, Request};
use crate::intervals::{Span, Union, length_within};

const WINDOW_NS: i64 = 3_000_000_000;
/// Rows of a time have come this long after it: a thread's state takes a second, and so may CUPTI.
const LAG_NS: i64 = 1_300_000_000;
/// A device whose work has not been reported for this long is taken to have none.
const SILENCE_NS: i64 = 3_000_000_000;
/// Of each kind. Beyond it the window gets shorter.
const MAX_ROWS: usize = 1 << 20;

/// What a job did in a short window.
#[derive(Clone, Debug, Default)]
pub struct Glance {
    pub window: Span,
    /// The mean of the steps that ended in it, or else the last step.
    pub step_ns: Option<f64>,
    /// Set if the steps are a server's requests.
    pub requests: Option<Requests>,
    /// From the end of the last step to the end of the window.
    pub since_step_ns: Option<i64>,
    /// How long ago the window ended.
    pub age_ns: i64,
    pub steps: u64,
    /// Of the devices that have run anything. `None` for the host of a job that has used none.
    pub places: BTreeMap<Option<u32>, Place>,
    /// The most time first.
    pub kernels: Vec<KernelTotal>,
    pub lost: u64,
    /// What is missing, and why.
    pub notes: Vec<String>,
    /// The mean of each counter, by device and name.
    pub counters: BTreeMap<(Option<u32>, &'static str), f64>,
}

/// Those that ended in the window.
#[derive(Clone, Debug, Default)]
pub struct Requests {
    /// For each phase that has any, how many and their total time.
    pub phases: Vec<(Option<StepPhase>, u64, i64)>,
    /// Whether the window ends in one.
    pub is_busy: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Place {
    pub name: Option<String>,
    pub watched_ns: i64,
    /// A device's idle time, or all of a host's.
    pub causes: BTreeMap<Cause, i64>,
}

#[derive(Clone, Debug)]
pub struct KernelTotal {
    pub name: String,
    pub calls: u64,
    pub total_ns: i64,
}

struct Work {
    execution: Execution,
    call: Option<Serial>,
    step: Option<u32>,
    /// Of a kernel.
    name: Option<NameId>,
    blocks: Option<bool>,
}

#[derive(Default)]
pub(crate) struct Live {
    pub names: Names,
    pub progress: Progress,
    spans: VecDeque<(Tid, SpanKind, NameId, Span)>,
    calls: VecDeque<CallRow>,
    work: VecDeque<Work>,
    system: VecDeque<SystemEvent>,
    steps: VecDeque<StepRow>,
    exchanges: VecDeque<Span>,
    device_names: FxHashMap<u32, String>,
    used_devices: Vec<u32>,
    latest_work_ns: i64,
    /// When the latest operator of any step began.
    latest_in_step_ns: i64,
    polls: bool,
    /// Rows before this have been dropped.
    kept_from_ns: i64,
}

impl Live {
    pub fn device(&mut self, device: Device) {
        self.device_names.insert(device.id, device.name);
    }

    pub fn site(&mut self, site: &Site) {
        self.polls |= site.stack.as_deref().is_some_and(idle::polls);
    }

    /// `None` until there is something to show. Nothing before `settled_ns` is still held back.
    pub fn glance(&mut self, coverage: &Coverage, now_ns: i64, settled_ns: i64) -> Option<Glance> {
        let mut end_ns = settled_ns.min(now_ns - LAG_NS);
        if now_ns - self.latest_work_ns < LAG_NS + SILENCE_NS {
            end_ns = end_ns.min(self.latest_work_ns);
        }
        self.forget_before(end_ns - WINDOW_NS);
        let window = self.kept_from_ns.max(coverage.start_ns()?)..end_ns;
        if window.is_empty() {
            return None;
        }
        let mut notes: Vec<_> = coverage.rows().into_iter().flat_map(|it| it.note).collect();
        notes.sort();
        notes.dedup();
        let requests = self.requests();
        Some(Glance {
            requests: self.served(&requests, &window),
            step_ns: self.step_ns(&window),
            since_step_ns: (self.steps.back()).map(|it| window.end - it.start_ns - it.dur_ns),
            age_ns: now_ns - window.end,
            steps: self.progress.steps,
            places: self.places(coverage, &window, &self.pauses(requests, coverage, &window)),
            kernels: self.kernels(&window),
            counters: self.counters(&window),
            lost: self.progress.lost,
            notes,
            window,
        })
    }

    fn forget_before(&mut self, time_ns: i64) {
        let mut from_ns = self.kept_from_ns.max(time_ns);
        trim(&mut self.spans, &mut from_ns, |it| it.3.end);
        // The last work stays, to tell which thread a job that has stalled launches from.
        let last = self.work.pop_back();
        trim(&mut self.work, &mut from_ns, |it| it.execution.end_ns);
        self.work.extend(last);
        trim(&mut self.exchanges, &mut from_ns, |it| it.end);
        trim(&mut self.system, &mut from_ns, SystemEvent::end_ns);
        // Work may run long after its call.
        let oldest_call = self.work.iter().filter_map(|it| it.call).min();
        let is_needed = |it: &CallRow| {
            it.start_ns + it.dur_ns.unwrap_or(0) >= from_ns
                || oldest_call.is_some_and(|oldest| it.serial >= oldest)
        };
        while self.calls.len() > MAX_ROWS || self.calls.front().is_some_and(|it| !is_needed(it)) {
            self.calls.pop_front();
        }
        let is_over = |it: &StepRow| it.start_ns + it.tid.map_or(0, |_| it.dur_ns) < from_ns;
        while self.steps.get(1).is_some_and(is_over) {
            self.steps.pop_front();
        }
        self.kept_from_ns = from_ns;
    }

    fn step_ns(&self, window: &Span) -> Option<f64> {
        let ended = (self.steps.iter()).filter(|it| window.contains(&(it.start_ns + it.dur_ns)));
        let (count, total_ns) = ended.fold((0, 0), |(count, ns), it| (count + 1, ns + it.dur_ns));
        match count {
            0 => self.steps.back().map(|it| it.dur_ns as f64),
            _ => Some(total_ns as f64 / f64::from(count)),
        }
    }

    /// Each until its last work on the device has ended.
    fn requests(&self) -> Vec<Request> {
        let mut done = FxHashMap::<_, i64>::default();
        for it in &self.work {
            let ns = done.entry(it.step).or_default();
            *ns = it.execution.end_ns.max(*ns);
        }
        let mut threads = FxHashMap::<_, i64>::default();
        let requests = self.steps.iter().filter_map(|it| {
            let free_ns = threads.entry(it.tid?).or_default();
            let end_ns = done.get(&Some(it.step)).copied().unwrap_or(0);
            let end_ns = end_ns.max(it.start_ns + it.dur_ns);
            let start_ns = it.start_ns.max(std::mem::replace(free_ns, end_ns));
            Some(Request {
                step: it.step.into(),
                tid: it.tid?.0.into(),
                phase: it.phase,
                times: start_ns.min(end_ns)..end_ns,
            })
        });
        requests.collect()
    }

    /// Whether a request has begun after the last of `requests`.
    fn is_busy(&self, requests: &[Request]) -> bool {
        requests
            .iter()
            .all(|it| it.times.end < self.latest_in_step_ns)
    }

    fn served(&self, requests: &[Request], window: &Span) -> Option<Requests> {
        use StepPhase::*;
        let phases = [Some(Prefill), Some(Mixed), Some(Decode), None].map(|phase| {
            let own = requests.iter().filter(|it| it.phase == phase);
            let ended = own.filter(|it| window.contains(&it.times.end));
            let total_ns = ended.clone().map(|it| it.times.end - it.times.start).sum();
            (phase, ended.count() as u64, total_ns)
        });
        (!requests.is_empty()).then(|| Requests {
            phases: phases.into_iter().filter(|it| it.1 > 0).collect(),
            is_busy: self.is_busy(requests),
        })
    }

    fn pauses(&self, mut requests: Vec<Request>, coverage: &Coverage, window: &Span) -> Pauses {
        let Some(last) = requests.last() else {
            return Pauses::default();
        };
        // The pause in which the window ends has no step to end it yet.
        if !self.is_busy(&requests) {
            requests.push(Request {
                times: window.end..window.end,
                phase: None,
                ..last.clone()
            });
        }
        let ever = 0..i64::MAX;
        let mut log = PauseLog::new(&requests, &[ever], self.polls);
        for (tid, kind, name, times) in &self.spans {
            log.span(tid.0.into(), *kind, self.names.get(*name), times.clone());
        }
        for it in &self.calls {
            log.work(
                it.tid.0.into(),
                it.start_ns..it.start_ns + it.dur_ns.unwrap_or(0),
            );
        }
        for event in &self.system {
            match event {
                SystemEvent::State(it) => {
                    log.state(it.thread.tid.0.into(), it.state, it.times.clone())
                }
                SystemEvent::Stall(it) => log.work(it.thread.tid.0.into(), it.times.clone()),
                SystemEvent::Stay(_) | SystemEvent::Sample(_) | SystemEvent::Counter(_) => {}
            }
        }
        log.finish(coverage.intervals(Source::ThreadStates))
    }

    fn places(
        &self,
        coverage: &Coverage,
        window: &Span,
        pauses: &Pauses,
    ) -> BTreeMap<Option<u32>, Place> {
        let (host, launches) = self.host(coverage);
        let mut places = BTreeMap::new();
        let mut work: Vec<_> = self.work.iter().collect();
        work.sort_by_key(|it| it.execution.start_ns);
        let mut watched = Union::default();
        for live in coverage.watched(Source::Cupti) {
            watched.add(live.start.max(window.start)..live.end.min(window.end));
        }
        let watched = watched.finish();
        for &device in &self.used_devices {
            let mut causes = BTreeMap::new();
            let out = &mut |span: Span, cause: Cause| tally(&mut causes, pauses, span, cause);
            let mut gaps = Gaps::new(&host, &watched, window.start);
            for it in work.iter().filter(|it| it.execution.device == device) {
                let launch = it.call.and_then(|call| launches.get(&call).copied());
                gaps.work(&(it.execution.start_ns..it.execution.end_ns), launch, out);
            }
            gaps.finish(window.end, out);
            let place = Place {
                name: self.device_names.get(&device).cloned(),
                watched_ns: length_within(window, &watched),
                causes,
            };
            places.insert(Some(device), place);
        }
        if let Some(thread) = host
            .main_thread()
            .filter(|_| coverage.intervals(Source::Cupti).is_empty())
        {
            let place = places.entry(None).or_insert_with(Place::default);
            place.watched_ns = window.end - window.start;
            host.split(thread, window.clone(), &mut |span, cause| {
                tally(&mut place.causes, pauses, span, cause);
            });
        }
        places
    }

    fn host(&self, coverage: &Coverage) -> (Host, FxHashMap<Serial, Launch>) {
        let mut log = HostLog::default();
        for (tid, kind, name, times) in &self.spans {
            log.span(tid.0.into(), *kind, self.names.get(*name), times.clone());
        }
        self.exchanges
            .iter()
            .for_each(|it| log.exchange(it.clone()));
        let copies = self.work.iter().filter_map(|it| it.call.zip(it.blocks));
        let copies: FxHashMap<_, _> = copies.collect();
        let launches = self.calls.iter().map(|call| {
            let (name, start_ns) = (self.names.get(call.name), call.start_ns);
            let blocks = idle::call_blocks(call.class, name, || copies.get(&call.serial).copied());
            let times = start_ns..start_ns + call.dur_ns.unwrap_or(0);
            let thread = log.call(call.tid.0.into(), call.class, blocks, times);
            (call.serial, Launch { thread, start_ns })
        });
        let launches = launches.collect();
        for event in &self.system {
            match event {
                SystemEvent::State(it) => {
                    log.state(it.thread.tid.0.into(), it.state, it.times.clone())
                }
                SystemEvent::Stall(it) => {
                    log.stall(it.thread.tid.0.into(), it.cause, it.times.clone())
                }
                SystemEvent::Stay(_) | SystemEvent::Sample(_) | SystemEvent::Counter(_) => {}
            }
        }
        let ops_recorded = coverage.intervals(Source::Ops).iter().cloned();
        (log.finish(ops_recorded), launches)
    }

    fn kernels(&self, window: &Span) -> Vec<KernelTotal> {
        let mut totals = FxHashMap::<NameId, (u64, i64)>::default();
        for Work {
            execution, name, ..
        } in &self.work
        {
            let ns = execution.end_ns.min(window.end) - execution.start_ns.max(window.start);
            if let Some(name) = name.filter(|_| ns > 0) {
                let (calls, total_ns) = totals.entry(name).or_default();
                (*calls, *total_ns) = (*calls + 1, *total_ns + ns);
            }
        }
        let totals = totals
            .into_iter()
            .map(|(name, (calls, total_ns))| KernelTotal {
                name: self.names.get(name).to_owned(),
                calls,
                total_ns,
            });
        let mut totals: Vec<_> = totals.collect();
        totals.sort_by(|a, b| (Reverse(a.total_ns), &a.name).cmp(&(Reverse(b.total_ns), &b.name)));
        totals
    }

    fn counters(&self, window: &Span) -> BTreeMap<(Option<u32>, &'static str), f64> {
        let mut sums = BTreeMap::<_, (f64, f64)>::new();
        for event in &self.system {
            if let &SystemEvent::Counter(Counter {
                name,
                device,
                time_ns,
                value,
            }) = event
                && window.contains(&time_ns)
            {
                let (count, sum) = sums.entry((device, name)).or_default();
                (*count, *sum) = (*count + 1.0, *sum + value);
            }
        }
        let means = sums
            .into_iter()
            .map(|(key, (count, sum))| (key, sum / count));
        means.collect()
    }

    fn add_work(&mut self, work: Work) {
        let Execution { device, end_ns, .. } = work.execution;
        if !self.used_devices.contains(&device) {
            self.used_devices.push(device);
        }
        self.latest_work_ns = self.latest_work_ns.max(end_ns);
        self.work.push_back(work);
    }
}

fn tally(causes: &mut BTreeMap<Cause, i64>, pauses: &Pauses, span: Span, cause: Cause) {
    pauses.split(span, cause, &mut |span, cause| {
        *causes.entry(cause).or_default() += span.end - span.start;
    });
}

/// Drops the first rows that ended before `from_ns`, which moves on if there are still too many.
fn trim<T>(rows: &mut VecDeque<T>, from_ns: &mut i64, end_ns: impl Fn(&T) -> i64) {
    while let Some(end_ns) = rows.front().map(&end_ns)
        && (end_ns < *from_ns || rows.len() > MAX_ROWS)
    {
        *from_ns = end_ns.max(*from_ns);
        rows.pop_front();
    }
}

impl Sink for Live {
    fn op(&mut self, row: OpRow) {
        self.progress.ops += 1;
        if row.step.is_some() {
            self.latest_in_step_ns = self.latest_in_step_ns.max(row.start_ns);
        }
        let times = row.start_ns..row.start_ns + row.dur_ns.unwrap_or(0);
        self.spans.push_back((row.tid, row.kind, row.name, times));
    }

    fn call(&mut self, row: CallRow) {
        self.progress.calls += 1;
        self.calls.push_back(row);
    }

    fn kernel(&mut self, row: KernelRow) {
        self.progress.kernels += 1;
        self.add_work(Work {
            execution: row.kernel.execution,
            call: row.attribution.call,
            step: row.attribution.step,
            name: Some(row.kernel.name),
            blocks: None,
        });
    }

    fn copy(&mut self, row: CopyRow) {
        self.add_work(Work {
            execution: row.transfer.execution,
            call: row.attribution.call,
            step: row.attribution.step,
            name: None,
            blocks: idle::copy_blocks(row.transfer.kind, row.transfer.pageable),
        });
    }

    fn step(&mut self, row: StepRow) {
        self.progress.steps += 1;
        self.steps.push_back(row);
    }

    fn memory(&mut self, _: MemoryRow) {}

    fn collective(&mut self, row: CollectiveRow) {
        let dur_ns = row.dur_ns.filter(|_| row.backend == Backend::Gloo);
        self.exchanges
            .extend(dur_ns.map(|ns| row.start_ns..row.start_ns + ns));
    }

    fn system(&mut self, row: SystemRow) {
        self.system.push_back(row.event);
    }
}
