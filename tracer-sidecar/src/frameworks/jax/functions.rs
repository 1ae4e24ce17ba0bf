//! Stands in for every call of a jitted function.
//!
//! Such a function has a pointer of its own that CPython calls. With one flag of its type cleared,
//! CPython calls the type's `tp_call` instead, as it does once a class is given a `__call__`. That
//! word leads here, and we pass the call on to the function's own pointer.

use std::ffi::CStr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use tracer_common::sidecar::ops::call;

use super::LIBRARIES;
use super::python::{Object, Python};
use crate::frameworks::calls::{self, Call};
use crate::image::{self, Image};
use crate::linkage::{self, Linkage, StandIn, StandIns};
use crate::process;
use crate::sink::Thread;

/// How the spans of each type's calls are named, by us and by `TraceMe`.
pub const SPANS: [&[u8]; 2] = [b"PjitFunction(", b"PmapFunction("];
const TYPE_NAMES: [&CStr; 2] = [c"PjitFunction", c"PmapFunction"];
const MODULES: [&CStr; 2] = [c"jaxlib._jax", c"jaxlib.xla_extension"];

// Where a `PyTypeObject` has `tp_call` and `tp_flags`, and `Py_TPFLAGS_HAVE_VECTORCALL`.
const CALL_OFFSET: usize = 128;
const FLAGS_OFFSET: usize = 168;
const HAS_OWN_POINTER: usize = 1 << 11;

/// Those of [`TYPE_NAMES`], or zero. jaxlib never frees them.
static TYPES: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
static HAVE_RUN: AtomicBool = AtomicBool::new(false);

pub fn have_run() -> bool {
    HAVE_RUN.load(Relaxed)
}

/// Dropping it leaves the types as they were.
pub struct Functions {
    variables: [Option<&'static AtomicUsize>; 2],
    /// For a jaxlib without those, until the types have been found.
    lookout: Option<Linkage>,
}

impl Functions {
    pub fn new(variables: [Option<&'static AtomicUsize>; 2]) -> Self {
        let python = Python::find().filter(|_| variables[0].is_none());
        let lookout = python.map(|it| Linkage::new(it));
        Self { variables, lookout }
    }

    /// To be repeated. Returns false if the calls cannot be seen.
    pub fn arrange(&mut self) -> bool {
        let Some(python) = Python::found() else {
            return false;
        };
        for (known, variable) in TYPES.iter().zip(self.variables) {
            known.fetch_max(variable.map_or(0, |it| it.load(SeqCst)), SeqCst);
        }
        if TYPES[0].load(SeqCst) == 0 {
            return self
                .lookout
                .as_mut()
                .is_none_or(|it| it.arrange(|_| true).is_ok());
        }
        self.lookout = None;
        types().all(|(object, call, flags)| {
            // Both words prove to be what they are taken for, before either is changed.
            let [theirs, ours] = [python.call as usize, stand_in as *const () as usize];
            let is_known = [theirs, ours].contains(&call.load(SeqCst))
                // SAFETY: it only reads the type's flags.
                && (0..3).any(|_| unsafe { (python.flags)(object) } == flags.load(SeqCst));
            if is_known {
                call.store(ours, SeqCst);
                flags.fetch_and(!HAS_OWN_POINTER, SeqCst);
            }
            is_known
        })
    }
}

impl Drop for Functions {
    fn drop(&mut self) {
        if !process::is_exiting() {
            restore();
        }
    }
}

pub fn leave_child() {
    restore();
    if let Some(python) = Python::found() {
        linkage::restore_lasting(python);
    }
}

fn restore() {
    for ((_, call, flags), python) in types().filter_map(|it| Some((it, Python::found()?))) {
        if call.load(SeqCst) == stand_in as *const () as usize {
            flags.fetch_or(HAS_OWN_POINTER, SeqCst);
            call.store(python.call as usize, SeqCst);
        }
    }
}

/// Each with its `tp_call` and its `tp_flags`.
fn types() -> impl Iterator<Item = (Object, &'static AtomicUsize, &'static AtomicUsize)> {
    let known = TYPES.iter().map(|it| it.load(SeqCst)).filter(|&it| it != 0);
    // SAFETY: a type is larger than that in every CPython.
    let word = |address: usize| unsafe { AtomicUsize::from_ptr(address as *mut usize) };
    known.map(move |it| (it, word(it + CALL_OFFSET), word(it + FLAGS_OFFSET)))
}

unsafe extern "C-unwind" fn stand_in(
    function: Object,
    arguments: Object,
    keywords: Object,
) -> Object {
    let (python, thread) = (
        Python::found().expect("it has been found"),
        Thread::current(),
    );
    let is_traced = thread.is_in_jit.replace(true);
    // SAFETY: the caller holds the GIL, and its arguments go to the function that it meant.
    let result = unsafe {
        calls::around(
            || !is_traced && begin(python, function),
            || (python.call)(function, arguments, keywords),
        )
    };
    thread.is_in_jit.set(is_traced);
    result
}

/// # Safety
/// The caller must hold the GIL, and `function` be of one of [`TYPES`].
unsafe fn begin(python: &Python, function: Object) -> bool {
    HAVE_RUN.store(true, Relaxed);
    // SAFETY: the caller vouches for both.
    unsafe {
        let module = python.attribute(function, c"__module__");
        // Those of `jax.numpy`, and the primitives, are jitted too.
        let is_jaxs = module.is_some_and(|it| it.text().starts_with(b"jax."));
        // One that was compiled ahead of time has no attributes.
        let name = (python.attribute(function, c"__name__"))
            .or_else(|| python.state(function, c"function_name"));
        let name = name.as_ref().map_or(&b""[..], |it| it.text());
        let is_pmap = Python::type_of(function) == TYPES[1].load(Relaxed);
        let call = Call {
            name: [SPANS[usize::from(is_pmap)], name, b")"],
            facts: if is_jaxs { 0 } else { call::IS_OWN_FUNCTION },
            ..Call::default()
        };
        call.begin()
    }
}

/// Without symbols, the types are looked up by name. That takes the GIL, which the job's thread
/// has when jaxlib is about to release it to run a program.
impl StandIns for Python {
    fn concerns(&self, library: &Image) -> bool {
        LIBRARIES.contains(&library.file_name())
    }

    fn find(&self, _: &[u8], symbol: &image::Symbol) -> Option<usize> {
        (symbol.name == c"PyEval_SaveThread").then_some(0)
    }

    fn get(&self, _: usize) -> StandIn {
        StandIn {
            address: release_gil as *const () as usize,
            function: self.release_gil as usize,
            is_essential: true,
        }
    }
}

unsafe extern "C" fn release_gil() -> Object {
    let python = Python::found().expect("it has been found");
    // SAFETY: the caller holds the GIL.
    unsafe {
        for (known, name) in TYPES.iter().zip(TYPE_NAMES).rev() {
            let found = MODULES
                .iter()
                .find_map(|module| python.type_in(module, name));
            known.fetch_max(found.unwrap_or(0), SeqCst);
        }
        (python.release_gil)()
    }
}
