//! Feeds arbitrary bytes to each decoder of what a job controls. Property tests and the fuzzer
//! share these. Each panics on a fault, and returns how many things it decoded.

mod bytes;
mod files;
mod hits;
mod pipeline;
mod rings;
#[cfg(target_arch = "x86_64")]
mod seccomp;

use self::bytes::Bytes;
use self::pipeline::Pipeline;

pub type Target = fn(&[u8]) -> usize;

pub const TARGETS: &[(&str, Target)] = &[
    ("device-ring", rings::device_ring),
    ("observer-ring", rings::observer_ring),
    ("hits", hits::hits),
    ("library", files::library),
    ("mapped-library", files::mapped_library),
    ("python", files::python),
    ("text", files::text),
    #[cfg(target_arch = "x86_64")]
    ("seccomp", seccomp::filter),
];
