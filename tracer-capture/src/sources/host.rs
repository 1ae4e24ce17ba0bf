//! The host side of a capture. PyTorch is seen by the sidecar or else by uprobes, which also see
//! CUDA's calls, stalls and collectives.

use anyhow::{Context, Result};
use tracer_join::WatchedStep;
use tracer_process::job::{Job, LibraryKind};
use tracer_store::event::{CallClass, HostEvent};
use tracer_store::{Source, Tier};

use super::launch_probes::LaunchProbePolicy;
use super::libraries::Found;
use super::router::Router;
use crate::controller::{Mode, OpsProvider};
use crate::options::{Level, Options};
use crate::probes::plan::{Brief, Scope};
use crate::probes::{Probes, Wanted};
use crate::sidecar::{Orders, Torch};
use crate::source_log::SourceLog;

const SINGLE_LINKS: &str = "this kernel lacks working uprobe_multi links, so single links record \
    only the commonest operators and CUDA calls: Linux 6.10 or later records them all";
const NO_COLLECTOR: &str = "no garbage collections: this Python is stripped, and has no DTrace \
    markers that can be used. One from conda, pyenv or uv shows them";
/// A thread may be held up between stamping an event and placing it in its ring.
const LATENESS_NS: i64 = 20_000_000;

impl OpsProvider {
    pub fn choose(options: &Options, has_probes: bool) -> Self {
        match has_probes && (options.ebpf || !options.inject) {
            true => Self::Uprobes,
            false => Self::Sidecar,
        }
    }

    /// The sidecar's part in a mode.
    pub fn orders(self, mode: Mode, level: Level) -> Orders {
        let steps = self == Self::Sidecar;
        Orders {
            device: mode.device,
            steps,
            ops: steps && mode.ops && level != Level::Minimal,
        }
    }
}

pub struct Host {
    probes: Option<Probes>,
    pub provider: OpsProvider,
    /// Why the sidecar does not serve PyTorch, until the controller has heard of it.
    pub sidecar_failure: Option<String>,
    /// Once steps are seen.
    pub tier: Option<Tier>,
    /// Since when the sidecar lacks some operators or, negated, no longer. Zero if it never has.
    pub interrupted_ns: i64,
    level: Level,
    pub launch_probes: LaunchProbePolicy,
    pub router: Router,
    /// The sources whose libraries are probed.
    planned: Vec<Source>,
    /// The frameworks of the job that uprobes cannot see.
    unprobed: Vec<&'static str>,
    /// What is to be said if uprobes come to serve.
    caveats: Vec<String>,
    /// Since when operators have been recorded.
    ops_since_ns: Option<i64>,
    /// The same, but it outlasts the switch back off.
    last_switched_on_ns: i64,
    /// Whether the probes that go with operators are attached.
    is_probing: bool,
    watermark_ns: i64,
    has_python: bool,
}

impl Host {
    /// `probes` is an error where eBPF is not to be had. The sidecar then goes on alone.
    pub fn new(probes: Result<Probes>, options: &Options, log: &mut SourceLog) -> Self {
        let makes_rows = options.level != Level::Minimal;
        if let Err(error) = &probes
            && makes_rows
        {
            let message =
                format!("going without eBPF, so without probes on collectives ({error:#})");
            log.console.say(&message);
        }
        log.recorder.steps_from_spans(makes_rows);
        log.sites.step_on.clone_from(&options.step_on);
        let mut router = Router::new(options.step_on.as_deref(), makes_rows);
        if options.budget.is_some() {
            router.is_intermittent = true;
            log.recorder.only_marked_steps();
        }
        Self {
            provider: OpsProvider::choose(options, probes.is_ok()),
            probes: probes.ok(),
            tier: None,
            interrupted_ns: 0,
            level: options.level,
            sidecar_failure: None,
            launch_probes: LaunchProbePolicy::default(),
            router,
            planned: Vec::new(),
            unprobed: Vec::new(),
            caveats: Vec::new(),
            ops_since_ns: None,
            last_switched_on_ns: i64::MAX,
            is_probing: false,
            watermark_ns: 0,
            has_python: false,
        }
    }

    pub fn brief(&self) -> Option<Brief> {
        let scope = self.probes.as_ref()?.scope();
        let step_on = self.router.step_on_name().map(String::from);
        Some(Brief { scope, step_on })
    }

    pub fn has_probes(&self) -> bool {
        self.probes.is_some()
    }

    /// Whether uprobes see CUDA's calls. Otherwise those are known through CUPTI alone.
    pub fn probes_calls(&self) -> bool {
        self.has_probes() && self.level != Level::Minimal
    }

    /// Since when all the operators that can be recorded last have been.
    pub fn covered_from_ns(&self) -> i64 {
        match self.can_record_ops() {
            true => self.last_switched_on_ns,
            false => i64::MIN,
        }
    }

    pub fn is_whole(&self) -> bool {
        !self.can_record_ops() || self.is_on() == Some(true)
    }

    fn can_record_ops(&self) -> bool {
        self.level != Level::Minimal && self.provider != OpsProvider::Nobody
    }

    /// Whether operators are recorded, unless they or their probes are on the way in or out.
    pub fn is_on(&self) -> Option<bool> {
        let is_on = self.ops_since_ns.is_some();
        let is_closing = self.probes.as_ref().is_some_and(Probes::is_closing);
        (is_on || !is_closing).then_some(is_on)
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

    pub fn begin(&mut self, now_ns: i64) {
        self.router.begin(now_ns);
    }

    pub fn end(&mut self, now_ns: i64) {
        if let Some(window) = &mut self.router.window {
            window.end = now_ns;
        }
    }

    pub fn stop(&mut self) -> Result<()> {
        self.probes.as_mut().map_or(Ok(()), Probes::stop)
    }

    pub fn hand_over(&mut self, provider: OpsProvider, log: &mut SourceLog) {
        self.provider = provider;
        for name in self
            .unprobed
            .iter()
            .filter(|_| provider != OpsProvider::Sidecar)
        {
            let note = format!("only the sidecar sees {name}'s steps and operators, and it is off");
            log.warn(Source::Ops, &note);
        }
    }

    /// Takes a library in. One that cannot be probed costs only what it would have shown.
    pub fn adopt(&mut self, job: &Job, found: Found, log: &mut SourceLog) {
        let framework = found.kind.framework();
        self.unprobed
            .extend(framework.filter(|_| found.kind != LibraryKind::Torch));
        self.hand_over(self.provider, log);
        let (Some(probes), Some(planned)) = (&mut self.probes, found.planned) else {
            return;
        };
        let source = match found.kind {
            LibraryKind::CudaRuntime | LibraryKind::CudaDriver => Source::CudaCalls,
            LibraryKind::Python => Source::Gc,
            _ => Source::Ops,
        };
        self.has_python |= found.kind == LibraryKind::Python;
        let attached = planned.and_then(|(file, plan)| {
            let names = log.recorder.names();
            probes
                .attach(job, file, &plan, names)
                .context("the kernel refused")?;
            Ok(plan)
        });
        match attached {
            Ok(plan) => {
                if (found.kind.is_traceable() || source == Source::Gc) && !plan.functions.is_empty()
                {
                    self.planned.push(source);
                }
                plan.gaps.iter().for_each(|gap| log.warn(source, gap));
                self.caveats.extend(plan.gaps_without_stubs);
            }
            Err(_) if job.has_exited() => {}
            Err(error) => log.warn(
                source,
                &format!("{} is not probed: {error:#}", found.path.display()),
            ),
        }
    }

    /// Switches the probes of steps, operators and calls. Call this just after [`Self::advance`].
    pub fn arrange(&mut self, job: &Job, ops: bool, log: &mut SourceLog) {
        let Some(probes) = &mut self.probes else {
            return;
        };
        let (ops, torch) = (
            ops && self.level != Level::Minimal,
            self.provider == OpsProvider::Uprobes,
        );
        let has_torch = self.planned.contains(&Source::Ops);
        // In a job without PyTorch, its calls stand for its operators.
        let follows_probes = torch || !has_torch && self.tier.is_none();
        let is_ours =
            |&source: &Source| source == Source::CudaCalls || source == Source::Ops && torch;
        let sources = self.planned.iter().copied().filter(is_ours);
        if std::mem::replace(&mut self.is_probing, ops) && !ops {
            // The hits up to the window's end have been read, and what is open then stays open.
            let until_ns = match self.router.is_recording(log.clock.now()) {
                true => self.watermark_ns.max(probes.latest_ns()),
                false => log.clock.now(),
            };
            (sources.clone()).for_each(|source| log.ended(source, until_ns));
            probes.abandon_ops(until_ns, &mut log.recorder, |event| self.router.hold(event));
            self.ops_since_ns.take_if(|_| follows_probes);
        }
        let has_losses = log.recorder.progress().lost > 0;
        let wanted = Wanted {
            torch,
            ops,
            launches: self.launch_probes.needs_probes(log.clock.now(), has_losses),
        };
        if let Err(error) = probes.arrange(wanted, &log.clock)
            && !job.has_exited()
        {
            let note = format!("the kernel refused some probes: {error:#}");
            log.warn(Source::Ops, &note);
        }
        let now_ns = log.clock.now();
        probes.spare_children(job, now_ns);
        if torch && has_torch {
            self.tier = Some(Tier::Uprobes);
            log.recorder.served_by(Tier::Uprobes, now_ns);
            (self.caveats.drain(..)).for_each(|caveat| log.warn(Source::Ops, &caveat));
        }
        for source in sources.filter(|_| ops) {
            log.live(source, now_ns);
            if follows_probes {
                self.last_switched_on_ns = *self.ops_since_ns.get_or_insert(now_ns);
            }
            if torch && probes.scope() == Scope::Common {
                log.warn(source, SINGLE_LINKS);
            }
        }
    }

    /// Switches the probes of garbage collections and of `torch.save`.
    pub fn watch_stalls(&mut self, job: &Job, is_on: bool, log: &mut SourceLog) {
        let Some(probes) = &mut self.probes else {
            return;
        };
        let switched = probes.watch_stalls(is_on, &log.clock);
        let now_ns = log.clock.now();
        match switched {
            _ if !is_on || job.has_exited() => log.ended(Source::Gc, now_ns),
            Err(error) => {
                let note = format!("no garbage collections: the kernel refused: {error:#}");
                log.warn(Source::Gc, &note);
            }
            Ok(()) if self.planned.contains(&Source::Gc) => log.live(Source::Gc, now_ns),
            Ok(()) if self.has_python => log.warn(Source::Gc, NO_COLLECTOR),
            Ok(()) => {}
        }
    }

    pub fn watch_collectives(&mut self, job: &Job, is_on: bool, log: &mut SourceLog) {
        if let Some(probes) = &mut self.probes
            && let Err(error) = probes.watch_collectives(is_on, &log.clock)
            && !job.has_exited()
        {
            let note = format!("collectives are not probed: the kernel refused: {error:#}");
            log.warn(Source::Ops, &note);
        }
    }

    /// Call it when the hits up to the window's end have been read.
    pub fn close_collectives(&mut self, job: &Job, log: &mut SourceLog) {
        let now_ns = log.clock.now();
        let unfinished = self
            .probes
            .iter_mut()
            .flat_map(|it| it.unfinished_collectives(job, now_ns));
        unfinished.for_each(|call| log.recorder.collective(call));
    }

    pub fn follows_sidecar(&self) -> bool {
        self.provider == OpsProvider::Sidecar && self.sidecar_failure.is_none()
    }

    /// Follows what the sidecar says of itself.
    pub fn follow(&mut self, torch: Torch, log: &mut SourceLog) {
        let (tier, since_ns, has_ops) = match torch {
            _ if !self.follows_sidecar() => return,
            Torch::Awaited => return,
            Torch::Steps { tier, since_ns } => (tier, since_ns, false),
            Torch::Ops { tier, since_ns } => (tier, since_ns, true),
            Torch::Unavailable(reason) => {
                (self.ops_since_ns, self.sidecar_failure) = (None, Some(reason));
                return log.ended(Source::Ops, self.watermark_ns);
            }
        };
        // A short pause can come and go between two looks.
        if let Some(earlier_ns) = self.ops_since_ns.take_if(|it| !has_ops || *it != since_ns) {
            let until_ns = if has_ops { self.watermark_ns } else { since_ns };
            log.ended(Source::Ops, until_ns.max(earlier_ns));
        }
        if self.tier.replace(tier) != Some(tier) {
            log.recorder.served_by(tier, since_ns);
            self.router.shows_passes = tier == Tier::Stubs && self.level != Level::Full;
        }
        if has_ops {
            match self.interrupted_ns {
                from_ns @ 1.. => log.ended(Source::Ops, from_ns.max(since_ns)),
                negated => log.live(Source::Ops, since_ns.max(negated.saturating_neg())),
            }
            (self.ops_since_ns, self.last_switched_on_ns) = (Some(since_ns), since_ns);
        }
    }

    /// Reads the probes' hits. Returns how far it has come, and whether more are waiting.
    pub fn drain(&mut self, log: &mut SourceLog) -> Result<(i64, bool)> {
        let Some(probes) = &mut self.probes else {
            return Ok((log.clock.now(), false));
        };
        let drained = probes.drain(&log.clock, &mut log.recorder, |event| {
            if let HostEvent::Call {
                tid,
                time_ns,
                class: CallClass::Launch,
                ..
            } = event
            {
                self.launch_probes.saw_hit(tid, time_ns);
            }
            self.router.hold(event);
        })?;
        if let Some(gap) = drained.gap {
            let sources = [Source::CudaCalls, Source::Gc, Source::Ops];
            log.missed(
                &sources[..2 + usize::from(self.provider == OpsProvider::Uprobes)],
                gap,
            );
        }
        Ok((drained.reached_ns, drained.more))
    }

    /// Says that both the probes' and the sidecar's events have been read up to a time.
    pub fn advance(&mut self, reached_ns: i64, log: &mut SourceLog) -> Result<()> {
        self.router.release(reached_ns, &mut log.recorder);
        self.watermark_ns = self.watermark_ns.max(reached_ns - LATENESS_NS);
        self.router.watch.advance(self.watermark_ns);
        Ok(log.recorder.advance(self.watermark_ns)?)
    }

    /// No more events will come, so a step that waits for the next one to begin has ended.
    pub fn settle_steps(&mut self) {
        self.router
            .watch
            .advance(self.watermark_ns + 60_000_000_000);
    }

    pub fn take_steps(&mut self) -> Vec<WatchedStep> {
        self.router.watch.take_steps()
    }
}
