//! Turns the time stamps of host events into `CLOCK_MONOTONIC`.

use std::collections::VecDeque;
use std::fs;

use crate::clock::monotonic_ns;

/// Readings that are closer together would give a noisy rate.
const LEAST_GAP_NS: i64 = 1_000_000;
const MAX_READINGS: usize = 1 << 14;

/// Both clocks at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub ticks: u64,
    pub ns: i64,
}

/// Whether the cycle counter is invariant and in step between cores. The kernel times itself by it
/// only then.
pub fn cycles_are_sound() -> bool {
    let source = fs::read("/sys/devices/system/clocksource/clocksource0/current_clocksource");
    cfg!(target_arch = "x86_64") && source.is_ok_and(|it| it == b"tsc\n")
}

impl Reading {
    pub fn now(uses_cycles: bool) -> Self {
        #[cfg(target_arch = "x86_64")]
        if uses_cycles {
            // SAFETY: every x86-64 processor has the instruction.
            let cycles = || unsafe { std::arch::x86_64::_rdtsc() };
            // The tightest of a few, in case the thread is interrupted in one.
            let tries = [(); 3].map(|()| (cycles(), monotonic_ns(), cycles()));
            let tightest = tries.into_iter().min_by_key(|it| it.2.wrapping_sub(it.0));
            let (before, ns, after) = tightest.unwrap_or(tries[0]);
            let ticks = before.midpoint(after);
            return Self { ticks, ns };
        }
        let ns = monotonic_ns();
        let ticks = ns as u64;
        Self { ticks, ns }
    }
}

/// Interpolates between readings, which follows any slewing of the system's clock.
pub struct Timeline {
    /// The stretch that the latest conversion fell in, and its nanoseconds a tick.
    from: Reading,
    to: Reading,
    rate: f64,
    later: VecDeque<Reading>,
}

impl Timeline {
    pub fn new(first: Reading) -> Self {
        Self {
            from: first,
            to: first,
            rate: 1.0,
            later: VecDeque::new(),
        }
    }

    pub fn add(&mut self, reading: Reading) {
        let last = self.later.back().unwrap_or(&self.to);
        if reading.ns - last.ns >= LEAST_GAP_NS && reading.ticks > last.ticks {
            self.later.push_back(reading);
        }
        if self.later.len() > MAX_READINGS {
            self.move_on();
        }
    }

    /// Time stamps are to come roughly in order.
    #[inline]
    pub fn ns(&mut self, ticks: u64) -> i64 {
        while ticks > self.to.ticks && self.move_on() {}
        let since = ticks.wrapping_sub(self.from.ticks) as i64;
        self.from
            .ns
            .saturating_add((since as f64 * self.rate) as i64)
    }

    fn move_on(&mut self) -> bool {
        let Some(next) = self.later.pop_front() else {
            return false;
        };
        (self.from, self.to) = (self.to, next);
        self.rate = (next.ns - self.from.ns) as f64 / (next.ticks - self.from.ticks) as f64;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_a_clock_whose_rate_changes() {
        let reading = |ticks, ns| Reading { ticks, ns };
        let mut timeline = Timeline::new(reading(1_000, 0));
        timeline.add(reading(1_003, 7));
        timeline.add(reading(4_001_000, 2_000_000));
        timeline.add(reading(12_001_000, 4_000_000));
        let times = [1_100, 4_001_000, 8_001_000, 12_001_400].map(|it| timeline.ns(it));
        assert_eq!(times, [50, 2_000_000, 3_000_000, 4_000_100]);
    }

    #[test]
    fn the_cycle_counter_gives_the_systems_time() {
        let mut timeline = Timeline::new(Reading::now(true));
        std::thread::sleep(std::time::Duration::from_millis(2));
        let middle = Reading::now(true);
        std::thread::sleep(std::time::Duration::from_millis(2));
        timeline.add(Reading::now(true));
        assert!(timeline.ns(middle.ticks).abs_diff(middle.ns) < 100_000);
    }
}
