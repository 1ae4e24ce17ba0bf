//! The evidence for steps, and how much of each kind it takes.

use tracer_store::event::{SpanToken, Tid};

use crate::meaning::Phase;

/// More than jobs accumulate micro-batches, and than models repeat a layer.
pub const MORE_THAN_LAYERS: usize = 257;

/// The start or the end of a span that tells of steps.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    pub tid: Tid,
    pub token: SpanToken,
    pub time_ns: i64,
    pub phase: Phase,
    pub is_start: bool,
    /// Whether it stands for an end that was not seen.
    pub is_lost: bool,
    /// How many ops and calls came before it, if all are seen.
    pub activity: Option<u64>,
}

/// What boundaries can be taken from, weakest first. Only the strongest seen so far is used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Clue {
    /// A server's step function, or a period of the operators.
    #[default]
    Unmarked,
    DataLoader,
    /// Optimizer calls in a job that shows no backward pass to group them by.
    LoneOptimizer,
    Backward,
    ZeroGrad,
    Optimizer,
    /// A framework's training function.
    Function,
    /// The span that the user named.
    Named,
}

impl Clue {
    /// After this many boundaries, no stronger clue is expected.
    pub fn proof(self) -> usize {
        match self {
            Clue::Optimizer | Clue::Function | Clue::Named => 1,
            // Gradients are not zeroed between micro-batches.
            Clue::ZeroGrad => 8,
            Clue::Backward | Clue::LoneOptimizer | Clue::DataLoader | Clue::Unmarked => {
                MORE_THAN_LAYERS
            }
        }
    }
}
