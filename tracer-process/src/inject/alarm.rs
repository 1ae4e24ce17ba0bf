//! Keeps systrace from staying stopped while it holds one of the job's threads.
//!
//! Only the tracer can let a thread go, and nothing blocks `SIGSTOP`. But a timer's `SIGCONT` wakes
//! even a process that is stopped.

use std::sync::{Arc, Once};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{SigEvent, SigevNotify, Signal};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

const PERIOD: Duration = Duration::from_millis(50);

/// It rings until it is dropped.
pub fn set() -> Result<Timer> {
    static HANDLER: Once = Once::new();
    // A timer whose signal is ignored does not start again.
    HANDLER.call_once(|| drop(signal_hook::flag::register(libc::SIGCONT, Arc::default())));
    let event = SigEvent::new(SigevNotify::SigevSignal {
        signal: Signal::SIGCONT,
        si_value: 0,
    });
    let set = || {
        let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, event)?;
        timer.set(
            Expiration::Interval(PERIOD.into()),
            TimerSetTimeFlags::empty(),
        )?;
        nix::Result::Ok(timer)
    };
    set().context("cannot set a timer: raise `ulimit -i`")
}
