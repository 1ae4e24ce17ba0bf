//! Another process, seen from outside: its libraries, symbols, memory and stacks, and injection.
//!
//! All that is read of a process may be hostile. Only [`inject`] changes one.
// Elsewhere captures are refused, and what only injection needs lies idle.
#![cfg_attr(not(target_arch = "x86_64"), allow(unused))]

pub mod elf;
#[cfg(target_arch = "x86_64")]
pub mod inject;
pub mod job;
pub mod payload;
pub mod platform;
pub mod python;
