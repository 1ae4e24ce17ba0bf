//! Sends host events to the trace and to the controller's own count of steps.
//!
//! The sidecar's events and the probes' come through rings of their own. The join needs each
//! thread's in order, so the probes' wait here until the sidecar's have caught up with them.

use std::collections::VecDeque;
use std::ops::Range;

use rustc_hash::FxHashMap;
use tracer_join::{Recorder, SourceEvent, StepWatch};
use tracer_store::event::{BACKWARD, DeviceEvent, Ending, HostEvent, SpanKind, SpanToken, Tid};

use super::step_on::StepOn;
use crate::python::Stack;
use crate::sidecar::Observed;
use crate::source_log::SourceLog;

/// Only a job that writes nonsense to its ring holds up this many.
const MAX_HELD: usize = 1 << 20;

pub struct Router {
    pub watch: StepWatch,
    pub step_on: Option<StepOn>,
    /// The recorder's window. It also takes spans that open just before it.
    pub window: Option<Range<i64>>,
    /// Whether spans are rows, or only tell of steps.
    makes_rows: bool,
    /// Whether operators are recorded only now and then, and so cannot tell of steps.
    pub is_intermittent: bool,
    /// Whether a backward pass is a row too. torch.profiler shows none.
    pub shows_passes: bool,
    /// The probes' events, in order of time.
    held: VecDeque<HostEvent>,
    /// When each thread last began a span, since this was last taken.
    pub active_ns: FxHashMap<Tid, i64>,
}

impl Router {
    pub fn new(step_on: Option<&str>, makes_rows: bool) -> Self {
        Self {
            watch: StepWatch::new(step_on),
            step_on: step_on.map(StepOn::new),
            window: None,
            makes_rows,
            is_intermittent: false,
            shows_passes: true,
            held: VecDeque::new(),
            active_ns: FxHashMap::default(),
        }
    }

    /// Steps count from 0 again, as the trace's do.
    pub fn begin(&mut self, time_ns: i64) {
        self.watch = StepWatch::new(self.step_on_name());
        if self.is_intermittent {
            self.watch.only_marked();
        }
        self.window = Some(time_ns..i64::MAX);
    }

    pub fn device(&mut self, event: DeviceEvent, recorder: &mut Recorder) {
        if let Some(window) = &self.window {
            self.watch.device(&event, window);
        }
        recorder.device(event);
    }

    pub fn step_on_name(&self) -> Option<&str> {
        self.step_on.as_ref().map(|it| &*it.name)
    }

    pub fn is_recording(&self, time_ns: i64) -> bool {
        self.window.as_ref().is_some_and(|it| time_ns < it.end)
    }

    pub fn hold(&mut self, event: HostEvent) {
        let is_later = |it: &&HostEvent| it.time_ns() > event.time_ns();
        let later = self.held.iter().rev().take_while(is_later).count();
        self.held.insert(self.held.len() - later, event);
    }

    /// Passes on the probes' events up to a time.
    #[inline]
    pub fn release(&mut self, time_ns: i64, recorder: &mut Recorder) {
        loop {
            let is_full = self.held.len() > MAX_HELD;
            let Some(event) = self
                .held
                .pop_front_if(|it| is_full || it.time_ns() <= time_ns)
            else {
                return;
            };
            self.send(event, true, recorder);
        }
    }

    #[inline]
    pub fn observe(&mut self, observed: Observed, log: &mut SourceLog) {
        let (clock, recorder, sites) = (&log.clock, &mut log.recorder, &mut log.sites);
        let shift = |time_ns: i64| clock.since_epoch(time_ns as u64);
        let is_row = self.shows_passes || !matches!(observed, Observed::Backward(_));
        match observed {
            Observed::Event(mut event) | Observed::Backward(mut event) => {
                *event.time_ns_mut() = shift(event.time_ns());
                self.release(event.time_ns(), recorder);
                self.send(event, is_row, recorder);
            }
            Observed::Inputs { tid, token, inputs } => recorder.inputs(tid, token, &inputs),
            Observed::Allocation(mut allocation, key) => {
                allocation.time_ns = shift(allocation.time_ns);
                allocation.site = sites.get(key).map(|it| it.site);
                if self.is_recording(allocation.time_ns) {
                    recorder.allocation(allocation);
                }
            }
            Observed::OutOfMemory(mut allocation, key) => {
                allocation.time_ns = shift(allocation.time_ns);
                allocation.site = sites
                    .get(key)
                    .map(|it| it.site)
                    .or(recorder.site_of(allocation.tid));
                log.exit.failed = Some(allocation);
            }
            Observed::Stack {
                key,
                frames,
                is_cut,
            } => sites.define(key, &frames, is_cut, recorder),
            Observed::Source {
                tid,
                time_ns,
                event,
            } => {
                let time_ns = shift(time_ns);
                if let SourceEvent::Called(key) = event
                    && let Some(Stack { calls, .. }) = sites.stack(key)
                {
                    self.watch.stack(tid, calls);
                    recorder.stack(tid, calls);
                    if let Some(step_on) = &mut self.step_on {
                        step_on.has_seen_function |= calls.is_in_step_function();
                    }
                }
                if let Some(event) = event.resolve(|key| sites.get(key))
                    && self.is_recording(time_ns)
                {
                    recorder.source(tid, time_ns, event);
                }
            }
            Observed::Pass { tid, time_ns } => {
                let (time_ns, token) = (shift(time_ns), SpanToken(u64::MAX));
                let (kind, name) = (SpanKind::Autograd, recorder.names().intern(BACKWARD));
                let open = HostEvent::Open {
                    tid,
                    time_ns,
                    token,
                    kind,
                    name,
                };
                let close = HostEvent::Close {
                    tid,
                    time_ns: time_ns + 1,
                    token,
                    ending: Ending::Returned,
                };
                self.send(open, false, recorder);
                self.send(close, false, recorder);
            }
        }
    }

    #[inline]
    fn send(&mut self, event: HostEvent, is_row: bool, recorder: &mut Recorder) {
        let time_ns = event.time_ns();
        if let HostEvent::Open { tid, .. } = event {
            self.active_ns.insert(tid, time_ns);
        }
        if self.window.as_ref().is_none_or(|it| time_ns >= it.start) {
            self.watch.event(event, recorder.names());
            if let (Some(step_on), HostEvent::Open { name, .. }) = (&mut self.step_on, event) {
                step_on.saw(name);
            }
        }
        match self.is_recording(time_ns) {
            true if is_row && self.makes_rows => recorder.host(event),
            true => recorder.step_event(event),
            false => {}
        }
    }
}
