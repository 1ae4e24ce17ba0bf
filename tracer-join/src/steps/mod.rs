//! Finds a job's steps: as its events stream in, or at once in a recording that is complete.

mod call_stack;
mod clues;
mod index;
mod named;
mod numbering;
mod python_spans;
mod servers;
mod signs;
mod streaming;
mod timetable;
mod unmarked;
mod watch;

pub use self::call_stack::{CallStack, CallStackBuilder, PythonCall};
pub use self::clues::Mark;
pub use self::named::{names_python_span, nearest_names};
pub use self::streaming::{Hold, Steps, Turn};
pub use self::timetable::{StepFinder, Timetable};
pub use self::watch::{StepSpans, StepWatch, WatchedStep};
