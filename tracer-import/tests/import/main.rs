//! Files go through `tracer_import::import`, and the tests ask questions of the trace that comes out.

// What the tests are written with.
mod checks;
mod imported;
mod inputs;
mod ncu_inputs;
mod samples;

mod analyses;
mod code;
mod damage;
mod diffs;
mod exports;
mod field;
mod folders;
mod links;
mod misleading;
mod ncu;
mod ncu_reports;
mod profilers;
mod properties;
mod recorded;
mod refusals;
mod servers;
mod unmarked;
mod verdicts;
