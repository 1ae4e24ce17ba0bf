//! Events into rows: nesting, steps, links from kernels to operators, and idle causes.
//!
//! A capture's events stream through a [`Join`], which a [`Recorder`] ties to a writer. An import,
//! whose events are complete and in order, goes through [`Replay`].

pub mod communication;
pub mod demangle;
pub mod idle;
mod inference;
mod inputs;
pub mod intervals;
mod join;
pub mod live;
mod recorder;

pub use inputs::count_flops;
pub use join::*;
pub use recorder::Recorder;
