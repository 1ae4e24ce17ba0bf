//! Keeps inflation under a budget by probing in bursts.
//!
//! A burst is over before a noisy machine lets its cost be measured, so spending is counted at
//! cautious prices. Measurements raise those, and lower CUPTI's only once they are precise.

use std::collections::VecDeque;

use super::Mode;
use crate::capture::stopwatch::Share;

const SECOND: f64 = 1e9;
/// What each thing is taken to cost the job, in nanoseconds.
const HIT_NS: f64 = 4_000.0;
const OBSERVED_NS: f64 = 600.0;
const LAUNCH_NS: f64 = 4_000.0;
const SWITCH_NS: f64 = 3e6;
/// The part of the budget that is spent. The rest is for what the prices miss.
const SPENT: f64 = 0.85;
/// CUPTI stays on if it leaves this much of the budget for probing.
const LEFT_FOR_PROBES: f64 = 0.25;
/// A burst holds a few whole steps, and the device is watched for some time after it.
const BURST_STEPS: f64 = 3.0;
const BURST_NS: f64 = 0.08 * SECOND;
const WATCH_BURSTS: f64 = 2.0;
/// The first time, long enough for CUPTI's records to show how much the job launches.
const FIRST_WATCH_NS: f64 = 0.6 * SECOND;
const RECENT_STEPS: usize = 64;

/// Running totals of what has been recorded.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub hits: u64,
    pub observed: u64,
    pub launches: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// For this long so far, with every source on.
    Probing(f64),
    Watching(f64),
    Resting,
}

pub struct Budget {
    share: f64,
    stage: Stage,
    now_ns: i64,
    usage: Usage,
    mode: Mode,
    /// What has been earned less what has been spent.
    credit_ns: f64,
    /// What the current or latest burst has cost.
    burst_ns: f64,
    bursts: u32,
    /// For how long CUPTI has been on.
    device_ns: f64,
    recent_steps: VecDeque<i64>,
    /// CUPTI's share of the step time, once that is known to be too much to leave it on.
    pub too_dear: Option<f64>,
}

impl Budget {
    pub fn new(share: f64, now_ns: i64, usage: Usage) -> Self {
        Self {
            share,
            stage: Stage::Probing(0.0),
            now_ns,
            usage,
            mode: Mode::ALL,
            credit_ns: 0.0,
            burst_ns: 0.0,
            bursts: 0,
            device_ns: 0.0,
            recent_steps: VecDeque::new(),
            too_dear: None,
        }
    }

    /// Whether this burst may leave out the sites that have never fired. Now and then one takes
    /// them all, in case the job has changed.
    pub fn trusts_used_sites(&self) -> bool {
        !self.bursts.is_multiple_of(8)
    }

    /// A step during which a source was switched pays for any stall, as when CUPTI starts.
    pub fn saw_step(&mut self, dur_ns: i64, was_switching: bool) {
        if let Some(slow_ns) = self.step_ns(0.9).filter(|_| was_switching) {
            self.spend((dur_ns as f64 - slow_ns).max(0.0), true);
            return;
        }
        if self.recent_steps.len() == RECENT_STEPS {
            self.recent_steps.pop_front();
        }
        self.recent_steps.push_back(dur_ns);
    }

    /// `actual` is what is on, unless a source is on its way. `is_whole` says that everything that
    /// can be on is. `cupti` is its measured share.
    pub fn mode(
        &mut self,
        now_ns: i64,
        usage: Usage,
        actual: Option<Mode>,
        is_whole: bool,
        cupti: Option<Share>,
    ) -> Mode {
        let elapsed_ns = (now_ns - std::mem::replace(&mut self.now_ns, now_ns)) as f64;
        let before = std::mem::replace(&mut self.usage, usage);
        let is_in_burst = self.stage != Stage::Resting;
        self.credit_ns += SPENT * self.share * elapsed_ns;
        self.spend(
            (usage.hits - before.hits) as f64 * HIT_NS
                + (usage.observed - before.observed) as f64 * OBSERVED_NS,
            is_in_burst,
        );
        if actual.is_some_and(|mode| mode.device) {
            self.device_ns += elapsed_ns;
        }
        // Records come late, so each launch is paid for when its record does.
        let (priced, believed) = self.cupti_shares(cupti);
        if priced > 0.0 {
            let launches = (usage.launches - before.launches) as f64;
            self.spend(
                launches * LAUNCH_NS * believed / priced,
                is_in_burst || self.too_dear.is_some(),
            );
        }

        let length_ns = BURST_NS.max(BURST_STEPS * self.step_ns(0.5).unwrap_or(0.0));
        // Steps that are not known yet may be long ones.
        let has_steps = !self.recent_steps.is_empty();
        let first_watch_ns = if self.bursts == 0 {
            FIRST_WATCH_NS
        } else {
            0.0
        };
        self.stage = match self.stage {
            Stage::Probing(ns)
                if ns >= length_ns && (has_steps || self.burst_ns > 10.0 * SECOND * self.share) =>
            {
                Stage::Watching(0.0)
            }
            Stage::Probing(ns) => Stage::Probing(if is_whole { ns + elapsed_ns } else { 0.0 }),
            Stage::Watching(ns) if ns >= first_watch_ns.max(WATCH_BURSTS * length_ns) => {
                let is_dear = believed > (SPENT - LEFT_FOR_PROBES) * self.share;
                self.too_dear = is_dear.then_some(believed);
                Stage::Resting
            }
            Stage::Watching(ns) => Stage::Watching(ns + elapsed_ns),
            Stage::Resting if self.credit_ns >= self.burst_ns => {
                (self.burst_ns, self.bursts) = (0.0, self.bursts + 1);
                Stage::Probing(0.0)
            }
            Stage::Resting => {
                // The job may have begun to launch more since the last burst.
                if self.too_dear.is_none() && believed > SPENT * self.share {
                    self.too_dear = Some(believed);
                }
                Stage::Resting
            }
        };

        let mode = match self.stage {
            Stage::Probing(_) => Mode::ALL,
            Stage::Resting if self.too_dear.is_some() => Mode::OFF,
            Stage::Watching(_) | Stage::Resting => Mode::DEVICE,
        };
        let switches =
            u8::from(mode.ops != self.mode.ops) + u8::from(mode.device != self.mode.device);
        self.spend(f64::from(switches) * SWITCH_NS, true);
        self.mode = mode;
        mode
    }

    fn spend(&mut self, ns: f64, on_burst: bool) {
        self.credit_ns -= ns;
        self.burst_ns += if on_burst { ns } else { 0.0 };
    }

    /// CUPTI's share of the time that it is on: by the price of a launch, and all things considered.
    fn cupti_shares(&self, measured: Option<Share>) -> (f64, f64) {
        let priced = self.usage.launches as f64 * LAUNCH_NS / self.device_ns.max(BURST_NS);
        let believed = match measured {
            Some(it) if it.high - it.low < self.share => priced.clamp(it.low, it.high).max(0.0),
            Some(it) => priced.max(it.low),
            None => priced,
        };
        (priced, believed)
    }

    fn step_ns(&self, quantile: f64) -> Option<f64> {
        let mut steps = Vec::from(self.recent_steps.clone());
        steps.sort_unstable();
        let step = steps.get((steps.len() as f64 * quantile) as usize)?;
        Some(*step as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP_NS: i64 = 10_000_000;

    /// Five minutes of a job whose costs are the budget's prices, and which stalls whenever CUPTI
    /// starts. Returns its inflation, and the shares of steps with ops and with the device.
    fn run(launches: u64, stall_ns: i64) -> (f64, f64, f64) {
        const STEPS: i64 = 30_000;
        let (mut usage, mut now_ns, mut last) = (Usage::default(), 0, Mode::ALL);
        let mut budget = Budget::new(0.01, 0, usage);
        let (mut probed, mut watched) = (0.0, 0.0);
        for _ in 0..STEPS {
            let mode = budget.mode(now_ns, usage, Some(last), last == Mode::ALL, None);
            let (hits, launches) = (500 * u64::from(mode.ops), launches * u64::from(mode.device));
            let stall_ns = stall_ns * i64::from(mode.device && !last.device);
            let dur_ns =
                STEP_NS + stall_ns + (hits as f64 * HIT_NS + launches as f64 * LAUNCH_NS) as i64;
            budget.saw_step(dur_ns, mode != last);
            usage.hits += hits;
            usage.launches += launches;
            probed += f64::from(mode.ops) / STEPS as f64;
            watched += f64::from(mode.device) / STEPS as f64;
            (now_ns, last) = (now_ns + dur_ns, mode);
        }
        (
            now_ns as f64 / (STEPS * STEP_NS) as f64 - 1.0,
            probed,
            watched,
        )
    }

    #[test]
    fn a_cheap_cupti_stays_on_and_probes_get_the_rest() {
        let (inflation, probed, watched) = run(5, 0);
        assert!((0.005..0.01).contains(&inflation), "{inflation}");
        assert!(probed > 0.01 && watched > 0.999, "{probed} {watched}");
    }

    #[test]
    fn a_dear_cupti_is_sampled_and_its_stalls_are_paid_for() {
        for stall_ns in [0, 300_000_000] {
            let (inflation, probed, watched) = run(200, stall_ns);
            assert!((0.004..0.01).contains(&inflation), "{inflation}");
            assert!(probed > 0.0 && watched < 0.1, "{probed} {watched}");
        }
    }
}
