//! `TraceMe` knows a thread by `std::hash` of its `pthread_t`, and the trace by its kernel id.
//!
//! The kernel tells where each thread has its list of robust mutexes, which glibc keeps at a fixed
//! distance from the `pthread_t`.

use std::fs;
use std::path::Path;

use rustc_hash::FxHashMap;

use crate::cupti::Library;

/// libstdc++'s own.
const SEED: usize = 0xc70f_6907;
/// A thread may end before we look for it, but not so many before we find the first.
const MAX_STRANGERS: u32 = 64;

pub type Hash = unsafe extern "C" fn(*const usize, usize, usize) -> usize;

pub struct Threads {
    hash: Option<Hash>,
    /// Each with its kernel id and its list.
    known: FxHashMap<u32, (u32, usize)>,
    /// `None` once one has been found.
    strangers: Option<u32>,
}

/// It takes the loader's lock.
pub fn find_hash() -> Option<Hash> {
    let library = Library::open(Path::new("libstdc++.so.6"), libc::RTLD_NOLOAD)?;
    // SAFETY: the name spells out the arguments.
    unsafe { library.function(c"_ZSt11_Hash_bytesPKvmm") }
}

impl Threads {
    pub fn new(hash: Option<Hash>) -> Self {
        Self {
            hash,
            known: FxHashMap::default(),
            strangers: Some(0),
        }
    }

    /// `None` for a thread that has ended.
    pub fn tid_of(&mut self, id: u32) -> Result<Option<u32>, &'static str> {
        // A new thread often gets the `pthread_t` of one that has ended.
        let is_alive = |&(tid, list): &(u32, usize)| robust_list(tid) == Some(list);
        if !self.known.get(&id).is_some_and(is_alive) {
            self.list();
        }
        let tid = self.known.get(&id).map(|it| it.0);
        self.strangers = self.strangers.filter(|_| tid.is_none()).map(|it| it + 1);
        match self.strangers {
            Some(MAX_STRANGERS..) => Err("its TraceMe events name no thread of the job's"),
            _ => Ok(tid),
        }
    }

    fn list(&mut self) -> Option<()> {
        self.known.clear();
        // SAFETY: the call takes nothing, and cannot fail.
        let distance = robust_list(0)?.wrapping_sub(unsafe { libc::pthread_self() } as usize);
        let tasks = fs::read_dir("/proc/self/task").ok()?.flatten();
        for tid in tasks.filter_map(|it| it.file_name().to_str()?.parse().ok()) {
            let Some(list) = robust_list(tid) else {
                continue;
            };
            let handle = list.wrapping_sub(distance);
            // SAFETY: it reads that one word.
            let hash = self
                .hash
                .map(|hash| unsafe { hash(&handle, size_of_val(&handle), SEED) });
            // Some builds give the kernel's id itself.
            let ids = hash.map(|it| it as u32).into_iter().chain([tid]);
            self.known.extend(ids.map(|id| (id, (tid, list))));
        }
        Some(())
    }
}

fn robust_list(tid: u32) -> Option<usize> {
    let (mut head, mut length) = (0_usize, 0_usize);
    // SAFETY: the call fills the two words.
    let status = unsafe {
        libc::syscall(
            libc::SYS_get_robust_list,
            tid,
            &raw mut head,
            &raw mut length,
        )
    };
    (status == 0 && head != 0).then_some(head)
}
