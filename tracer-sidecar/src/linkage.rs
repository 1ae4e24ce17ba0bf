//! Switches the slots through which the job's libraries call PyTorch's and CUPTI's functions.
//!
//! A slot is one aligned word, so a thread that is calling meanwhile reaches one function or the
//! other. Only a slot that leads to the real function is switched, and only one that leads to our
//! stand-in is switched back: whatever else another tool has put there stays.

use std::ffi::c_void;
use std::ops::{ControlFlow, Range};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{mem, ptr, thread};

use crate::image::{self, Epoch, Image, PAGE};
use crate::process;

/// A set of functions that the sidecar can stand in for, each with a number.
pub trait StandIns: Sync {
    /// Whether a library's slots are worth reading.
    fn concerns(&self, library: &Image) -> bool;
    /// The number of a symbol that a library calls, if we can stand in for it there.
    fn find(&self, library: &[u8], symbol: &image::Symbol) -> Option<usize>;
    fn get(&self, number: usize) -> StandIn;
}

pub struct StandIn {
    pub address: usize,
    /// The function that it is for.
    pub function: usize,
    /// Whether calls go unseen unless its slots are switched.
    pub is_essential: bool,
}

struct Slot {
    word: &'static AtomicUsize,
    symbol: usize,
    /// What it held before it was switched.
    before: Option<usize>,
}

struct Library {
    identity: usize,
    /// Whether it is the program or one of a framework's own, which are never unloaded.
    stays: bool,
    /// A lazy slot leads into its library's own code until its first use.
    code: Vec<Range<usize>>,
    slots: Vec<Slot>,
}

/// The slots' addresses are good while no library has been unloaded since `epoch`.
struct Known {
    stand_ins: &'static dyn StandIns,
    epoch: Epoch,
    libraries: Vec<Library>,
}

/// One for each set of stand-ins. They share the lock because their slots share pages.
static KNOWN: Mutex<Vec<Known>> = Mutex::new(Vec::new());

/// Dropping it switches every slot back.
pub struct Linkage(&'static dyn StandIns);

impl Linkage {
    pub fn new(stand_ins: &'static dyn StandIns) -> Self {
        Self(stand_ins)
    }

    /// Switches the slots of the wanted symbols to their stand-ins, and all others back. To be
    /// repeated: libraries come and go, and the loader may overwrite a lazy slot at its first use.
    /// Fails if an essential slot cannot be had.
    pub fn arrange(&mut self, is_wanted: impl Fn(usize) -> bool) -> Result<(), String> {
        self.arrange_by(|symbol, _| is_wanted(symbol))
    }

    /// Leaves the wanted slots switched, where [`restore_lasting`] can reach them.
    pub fn leave_behind(mut self, is_wanted: impl Fn(usize) -> bool) {
        let _ = self.arrange_by(|symbol, stays| stays && is_wanted(symbol));
        mem::forget(self);
    }

    fn arrange_by(&mut self, is_wanted: impl Fn(usize, bool) -> bool) -> Result<(), String> {
        let stand_ins = self.0;
        self.with_libraries(|libraries| {
            let mut outcome = Ok(());
            for library in libraries {
                for slot in &mut library.slots {
                    let stand_in = stand_ins.get(slot.symbol);
                    if !is_wanted(slot.symbol, library.stays) {
                        slot.restore(&stand_in);
                    } else if let Err(reason) = slot.switch(&stand_in, &library.code)
                        && stand_in.is_essential
                    {
                        outcome = Err(reason);
                    }
                }
            }
            outcome.map_err(String::from)
        })
    }

    pub fn has_slot(&mut self, symbol: usize) -> bool {
        self.with_libraries(|libraries| {
            let mut slots = libraries.iter().flat_map(|it| &it.slots);
            slots.any(|slot| slot.symbol == symbol)
        })
    }

    /// Runs `work` at a moment when every known library is whole, and none can be unloaded.
    fn with_libraries<T>(&mut self, mut work: impl FnMut(&mut [Library]) -> T) -> T {
        let mut settled = None;
        loop {
            let attempt = process::without_forks(|| {
                let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
                let place = known.iter().position(|it| it.is_of(self.0));
                let place = place.unwrap_or_else(|| {
                    known.push(Known {
                        stand_ins: self.0,
                        epoch: Epoch::default(),
                        libraries: Vec::new(),
                    });
                    known.len() - 1
                });
                let known = &mut known[place];
                // The first visit holds the loader's list still for the rest.
                image::visit(|first| {
                    let epoch = first.epoch();
                    if epoch != known.epoch && Some(epoch) == settled {
                        known.update(epoch);
                    }
                    // Libraries that come one after another must not hold up those that are known.
                    let is_usable = epoch == known.epoch
                        || settled.is_some()
                            && known.epoch.loads != 0
                            && epoch.unloads == known.epoch.unloads;
                    ControlFlow::Break(is_usable.then(|| work(&mut known.libraries)).ok_or(epoch))
                })
            });
            match attempt.expect("the work has panicked") {
                Ok(result) => return result,
                Err(epoch) => settled = Some(wait_for_loader(epoch)),
            }
        }
    }
}

impl Drop for Linkage {
    fn drop(&mut self) {
        // A stand-in that stays in a slot passes its calls through.
        let _ = self.arrange(|_| false);
        process::without_forks(|| {
            let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
            known.retain(|it| !it.is_of(self.0));
        });
    }
}

/// Switches slots back where the loader's lock is not to be had, as in a forked child. So it leaves
/// out the libraries that could have been unloaded.
pub fn restore_lasting(stand_ins: &dyn StandIns) {
    // In a child, the holder may be a thread that was not copied.
    let known = (0..200).find_map(|_| {
        let pause = |_: &_| thread::sleep(Duration::from_millis(1));
        KNOWN.try_lock().inspect_err(pause).ok()
    });
    let Some(mut known) = known else { return };
    let own = known.iter_mut().filter(|it| it.is_of(stand_ins));
    let libraries = own.flat_map(|it| &mut it.libraries).filter(|it| it.stays);
    for slot in libraries.flat_map(|it| &mut it.slots) {
        slot.restore(&stand_ins.get(slot.symbol));
    }
}

/// Returns once all that had begun to load by `epoch` is relocated and protected.
fn wait_for_loader(epoch: Epoch) -> Epoch {
    // SAFETY: the call fills plain data. It takes the lock that `dlopen` holds throughout.
    unsafe { libc::dladdr((&raw const KNOWN).cast(), &mut mem::zeroed()) };
    epoch
}

impl Known {
    fn is_of(&self, stand_ins: &dyn StandIns) -> bool {
        ptr::addr_eq(self.stand_ins, stand_ins)
    }

    fn update(&mut self, epoch: Epoch) {
        // Another library may have taken the very place of one that has gone.
        let has_lost_any = epoch.unloads != self.epoch.unloads;
        self.libraries.retain(|it| it.stays || !has_lost_any);
        image::visit::<()>(|image| {
            if (self.libraries.iter()).all(|it| it.identity != image.identity()) {
                self.libraries.extend(Library::read(&image, self.stand_ins));
            }
            ControlFlow::Continue(())
        });
        self.epoch = epoch;
    }
}

impl Library {
    fn read(image: &Image, stand_ins: &dyn StandIns) -> Option<Self> {
        const LASTING: [&[u8]; 11] = [
            b"",
            b"libtorch_cpu.so",
            b"libtorch_cuda.so",
            b"libtorch_python.so",
            b"libc10.so",
            b"libc10_cuda.so",
            b"libtensorflow_framework.so.2",
            b"libtensorflow_cc.so.2",
            b"lib_pywrap_tensorflow_common.so",
            b"_pywrap_tensorflow_internal.so",
            b"libjax_common.so",
        ];
        let name = image.file_name();
        if !stand_ins.concerns(image) {
            return None;
        }
        let data: Vec<_> = image.segments(libc::PF_W).collect();
        let slots = image.slots().filter_map(|(address, symbol)| {
            let symbol = stand_ins.find(name, &symbol)?;
            let is_word = address % 8 == 0 && data.iter().any(|it| it.contains(&address));
            is_word.then(|| Slot {
                // SAFETY: an aligned word of the library, which `Known` outlives only unused.
                word: unsafe { AtomicUsize::from_ptr(address as *mut usize) },
                symbol,
                before: None,
            })
        });
        Some(Self {
            identity: image.identity(),
            stays: LASTING.contains(&name),
            code: image.segments(libc::PF_X).collect(),
            slots: slots.collect(),
        })
    }
}

impl Slot {
    fn switch(&mut self, stand_in: &StandIn, code: &[Range<usize>]) -> Result<(), &'static str> {
        let held = self.word.load(SeqCst);
        if held == stand_in.address {
            return Ok(());
        }
        // Binding a lazy slot ourselves is right only where we know that nothing is interposed.
        let is_lazy = stand_in.is_essential && code.iter().any(|it| it.contains(&held));
        if held != stand_in.function && !is_lazy {
            return Err("another tool has hooked PyTorch's linkage slots");
        }
        self.before = Some(held);
        exchange(self.word, held, stand_in.address)
    }

    fn restore(&mut self, stand_in: &StandIn) {
        if self.word.load(SeqCst) == stand_in.address {
            let before = self.before.take().unwrap_or(stand_in.function);
            let _ = exchange(self.word, stand_in.address, before);
        }
    }
}

/// Does nothing if the slot has just been given another value.
pub fn exchange(word: &AtomicUsize, from: usize, to: usize) -> Result<(), &'static str> {
    let page = word.as_ptr().map_addr(|at| at & !(PAGE - 1));
    let is_protected = is_read_only(word);
    // SAFETY: the page holds data that the loader has made read-only, and stays readable.
    let protect = |access| unsafe { libc::mprotect(page.cast::<c_void>(), PAGE, access) == 0 };
    if is_protected.is_none_or(|it| it && !protect(libc::PROT_READ | libc::PROT_WRITE)) {
        return Err("the job forbids changes to PyTorch's linkage slots");
    }
    let _ = word.compare_exchange(from, to, SeqCst, SeqCst);
    if is_protected == Some(true) {
        protect(libc::PROT_READ);
    }
    Ok(())
}

/// Has the kernel add zero to the word, which tells without a fault and without reading `/proc`.
fn is_read_only(word: &AtomicUsize) -> Option<bool> {
    let (command, nobody) = (libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG, 0_u32);
    let add_zero = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0);
    let (first, second) = (ptr::from_ref(&nobody), word.as_ptr());
    // SAFETY: the addition is atomic, and nobody waits on either word.
    match unsafe {
        libc::syscall(
            libc::SYS_futex,
            first,
            command,
            0,
            0_usize,
            second,
            add_zero,
        )
    } {
        0.. => Some(false),
        _ => (std::io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)).then_some(true),
    }
}
