//! The trace's clock: Unix time as it stood when the capture began, running on monotonically.

use nix::time::{ClockId, clock_gettime};

#[derive(Clone, Copy, Debug)]
pub struct Clock {
    /// The wall clock less `CLOCK_MONOTONIC`. NTP slews both alike; only a step changes this.
    offset_ns: i64,
}

impl Clock {
    pub fn start() -> Self {
        Self {
            offset_ns: measure_offset(),
        }
    }

    pub fn now(&self) -> i64 {
        monotonic_ns() + self.offset_ns
    }

    pub fn since_epoch(&self, monotonic_ns: u64) -> i64 {
        monotonic_ns as i64 + self.offset_ns
    }

    pub fn monotonic(&self, time_ns: i64) -> i64 {
        time_ns.saturating_sub(self.offset_ns)
    }

    /// How far the wall clock, which CUPTI reads, has been stepped since the start.
    pub fn wall_jump_ns(&self) -> i64 {
        const NOISE_NS: i64 = 100_000;
        let step = measure_offset() - self.offset_ns;
        if step.abs() > NOISE_NS { step } else { 0 }
    }
}

pub fn monotonic_ns() -> i64 {
    read(ClockId::CLOCK_MONOTONIC)
}

/// The wall clock less `CLOCK_MONOTONIC`, by the tightest of a few readings.
pub fn measure_offset() -> i64 {
    let readings = [(); 5].map(|()| {
        let before = read(ClockId::CLOCK_MONOTONIC);
        let wall = read(ClockId::CLOCK_REALTIME);
        let spread = read(ClockId::CLOCK_MONOTONIC) - before;
        (spread, wall - before - spread / 2)
    });
    readings.into_iter().min().map_or(0, |(_, offset)| offset)
}

fn read(clock: ClockId) -> i64 {
    let time = clock_gettime(clock).expect("Linux has this clock");
    time.tv_sec() * 1_000_000_000 + time.tv_nsec()
}
