//! Switches sources on for the user's windows.
//!
//! A step can be shorter than it takes to learn of it and attach. So sources come on ahead of a
//! window and go off after it, and the store keeps exactly what was asked for.

use tracer_store::rows::{StepRow, StepSource};

use super::Mode;
use crate::windows::Windows;

const SECOND: i64 = 1_000_000_000;
/// How long before a window each source comes on. CUPTI can take 15 s to start.
const OPS_LEAD_NS: i64 = SECOND / 4;
const DEVICE_LEAD_NS: i64 = 30 * SECOND;
/// Micro-batches pass for steps until an optimizer runs, so such steps end a capture only after
/// this many, or this long.
const PROOF_STEPS: u32 = 257;
const PROOF_NS: i64 = 10 * SECOND;
/// About the longest that it takes to learn of a step's end.
const NEWS_NS: i64 = 60_000_000;

pub struct Timetable {
    windows: Windows,
    began_ns: i64,
    /// Whether the job may still be setting up, so that no steps yet does not mean none at all.
    is_starting: bool,
    /// What makes the job's own count of steps that of the trace, once that is known.
    pub shift: Option<i64>,
    /// The first step that has not ended, by its own count.
    step: u32,
    /// When that one began.
    step_start_ns: i64,
    step_ns: Option<i64>,
    first_start_ns: Option<i64>,
    is_proved: bool,
    mode: Mode,
    /// Wanted steps that began before their probes were on.
    missed: u64,
}

impl Timetable {
    /// `step_ns` is the job's step time, where that is known already.
    pub fn new(windows: Windows, began_ns: i64, is_starting: bool, step_ns: Option<i64>) -> Self {
        Self {
            windows,
            began_ns,
            is_starting,
            shift: Some(0),
            step: 0,
            step_start_ns: i64::MAX,
            step_ns,
            first_start_ns: None,
            is_proved: false,
            mode: Mode::DEVICE,
            missed: 0,
        }
    }

    pub fn saw_step(&mut self, step: &StepRow, is_covered: bool) {
        if step.step == 0 {
            (self.first_start_ns, self.missed) = (Some(step.start_ns), 0);
        }
        self.step = step.step.saturating_add(1);
        self.step_start_ns = step.start_ns + step.dur_ns;
        // Quick to believe in a faster job, as arming early is the safe mistake.
        self.step_ns = Some(
            self.step_ns
                .map_or(step.dur_ns, |ns| step.dur_ns.min(ns + ns / 8 + 1)),
        );
        let is_weak = match step.source {
            StepSource::Backward | StepSource::DataLoader | StepSource::Pattern => true,
            // The tokens that a job generates may be for it to train on.
            StepSource::Function => step.tid.is_some(),
            _ => false,
        };
        self.is_proved = !is_weak
            || self.step >= PROOF_STEPS
            || self
                .first_start_ns
                .is_some_and(|first| step.start_ns - first > PROOF_NS);
        let number = self.next_step().checked_sub(1);
        let is_wanted = matches!(&self.windows, Windows::Steps(it) if number.is_some_and(|number| it.contains(number)));
        self.missed += u64::from(is_wanted && !is_covered);
    }

    fn next_step(&self) -> u32 {
        let shift = self.shift.filter(|_| self.step > 0).unwrap_or(0);
        (i64::from(self.step) + shift).try_into().unwrap_or(0)
    }

    /// `None` once the last window is over.
    pub fn mode(&mut self, now_ns: i64) -> Option<Mode> {
        let wait_ns = self.wait_ns(now_ns)?;
        // A source that is on stays on through a gap that is hardly worth the switching.
        let is_due = |is_on, lead_ns| wait_ns <= if is_on { 2 * lead_ns } else { lead_ns };
        self.mode = Mode {
            ops: is_due(self.mode.ops, OPS_LEAD_NS),
            device: is_due(self.mode.device, DEVICE_LEAD_NS),
        };
        Some(self.mode)
    }

    /// Whether the step that is likely to be under way, or the next, is wanted.
    pub fn is_in_window(&self, now_ns: i64) -> bool {
        match &self.windows {
            Windows::Steps(steps) => {
                let unseen_ns = now_ns.saturating_sub(self.step_start_ns).clamp(0, NEWS_NS);
                let unseen = unseen_ns / self.step_ns.unwrap_or(i64::MAX).max(1);
                let step = self.next_step().saturating_add(unseen as u32);
                steps.contains(step) || steps.contains(step.saturating_add(1))
            }
            Windows::Durations(ranges) => {
                let elapsed_ns = now_ns - self.first_start_ns.unwrap_or(self.began_ns);
                ranges.iter().any(|it| it.contains(&elapsed_ns))
            }
        }
    }

    /// What the user asked for and did not get.
    pub fn complaints(&self, now_ns: i64) -> Vec<String> {
        let mut complaints = Vec::new();
        if self.missed > 0 {
            complaints.push(format!(
                "{} of the wanted steps came too soon to be probed whole: see steps.probed",
                self.missed
            ));
        }
        let hint = "the job showed no steps. Name the function, range or op that starts one with --step-on";
        let unreached = match &self.windows {
            Windows::Steps(steps) => {
                let first_seen = self
                    .shift
                    .and_then(|it| u32::try_from(it).ok())
                    .unwrap_or(0);
                if steps.next_from(0).is_some_and(|first| first < first_seen) {
                    complaints.push(format!(
                        "some wanted steps were over when this capture joined the others, at step {first_seen}"
                    ));
                }
                let step = self.next_step();
                let has_some = steps.next_from(0).is_some_and(|first| first < step);
                let next = steps
                    .next_from(step)
                    .filter(|_| !(steps.is_endless() && has_some));
                next.map(|next| match step {
                    0 => format!("step {next} was never reached: {hint}"),
                    seen => format!(
                        "the end of step {next} was never reached: the capture saw steps 0 to {}",
                        seen - 1
                    ),
                })
            }
            Windows::Durations(ranges) => {
                let elapsed_ns = now_ns - self.first_start_ns.unwrap_or(self.began_ns);
                let seconds = |ns| ns as f64 / SECOND as f64;
                ranges.iter().find(|it| it.end > elapsed_ns).map(|range| {
                    format!(
                        "the end of the window {}-{} s was never reached: the capture ended at {:.1} s",
                        seconds(range.start),
                        seconds(range.end),
                        seconds(elapsed_ns)
                    )
                })
            }
        };
        complaints.extend(unreached);
        complaints
    }

    /// The least time until the next window. Zero inside one, and while that cannot be told.
    fn wait_ns(&self, now_ns: i64) -> Option<i64> {
        match &self.windows {
            Windows::Steps(_) if !self.is_proved || self.shift.is_none() => Some(0),
            Windows::Steps(steps) => {
                // A step's end is known only once the next one is under way.
                let between =
                    (steps.next_from(self.next_step())? - self.next_step()).saturating_sub(2);
                Some(i64::from(between).saturating_mul(self.step_ns.unwrap_or(0)))
            }
            Windows::Durations(ranges) => {
                let Some(origin_ns) = self.first_start_ns.filter(|_| self.is_proved) else {
                    let limit_ns =
                        self.first_start_ns.unwrap_or(self.began_ns) + ranges.last()?.end;
                    let may_begin = self.is_starting && self.first_start_ns.is_none();
                    return (may_begin || now_ns < limit_ns + 2 * SECOND).then_some(0);
                };
                let elapsed_ns = now_ns - origin_ns;
                let next = ranges.iter().find(|it| elapsed_ns < it.end + OPS_LEAD_NS)?;
                Some((next.start - elapsed_ns).max(0))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::windows::{parse_durations, parse_steps};

    const STEP_NS: i64 = SECOND / 10;

    /// The steps during which ops were on, and the step at which the capture ended.
    fn run(windows: Windows, source: StepSource) -> (Vec<u32>, u32) {
        let mut timetable = Timetable::new(windows, 0, false, None);
        let mut probed = Vec::new();
        for step in 0.. {
            let start_ns = i64::from(step) * STEP_NS;
            let Some(mode) = timetable.mode(start_ns) else {
                assert_eq!(timetable.complaints(start_ns), [""; 0]);
                return (probed, step);
            };
            probed.extend(mode.ops.then_some(step));
            let row = StepRow {
                step,
                start_ns,
                dur_ns: STEP_NS,
                probed: true,
                source,
                microbatches: None,
                tid: None,
                phase: None,
            };
            timetable.saw_step(&row, mode.ops);
        }
        unreachable!()
    }

    #[test]
    fn ops_come_on_shortly_before_each_window() {
        let (probed, end) = run(parse_steps("20-21,40").unwrap(), StepSource::Optimizer);
        assert_eq!(probed, [0, 16, 17, 18, 19, 20, 21, 36, 37, 38, 39, 40]);
        assert_eq!(end, 41);
        let (probed, end) = run(parse_durations("2-2.2").unwrap(), StepSource::Optimizer);
        assert_eq!((probed, end), (vec![0, 18, 19, 20, 21, 22, 23, 24], 25));
    }

    #[test]
    fn micro_batches_do_not_end_the_capture() {
        assert!(run(parse_steps("0-2").unwrap(), StepSource::Backward).1 > 100);
    }

    #[test]
    fn a_window_that_never_came_is_explained() {
        let timetable = Timetable::new(parse_steps("5-6").unwrap(), 0, false, None);
        assert!(timetable.complaints(SECOND)[0].contains("--step-on"));
    }
}
