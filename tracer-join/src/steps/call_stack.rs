//! What an operator's Python stack tells of steps.

use std::hash::{BuildHasher, Hash};

use rustc_hash::FxBuildHasher;
use tracer_store::rows::StepPhase;

use super::named::FunctionName;
use super::servers::{self, Batch, Known};

#[derive(Clone, Debug, Default)]
pub struct CallStack {
    /// The same for the same lines in the same layers.
    pub(super) id: u64,
    /// Likewise, of the frames up to the outermost layer.
    pub(super) model: Option<u64>,
    /// Outermost first. An import has none.
    pub(super) path: Vec<Position>,
    pub(super) function: Option<InFunction>,
}

/// The part of a stack from the outermost function whose calls make steps.
#[derive(Clone, Debug)]
pub struct InFunction {
    pub kind: Kind,
    /// Stands for the frames above it. It differs only between calls.
    pub caller: u64,
    /// Its own frame comes first. Empty where `caller` differs between all steps.
    pub path: Vec<Position>,
    /// Where in the path a [`Known::TokenLoop`] is.
    pub token_loop: Option<usize>,
    pub phase: Option<StepPhase>,
    pub batch: Batch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// By `--step-on`.
    Named,
    Step,
    Sequel,
    Generation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Position {
    /// Stands for the function, and the layer that it calls.
    pub code: u64,
    pub instruction: u32,
}

/// How a thread moved from one operator to the next, in the outermost frame that differs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Move {
    Forward,
    Back,
    /// To another function or layer, from the same instruction.
    Sideways,
}

impl Move {
    /// With the depth of that frame.
    pub fn between(before: &[Position], now: &[Position]) -> Option<(usize, Self)> {
        let mut frames = before.iter().zip(now).enumerate();
        let (depth, (before, now)) = frames.find(|(_, (before, now))| before != now)?;
        Some(match before.code == now.code {
            false => (depth, Self::Sideways),
            true if now.instruction < before.instruction => (depth, Self::Back),
            true => (depth, Self::Forward),
        })
    }
}

/// One frame of a running job.
pub struct PythonCall<'a> {
    pub function: &'a str,
    /// Whether `function` has its class before it, as from Python 3.11.
    pub is_qualified: bool,
    pub file: &'a str,
    pub line: i32,
    /// It is greater further down in the function.
    pub instruction: u32,
    /// The address and the class of the `nn.Module` that it calls.
    pub module: Option<(u64, &'a str)>,
}

/// Takes a stack's frames, outermost first.
pub struct CallStackBuilder<'a> {
    step_on: Option<FunctionName<'a>>,
    stack: CallStack,
    /// Whether the innermost layer so far is of the class that `step_on` names.
    is_in_class: bool,
    phase: Option<StepPhase>,
}

impl<'a> CallStackBuilder<'a> {
    pub fn new(step_on: Option<&'a str>) -> Self {
        Self {
            step_on: step_on.map(FunctionName::new),
            stack: CallStack::default(),
            is_in_class: false,
            phase: None,
        }
    }

    pub fn frame(&mut self, call: &PythonCall) {
        let known = servers::known(call.function, call.file);
        let kind = match (self.step_on, known) {
            (Some(name), _) => name.is_of(call, self.is_in_class).then_some(Kind::Named),
            (None, known) => known.and_then(Kind::of),
        };
        if let Some((name, (_, class))) = self.step_on.zip(call.module) {
            self.is_in_class = name.is_of_class(class);
        }
        if let Some(Known::Phase(phase)) = known {
            self.phase.get_or_insert(phase);
        }
        let stack = &mut self.stack;
        if stack.function.is_none() {
            stack.function = kind.map(|kind| InFunction::new(kind, stack.id));
        }
        let code = mix(call.module.map(|it| it.0), (call.function, call.file));
        stack.id = mix(stack.id, (code, call.line));
        stack.model = stack.model.or(call.module.map(|_| stack.id));
        let instruction = call.instruction;
        stack.path.push(Position { code, instruction });
        if let Some(function) = &mut stack.function {
            match known {
                Some(Known::TokenLoop) => {
                    _ = function.token_loop.get_or_insert(function.path.len())
                }
                Some(Known::Batch(batch)) => function.batch = function.batch.max(batch),
                _ => {}
            }
            function.phase = self.phase;
            function.path.push(Position { code, instruction });
        }
    }

    pub fn finish(self) -> CallStack {
        self.stack
    }
}

impl CallStack {
    /// Whether it passes through a function whose calls make steps.
    pub fn is_in_step_function(&self) -> bool {
        self.function.is_some()
    }
}

impl Kind {
    pub fn of(known: Known) -> Option<Self> {
        match known {
            Known::Step => Some(Self::Step),
            Known::Sequel => Some(Self::Sequel),
            Known::Generation => Some(Self::Generation),
            Known::TokenLoop | Known::Phase(_) | Known::Batch(_) => None,
        }
    }
}

impl InFunction {
    pub fn new(kind: Kind, caller: u64) -> Self {
        Self {
            kind,
            caller,
            path: Vec::new(),
            token_loop: None,
            batch: Batch::default(),
            phase: None,
        }
    }
}

#[inline]
pub fn mix(first: impl Hash, second: impl Hash) -> u64 {
    FxBuildHasher.hash_one((first, second))
}
