//! How far two means may differ by chance.
//!
//! Steps in a row are alike, since clocks, caches and neighbours drift. So the samples are the
//! means of a few long batches of steps, and the interval is Welch's over those.

use statrs::distribution::{ContinuousCDF, StudentsT};

pub(super) const BATCHES: usize = 8;
/// Fewer batches than this cannot show a drift.
const BATCHES_FOR_DRIFT: usize = 5;

/// One number for each batch.
pub(super) type Batches = [f64; BATCHES];

/// The batch of the step at `index` of `count`, when `batches` are in use.
pub(super) fn batch_of(index: usize, count: usize, batches: usize) -> usize {
    index * batches / count
}

/// The mean of a quantity for one step.
#[derive(Clone, Copy, Debug)]
pub(super) struct Estimate {
    pub(super) mean: f64,
    /// The mean's variance and its degrees of freedom, if there are two batches.
    spread: Option<(f64, f64)>,
}

impl Estimate {
    pub(super) fn of(sums: &Batches, steps: &Batches) -> Self {
        let mean = sums.iter().sum::<f64>() / steps.iter().sum::<f64>();
        let filled = sums.iter().zip(steps).filter(|(_, steps)| **steps > 0.0);
        let strays: Vec<f64> = filled.map(|(sum, steps)| sum / steps - mean).collect();
        let count = strays.len() as f64;
        let squares: f64 = strays.iter().map(|stray| stray * stray).sum();
        // Batches that follow their neighbours are worth fewer independent ones.
        let mut correlation = 0.0;
        if strays.len() >= BATCHES_FOR_DRIFT && squares > 0.0 {
            let products: f64 = strays.windows(2).map(|pair| pair[0] * pair[1]).sum();
            // So short a series understates it by about 1/n.
            correlation = (products / squares + 1.0 / count).clamp(0.0, 0.8);
        }
        let widening = (1.0 + correlation) / (1.0 - correlation);
        let variance = widening * squares / (count - 1.0) / count;
        Self {
            mean,
            spread: (strays.len() >= 2).then_some((variance, count - 1.0)),
        }
    }

    /// Its part in the variance of the two means' difference.
    pub(super) fn share_of_noise(&self, other: &Self) -> f64 {
        let [own, other] = [self, other].map(|it| it.spread.map_or(0.0, |it| it.0));
        if own > 0.0 { own / (own + other) } else { 0.0 }
    }

    /// How far the difference of the two means strays, except with the probability `chance`.
    pub(super) fn margin(&self, other: &Self, chance: f64) -> Option<f64> {
        let ((a, freedom_a), (b, freedom_b)) = (self.spread?, other.spread?);
        if a + b == 0.0 {
            return Some(0.0);
        }
        let freedom = (a + b).powi(2) / (a * a / freedom_a + b * b / freedom_b);
        // Rounding down errs on the wide side. The nudge keeps a whole number whole.
        let freedom = ((freedom + 1e-9) as u32).max(1);
        Some(student(freedom, chance) * (a + b).sqrt())
    }
}

/// The `t` that Student's distribution passes, in either direction, with the probability `chance`.
fn student(freedom: u32, chance: f64) -> f64 {
    let t = StudentsT::new(0.0, 1.0, freedom.into()).expect("there is a degree of freedom");
    t.inverse_cdf(1.0 - chance / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_those_of_the_printed_tables() {
        for (freedom, chance, t) in [
            (1, 0.05, 12.706),
            (2, 0.05, 4.303),
            (7, 0.05, 2.365),
            (14, 0.05, 2.145),
            (4, 0.001, 8.610),
            (13, 0.001, 4.221),
        ] {
            assert!((student(freedom, chance) - t).abs() < 1e-3, "{freedom}");
        }
    }

    /// A run of 100 a step on average, in which each step keeps `memory` of the last one's stray.
    fn run(random: &mut fastrand::Rng, count: usize, memory: f64, factor: f64) -> Estimate {
        let (mut sums, mut steps, mut stray) = (Batches::default(), Batches::default(), 0.0);
        for index in 0..100 + count {
            // Skewed, as step times are.
            let kick = -(1.0 - random.f64()).ln() - 1.0;
            stray = memory * stray + (1.0 - memory * memory).sqrt() * 3.0 * kick;
            if let Some(index) = index.checked_sub(100) {
                let batch = batch_of(index, count, count.min(BATCHES));
                sums[batch] += factor * (100.0 + stray);
                steps[batch] += 1.0;
            }
        }
        Estimate::of(&sums, &steps)
    }

    fn alarms_in_1000(count: usize, memory: f64, factor: f64) -> usize {
        let mut random = fastrand::Rng::with_seed(7);
        let mut alarm = || {
            let [a, b] = [1.0, factor].map(|factor| run(&mut random, count, memory, factor));
            (b.mean - a.mean).abs() > a.margin(&b, 0.05).unwrap()
        };
        (0..1000).filter(|_| alarm()).count()
    }

    #[test]
    fn like_runs_rarely_alarm_even_when_they_drift() {
        for (count, memory) in [(2, 0.0), (5, 0.0), (50, 0.5), (200, 0.9), (1000, 0.98)] {
            let alarms = alarms_in_1000(count, memory, 1.0);
            assert!(alarms <= 60, "{count} steps, {memory}: {alarms}");
        }
    }

    #[test]
    fn a_real_change_is_found() {
        for (count, memory, factor) in [(5, 0.0, 1.15), (50, 0.5, 1.06), (1000, 0.9, 1.04)] {
            let alarms = alarms_in_1000(count, memory, factor);
            assert!(alarms >= 900, "{count} steps, {memory}: {alarms}");
        }
    }
}
