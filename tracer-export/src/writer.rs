//! What a format of timeline must be able to write.

use std::io::{self, Write};

use anyhow::Result;
use tracer_query::parts::RowGroup;

use crate::args::ArgList;
use crate::counters::Reading;
use crate::memory::Allocation;
use crate::slices::Slice;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Track {
    pub(crate) pid: i64,
    pub(crate) tid: i64,
}

/// One file format. A track is announced before its first use, and its slices come in order.
pub(crate) trait Writer {
    /// `groups` hold all of the rows that will come until the next rank.
    fn begin_rank(&mut self, groups: &[RowGroup]) -> Result<()>;
    fn process(&mut self, pid: i64, name: &str, label: &str, order: i64) -> io::Result<()>;
    fn thread(&mut self, track: Track, name: &str, order: i64) -> io::Result<()>;
    fn slice(&mut self, track: Track, slice: &Slice<'_>, args: &ArgList<'_>) -> io::Result<()>;
    /// `track` is the thread that made it, and `pid` the device or host that owns the memory.
    fn allocation(&mut self, track: Track, pid: i64, allocation: &Allocation) -> io::Result<()>;
    /// `pid` is the device or the host that it is of. A rank's readings come after its slices.
    fn counter(&mut self, pid: i64, reading: &Reading<'_>) -> io::Result<()>;
    /// Returns the number of arrows.
    fn finish(&mut self) -> io::Result<u64>;
    /// The size of the file so far.
    fn bytes(&self) -> u64;
}

/// Gathers a writer's small pieces, and counts them.
pub(crate) struct Output<'a> {
    pub(crate) pending: Vec<u8>,
    out: &'a mut dyn Write,
    passed_on: u64,
}

impl<'a> Output<'a> {
    pub(crate) fn new(out: &'a mut dyn Write) -> Self {
        Self {
            pending: Vec::new(),
            out,
            passed_on: 0,
        }
    }

    /// Where the next piece goes.
    pub(crate) fn room(&mut self) -> io::Result<&mut Vec<u8>> {
        if self.pending.len() >= 64 << 10 {
            self.pass_on()?;
        }
        Ok(&mut self.pending)
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.passed_on + self.pending.len() as u64
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        self.pass_on()?;
        self.out.flush()
    }

    fn pass_on(&mut self) -> io::Result<()> {
        self.out.write_all(&self.pending)?;
        self.passed_on += self.pending.len() as u64;
        self.pending.clear();
        Ok(())
    }
}
