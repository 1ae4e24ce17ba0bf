//! Sees PyTorch's steps and operators, while the collector orders it.
//!
//! The way in is PyTorch's own linkage slots. They lead to the [`gates`], which let the
//! [`callbacks`] hear of what is wanted, and for the operators that the job uses, to the [`stubs`].

mod callbacks;
mod gates;
mod global;
mod inputs;
mod libtorch;
mod memory;
mod nodes;
pub mod policy;
mod self_test;
mod slots;
mod stubs;
mod symbols;

use tracer_common::sidecar::ops::kind;
use tracer_common::sidecar::{Header, order};

use self::libtorch::Torch;
use self::slots::Slots;
use self::symbols::Symbols;
use crate::frameworks::{Entered, Framework, Level, Standing};
use crate::sink::{self, Thread};
use crate::{linkage, process, stacks};

struct PyTorch<'a> {
    torch: &'static Torch,
    header: &'a Header,
    /// From the first arrangement, which has a ring to test itself with.
    way: Option<Way>,
}

enum Way {
    Slots(Slots),
    Callbacks(global::Callbacks, Option<memory::Hooks>),
}

pub fn enter(header: &Header) -> Entered<'_> {
    let Some(torch) = Torch::find()? else {
        return Ok(None);
    };
    // A capture that has not asked for shapes only goes without its samples of them.
    let shapes = inputs::check(torch);
    if header.is_ordered(order::SHAPES) {
        shapes?;
    }
    process::watch_exit_before_libtorch();
    policy::prepare(header);
    let way = None;
    Ok(Some(Box::new(PyTorch { torch, header, way })))
}

pub fn leave_child() {
    policy::set_level(Level::Off);
    slots::shut();
    global::note_fork();
    if let Some(symbols) = Symbols::found() {
        linkage::restore_lasting(symbols);
    }
}

impl Framework for PyTorch<'_> {
    fn arrange(&mut self, level: Level, standing: &mut Standing) -> Result<(), String> {
        let has_memory = self.header.is_ordered(order::MEMORY);
        let way = match &mut self.way {
            Some(way) => way,
            none => none.insert(Way::Slots(Slots::new(self.torch, has_memory)?)),
        };
        if level > policy::level() {
            Thread::current().mark(kind::MEMORY_GAP, &[]);
        }
        policy::set_level(level);
        standing.is_observer |= policy::is_observer();
        match way {
            Way::Slots(slots) => slots.arrange(level),
            Way::Callbacks(callbacks, memory) => {
                callbacks.arrange(level);
                memory.iter_mut().try_for_each(|it| it.arrange(level))
            }
        }
    }

    fn recover(&mut self, reason: String) -> Result<(), String> {
        let is_last = matches!(self.way, Some(Way::Callbacks(..)));
        if is_last || self.header.is_ordered(order::SLOTS_ONLY) {
            return Err(reason);
        }
        self.way = None;
        policy::set_level(Level::Off);
        policy::set_observer(true);
        let has_memory = self.header.is_ordered(order::MEMORY);
        let memory = has_memory.then(|| memory::Hooks::new(self.torch));
        let callbacks = global::Callbacks(self.torch);
        self.way = Some(Way::Callbacks(callbacks, memory.transpose()?));
        Ok(())
    }
}

impl Drop for PyTorch<'_> {
    fn drop(&mut self) {
        policy::set_level(Level::Off);
    }
}
