//! Wire records shared by the kernel, the job and the collector.
#![no_std]

pub mod operators;
pub mod probe;
pub mod sidecar;
pub mod stacks;
pub mod threads;
