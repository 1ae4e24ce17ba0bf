//! Measures a capture's own inflation, by sorting the job's steps by what was on during them.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::ops::Range;

use statrs::distribution::{ContinuousCDF, StudentsT};
use tracer_store::InflationRow;
use tracer_store::rows::{StepRow, StepSource};

use super::Mode;

/// Fewer steps than this give no figure.
pub const LEAST_STEPS: usize = 5;
/// After a switch, probes are still being removed, or CUPTI finalized.
const SETTLE_NS: i64 = 30_000_000;
/// A share whose interval reaches further than this to either side is not stated.
const TOLERANCE: f64 = 0.03;
const REVIEW_NS: i64 = 250_000_000;
const MAX_STRETCHES: usize = 64;
const MAX_KEPT: usize = 1 << 16;
/// Blocks of steps are not quite independent, so more of them count as no more than this.
const MOST_FREEDOM: usize = 10;

/// A share of the baseline's step time, with the reach of its 95% interval.
#[derive(Clone, Copy, Debug)]
struct Share {
    value: f64,
    margin: f64,
}

impl Share {
    fn interval(self) -> (f64, f64) {
        (self.value - self.margin, self.value + self.margin)
    }
}

#[derive(Default)]
struct Series {
    count: u64,
    sum_ns: f64,
    /// The first of them, in order, for telling how much they vary.
    kept: Vec<f64>,
}

impl Series {
    /// A step that we have slowed more than the others counts in the mean, but is no sign of noise.
    fn push(&mut self, dur_ns: i64, has_shapes: bool) {
        self.count += 1;
        self.sum_ns += dur_ns as f64;
        if self.kept.len() < MAX_KEPT && !has_shapes {
            self.kept.push(dur_ns as f64);
        }
    }

    fn is_enough(&self) -> bool {
        self.count as usize >= LEAST_STEPS
    }

    fn mean(&self) -> f64 {
        self.sum_ns / self.count as f64
    }

    /// How far the mean of `length` steps in a row strays, at 95% and as a share of the mean.
    fn wander(&self, length: usize) -> Option<f64> {
        // Only here, as its `min` and `max` would clash with `Ord`'s.
        use statrs::statistics::Statistics;

        let blocks = self.kept.chunks_exact(Ord::max(length, 1));
        let means: Vec<f64> = blocks
            .map(|it| it.iter().sum::<f64>() / it.len() as f64)
            .collect();
        let freedom = means.len().checked_sub(1).filter(|&freedom| freedom >= 2)?;
        let t = StudentsT::new(0.0, 1.0, Ord::min(freedom, MOST_FREEDOM) as f64).ok()?;
        Some(t.inverse_cdf(0.975) * means.iter().std_dev() / means.mean())
    }

    /// The mean's uncertainty in nanoseconds. Steps are not independent on a machine that drifts,
    /// and a short series cannot show its own drift, so the longest one is asked too.
    fn margin(&self, longest: &Series) -> f64 {
        let length = MAX_KEPT.min(self.count as usize);
        let block = length / LEAST_STEPS;
        let own = self.wander(block).or_else(|| longest.wander(block));
        let own = own.unwrap_or(0.0) / (LEAST_STEPS as f64).sqrt();
        let drift = longest.wander(length.min(longest.kept.len() / 3));
        let drift = drift.filter(|_| length < longest.kept.len());
        own.max(drift.unwrap_or(0.0)) * self.mean()
    }
}

#[derive(Default)]
pub struct Stopwatch {
    /// The latest times in which nothing was being switched. The last may have no end yet.
    stretches: VecDeque<(Range<i64>, Mode)>,
    window: Range<i64>,
    /// Steps with only the step probe on, before the window and inside it.
    baseline: Series,
    is_baseline_closed: bool,
    after: Series,
    device_only: Series,
    probed: Series,
    /// Every step inside the window.
    overall: Series,
    /// Of the clue that marks the steps which have been timed.
    strength: u8,
    /// The latest [`Self::recent_interval`], and its time.
    reviewed: (i64, Option<(f64, f64)>),
}

impl Stopwatch {
    pub fn begin(&mut self, now_ns: i64) {
        self.window = now_ns..i64::MAX;
    }

    pub fn end(&mut self, now_ns: i64) {
        self.window.end = now_ns;
    }

    /// `mode` is `None` while a source is on its way in or out.
    pub fn note(&mut self, mode: Option<Mode>, now_ns: i64) {
        if let Some((times, last)) = self.stretches.back_mut().filter(|it| it.0.end == i64::MAX) {
            if Some(*last) == mode {
                return;
            }
            times.end = now_ns;
        }
        if self.stretches.len() == MAX_STRETCHES {
            self.stretches.pop_front();
        }
        self.stretches
            .extend(mode.map(|mode| (now_ns + SETTLE_NS..i64::MAX, mode)));
    }

    /// Returns what was on throughout the step, unless that changed. `has_shapes` says whether it
    /// was part of a sample of them.
    pub fn saw_step(&mut self, step: &StepRow, has_shapes: bool) -> Option<Mode> {
        // Fetches or micro-batches may have passed for steps, and are no measure for real ones.
        let strength = match step.source {
            StepSource::Pattern => 0,
            StepSource::Function if step.tid.is_some() => 0,
            StepSource::DataLoader => 1,
            StepSource::Backward => 2,
            StepSource::ZeroGrad => 3,
            _ => 4,
        };
        match strength.cmp(&self.strength) {
            Ordering::Less => return None,
            Ordering::Equal => {}
            Ordering::Greater => self.start_over(strength),
        }
        if self.window.contains(&step.start_ns) {
            self.overall.push(step.dur_ns, has_shapes);
        }
        let holds = |times: &Range<i64>| {
            times.start <= step.start_ns && step.start_ns + step.dur_ns <= times.end
        };
        let (_, mode) = self.stretches.iter().find(|(times, _)| holds(times))?;
        let is_over = !self.window.is_empty() && step.start_ns >= self.window.end;
        let series = match *mode {
            Mode::OFF if is_over => &mut self.after,
            Mode::OFF if self.is_baseline_closed => return Some(*mode),
            Mode::OFF => &mut self.baseline,
            Mode::DEVICE => &mut self.device_only,
            _ => &mut self.probed,
        };
        series.push(step.dur_ns, has_shapes);
        Some(*mode)
    }

    /// Call when rests may be slower than the untraced job, as they would then hide that cost.
    pub fn close_baseline(&mut self) {
        self.is_baseline_closed = true;
    }

    fn start_over(&mut self, strength: u8) {
        *self = Self {
            strength,
            stretches: std::mem::take(&mut self.stretches),
            window: self.window.clone(),
            is_baseline_closed: self.is_baseline_closed,
            ..Self::default()
        };
    }

    /// How many steps have been timed in this mode, on this side of the window's end.
    pub fn steps_in(&self, mode: Mode) -> usize {
        let is_over = !self.window.is_empty() && self.window.end != i64::MAX;
        let series = match mode {
            Mode::OFF if is_over => &self.after,
            Mode::OFF => &self.baseline,
            Mode::DEVICE => &self.device_only,
            _ => &self.probed,
        };
        series.count as usize
    }

    pub fn baseline_ns(&self) -> Option<i64> {
        self.baseline
            .is_enough()
            .then(|| self.baseline.mean() as i64)
    }

    /// The 95% interval of what all sources add to a step, as of a moment ago.
    pub fn recent_interval(&mut self, now_ns: i64) -> Option<(f64, f64)> {
        if now_ns - self.reviewed.0 >= REVIEW_NS {
            let share = self.share(&self.probed, &self.baseline, &self.baseline);
            self.reviewed = (now_ns, share.map(Share::interval));
        }
        self.reviewed.1
    }

    /// Under a budget the total is that of every step, and else that of the recorded ones.
    pub fn rows(&self, is_budgeted: bool, had_ops: bool, had_device: bool) -> Vec<InflationRow> {
        let is_late = !self.baseline.is_enough() && self.after.is_enough();
        let baseline = if is_late { &self.after } else { &self.baseline };
        let row = |part, series: &Series, less: Option<&Series>| {
            let share = less.and_then(|less| self.share(series, less, baseline));
            let is_known = if less.is_some() {
                share.is_some()
            } else {
                series.is_enough()
            };
            let note = if !is_known {
                Some("too few steps: a longer --baseline, with --pid, gives more")
            } else if share.is_some_and(|it| it.margin > TOLERANCE) {
                Some("cannot tell to within 3 points, as the job's step time varies too much")
            } else if is_late {
                Some("the baseline is the steps after the capture")
            } else {
                None
            };
            InflationRow {
                part,
                steps: series.count,
                step_ns: series.is_enough().then(|| series.mean() as i64),
                share: share.filter(|it| it.margin <= TOLERANCE).map(|it| it.value),
                interval: share.map(Share::interval),
                note: note.map(str::to_owned),
            }
        };
        let total = if is_budgeted || !had_ops {
            &self.overall
        } else {
            &self.probed
        };
        let mut rows = vec![
            row("baseline", baseline, None),
            row("total", total, Some(baseline)),
        ];
        if had_device {
            rows.push(row("cupti", &self.device_only, Some(baseline)));
        }
        if had_ops {
            let unprobed = if had_device {
                &self.device_only
            } else {
                baseline
            };
            rows.push(row("probes", &self.probed, Some(unprobed)));
        }
        if !is_late {
            rows.push(row("after_detach", &self.after, Some(baseline)));
        }
        rows
    }

    /// How much longer `series` takes than `less`.
    fn share(&self, series: &Series, less: &Series, baseline: &Series) -> Option<Share> {
        if ![series, less, baseline].into_iter().all(Series::is_enough) {
            return None;
        }
        let all = [&self.baseline, &self.after, &self.device_only, &self.probed];
        let longest = all.into_iter().max_by_key(|it| it.kept.len())?;
        let value = (series.mean() - less.mean()) / baseline.mean();
        // An error in the baseline also scales the result.
        let scale = (series.mean() / less.mean()).max(1.0);
        let margin = series.margin(longest).hypot(less.margin(longest) * scale) / baseline.mean();
        // The untraced job before and after shows how far it has drifted, unless CUPTI has stayed.
        let has_both = self.baseline.is_enough() && self.after.is_enough();
        let drift = match has_both && !self.is_baseline_closed && !std::ptr::eq(series, &self.after)
        {
            true => (self.after.mean() / self.baseline.mean() - 1.0).abs() * scale,
            false => 0.0,
        };
        let margin = margin.max(drift);
        Some(Share { value, margin })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(start_ns: i64, dur_ns: i64) -> StepRow {
        StepRow {
            step: 0,
            start_ns,
            dur_ns,
            probed: true,
            source: StepSource::Optimizer,
            microbatches: None,
            tid: None,
            phase: None,
        }
    }

    /// A 5 ms job that CUPTI slows by 5% and the probes by 30% more, on a machine that drifts.
    fn capture(seed: u64, drift: f64, baseline_steps: usize) -> Vec<InflationRow> {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut stopwatch, mut now_ns, mut slowness) = (Stopwatch::default(), 0, 0.0);
        let phases = [
            (Mode::OFF, baseline_steps, 1.0),
            (Mode::ALL, 1000, 1.35),
            (Mode::DEVICE, 60, 1.05),
            (Mode::OFF, baseline_steps, 1.0),
        ];
        for (phase, (mode, steps, cost)) in phases.into_iter().enumerate() {
            match phase {
                1 => stopwatch.begin(now_ns),
                2 => stopwatch.end(now_ns),
                _ => {}
            }
            stopwatch.note(Some(mode), now_ns);
            for _ in 0..steps {
                slowness = 0.98 * slowness + drift * (random.f64() - 0.5);
                let dur_ns = (5e6 * cost * (1.0 + slowness + 0.02 * random.f64())) as i64;
                stopwatch.saw_step(&step(now_ns, dur_ns), false);
                now_ns += dur_ns;
            }
        }
        stopwatch.rows(false, true, true)
    }

    #[test]
    fn each_source_gets_its_own_share() {
        let expected = [
            ("total", 0.35),
            ("cupti", 0.05),
            ("probes", 0.3),
            ("after_detach", 0.0),
        ];
        let rows = capture(0, 0.0, 60);
        assert_eq!(rows.len(), 1 + expected.len());
        for (row, (part, share)) in rows[1..].iter().zip(expected) {
            let (value, (low, high)) = (row.share.unwrap(), row.interval.unwrap());
            assert_eq!(row.part, part);
            assert!((value - share).abs() < 0.005 && high - low < 0.02, "{part}");
        }
    }

    #[test]
    fn the_interval_holds_the_truth_though_the_machine_drifts() {
        let totals = (0..200).map(|seed| capture(seed, 0.05, 60)[1].interval.unwrap());
        let held = totals
            .filter(|&(low, high)| (low..high).contains(&0.35))
            .count();
        assert!(held >= 180, "{held}");
    }

    #[test]
    fn a_stated_figure_is_within_three_points_and_any_other_is_withheld() {
        let totals = [0.002, 0.005, 0.01, 0.05]
            .into_iter()
            .flat_map(|drift| (0..50).map(move |seed| capture(seed, drift, 60).swap_remove(1)));
        let (stated, withheld): (Vec<_>, Vec<_>) = totals.partition(|it| it.share.is_some());
        let wrong = stated
            .iter()
            .filter(|it| (it.share.unwrap() - 0.35).abs() > TOLERANCE);
        assert!(stated.len() >= 80 && withheld.len() >= 50 && wrong.count() <= 2);
        assert!(
            withheld
                .into_iter()
                .all(|it| it.note.unwrap().starts_with("cannot tell"))
        );
    }

    #[test]
    fn fetches_that_passed_for_steps_are_no_baseline() {
        let mut stopwatch = Stopwatch::default();
        stopwatch.note(Some(Mode::OFF), 0);
        for fetch in 10..30 {
            let source = StepSource::DataLoader;
            stopwatch.saw_step(
                &StepRow {
                    source,
                    ..step(fetch * 17_000_000, 17_000_000)
                },
                false,
            );
        }
        assert!(stopwatch.baseline_ns().is_some());
        stopwatch.begin(600_000_000);
        stopwatch.note(Some(Mode::ALL), 600_000_000);
        for number in 3..30 {
            stopwatch.saw_step(&step(number * 226_000_000, 226_000_000), false);
        }
        let total = stopwatch.rows(false, true, false).swap_remove(1);
        assert_eq!((total.steps, total.share, total.interval), (27, None, None));
    }

    #[test]
    fn rests_that_cupti_still_slows_count_as_inflation() {
        const SECOND: i64 = 1_000_000_000;
        let mut stopwatch = Stopwatch::default();
        stopwatch.note(Some(Mode::OFF), 0);
        for second in 1..10 {
            stopwatch.saw_step(&step(second * SECOND, SECOND / 2), false);
        }
        stopwatch.begin(10 * SECOND);
        stopwatch.close_baseline();
        for second in 10..100 {
            stopwatch.saw_step(&step(second * SECOND, SECOND * 6 / 10), false);
        }
        let total = stopwatch.rows(true, true, true)[1].share.unwrap();
        assert!((total - 0.2).abs() < 1e-9, "{total}");
    }

    #[test]
    fn too_few_steps_give_no_figure() {
        let rows = capture(0, 0.0, 8);
        assert_eq!(rows[1].share, None);
        assert!(
            rows[1]
                .note
                .as_deref()
                .unwrap()
                .starts_with("too few steps")
        );
    }
}
