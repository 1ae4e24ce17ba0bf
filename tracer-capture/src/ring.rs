//! What the readers of the eBPF programs' rings have in common.

use std::io;
use std::os::fd::AsFd;

use aya::maps::{MapData, RingBuf};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// Hands over up to `limit` records, and tells whether that left the ring empty.
pub fn drain(ring: &mut RingBuf<MapData>, limit: usize, mut take: impl FnMut(&[u8])) -> bool {
    for _ in 0..limit {
        match ring.next() {
            Some(record) => take(&record),
            None => break,
        }
    }
    // A record that is still being written also stops the loop, with others behind it.
    let mut ring = [PollFd::new(ring.as_fd(), PollFlags::POLLIN)];
    poll(&mut ring, PollTimeout::ZERO) == Ok(0)
}

/// Whether loading a program, or making its ring, failed for want of root.
pub fn lacks_rights(error: &anyhow::Error) -> bool {
    let mut causes = error
        .chain()
        .filter_map(|it| it.downcast_ref::<io::Error>());
    causes.any(|cause| cause.raw_os_error() == Some(libc::EPERM))
}

/// The innermost cause, as the outer ones may hold the verifier's whole log. `--verbose` prints those.
pub fn reason(error: &anyhow::Error) -> String {
    log::debug!(target: "tracer_ebpf", "{error:#}");
    let cause = error.root_cause().to_string();
    cause.lines().next().unwrap_or_default().to_owned()
}
