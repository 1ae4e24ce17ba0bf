//! The collector's end of the shared memory. The job can write to all of it, so nothing in it is
//! used as a length or an address.

use std::fs::File;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use memmap2::{MmapOptions, MmapRaw};
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use tracer_common::sidecar::ops::Pool;
use tracer_common::sidecar::ring::Corrupt;
use tracer_common::sidecar::{COLLECTOR_LOCK, Header, MAGIC, SIDECAR_LOCK, Shared};

const SIZE: usize = size_of::<Shared>();

pub struct Channel {
    file: File,
    map: MmapRaw,
    position: u64,
}

impl Channel {
    /// Lays out an empty memfd. The lock that shows that we are alive goes with `file`'s open file
    /// description, so the job must hold a different one.
    pub fn create(file: File) -> Result<Self> {
        let set_up = || -> Result<MmapRaw> {
            file.set_len(SIZE as u64)?;
            // If the job could shrink it, our next access would be a bus error.
            let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
            fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
            ensure!(
                file.metadata()?.len() == SIZE as u64,
                "the job changed its size"
            );
            fcntl(&file, FcntlArg::F_OFD_SETLK(&lock(COLLECTOR_LOCK)))?;
            Ok(MmapOptions::new().len(SIZE).map_raw(&file)?)
        };
        let map = set_up().context("cannot set up the memory that is shared with the job")?;
        let channel = Self {
            file,
            map,
            position: 0,
        };
        channel.header().magic.store(MAGIC, Ordering::Release);
        Ok(channel)
    }

    fn shared(&self) -> &Shared {
        // SAFETY: the mapping has this size for good, and `Shared` is all atomics.
        unsafe { &*self.map.as_ptr().cast() }
    }

    pub fn header(&self) -> &Header {
        &self.shared().header
    }

    pub fn ops(&self) -> &Pool {
        &self.shared().ops
    }

    /// False before the sidecar takes the channel, and once it or the job is gone.
    pub fn has_sidecar(&self) -> bool {
        let mut holder = lock(SIDECAR_LOCK);
        fcntl(&self.file, FcntlArg::F_OFD_GETLK(&mut holder)).is_err()
            || i32::from(holder.l_type) != libc::F_UNLCK
    }

    pub fn ask_to_leave(&self) {
        let now = SystemTime::UNIX_EPOCH
            .elapsed()
            .map_or(1, |now| now.as_nanos() as i64);
        let stop_ns = &self.header().stop_ns;
        let _ = stop_ns.compare_exchange(0, now, Ordering::Relaxed, Ordering::Relaxed);
    }

    /// Replaces `batch` with a private copy of the next unread words.
    pub fn peek(&self, batch: &mut Vec<u64>, limit: usize) -> Result<(), Corrupt> {
        batch.clear();
        batch.extend(self.shared().ring().peek(self.position)?.take(limit));
        Ok(())
    }

    pub fn advance(&mut self, words: usize) {
        self.position = self.position.wrapping_add(words as u64);
        self.shared().ring().release(self.position);
    }

    pub fn skip_to_end(&mut self) {
        self.position = self.shared().ring().end();
        self.advance(0);
    }

    pub fn is_drained(&self) -> bool {
        self.shared().ring().end() == self.position
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.ask_to_leave();
        // The job's children may hold the descriptor for weeks, and must not hold the memory.
        let free = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let _ = fallocate(&self.file, free, Shared::RECORDS_OFFSET as i64, SIZE as i64);
    }
}

fn lock(byte: i64) -> libc::flock {
    libc::flock {
        l_type: libc::F_WRLCK as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: byte,
        l_len: 1,
        l_pid: 0,
    }
}
