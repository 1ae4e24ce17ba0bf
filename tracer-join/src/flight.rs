//! The flight recorder's triggers: which stretches of a `--keep` capture are saved, and when.

use std::collections::VecDeque;
use std::ops::Range;

use rustc_hash::FxHashMap;
use tracer_store::StepRow;
use tracer_store::rows::StepPhase;

use crate::time::SECOND;

/// A slow step is judged against this many before it, and against no fewer than the second.
const HISTORY: usize = 200;
const LEAST_HISTORY: usize = 10;
const LEAST_EXCESS_NS: i64 = 20_000_000;
/// A job hangs when it has done nothing for this long, and for ten usual steps.
const HANG_NS: i64 = 10 * SECOND;
/// How much is saved, at least, of the time before.
const LEAD_NS: i64 = 5 * SECOND;
const LEAD_STEPS: usize = 8;
/// Slow steps that come within this long of the first share its window.
const SHARED_NS: i64 = 10 * SECOND;
/// Rows reach the disk within this long.
const LATENESS_NS: i64 = 3 * SECOND / 2;
/// How much is saved, at least, of the time after a slow step.
const TRAIL_NS: i64 = SECOND / 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trigger {
    SlowStep(u32),
    /// After this step.
    Hang(u32),
    /// The user's, counted from 1.
    Signal(u64),
    Death,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Incident {
    pub trigger: Trigger,
    pub times: Range<i64>,
    /// A slow step's time. Any other has the greatest.
    pub weight: i64,
}

#[derive(Default)]
pub struct Flight {
    /// A server that has finished its requests only waits for more, and has not hung.
    pub is_in_request: bool,
    /// A prefill is no slow decode, so each phase has its own.
    durations: FxHashMap<Option<StepPhase>, VecDeque<i64>>,
    /// How many steps have been judged, and the latest of them.
    judged: u64,
    last: Option<StepRow>,
    /// How many rows the job had made when that last changed, and the time.
    activity: (u64, i64),
    has_hung: bool,
    waiting: Vec<Incident>,
    /// When the first slow step of the latest window ended.
    opened_ns: i64,
}

impl Flight {
    /// `steps` are the latest of `count`, and may have been seen before. `rows` counts all that the
    /// job did.
    pub fn watch(&mut self, steps: &VecDeque<StepRow>, [count, rows]: [u64; 2], now_ns: i64) {
        let new = count.saturating_sub(std::mem::replace(&mut self.judged, count));
        let mut limits = FxHashMap::<_, Option<i64>>::default();
        for step in steps.range(steps.len().saturating_sub(new as usize)..) {
            // A limit serves for a while, as steps may come by the thousand.
            let limit_ns = limits.entry(step.phase).or_default();
            if limit_ns.is_none() || step.step.is_multiple_of(64) {
                *limit_ns = self.usual(step.phase).map(|it| it.1);
            }
            if limit_ns.is_some_and(|it| step.dur_ns > it) {
                self.slow(step);
            }
            let durations = self.durations.entry(step.phase).or_default();
            if durations.len() == HISTORY {
                durations.pop_front();
            }
            durations.push_back(step.dur_ns);
            (self.last, self.has_hung) = (Some(*step), false);
        }
        if rows != self.activity.0 {
            self.activity = (rows, now_ns);
        }
        let usual = self.last.and_then(|it| self.usual(it.phase));
        let (since_ns, usual_ns) = (self.activity.1, usual.map_or(0, |it| it.0));
        let is_at_work = |it: &StepRow| it.tid.is_none() || self.is_in_request;
        if let Some(last) = self.last.filter(|it| !self.has_hung && is_at_work(it))
            && now_ns - since_ns >= HANG_NS.max(10 * usual_ns)
        {
            self.has_hung = true;
            let times = since_ns - self.lead_ns()..now_ns - LATENESS_NS;
            self.add(Trigger::Hang(last.step), times, i64::MAX);
        }
    }

    /// For what comes from outside, and is always worth keeping.
    pub fn trigger(&mut self, trigger: Trigger, now_ns: i64) {
        self.add(trigger, now_ns - 2 * self.lead_ns()..now_ns, i64::MAX);
    }

    /// The time from which rows may yet be saved.
    pub fn needs_from_ns(&self) -> Option<i64> {
        let waiting = self.waiting.iter().map(|it| it.times.start);
        let is_recent =
            |it: &StepRow| !self.has_hung && self.activity.1 - it.start_ns < 60 * SECOND;
        waiting
            .chain(
                self.last
                    .filter(is_recent)
                    .map(|it| it.start_ns - self.latest_steps_ns()),
            )
            .min()
    }

    /// Those whose rows are on disk, given that it has just been written at `now_ns`.
    pub fn take_due(&mut self, now_ns: i64) -> Vec<Incident> {
        let whole_ns = now_ns - LATENESS_NS;
        let due = self.waiting.extract_if(.., |it| it.times.end <= whole_ns);
        let extend = |it: Incident| Incident {
            times: it.times.start..whole_ns,
            ..it
        };
        due.map(extend).collect()
    }

    fn latest_steps_ns(&self) -> i64 {
        let durations = self.last.and_then(|it| self.durations.get(&it.phase));
        durations.map_or(0, |it| it.iter().rev().take(LEAD_STEPS).sum())
    }

    fn lead_ns(&self) -> i64 {
        LEAD_NS.max(self.latest_steps_ns())
    }

    /// The median step, and the time from which one is slow.
    fn usual(&self, phase: Option<StepPhase>) -> Option<(i64, i64)> {
        let mut sorted = Vec::from(self.durations.get(&phase)?.clone());
        sorted.sort_unstable();
        let [low, median, high] = [1, 2, 3].map(|it| sorted.get(it * sorted.len() / 4).copied());
        let (median, spread) = (median?, high? - low?);
        let excess = LEAST_EXCESS_NS.max(median / 2).max(6 * spread);
        (sorted.len() >= LEAST_HISTORY).then_some((median, median + excess))
    }

    /// Slow steps that come close together share a window, which is named after the slowest.
    fn slow(&mut self, step: &StepRow) {
        let (trigger, end_ns) = (Trigger::SlowStep(step.step), step.start_ns + step.dur_ns);
        let is_slow = |it: &&mut Incident| matches!(it.trigger, Trigger::SlowStep(_));
        let latest = self.waiting.iter_mut().rfind(is_slow);
        if let Some(it) = latest.filter(|_| step.start_ns - self.opened_ns < SHARED_NS) {
            it.times.end = end_ns + TRAIL_NS;
            if it.weight < step.dur_ns {
                (it.trigger, it.weight) = (trigger, step.dur_ns);
            }
        } else {
            self.opened_ns = end_ns;
            self.add(
                trigger,
                step.start_ns - self.lead_ns()..end_ns + TRAIL_NS,
                step.dur_ns,
            );
        }
    }

    fn add(&mut self, trigger: Trigger, times: Range<i64>, weight: i64) {
        self.waiting.push(Incident {
            trigger,
            times,
            weight,
        });
    }
}

#[cfg(test)]
mod tests {
    use tracer_store::rows::StepSource;

    use super::*;

    const MS: i64 = 1_000_000;

    /// Looks every 2 s, as the recorder does, until `end_ns`.
    fn incidents(durations: impl IntoIterator<Item = i64>, end_ns: i64) -> Vec<Incident> {
        let mut start_ns = 0;
        let steps = (0..).zip(durations).map(|(step, dur_ns)| {
            start_ns += dur_ns;
            StepRow {
                step,
                start_ns: start_ns - dur_ns,
                dur_ns,
                probed: true,
                source: StepSource::Optimizer,
                microbatches: None,
                tid: None,
                phase: None,
            }
        });
        incidents_of(&Vec::from_iter(steps), end_ns)
    }

    fn incidents_of(steps: &[StepRow], end_ns: i64) -> Vec<Incident> {
        let (mut flight, mut found) = (Flight::default(), Vec::new());
        for now_ns in (0..end_ns).step_by(2 * SECOND as usize) {
            let ended = steps.iter().filter(|it| it.start_ns + it.dur_ns <= now_ns);
            let ended: VecDeque<_> = ended.copied().collect();
            flight.watch(&ended, [ended.len() as u64; 2], now_ns);
            found.extend(flight.take_due(now_ns));
        }
        found
    }

    #[test]
    fn one_stall_in_500_noisy_steps_is_the_only_incident() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let slow = random.u32(20..400);
            let duration = |step| random.i64(30 * MS..45 * MS) + i64::from(step == slow) * 150 * MS;
            let found = incidents((0..500).map(duration), 22 * SECOND);
            let triggers: Vec<_> = found.iter().map(|it| it.trigger).collect();
            assert_eq!(triggers, [Trigger::SlowStep(slow)], "seed {seed}");
        }
    }

    #[test]
    fn a_hang_is_saved_once_with_the_steps_before_it() {
        let [hang] = &incidents([50 * MS; 200], 100 * SECOND)[..] else {
            panic!("there is not one incident");
        };
        assert_eq!(hang.trigger, Trigger::Hang(199));
        assert!(hang.times.start < 9 * SECOND && hang.times.end > 18 * SECOND);
    }

    #[test]
    fn a_window_holds_enough_long_steps_to_compare_with() {
        let durations = (0..30).map(|step| if step == 20 { 9 * SECOND } else { 3 * SECOND });
        let found = incidents(durations, 100 * SECOND);
        assert_eq!(
            (found[0].trigger, found[0].times.start),
            (Trigger::SlowStep(20), 36 * SECOND)
        );
    }

    #[test]
    fn steps_that_a_sample_of_shapes_slows_are_no_incident() {
        for step_ns in [MS, 100 * MS, 2 * SECOND] {
            let durations =
                (0..60).map(|step| step_ns + i64::from(step / 3 == 9) * step_ns * 2 / 5);
            assert_eq!(incidents(durations, 60 * step_ns + 6 * SECOND), []);
        }
    }

    #[test]
    fn a_prefill_is_no_slow_decode_and_a_server_that_waits_has_not_hung() {
        let step = |step: u32| {
            let (phase, dur_ms) = match step {
                _ if step.is_multiple_of(20) => (StepPhase::Prefill, 90),
                333 => (StepPhase::Decode, 60),
                _ => (StepPhase::Decode, 5),
            };
            StepRow {
                step,
                start_ns: i64::from(step) * 100 * MS,
                dur_ns: dur_ms * MS,
                probed: true,
                source: StepSource::Function,
                microbatches: None,
                tid: Some(tracer_store::event::Tid(1)),
                phase: Some(phase),
            }
        };
        let found = incidents_of(&Vec::from_iter((0..400).map(step)), 100 * SECOND);
        let triggers = Vec::from_iter(found.iter().map(|it| it.trigger));
        assert_eq!(triggers, [Trigger::SlowStep(333)]);
    }

    #[test]
    fn long_steps_are_no_hang() {
        assert_eq!(incidents([5 * SECOND; 20], 130 * SECOND), []);
    }
}
