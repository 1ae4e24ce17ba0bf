//! The device side of a capture: brings the sidecar in, and passes its records on.

use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow};
use tracer_store::Source;
use tracer_store::event::{ApiCall, CallClass, DeviceEvent};

use super::ledger::Ledger;
use super::relief::Relief;
use crate::sidecar::{Sidecar, State};

const LOSS_SOURCE: &str = "cupti";
const CLOCK_STEP_NS: u64 = 100_000;

enum Stage {
    /// The job has not loaded the CUDA driver, so there is nothing to inject for.
    NoDriver,
    Injecting(JoinHandle<Result<Sidecar>>),
    Connected(Box<Sidecar>, State),
    Over,
}

pub struct Device {
    stage: Stage,
    events: Vec<DeviceEvent>,
    stopping: bool,
    /// How far the wall clock had been stepped at the last look.
    step_ns: i64,
    /// When CUPTI began to record.
    pub live_since_ns: Option<i64>,
}

impl Device {
    pub fn on_demand() -> Self {
        Self::at(Stage::NoDriver)
    }

    pub fn launched(sidecar: Sidecar) -> Self {
        Self::at(Stage::Connected(Box::new(sidecar), State::Waiting))
    }

    pub fn off() -> Self {
        Self::at(Stage::Over)
    }

    fn at(stage: Stage) -> Self {
        Self {
            stage,
            events: Vec::new(),
            stopping: false,
            step_ns: 0,
            live_since_ns: None,
        }
    }

    pub fn driver_loaded(&mut self, pid: u32) {
        if matches!(self.stage, Stage::NoDriver) {
            self.stage = Stage::Injecting(thread::spawn(move || {
                Sidecar::inject(
                    pid,
                    crate::sidecar::Orders {
                        device: true,
                        ..Default::default()
                    },
                )
            }));
        }
    }

    /// Whether CUPTI is on its way, and worth waiting for.
    pub fn is_starting(&self) -> bool {
        matches!(
            self.stage,
            Stage::Injecting(_) | Stage::Connected(_, State::Starting)
        )
    }

    pub fn is_over(&self) -> bool {
        matches!(self.stage, Stage::NoDriver | Stage::Over)
    }

    pub fn stop(&mut self) {
        self.stopping = true;
        if let Stage::Connected(sidecar, _) = &mut self.stage {
            sidecar.stop();
        }
    }

    /// Returns whether there were records, in which case there may be more.
    pub fn poll(&mut self, ledger: &mut Ledger, relief: &mut Relief) -> bool {
        self.finish_injection(ledger);
        let Stage::Connected(sidecar, state) = &mut self.stage else {
            return false;
        };
        // The state is read first, so that an empty ring after `Left` is the end of the records.
        *state = sidecar.state();
        if let (State::Live { since_ns }, None) = (&*state, self.live_since_ns) {
            self.live_since_ns = Some(*since_ns);
            ledger.live(Source::Cupti, *since_ns);
        }

        sidecar.drain(ledger.recorder.names(), &mut self.events);
        for (reason, count) in sidecar.take_losses() {
            ledger.recorder.lost(LOSS_SOURCE, reason, count);
        }
        if !self.events.is_empty() {
            let step_ns = ledger.clock.wall_step_ns();
            if step_ns.abs_diff(self.step_ns) > CLOCK_STEP_NS {
                // Records that CUPTI held at that moment are shifted though they should not be.
                ledger.recorder.lost(LOSS_SOURCE, "wall clock stepped", 1);
                self.step_ns = step_ns;
            }
            for event in self.events.drain(..) {
                let event = undo_step(event, step_ns);
                if let DeviceEvent::Api(
                    call @ ApiCall {
                        class: CallClass::Launch,
                        ..
                    },
                ) = &event
                {
                    relief.saw_record(call);
                }
                ledger.recorder.device(event);
            }
            return true;
        }

        let note = match state {
            State::Unavailable(reason) => Some(std::mem::take(reason)),
            State::Left { note } => note.take(),
            State::Waiting | State::Starting | State::Live { .. } | State::Paused { .. } => {
                return false;
            }
        };
        if let Some(note) = note {
            ledger.warn(Source::Cupti, &note);
        }
        if !self.stopping && self.live_since_ns.is_some() {
            ledger
                .recorder
                .source_ended(Source::Cupti, ledger.clock.now());
        }
        self.stage = Stage::Over;
        false
    }

    fn finish_injection(&mut self, ledger: &mut Ledger) {
        self.stage = match std::mem::replace(&mut self.stage, Stage::Over) {
            Stage::Injecting(injection) if injection.is_finished() => {
                match injection
                    .join()
                    .unwrap_or_else(|_| Err(anyhow!("the injector failed")))
                {
                    Ok(sidecar) => Stage::Connected(Box::new(sidecar), State::Starting),
                    Err(error) => {
                        ledger.warn(Source::Cupti, &format!("no device activity: {error:#}"));
                        Stage::Over
                    }
                }
            }
            stage => return self.stage = stage,
        };
        if self.stopping {
            self.stop();
        }
    }
}

impl Drop for Device {
    /// An injection in progress is seen through, so that the job is left as it was found.
    fn drop(&mut self) {
        if let Stage::Injecting(injection) = std::mem::replace(&mut self.stage, Stage::Over) {
            let _ = injection.join();
        }
    }
}

/// Moves a record from a wall clock that has been stepped back onto the trace's clock.
fn undo_step(mut event: DeviceEvent, step_ns: i64) -> DeviceEvent {
    let times = match &mut event {
        DeviceEvent::Api(call) => [&mut call.start_ns, &mut call.end_ns],
        DeviceEvent::Kernel(it) => [&mut it.execution.start_ns, &mut it.execution.end_ns],
        DeviceEvent::Copy(it) => [&mut it.execution.start_ns, &mut it.execution.end_ns],
        DeviceEvent::Device(_) => return event,
    };
    for time in times.into_iter().filter(|time| **time != 0) {
        *time = time.saturating_sub(step_ns);
    }
    event
}
