//! The sidecar's side of a capture: brings it in, gives it orders, and passes its records on.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tracer_process::job::Job;
use tracer_store::event::{ApiCall, CallClass, DeviceEvent, Kernel};
use tracer_store::losses::Loss;
use tracer_store::{Source, Tier};

use super::host::Host;
use super::liveness::Liveness;
use crate::options::Options;
use crate::sidecar::{Detail, Observed, Orders, Sidecar, State, Torch};
use crate::source_log::{Gpu, SourceLog};

/// How long the sidecar has to see a libtorch that is mapped. It waits for the loader's lock.
const TORCH_LIMIT: Duration = Duration::from_secs(30);
/// The same for a launched program that has not loaded the sidecar, and so hardly will.
const ABSENCE_LIMIT: Duration = Duration::from_millis(500);
pub const NOT_STARTED: &str =
    "the sidecar did not start: launch Python itself, or attach with --pid";
const LEFT_EARLY: &str = "the sidecar has left the job";
const CLOCK_JUMP_NS: u64 = 100_000;

enum Stage {
    /// There has been nothing to inject for.
    Outside(Detail),
    Injecting(JoinHandle<Result<Sidecar>>),
    Connected(Box<Sidecar>),
    Over,
}

pub struct Device {
    stage: Stage,
    orders: Orders,
    /// When CUPTI was last ordered on or off.
    switched_ns: i64,
    /// As of the last poll.
    state: State,
    /// Since when the sidecar has been behind its orders on PyTorch.
    awaited_since: Option<Instant>,
    /// Why the sidecar could not enter, until the job turns out to need it for CUDA.
    refusal: Option<String>,
    /// The same, for PyTorch.
    torch_refusal: Option<String>,
    events: Vec<DeviceEvent>,
    observed: Vec<Observed>,
    stopping: bool,
    liveness: Liveness,
    /// The ends of what the sidecar left open. If the job has died in those, they stay open.
    unclosed: Vec<Observed>,
    job_exits: bool,
    /// How far the wall clock had been stepped at the last look.
    jump_ns: i64,
    pub has_driver: bool,
    pub has_framework: bool,
    /// When CUPTI first began to record.
    pub first_live_ns: Option<i64>,
    pub launches: u64,
    /// How many spans the stubs have begun, and how many the callback has.
    pub span_counts: (u64, u64),
    /// When the host events had last all been read.
    observed_ns: i64,
}

impl Device {
    /// The sidecar is injected when it is needed, if it may be.
    pub fn for_running(options: &Options, has_probes: bool) -> Self {
        match options.inject {
            true => Self::at(
                Stage::Outside(options.detail(has_probes)),
                Orders::default(),
            ),
            false => Self::off(),
        }
    }

    pub fn launched(sidecar: Sidecar, orders: Orders) -> Self {
        Self::at(Stage::Connected(Box::new(sidecar)), orders)
    }

    pub fn off() -> Self {
        Self::at(Stage::Over, Orders::default())
    }

    fn at(stage: Stage, orders: Orders) -> Self {
        Self {
            stage,
            orders,
            switched_ns: 0,
            state: State::Waiting,
            awaited_since: None,
            refusal: None,
            torch_refusal: None,
            events: Vec::new(),
            observed: Vec::new(),
            stopping: false,
            liveness: Liveness::default(),
            unclosed: Vec::new(),
            job_exits: false,
            jump_ns: 0,
            has_driver: false,
            has_framework: false,
            first_live_ns: None,
            launches: 0,
            span_counts: (0, 0),
            observed_ns: 0,
        }
    }

    pub fn order(&mut self, orders: Orders, job: &Arc<Job>, now_ns: i64) {
        match &mut self.stage {
            _ if self.stopping => return,
            Stage::Outside(detail)
                if orders.device && self.has_driver || orders.steps && self.has_framework =>
            {
                let (job, detail) = (Arc::clone(job), std::mem::take(detail));
                let inject = move || Sidecar::inject_into(&job, orders, &detail);
                self.stage = Stage::Injecting(thread::spawn(inject));
            }
            Stage::Connected(sidecar) if orders != self.orders => sidecar.order(orders),
            _ => return,
        }
        if orders.ops && !self.orders.ops && self.has_framework {
            self.awaited_since = Some(Instant::now());
        }
        if orders.device != self.orders.device {
            self.switched_ns = now_ns;
        }
        self.orders = orders;
    }

    pub fn sample_shapes(&mut self, ops: u64) {
        if let Stage::Connected(sidecar) = &mut self.stage {
            sidecar.sample_shapes(ops);
        }
    }

    /// Whether something that was ordered is on its way, and worth waiting for.
    pub fn is_starting(&self) -> bool {
        match self.stage {
            Stage::Injecting(_) => true,
            Stage::Connected(_) => self.awaited_since.is_some() || self.is_cupti_starting(),
            Stage::Outside(_) | Stage::Over => false,
        }
    }

    /// Whether the sidecar has yet to do what it has been told of PyTorch.
    pub fn is_entering(&self) -> bool {
        matches!(self.stage, Stage::Connected(_)) && self.awaited_since.is_some()
    }

    /// Whether CUPTI is on its way for the first time.
    pub fn is_cupti_joining(&self) -> bool {
        self.first_live_ns.is_none() && self.is_cupti_starting()
    }

    fn is_cupti_starting(&self) -> bool {
        self.orders.device
            && match self.stage {
                Stage::Injecting(_) => self.has_driver,
                Stage::Connected(_) => matches!(self.state, State::Starting | State::Paused { .. }),
                Stage::Outside(_) | Stage::Over => false,
            }
    }

    /// Whether CUPTI is on, unless it is on its way in or out.
    pub fn is_on(&self) -> Option<bool> {
        match (&self.stage, &self.state) {
            (Stage::Outside(_) | Stage::Over, _) => Some(false),
            (Stage::Injecting(_), _) | (_, State::Starting) => None,
            (_, State::Live { .. }) => (self.orders.device && !self.stopping).then_some(true),
            (_, State::Paused { .. }) if self.orders.device => None,
            _ => Some(false),
        }
    }

    pub fn cupti_lingers(&self) -> bool {
        matches!(&self.stage, Stage::Connected(sidecar) if sidecar.cupti_lingers())
    }

    pub fn is_over(&self) -> bool {
        matches!(self.stage, Stage::Outside(_) | Stage::Over)
    }

    pub fn stop(&mut self) {
        self.stopping = true;
        if let Stage::Connected(sidecar) = &mut self.stage {
            sidecar.stop();
        }
    }

    /// Hands PyTorch over to the uprobes if the job runs on without the sidecar that served it.
    pub fn check_liveness(&mut self, job: &Job, log: &mut SourceLog, host: &mut Host) {
        let is_expected = host.follows_sidecar() && host.tier.is_some() && !self.stopping;
        // Without uprobes, the job's next program is worth waiting for.
        let can_act = host.has_probes() || self.is_over();
        if is_expected && can_act && !self.job_exits && self.liveness.has_ended(job) {
            if let Stage::Connected(sidecar) = &mut self.stage {
                sidecar.abandon_ops(log.clock.monotonic(self.observed_ns), &mut self.unclosed);
            }
            (self.unclosed.drain(..)).for_each(|it| host.router.observe(it, log));
            host.follow(Torch::Unavailable(LEFT_EARLY.into()), log);
        }
    }

    /// Passes on the host events up to `until_ns`, and the device's. Returns how far the former have
    /// come, and whether more records may be waiting.
    pub fn poll(&mut self, until_ns: i64, log: &mut SourceLog, host: &mut Host) -> (i64, bool) {
        self.finish_injection();
        if let Some(refusal) = self.torch_refusal.take_if(|_| self.has_framework) {
            host.follow(Torch::Unavailable(refusal), log);
        }
        if let Some(refusal) = self.refusal.take_if(|_| self.has_driver) {
            log.warn(Source::Cupti, &format!("no device activity: {refusal}"));
        }
        let Stage::Connected(sidecar) = &mut self.stage else {
            self.observed_ns = until_ns;
            return (until_ns, false);
        };
        if let Some(layout) = log.sites.take_news() {
            sidecar.set_python(layout);
        }
        // These are read first, so that empty rings afterwards are the end of the records.
        let (has_left, state, torch) = (sidecar.has_left(), sidecar.state(), sidecar.torch());
        let (until, names) = (log.clock.monotonic(until_ns), log.recorder.names());
        let (reached, is_behind) = sidecar.drain_ops(until, names, &mut self.observed);
        let reached_ns = until_ns - (until - reached);
        for warning in sidecar.take_warnings() {
            log.warn(Source::Ops, &warning);
        }
        host.interrupted_ns = sidecar.interrupted_ns();
        sidecar.drain(log.recorder.names(), &mut self.events);
        self.span_counts = sidecar.span_counts();
        for (loss, count) in sidecar.take_losses() {
            log.recorder.lost(loss, count);
        }
        let (dropped, malformed) = (sidecar.take_dropped(), sidecar.take_malformed());
        let (ring_full, overwritten) = match host.tier {
            Some(Tier::Observer) => (Loss::ObserverFull, Loss::ObserverMalformed),
            _ => (Loss::StubsFull, Loss::StubsMalformed),
        };
        log.recorder.lost(overwritten, malformed);

        for event in &self.events {
            if let DeviceEvent::Kernel(Kernel { execution, .. }) = event
                && log.gpus.iter().all(|it| it.device != execution.device)
                && let Some(uuid) = sidecar.uuid_of(execution.device)
            {
                let device = execution.device;
                log.gpus.push(Gpu { device, uuid });
            }
        }

        let paused_ns = sidecar.paused_ns();
        self.job_exits = sidecar.job_exits();
        let is_awaited = self.has_framework
            && host.follows_sidecar()
            && match torch {
                Torch::Awaited => self.orders.steps,
                Torch::Steps { .. } => self.orders.ops,
                Torch::Ops { .. } | Torch::Unavailable(_) => false,
            };
        self.awaited_since = is_awaited.then(|| self.awaited_since.unwrap_or_else(Instant::now));
        let limit = match sidecar.has_arrived() {
            true => TORCH_LIMIT,
            false => ABSENCE_LIMIT,
        };
        let is_overdue = self.awaited_since.is_some_and(|it| it.elapsed() > limit);
        let torch = match torch {
            Torch::Awaited if is_overdue && !self.stopping => {
                Torch::Unavailable(NOT_STARTED.into())
            }
            // Its last events are read first.
            Torch::Unavailable(_) if is_behind => Torch::Awaited,
            torch => torch,
        };
        if matches!(torch, Torch::Unavailable(_)) {
            sidecar.abandon_ops(until, &mut self.observed);
        } else if has_left && !is_behind {
            sidecar.flush_ops(&mut self.observed);
            sidecar.abandon_ops(until, &mut self.unclosed);
        }
        if host.follows_sidecar() {
            (self.observed.drain(..)).for_each(|it| host.router.observe(it, log));
        }
        self.observed.clear();
        host.follow(torch, log);
        if dropped > 0 {
            // Drops happen at the ring's far end, so any time since it was last empty.
            log.missed(&[Source::Ops], self.observed_ns..log.clock.now());
            log.recorder.lost(ring_full, dropped);
        }
        if !is_behind {
            self.observed_ns = until_ns;
        }
        self.follow(state, paused_ns, log, host);
        let more = is_behind || !self.events.is_empty();
        self.pass_on_events(log, host);
        if has_left && !more {
            self.stage = Stage::Over;
        }
        (reached_ns, more)
    }

    fn follow(&mut self, state: State, paused_ns: i64, log: &mut SourceLog, host: &Host) {
        // Without probes on them, calls are known through CUPTI alone.
        let both = [Source::Cupti, Source::CudaCalls];
        let sources = &both[..1 + usize::from(!host.probes_calls())];
        // A short pause can come and go between two looks.
        if matches!(self.state, State::Live { since_ns } if since_ns < paused_ns) {
            sources
                .iter()
                .for_each(|&source| log.ended(source, paused_ns));
        }
        let until_ns = match &state {
            // It says that it has paused only after its flush, when the steps have been judged.
            State::Live { .. } if !self.orders.device => Some(self.switched_ns),
            State::Live { since_ns } if *since_ns < paused_ns => None,
            State::Live { since_ns } => {
                self.first_live_ns.get_or_insert(*since_ns);
                sources
                    .iter()
                    .for_each(|&source| log.live(source, self.switched_ns.max(*since_ns)));
                None
            }
            _ if state == self.state => None,
            State::Paused { since_ns } => Some(*since_ns),
            State::Unavailable(note) | State::Left { note: Some(note) } => {
                log.warn(Source::Cupti, note);
                Some(log.clock.now())
            }
            State::Left { note: None } => Some(log.clock.now()),
            State::Waiting | State::Starting => None,
        };
        if let Some(until_ns) = until_ns {
            sources
                .iter()
                .for_each(|&source| log.ended(source, until_ns));
        }
        self.state = state;
    }

    fn pass_on_events(&mut self, log: &mut SourceLog, host: &mut Host) {
        if self.events.is_empty() {
            return;
        }
        let jump_ns = log.clock.wall_jump_ns();
        if jump_ns.abs_diff(self.jump_ns) > CLOCK_JUMP_NS {
            // Records that CUPTI held at that moment are shifted though they should not be.
            log.recorder.lost(Loss::ClockStepped, 1);
            self.jump_ns = jump_ns;
        }
        for event in self.events.drain(..) {
            let event = undo_jump(event, jump_ns);
            match &event {
                DeviceEvent::Api(
                    call @ ApiCall {
                        class: CallClass::Launch,
                        ..
                    },
                ) => host.launch_probes.saw_record(call),
                DeviceEvent::Kernel(_) | DeviceEvent::Copy(_) => self.launches += 1,
                _ => {}
            }
            host.router.device(event, &mut log.recorder);
        }
    }

    fn finish_injection(&mut self) {
        self.stage = match std::mem::replace(&mut self.stage, Stage::Over) {
            Stage::Injecting(injection) if injection.is_finished() => {
                match injection
                    .join()
                    .unwrap_or_else(|_| Err(anyhow!("the injector failed")))
                {
                    Ok(sidecar) => Stage::Connected(Box::new(sidecar)),
                    Err(error) => {
                        self.refusal = Some(format!("{error:#}"));
                        self.torch_refusal = Some(format!("{error:#}"));
                        Stage::Over
                    }
                }
            }
            stage => return self.stage = stage,
        };
        if self.stopping {
            self.stop();
        }
    }
}

impl Drop for Device {
    /// An injection in progress is seen through, so that the job is left as it was found.
    fn drop(&mut self) {
        if let Stage::Injecting(injection) = std::mem::replace(&mut self.stage, Stage::Over) {
            let _ = injection.join();
        }
    }
}

/// Moves a record from a wall clock that has been stepped back onto the trace's clock.
fn undo_jump(mut event: DeviceEvent, jump_ns: i64) -> DeviceEvent {
    let times = match &mut event {
        DeviceEvent::Api(call) => [&mut call.start_ns, &mut call.end_ns],
        DeviceEvent::Kernel(it) => [&mut it.execution.start_ns, &mut it.execution.end_ns],
        DeviceEvent::Copy(it) => [&mut it.execution.start_ns, &mut it.execution.end_ns],
        DeviceEvent::Captured(node) => {
            node.time_ns = node.time_ns.saturating_sub(jump_ns);
            return event;
        }
        DeviceEvent::Device(_) => return event,
    };
    for time in times.into_iter().filter(|time| **time != 0) {
        *time = time.saturating_sub(jump_ns);
    }
    event
}
