//! Switches one process's probes and sidecar, and passes what they see to the trace.

pub mod device;
pub mod host;
mod launch_probes;
pub mod libraries;
mod liveness;
mod router;
mod step_on;
pub mod stuck;
