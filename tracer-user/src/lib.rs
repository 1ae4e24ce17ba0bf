//! Finding, probing and injecting a job.

mod inject;
pub mod sidecar;
