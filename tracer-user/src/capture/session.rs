//! One capture, from waiting for its sources to the finished trace.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tracer_store::Source;

use super::device::Device;
use super::interrupt::Interrupt;
use super::ledger::Ledger;
use super::relief::Relief;
use super::watch::{Found, Watcher};
use crate::clock::Window;
use crate::job::{Job, Library, LibraryKind, pid_options};
use crate::probes::Probes;
use crate::probes::plan::Scope;

/// Hits do not wake the collector, as that would cost the job's threads; it looks this often.
const POLL: Duration = Duration::from_millis(10);
const LEAD_IN: Duration = Duration::from_millis(20);
const SEARCH_NS: i64 = 2_000_000_000;
const CUPTI_START_LIMIT: Duration = Duration::from_secs(60);
const CUPTI_LEAVE_LIMIT: Duration = Duration::from_secs(20);

const SINGLE_LINKS: &str = "this kernel lacks working uprobe_multi links, so single links record \
    only the commonest operators and CUDA calls: Linux 6.10 or later records them all";

pub struct Session {
    job: Arc<Job>,
    ledger: Ledger,
    probes: Option<Probes>,
    device: Device,
    relief: Relief,
    window: Window,
    job_exited: bool,
    /// Descendants with libtorch or CUDA, as last seen while the job itself showed no training.
    workers: Vec<u32>,
}

impl Session {
    /// `probes` is an error where eBPF is not to be had. The other source then goes on alone.
    pub fn new(job: Arc<Job>, mut ledger: Ledger, probes: Result<Probes>, device: Device) -> Self {
        let note = match &probes {
            Ok(probes) if probes.scope() == Scope::Everything => None,
            Ok(_) => Some(SINGLE_LINKS.to_owned()),
            Err(error) => Some(format!("no operators or steps: {error:#}")),
        };
        if let Some(note) = note {
            ledger.warn(Source::Ops, &note);
            ledger.warn(Source::CudaCalls, &note);
        }
        Self {
            job,
            ledger,
            probes: probes.ok(),
            device,
            relief: Relief::default(),
            window: Window {
                start_ns: i64::MAX,
                end_ns: i64::MAX,
            },
            job_exited: false,
            workers: Vec::new(),
        }
    }

    /// Brings in every source that these libraries allow, and waits until each is live.
    pub fn arrive(&mut self, libraries: &[Library], interrupt: &Interrupt) -> Result<()> {
        self.ledger.console.status("attaching");
        if libraries
            .iter()
            .any(|it| it.kind == LibraryKind::CudaDriver)
        {
            self.device.driver_loaded(self.job.pid());
        }
        for library in libraries {
            self.adopt(Found::plan(library.clone(), self.scope()));
        }
        let waiting = Instant::now();
        while self.device.is_starting() && !interrupt.is_raised() && !self.job_exited {
            if waiting.elapsed() > CUPTI_START_LIMIT {
                let note = "CUPTI had not started after a minute, so recording began without it";
                self.ledger.warn(Source::Cupti, note);
                break;
            }
            self.ledger
                .console
                .status("waiting for CUPTI to start, which can take 15 s");
            self.step()?;
        }
        Ok(())
    }

    pub fn has_any_source(&self) -> bool {
        self.ledger.has_any_source()
    }

    /// Records until the duration is up, the user interrupts or the job exits.
    pub fn record(
        &mut self,
        known: Vec<Library>,
        duration: Option<Duration>,
        interrupt: &Interrupt,
    ) -> Result<()> {
        if let Some(probes) = &mut self.probes {
            match self.job.namespace() {
                Ok(namespace) => probes.start(namespace)?,
                Err(_) if self.job.exits_within(POLL) => {}
                Err(error) => return Err(error),
            }
        }
        self.window.start_ns = self.ledger.clock.now();
        // The probes get a head start, to see the ops that are under way when the window opens.
        if self.has_any_source() {
            std::thread::sleep(LEAD_IN);
        }
        self.ledger.recorder.begin(self.ledger.clock.now());
        let watcher = Watcher::start(Arc::clone(&self.job), known, self.scope());

        let (mut since_ns, mut next_search_ns) = (None, self.window.start_ns + SEARCH_NS);
        while !interrupt.is_raised() && !self.job_exited {
            while let Some(found) = watcher.next() {
                self.adopt(found);
            }
            let now_ns = self.ledger.clock.now();
            self.arrange_probes(now_ns);
            if now_ns > next_search_ns {
                next_search_ns = now_ns + SEARCH_NS;
                self.look_for_workers();
            }
            if since_ns.is_none() && self.has_any_source() {
                since_ns = Some(now_ns);
                self.announce(duration);
            }
            if let Some(since_ns) = since_ns {
                // The duration is that of whole data, so it starts again when CUPTI joins late.
                let whole_ns = since_ns.max(self.device.live_since_ns.unwrap_or(0));
                let elapsed = Duration::from_nanos((now_ns - whole_ns).max(0) as u64);
                let grace = if self.device.is_starting() {
                    CUPTI_START_LIMIT
                } else {
                    Duration::ZERO
                };
                if duration.is_some_and(|duration| elapsed >= duration.saturating_add(grace)) {
                    break;
                }
                self.ledger
                    .console
                    .progress(elapsed, &self.ledger.recorder.progress());
            }
            self.step()?;
        }
        Ok(())
    }

    /// Leaves the job and completes the trace.
    pub fn finish(mut self) -> Result<()> {
        self.window.end_ns = self.ledger.clock.now();
        self.ledger.recorder.end(self.window.end_ns);
        if let Some(probes) = &mut self.probes {
            probes.stop()?;
        }
        if self.device.is_starting() {
            let note = "the capture ended while CUPTI was starting: capture for longer";
            self.ledger.warn(Source::Cupti, note);
        }
        self.device.stop();
        self.look_for_workers();
        let leaving = Instant::now();
        loop {
            self.ledger.console.status("detaching");
            let idle = !self.step()?;
            if idle && (self.device.is_over() || self.job_exited) {
                break;
            }
            if leaving.elapsed() > CUPTI_LEAVE_LIMIT {
                let note = "CUPTI did not hand over its last records in time, so kernels near the \
                    end may be missing: check whether the job is stopped or hung";
                self.ledger.warn(Source::Cupti, note);
                break;
            }
        }
        for (source, note) in [
            (Source::Ops, "the job has not loaded libtorch"),
            (Source::CudaCalls, "the job has not loaded CUDA"),
            (Source::Cupti, "the job has not used a GPU"),
        ] {
            self.ledger.explain_absence(source, note);
        }
        let recorded = self.ledger.recorder.progress();
        if recorded.steps + recorded.kernels == 0 && !self.workers.is_empty() {
            let note = format!(
                "child processes are not traced: if this one only launches the job, try {}",
                pid_options(&self.workers)
            );
            self.ledger.warn(Source::Ops, &note);
        }
        self.ledger.recorder.finish()?;
        Ok(())
    }

    /// Removes a trace that holds nothing.
    pub fn discard(self) {
        self.ledger.recorder.discard();
    }

    fn arrange_probes(&mut self, now_ns: i64) {
        let has_losses = self.ledger.recorder.progress().lost > 0;
        let launches = self.relief.needs_probes(now_ns, has_losses);
        if let Some(Err(error)) = self.probes.as_mut().map(|probes| probes.arrange(launches))
            && !self.job.exits_within(Duration::ZERO)
        {
            self.ledger.warn(
                Source::CudaCalls,
                &format!("launches are no longer probed: {error:#}"),
            );
        }
    }

    /// A launcher such as torchrun imports torch too, so only its silence gives it away.
    fn look_for_workers(&mut self) {
        let recorded = self.ledger.recorder.progress();
        if recorded.steps + recorded.kernels == 0 && self.workers.is_empty() {
            self.workers = self.job.traceable_descendants();
        }
    }

    fn scope(&self) -> Option<Scope> {
        self.probes.as_ref().map(Probes::scope)
    }

    fn announce(&self, duration: Option<Duration>) {
        let until = duration.map_or(
            "until it exits or you press Ctrl-C".to_owned(),
            |duration| format!("for {}", humantime::format_duration(duration)),
        );
        self.ledger
            .console
            .say(&format!("recording process {} {until}", self.job.pid()));
    }

    /// Probes a library. One that cannot be probed costs only what it would have shown.
    fn adopt(&mut self, Found { library, planned }: Found) {
        if library.kind == LibraryKind::CudaDriver {
            self.device.driver_loaded(self.job.pid());
        }
        let (Some(probes), Some(planned)) = (&mut self.probes, planned) else {
            return;
        };
        let source = match library.kind {
            LibraryKind::CudaRuntime | LibraryKind::CudaDriver => Source::CudaCalls,
            _ => Source::Ops,
        };
        let attached = planned.and_then(|(file, plan)| {
            let names = self.ledger.recorder.names();
            probes
                .attach(&self.job, file, &plan, names)
                .context("the kernel refused")?;
            Ok(plan)
        });
        match attached {
            Ok(plan) => {
                if library.kind.is_traceable() && !plan.functions.is_empty() {
                    self.ledger.live(source, self.ledger.clock.now());
                }
                plan.gaps
                    .iter()
                    .for_each(|gap| self.ledger.warn(source, gap));
            }
            Err(_) if self.job.exits_within(Duration::ZERO) => {}
            Err(error) => {
                let note = format!("{} is not probed: {error:#}", library.path.display());
                self.ledger.warn(source, &note);
            }
        }
    }

    /// Moves what has arrived into the trace, then rests unless more is waiting. Returns whether
    /// another step is due at once, as it is when the job has just exited.
    fn step(&mut self) -> Result<bool> {
        let ledger = &mut self.ledger;
        let (mut watermark_ns, mut more) = (ledger.clock.now(), false);
        if let Some(probes) = &mut self.probes {
            let on_launch = |tid, time_ns| self.relief.saw_hit(tid, time_ns);
            let drained =
                probes.drain(&ledger.clock, self.window, &mut ledger.recorder, on_launch)?;
            (watermark_ns, more) = (drained.watermark_ns, drained.more);
            drained
                .gap
                .into_iter()
                .for_each(|gap| ledger.probes_missed(gap));
        }
        more |= self.device.poll(ledger, &mut self.relief);
        ledger.recorder.advance(watermark_ns)?;
        let exited_before = self.job_exited;
        self.job_exited = self
            .job
            .exits_within(if more { Duration::ZERO } else { POLL });
        Ok(more || self.job_exited != exited_before)
    }
}
