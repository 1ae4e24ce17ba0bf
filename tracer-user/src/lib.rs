//! Finding, probing and injecting a job.

pub mod capture;
mod clock;
pub mod job;
pub mod probes;
pub mod sidecar;
