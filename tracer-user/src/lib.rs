//! Finding, probing and injecting a job.

pub mod capture;
mod clock;
mod inject;
pub mod job;
pub mod probes;
pub mod sidecar;
pub mod windows;
