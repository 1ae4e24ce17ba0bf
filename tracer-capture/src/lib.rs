//! Captures a running job: plans probes, decides what is on, and turns the sources into events.
//!
//! [`attach`], [`accept`], [`launch`] and [`watch`] are the ways in. `ranks` runs one `session` for each
//! process. A session asks its `controller` what to do, and switches and drains its `sources`.
// Elsewhere captures are refused, and what only injection needs lies idle.
#![cfg_attr(not(target_arch = "x86_64"), allow(unused))]

pub mod caller;
mod clock;
mod console;
mod controller;
pub mod doctor;
mod exit;
mod interrupt;
mod monitors;
mod options;
mod perf;
pub mod probes;
mod python;
mod ranks;
mod ring;
mod session;
pub mod sidecar;
mod source_log;
mod sources;
mod start;
pub mod waiter;
pub mod windows;

pub use self::console::{has_advised_sudo, say};
pub use self::controller::Budget;
pub use self::options::{Level, Options};
pub use self::session::viewer::{Sight, Viewer};
pub use self::start::{Launched, accept, attach, launch, watch};
