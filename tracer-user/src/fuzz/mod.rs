//! Feeds arbitrary bytes to each decoder of what a job controls. Property tests and the fuzzer
//! share these. Each panics on a fault, and returns how many things it decoded.

mod bytes;
mod files;
mod pipeline;

pub(crate) use self::bytes::Bytes;
pub(crate) use self::pipeline::Pipeline;

pub type Target = fn(&[u8]) -> usize;

pub const TARGETS: &[(&str, Target)] = &[
    ("device-ring", crate::sidecar::fuzz::device_ring),
    ("observer-ring", crate::sidecar::fuzz::observer_ring),
    ("hits", crate::probes::fuzz::hits),
    ("library", files::library),
    ("mapped-library", files::mapped_library),
    ("python", files::python),
    ("text", files::text),
    #[cfg(target_arch = "x86_64")]
    ("seccomp", crate::inject::fuzz_filter),
];
