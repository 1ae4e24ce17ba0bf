//! One process's capture. It reads the sources, tells the [`Controller`] what they show, and
//! carries out its answer. It decides nothing itself.

mod coordination;
pub mod mailbox;
mod size_limit;
pub mod thread;
pub mod viewer;

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tracer_join::{Recorder, Selection, WatchedStep};
use tracer_process::job::{Invitation, Job, Library, LibraryKind};
use tracer_store::Source;
use tracer_store::coverage::{NO_CUDA, NO_GPU};
use tracer_store::lockstep::Track;
use tracer_store::writer::Attempt;

use self::mailbox::{Instructions, Mailbox, Stage};
use self::size_limit::SizeLimit;
use self::viewer::{Sight, Viewer};
use crate::console::Console;
use crate::controller::{
    Action, Controller, Ending, Mode, Observations, OpsProvider, Settings, Usage,
};
use crate::interrupt::{self, Interrupt};
use crate::monitors::Monitors;
use crate::options::{Level, Options};
use crate::probes::Probes;
use crate::source_log::SourceLog;
use crate::sources::device::{Device, NOT_STARTED};
use crate::sources::host::Host;
use crate::sources::libraries::{Found, Watcher};
use crate::sources::stuck::Stuck;
use crate::windows::Windows;

/// Hits do not wake the collector, as that would cost the job's threads; it looks this often.
const POLL: Duration = Duration::from_millis(10);
const SHOW_EVERY_NS: i64 = 1_000_000_000;
/// How long a collector that is behind goes on reading before it switches the sources off.
const CATCH_UP_NS: i64 = 10_000_000_000;

/// How a session begins.
pub enum Start {
    /// The process was at work before we came, so its untraced steps are timed first.
    Running,
    /// It has only just loaded libtorch or CUDA.
    Starting,
    /// We started it, with the sidecar and its hooks for NVTX.
    Launched(Box<Device>, Option<File>),
}

pub struct Session<'a> {
    job: Arc<Job>,
    options: &'a Options,
    controller: Controller<'a>,
    log: SourceLog,
    host: Host,
    device: Device,
    monitors: Monitors,
    stuck: Stuck,
    size_limit: SizeLimit,
    mailbox: Mailbox,
    /// Those that have been carried out.
    instructions: Instructions,
    /// The latest that the controller has asked for.
    mode: Mode,
    /// Those that the process had when we came, and what looks for more while it is recorded.
    libraries: Vec<Library>,
    watcher: Option<Watcher>,
    /// Those that the controller has yet to hear of.
    steps: Vec<WatchedStep>,
    last_step: Option<u32>,
    why_no_probes: Option<String>,
    was_running: bool,
    is_nvtx_injected: bool,
    has_begun: bool,
    /// Whether the process had exited when recording ended.
    ended_by_exit: bool,
    /// How often the user had asked for a window to be saved, at the last look.
    save_requests: u64,
}

impl<'a> Session<'a> {
    pub fn new(
        job: Arc<Job>,
        options: &'a Options,
        (recorder, console): (Recorder, Console),
        probes: Result<Probes>,
        start: Start,
        mailbox: Mailbox,
    ) -> Self {
        let mut log = SourceLog::new(configure(recorder, options), console);
        if !options.inject {
            let note = "--no-inject was given: leave it out to record kernels and copies";
            log.explain_absence(Source::Cupti, note);
        }
        let was_running = matches!(start, Start::Running);
        let (device, nvtx) = match start {
            Start::Launched(device, nvtx) => (*device, nvtx),
            _ => (Device::for_running(options, probes.is_ok()), None),
        };
        let why_no_probes = probes.as_ref().err().map(|error| format!("{error:#}"));
        let host = Host::new(probes, options, &mut log);
        let mut session = Self {
            controller: Controller::new(Settings {
                duration: options.duration,
                baseline: options.baseline,
                windows: options.windows.as_ref(),
                budget: options.budget.as_ref(),
                was_running,
                provider: host.provider,
                has_probes: host.has_probes(),
                needs_sidecar: options.needs_sidecar(),
            }),
            monitors: Monitors::new(&job, options),
            job,
            options,
            log,
            host,
            device,
            stuck: Stuck::default(),
            size_limit: SizeLimit::default(),
            mailbox,
            instructions: Instructions::default(),
            mode: Mode::OFF,
            libraries: Vec::new(),
            watcher: None,
            steps: Vec::new(),
            last_step: None,
            why_no_probes,
            was_running,
            is_nvtx_injected: false,
            has_begun: false,
            ended_by_exit: false,
            save_requests: interrupt::save_requests(),
        };
        // The sidecar's NVTX hooks are probed before a launched job has loaded them.
        if let Some(file) = nvtx {
            let (path, brief) = ("the sidecar".into(), session.host.brief());
            session.adopt(Found::in_file(
                LibraryKind::Nvtx,
                path,
                || Ok(file),
                brief.as_ref(),
            ));
            session.is_nvtx_injected = true;
        }
        session
    }

    /// Runs until the job has been left. A `viewer` is shown what would otherwise be stored.
    pub fn run(
        &mut self,
        interrupt: &Interrupt,
        mut viewer: Option<&mut dyn Viewer>,
    ) -> Result<Ending> {
        self.enter()?;
        let (mut is_behind, mut has_exited) = (false, false);
        let (mut goes_on, mut shown_ns) = (Ok(true), 0);
        loop {
            let is_full =
                self.watcher.is_some() && self.size_limit.is_reached(self.options, &mut self.log);
            let seen = Observations {
                is_interrupted: interrupt.is_raised()
                    || self.job.invitation.iter().any(Invitation::is_withdrawn),
                is_unwanted: interrupt.is_dismissed() || viewer.is_some(),
                must_end: self.instructions.must_end || is_full || !matches!(goes_on, Ok(true)),
                is_behind,
                has_exited,
                ..self.observe()
            };
            let now_ns = self.log.clock.now();
            for action in self.controller.tick(now_ns, &seen) {
                if let Some(ending) = self.carry_out(action, &mut viewer)? {
                    return goes_on.and(self.conclude(ending));
                }
            }
            self.switch_sources();
            match &mut viewer {
                _ if self.watcher.is_none() => {}
                Some(viewer) => goes_on = self.show(&mut **viewer, now_ns, &mut shown_ns),
                None if self.device.has_driver => {
                    let work = self.device.launches + self.last_step.map_or(0, u64::from);
                    self.stuck.watch(&self.job, work, now_ns);
                }
                None => {}
            }
            has_exited = (self.job).exits_within(if is_behind { Duration::ZERO } else { POLL });
            is_behind = self.poll()?;
        }
    }

    /// Stores the rest after [`Ending::Recorded`]. Returns the process's rank, if it is one, and
    /// the attempt of a process that takes its place.
    fn finish(mut self) -> Result<Option<(i32, Attempt)>> {
        self.host.settle_steps();
        self.collect_steps();
        let Some(rank) = self.settle_rank()? else {
            self.discard();
            return Ok(None);
        };
        let seen = self.observe();
        self.controller.tick(self.log.clock.now(), &seen);
        self.explain();
        let [ops, device] = [Source::Ops, Source::Cupti].map(|it| self.log.has_started(it));
        let (mut recorder, mut console) = (self.log.recorder, self.log.console);
        if self.ended_by_exit {
            let now_ns = self.log.clock.now();
            recorder.exited(self.log.exit.conclude(&self.job, now_ns), now_ns);
        }
        recorder.inflation(self.controller.inflation(ops, device));
        let (_, next) = recorder.finish_attempt(|news| console.say(&news))?;
        Ok(Some((rank, next)))
    }

    /// Removes what has been stored of the job.
    pub fn discard(self) {
        self.log.recorder.discard();
    }

    fn enter(&mut self) -> Result<()> {
        if self.was_running {
            self.log.console.status("attaching");
            let libraries = self.job.libraries()?;
            self.device.has_framework = libraries.iter().any(|it| it.kind.framework().is_some());
            // The sidecar enters while the probes are planned.
            self.switch_sources();
            for library in &libraries {
                self.adopt(Found::plan(library, self.host.brief().as_ref()));
            }
            self.libraries = libraries;
            self.prepare_sites();
        }
        self.host.start(&self.job)?;
        self.follow_instructions()
    }

    fn observe(&mut self) -> Observations {
        let (host, device) = (&mut self.host, &self.device);
        let ops = host.is_on().filter(|_| !device.is_entering());
        let actual = ops
            .zip(device.is_on())
            .map(|(ops, device)| Mode { ops, device });
        Observations {
            must_wait: self.instructions.must_wait,
            has_rank: self.instructions.place.is_some() || self.log.recorder.is_live(),
            may_be_launcher: self.instructions.may_be_launcher,
            is_stopped: self.controller.awaits_sidecar() && self.job.is_stopped(),
            steps: std::mem::take(&mut self.steps),
            step_shift: self.instructions.shift,
            usage: Usage {
                hits: host.hits(),
                stubbed: device.span_counts.0,
                observed: device.span_counts.1,
                launches: device.launches,
            },
            actual,
            is_whole: actual.is_some() && (host.is_whole() || !device.has_framework),
            covered_from_ns: host.covered_from_ns(),
            has_tier: host.tier.is_some(),
            has_had_source: self.log.has_any_source(),
            is_starting: device.is_starting(),
            is_sidecar_gone: device.is_over(),
            sidecar_failure: host.sidecar_failure.take(),
            cupti_is_on: device.is_on(),
            cupti_since_ns: device.first_live_ns,
            is_cupti_joining: device.is_cupti_joining(),
            cupti_lingers: device.cupti_lingers(),
            ..Observations::default()
        }
    }

    fn carry_out(
        &mut self,
        action: Action,
        viewer: &mut Option<&mut dyn Viewer>,
    ) -> Result<Option<Ending>> {
        match action {
            Action::Switch(mode) => self.mode = mode,
            Action::SampleShapes(ops) => self.device.sample_shapes(ops),
            Action::HandOver(provider) => self.host.hand_over(provider, &mut self.log),
            Action::Ready => self.mailbox.messages().stage = Stage::Ready,
            Action::Begin(begin_ns) => {
                self.begin(begin_ns);
                (viewer.iter()).for_each(|it| self.log.console.give_way(it.covers_messages()));
            }
            Action::Announce => {
                self.log.recorder.set_tentative(false);
                if viewer.is_none() && self.job.invitation.is_none() {
                    self.log
                        .console
                        .announce(self.job.pid(), &self.options.extent());
                }
            }
            Action::End(end_ns) => self.end(end_ns)?,
            Action::Leave => {
                viewer.iter_mut().for_each(|it| it.close());
                self.stop_watching();
                self.device.stop();
            }
            Action::Done(ending) => return Ok(Some(ending)),
            Action::Status(status) => self.log.console.status(status),
            Action::Progress(elapsed) => {
                (self.log.console).progress(elapsed, &self.log.recorder.progress())
            }
            Action::Say(message) => self.log.console.say(&message),
            Action::Warn(source, note) => self.log.warn(source, &note),
        }
        Ok(None)
    }

    fn begin(&mut self, begin_ns: i64) {
        // Nothing is read meanwhile, so the spans that open now reach the recorder.
        let lead_ns = (begin_ns - self.log.clock.now()).max(0);
        std::thread::sleep(Duration::from_nanos(lead_ns as u64));
        self.log.recorder.begin(begin_ns);
        self.host.begin(begin_ns);
        (self.has_begun, self.last_step) = (true, None);
        self.mailbox.messages().track = Track {
            since_ns: begin_ns,
            ..Track::default()
        };
        let (job, known) = (Arc::clone(&self.job), std::mem::take(&mut self.libraries));
        self.watcher = Some(Watcher::start(job, known, self.host.brief()));
        self.job.invitation.iter().for_each(Invitation::announce);
    }

    fn end(&mut self, end_ns: i64) -> Result<()> {
        self.ended_by_exit = self.job.has_exited();
        self.log.recorder.end(end_ns);
        self.host.end(end_ns);
        self.stop_watching();
        while self.drain()?.0 < end_ns && self.log.clock.now() - end_ns < CATCH_UP_NS {}
        self.host.close_collectives(&self.job, &mut self.log);
        for call in self.stuck.calls(&self.job, end_ns) {
            self.log.recorder.collective(call);
        }
        Ok(())
    }

    fn stop_watching(&mut self) {
        self.watcher = None;
        self.monitors.finish(&mut self.log);
    }

    /// Fails, with the reason, for a running process that was never recorded.
    fn conclude(&mut self, ending: Ending) -> Result<Ending> {
        let pid = self.job.pid();
        match ending {
            Ending::InterruptedEarly => {
                bail!("interrupted before recording began, so there is no trace")
            }
            Ending::NothingToRecord => {
                let reason = self.why_no_probes.as_deref();
                let reason = reason.unwrap_or("the warnings above say why");
                bail!("nothing can be recorded from process {pid}: {reason}");
            }
            Ending::Abandoned if self.job.has_exited() => {
                self.log.console.say(&format!("process {pid} has exited"));
            }
            _ => {}
        }
        self.host.stop().map(|()| ending)
    }

    fn explain(&mut self) {
        let step_on = self.host.router.step_on.as_ref();
        let (names, sites) = (self.log.recorder.names(), &self.log.sites);
        let unseen = step_on
            .and_then(|it| it.complaint(names, sites.functions(), self.options.budget.is_some()));
        for complaint in self.controller.complaints().into_iter().chain(unseen) {
            self.log.warn(Source::Ops, &complaint);
        }
        let no_ops = match self.options.level {
            Level::Minimal => "--level minimal records no operators",
            _ if self.host.provider == OpsProvider::Sidecar && self.device.has_framework => {
                NOT_STARTED
            }
            _ => "the job has not loaded libtorch, TensorFlow or JAX",
        };
        for (source, note) in [
            (Source::Ops, no_ops),
            (Source::CudaCalls, NO_CUDA),
            (Source::Cupti, NO_GPU),
        ] {
            self.log.explain_absence(source, note);
        }
    }

    /// Returns whether the viewer goes on.
    fn show(&mut self, viewer: &mut dyn Viewer, now_ns: i64, shown_ns: &mut i64) -> Result<bool> {
        if now_ns - *shown_ns >= SHOW_EVERY_NS {
            *shown_ns = now_ns;
            viewer.show(Sight {
                pid: self.job.pid(),
                command: self.job.command(),
                now_ns,
                glance: self.log.recorder.glance(),
                untraced_step_ns: self.controller.untraced_step_ns(),
            })?;
        }
        viewer.goes_on()
    }

    fn adopt(&mut self, found: Found) {
        self.device.has_driver |= found.kind == LibraryKind::CudaDriver;
        self.device.has_framework |= found.kind.framework().is_some();
        // NVTX's own library hands each range to the sidecar, which would show it a second time.
        if !(found.kind == LibraryKind::Nvtx && self.is_nvtx_injected) {
            self.host.adopt(&self.job, found, &mut self.log);
        }
    }

    /// To be repeated, since a library that is loaded later must follow the mode too.
    fn switch_sources(&mut self) {
        let (job, log, level) = (&self.job, &mut self.log, self.options.level);
        let orders = self.host.provider.orders(self.mode, level);
        self.device.order(orders, job, log.clock.now());
        self.host.arrange(job, self.mode.ops, log);
        // A launched job is worth watching once it has become what it was launched for.
        let is_watched = self.mode.ops && (self.device.has_framework || self.device.has_driver);
        if self.monitors.switch(is_watched, log) && level != Level::Minimal {
            self.host.watch_collectives(job, is_watched, log);
            if self.options.system {
                self.host.watch_stalls(job, is_watched, log);
            }
        }
    }

    /// Moves what has arrived into the trace. Returns whether more is waiting.
    fn poll(&mut self) -> Result<bool> {
        while let Some(found) = self.watcher.as_ref().and_then(Watcher::next) {
            self.adopt(found);
        }
        self.follow_instructions()?;
        self.prepare_sites();
        if self.job.invitation.iter().any(Invitation::is_job_waiting) {
            // That wait is not to pass for one of its own lines.
            self.monitors.finish(&mut self.log);
        }
        let (_, is_behind) = self.drain()?;
        (self.device).check_liveness(&self.job, &mut self.log, &mut self.host);
        self.collect_steps();
        let SourceLog {
            recorder,
            console,
            clock,
            exit,
            ..
        } = &mut self.log;
        exit.look(clock.now());
        let requests = interrupt::save_requests();
        if std::mem::replace(&mut self.save_requests, requests) != requests {
            recorder.save_now(requests, clock.now());
        }
        recorder.take_news().iter().for_each(|it| console.say(it));
        Ok(is_behind)
    }

    fn prepare_sites(&mut self) {
        if self.options.level != Level::Minimal
            && (self.device.has_framework || self.device.has_driver)
            && let Err(error) = self.log.sites.prepare(&self.job, self.log.clock.now())
            && self.device.has_framework
        {
            self.log
                .warn(Source::Ops, &format!("no layers and no lines: {error:#}"));
        }
    }

    /// Returns the time up to which host events have been read, and whether more are waiting.
    fn drain(&mut self) -> Result<(i64, bool)> {
        let (log, host) = (&mut self.log, &mut self.host);
        let (probed_ns, has_hits) = host.drain(log)?;
        let (reached_ns, has_records) = self.device.poll(probed_ns, log, host);
        log.active_ns = std::mem::take(&mut host.router.active_ns);
        self.monitors.poll(log);
        host.advance(reached_ns, log)?;
        Ok((reached_ns, has_hits || has_records))
    }
}

fn configure(mut recorder: Recorder, options: &Options) -> Recorder {
    recorder.set_tentative(true);
    match options.windows.clone() {
        Some(Windows::Steps(steps)) => {
            recorder.select(Selection::Steps(Box::new(move |step| steps.contains(step))));
            recorder.await_shift();
        }
        Some(Windows::Durations(ranges)) => recorder.select(Selection::Durations(ranges)),
        None if options.budget.is_some() => recorder.select(Selection::WholeSteps),
        None => {}
    }
    if let Some(name) = &options.step_on {
        recorder.step_on(name);
    }
    if let Some(duration) = options.keep {
        recorder.keep(duration, options.max_bytes);
        if options.saves {
            recorder.save_incidents();
        }
    }
    recorder
}
