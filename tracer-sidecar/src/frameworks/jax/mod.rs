//! Sees JAX. jaxlib binds its own calls and exports next to nothing, so the way in is the Python
//! type of its [`functions`], and `TraceMe` is found among its local symbols.

mod functions;
mod python;

use std::ffi::CStr;
use std::mem::transmute;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicUsize};

use tracer_common::sidecar::Header;
use tracer_common::sidecar::ops::role;

use self::functions::Functions;
use super::local_symbols::Loaded;
use super::traceme::{self, Label, Recorder, Use};
use super::{Entered, Framework, Level, Standing};
use crate::{linkage, process};

/// The second is jaxlib's before 0.6.
const LIBRARIES: [&[u8]; 2] = [b"libjax_common.so", b"xla_extension.so"];

const SYMBOLS: [&CStr; 10] = [
    c"_ZN3jax12_GLOBAL__N_117PjitFunction_TypeE",
    c"_ZN3jax20JaxPmapFunction_TypeE",
    c"_ZN3tsl8profiler12_GLOBAL__N_116g_session_activeE",
    c"_ZTVN3xla8profiler12_GLOBAL__N_110HostTracerE",
    c"_ZN3xla8profiler12_GLOBAL__N_110HostTracer5StartEv",
    traceme::SYMBOLS[0],
    traceme::SYMBOLS[1],
    traceme::SYMBOLS[2],
    traceme::SYMBOLS[3],
    traceme::SYMBOLS[4],
];

struct Jaxlib {
    /// Its variables that point to the types of `jit` and `pmap`, once it has made those.
    types: [Option<&'static AtomicUsize>; 2],
    traceme: Option<(traceme::Library, Start)>,
}

/// The virtual function through which the job's own profiler starts `TraceMe`.
struct Start {
    slot: &'static AtomicUsize,
    function: usize,
}

static JAXLIB: OnceLock<Jaxlib> = OnceLock::new();
static RECORDER: Recorder = Recorder::new();

struct Jax(&'static Jaxlib, Functions);

pub fn enter(_: &Header) -> Entered<'_> {
    let Some(loaded) = Loaded::find(&LIBRARIES) else {
        return Ok(None);
    };
    let jaxlib = JAXLIB.get_or_init(|| Jaxlib::read(&loaded));
    Ok(Some(Box::new(Jax(jaxlib, Functions::new(jaxlib.types)))))
}

pub fn leave_child() {
    RECORDER.leave_child();
    functions::leave_child();
    if let Some(jaxlib) = JAXLIB.get() {
        jaxlib.restore_slot();
    }
}

impl Framework for Jax {
    fn arrange(&mut self, level: Level, standing: &mut Standing) -> Result<(), String> {
        const UNSEEN: &str = "this jaxlib's jitted functions cannot be watched, so JAX's steps and \
            operators are missing: use one of its own wheels, on CPython with a GIL";
        let Self(jaxlib, functions) = self;
        if !functions.arrange() {
            standing.warnings.push(UNSEEN.into());
        }
        // Its profiler may start before any function has run, and must then get CUPTI.
        let found = jaxlib.traceme.as_ref().filter(|it| it.1.switch());
        // Many jobs only import JAX, and are spared `TraceMe`.
        if functions::have_run() || standing.is_expecting {
            RECORDER.arrange("jaxlib", found.map(|it| &it.0), level, standing);
        }
        Ok(())
    }
}

impl Drop for Jax {
    fn drop(&mut self) {
        RECORDER.leave();
        process::without_forks(|| self.0.restore_slot());
    }
}

impl Jaxlib {
    fn read(loaded: &Loaded) -> Self {
        let [jit, pmap, session, table, start, recorder @ ..] = loaded.symbols(SYMBOLS);
        let traceme = || {
            let function = start?.start;
            let slot = words(table?).find(|it| it.load(SeqCst) == function)?;
            let session = session.filter(|it| it.len() == size_of::<AtomicI32>())?;
            // SAFETY: the profiler's lock is a `std::atomic<int>`, and the rest are `TraceMe`'s.
            let library = unsafe {
                let session = AtomicI32::from_ptr(session.start as *mut i32);
                let addresses = recorder.map(|it| Some(it?.start));
                traceme::Library::new(addresses, || session.load(SeqCst) != 0, use_of)?
            };
            Some((library, Start { slot, function }))
        };
        Self {
            types: [jit, pmap].map(|it| words(it?).next()),
            traceme: traceme(),
        }
    }

    fn restore_slot(&self) {
        if let Some((_, Start { slot, function })) = &self.traceme
            && slot.load(SeqCst) == stand_in()
        {
            let _ = linkage::exchange(slot, stand_in(), *function);
        }
    }
}

/// Those of a symbol of jaxlib's.
fn words(symbol: Range<usize>) -> impl Iterator<Item = &'static AtomicUsize> {
    let count = symbol.len() / 8 * usize::from(symbol.start.is_multiple_of(8));
    // SAFETY: aligned words of a library that stays loaded.
    (0..count)
        .map(move |it| unsafe { AtomicUsize::from_ptr((symbol.start + 8 * it) as *mut usize) })
}

impl Start {
    /// Returns whether the slot leads to us.
    fn switch(&self) -> bool {
        if self.slot.load(SeqCst) == self.function {
            let _ =
                process::without_forks(|| linkage::exchange(self.slot, self.function, stand_in()));
        }
        self.slot.load(SeqCst) == stand_in()
    }
}

fn stand_in() -> usize {
    type Start = unsafe extern "C-unwind" fn(usize, usize) -> usize;
    unsafe extern "C-unwind" fn start(status: usize, tracer: usize) -> usize {
        let found = JAXLIB.get().and_then(|it| it.traceme.as_ref());
        let function = found.expect("its slot leads here").1.function;
        // SAFETY: the caller's arguments go to the function that it meant.
        RECORDER.give_way(|| unsafe { transmute::<usize, Start>(function)(status, tracer) })
    }
    start as *const () as usize
}

fn use_of(label: &Label) -> Use {
    match label.name {
        b"lower_sharding_computation" | b"backend_compile" | b"backend_compile_and_load" => {
            Use::As(role::COMPILER)
        }
        // Where Python waits for a result.
        b"np.asarray(jax.Array)" | b"BlockHostUntilReady" => Use::As(role::OP),
        name if functions::SPANS.iter().any(|it| name.starts_with(it)) => Use::Never,
        _ => Use::Detail,
    }
}
