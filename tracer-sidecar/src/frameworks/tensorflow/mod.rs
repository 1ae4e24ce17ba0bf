//! Sees TensorFlow. Python runs every eager operator and every `tf.function` through the C
//! function `TFE_Execute`, whose linkage slot leads here. `TraceMe` has the operators of graphs.

mod tracing;

use std::ffi::{CStr, c_char, c_int};
use std::mem::transmute;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tracer_common::sidecar::Header;
use tracer_common::sidecar::ops::{call, role};

use super::calls::{self, Call};
use super::local_symbols::Loaded;
use super::traceme::{self, Label, Recorder, Use};
use super::{Entered, Framework, Level, Standing};
use crate::image::{self, Image};
use crate::linkage::{self, Linkage, StandIn, StandIns};

/// Either has the C API, itself or through a library that it needs.
const LIBRARIES: [&[u8]; 2] = [b"libtensorflow_cc.so.2", b"_pywrap_tensorflow_internal.so"];
/// What `fit` calls for each batch, in Keras 3 and before.
const KERAS_STEPS: [&[u8]; 3] = [
    b"one_step_on_data",
    b"multi_step_on_iterator",
    b"train_function",
];

const EXECUTE: usize = 0;
const START_PROFILER: usize = 1;
const NEW_GRAPH: usize = 2;
const GRAPH_TO_FUNCTION: usize = 3;
const STOOD_IN_FOR: [&CStr; 4] = [
    c"TFE_Execute",
    c"_ZN3tsl8profiler12ProfilerLock7AcquireEv",
    c"TF_NewGraph",
    c"TF_GraphToFunctionWithControlOutputs",
];

struct Api {
    /// Those of [`STOOD_IN_FOR`], or zero.
    functions: [usize; STOOD_IN_FOR.len()],
    /// Each takes an operator and a status.
    name: unsafe extern "C" fn(usize, usize) -> *const c_char,
    input_count: unsafe extern "C" fn(usize, usize) -> c_int,
    traceme: Option<traceme::Library>,
}

static API: OnceLock<Option<Api>> = OnceLock::new();
static RECORDER: Recorder = Recorder::new();
/// Many jobs load TensorFlow only for `tf.data` or TensorBoard, and are spared `TraceMe`.
static RUNS_FUNCTIONS: AtomicBool = AtomicBool::new(false);

/// `None` for one without the C API.
struct TensorFlow(Option<(&'static Api, Linkage)>);

pub fn enter(_: &Header) -> Entered<'_> {
    let Some(loaded) = Loaded::find(&LIBRARIES) else {
        return Ok(None);
    };
    let api = API.get_or_init(|| Api::find(&loaded)).as_ref();
    let linked = api.map(|api| (api, Linkage::new(api)));
    Ok(Some(Box::new(TensorFlow(linked))))
}

pub fn leave_child() {
    RECORDER.leave_child();
    if let Some(Some(api)) = API.get() {
        linkage::restore_lasting(api);
    }
}

impl Framework for TensorFlow {
    fn arrange(&mut self, level: Level, standing: &mut Standing) -> Result<(), String> {
        const UNSEEN: &str = "TensorFlow's linkage slots cannot be had, so its steps and operators \
            are missing: use one of its own wheels, with no other tool attached";
        let linked = self.0.as_mut().and_then(|(api, linkage)| {
            let is_linked = linkage.arrange(|_| true).is_ok() && linkage.has_slot(EXECUTE);
            is_linked.then_some((*api, linkage))
        });
        let Some((api, linkage)) = linked else {
            RECORDER.leave();
            standing.warnings.push(UNSEEN.into());
            return Ok(());
        };
        if RUNS_FUNCTIONS.load(Relaxed) || standing.is_expecting {
            let library = api
                .traceme
                .as_ref()
                .filter(|_| linkage.has_slot(START_PROFILER));
            RECORDER.arrange("TensorFlow", library, level, standing);
        }
        Ok(())
    }
}

impl Drop for TensorFlow {
    fn drop(&mut self) {
        RECORDER.leave();
    }
}

impl Api {
    fn find(loaded: &Loaded) -> Option<Self> {
        let library = loaded.open()?;
        // SAFETY: the C API's signatures, a name that spells out its own, and `TraceMe`'s symbols.
        unsafe {
            let has_session: Option<unsafe extern "C" fn() -> bool> =
                library.function(c"_ZN3tsl8profiler12ProfilerLock16HasActiveSessionEv");
            let addresses = traceme::SYMBOLS.map(|name| library.function(name));
            Some(Self {
                functions: STOOD_IN_FOR.map(|name| library.binding(name)),
                name: library.function(c"TFE_OpGetName")?,
                input_count: library.function(c"TFE_OpGetFlatInputCount")?,
                traceme: has_session
                    .and_then(|it| traceme::Library::new(addresses, move || it(), use_of)),
            })
        }
    }

    /// A slot leads to a stand-in only once this has been found.
    fn found() -> &'static Self {
        API.get()
            .and_then(Option::as_ref)
            .expect("it has been found")
    }

    /// # Safety
    /// The arguments must be those of a call of `TFE_Execute`.
    unsafe fn begin(&self, op: usize, status: usize) -> bool {
        // SAFETY: an operator keeps its name. Neither function fails, so the status stays as it is.
        let (name, inputs) = unsafe {
            let name = CStr::from_ptr((self.name)(op, status));
            (name.to_bytes(), (self.input_count)(op, status))
        };
        let Some(function) = function_of(name) else {
            let name = [name, b"", b""];
            return Call {
                name,
                ..Call::default()
            }
            .begin();
        };
        RUNS_FUNCTIONS.store(true, Relaxed);
        let trains = if KERAS_STEPS.contains(&function) {
            call::TRAINS
        } else {
            0
        };
        let call = Call {
            name: [b"tf.function(", function, b")"],
            facts: call::IS_OWN_FUNCTION | trains,
            inputs: inputs as u32,
            traced_ns: tracing::take(name),
        };
        call.begin()
    }
}

impl StandIns for Api {
    fn concerns(&self, library: &Image) -> bool {
        let has = |word: &[u8]| library.file_name().windows(word.len()).any(|it| it == word);
        has(b"tensorflow") || has(b"_pywrap_tf")
    }

    fn find(&self, _: &[u8], symbol: &image::Symbol) -> Option<usize> {
        let number = STOOD_IN_FOR.iter().position(|&it| it == symbol.name)?;
        (self.functions[number] != 0).then_some(number)
    }

    fn get(&self, number: usize) -> StandIn {
        let address = match number {
            EXECUTE => execute as *const (),
            START_PROFILER => start_profiler as *const (),
            NEW_GRAPH => tracing::new_graph as *const (),
            _ => tracing::graph_to_function as *const (),
        };
        StandIn {
            address: address as usize,
            function: self.functions[number],
            is_essential: true,
        }
    }
}

unsafe extern "C-unwind" fn execute(op: usize, results: usize, count: usize, status: usize) {
    type Execute = unsafe extern "C-unwind" fn(usize, usize, usize, usize);
    let api = Api::found();
    // SAFETY: the caller's arguments go to the function that it meant.
    unsafe {
        let function = transmute::<usize, Execute>(api.functions[EXECUTE]);
        calls::around(
            || api.begin(op, status),
            || function(op, results, count, status),
        );
    }
}

/// A profiler takes its lock before it touches `TraceMe` or CUPTI.
unsafe extern "C-unwind" fn start_profiler(result: usize) -> usize {
    type Acquire = unsafe extern "C-unwind" fn(usize) -> usize;
    let function = Api::found().functions[START_PROFILER];
    // SAFETY: as above.
    RECORDER.give_way(|| unsafe { transmute::<usize, Acquire>(function)(result) })
}

/// `train_step`, of `__inference_train_step_1486`. The number differs from trace to trace. Under a
/// gradient tape a function runs as its forward and its backward half.
fn function_of(name: &[u8]) -> Option<&[u8]> {
    let rest = (name.strip_prefix(b"__inference_")).or(name.strip_prefix(b"__forward_"))?;
    Some(&rest[..rest.iter().rposition(|&it| it == b'_')?])
}

fn use_of(label: &Label) -> Use {
    // A graph's operator is named `node:Type`.
    let mut parts = label.name.split(|&it| it == b':');
    let is_op = match [(); 3].map(|()| parts.next()) {
        [Some(_), Some(kind @ [b'A'..=b'Z' | b'_', ..]), None] => function_of(kind).is_none(),
        _ => false,
    };
    // The pipeline's own operators are no part of a step. What counts is the wait for them.
    let is_work = is_op && !label.thread.starts_with(b"tf_data_");
    match is_work || label.name.starts_with(b"IteratorGetNext") {
        true => Use::As(role::OP),
        false => Use::Detail,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_a_graphs_operators_from_the_runtimes_own_spans() {
        for (name, thread, is_op) in [
            (
                "sequential/dense/BiasAdd:_FusedMatMul",
                "tf_Compute/1",
                true,
            ),
            (
                "IteratorGetNextOp::DoCompute",
                "tf_data_iterator_get_next/1",
                true,
            ),
            ("GatherV2:GatherV2", "tf_data_private_threadpool/1", false),
            ("ExecutorState::Process", "tf_Compute/1", false),
            ("EagerLocalExecute: MatMul", "python", false),
            ("__inference_f_12:__inference_f_12", "python", false),
        ] {
            let (metadata, thread) = (b"", thread.as_bytes());
            let label = Label {
                name: name.as_bytes(),
                metadata,
                thread,
            };
            assert_eq!(matches!(use_of(&label), Use::As(role::OP)), is_op, "{name}");
        }
    }
}
