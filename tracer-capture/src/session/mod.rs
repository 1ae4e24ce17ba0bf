//! One capture, from timing the untraced job to the finished trace.

mod coordination;
mod ending;
pub mod mailbox;
mod size_limit;
pub mod thread;
pub mod viewer;

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracer_join::Selection;
use tracer_process::job::{Job, Library, LibraryKind};
use tracer_store::Source;
use tracer_store::lockstep::Track;

use self::mailbox::{Instructions, Mailbox};
use self::size_limit::SizeLimit;
use self::viewer::{Sight, Viewer};
use crate::controller::stopwatch::{LEAST_STEPS, Stopwatch};
use crate::controller::{Meter, Mode, Pace, Plan, Status, Timetable, Usage};
use crate::interrupt::Interrupt;
use crate::monitors::Monitors;
use crate::options::{Level, Options};
use crate::probes::Probes;
use crate::source_log::SourceLog;
use crate::sources::device::Device;
use crate::sources::host::Host;
use crate::sources::libraries::{Found, Watcher};
use crate::sources::stuck::Stuck;
use crate::windows::Windows;

/// Hits do not wake the collector, as that would cost the job's threads; it looks this often.
const POLL: Duration = Duration::from_millis(10);
const SHOW_EVERY_NS: i64 = 1_000_000_000;
const LEAD_IN: Duration = Duration::from_millis(20);
const CUPTI_START_LIMIT: Duration = Duration::from_secs(60);
/// Steps are timed for this long in each mode, or longer if the job shows steps but too few.
const TIMING: Duration = Duration::from_millis(300);
const TIMING_LIMIT: Duration = Duration::from_secs(3);

pub struct Session<'a> {
    job: Arc<Job>,
    options: &'a Options,
    log: SourceLog,
    host: Host,
    device: Device,
    monitors: Monitors,
    stopwatch: Stopwatch,
    pace: Pace<'a>,
    size_limit: SizeLimit,
    wanted: Mode,
    obeyed: Mode,
    last_step: Option<u32>,
    stuck: Stuck,
    mailbox: Mailbox,
    /// Those that have been carried out.
    instructions: Instructions,
    end_ns: i64,
    is_nvtx_injected: bool,
    job_exited: bool,
}

impl<'a> Session<'a> {
    pub fn new(
        job: Arc<Job>,
        options: &'a Options,
        mut log: SourceLog,
        probes: Result<Probes>,
        launched: Option<Device>,
        mailbox: Mailbox,
    ) -> Self {
        let device = launched.unwrap_or_else(|| Device::for_running(options, probes.is_ok()));
        let recorder = &mut log.recorder;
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
        }
        Self {
            host: Host::new(probes, options, &mut log),
            monitors: Monitors::new(&job, options),
            job,
            options,
            log,
            device,
            stopwatch: Stopwatch::default(),
            pace: Pace::Steady,
            size_limit: SizeLimit::default(),
            wanted: Mode::OFF,
            obeyed: Mode::OFF,
            last_step: None,
            stuck: Stuck::default(),
            mailbox,
            instructions: Instructions::default(),
            end_ns: i64::MAX,
            is_nvtx_injected: false,
            job_exited: false,
        }
    }

    /// Times a running job's steps, then brings in every source and waits until each is live.
    pub fn arrive(&mut self, libraries: &[Library], interrupt: &Interrupt) -> Result<()> {
        self.log.console.status("attaching");
        // The sidecar enters while the probes are planned.
        self.device.has_torch = libraries.iter().any(|it| it.kind == LibraryKind::Torch);
        self.obey();
        for library in libraries {
            self.adopt(Found::plan(library, self.host.brief().as_ref()));
        }
        self.host.start(&self.job)?;
        self.step()?;
        while self.device.is_starting() && !interrupt.is_raised() && !self.job_exited {
            self.step()?;
        }
        self.time_steps("timing the job's steps before tracing", || {
            interrupt.is_raised()
        })?;

        let waiting = Instant::now();
        self.wanted = Mode::ALL;
        self.step()?;
        while self.device.is_starting() && !interrupt.is_raised() && !self.job_exited {
            if waiting.elapsed() > CUPTI_START_LIMIT {
                let note = "CUPTI had not started after a minute, so recording began without it";
                self.log.warn(Source::Cupti, note);
                break;
            }
            self.log
                .console
                .status("waiting for CUPTI to start, which can take 15 s");
            self.step()?;
        }
        self.await_others(interrupt)?;
        // A head start, to see the ops that are under way when the window opens.
        self.obey();
        std::thread::sleep(LEAD_IN);
        Ok(())
    }

    /// Probes the sidecar's NVTX hooks, before a launched job has loaded them.
    pub fn probe_nvtx(&mut self, sidecar: File) {
        let (path, brief) = ("the sidecar".into(), self.host.brief());
        self.adopt(Found::in_file(
            LibraryKind::Nvtx,
            path,
            || Ok(sidecar),
            brief.as_ref(),
        ));
        self.is_nvtx_injected = true;
    }

    pub fn has_any_source(&self) -> bool {
        self.log.has_any_source() || self.host.sees_steps()
    }

    /// Records until there is nothing more to record, the user interrupts or the job exits.
    /// `known` is `None` for a job that has just been launched.
    pub fn record(
        &mut self,
        known: Option<Vec<Library>>,
        interrupt: &Interrupt,
        mut viewer: Option<&mut dyn Viewer>,
    ) -> Result<()> {
        self.host.start(&self.job)?;
        self.follow_instructions()?;
        self.begin(known.is_none());
        let watcher = Watcher::start(
            Arc::clone(&self.job),
            known.unwrap_or_default(),
            self.host.brief(),
        );
        if let Some(viewer) = &viewer {
            self.log.console.give_way(viewer.covers_messages());
        }
        let (mut since_ns, mut shown_ns) = (None, 0);
        while !interrupt.is_raised() && !self.job_exited && !self.instructions.must_end {
            while let Some(found) = watcher.next() {
                self.adopt(found);
            }
            let now_ns = self.log.clock.now();
            let Some(mode) = self.next_mode(now_ns) else {
                break;
            };
            self.wanted = mode;
            self.step()?;
            if self.device.has_driver && viewer.is_none() {
                let work = self.device.launches + self.last_step.map_or(0, u64::from);
                self.stuck.watch(&self.job, work, now_ns);
            }
            let is_placed = self.is_placed();
            if since_ns.is_none() && is_placed && self.has_any_source() {
                since_ns = Some(self.log.clock.now());
                self.log.recorder.set_tentative(false);
                if viewer.is_none() {
                    self.announce();
                }
            }
            if let Some(viewer) = &mut viewer {
                if now_ns - shown_ns >= SHOW_EVERY_NS {
                    shown_ns = now_ns;
                    viewer.show(self.sight())?;
                }
                if !viewer.goes_on()? {
                    break;
                }
            }
            if since_ns
                .is_some_and(|it| is_placed && self.is_time_up(it) && !self.instructions.is_doubted)
                || self.size_limit.is_reached(self.options, &mut self.log)
            {
                break;
            }
        }
        Ok(())
    }

    fn begin(&mut self, is_launched: bool) {
        let now_ns = self.log.clock.now();
        self.log.recorder.begin(now_ns);
        self.host.begin(now_ns);
        self.stopwatch.begin(now_ns);
        self.last_step = None;
        self.mailbox.messages().track = Track {
            since_ns: now_ns,
            ..Track::default()
        };
        if let Some(windows) = self.options.windows.clone() {
            let step_ns = self.stopwatch.baseline_ns();
            self.pace = Pace::Windows(Timetable::new(windows, now_ns, is_launched, step_ns));
        }
    }

    fn adopt(&mut self, found: Found) {
        self.device.has_driver |= found.kind == LibraryKind::CudaDriver;
        self.device.has_torch |= found.kind == LibraryKind::Torch;
        // NVTX's own library hands each range to the sidecar, which would show it a second time.
        if !(found.kind == LibraryKind::Nvtx && self.is_nvtx_injected) {
            self.host.adopt(&self.job, found, &mut self.log);
        }
    }

    /// What should be on now, or `None` when the last window is over.
    fn next_mode(&mut self, now_ns: i64) -> Option<Mode> {
        let (usage, actual) = (self.usage(), self.actual());
        // A process that is no rank has no steps, for which a burst would wait in vain.
        match (&self.options.budget, &self.pace, self.is_placed()) {
            (Some(budget), Pace::Steady, true) => {
                self.pace = Pace::Budget(budget.join(now_ns), Meter::new(now_ns, usage));
            }
            (_, Pace::Budget(..), false) => self.pace = Pace::Steady,
            _ => {}
        }
        let (budget, meter) = match &mut self.pace {
            Pace::Steady => return Some(Mode::ALL),
            Pace::Windows(timetable) => return timetable.mode(now_ns),
            Pace::Budget(budget, meter) => (budget, meter),
        };
        let status = Status {
            usage,
            actual,
            is_whole: actual.is_some() && (self.host.is_whole() || !self.device.has_torch),
            cupti_lingers: self.device.cupti_lingers(),
            measured: self.stopwatch.recent_interval(now_ns),
        };
        let (mode, plan) = budget.mode(now_ns, meter.costs(now_ns, status));
        let note = match plan {
            Some(Plan::AllInBursts) => {
                "CUPTI alone would take most of the budget or more, so \
                device activity is sampled too: a larger --budget records more of it"
            }
            Some(Plan::Nothing) if !status.cupti_lingers => {
                "watching steps takes the whole budget, so only they are recorded: use a larger --budget"
            }
            Some(Plan::Nothing) => {
                "this CUPTI cannot be unloaded, and may take the whole budget \
                even while it is off, so only steps are recorded: use a larger --budget, or CUDA 12.6"
            }
            _ => return Some(mode),
        };
        self.log.warn(Source::Cupti, note);
        Some(mode)
    }

    fn usage(&self) -> Usage {
        let (stubbed, observed) = self.device.span_counts;
        Usage {
            hits: self.host.hits(),
            stubbed,
            observed,
            launches: self.device.launches,
        }
    }

    /// What is on, unless a source is on its way in or out.
    fn actual(&self) -> Option<Mode> {
        let ops = self.host.is_on().filter(|_| !self.device.is_entering())?;
        self.device.is_on().map(|device| Mode { ops, device })
    }

    fn sight(&mut self) -> Sight {
        Sight {
            pid: self.job.pid(),
            command: self.job.command(),
            now_ns: self.log.clock.now(),
            glance: self.log.recorder.glance(),
            untraced_step_ns: self.stopwatch.baseline_ns(),
        }
    }

    fn is_time_up(&self, since_ns: i64) -> bool {
        // The duration is that of whole data, so it starts again when CUPTI joins late.
        let whole_ns = since_ns.max(self.device.first_live_ns.unwrap_or(0));
        let elapsed = Duration::from_nanos((self.log.clock.now() - whole_ns).max(0) as u64);
        self.log
            .console
            .progress(elapsed, &self.log.recorder.progress());
        let is_joining = self.device.is_cupti_joining();
        let grace = if is_joining {
            CUPTI_START_LIMIT
        } else {
            Duration::ZERO
        };
        self.options
            .duration
            .is_some_and(|duration| elapsed >= duration.saturating_add(grace))
    }

    fn announce(&mut self) {
        let until = match (self.options.duration, &self.pace) {
            (Some(duration), _) => format!("for {}", humantime::format_duration(duration)),
            (None, Pace::Windows(_)) => "until its last window ends".into(),
            (None, _) => "until it exits or you press Ctrl-C".into(),
        };
        self.log.console.announce(self.job.pid(), &until);
    }

    /// Lets the job run in the wanted mode for long enough to time its steps.
    fn time_steps(&mut self, status: &'static str, is_cancelled: impl Fn() -> bool) -> Result<()> {
        let activity = |it: &Self| (it.host.hits(), it.device.span_counts);
        let (start, before) = (Instant::now(), activity(self));
        while self.host.sees_steps() && !self.job_exited && !is_cancelled() {
            let needs_more =
                activity(self) != before && self.stopwatch.steps_in(self.wanted) < LEAST_STEPS;
            let limit = if needs_more { TIMING_LIMIT } else { TIMING };
            if start.elapsed() >= self.options.baseline.unwrap_or(limit) {
                break;
            }
            self.log.console.status(status);
            self.step()?;
        }
        Ok(())
    }

    /// Switches sources to what is wanted.
    fn obey(&mut self) {
        let orders = self.host.provider.orders(self.wanted, self.options.level);
        let now_ns = self.log.clock.now();
        // Attaching stalls the job, which must not count against the steps before it.
        if std::mem::replace(&mut self.obeyed, self.wanted) != self.wanted {
            self.stopwatch.note(None, now_ns);
        }
        self.device.order(orders, &self.job, now_ns);
        self.host.arrange(&self.job, self.wanted.ops, &mut self.log);
        // A launched job is worth watching once it has become what it was launched for.
        let is_watched = self.wanted.ops && (self.device.has_torch || self.device.has_driver);
        if self.monitors.switch(is_watched, &mut self.log) && self.options.level != Level::Minimal {
            self.host
                .watch_collectives(&self.job, is_watched, &mut self.log);
            if self.options.system {
                self.host.watch_stalls(&self.job, is_watched, &mut self.log);
            }
        }
        self.stopwatch.note(self.actual(), self.log.clock.now());
    }

    /// Moves what has arrived into the trace, then rests unless more is waiting. Returns whether
    /// another step is due at once, as it is when the job has just exited.
    fn step(&mut self) -> Result<bool> {
        self.follow_instructions()?;
        let (_, more) = self.drain()?;
        self.device
            .check_liveness(&self.job, &mut self.log, &mut self.host);
        self.count_steps();
        self.obey();
        let exited_before = self.job_exited;
        self.job_exited = self
            .job
            .exits_within(if more { Duration::ZERO } else { POLL });
        Ok(more || self.job_exited != exited_before)
    }

    /// Returns the time up to which host events have been read, and whether more are waiting.
    fn drain(&mut self) -> Result<(i64, bool)> {
        let (probed_ns, has_hits) = self.host.drain(&mut self.log)?;
        let (reached_ns, has_records) = self.device.poll(probed_ns, &mut self.log, &mut self.host);
        self.monitors.poll(&mut self.log);
        self.host.advance(reached_ns, &mut self.log)?;
        Ok((reached_ns, has_hits || has_records))
    }

    fn count_steps(&mut self) {
        if self.device.cupti_lingers() {
            self.stopwatch.close_baseline();
        }
        let steps = self.host.take_steps();
        self.show_steps(&steps);
        for step in steps {
            self.last_step = Some(step.step);
            let mode = self.stopwatch.saw_step(&step);
            match &mut self.pace {
                Pace::Steady => {}
                _ if step.start_ns + step.dur_ns > self.end_ns => {}
                Pace::Windows(timetable) => {
                    timetable.saw_step(&step, self.host.has_covered(step.start_ns));
                }
                Pace::Budget(_, meter) => meter.saw_step(step.dur_ns, mode.is_none()),
            }
        }
    }
}
