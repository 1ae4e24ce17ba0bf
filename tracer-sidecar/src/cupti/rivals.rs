//! Gives CUPTI up to a profiler that the job starts itself.
//!
//! Such a profiler gets one try: torch.profiler never asks again once it has been refused. So its
//! linkage slots lead here, and its first call waits until we have left.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{mem, thread};

use super::api::Api;
use super::{library, subscription};
use crate::image::{self, Image};
use crate::linkage::{self, Linkage, StandIn, StandIns};
use crate::process;

pub const GAVE_WAY: &str = "another profiler in the job, such as torch.profiler, asked for CUPTI, \
    and systrace gave way to it; device activity is missing from then on";

/// CUPTI can take 15 s to start, and we cannot leave before it has.
const PATIENCE: Duration = Duration::from_secs(25);

/// None of the functions has more arguments, or any but integers and pointers.
type Entry = unsafe extern "C" fn(usize, usize, usize, usize) -> u32;

/// What a profiler may begin with.
const ENTRIES: [(&CStr, Entry); 8] = [
    (c"cuptiSubscribe", stand_in::<0>),
    (c"cuptiSubscribe_v2", stand_in::<1>),
    (c"cuptiSetThreadIdType", stand_in::<2>),
    (c"cuptiActivitySetAttribute", stand_in::<3>),
    (c"cuptiActivityRegisterCallbacks", stand_in::<4>),
    (c"cuptiActivityRegisterTimestampCallback", stand_in::<5>),
    (
        c"cuptiActivityEnableCudaEventDeviceTimestamps",
        stand_in::<6>,
    ),
    (c"cuptiActivityEnable", stand_in::<7>),
];
/// The first so many subscribe.
const SUBSCRIBING: usize = 2;

// Each side sets its own flag before it reads the other's, so one of them always sees the other.
static HAS_COME: AtomicBool = AtomicBool::new(false);
static IS_HELD: AtomicBool = AtomicBool::new(false);

static IS_WATCHED: AtomicBool = AtomicBool::new(false);
/// A profiler makes many calls, and waits in vain only in the first.
static HAS_WAITED: AtomicBool = AtomicBool::new(false);

static FUNCTIONS: OnceLock<Functions> = OnceLock::new();

/// Those of [`ENTRIES`] in the job's CUPTI, or zero.
struct Functions {
    addresses: [usize; ENTRIES.len()],
    major_version: Option<u32>,
}

impl Functions {
    fn find() -> Option<&'static Self> {
        let cupti = library::loaded_cupti()?.ok()?;
        let functions = Self {
            addresses: ENTRIES.map(|(name, _)| cupti.binding(name)),
            major_version: library::major_version(&cupti.path),
        };
        Some(FUNCTIONS.get_or_init(|| functions))
    }
}

impl StandIns for Functions {
    fn concerns(&self, library: &Image) -> bool {
        let mut needed = library.needed().map(|it| Path::new(OsStr::from_bytes(it)));
        needed.any(|it| {
            library::is_named(it, "libcupti") && library::major_version(it) == self.major_version
        })
    }

    fn find(&self, _: &[u8], symbol: &image::Symbol) -> Option<usize> {
        let number = ENTRIES.iter().position(|it| it.0 == symbol.name)?;
        (self.addresses[number] != 0).then_some(number)
    }

    fn get(&self, number: usize) -> StandIn {
        StandIn {
            address: ENTRIES[number].1 as usize,
            function: self.addresses[number],
            is_essential: true,
        }
    }
}

/// Looks out for a profiler for as long as it lives.
pub struct Watch {
    linkage: Option<Linkage>,
    has_looked: bool,
}

impl Watch {
    pub fn new() -> Self {
        HAS_COME.store(false, SeqCst);
        HAS_WAITED.store(false, SeqCst);
        IS_WATCHED.store(true, SeqCst);
        Self {
            linkage: None,
            has_looked: false,
        }
    }

    /// To be repeated, as libraries are loaded.
    pub fn arrange(&mut self) {
        // If the job has no CUPTI at first, it has one by the time that we use it.
        let is_first = !mem::replace(&mut self.has_looked, true);
        if self.linkage.is_none() && (is_first || Api::loaded().is_some()) {
            let functions = FUNCTIONS.get().or_else(Functions::find);
            self.linkage = functions.map(|it| Linkage::new(it));
        }
        // Where a slot cannot be had, a takeover is still noticed afterwards.
        let _ = self.linkage.as_mut().map(|it| it.arrange(|_| true));
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        IS_WATCHED.store(false, SeqCst);
        // Until its next CUDA call, an idle job has our subscription, which would keep others out.
        if let Some(linkage) = self.linkage.take().filter(|_| subscription::is_parked()) {
            linkage.leave_behind(|number| number < SUBSCRIBING);
            if !subscription::is_parked() {
                restore_slots();
            }
        }
    }
}

/// A watch that is alive goes on needing its slots.
pub fn restore_left_slots() {
    if !IS_WATCHED.load(SeqCst) {
        restore_slots();
    }
}

pub fn restore_slots() {
    if let Some(functions) = FUNCTIONS.get() {
        linkage::restore_lasting(functions);
    }
}

/// Whether a profiler has asked for CUPTI during this watch.
pub fn has_come() -> bool {
    HAS_COME.load(SeqCst)
}

/// A profiler that comes waits until this is dropped.
pub struct Hold(());

impl Hold {
    pub fn take() -> Result<Self, String> {
        IS_HELD.store(true, SeqCst);
        let hold = Self(());
        (!has_come()).then_some(hold).ok_or(GAVE_WAY.into())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        IS_HELD.store(false, SeqCst);
    }
}

/// Returns once CUPTI is free for the profiler that this thread is starting.
pub fn give_way() {
    if process::is_fork() || process::is_exiting() {
        return;
    }
    HAS_COME.store(true, SeqCst);
    let start = Instant::now();
    while IS_HELD.load(SeqCst) && !HAS_WAITED.load(SeqCst) {
        HAS_WAITED.fetch_or(start.elapsed() > PATIENCE, SeqCst);
        thread::sleep(Duration::from_millis(1));
    }
    subscription::end_parked();
}

unsafe extern "C" fn stand_in<const NUMBER: usize>(a: usize, b: usize, c: usize, d: usize) -> u32 {
    process::contain(give_way);
    // SAFETY: a slot leads here only once its function has been found. Registers that the function
    // does not take are ignored.
    unsafe {
        let function = FUNCTIONS.get().unwrap_unchecked().addresses[NUMBER];
        mem::transmute::<usize, Entry>(function)(a, b, c, d)
    }
}
