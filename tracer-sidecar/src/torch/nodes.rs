//! Records the making of each autograd node and its evaluation. Its sequence number ties the two.
//!
//! At `full` the evaluation is a span. PyTorch has a range for that, but spells its name out through a stream each time, which costs
//! more than the rest of recording a node. So the gate stays shut for that one range, and we stand
//! in for the call inside it, with a name that is looked up once for each type of node.

use std::ffi::{CStr, c_char};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::{mem, ptr};

use tracer_common::sidecar::ops::{EVALUATION_PREFIX, NO_SEQUENCE, kind};

use super::libtorch::{CONSTRUCT, Torch};
use super::sink::Thread;
use super::stacks;
use super::stubs::{self, Mode};
use super::symbols::{EVALUATION, NEXT_SEQUENCE, RANGE_CONSTRUCTOR};

/// A `torch::autograd::Node`, which starts with its vtable.
type Node = *const *const usize;
/// A `std::string`. Under either C++ ABI its first word points to the text.
type Text = [*const c_char; 4];
type Construct = unsafe extern "C-unwind" fn(*mut u8, u8);
type Count = unsafe extern "C-unwind" fn() -> u64;
/// The engine, the graph task, the node, its inputs and a queue.
type Evaluate = unsafe extern "C-unwind" fn(usize, usize, Node, usize, usize);

struct Engine {
    /// The code of `Engine::thread_main`, whose only range is the evaluation's.
    main: Range<usize>,
    /// libtorch's own vtables lie here. The name of such a node depends on its type alone.
    data: Range<usize>,
    /// Where a vtable holds `name`.
    name_index: usize,
    destroy_text: unsafe extern "C" fn(*mut Text),
    /// Which word of a node is its sequence number.
    sequence_index: Option<usize>,
}

struct Label {
    vtable: usize,
    text: Box<[u8]>,
}

static ENGINE: OnceLock<Engine> = OnceLock::new();
/// Open addressing, with room for several times as many types as libtorch has.
static LABELS: [AtomicPtr<Label>; 4096] = [const { AtomicPtr::new(ptr::null_mut()) }; 4096];

/// Without success here, evaluations are left to the callback.
pub fn prepare(torch: &Torch, main: Range<usize>, data: Range<usize>) -> Option<()> {
    const ABIS: [[&CStr; 2]; 2] = [
        [
            c"_ZNK5torch8autograd4Node4nameB5cxx11Ev",
            c"_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEED1Ev",
        ],
        [c"_ZNK5torch8autograd4Node4nameEv", c"_ZNSsD1Ev"],
    ];
    // SAFETY: a vtable's functions follow two words, and `Node` has more than are searched.
    let engine = unsafe {
        let vtable: *const usize = torch.library.function(c"_ZTVN5torch8autograd4NodeE")?;
        let (name, destroy_text) = ABIS.into_iter().find_map(|[name, destroy]| {
            Some((
                torch.library.function::<usize>(name)?,
                torch.library.function(destroy)?,
            ))
        })?;
        Engine {
            main,
            data,
            name_index: (0..8).find(|index| *vtable.add(2 + index) == name)?,
            destroy_text,
            sequence_index: sequence_index(torch),
        }
    };
    ENGINE.set(engine).ok()
}

/// The sequence number is a node's first field, and so follows its base class.
fn sequence_index(torch: &Torch) -> Option<usize> {
    // The class of `Node`'s type information, which word of that is the base, and the base's name.
    const BASES: [(&CStr, usize, &CStr, usize); 2] = [
        (
            c"_ZTVN10__cxxabiv121__vmi_class_type_infoE",
            3,
            c"St23enable_shared_from_thisIN5torch8autograd4NodeEE",
            3,
        ),
        (
            c"_ZTVN10__cxxabiv120__si_class_type_infoE",
            2,
            c"N3c1020intrusive_ptr_targetE",
            2,
        ),
    ];
    // SAFETY: the C++ ABI lays type information out like this, and its class is checked first.
    unsafe {
        let info: *const *const *const c_char =
            torch.library.function(c"_ZTIN5torch8autograd4NodeE")?;
        let found = BASES.into_iter().find(|&(class, base, name, _)| {
            (*info).addr() == torch.library.binding(class) + 16
                && CStr::from_ptr(*(*info.add(base)).add(1)) == name
        });
        found.map(|it| it.3)
    }
}

pub fn is_prepared() -> bool {
    ENGINE.get().is_some()
}

/// In the order of their numbers, each with the library whose calls it is for.
pub fn replacements() -> [(&'static CStr, Option<&'static [u8]>, usize); 3] {
    [
        (
            c"_ZN2at15sequence_number17get_and_incrementEv",
            None,
            next_sequence as Count as usize,
        ),
        (
            CONSTRUCT,
            Some(b"libtorch_cpu.so"),
            construct as Construct as usize,
        ),
        (
            c"_ZN5torch8autograd6Engine17evaluate_functionERSt10shared_ptrINS0_9GraphTaskEEPNS0_4NodeERNS0_11InputBufferERKS2_INS0_10ReadyQueueEE",
            Some(b"libtorch_cpu.so"),
            evaluate as Evaluate as usize,
        ),
    ]
}

/// Every node's constructor calls this.
unsafe extern "C-unwind" fn next_sequence() -> u64 {
    // SAFETY: the call that was meant.
    let sequence = unsafe { mem::transmute::<usize, Count>(stubs::function(NEXT_SEQUENCE))() };
    if stacks::are_on() {
        let thread = Thread::current();
        thread.remark(kind::NODE_MADE, [sequence, stacks::key(thread)]);
    }
    sequence
}

#[unsafe(naked)]
unsafe extern "C-unwind" fn construct(range: *mut u8, scope: u8) {
    stubs::jump_with_caller!(construct_from)
}

unsafe extern "C-unwind" fn construct_from(range: *mut u8, scope: u8, caller: usize) {
    let is_ours = stubs::is_in(EVALUATION as u16, Mode::Frame)
        && ENGINE.get().is_some_and(|it| it.main.contains(&caller));
    let real = stubs::function(RANGE_CONSTRUCTOR);
    // SAFETY: the call that was meant.
    let construct = || unsafe { mem::transmute::<usize, Construct>(real)(range, scope) };
    if !is_ours {
        return construct();
    }
    let thread = Thread::current();
    thread.skips_range.set(true);
    construct();
    // The gate has taken the flag, unless it is shut.
    thread.is_evaluating.set(!thread.skips_range.take());
}

unsafe extern "C-unwind" fn evaluate(
    engine: usize,
    task: usize,
    node: Node,
    inputs: usize,
    queue: usize,
) {
    let thread = Thread::current();
    // SAFETY: the engine passes a live node.
    let has_begun = unsafe { begin(thread, node) };
    // The stub only ends the span, also for an exception.
    let next = match has_begun {
        true => stubs::address(EVALUATION),
        false => stubs::function(EVALUATION),
    };
    // SAFETY: the call that was meant.
    unsafe { mem::transmute::<usize, Evaluate>(next)(engine, task, node, inputs, queue) }
}

/// # Safety
/// `node` must be live.
unsafe fn begin(thread: &Thread, node: Node) -> bool {
    let is_span = thread.is_evaluating.take();
    let Some(engine) = ENGINE.get().filter(|_| is_span || stacks::are_on()) else {
        return false;
    };
    // SAFETY: the caller vouches for the node. Labels are never freed.
    unsafe {
        let sequence = engine.sequence_index.map(|it| *node.cast::<u64>().add(it));
        let sequence = sequence.unwrap_or(NO_SEQUENCE);
        if !is_span {
            return thread.describe(kind::EVALUATE, &[sequence]);
        }
        let vtable = (*node).addr();
        if !engine.data.contains(&vtable) {
            return thread.named(kind::EVALUATE, sequence, &label_of(engine, node));
        }
        for slot in LABELS
            .iter()
            .cycle()
            .skip(vtable / 64 % LABELS.len())
            .take(LABELS.len())
        {
            if slot.load(Acquire).is_null() {
                let text = label_of(engine, node);
                let label = Box::into_raw(Box::new(Label { vtable, text }));
                // If another thread was first, one label is leaked.
                let _ = slot.compare_exchange(ptr::null_mut(), label, AcqRel, Acquire);
            }
            let label = &*slot.load(Acquire);
            if label.vtable == vtable {
                return thread.named(kind::EVALUATE, sequence, &label.text);
            }
        }
        thread.named(kind::EVALUATE, sequence, &label_of(engine, node))
    }
}

/// # Safety
/// `node` must be live.
unsafe fn label_of(engine: &Engine, node: Node) -> Box<[u8]> {
    let mut text: Text = [ptr::null(); 4];
    // SAFETY: the call that PyTorch's own range makes at this point. Its result comes first.
    unsafe {
        let name: unsafe extern "C-unwind" fn(*mut Text, Node) =
            mem::transmute(*(*node).add(engine.name_index));
        name(&mut text, node);
        let label = [
            EVALUATION_PREFIX.as_bytes(),
            CStr::from_ptr(text[0]).to_bytes(),
        ]
        .concat();
        (engine.destroy_text)(&mut text);
        label.into()
    }
}
