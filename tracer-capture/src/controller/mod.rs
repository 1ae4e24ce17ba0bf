//! Makes every decision of one process's capture: what is on, by which tier, and when it ends.
//!
//! [`Controller::tick`] is a function of the times and observations that it has been given, and of
//! the [`Budget`] that a node's ranks share. It reads no clock and does no I/O. Whatever it is told:
//!
//! - Nothing is switched on in a running job before its untraced steps have had their time.
//! - `Begin`, `End` and `Leave` each come at most once, in that order, and `Leave` always comes.
//! - Nothing is switched on after `End`. Everything is off by `Leave`. Nothing follows `Done`.
//! - One provider serves PyTorch at a time. The sidecar hands over once, and never gets it back.
//! - Once the capture must end, every wait has a limit, so `Done` comes though the job hangs.

mod budget;
mod meter;
mod pace;
mod protocol;
mod shapes;
mod stopwatch;
mod timetable;

use std::time::Duration;

use tracer_join::WatchedStep;
use tracer_store::{InflationRow, Source};

pub use self::budget::Budget;
pub use self::meter::Usage;
use self::pace::Pace;
pub use self::protocol::{Action, Ending, Mode, Observations, OpsProvider, Settings};
use self::shapes::ShapeSampler;
use self::stopwatch::{LEAST_STEPS, Stopwatch};

/// A head start, to see the operators that are under way when recording begins.
const LEAD_IN_NS: i64 = 20_000_000;
const CUPTI_START_LIMIT: Duration = Duration::from_secs(60);
/// Steps are timed for this long in each mode, or longer if the job shows steps but too few.
const TIMING: Duration = Duration::from_millis(300);
const TIMING_LIMIT: Duration = Duration::from_secs(3);
/// Launched work gets 3 s to finish.
const CUPTI_PAUSE_LIMIT: Duration = Duration::from_secs(4);
/// The sidecar of a stopped job cannot answer. It leaves by itself when the job continues.
const STOPPED_LIMIT: Duration = Duration::from_millis(500);
const CUPTI_LEAVE_LIMIT: Duration = Duration::from_secs(20);

/// In their order. Any may be passed over, and none is returned to.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The sidecar is on its way in.
    Entering,
    TimingBefore,
    /// Every source is on its way to being live.
    Starting,
    /// The ranks begin together.
    AwaitingRanks,
    Recording,
    /// Sources go off one at a time, to tell their costs apart.
    TimingCupti,
    Pausing,
    /// The sidecar stays for this, since it is what sees the steps.
    TimingAfter,
    Leaving(Ending),
    Done,
}

pub struct Controller<'a> {
    settings: Settings<'a>,
    phase: Phase,
    /// As of the phase's first tick. Carrying out the actions that led to it may have taken long.
    entered: Option<(i64, Usage)>,
    mode: Mode,
    pace: Pace<'a>,
    shapes: ShapeSampler,
    stopwatch: Stopwatch,
    /// Since when the process has had both a rank and a source.
    counted_from_ns: Option<i64>,
    end_ns: i64,
    has_steps_to_time: bool,
    /// Whether the steps are found in operators or calls, which must then stay on between windows.
    has_unmarked_steps: bool,
    /// When the job was last seen not to be stopped.
    running_ns: i64,
    actions: Vec<Action>,
}

impl<'a> Controller<'a> {
    pub fn new(settings: Settings<'a>) -> Self {
        Self {
            shapes: ShapeSampler::new(&settings),
            settings,
            phase: Phase::Entering,
            entered: None,
            mode: Mode::OFF,
            pace: Pace::Steady,
            stopwatch: Stopwatch::default(),
            counted_from_ns: None,
            end_ns: i64::MAX,
            has_steps_to_time: false,
            has_unmarked_steps: false,
            running_ns: 0,
            actions: Vec::new(),
        }
    }

    /// The actions are to be carried out in order before the next tick. After `Done`, a tick only
    /// takes in the last steps.
    pub fn tick(&mut self, now_ns: i64, seen: &Observations) -> Vec<Action> {
        self.count_steps(now_ns, seen);
        if let Some(reason) = &seen.sidecar_failure {
            self.do_without_sidecar(reason);
        }
        let next = self.next_phase(now_ns, seen);
        if std::mem::replace(&mut self.phase, next) != next {
            self.entered = None;
        }
        std::mem::take(&mut self.actions)
    }

    /// Only then does it matter whether the job is stopped, which is dear to find out.
    pub fn awaits_sidecar(&self) -> bool {
        matches!(self.phase, Phase::Pausing | Phase::Leaving(_))
    }

    pub fn untraced_step_ns(&self) -> Option<i64> {
        self.stopwatch.baseline_ns()
    }

    /// Which of the user's windows the capture has missed.
    pub fn complaints(&self) -> Vec<String> {
        self.pace.complaints(self.end_ns)
    }

    pub fn inflation(&self, had_ops: bool, had_device: bool) -> Vec<InflationRow> {
        let is_budgeted = self.settings.budget.is_some();
        let mut rows = self.stopwatch.rows(is_budgeted, had_ops, had_device);
        let unknown = rows
            .iter_mut()
            .filter(|it| it.step_ns.is_none() || it.part != "baseline");
        let has_no_baseline = self.stopwatch.baseline_ns().is_none();
        for row in unknown {
            if self.has_unmarked_steps {
                row.note = Some("the job marks no steps, so they cannot be timed untraced".into());
            } else if has_no_baseline && self.settings.baseline == Some(Duration::ZERO) {
                row.note = Some("too few steps ran untraced to compare with".into());
            }
        }
        rows
    }

    fn count_steps(&mut self, now_ns: i64, seen: &Observations) {
        if seen.cupti_lingers {
            self.stopwatch.close_baseline();
        }
        self.stopwatch.note(seen.actual, now_ns);
        self.pace.shift_steps(seen.step_shift);
        for WatchedStep {
            row: step,
            ops,
            is_unmarked,
        } in &seen.steps
        {
            self.has_steps_to_time = step.step as usize >= LEAST_STEPS && !is_unmarked;
            self.has_unmarked_steps = *is_unmarked;
            let has_shapes = self.shapes.was_in_sample(step, *ops);
            let was_switching = self.stopwatch.saw_step(step, has_shapes).is_none();
            if step.start_ns + step.dur_ns <= self.end_ns {
                let is_covered = seen.covered_from_ns <= step.start_ns;
                self.pace.saw_step(step, is_covered, was_switching);
                if self.phase == Phase::Recording {
                    let is_whole = is_covered && self.has_ops(seen);
                    self.shapes.saw_step(step, is_whole.then_some(*ops));
                }
            }
        }
    }

    fn do_without_sidecar(&mut self, reason: &str) {
        if self.settings.provider != OpsProvider::Sidecar || self.phase == Phase::Done {
            return;
        }
        let warn = |note| Action::Warn(Source::Ops, note);
        let (provider, message) = if !self.settings.has_probes {
            (
                OpsProvider::Nobody,
                warn(format!("no operators or steps: {reason}")),
            )
        } else if self.settings.needs_sidecar {
            let instead = "uprobes record the working operators instead, without shapes or memory";
            (OpsProvider::Uprobes, warn(format!("{reason}; {instead}")))
        } else {
            let message = format!("using uprobes, which slow the job more than stubs: {reason}");
            (OpsProvider::Uprobes, Action::Say(message))
        };
        self.settings.provider = provider;
        self.actions.extend([Action::HandOver(provider), message]);
    }

    fn next_phase(&mut self, now_ns: i64, seen: &Observations) -> Phase {
        use Phase::*;

        let (entered_ns, usage) = *self.entered.get_or_insert((now_ns, seen.usage));
        let elapsed = between(entered_ns, now_ns);
        let is_active = seen.usage.host_ns() != usage.host_ns();
        let needs_steps = is_active && self.stopwatch.steps_in(self.mode) < LEAST_STEPS;
        let timing = if needs_steps { TIMING_LIMIT } else { TIMING };
        let is_timing = elapsed < self.settings.baseline.unwrap_or(timing)
            && self.sees_steps(seen)
            && !seen.has_exited;
        let is_starting = seen.is_starting && !seen.has_exited;

        let phase = self.phase;
        match phase {
            Entering if !self.settings.was_running => self.begin(now_ns, now_ns),
            Entering | TimingBefore | Starting | AwaitingRanks if seen.is_interrupted => {
                self.leave_at_once(Ending::InterruptedEarly, now_ns)
            }
            Entering if is_starting => self.stay("attaching"),
            Entering => TimingBefore,
            TimingBefore if is_timing => self.stay("timing the job's steps before tracing"),
            TimingBefore => {
                self.switch(Mode::ALL, now_ns);
                Starting
            }
            Starting if is_starting && elapsed <= CUPTI_START_LIMIT => {
                self.stay("waiting for CUPTI to start, which can take 15 s")
            }
            Starting => {
                if is_starting {
                    self.warn(
                        "CUPTI had not started after a minute, so recording began without it",
                    );
                }
                self.actions.push(Action::Ready);
                AwaitingRanks
            }
            AwaitingRanks if seen.must_wait && !seen.has_exited => AwaitingRanks,
            AwaitingRanks if self.has_source(seen) => self.begin(now_ns, now_ns + LEAD_IN_NS),
            AwaitingRanks => self.leave_at_once(Ending::NothingToRecord, now_ns),
            Recording => self.record(now_ns, seen),
            TimingCupti if is_timing => self.stay("timing the job's steps with CUPTI alone"),
            TimingCupti => self.pause(now_ns),
            Pausing if !seen.has_exited && !seen.is_stopped && elapsed < CUPTI_PAUSE_LIMIT => {
                // That of CUDA 11 stops only as the sidecar leaves.
                match seen.cupti_is_on {
                    Some(false) => TimingAfter,
                    _ => self.stay("detaching"),
                }
            }
            TimingAfter if is_timing => self.stay("timing the job's steps after tracing"),
            Pausing | TimingAfter => self.leave(Ending::Recorded, now_ns),
            Leaving(ending) if self.has_left(entered_ns, now_ns, seen) => self.conclude(ending),
            Leaving(_) => self.stay("detaching"),
            Done => Done,
        }
    }

    fn begin(&mut self, now_ns: i64, begin_ns: i64) -> Phase {
        self.switch(Mode::ALL, now_ns);
        self.actions.push(Action::Begin(begin_ns));
        self.stopwatch.begin(begin_ns);
        (self.has_steps_to_time, self.has_unmarked_steps) = (false, false);
        self.pace = Pace::new(&self.settings, begin_ns, self.stopwatch.baseline_ns());
        Phase::Recording
    }

    fn record(&mut self, now_ns: i64, seen: &Observations) -> Phase {
        if self.counted_from_ns.is_none() && seen.has_rank && self.has_source(seen) {
            self.counted_from_ns = Some(now_ns);
            self.actions.push(Action::Announce);
        }
        let must_end = seen.is_interrupted || seen.has_exited || seen.must_end;
        if must_end || self.is_time_up(now_ns, seen) {
            return self.end(now_ns, seen);
        }
        self.pace.follow_rank(self.settings.budget, now_ns, seen);
        let Some((mode, warning)) = self.pace.mode(now_ns, seen, &mut self.stopwatch) else {
            return self.end(now_ns, seen);
        };
        warning.inspect(|note| self.warn(note));
        self.switch(
            if self.has_unmarked_steps {
                Mode::ALL
            } else {
                mode
            },
            now_ns,
        );
        let is_kept = self.has_ops(seen) && !seen.is_unwanted && self.pace.keeps_steps(now_ns);
        let sample = self.shapes.sample(now_ns, is_kept);
        self.actions.extend(sample.map(Action::SampleShapes));
        Phase::Recording
    }

    fn is_time_up(&mut self, now_ns: i64, seen: &Observations) -> bool {
        let Some(from_ns) = self.counted_from_ns.filter(|_| seen.has_rank) else {
            return false;
        };
        // The duration is that of whole data, so it starts again when CUPTI joins late.
        let elapsed = between(from_ns.max(seen.cupti_since_ns.unwrap_or(0)), now_ns);
        self.actions.push(Action::Progress(elapsed));
        let grace = CUPTI_START_LIMIT * u32::from(seen.is_cupti_joining);
        let is_up = |duration: Duration| elapsed >= duration.saturating_add(grace);
        self.settings.duration.is_some_and(is_up) && !seen.may_be_launcher
    }

    fn end(&mut self, now_ns: i64, seen: &Observations) -> Phase {
        self.pace.leave_budget();
        if seen.is_unwanted {
            return self.leave(Ending::Abandoned, now_ns);
        }
        if !self.has_source(seen) {
            return self.leave_at_once(Ending::NothingRecorded, now_ns);
        }
        self.end_ns = now_ns;
        self.stopwatch.end(now_ns);
        if seen.is_cupti_joining {
            self.warn("the capture ended while CUPTI was starting: capture for longer");
        }
        self.actions.push(Action::End(now_ns));
        let has_cupti = self.mode.device && seen.cupti_is_on == Some(true);
        let is_untimed = self.stopwatch.steps_in(Mode::DEVICE) < LEAST_STEPS;
        if self.times_steps() && has_cupti && is_untimed {
            self.switch(Mode::DEVICE, now_ns);
            return Phase::TimingCupti;
        }
        self.pause(now_ns)
    }

    fn pause(&mut self, now_ns: i64) -> Phase {
        if !self.times_steps() {
            return self.leave(Ending::Recorded, now_ns);
        }
        self.switch(Mode::OFF, now_ns);
        Phase::Pausing
    }

    fn leave(&mut self, ending: Ending, now_ns: i64) -> Phase {
        self.switch(Mode::OFF, now_ns);
        self.actions.push(Action::Leave);
        Phase::Leaving(ending)
    }

    /// With no trace to complete, the sidecar's last records are not waited for.
    fn leave_at_once(&mut self, ending: Ending, now_ns: i64) -> Phase {
        self.leave(ending, now_ns);
        self.conclude(ending)
    }

    fn has_left(&mut self, since_ns: i64, now_ns: i64, seen: &Observations) -> bool {
        if seen.is_behind || !seen.is_stopped {
            self.running_ns = now_ns;
        }
        if !seen.is_behind && (seen.is_sidecar_gone || seen.has_exited) {
            return true;
        }
        if between(self.running_ns.max(since_ns), now_ns) > STOPPED_LIMIT {
            let note = "the job is stopped, so kernels near the end may be missing: \
                continue it before you end a capture";
            seen.cupti_since_ns.inspect(|_| self.warn(note));
            return true;
        }
        let is_overdue = between(since_ns, now_ns) > CUPTI_LEAVE_LIMIT;
        if is_overdue {
            let note = "CUPTI did not hand over its last records in time, so kernels near the \
                end may be missing: check whether the job is stopped or hung";
            self.warn(note);
        }
        is_overdue
    }

    fn conclude(&mut self, ending: Ending) -> Phase {
        self.actions.push(Action::Done(ending));
        Phase::Done
    }

    fn switch(&mut self, mode: Mode, now_ns: i64) {
        if std::mem::replace(&mut self.mode, mode) != mode {
            // Attaching stalls the job, which must not count against the steps before it.
            self.stopwatch.note(None, now_ns);
            self.actions.push(Action::Switch(mode));
        }
    }

    fn stay(&mut self, status: &'static str) -> Phase {
        self.actions.push(Action::Status(status));
        self.phase
    }

    fn warn(&mut self, note: &str) {
        self.actions.push(Action::Warn(Source::Cupti, note.into()));
    }

    fn times_steps(&self) -> bool {
        self.has_steps_to_time && self.settings.baseline != Some(Duration::ZERO)
    }

    /// Whether the sidecar is recording operators, and no source is on its way in or out.
    fn has_ops(&self, seen: &Observations) -> bool {
        let is_on = self.mode.ops && seen.actual.is_some_and(|it| it.ops);
        is_on && self.settings.provider == OpsProvider::Sidecar
    }

    fn sees_steps(&self, seen: &Observations) -> bool {
        seen.has_tier && self.settings.provider != OpsProvider::Nobody
    }

    fn has_source(&self, seen: &Observations) -> bool {
        seen.has_had_source || self.sees_steps(seen)
    }
}

fn between(from_ns: i64, to_ns: i64) -> Duration {
    Duration::from_nanos((to_ns - from_ns).max(0) as u64)
}

#[cfg(test)]
mod tests;
