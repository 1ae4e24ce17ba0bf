//! What the sidecar and the collector agree on.
//!
//! They share one sealed memfd, the channel: a page for the injector, a [`Header`], a ring of
//! device records and a ring of host events. Each side holds a lock on one byte of it, which tells
//! the other that it is alive, whatever namespaces lie between them.

pub mod calls;
pub mod ops;
pub mod record;
pub mod ring;

use core::ffi::CStr;
use core::sync::atomic::{AtomicI64, AtomicU8, AtomicU32, AtomicU64, Ordering};

use crate::stacks::PythonLayout;

/// Marks a channel. The last byte is the version of everything in this module.
pub const MAGIC: u64 = u64::from_le_bytes(*b"systrac\x0a");

/// Under launch, the environment variable that holds the inherited channel's descriptor.
pub const CHANNEL_VARIABLE: &str = "SYSTRACE_CHANNEL_FD";

/// The function that an injected thread calls, with the channel's descriptor.
pub const INJECTED_ENTRY: &CStr = c"systrace_injected";

/// The byte that the collector locks, with an open file description lock.
pub const COLLECTOR_LOCK: i64 = 0;
/// The byte that the sidecar locks, with a process lock, which forked children do not inherit.
pub const SIDECAR_LOCK: i64 = 1;

/// The `CUPTI_API_VERSION` of CUDA 12.6. Finalizing an earlier one can crash jobs that use graphs.
pub const FINALIZABLE_CUPTI: u32 = 24;

const RING_WORDS: usize = (32 << 20) / 8;
pub const NOTE_BYTES: usize = 1024;

/// The whole channel. Any bytes are a valid value, and either side may change them at any time.
#[repr(C)]
pub struct Shared {
    injector: [AtomicU8; 4096],
    pub header: Header,
    cursors: ring::Cursors,
    words: [AtomicU64; RING_WORDS],
    pub ops: ops::Pool,
}

impl Shared {
    /// Where the ring's records start in the file.
    pub const RECORDS_OFFSET: usize = core::mem::offset_of!(Self, words);

    pub fn ring(&self) -> ring::Ring<'_> {
        ring::Ring::new(&self.cursors, &self.words)
    }
}

/// The collector writes the fields before `phase`, and the sidecar the rest.
#[repr(C)]
pub struct Header {
    pub magic: AtomicU64,
    /// When the collector asked the sidecar to leave, or zero.
    pub stop_ns: AtomicI64,
    /// Under launch, the one process that may take the channel, or zero until that is known.
    pub launched_pid: AtomicU32,
    /// A set of [`order`]s.
    pub orders: AtomicU32,
    /// The operator that starts a step, if the user has named one.
    step_on: [AtomicU8; NOTE_BYTES],
    /// The job's [`PythonLayout`], once `stacks_epoch` is not zero.
    python: [AtomicU64; PythonLayout::WORDS],
    /// When this changes, the sidecar describes every Python stack anew.
    pub stacks_epoch: AtomicU64,
    phase: AtomicU32,
    pub live_since_ns: AtomicI64,
    pub paused_since_ns: AtomicI64,
    /// Set once a pause has left CUPTI attached, so that it may go on slowing the job.
    pub cupti_lingers: AtomicU32,
    /// `CUPTI_API_VERSION`, or zero until it has been ordered and found.
    pub cupti_version: AtomicU32,
    /// What the sidecar adds to CUPTI's correlation ids, and the newest sum.
    pub correlation_offset: AtomicU32,
    pub newest_correlation_id: AtomicU32,
    /// Set when it leaves because the job is exiting.
    pub job_exits: AtomicU32,
    /// One of [`tier`], from when steps are seen.
    pub tier: AtomicU32,
    /// Since when operators are on or, negated, off. Zero if they have never been on.
    pub ops_ns: AtomicI64,
    /// Set once `torch_note` says why the sidecar cannot see PyTorch.
    torch_refused: AtomicU32,
    torch_note: [AtomicU8; NOTE_BYTES],
    /// Set while spans may come that began earlier, as [`ops::kind::FINISHED`].
    pub has_late_spans: AtomicU32,
    /// Since when those are missing though operators are on or, negated, no longer. Else zero.
    pub interrupted_ns: AtomicI64,
    /// Lines that say what is missing of a framework, and how many bytes of them are whole.
    warnings: [AtomicU8; NOTE_BYTES],
    warnings_bytes: AtomicU32,
    /// Running totals, indexed by [`Dropped`].
    pub losses: [AtomicU64; Dropped::COUNT],
    note: [AtomicU8; NOTE_BYTES],
}

/// The bits of [`Header::orders`].
pub mod order {
    pub const DEVICE: u32 = 1;
    pub const OPS: u32 = 2;
    pub const EVERY_OP: u32 = 4;
    pub const SHAPES: u32 = 8;
    pub const MEMORY: u32 = 16;
    pub const CUPTI_VERSION: u32 = 32;
    /// Without it, PyTorch is left alone.
    pub const STEPS: u32 = 64;
    /// The observer records every operator, and no stub does.
    pub const OBSERVER: u32 = 128;
    /// Uprobes can do all that is asked, so a libtorch without slots is left to them.
    pub const SLOTS_ONLY: u32 = 256;
    /// Host events are timed by the cycle counter, and not by `CLOCK_MONOTONIC`.
    pub const CYCLES: u32 = 512;
    /// The job waits for the capture to begin, so nothing may wait for its first call.
    pub const AT_ONCE: u32 = 1024;
}

/// The values of [`Header::tier`].
pub mod tier {
    pub const STUBS: u32 = 1;
    pub const OBSERVER: u32 = 2;
}

fn write_note(slots: &[AtomicU8], note: &str) {
    let padded = note.bytes().chain(core::iter::repeat(0));
    for (slot, byte) in slots.iter().zip(padded) {
        slot.store(byte, Ordering::Relaxed);
    }
}

fn read_note(slots: &[AtomicU8]) -> impl Iterator<Item = u8> {
    let bytes = slots.iter().map(|byte| byte.load(Ordering::Relaxed));
    bytes.take_while(|&byte| byte != 0)
}

impl Header {
    pub fn is_ordered(&self, order: u32) -> bool {
        self.orders.load(Ordering::Acquire) & order != 0
    }

    pub fn set_step_on(&self, name: &str) {
        write_note(&self.step_on, name);
    }

    pub fn step_on(&self) -> impl Iterator<Item = u8> {
        read_note(&self.step_on)
    }

    /// The job's threads will follow their frames by it, so it must have been proved right.
    pub fn set_python(&self, layout: PythonLayout) {
        let words: [u64; PythonLayout::WORDS] = bytemuck::cast(layout);
        for (slot, word) in self.python.iter().zip(words) {
            slot.store(word, Ordering::Relaxed);
        }
        self.stacks_epoch.fetch_add(1, Ordering::Release);
    }

    pub fn python(&self) -> Option<PythonLayout> {
        let words = || self.python.each_ref().map(|it| it.load(Ordering::Relaxed));
        (self.stacks_epoch.load(Ordering::Acquire) != 0).then(|| bytemuck::cast(words()))
    }

    pub fn refuse_torch(&self, reason: &str) {
        write_note(&self.torch_note, reason);
        self.torch_refused.store(1, Ordering::Release);
    }

    pub fn torch_refusal(&self) -> Option<impl Iterator<Item = u8>> {
        (self.torch_refused.load(Ordering::Acquire) != 0).then(|| read_note(&self.torch_note))
    }

    /// `lines` must start with those of the last call.
    pub fn set_warnings(&self, lines: &str) {
        write_note(&self.warnings, lines);
        (self.warnings_bytes).store(lines.len() as u32, Ordering::Release);
    }

    pub fn warnings(&self) -> impl Iterator<Item = u8> {
        read_note(&self.warnings).take(self.warnings_bytes.load(Ordering::Acquire) as usize)
    }

    /// Moves to `phase`. The note is cut to fit.
    pub fn publish(&self, phase: Phase, note: &str) {
        write_note(&self.note, note);
        self.phase.store(phase as u32, Ordering::Release);
    }

    /// `None` if the word has been overwritten with something else.
    pub fn phase(&self) -> Option<Phase> {
        let word = self.phase.load(Ordering::Acquire);
        Phase::ALL.into_iter().find(|&phase| phase as u32 == word)
    }

    pub fn note(&self) -> impl Iterator<Item = u8> {
        read_note(&self.note)
    }

    pub fn count_loss(&self, loss: Dropped, count: u64) {
        self.losses[loss as usize].fetch_add(count, Ordering::Relaxed);
    }
}

/// How far the sidecar has come. The last three are final.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// It has not taken the channel.
    Absent,
    /// It waits for the job to initialise CUDA.
    Loaded,
    Starting,
    Live,
    /// CUPTI is off by order.
    Paused,
    /// Another capture holds the job.
    Busy,
    /// CUPTI cannot be had, and the note says why.
    Unavailable,
    Left,
}

impl Phase {
    const ALL: [Self; 8] = [
        Self::Absent,
        Self::Loaded,
        Self::Starting,
        Self::Live,
        Self::Paused,
        Self::Busy,
        Self::Unavailable,
        Self::Left,
    ];
}

/// The ways in which a record can fail to reach the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dropped {
    RingFull,
    ByCupti,
    InvalidRecord,
    UnknownClock,
    Unfinished,
    Exec,
}

impl Dropped {
    pub const COUNT: usize = Self::Exec as usize + 1;
}
