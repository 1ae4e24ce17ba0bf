//! Reads `TraceMe`, the recorder that TensorFlow and jaxlib each have a copy of. It has the
//! operators inside a program, which run on the framework's own threads.
//!
//! The recorder serves one profiler. We hold it only while the job has none, and the framework's
//! module has a profiler that starts call [`Recorder::give_way`] first. Its buffers have no limit,
//! so we empty them at every tick, whether or not the collector is there to read.

mod events;
mod threads;

use std::ffi::CStr;
use std::mem::transmute;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use tracer_common::sidecar::ops::{kind, role};

use self::events::Vector;
use self::threads::Threads;
use super::{Level, Standing};
use crate::sink::Thread;
use crate::{cupti, process};

/// What [`Library::new`] takes the addresses of.
pub const SYMBOLS: [&CStr; 5] = [
    c"_ZN3tsl8profiler8internal13g_trace_levelE",
    c"_ZN3tsl8profiler15TraceMeRecorder5ClearEv",
    c"_ZN3tsl8profiler15TraceMeRecorder7ConsumeEv",
    c"_ZNSt6vectorIN3tsl8profiler15TraceMeRecorder12ThreadEventsESaIS3_EED2Ev",
    c"_ZN3tsl8profiler24g_enable_source_locationE",
];

const OFF: i32 = -1;
/// The level of the frameworks' own profilers, and the lowest with operators.
const ON: i32 = 2;
/// With this many events in one tick we are falling behind, and switch it off for a while.
const FLOOD_EVENTS: usize = 250_000;
const FLOOD_REST: Duration = Duration::from_secs(1);

const GAVE_WAY: &str = "the job's own profiler has TraceMe, so the operators inside programs are \
    missing while it runs";
const FLOODED: &str = "the job makes TraceMe events faster than they can be read, so the operators \
    inside programs have gaps";

/// An event's name, what follows its `#`, and the name of its thread.
pub struct Label<'a> {
    pub name: &'a [u8],
    pub metadata: &'a [u8],
    pub thread: &'a [u8],
}

pub enum Use {
    /// One of [`role`].
    As(u32),
    /// As an annotation, when every operator is wanted.
    Detail,
    Never,
}

/// One copy of `TraceMe`.
pub struct Library {
    level: &'static AtomicI32,
    clear: unsafe extern "C" fn(),
    /// Returns the vector, which C++ does through a hidden first argument.
    consume: unsafe extern "C" fn(*mut Vector),
    destroy: unsafe extern "C" fn(*mut Vector),
    /// Later releases add the place in their source to each name, unless this is cleared.
    has_places: Option<&'static AtomicBool>,
    hash: Option<threads::Hash>,
    has_profiler: Box<dyn Fn() -> bool + Send + Sync>,
    use_of: fn(&Label) -> Use,
}

impl Library {
    /// # Safety
    /// The addresses must be those of [`SYMBOLS`], in a library that stays loaded.
    pub unsafe fn new(
        [level, clear, consume, destroy, has_places]: [Option<usize>; SYMBOLS.len()],
        has_profiler: impl Fn() -> bool + Send + Sync + 'static,
        use_of: fn(&Label) -> Use,
    ) -> Option<Self> {
        type OfVector = unsafe extern "C" fn(*mut Vector);
        // SAFETY: the caller vouches for the addresses, and the names spell out the arguments.
        unsafe {
            Some(Self {
                level: AtomicI32::from_ptr(level? as *mut i32),
                clear: transmute::<usize, unsafe extern "C" fn()>(clear?),
                consume: transmute::<usize, OfVector>(consume?),
                destroy: transmute::<usize, OfVector>(destroy?),
                has_places: has_places.map(|it| AtomicBool::from_ptr(it as *mut bool)),
                hash: threads::find_hash(),
                has_profiler: Box::new(has_profiler),
                use_of,
            })
        }
    }

    fn switch(&self, from: i32, to: i32) -> bool {
        let has_switched = self
            .level
            .compare_exchange(from, to, SeqCst, SeqCst)
            .is_ok();
        if let Some(has_places) = self.has_places.filter(|_| has_switched) {
            has_places.store(to == OFF, Relaxed);
        }
        has_switched
    }

    fn role(&self, label: &Label, level: Level) -> Option<u32> {
        let is_step = || label.metadata.windows(9).any(|it| it == b"step_num=");
        match (self.use_of)(label) {
            Use::As(role) => Some(role),
            Use::Never => None,
            Use::Detail if label.metadata.starts_with(b"hlo_op=") => Some(role::OP),
            // XLA follows each of its operators with one of these.
            Use::Detail if label.name.starts_with(b"end: ") => None,
            Use::Detail => (level == Level::Every || is_step()).then_some(role::ANNOTATION),
        }
    }
}

/// Our hold on a [`Library`].
pub struct Recorder {
    /// Locked only while the job cannot fork, since the library takes locks of its own.
    state: Mutex<State>,
    /// How many of the job's threads are starting a profiler.
    starting: AtomicU32,
}

struct State {
    held: Option<Held>,
    /// Why it was taken from us since the last tick.
    interruption: Option<&'static str>,
    rests_until: Option<Instant>,
    /// What we cannot make sense of. Final.
    unknown: Option<&'static str>,
}

struct Held {
    library: &'static Library,
    level: Level,
    threads: Threads,
}

impl Recorder {
    pub const fn new() -> Self {
        Self {
            state: Mutex::new(State {
                held: None,
                interruption: None,
                rests_until: None,
                unknown: None,
            }),
            starting: AtomicU32::new(0),
        }
    }

    /// Sends what has been recorded, and switches to `level`. To be repeated. `library` is `None`
    /// if it has not been found, or if the job's profiler could not make us give way.
    pub fn arrange(
        &self,
        framework: &str,
        library: Option<&'static Library>,
        level: Level,
        standing: &mut Standing,
    ) {
        let outcome = match library {
            Some(library) => self.switch(library, level, standing),
            None => Err("the symbols of its TraceMe are missing"),
        };
        if let Err(difference) = outcome {
            self.leave();
            standing.warnings.extend((level > Level::Steps).then(|| {
                format!(
                    "this {framework} is not one that systrace knows: {difference}. The trace has \
                     its steps, programs and device activity, but not the operators inside programs"
                )
            }));
        }
    }

    fn switch(
        &self,
        library: &'static Library,
        level: Level,
        standing: &mut Standing,
    ) -> Result<(), &'static str> {
        self.with_state(|state| {
            if level <= Level::Steps {
                state.release();
                state.interruption = None;
            } else if state.drain() > FLOOD_EVENTS {
                state.release();
                state.rests_until = Some(Instant::now() + FLOOD_REST);
            } else if state.rests_until.is_some_and(|it| Instant::now() < it) {
                state.interruption = Some(FLOODED);
            } else if state.held.is_none() && state.unknown.is_none() {
                let is_free = self.starting.load(SeqCst) == 0 && !(library.has_profiler)();
                if is_free && library.switch(OFF, ON) {
                    // SAFETY: as the library's own `Start` does. No profiler is reading.
                    unsafe { (library.clear)() };
                    let threads = Threads::new(library.hash);
                    state.held = Some(Held {
                        library,
                        level,
                        threads,
                    });
                } else {
                    state.interruption = Some(GAVE_WAY);
                }
            }
            standing.has_late_spans |= state.held.is_some();
            standing.is_interrupted |= state.interruption.is_some();
            standing
                .warnings
                .extend(state.interruption.take().map(String::from));
            state.unknown.map_or(Ok(()), Err)
        })
    }

    /// Runs `start`, which starts the job's own profiler, once that can have `TraceMe` and CUPTI.
    pub fn give_way<T>(&self, start: impl FnOnce() -> T) -> T {
        self.starting.fetch_add(1, SeqCst);
        process::contain(|| {
            self.with_state(|state| {
                state.interruption = state.held.as_ref().map(|_| GAVE_WAY);
                state.release();
            });
            cupti::rivals::give_way();
        });
        let result = start();
        self.starting.fetch_sub(1, SeqCst);
        result
    }

    pub fn leave(&self) {
        self.with_state(State::release);
    }

    /// Nobody would empty a forked child's buffers.
    pub fn leave_child(&self) {
        if let Some(held) = self.state.try_lock().ok().and_then(|mut it| it.held.take()) {
            held.library.switch(ON, OFF);
        }
    }

    fn with_state<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        process::without_forks(|| {
            work(&mut self.state.lock().unwrap_or_else(PoisonError::into_inner))
        })
    }
}

impl State {
    fn release(&mut self) {
        if self
            .held
            .as_ref()
            .is_some_and(|it| it.library.switch(ON, OFF))
        {
            self.drain();
        }
        self.held = None;
    }

    /// Empties the library's buffers, and returns how many events they had.
    fn drain(&mut self) -> usize {
        let Some(Held {
            library,
            level,
            threads,
        }) = &mut self.held
        else {
            return 0;
        };
        let (mut all, mut count, sink) = (Vector::default(), 0, Thread::current());
        // SAFETY: we are the only reader.
        unsafe { (library.consume)(&mut all) };
        let read = all.threads().and_then(|lists| {
            lists.iter().try_for_each(|list| {
                let thread = list.name()?;
                let tid = threads.tid_of(list.id())?;
                list.for_each(|text, start_ns, end_ns| {
                    count += 1;
                    let mut parts = text.splitn(2, |&it| it == b'#');
                    let [name, metadata] = [(); 2].map(|()| parts.next().unwrap_or_default());
                    let label = Label {
                        name,
                        metadata,
                        thread,
                    };
                    if let Some((tid, role)) = tid.zip(library.role(&label, *level)) {
                        let place = u64::from(tid) | u64::from(role) << 32;
                        let body = [place, start_ns as u64, end_ns as u64];
                        sink.named_after(kind::FINISHED, body, name);
                    }
                })
            })
        });
        // SAFETY: the library's own destructor, for what it has returned.
        unsafe { (library.destroy)(&mut all) };
        self.unknown = self.unknown.or(read.err());
        count
    }
}
