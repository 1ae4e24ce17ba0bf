//! What the coordinator and one session tell each other: the rank that the process has, and how
//! its steps are numbered. Both may change while it is recorded.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tracer_store::lockstep::Track;
use tracer_store::writer::Place;

/// What a process has shown while it was recorded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Work {
    #[default]
    Little,
    /// More than a launcher runs as it starts.
    Operators,
    StepsOrKernels,
}

#[derive(Clone, Default)]
pub struct Mailbox(Arc<Mutex<Messages>>);

#[derive(Default)]
pub struct Messages {
    pub instructions: Instructions,
    /// The ranks that the session has files of, or is about to. No other may be given them.
    pub held: Vec<i32>,
    pub stage: Stage,
    pub work: Work,
    pub track: Track,
}

/// From the coordinator.
#[derive(Clone, Default)]
pub struct Instructions {
    pub place: Option<Place>,
    pub world_size: Option<u32>,
    /// What is added to its count of steps, once that is known.
    pub shift: Option<i64>,
    /// Whether other captures have ranks whose steps could not be matched with its own.
    pub is_unmatched: bool,
    /// Set until the other ranks are ready, so that all begin together.
    pub must_wait: bool,
    /// Set while it may only be waiting for its workers to start, so that its time does not run.
    pub may_be_launcher: bool,
    /// Set when the process has become another rank, which another session is to record.
    pub must_end: bool,
    /// The answer to [`Stage::Ending`] for a process that is no rank.
    pub is_refused: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Stage {
    #[default]
    Arriving,
    Ready,
    /// It has no place, and waits to hear whether its work earns it one.
    Ending,
}

impl Mailbox {
    pub fn new(instructions: Instructions) -> Self {
        let mailbox = Self::default();
        mailbox.messages().instructions = instructions;
        mailbox
    }

    pub fn messages(&self) -> MutexGuard<'_, Messages> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
