//! The code that runs in the job before the library does, and the data that it reads.
//!
//! It lives in the padding after the code of a module that is never unloaded, so placing it takes
//! no system call in the job. It is the same bytes every time, and stays there.

use std::hash::{BuildHasher, RandomState};
use std::mem::offset_of;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytemuck::{Pod, Zeroable};
use procfs::process::MMPermissions;

use super::REMEDY;
use super::tracee::Tracee;
use crate::job::memory::Memory;
use crate::job::modules::{Modules, Role};

/// How long the new thread waits for its library before it cleans up and ends.
pub const GUEST_PATIENCE: Duration = Duration::from_secs(10);
const NAP: Duration = Duration::from_millis(2);
/// The most that is written of `dlerror`'s message.
pub const MESSAGE_BYTES: usize = 1024;

/// The memfds are named with `NAME_START`, one of the tags, and the nonce.
const NAME_START: &[u8; 8] = b"systrace";
pub const SHARED_TAG: &[u8; 4] = b"-io-";
pub const LIBRARY_TAG: &[u8; 4] = b"-so-";

/// The bytes below the stack pointer that a function may be using.
const RED_ZONE: u64 = 128;
/// glibc's `setuid` waits for every thread to handle this signal, so it is never blocked.
const SIGSETXID: u32 = 33;

/// Seven hex digits and a zero, which tell this injection's memfds from any other's.
#[derive(Clone, Copy)]
pub struct Nonce([u8; 8]);

impl Nonce {
    pub fn new() -> Self {
        let mut bytes = [0; 8];
        bytes[..7]
            .copy_from_slice(&format!("{:016x}", RandomState::new().hash_one(0)).as_bytes()[..7]);
        Self(bytes)
    }

    pub fn memfd_name(self, tag: &[u8; 4]) -> String {
        String::from_utf8_lossy(&[NAME_START, &tag[..], &self.0[..7]].concat()).into_owned()
    }
}

/// What the diverted thread finds on its stack, just under the red zone.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Frame {
    errno_location: u64,
    pthread_create: u64,
    pthread_detach: u64,
    nonce: [u8; 8],
    xsave_bytes: u64,
    blocked: u64,
    old_mask: u64,
    thread: u64,
    /// In the order in which they are popped, then the flags and the instruction pointer.
    registers: [u64; 17],
}

/// What the new thread finds at the start of the shared memfd.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Orders {
    /// Zero, so that the orders read as an empty message.
    pub no_message: u64,
    pub dlopen: u64,
    pub dlsym: u64,
    pub dlerror: u64,
    pub soname: [u8; 64],
    pub path: [u8; 128],
    pub entry: [u8; 32],
}

const _: () = assert!(
    size_of::<Orders>().is_multiple_of(16),
    "calls need an aligned stack"
);

std::arch::global_asm!(
    include_str!("trampoline.s"),
    errno_location = const offset_of!(Frame, errno_location),
    pthread_create = const offset_of!(Frame, pthread_create),
    pthread_detach = const offset_of!(Frame, pthread_detach),
    nonce = const offset_of!(Frame, nonce),
    xsave_bytes = const offset_of!(Frame, xsave_bytes),
    blocked = const offset_of!(Frame, blocked),
    old_mask = const offset_of!(Frame, old_mask),
    thread = const offset_of!(Frame, thread),
    registers = const offset_of!(Frame, registers),
    red_zone = const RED_ZONE,
    orders_bytes = const size_of::<Orders>(),
    dlopen = const offset_of!(Orders, dlopen),
    dlsym = const offset_of!(Orders, dlsym),
    dlerror = const offset_of!(Orders, dlerror),
    soname = const offset_of!(Orders, soname),
    path = const offset_of!(Orders, path),
    entry = const offset_of!(Orders, entry),
    name_start = const u64::from_le_bytes(*NAME_START),
    shared_tag = const u32::from_le_bytes(*SHARED_TAG),
    library_tag = const u32::from_le_bytes(*LIBRARY_TAG),
    message_bytes = const MESSAGE_BYTES,
    nap_ns = const NAP.as_nanos(),
    naps = const GUEST_PATIENCE.as_nanos() / NAP.as_nanos(),
    F_GET_SEALS = const libc::F_GET_SEALS,
    F_SEAL_SHRINK = const libc::F_SEAL_SHRINK,
    MFD_ALLOW_SEALING = const libc::MFD_ALLOW_SEALING,
    MFD_CLOEXEC = const libc::MFD_CLOEXEC,
    RTLD_NOLOAD = const libc::RTLD_NOLOAD,
    RTLD_NOW = const libc::RTLD_NOW,
    SIG_SETMASK = const libc::SIG_SETMASK,
    SYS_close = const libc::SYS_close,
    SYS_fcntl = const libc::SYS_fcntl,
    SYS_memfd_create = const libc::SYS_memfd_create,
    SYS_nanosleep = const libc::SYS_nanosleep,
    SYS_pread64 = const libc::SYS_pread64,
    SYS_pwrite64 = const libc::SYS_pwrite64,
    SYS_rt_sigprocmask = const libc::SYS_rt_sigprocmask,
);

fn code() -> &'static [u8] {
    unsafe extern "C" {
        static systrace_trampoline: u8;
        static systrace_trampoline_end: u8;
    }
    let (start, end) = (
        &raw const systrace_trampoline,
        &raw const systrace_trampoline_end,
    );
    // SAFETY: the two labels enclose read-only data.
    unsafe { std::slice::from_raw_parts(start, end.addr() - start.addr()) }
}

/// The job's addresses of the functions that the trampoline calls.
#[derive(Clone, Copy)]
pub struct Glibc {
    errno_location: u64,
    pthread_create: u64,
    pthread_detach: u64,
    pub dlopen: u64,
    pub dlsym: u64,
    pub dlerror: u64,
}

impl Glibc {
    fn find(modules: &Modules) -> Option<Self> {
        Some(Self {
            errno_location: modules.glibc_function("__errno_location")?,
            pthread_create: modules.glibc_function("pthread_create")?,
            pthread_detach: modules.glibc_function("pthread_detach")?,
            dlopen: modules.glibc_function("dlopen")?,
            dlsym: modules.glibc_function("dlsym")?,
            dlerror: modules.glibc_function("dlerror")?,
        })
    }
}

pub struct Trampoline {
    address: u64,
    pub glibc: Glibc,
}

impl Trampoline {
    /// `None` while the loader has not finished with the libraries that it needs.
    pub fn plan(modules: &Modules) -> Result<Option<Self>> {
        if !modules.all.iter().any(|module| module.role == Role::Loader) {
            bail!("the job is not an x86-64 program that is dynamically linked to glibc");
        }
        if !std::arch::is_x86_feature_detected!("xsave") {
            bail!("this processor lacks XSAVE, which injection needs; {REMEDY}");
        }
        let Some(glibc) = Glibc::find(modules) else {
            return Ok(None);
        };
        let length = code().len() as u64;
        let is_private_code = |address: &u64| {
            let wanted = MMPermissions::EXECUTE | MMPermissions::PRIVATE;
            modules
                .mapping(*address)
                .is_some_and(|map| map.perms.contains(wanted))
        };
        let address = modules
            .linked()
            .filter(|(_, module)| {
                module.is_program
                    || matches!(module.role, Role::Glibc | Role::Loader)
                    || module.soname == "libm.so.6"
            })
            .flat_map(|(_, module)| module.padding())
            .filter(|gap| gap.end - gap.start >= length)
            .map(|gap| gap.end - length)
            .find(is_private_code)
            .with_context(|| format!("the job's code has no room for the injector; {REMEDY}"))?;
        Ok(Some(Self { address, glibc }))
    }

    /// Nothing that the job can see changes until the last step, and that one is atomic.
    pub fn send(&self, tracee: Tracee, memory: &Memory, nonce: Nonce) -> Result<()> {
        let r = tracee.resumption();
        let frame = Frame {
            errno_location: self.glibc.errno_location,
            pthread_create: self.glibc.pthread_create,
            pthread_detach: self.glibc.pthread_detach,
            nonce: nonce.0,
            // The size for all the state that the kernel has switched on.
            xsave_bytes: std::arch::x86_64::__cpuid_count(0xd, 0).ebx.into(),
            blocked: !(1 << (SIGSETXID - 1)),
            old_mask: 0,
            thread: 0,
            registers: [
                r.rax, r.rbx, r.rcx, r.rdx, r.rsi, r.rdi, r.rbp, r.r8, r.r9, r.r10, r.r11, r.r12,
                r.r13, r.r14, r.r15, r.eflags, r.rip,
            ],
        };
        let stack = r.rsp.wrapping_sub(RED_ZONE + size_of::<Frame>() as u64);
        let divert = || {
            if memory.bytes(self.address, code().len()).as_deref() != Some(code()) {
                tracee.patch(self.address, code())?;
            }
            tracee.patch(stack, bytemuck::bytes_of(&frame))?;
            tracee.jump(self.address, stack)
        };
        divert().with_context(|| format!("cannot write to the job's memory; {REMEDY}"))
    }
}
