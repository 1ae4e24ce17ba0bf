//! Sees PyTorch through its linkage slots. An operator starts out with the callback, which learns
//! its name, and is then promoted to its stub or left out for good.

use tracer_common::sidecar::ops::kind;

use super::libtorch::Torch;
use super::policy::{self, Level};
use super::sink::Thread;
use super::stubs::{self, Mode};
use super::symbols::{
    BACKWARD, DEVICE_FAILURE, DEVICE_REPORT, DISPATCH_GATE, EVALUATION, FIRST_OPERATOR,
    HOST_FAILURE, HOST_NEW, NEXT_SEQUENCE, RANGE_CONSTRUCTOR, RANGE_GATE, SCALAR_READ, Symbols,
};
use super::{gates, memory, nodes, self_test, stacks};
use crate::linkage::Linkage;

const BOUND: &str = "this libtorch binds its own calls, so it has no linkage slots for stubs";

/// Dropping it leaves every slot as it was.
pub struct Slots {
    symbols: &'static Symbols,
    linkage: Linkage,
    has_memory: bool,
    /// Whether evaluations of autograd nodes can be had without the callback.
    has_nodes: bool,
    /// For each stub whose name the collector has been told, the level that its mode is for.
    decided: Vec<Option<Level>>,
    is_wanted: Vec<bool>,
}

impl Slots {
    /// Fails unless PyTorch is shown to pass through the gates.
    pub fn new(torch: &'static Torch, has_memory: bool) -> Result<Self, String> {
        let symbols = Symbols::of(torch).ok_or(BOUND)?;
        self_test::check_answers(torch)?;
        let mut linkage = Linkage::new(symbols);
        linkage.arrange(|symbol| [DISPATCH_GATE, RANGE_GATE].contains(&symbol))?;
        if !self_test::passes_gates(torch)? || !linkage.has_slot(BACKWARD) {
            return Err(BOUND.into());
        }
        if has_memory {
            memory::check(&mut linkage)?;
        }
        Ok(Self {
            symbols,
            has_nodes: nodes::is_prepared() && linkage.has_slot(EVALUATION),
            linkage,
            has_memory,
            decided: vec![None; symbols.all.len()],
            is_wanted: vec![false; symbols.all.len()],
        })
    }

    /// To be repeated, as operators show their names and libraries are loaded.
    pub fn arrange(&mut self, level: Level) -> Result<(), String> {
        self.is_wanted[DISPATCH_GATE] = policy::watches_dispatch(level);
        self.is_wanted[RANGE_GATE] = true;
        self.is_wanted[HOST_NEW..=DEVICE_REPORT].fill(self.has_memory && level > Level::Steps);
        let evaluates = self.has_nodes && level == Level::Every && !policy::is_observer();
        let links = self.has_nodes && stacks::are_on();
        self.is_wanted[HOST_FAILURE..=DEVICE_FAILURE].fill(level > Level::Steps);
        self.is_wanted[NEXT_SEQUENCE] = links;
        self.is_wanted[RANGE_CONSTRUCTOR] = evaluates;
        self.is_wanted[EVALUATION] = evaluates || links;
        stubs::set_mode(
            EVALUATION,
            if self.has_nodes {
                Mode::Frame
            } else {
                Mode::Never
            },
        );
        for stub in BACKWARD..self.decided.len() {
            if self.decided[stub] != Some(level) {
                self.decide(stub, level);
            }
        }
        gates::check_room()?;
        gates::open_for(level);
        self.linkage.arrange(|symbol| self.is_wanted[symbol])
    }

    fn decide(&mut self, stub: usize, level: Level) {
        let Some(name) = self.symbols.label(stub) else {
            return;
        };
        if self.decided[stub].is_none()
            && !Thread::current().named(kind::STUB_NAME, stub as u64, name)
        {
            return;
        }
        let is_observed = policy::is_observer() && level > Level::Steps;
        let mode = match stub {
            BACKWARD => Mode::Stub,
            SCALAR_READ if level == Level::Working && !policy::wants_operator(level, name) => {
                Mode::Stub
            }
            ..FIRST_OPERATOR => Mode::Never,
            _ if !policy::wants_operator(level, name) => Mode::Never,
            _ if is_observed => Mode::Callback,
            _ => Mode::Stub,
        };
        stubs::set_mode(stub, mode);
        (self.decided[stub], self.is_wanted[stub]) = (Some(level), mode == Mode::Stub);
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        shut();
    }
}

/// Makes every stand-in pass its calls through.
pub fn shut() {
    gates::open_for(Level::Off);
    let count = Symbols::found().map_or(0, |it| it.all.len());
    (0..count).for_each(|stub| stubs::set_mode(stub, Mode::Callback));
}
