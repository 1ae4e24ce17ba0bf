//! The host side of a capture: steps always, and operators through the probes or the observer.

use anyhow::{Context, Result};
use tracer_store::event::{BACKWARD, CallClass, Ending, HostEvent, SpanKind, SpanToken};
use tracer_store::rows::StepRow;
use tracer_store::{Source, StepWatch};

use super::ledger::Ledger;
use super::options::{Level, Options};
use super::relief::Relief;
use super::router::Router;
use super::watch::Found;
use crate::job::{Job, LibraryKind};
use crate::probes::plan::{Brief, Scope};
use crate::probes::{Probes, Wanted};
use crate::sidecar::{Observed, Observer};

const SINGLE_LINKS: &str = "this kernel lacks working uprobe_multi links, so single links record \
    only the commonest operators and CUDA calls: Linux 6.10 or later records them all";
const NO_COLLECTOR: &str = "no garbage collections: this Python is stripped, and has no DTrace \
    markers that can be used. One from conda, pyenv or uv shows them";
/// The observer's events are in its rings within this long.
const OBSERVER_LATENESS_NS: i64 = 20_000_000;

/// What records operators.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Recording {
    Nothing,
    Probes,
    Observer,
}

impl Recording {
    pub fn choose(options: &Options, has_probes: bool) -> Self {
        match options.level {
            Level::Minimal => Self::Nothing,
            _ if options.observes() || !has_probes => Self::Observer,
            _ => Self::Probes,
        }
    }
}

pub struct Host {
    probes: Option<Probes>,
    pub recording: Recording,
    pub relief: Relief,
    router: Router,
    step_on: Option<String>,
    /// The sources whose libraries are probed.
    planned: Vec<Source>,
    /// Since when operators have been recorded.
    pub ops_since_ns: Option<i64>,
    /// The same, but it outlasts the switch back off.
    pub last_switched_on_ns: i64,
    watermark_ns: i64,
    pub observed: u64,
    has_python: bool,
}

impl Host {
    /// `probes` is an error where eBPF is not to be had. The sidecar then goes on alone.
    pub fn new(probes: Result<Probes>, options: &Options, ledger: &mut Ledger) -> Self {
        let recording = Recording::choose(options, probes.is_ok());
        match (&probes, recording) {
            (Err(error), Recording::Nothing) => {
                ledger.warn(Source::Ops, &format!("no steps: {error:#}"))
            }
            (Err(error), _) if !options.observes() => {
                ledger
                    .console
                    .say(&format!("using the observer in place of eBPF ({error:#})"));
            }
            _ => {}
        }
        let probes = probes.ok();
        let as_steps = probes.is_some() && recording != Recording::Probes;
        ledger.recorder.steps_from_spans(!as_steps);
        let mut host = Self {
            probes,
            recording,
            relief: Relief::default(),
            router: Router {
                watch: StepWatch::new(options.step_on.as_deref()),
                window: None,
                as_rows: false,
                as_steps,
            },
            step_on: options.step_on.clone(),
            planned: Vec::new(),
            ops_since_ns: None,
            last_switched_on_ns: i64::MAX,
            watermark_ns: 0,
            observed: 0,
            has_python: false,
        };
        if recording == Recording::Probes {
            host.use_probes(ledger);
        }
        host
    }

    pub fn brief(&self) -> Option<Brief> {
        let (scope, step_on) = (self.probes.as_ref()?.scope(), self.step_on.clone());
        Some(Brief { scope, step_on })
    }

    /// Whether there is a step probe. Without one, steps show only while the observer is on.
    pub fn has_probes(&self) -> bool {
        self.probes.is_some()
    }

    pub fn sees_steps(&self) -> bool {
        self.planned.contains(&Source::Ops)
    }

    /// Whether operators are recorded, unless their probes are still on the way out.
    pub fn is_on(&self) -> Option<bool> {
        let is_on = self.ops_since_ns.is_some();
        (is_on || !self.probes.as_ref().is_some_and(Probes::is_closing)).then_some(is_on)
    }

    pub fn hits(&self) -> u64 {
        self.probes.as_ref().map_or(0, Probes::hits)
    }

    pub fn start(&mut self, job: &Job) -> Result<()> {
        match (&mut self.probes, job.namespace()) {
            (Some(probes), Ok(namespace)) => probes.start(namespace),
            (Some(_), Err(error)) if !job.has_exited() => Err(error),
            _ => Ok(()),
        }
    }

    /// Steps count from 0 again, as the trace's do.
    pub fn begin(&mut self, now_ns: i64) {
        self.router.watch = StepWatch::new(self.step_on.as_deref());
        self.router.window = Some(now_ns..i64::MAX);
    }

    pub fn end(&mut self, now_ns: i64) {
        if let Some(window) = &mut self.router.window {
            window.end = now_ns;
        }
    }

    pub fn stop(&mut self) -> Result<()> {
        self.probes.as_mut().map_or(Ok(()), Probes::stop)
    }

    /// Takes a library in. One that cannot be probed costs only what it would have shown.
    pub fn adopt(
        &mut self,
        job: &Job,
        Found {
            kind,
            path,
            planned,
        }: Found,
        ledger: &mut Ledger,
    ) {
        let (Some(probes), Some(planned)) = (&mut self.probes, planned) else {
            return;
        };
        let source = match kind {
            LibraryKind::CudaRuntime | LibraryKind::CudaDriver => Source::CudaCalls,
            LibraryKind::Python => Source::Gc,
            _ => Source::Ops,
        };
        self.has_python |= kind == LibraryKind::Python;
        let attached = planned.and_then(|(file, plan)| {
            let names = ledger.recorder.names();
            probes
                .attach(job, file, &plan, names)
                .context("the kernel refused")?;
            Ok(plan)
        });
        match attached {
            Ok(plan) => {
                if (kind.is_traceable() || source == Source::Gc) && !plan.functions.is_empty() {
                    self.planned.push(source);
                }
                plan.gaps.iter().for_each(|gap| ledger.warn(source, gap));
            }
            Err(_) if job.has_exited() => {}
            Err(error) => ledger.warn(
                source,
                &format!("{} is not probed: {error:#}", path.display()),
            ),
        }
    }

    /// Switches the probes of operators and calls. Call this just after [`Self::drain`].
    pub fn arrange(&mut self, job: &Job, ops: bool, used_only: bool, ledger: &mut Ledger) {
        let Some(probes) = self
            .probes
            .as_mut()
            .filter(|_| self.recording == Recording::Probes)
        else {
            return;
        };
        let sources = [Source::Ops, Source::CudaCalls];
        let is_over = !self.router.is_recording(ledger.clock.now());
        if !ops && self.ops_since_ns.take().is_some() {
            // The hits up to the window's end have been read, and what is open then stays open.
            let until_ns = if is_over {
                ledger.clock.now()
            } else {
                self.watermark_ns.max(probes.latest_ns())
            };
            sources
                .into_iter()
                .for_each(|source| ledger.ended(source, until_ns));
            probes.abandon_ops(until_ns, &mut ledger.recorder, |event, recorder| {
                self.router.probed(event, recorder)
            });
        }
        let has_losses = ledger.recorder.progress().lost > 0;
        let launches = self.relief.needs_probes(ledger.clock.now(), has_losses);
        if let Err(error) = probes.arrange(
            Wanted {
                ops,
                launches,
                used_only,
            },
            &ledger.clock,
        ) && !job.has_exited()
        {
            ledger.warn(
                Source::Ops,
                &format!("the kernel refused some probes: {error:#}"),
            );
        }
        if ops {
            let now_ns = ledger.clock.now();
            for &source in self.planned.iter().filter(|&&it| it != Source::Gc) {
                ledger.live(source, now_ns);
                self.last_switched_on_ns = *self.ops_since_ns.get_or_insert(now_ns);
            }
        }
    }

    /// Switches the probes of garbage collections and of `torch.save`.
    pub fn watch_stalls(&mut self, job: &Job, is_on: bool, ledger: &mut Ledger) {
        let Some(probes) = &mut self.probes else {
            return;
        };
        let switched = probes.watch_stalls(is_on, &ledger.clock);
        let now_ns = ledger.clock.now();
        match switched {
            _ if !is_on || job.has_exited() => ledger.ended(Source::Gc, now_ns),
            Err(error) => {
                let note = format!("no garbage collections: the kernel refused: {error:#}");
                ledger.warn(Source::Gc, &note);
            }
            Ok(()) if self.planned.contains(&Source::Gc) => ledger.live(Source::Gc, now_ns),
            Ok(()) if self.has_python => ledger.warn(Source::Gc, NO_COLLECTOR),
            Ok(()) => {}
        }
    }

    pub fn watch_collectives(&mut self, job: &Job, is_on: bool, ledger: &mut Ledger) {
        if let Some(probes) = &mut self.probes
            && let Err(error) = probes.watch_collectives(is_on, &ledger.clock)
            && !job.has_exited()
        {
            let note = format!("collectives are not probed: the kernel refused: {error:#}");
            ledger.warn(Source::Ops, &note);
        }
    }

    /// Call it when the hits up to the window's end have been read.
    pub fn close_collectives(&mut self, job: &Job, ledger: &mut Ledger) {
        let now_ns = ledger.clock.now();
        let unfinished = self
            .probes
            .iter_mut()
            .flat_map(|it| it.unfinished_collectives(job, now_ns));
        unfinished.for_each(|call| ledger.recorder.collective(call));
    }

    /// Follows what the observer says of itself.
    pub fn follow(&mut self, observer: Observer, ledger: &mut Ledger) {
        match observer {
            _ if self.recording != Recording::Observer => {}
            Observer::On { since_ns } => {
                ledger.live(Source::Ops, since_ns);
                self.last_switched_on_ns = *self.ops_since_ns.get_or_insert(since_ns);
            }
            Observer::Off { since_ns } => {
                if self.ops_since_ns.take().is_some() {
                    ledger.ended(Source::Ops, since_ns);
                }
            }
            Observer::Unavailable(reason) => {
                ledger.ended(Source::Ops, ledger.clock.now());
                self.ops_since_ns = None;
                if self.has_probes() {
                    let note = format!(
                        "{reason}; uprobes record the working operators instead, without shapes or memory"
                    );
                    ledger.warn(Source::Ops, &note);
                    self.use_probes(ledger);
                } else {
                    ledger.warn(Source::Ops, &format!("no operators or steps: {reason}"));
                    self.recording = Recording::Nothing;
                }
            }
        }
    }

    pub fn observe(&mut self, observed: Observed, ledger: &mut Ledger) {
        let (clock, recorder) = (&ledger.clock, &mut ledger.recorder);
        let shift = |time_ns: i64| clock.since_epoch(time_ns as u64);
        match observed {
            Observed::Event(mut event) => {
                self.observed += 1;
                *event.time_ns_mut() = shift(event.time_ns());
                let is_wanted = match self.probes {
                    Some(_) => self.router.is_recording(event.time_ns()),
                    None => self.router.watch(event, recorder),
                };
                if is_wanted {
                    recorder.host(event);
                }
            }
            Observed::Inputs { tid, token, inputs } => recorder.inputs(tid, token, &inputs),
            Observed::Allocation(mut allocation) => {
                allocation.time_ns = shift(allocation.time_ns);
                if self.router.is_recording(allocation.time_ns) {
                    recorder.allocation(allocation);
                }
            }
            Observed::Pass { tid, time_ns } if self.probes.is_none() => {
                let (time_ns, token) = (shift(time_ns), SpanToken(u64::MAX));
                let (kind, name) = (SpanKind::Autograd, recorder.names().intern(BACKWARD));
                let ending = Ending::Returned;
                for event in [
                    HostEvent::Open {
                        tid,
                        time_ns,
                        token,
                        kind,
                        name,
                    },
                    HostEvent::Close {
                        tid,
                        time_ns: time_ns + 1,
                        token,
                        ending,
                    },
                ] {
                    if self.router.watch(event, recorder) {
                        recorder.step_event(event);
                    }
                }
            }
            Observed::Pass { .. } => {}
        }
    }

    /// Reads the probes' hits, and tells whether more are waiting. `observed_ns` is when the
    /// observer's rings were last found empty.
    pub fn drain(&mut self, observed_ns: i64, ledger: &mut Ledger) -> Result<bool> {
        let (mut watermark_ns, mut more) = (observed_ns - OBSERVER_LATENESS_NS, false);
        if let Some(probes) = &mut self.probes {
            let drained =
                probes.drain(&ledger.clock, &mut ledger.recorder, |event, recorder| {
                    if let HostEvent::Call {
                        tid,
                        time_ns,
                        class: CallClass::Launch,
                        ..
                    } = event
                    {
                        self.relief.saw_hit(tid, time_ns);
                    }
                    self.router.probed(event, recorder);
                })?;
            (watermark_ns, more) = (watermark_ns.min(drained.watermark_ns), drained.more);
            if let Some(gap) = drained.gap.filter(|_| self.router.as_rows) {
                ledger.missed(&[Source::Ops, Source::CudaCalls, Source::Gc], gap);
            }
        }
        self.watermark_ns = self.watermark_ns.max(watermark_ns);
        self.router.watch.advance(self.watermark_ns);
        ledger.recorder.advance(self.watermark_ns)?;
        Ok(more)
    }

    /// Reads hits until all those before a time have been.
    pub fn drain_to(&mut self, time_ns: i64, observed_ns: i64, ledger: &mut Ledger) -> Result<()> {
        while self.drain(observed_ns, ledger)?
            && self
                .probes
                .as_ref()
                .is_some_and(|it| it.latest_ns() < time_ns)
        {}
        Ok(())
    }

    /// No more events will come, so a step that waits for the next one to begin has ended.
    pub fn settle_steps(&mut self) {
        self.router
            .watch
            .advance(self.watermark_ns + 60_000_000_000);
    }

    pub fn take_steps(&mut self) -> Vec<StepRow> {
        self.router.watch.take_steps()
    }

    fn use_probes(&mut self, ledger: &mut Ledger) {
        (self.recording, self.router.as_rows) = (Recording::Probes, true);
        if self.brief().is_some_and(|it| it.scope == Scope::Common) {
            ledger.warn(Source::Ops, SINGLE_LINKS);
            ledger.warn(Source::CudaCalls, SINGLE_LINKS);
        }
    }
}
