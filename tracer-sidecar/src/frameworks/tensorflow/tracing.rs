//! Notices that a `tf.function` is traced, which makes a graph and then a function of that.

use std::ffi::{CStr, c_char};
use std::hash::BuildHasher;
use std::mem::transmute;
use std::sync::Mutex;

use rustc_hash::FxBuildHasher;

use super::{Api, GRAPH_TO_FUNCTION, NEW_GRAPH};
use crate::process;

/// A function whose first call comes later than this was not traced for that call.
const PROMPT_NS: i64 = 500_000_000;

#[derive(Clone, Copy)]
struct Trace {
    /// The graph's address, and then the hash of its function's name.
    key: u64,
    start_ns: i64,
    end_ns: i64,
}

/// The latest of each. Nobody waits for the locks.
type Recent = Mutex<[Option<Trace>; 64]>;
static GRAPHS: Recent = Mutex::new([None; _]);
static FUNCTIONS: Recent = Mutex::new([None; _]);

fn add(recent: &Recent, key: u64, start_ns: i64) {
    if let Ok(mut all) = recent.try_lock() {
        // An entry with this key goes first, since a graph may lie where an earlier one did.
        let age =
            |it: &&mut Option<Trace>| it.map_or(0, |it| if it.key == key { -1 } else { it.end_ns });
        if let Some(place) = all.iter_mut().min_by_key(age) {
            let end_ns = process::now_ns();
            *place = Some(Trace {
                key,
                start_ns,
                end_ns,
            });
        }
    }
}

fn remove(recent: &Recent, key: u64) -> Option<Trace> {
    let mut all = recent.try_lock().ok()?;
    all.iter_mut().find_map(|it| it.take_if(|it| it.key == key))
}

/// For the first call of a function, which optimises and compiles it: since when that has gone on.
pub fn take(function: &[u8]) -> Option<i64> {
    let (trace, now_ns) = (
        remove(&FUNCTIONS, FxBuildHasher.hash_one(function))?,
        process::now_ns(),
    );
    Some(if now_ns - trace.end_ns < PROMPT_NS {
        trace.start_ns
    } else {
        now_ns
    })
}

pub unsafe extern "C-unwind" fn new_graph() -> usize {
    type New = unsafe extern "C-unwind" fn() -> usize;
    // SAFETY: it is the function that the caller meant.
    let graph = unsafe { transmute::<usize, New>(Api::found().functions[NEW_GRAPH])() };
    add(&GRAPHS, graph as u64, process::now_ns());
    graph
}

/// The ten arguments that are passed on the stack, which is where a structure this large goes too.
#[repr(C)]
pub struct Rest([usize; 10]);

pub unsafe extern "C-unwind" fn graph_to_function(
    graph: usize,
    name: *const c_char,
    third: usize,
    fourth: usize,
    fifth: usize,
    sixth: usize,
    rest: Rest,
) -> usize {
    type Convert = unsafe extern "C-unwind" fn(
        usize,
        *const c_char,
        usize,
        usize,
        usize,
        usize,
        Rest,
    ) -> usize;
    // SAFETY: the caller's arguments go to the function that it meant, and the name is a C string.
    unsafe {
        let convert = transmute::<usize, Convert>(Api::found().functions[GRAPH_TO_FUNCTION]);
        let function = convert(graph, name, third, fourth, fifth, sixth, rest);
        if let Some(trace) = remove(&GRAPHS, graph as u64) {
            let key = FxBuildHasher.hash_one(CStr::from_ptr(name).to_bytes());
            add(&FUNCTIONS, key, trace.start_ns);
        }
        function
    }
}
