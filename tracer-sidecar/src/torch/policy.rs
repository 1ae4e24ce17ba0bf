//! What is recorded just now. The sidecar's thread decides that, and the job's threads ask.

use std::ffi::CStr;
use std::hash::BuildHasher;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};

use rustc_hash::{FxBuildHasher, FxHashSet};
use tracer_common::operators;
use tracer_common::sidecar::ops::Pool;
use tracer_common::sidecar::{Header, order};

use super::{inputs, sink};
pub use crate::frameworks::Level;

/// It does no work of its own, but it is where `item()` waits for the device.
pub const SCALAR_READ: &CStr = c"aten::_local_scalar_dense";
/// Where a `GradScaler` ends a step.
pub const SCALER_UPDATE: &CStr = c"aten::_amp_update_scale_";

static LEVEL: AtomicU8 = AtomicU8::new(0);
static IS_OBSERVER: AtomicBool = AtomicBool::new(false);
static EVERY_OP: AtomicBool = AtomicBool::new(false);
static SHAPES: AtomicBool = AtomicBool::new(false);
/// The hash of the operator that starts a step, or zero.
static STEP_ON: AtomicU64 = AtomicU64::new(0);
static SKIPPED: OnceLock<FxHashSet<&[u8]>> = OnceLock::new();

/// Takes in the orders that are fixed for a capture.
pub fn prepare(header: &Header) {
    SKIPPED.get_or_init(|| operators::skipped().map(str::as_bytes).collect());
    EVERY_OP.store(header.is_ordered(order::EVERY_OP), Relaxed);
    SHAPES.store(header.is_ordered(order::SHAPES), Relaxed);
    set_observer(header.is_ordered(order::OBSERVER));
    let step_on: Vec<u8> = header.step_on().collect();
    let hash = is_operator(&step_on).then(|| FxBuildHasher.hash_one(&*step_on));
    STEP_ON.store(hash.unwrap_or(0), Relaxed);
}

pub fn set_level(level: Level) {
    LEVEL.store(level as u8, Release);
}

#[inline]
pub fn level() -> Level {
    [Level::Off, Level::Steps, Level::Working, Level::Every][usize::from(LEVEL.load(Acquire) & 3)]
}

pub fn set_observer(is_observer: bool) {
    IS_OBSERVER.store(is_observer, Relaxed);
}

/// Whether operators come from the callback alone.
#[inline]
pub fn is_observer() -> bool {
    IS_OBSERVER.load(Relaxed)
}

pub fn has_every_op() -> bool {
    EVERY_OP.load(Relaxed)
}

/// Whether every span has its inputs.
#[inline]
pub fn wants_shapes() -> bool {
    SHAPES.load(Relaxed)
}

/// Whether the next operator has them, as one of a sample.
#[inline(always)]
pub fn samples_shapes() -> bool {
    sink::pool().is_some_and(Pool::is_sampling) && inputs::can_be_read()
}

/// Whether a level needs to hear of each operator that is dispatched.
pub fn watches_dispatch(level: Level) -> bool {
    level > Level::Steps || level == Level::Steps && STEP_ON.load(Relaxed) != 0
}

#[inline]
pub fn wants_operator(level: Level, name: &[u8]) -> bool {
    let marks_steps = || match STEP_ON.load(Relaxed) {
        0 => name == SCALER_UPDATE.to_bytes(),
        hash => FxBuildHasher.hash_one(name) == hash,
    };
    let is_skipped = || SKIPPED.get().is_some_and(|skipped| skipped.contains(name));
    match level {
        Level::Off => false,
        Level::Steps => marks_steps(),
        // A stub sees scalar reads at their CUDA kernel. The observer cannot tell them apart.
        Level::Working => {
            is_operator(name) && !is_skipped()
                || is_observer() && name == SCALAR_READ.to_bytes()
                || marks_steps()
        }
        Level::Every => true,
    }
}

/// A range with no namespace, such as an `autograd.Function`'s, is none.
fn is_operator(name: &[u8]) -> bool {
    name.windows(2).any(|pair| pair == b"::")
}
