//! How a capture leaves the job, and says what its trace lacks.

use std::time::{Duration, Instant};

use anyhow::Result;
use tracer_store::Source;
use tracer_store::writer::Attempt;

use super::Session;
use crate::controller::stopwatch::LEAST_STEPS;
use crate::controller::{Mode, Pace};
use crate::options::Level;
use crate::sources::device::NOT_STARTED;
use crate::sources::host::OpsProvider;

/// How long a collector that is behind goes on reading before it switches the sources off.
const CATCH_UP_NS: i64 = 10_000_000_000;
/// Launched work gets 3 s to finish.
const CUPTI_PAUSE_LIMIT: Duration = Duration::from_secs(4);
/// The sidecar of a stopped job cannot answer. It leaves by itself when the job continues.
const STOPPED_LIMIT: Duration = Duration::from_millis(500);
const CUPTI_LEAVE_LIMIT: Duration = Duration::from_secs(20);

impl Session<'_> {
    /// Leaves the job, one source at a time to tell their costs apart, and stores the rest.
    /// Returns its rank, if it is one, and the attempt of a process that takes its place.
    pub fn finish(mut self) -> Result<Option<(i32, Attempt)>> {
        let end_ns = self.log.clock.now();
        self.end_ns = end_ns;
        self.log.recorder.end(end_ns);
        self.host.end(end_ns);
        self.stopwatch.end(end_ns);
        self.monitors.finish(&mut self.log);
        if self.device.is_cupti_joining() {
            let note = "the capture ended while CUPTI was starting: capture for longer";
            self.log.warn(Source::Cupti, note);
        }
        while self.drain()?.0 < end_ns && self.log.clock.now() - end_ns < CATCH_UP_NS {}
        self.host.close_collectives(&self.job, &mut self.log);
        for call in self.stuck.calls(&self.job, end_ns) {
            self.log.recorder.collective(call);
        }

        let has_steps = self
            .last_step
            .is_some_and(|step| step as usize >= LEAST_STEPS);
        self.wanted = Mode {
            ops: false,
            device: self.device.is_on() == Some(true),
        };
        if has_steps && self.wanted.device && self.stopwatch.steps_in(Mode::DEVICE) < LEAST_STEPS {
            self.time_steps("timing the job's steps with CUPTI alone", || false)?;
        }
        self.wanted = Mode::OFF;
        // The sidecar stays for this, since it is what sees the steps.
        if has_steps && self.options.baseline != Some(Duration::ZERO) && self.await_pause()? {
            self.time_steps("timing the job's steps after tracing", || false)?;
        }
        self.leave()?;
        self.host.stop()?;

        self.host.settle_steps();
        self.count_steps();
        let Some(rank) = self.settle_rank()? else {
            self.discard();
            return Ok(None);
        };
        self.explain();
        let [had_ops, had_device] = [Source::Ops, Source::Cupti].map(|it| self.log.has_started(it));
        let rows = self
            .stopwatch
            .rows(self.options.budget.is_some(), had_ops, had_device);
        self.log.recorder.inflation(rows);
        Ok(Some((rank, self.log.recorder.finish_attempt()?.1)))
    }

    /// Leaves the job, and keeps nothing of it.
    pub fn abandon(mut self) -> Result<()> {
        self.monitors.finish(&mut self.log);
        self.wanted = Mode::OFF;
        self.leave()?;
        if self.job_exited {
            let message = format!("process {} has exited", self.job.pid());
            self.log.console.say(&message);
        }
        let stopped = self.host.stop();
        self.discard();
        stopped
    }

    /// Removes what has been stored of the job.
    pub fn discard(self) {
        self.log.recorder.discard();
    }

    /// Returns whether CUPTI has stopped, which that of CUDA 11 does only as the sidecar leaves.
    fn await_pause(&mut self) -> Result<bool> {
        let start = Instant::now();
        while start.elapsed() < CUPTI_PAUSE_LIMIT && !self.job_exited && !self.job.is_stopped() {
            self.log.console.status("detaching");
            self.step()?;
            if self.device.is_on() == Some(false) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn leave(&mut self) -> Result<()> {
        self.device.stop();
        let (leaving, mut running_at) = (Instant::now(), Instant::now());
        loop {
            self.log.console.status("detaching");
            let idle = !self.step()?;
            if idle && (self.device.is_over() || self.job_exited) {
                return Ok(());
            }
            if !idle || !self.job.is_stopped() {
                running_at = Instant::now();
            }
            if running_at.elapsed() > STOPPED_LIMIT {
                if self.device.first_live_ns.is_some() {
                    let note = "the job is stopped, so kernels near the end may be missing: \
                        continue it before you end a capture";
                    self.log.warn(Source::Cupti, note);
                }
                return Ok(());
            }
            if leaving.elapsed() > CUPTI_LEAVE_LIMIT {
                let note = "CUPTI did not hand over its last records in time, so kernels near the \
                    end may be missing: check whether the job is stopped or hung";
                self.log.warn(Source::Cupti, note);
                return Ok(());
            }
        }
    }

    fn explain(&mut self) {
        if let Pace::Windows(timetable) = &self.pace {
            for complaint in timetable.complaints(self.end_ns) {
                self.log.warn(Source::Ops, &complaint);
            }
        }
        let step_on = self.host.router.step_on.as_ref();
        if let Some(complaint) = step_on.and_then(|it| it.complaint(self.log.recorder.names())) {
            self.log.warn(Source::Ops, &complaint);
        }
        let no_ops = match self.options.level {
            Level::Minimal => "--level minimal records no operators",
            _ if self.host.provider == OpsProvider::Sidecar && self.device.has_torch => NOT_STARTED,
            _ => "the job has not loaded libtorch",
        };
        for (source, note) in [
            (Source::Ops, no_ops),
            (Source::CudaCalls, "the job has not used CUDA"),
            (Source::Cupti, "the job has not used a GPU"),
        ] {
            self.log.explain_absence(source, note);
        }
    }
}
