//! Finding, probing and injecting a job.

pub mod sidecar;
