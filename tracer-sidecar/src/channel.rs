//! The sidecar's end of the memory that it shares with the collector.

use std::ffi::c_int;
use std::sync::atomic::Ordering;
use std::{mem, ptr};

use tracer_common::sidecar::{COLLECTOR_LOCK, Header, MAGIC, SIDECAR_LOCK, Shared, ring::Ring};

use crate::old_glibc;

const SIZE: usize = size_of::<Shared>();

pub struct Channel {
    shared: &'static Shared,
    fd: c_int,
    /// The job may close any descriptor and reuse its number, so each use checks for this file.
    identity: (libc::dev_t, libc::ino_t),
}

impl Channel {
    /// Maps the channel that `fd` names. If it is anything else, the descriptor is left alone.
    pub fn open(fd: c_int) -> Option<Self> {
        let status = status(fd)?;
        let mut magic = 0_u64;
        let at = mem::offset_of!(Shared, header.magic) as i64;
        // SAFETY: the read fills at most `magic`.
        let is_channel = status.st_size == SIZE as i64
            && unsafe { libc::pread(fd, (&raw mut magic).cast(), 8, at) } == 8
            && magic == MAGIC;
        if !is_channel {
            return None;
        }
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping of a file whose size is sealed. `Shared` is all atomics, and the
        // reference is only lent out for as long as `self` lives.
        let shared = unsafe {
            let address = libc::mmap(ptr::null_mut(), SIZE, access, libc::MAP_SHARED, fd, 0);
            if address == libc::MAP_FAILED {
                return None;
            }
            libc::madvise(address, SIZE, libc::MADV_DONTFORK);
            libc::madvise(address, SIZE, libc::MADV_DONTDUMP);
            &*address.cast::<Shared>()
        };
        let identity = (status.st_dev, status.st_ino);
        Some(Self {
            shared,
            fd,
            identity,
        })
    }

    pub fn header(&self) -> &Header {
        &self.shared.header
    }

    pub fn ring(&self) -> Ring<'_> {
        self.shared.ring()
    }

    /// Lets the collector see that we are here, until the channel is dropped or the job ends.
    pub fn announce(&self) {
        self.lock(libc::F_SETLK, SIDECAR_LOCK);
    }

    /// Whether the collector is alive and has not asked us to leave.
    pub fn is_wanted(&self) -> bool {
        self.header().stop_ns.load(Ordering::Relaxed) == 0
            && self
                .lock(libc::F_GETLK, COLLECTOR_LOCK)
                .is_some_and(|holder| c_int::from(holder.l_type) != libc::F_UNLCK)
    }

    pub fn descriptor(&self) -> Option<c_int> {
        self.has_descriptor().then_some(self.fd)
    }

    pub fn has_descriptor(&self) -> bool {
        status(self.fd).is_some_and(|status| (status.st_dev, status.st_ino) == self.identity)
    }

    fn lock(&self, command: c_int, byte: i64) -> Option<libc::flock> {
        let mut lock = libc::flock {
            l_type: libc::F_WRLCK as i16,
            l_whence: libc::SEEK_SET as i16,
            l_start: byte,
            l_len: 1,
            l_pid: 0,
        };
        // SAFETY: both commands take a pointer to a `flock`.
        (self.has_descriptor() && unsafe { libc::fcntl(self.fd, command, &raw mut lock) } == 0)
            .then_some(lock)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping any more, and the descriptor is still ours.
        unsafe {
            libc::munmap(ptr::from_ref(self.shared).cast_mut().cast(), SIZE);
            if self.has_descriptor() {
                libc::close(self.fd);
            }
        }
    }
}

fn status(fd: c_int) -> Option<libc::stat> {
    // SAFETY: the call fills a `stat`, which is plain data.
    unsafe {
        let mut status: libc::stat = mem::zeroed();
        (old_glibc::fstat(fd, &mut status) == 0).then_some(status)
    }
}
