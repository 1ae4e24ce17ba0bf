//! Finding, probing and injecting a job.

pub mod capture;
mod clock;
mod counters;
mod elf;
mod inject;
pub mod job;
pub mod probes;
mod python;
mod ring;
pub mod sidecar;
mod stacks;
mod threads;
pub mod windows;
