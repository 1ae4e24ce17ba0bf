//! Turns CUPTI's times into Unix time. They are that already, unless torch.profiler has run in
//! the job: it sets CUPTI's clock to the processor's cycle counter, and never sets it back.

use crate::process;

const YEAR_NS: u64 = 365 * 24 * 3600 * 1_000_000_000;
/// Several seconds' worth.
const CYCLES_MARGIN: u64 = 10_000_000_000;

/// Both clocks at one moment.
#[derive(Clone, Copy)]
pub struct Reading {
    cycles: u64,
    unix_ns: i64,
}

impl Reading {
    pub fn now() -> Self {
        // SAFETY: every x86-64 processor has the instruction.
        let cycles = || unsafe { std::arch::x86_64::_rdtsc() };
        let read = || {
            let (before, unix_ns, after) = (cycles(), process::now_ns(), cycles());
            (
                after.wrapping_sub(before),
                Self {
                    cycles: before.midpoint(after),
                    unix_ns,
                },
            )
        };
        // The tighter of two, in case the thread was interrupted.
        std::cmp::min_by_key(read(), read(), |&(spread, _)| spread).1
    }
}

/// The capture so far.
#[derive(Clone, Copy)]
pub struct Clock {
    pub start: Reading,
    pub latest: Reading,
}

impl Clock {
    /// Zero, CUPTI's mark for a missing time, stays zero. `None` is a time on neither clock.
    pub fn unix_ns(&self, time: u64) -> Option<i64> {
        let Self { start, latest } = *self;
        if time == 0 || time.abs_diff(latest.unix_ns as u64) < YEAR_NS {
            return Some(time as i64);
        }
        let earliest = start.cycles.saturating_sub(CYCLES_MARGIN);
        if !(earliest..latest.cycles.saturating_add(CYCLES_MARGIN)).contains(&time) {
            return None;
        }
        let cycles = i128::from(latest.cycles) - i128::from(start.cycles);
        let ago = (i128::from(latest.cycles) - i128::from(time))
            * i128::from(latest.unix_ns - start.unix_ns);
        Some(latest.unix_ns - ago.checked_div(cycles)? as i64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn converts_cycles_and_passes_unix_time() {
        const EPOCH: i64 = 1_800_000_000_000_000_000;
        const BOOT: u64 = 5_000_000_000_000;
        let clock = Clock {
            start: Reading {
                cycles: BOOT,
                unix_ns: EPOCH,
            },
            latest: Reading {
                cycles: BOOT + 3_000_000,
                unix_ns: EPOCH + 1_000_000,
            },
        };
        assert_eq!(clock.unix_ns(0), Some(0));
        assert_eq!(clock.unix_ns(EPOCH as u64 + 7), Some(EPOCH + 7));
        assert_eq!(clock.unix_ns(BOOT + 300), Some(EPOCH + 100));
        assert_eq!(clock.unix_ns(BOOT / 2), None);
    }
}
