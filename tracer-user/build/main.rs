//! Builds the parts that run in the kernel and in the job.

mod sidecar;

fn main() {
    sidecar::build();
}
