//! Tests of the join and the writer, through what the crate exports.

mod calls;
mod capture;
mod clocks;
mod drafts;
mod edges;
mod files;
mod graphs;
mod inputs;
mod job;
mod limits;
mod places;
mod properties;
mod python_job;
mod replay;
mod spans;
mod steps;
mod unmarked;
mod watch;
mod windows;
