//! Builds the parts that run in the kernel and in the job.

mod ebpf;
mod sidecar;

fn main() {
    ebpf::build();
    sidecar::build();
}
