//! The table through which a loaded library calls functions by name.

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{fs, ptr, slice};

use crate::cupti::Library;

const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_JMPREL: usize = 23;
const R_X86_64_JUMP_SLOT: u32 = 7;
const PAGE: usize = 4096;

/// The start of the loader's `link_map`.
#[repr(C)]
struct LinkMap {
    base: usize,
    name: *const c_char,
    dynamic: *const [usize; 2],
}

#[repr(C)]
struct Relocation {
    offset: usize,
    kind: u32,
    symbol: u32,
    addend: isize,
}

pub struct Slot {
    target: &'static AtomicUsize,
    is_writable: bool,
}

impl Slot {
    pub fn find(library: &Library, name: &CStr) -> Option<Self> {
        // SAFETY: the loader's own tables, of a library that stays loaded.
        let target = unsafe {
            let mut map = ptr::null::<LinkMap>();
            if libc::dlinfo(
                library.handle(),
                libc::RTLD_DI_LINKMAP,
                (&raw mut map).cast(),
            ) != 0
            {
                return None;
            }
            let map = map.as_ref()?;
            let value = |tag| {
                let entries = (0..).map(|index| *map.dynamic.add(index));
                let mut entries = entries.take_while(|entry| entry[0] != 0);
                entries.find(|entry| entry[0] == tag).map(|entry| entry[1])
            };
            // The loader relocates these where it can write to them.
            let address = |tag| value(tag).map(|at| if at < map.base { map.base + at } else { at });
            let symbols = address(DT_SYMTAB)? as *const libc::Elf64_Sym;
            let names = address(DT_STRTAB)? as *const c_char;
            let count = value(DT_PLTRELSZ)? / size_of::<Relocation>();
            let table = slice::from_raw_parts(address(DT_JMPREL)? as *const Relocation, count);
            let relocation = table.iter().find(|relocation| {
                let symbol = &*symbols.add(relocation.symbol as usize);
                relocation.kind == R_X86_64_JUMP_SLOT
                    && CStr::from_ptr(names.add(symbol.st_name as usize)) == name
            })?;
            AtomicUsize::from_ptr((map.base + relocation.offset) as *mut usize)
        };
        Some(Self {
            target,
            is_writable: is_writable(target.as_ptr().addr())?,
        })
    }

    /// A thread that is calling meanwhile reaches one function or the other.
    pub fn point_to(&self, function: usize) -> bool {
        if self.target.load(SeqCst) == function {
            return true;
        }
        let page = self
            .target
            .as_ptr()
            .map_addr(|at| at & !(PAGE - 1))
            .cast::<c_void>();
        // SAFETY: the page holds data that the loader made read-only, and stays readable.
        let protect =
            |access| self.is_writable || unsafe { libc::mprotect(page, PAGE, access) } == 0;
        if !protect(libc::PROT_READ | libc::PROT_WRITE) {
            return false;
        }
        self.target.store(function, SeqCst);
        protect(libc::PROT_READ);
        true
    }
}

fn is_writable(address: usize) -> Option<bool> {
    let maps = fs::read("/proc/self/maps").ok()?;
    String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let (range, rest) = line.split_once(' ')?;
        let (start, end) = range.split_once('-')?;
        let [start, end] = [start, end].map(|at| usize::from_str_radix(at, 16).ok());
        (start?..end?)
            .contains(&address)
            .then(|| rest.starts_with("rw"))
    })
}
