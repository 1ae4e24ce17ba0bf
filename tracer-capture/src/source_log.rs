//! Keeps the trace and the user told of the same things about each source.

use std::ops::Range;

use rustc_hash::FxHashMap;
use tracer_join::Recorder;
use tracer_store::Source;
use tracer_store::event::Tid;

use crate::clock::Clock;
use crate::console::Console;
use crate::exit::ExitWatch;
use crate::python::Sites;

/// NVML numbers devices in another way than CUDA, so only the UUID tells which is the job's.
#[derive(Clone, Copy)]
pub struct Gpu {
    pub device: u32,
    pub uuid: [u8; 16],
}

/// What every source writes to: its events go to `recorder`, and its state through the methods.
pub struct SourceLog {
    pub recorder: Recorder,
    pub console: Console,
    pub clock: Clock,
    /// The devices on which the job has been seen to run something.
    pub gpus: Vec<Gpu>,
    pub sites: Sites,
    /// When each thread last began a span, for those that have since the last poll.
    pub active_ns: FxHashMap<Tid, i64>,
    pub exit: ExitWatch,
    /// Every source that has been live, whether or not it still is.
    started: Vec<Source>,
    live: Vec<Source>,
    noted: Vec<Source>,
    said: Vec<String>,
}

impl SourceLog {
    pub fn new(recorder: Recorder, console: Console) -> Self {
        Self {
            recorder,
            console,
            clock: Clock::start(),
            gpus: Vec::new(),
            sites: Sites::default(),
            active_ns: FxHashMap::default(),
            exit: ExitWatch::default(),
            started: Vec::new(),
            live: Vec::new(),
            noted: Vec::new(),
            said: Vec::new(),
        }
    }

    pub fn live(&mut self, source: Source, time_ns: i64) {
        if !self.live.contains(&source) {
            self.live.push(source);
            self.recorder.source_live(source, time_ns);
        }
        if !self.has_started(source) {
            self.started.push(source);
        }
    }

    pub fn ended(&mut self, source: Source, time_ns: i64) {
        if self.live.contains(&source) {
            self.live.retain(|&it| it != source);
            self.recorder.source_ended(source, time_ns);
        }
    }

    /// Takes a stretch out of these sources' intervals, so that no step in it counts as probed.
    pub fn missed(&mut self, sources: &[Source], gap: Range<i64>) {
        for &source in sources {
            if self.live.contains(&source) {
                // Spans are given up at the gap's start, which must not pass for a step's end.
                self.recorder.source_ended(source, gap.start - 1);
                self.recorder.source_live(source, gap.end);
            }
        }
    }

    pub fn has_started(&self, source: Source) -> bool {
        self.started.contains(&source)
    }

    /// The system's do not count, as they show something of any process.
    pub fn has_any_source(&self) -> bool {
        Source::ALL.into_iter().any(|it| self.has_started(it))
    }

    /// Notes that a source is missing or reduced, and warns of it once.
    pub fn warn(&mut self, source: Source, note: &str) {
        if !self.noted.contains(&source) {
            self.noted.push(source);
        }
        self.recorder.source_note(source, note);
        if !self.said.iter().any(|said| said == note) {
            self.console.say(&format!("warning: {note}"));
            self.said.push(note.to_owned());
        }
    }

    /// Gives the reason for a source that never started, unless it has one already.
    pub fn explain_absence(&mut self, source: Source, note: &str) {
        if !self.has_started(source) && !self.noted.contains(&source) {
            self.noted.push(source);
            self.recorder.source_note(source, note);
        }
    }
}
