//! The evidence for steps, and how much of each kind it takes.

use crate::meaning::Phase;

/// The start or the end of a span that tells of steps.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    pub time_ns: i64,
    pub phase: Phase,
    pub is_start: bool,
    /// How many ops and calls came before it, if all are seen.
    pub activity: Option<u64>,
}

/// What boundaries can be taken from, weakest first. Only the strongest seen so far is used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Clue {
    #[default]
    DataLoader,
    /// Optimizer calls in a job that shows no backward pass to group them by.
    LoneOptimizer,
    Backward,
    ZeroGrad,
    Optimizer,
    /// The span that the user named.
    Named,
}

impl Clue {
    /// After this many boundaries, no stronger clue is expected.
    pub fn proof(self) -> usize {
        match self {
            Clue::Optimizer | Clue::Named => 1,
            // Gradients are not zeroed between micro-batches.
            Clue::ZeroGrad => 8,
            // More than jobs accumulate.
            Clue::Backward | Clue::LoneOptimizer | Clue::DataLoader => 257,
        }
    }
}
