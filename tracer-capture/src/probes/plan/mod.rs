//! Decides where a library is probed. This is a pure function of the library's bytes.

mod cleanup;
mod collectives;
mod cuda;
mod planner;
mod python;
mod sites;
mod torch;

use tracer_common::probe::{Action, Condition};
use tracer_store::event::{CallClass, SpanKind};
use tracer_store::system::StallCause;

pub use self::collectives::of_nccl;
pub use self::collectives::{Members, Part};
pub use self::planner::plan;

/// How much to probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Everything,
    /// Few enough sites to give each a link of its own.
    Common,
}

#[derive(Clone, Debug)]
pub struct Brief {
    pub scope: Scope,
    /// The range or operator that starts a step, if the user has named one.
    pub step_on: Option<String>,
}

/// What a probed function means. `Name` is text in a plan, and interned once it is attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role<Name> {
    Span {
        kind: SpanKind,
        name: Name,
    },
    Call {
        class: CallClass,
        is_driver: bool,
        name: Name,
    },
    /// A thread that is in it is kept from its own work.
    Stall {
        cause: StallCause,
        detail: Option<&'static str>,
    },
    Collective(Part),
    /// Its hits say all that there is to know.
    Other,
}

impl<Name> Role<Name> {
    pub fn map_name<New>(&self, map: impl FnOnce(&Name) -> New) -> Role<New> {
        match *self {
            Self::Span { kind, ref name } => Role::Span {
                kind,
                name: map(name),
            },
            Self::Call {
                class,
                is_driver,
                ref name,
            } => Role::Call {
                class,
                is_driver,
                name: map(name),
            },
            Self::Stall { cause, detail } => Role::Stall { cause, detail },
            Self::Collective(part) => Role::Collective(part),
            Self::Other => Role::Other,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Site {
    pub file_offset: u64,
    pub action: Action,
    pub condition: Condition,
    pub emulated: bool,
    /// The file offset of a counter that the kernel raises while the site is probed, or zero.
    pub semaphore: u64,
}

#[derive(Debug)]
pub struct Function {
    pub role: Role<String>,
    pub sites: Vec<Site>,
    /// Whether it is part of the step probe.
    pub marks_steps: bool,
    /// Whether the sidecar sees the same, so that it is probed only where that does not serve.
    pub has_stub: bool,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub functions: Vec<Function>,
    /// What the plan leaves out that a user would expect, as sentences.
    pub gaps: Vec<String>,
    /// The same, of what the sidecar would see.
    pub gaps_without_stubs: Vec<String>,
}
