//! The functions of PyTorch that the sidecar can stand in for. Each one's number is its stub's.

use std::ffi::{CStr, c_char};
use std::ops::{ControlFlow, Range};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::{iter, ptr};

use rustc_hash::FxHashMap;
use tracer_common::sidecar::ops::STUBS;

use super::libtorch::Torch;
use super::stubs::{self, TARGETS};
use super::{gates, memory, nodes, policy};
use crate::image::{self, Image};
use crate::linkage::{StandIn, StandIns};

pub const DISPATCH_GATE: usize = 0;
pub const RANGE_GATE: usize = 1;
pub const HOST_NEW: usize = 2;
pub const HOST_DELETE: usize = 3;
pub const DEVICE_REPORT: usize = 4;
pub const HOST_FAILURE: usize = 5;
pub const DEVICE_FAILURE: usize = 6;
pub const NEXT_SEQUENCE: usize = 7;
pub const RANGE_CONSTRUCTOR: usize = 8;
pub const EVALUATION: usize = 9;
pub const BACKWARD: usize = 10;
/// The CUDA kernel of [`policy::SCALAR_READ`].
pub const SCALAR_READ: usize = 11;
pub const FIRST_OPERATOR: usize = 12;

/// Its arguments vary with the release.
const EXECUTE: &[u8] = b"_ZN5torch8autograd6Engine7executeE";
const THREAD_MAIN: &[u8] = b"_ZN5torch8autograd6Engine11thread_mainE";
const SCALER_UPDATE: &[u8] = b"_ZN2at4_ops18_amp_update_scale_4callE";
/// More arguments than any of the functions has whose schema is not asked.
const AMPLE_ARGUMENTS: usize = 12;

pub struct Symbol {
    name: &'static CStr,
    /// The one library whose calls matter, if not all.
    caller: Option<&'static [u8]>,
    stand_in: usize,
    is_essential: bool,
    /// What its spans are called. Null until an operator's first call has shown that.
    label: AtomicPtr<c_char>,
}

pub struct Symbols {
    pub all: Vec<Symbol>,
    by_name: FxHashMap<&'static CStr, usize>,
    /// The operators' code, in the order of their numbers and of their addresses.
    operators: Vec<Range<usize>>,
}

static SYMBOLS: OnceLock<Symbols> = OnceLock::new();
/// Recent answers of [`operator_at`]: the address, and in the low bits the number or zero.
static CALLERS: [AtomicU64; 8192] = [const { AtomicU64::new(0) }; 8192];

impl Symbols {
    pub fn of(torch: &'static Torch) -> Option<&'static Self> {
        if SYMBOLS.get().is_none() {
            let exports = crate::process::without_forks(|| {
                image::visit(|image| match image.has_code_at(torch.remove as usize) {
                    true => ControlFlow::Break((
                        Self::exports(&image),
                        image.segments(libc::PF_W).reduce(|a, b| a.start..b.end),
                    )),
                    false => ControlFlow::Continue(()),
                })
            });
            let (mut exports, data) = exports?;
            let mains = exports.extract_if(.., |it| it.0.to_bytes().starts_with(THREAD_MAIN));
            if let Some(((_, main), data)) = mains.last().zip(data) {
                nodes::prepare(torch, main, data);
            }
            let _ = SYMBOLS.set(Self::new(torch, exports));
        }
        Self::found()
    }

    #[inline]
    pub fn found() -> Option<&'static Self> {
        SYMBOLS.get()
    }

    /// Two methods of the engine, and every `at::_ops::*::call`.
    fn exports(libtorch: &Image) -> Vec<(&'static CStr, Range<usize>)> {
        let symbols = libtorch.symbols().filter_map(|symbol| {
            let name = symbol.name.to_bytes();
            let extent = symbol.extent.filter(|_| {
                name.starts_with(EXECUTE) || name.starts_with(THREAD_MAIN) || is_call(name)
            })?;
            // SAFETY: `Torch` keeps the library loaded for good.
            Some((unsafe { CStr::from_ptr(symbol.name.as_ptr()) }, extent))
        });
        symbols.collect()
    }

    fn new(torch: &Torch, mut exports: Vec<(&'static CStr, Range<usize>)>) -> Self {
        let execute = exports.extract_if(.., |it| it.0.to_bytes().starts_with(EXECUTE));
        let execute = execute.last().map_or(c"", |it| it.0);
        // Any beyond the last stub are left to the callback.
        exports.sort_unstable_by_key(|it| it.1.start);
        exports.truncate(STUBS - FIRST_OPERATOR);

        let essential = |name, caller, stand_in, label: &CStr| Symbol {
            name,
            caller,
            stand_in,
            is_essential: true,
            label: AtomicPtr::new(label.as_ptr().cast_mut()),
        };
        let replaced =
            iter::chain(gates::replacements(), memory::replacements()).chain(nodes::replacements());
        let replaced =
            replaced.map(|(name, caller, stand_in)| essential(name, caller, stand_in, c""));
        let mut all: Vec<_> = replaced.collect();
        all.push(essential(
            execute,
            None,
            stubs::address(BACKWARD),
            c"backward",
        ));
        all.push(essential(
            c"_ZN2at6native24_local_scalar_dense_cudaERKNS_6TensorE",
            Some(b"libtorch_cuda.so"),
            stubs::address(SCALAR_READ),
            policy::SCALAR_READ,
        ));
        for (name, extent) in &exports {
            let mut symbol =
                essential(name, None, stubs::address(all.len()), policy::SCALER_UPDATE);
            if !name.to_bytes().starts_with(SCALER_UPDATE) {
                (symbol.is_essential, symbol.label) = (false, AtomicPtr::default());
                TARGETS[all.len()].function.store(extent.start, Relaxed);
            }
            all.push(symbol);
        }
        for (symbol, target) in all.iter().zip(&TARGETS).filter(|it| it.0.is_essential) {
            target
                .function
                .store(torch.library.binding(symbol.name), Relaxed);
            target.arguments.store(AMPLE_ARGUMENTS, Relaxed);
        }
        Self {
            by_name: all.iter().map(|it| it.name).zip(0..).collect(),
            operators: exports.into_iter().map(|it| it.1).collect(),
            all,
        }
    }

    pub fn label(&self, number: usize) -> Option<&'static [u8]> {
        let label = self.all[number].label.load(Acquire);
        // SAFETY: a label is never freed.
        (!label.is_null()).then(|| unsafe { CStr::from_ptr(label) }.to_bytes())
    }

    /// Notes what an operator's first call has shown.
    pub fn learn(&self, number: usize, name: &CStr, arguments: usize) {
        TARGETS[number].arguments.fetch_max(arguments, Release);
        let (label, copy) = (&self.all[number].label, name.to_owned().into_raw());
        // If another thread was first, one name is leaked.
        let _ = label.compare_exchange(ptr::null_mut(), copy, AcqRel, Relaxed);
    }

    pub fn is_named(&self, number: u16) -> bool {
        !self.all[usize::from(number)].label.load(Relaxed).is_null()
    }
}

impl StandIns for Symbols {
    fn concerns(&self, library: &Image) -> bool {
        let is_related = |name: &[u8]| name.starts_with(b"libtorch") || name.starts_with(b"libc10");
        is_related(library.file_name()) || library.needed().any(is_related)
    }

    fn find(&self, library: &[u8], symbol: &image::Symbol) -> Option<usize> {
        let &number = self.by_name.get(symbol.name)?;
        if self.all[number].caller.is_some_and(|it| it != library) {
            return None;
        }
        // What libtorch_cuda defines is out of `Torch`'s reach.
        if let Some(extent) = symbol.extent.as_ref().filter(|_| number == SCALAR_READ) {
            let function = &TARGETS[number].function;
            let _ = function.compare_exchange(0, extent.start, Relaxed, Relaxed);
        }
        (stubs::function(number) != 0).then_some(number)
    }

    fn get(&self, number: usize) -> StandIn {
        StandIn {
            address: self.all[number].stand_in,
            function: stubs::function(number),
            is_essential: self.all[number].is_essential,
        }
    }
}

/// The operator whose `call` holds an address.
#[inline(always)]
pub fn operator_at(address: usize) -> Option<u16> {
    let recent = &CALLERS[(address >> 4 ^ address >> 17) % CALLERS.len()];
    let mut answer = recent.load(Relaxed);
    if answer >> 16 != address as u64 {
        answer = (address as u64) << 16 | search(address).unwrap_or(0) as u64;
        recent.store(answer, Relaxed);
    }
    Some(answer as u16).filter(|&number| number != 0)
}

#[cold]
fn search(address: usize) -> Option<usize> {
    let operators = &Symbols::found()?.operators;
    let index = operators.partition_point(|it| it.end <= address);
    (operators.get(index)?.contains(&address)).then_some(FIRST_OPERATOR + index)
}

/// Whether a mangled name is that of an `at::_ops::*::call`.
fn is_call(name: &[u8]) -> bool {
    let after_overload = || {
        let rest = name.strip_prefix(b"_ZN2at4_ops")?;
        let digits = rest.iter().take_while(|it| it.is_ascii_digit()).count();
        let length: usize = str::from_utf8(&rest[..digits]).ok()?.parse().ok()?;
        rest.get(digits + length..)
    };
    after_overload().is_some_and(|rest| rest.starts_with(b"4callE"))
}
