//! Holds the system's events until their step, and so whether they are selected, is known.

use std::collections::VecDeque;

use tracer_store::rows::{Sink, SystemRow};
use tracer_store::system::SystemEvent;

use super::Output;
use crate::steps::Steps;

const MAX_WAITING: usize = 100_000;

#[derive(Clone, Default)]
pub struct SystemEvents(VecDeque<SystemEvent>);

impl SystemEvents {
    pub fn add(&mut self, event: SystemEvent) {
        self.0.push_back(event);
    }

    /// Writes those that are ready, and those that there is no room to hold.
    pub fn release(&mut self, steps: &mut Steps, out: &mut Output<impl Sink>) {
        while let Some(event) = self.0.front() {
            let needs_steps = out.selector.is_on() || matches!(event, SystemEvent::Sample(_));
            let end_ns = event.end_ns().min(out.coverage.window.end - 1);
            if needs_steps && end_ns >= steps.horizon() {
                if self.0.len() <= MAX_WAITING {
                    break;
                }
                steps.force(end_ns + 1);
                out.follow(steps);
            }
            self.0
                .pop_front()
                .into_iter()
                .for_each(|event| write(event, steps, out));
        }
    }
}

/// A stretch is cut to the windows. Counters are few, so like steps they are kept between windows.
fn write(mut event: SystemEvent, steps: &Steps, out: &mut Output<impl Sink>) {
    let (window, time_ns) = (&out.coverage.window, event.end_ns());
    let Some(times) = event.times_mut().cloned() else {
        let (is_sample, tid) = match &event {
            SystemEvent::Sample(it) => (true, it.thread.child.is_none().then_some(it.thread.tid)),
            _ => (false, None),
        };
        if window.contains(&time_ns) && (!is_sample || out.selector.keeps_op(time_ns)) {
            let step = is_sample.then(|| steps.index.at(tid, time_ns)).flatten();
            out.sink.system(SystemRow { step, event });
        }
        return;
    };
    let inside = times.start.max(window.start)..times.end.min(window.end);
    for part in out.selector.kept_parts(inside) {
        let mut event = event.clone();
        if let Some(times) = event.times_mut() {
            *times = part;
        }
        out.sink.system(SystemRow { step: None, event });
    }
}
