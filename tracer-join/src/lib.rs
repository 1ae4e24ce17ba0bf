//! Events into rows: nesting, steps, links from kernels to operators, and idle causes.
//!
//! A capture's events stream through a [`Join`]. An import, whose events are complete and in order,
//! goes through [`Replay`]. They share what names mean (`meaning`) and how `steps` are found. Both
//! give their rows to a sink, and only [`Recorder`] knows that the sink may be a writer of files.

mod backlog;
mod collectives;
pub mod communication;
pub mod demangle;
mod flight;
pub mod frames;
pub mod idle;
mod inputs;
pub mod intervals;
mod lineage;
pub mod live;
mod meaning;
pub mod programs;
mod recorder;
mod replay;
mod steps;
mod stream;
mod time;

pub use inputs::count_flops;
pub use recorder::Recorder;
pub use replay::{Described, Launch, Replay, Sourced, WholeCall, WholeSpan};
pub use steps::{
    CallStack, CallStackBuilder, PythonCall, StepFinder, StepWatch, Timetable, WatchedStep,
    nearest_names,
};
pub use stream::{Join, Selection, SourceEvent, Whereabouts};
pub use time::is_interval;
