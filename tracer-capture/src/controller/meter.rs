//! Works out what tracing costs one rank.
//!
//! A burst is over before a noisy machine lets its cost be measured, so what is recorded is counted
//! at cautious prices. Those are corrected only as far as a measurement surely contradicts them.

use std::collections::VecDeque;

use super::{Mode, Observations};

/// What each thing is taken to cost the job, in nanoseconds.
const HIT_NS: f64 = 4_000.0;
/// With the operators around it that are left out.
const STUBBED_NS: f64 = 250.0;
const OBSERVED_NS: f64 = 1_200.0;
const LAUNCH_NS: f64 = 4_000.0;
/// No measurement makes the prices lower than this share of themselves.
const LEAST_CORRECTION: f64 = 0.25;
/// Rates follow a job that changes, over this much time or this many steps.
const MEMORY_NS: f64 = 2e9;
const MEMORY_STEPS: f64 = 10.0;
/// How much longer than it takes a switch may hold the job up.
const AFTERMATH_NS: f64 = 5e7;
const RECENT_STEPS: usize = 64;

/// Running totals of what has been recorded.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub hits: u64,
    /// Spans, by what began them.
    pub stubbed: u64,
    pub observed: u64,
    pub launches: u64,
}

impl Usage {
    pub(super) fn host_ns(&self) -> f64 {
        self.hits as f64 * HIT_NS
            + self.stubbed as f64 * STUBBED_NS
            + self.observed as f64 * OBSERVED_NS
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    /// Each as a share of the time in which it is on. Steps are watched alone in the rests.
    pub ops: f64,
    pub device: f64,
    pub steps: f64,
    /// What the rank has paid in all, and how much of that for stalls at switches.
    pub spent_ns: f64,
    pub stalls_ns: f64,
    pub step_ns: Option<f64>,
    /// CUPTI goes on costing once it is off.
    pub cupti_lingers: bool,
    /// Everything that can be on is.
    pub is_whole: bool,
}

/// A cost over the recent time in which its source was on.
#[derive(Default)]
struct Rate {
    cost_ns: f64,
    on_ns: f64,
}

impl Rate {
    fn add(&mut self, cost_ns: f64, on_ns: f64, memory_ns: f64) {
        let kept = (-on_ns / memory_ns).exp();
        self.cost_ns = kept * self.cost_ns + cost_ns;
        self.on_ns = kept * self.on_ns + on_ns;
    }

    fn share(&self) -> f64 {
        match self.on_ns > 0.0 {
            true => self.cost_ns / self.on_ns,
            false => 0.0,
        }
    }
}

#[derive(Default)]
pub struct Meter {
    now_ns: i64,
    usage: Usage,
    ops: Rate,
    device: Rate,
    steps: Rate,
    spent_ns: f64,
    stalls_ns: f64,
    /// For how long sources have been on their way since the last undisturbed step.
    switching_ns: f64,
    recent_steps: VecDeque<i64>,
    /// The median and the slowest tenth of those, unless they have changed.
    quantiles: Option<[f64; 2]>,
}

impl Meter {
    pub fn new(now_ns: i64, usage: Usage) -> Self {
        Self {
            now_ns,
            usage,
            ..Self::default()
        }
    }

    pub fn saw_step(&mut self, dur_ns: i64, was_switching: bool) {
        if was_switching && let Some([_, slow_ns]) = self.quantiles() {
            // A checkpoint that spans a switch is not our doing.
            let most_ns = std::mem::take(&mut self.switching_ns) + AFTERMATH_NS;
            let stall_ns = (dur_ns as f64 - slow_ns).clamp(0.0, most_ns);
            self.stalls_ns += stall_ns;
            self.spent_ns += stall_ns;
            return;
        }
        if self.recent_steps.len() == RECENT_STEPS {
            self.recent_steps.pop_front();
        }
        self.recent_steps.push_back(dur_ns);
        self.quantiles = None;
    }

    /// `measured` is the 95% interval of what all sources together add to a step.
    pub fn costs(
        &mut self,
        now_ns: i64,
        seen: &Observations,
        measured: Option<(f64, f64)>,
    ) -> Costs {
        let elapsed_ns = (now_ns - std::mem::replace(&mut self.now_ns, now_ns)) as f64;
        let before = std::mem::replace(&mut self.usage, seen.usage);
        let host_ns = seen.usage.host_ns() - before.host_ns();
        let mut device_ns = (seen.usage.launches - before.launches) as f64 * LAUNCH_NS;
        let step_ns = self.quantiles().map(|[median_ns, _]| median_ns);
        let memory_ns = MEMORY_NS.max(MEMORY_STEPS * step_ns.unwrap_or(0.0));

        let has_device = seen.actual.is_some_and(|it| it.device);
        let device_on_ns = if has_device { elapsed_ns } else { 0.0 };
        self.device.add(device_ns, device_on_ns, memory_ns);
        if seen.cupti_lingers && !has_device {
            device_ns = device_ns.max(self.device.share() * elapsed_ns);
        }
        match seen.actual {
            Some(Mode { ops: true, .. }) => self.ops.add(host_ns, elapsed_ns, memory_ns),
            Some(_) => self.steps.add(host_ns, elapsed_ns, memory_ns),
            None => self.switching_ns += elapsed_ns,
        }

        let priced = self.ops.share() + self.device.share();
        let correction = match measured {
            Some((low, high)) if priced > 0.0 => {
                (priced.max(low).min(high) / priced).max(LEAST_CORRECTION)
            }
            _ => 1.0,
        };
        self.spent_ns += (host_ns + device_ns) * correction;
        Costs {
            ops: self.ops.share() * correction,
            device: self.device.share() * correction,
            steps: self.steps.share() * correction,
            spent_ns: self.spent_ns,
            stalls_ns: self.stalls_ns,
            step_ns,
            cupti_lingers: seen.cupti_lingers,
            is_whole: seen.is_whole,
        }
    }

    fn quantiles(&mut self) -> Option<[f64; 2]> {
        if self.quantiles.is_none() && !self.recent_steps.is_empty() {
            let mut steps = Vec::from(self.recent_steps.clone());
            steps.sort_unstable();
            self.quantiles = Some([5, 9].map(|tenths| steps[steps.len() * tenths / 10] as f64));
        }
        self.quantiles
    }
}
