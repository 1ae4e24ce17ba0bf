//! A loaded library, as the loader's own tables describe it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::{ControlFlow, Range};
use std::slice;

pub const PAGE: usize = 4096;

const DT_NEEDED: usize = 1;
const DT_PLTRELSZ: usize = 2;
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const DT_RELACOUNT: usize = 0x6fff_fff9;
/// `R_X86_64_64`, `GLOB_DAT` and `JUMP_SLOT`: a vtable's entry, and a call without or with a PLT.
const SLOT_KINDS: [u32; 3] = [1, 6, 7];

#[repr(C)]
struct Relocation {
    offset: usize,
    kind: u32,
    symbol: u32,
    addend: isize,
}

/// How many libraries have ever been loaded, and unloaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Epoch {
    pub loads: u64,
    pub unloads: u64,
}

pub struct Symbol<'a> {
    pub name: &'a CStr,
    /// Where it lies, if this library defines it.
    pub extent: Option<Range<usize>>,
}

/// No library can be unloaded while one of these exists.
pub struct Image<'a>(&'a libc::dl_phdr_info);

/// Visits the libraries in the order of loading. The job cannot load or unload any meanwhile, but
/// the newest may not have been relocated yet.
pub fn visit<T>(mut visit: impl FnMut(Image) -> ControlFlow<T>) -> Option<T> {
    type Visit<'a> = &'a mut dyn FnMut(Image) -> bool;
    unsafe extern "C" fn each(info: *mut libc::dl_phdr_info, _: usize, to: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid entry, and the closure given below.
        let (image, visit) = unsafe { (Image(&*info), &mut *to.cast::<Visit>()) };
        crate::process::contain(|| visit(image)).map_or(1, c_int::from)
    }
    let mut result = None;
    let mut visit: Visit = &mut |image| {
        result = visit(image).break_value();
        result.is_some()
    };
    // SAFETY: the closure outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut visit).cast()) };
    result
}

/// Where the program, or a library that is loaded for all to see, defines a symbol.
pub fn global(name: &CStr) -> Option<usize> {
    // SAFETY: only an address is taken, and the message that a failure leaves is cleared.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        libc::dlerror();
        (!address.is_null()).then(|| address.expose_provenance())
    }
}

impl<'a> Image<'a> {
    pub fn epoch(&self) -> Epoch {
        Epoch {
            loads: self.0.dlpi_adds,
            unloads: self.0.dlpi_subs,
        }
    }

    /// Tells it from any other library that is loaded now.
    pub fn identity(&self) -> usize {
        self.0.dlpi_phdr.addr()
    }

    pub fn path(&self) -> &'a [u8] {
        // SAFETY: the loader's name for it, which is empty for the program.
        let path = unsafe { self.0.dlpi_name.as_ref().map(|it| CStr::from_ptr(it)) };
        path.unwrap_or_default().to_bytes()
    }

    pub fn file_name(&self) -> &'a [u8] {
        let mut parts = self.path().rsplit(|&it| it == b'/');
        parts.next().unwrap_or_default()
    }

    /// The loaded segments that have a permission.
    pub fn segments(&self, flag: u32) -> impl Iterator<Item = Range<usize>> {
        let loaded = self
            .headers()
            .iter()
            .filter(|it| it.p_type == libc::PT_LOAD);
        loaded.filter(move |it| it.p_flags & flag != 0).map(|it| {
            let start = self.base() + it.p_vaddr as usize;
            start..start + it.p_memsz as usize
        })
    }

    pub fn has_code_at(&self, address: usize) -> bool {
        self.segments(libc::PF_X).any(|it| it.contains(&address))
    }

    pub fn needed(&self) -> impl Iterator<Item = &'a [u8]> {
        let needed = self.dynamic().filter(|&(tag, _)| tag == DT_NEEDED);
        let names = self.table::<c_char>(DT_STRTAB);
        // SAFETY: such an entry is an offset into the table of names.
        needed.filter_map(move |(_, at)| Some(unsafe { CStr::from_ptr(names?.add(at)) }.to_bytes()))
    }

    /// Every symbol that it exports or imports.
    pub fn symbols(&self) -> impl Iterator<Item = Symbol<'a>> {
        let symbol = self.symbol_reader();
        (0..self.symbol_count().unwrap_or(0)).filter_map(symbol)
    }

    /// Each word that the loader fills with a symbol's address.
    pub fn slots(&self) -> impl Iterator<Item = (usize, Symbol<'a>)> {
        let relocations = |table, size| match (self.table::<Relocation>(table), self.value(size)) {
            // SAFETY: the loader has walked the same table.
            (Some(first), Some(bytes)) => unsafe {
                slice::from_raw_parts(first, bytes / size_of::<Relocation>())
            },
            _ => &[],
        };
        // Those that need no symbol come first, and are most of the table.
        let relative = self.value(DT_RELACOUNT).unwrap_or(0);
        let data = relocations(DT_RELA, DT_RELASZ).iter().skip(relative);
        let (symbol, base) = (self.symbol_reader(), self.base());
        (relocations(DT_JMPREL, DT_PLTRELSZ).iter().chain(data))
            .filter(|it| SLOT_KINDS.contains(&it.kind) && it.addend == 0)
            .filter_map(move |it| Some((base + it.offset, symbol(it.symbol as usize)?)))
    }

    fn symbol_reader(&self) -> impl Fn(usize) -> Option<Symbol<'a>> + use<'a> {
        let (symbols, names) = (
            self.table::<libc::Elf64_Sym>(DT_SYMTAB),
            self.table::<c_char>(DT_STRTAB),
        );
        let base = self.base();
        // SAFETY: both callers have their indices from the library's own tables.
        move |index| unsafe {
            let symbol = &*symbols?.add(index);
            let start = base.wrapping_add(symbol.st_value as usize);
            Some(Symbol {
                name: CStr::from_ptr(names?.add(symbol.st_name as usize)),
                extent: (symbol.st_shndx != 0).then(|| start..start + symbol.st_size as usize),
            })
        }
    }

    /// Only the hash tables tell.
    fn symbol_count(&self) -> Option<usize> {
        // SAFETY: the layouts of the two kinds of table.
        unsafe {
            let Some(table) = self.table::<u32>(DT_GNU_HASH) else {
                return Some(*self.table::<u32>(DT_HASH)?.add(1) as usize);
            };
            let [buckets, first, filter] = [0, 1, 2].map(|at| *table.add(at) as usize);
            let buckets = slice::from_raw_parts(table.add(4 + 2 * filter), buckets);
            let (chains, last) = (buckets.as_ptr_range().end, *buckets.iter().max()? as usize);
            let ends_chain = |index: &usize| *chains.add(index - first) & 1 == 1;
            (last >= first).then(|| (last..).find(ends_chain).map(|it| it + 1))?
        }
    }

    pub fn base(&self) -> usize {
        self.0.dlpi_addr as usize
    }

    fn headers(&self) -> &'a [libc::Elf64_Phdr] {
        // SAFETY: the loader gives both.
        unsafe { slice::from_raw_parts(self.0.dlpi_phdr, self.0.dlpi_phnum.into()) }
    }

    fn dynamic(&self) -> impl Iterator<Item = (usize, usize)> + use<'a> {
        let header = self
            .headers()
            .iter()
            .find(|it| it.p_type == libc::PT_DYNAMIC);
        let first = header.map(|it| (self.base() + it.p_vaddr as usize) as *const [usize; 2]);
        // SAFETY: the table ends with a zero tag.
        let entries = (0..).map_while(move |index| Some(unsafe { *first?.add(index) }));
        entries.map(Into::into).take_while(|&(tag, _)| tag != 0)
    }

    fn value(&self, tag: usize) -> Option<usize> {
        self.dynamic().find(|it| it.0 == tag).map(|it| it.1)
    }

    fn table<T>(&self, tag: usize) -> Option<*const T> {
        // The loader relocates these only where it can write to them.
        let at = self.value(tag)?;
        Some(
            (if at < self.base() {
                self.base() + at
            } else {
                at
            }) as *const T,
        )
    }
}
