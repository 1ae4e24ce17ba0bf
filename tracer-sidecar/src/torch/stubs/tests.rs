use std::alloc::{Layout, alloc_zeroed};
use std::arch::asm;
use std::cell::Cell;
use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, panic, ptr, thread};

use tracer_common::sidecar::ops::Pool;

use super::*;
use crate::sink;

/// Runs `work` on a thread of its own, and gives the kinds of the records that it wrote.
fn kinds_written_by(work: impl FnOnce() + Send + 'static) -> Vec<u8> {
    const OFFERED: u16 = 16;
    static POOL: OnceLock<&Pool> = OnceLock::new();
    let pool = POOL.get_or_init(|| {
        // SAFETY: zeros are a valid pool, and it is never freed.
        let pool = unsafe { &*alloc_zeroed(Layout::new::<Pool>()).cast::<Pool>() };
        (0..OFFERED).for_each(|index| pool.offer(index.into(), index));
        sink::open(ptr::from_ref(pool).cast_mut(), false);
        pool
    });
    let tid = thread::spawn(|| (work(), sink::tid()).1);
    let tid = tid.join().unwrap();
    let chunks = (0..OFFERED).map(|index| pool.chunk(index));
    let own = chunks.filter(|chunk| chunk.owner().is_some_and(|it| it.tid == tid));
    let heads = own.flat_map(|chunk| (1..).map_while(|position| chunk.head(position)));
    heads.map(|head| head.kind()).collect()
}

/// The stub, as a function of the same type.
fn stand_in<F: Copy>(stub: usize, function: F, arguments: usize, mode: Mode) -> F {
    // SAFETY: every caller passes a function pointer.
    unsafe {
        let target = &TARGETS[stub];
        target
            .function
            .store(mem::transmute_copy(&function), Relaxed);
        target.arguments.store(arguments, Relaxed);
        set_mode(stub, mode);
        mem::transmute_copy(&address(stub))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
struct Pair(u64, f64);

#[derive(Clone, Copy)]
#[repr(C)]
struct Large([u64; 4]);

#[rustfmt::skip]
type Crowded = extern "C" fn(
    u64, u64, u64, u64, u64, u64, u64, f64, f64, f64, f64, f64, f64, f64, f64, f64, Large, Large,
) -> Pair;

#[rustfmt::skip]
extern "C" fn crowded(
    a: u64, b: u64, c: u64, d: u64, e: u64, f: u64, g: u64,
    h: f64, i: f64, j: f64, k: f64, l: f64, m: f64, n: f64, o: f64, p: f64, q: Large, r: Large,
) -> Pair {
    let integers = [a, b, c, d, e, f, g].into_iter().chain(q.0).chain(r.0);
    let floats = [h, i, j, k, l, m, n, o, p].into_iter();
    Pair(integers.fold(0, |sum, it| 17 * sum + it), floats.fold(0.0, |sum, it| 3.0 * sum + it))
}

#[rustfmt::skip]
fn call(function: Crowded) -> Pair {
    let (first, second) = (Large([8, 9, 10, 11]), Large([12, 13, 14, 15]));
    function(1, 2, 3, 4, 5, 6, 7, 0.5, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5, 8.5, first, second)
}

#[test]
fn arguments_and_results_pass_whether_or_not_the_stub_records() {
    let kinds = kinds_written_by(|| {
        for (stub, mode) in [(1, Mode::Stub), (STUBS - 1, Mode::Never)] {
            let through = stand_in(stub, crowded as Crowded, 18, mode);
            assert_eq!(call(through), call(crowded));
        }
    });
    assert_eq!(kinds, [kind::ENTER, kind::EXIT]);
}

#[test]
fn an_exception_passes_and_closes_the_span() {
    extern "C-unwind" fn throw() {
        panic::resume_unwind(Box::new(7_u8));
    }
    let kinds = kinds_written_by(|| {
        let through = stand_in(2, throw as extern "C-unwind" fn(), 0, Mode::Stub);
        let thrown = panic::catch_unwind(|| through()).unwrap_err();
        assert_eq!(thrown.downcast_ref(), Some(&7_u8));
    });
    assert_eq!(kinds, [kind::ENTER, kind::THROWN]);
}

/// What a processor with a shadow stack would do, by single steps.
#[derive(Clone, Copy)]
struct Shadow {
    returns: [usize; 64],
    depth: usize,
    last: (usize, usize),
    matched: u32,
    violations: u32,
}

thread_local! {
    static SHADOW: Cell<Shadow> = const {
        Cell::new(Shadow { returns: [0; 64], depth: 0, last: (0, 0), matched: 0, violations: 0 })
    };
}

extern "C" fn on_step(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
    const RETURN: u8 = 0xc3;
    let mut shadow = SHADOW.get();
    // SAFETY: the kernel passes the thread's registers, which point to its code and its stack.
    unsafe {
        let registers = (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs;
        let [ip, sp] = [libc::REG_RIP, libc::REG_RSP].map(|it| registers[it as usize] as usize);
        let (last_ip, last_sp) = mem::replace(&mut shadow.last, (ip, sp));
        let top = *(sp as *const usize);
        if last_ip != 0 && *(last_ip as *const u8) == RETURN {
            let is_right = shadow.depth > 0 && shadow.returns[shadow.depth - 1] == ip;
            shadow.depth = shadow.depth.saturating_sub(1);
            shadow.matched += u32::from(is_right);
            shadow.violations += u32::from(!is_right);
        } else if sp + 8 == last_sp && (last_ip + 2..last_ip + 16).contains(&top) && top != ip {
            shadow.returns[shadow.depth] = top;
            shadow.depth += 1;
        }
    }
    SHADOW.set(shadow);
}

/// How many returns a shadow stack would have refused.
fn violations(function: extern "C" fn()) -> u32 {
    SHADOW.set(Shadow {
        depth: 0,
        last: (0, 0),
        matched: 0,
        violations: 0,
        ..SHADOW.get()
    });
    // SAFETY: sets the trap flag around one call, with a handler in place.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (on_step as *const () as usize, libc::SA_SIGINFO);
        libc::sigaction(libc::SIGTRAP, &action, ptr::null_mut());
        asm!(
            "pushfq", "or qword ptr [rsp], 0x100", "popfq", "nop", "nop",
            "call {function}",
            "pushfq", "and qword ptr [rsp], -0x101", "popfq",
            function = in(reg) function,
            clobber_abi("C"),
        );
    }
    assert!(SHADOW.get().matched > 0);
    SHADOW.get().violations
}

#[test]
fn a_shadow_stack_would_accept_every_return() {
    extern "C" fn idle() {}
    /// Changes its return address, as a return probe does.
    #[unsafe(naked)]
    extern "C" fn crooked() {
        std::arch::naked_asm!("call 2f", "ud2", "ret", "2: add qword ptr [rsp], 2", "ret")
    }
    let kinds = kinds_written_by(|| {
        for mode in [Mode::Stub, Mode::Never] {
            let through = stand_in(3, idle as extern "C" fn(), 2, mode);
            // The first call takes a chunk, and may run the loader.
            through();
            assert_eq!(violations(through), 0);
        }
        assert_eq!(violations(crooked), 1);
    });
    assert_eq!(kinds, [kind::ENTER, kind::EXIT].repeat(2));
}
