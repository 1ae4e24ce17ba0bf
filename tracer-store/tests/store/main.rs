//! Tests of the join and the writer, through what the crate exports.

mod calls;
mod capture;
mod files;
mod job;
mod limits;
mod properties;
mod spans;
mod steps;
