//! The program and libraries of a process, read from its memory: their files may be deleted, or
//! in another mount namespace. Every length and link in there is bounded before use.

use std::ops::Range;

use anyhow::{Context, Result};
use object::{NativeEndian as Native, elf};
use procfs::FromBufRead;
use procfs::process::{MMPermissions, MMapPath, MemoryMap, MemoryMaps, Process};

use super::memory::Memory;

const PAGE: u64 = 4096;
const MAX_ENTRIES: u64 = 4096;

/// The locks that a module's code may hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// None that starting a thread needs.
    Job,
    Glibc,
    Loader,
    /// A library that replaces `malloc`.
    Allocator,
    Vdso,
}

pub struct Module {
    pub role: Role,
    pub is_program: bool,
    pub soname: String,
    /// The address of `.eh_frame_hdr`.
    pub unwind_index: Option<u64>,
    pub bias: u64,
    /// The loaded segments in order, each with whether it is code.
    segments: Vec<(Range<u64>, bool)>,
    dynamic: u64,
    symbols: u64,
    strings: u64,
    gnu_hash: u64,
}

impl Module {
    /// The module whose ELF header is mapped at `base`.
    pub fn read(memory: &Memory, base: u64) -> Option<Self> {
        let header = memory.bytes(base, size_of::<elf::FileHeader64<Native>>())?;
        let (header, _) = object::from_bytes::<elf::FileHeader64<Native>>(&header).ok()?;
        if header.e_ident.magic != elf::ELFMAG || header.e_machine.get(Native) != elf::EM_X86_64 {
            return None;
        }
        let size =
            usize::from(header.e_phnum.get(Native)) * size_of::<elf::ProgramHeader64<Native>>();
        let table = memory.bytes(base.checked_add(header.e_phoff.get(Native))?, size)?;
        let table = object::slice_from_all_bytes::<elf::ProgramHeader64<Native>>(&table).ok()?;
        let of_type = |wanted| {
            table
                .iter()
                .filter(move |entry| entry.p_type.get(Native) == wanted)
        };
        let bias =
            base.wrapping_sub(of_type(elf::PT_LOAD).next()?.p_vaddr.get(Native) & !(PAGE - 1));
        let start =
            |entry: &elf::ProgramHeader64<Native>| bias.wrapping_add(entry.p_vaddr.get(Native));
        let segments = of_type(elf::PT_LOAD).map(|entry| {
            let end = start(entry).saturating_add(entry.p_memsz.get(Native));
            (
                start(entry)..end,
                entry.p_flags.get(Native) & elf::PF_X != 0,
            )
        });

        let dynamic = of_type(elf::PT_DYNAMIC).next().map_or(0, start);
        let tags = (0..MAX_ENTRIES)
            .map_while(|index| memory.read::<[u64; 2]>(dynamic.wrapping_add(16 * index)))
            .take_while(|&[tag, _]| tag != 0)
            .collect::<Vec<_>>();
        let value = |wanted| {
            tags.iter()
                .find(|tag| tag[0] as i64 == wanted)
                .map(|tag| tag[1])
        };
        // glibc relocates these in place, unless the section is read-only.
        let pointer =
            |tag| value(tag).map_or(0, |at| if at < base { at.wrapping_add(bias) } else { at });
        let strings = pointer(elf::DT_STRTAB);
        let soname = value(elf::DT_SONAME).and_then(|at| memory.name(strings.wrapping_add(at)));
        let soname = soname.unwrap_or_default();
        Some(Self {
            role: match soname.as_str() {
                "libc.so.6" | "libpthread.so.0" | "libdl.so.2" => Role::Glibc,
                "ld-linux-x86-64.so.2" => Role::Loader,
                "linux-vdso.so.1" => Role::Vdso,
                name if name.contains("malloc") => Role::Allocator,
                _ => Role::Job,
            },
            is_program: false,
            soname,
            unwind_index: of_type(elf::PT_GNU_EH_FRAME).next().map(start),
            bias,
            segments: segments.collect(),
            dynamic,
            symbols: pointer(elf::DT_SYMTAB),
            strings,
            gnu_hash: pointer(elf::DT_GNU_HASH),
        })
    }

    /// The address of something that the module exports.
    pub fn symbol(&self, memory: &Memory, name: &str) -> Option<u64> {
        self.extent(memory, name).map(|it| it.start)
    }

    /// The addresses that something that the module exports takes up.
    pub fn extent(&self, memory: &Memory, name: &str) -> Option<Range<u64>> {
        let word = |index: u64| {
            memory
                .read::<u32>(self.gnu_hash.wrapping_add(4 * index))
                .map(u64::from)
        };
        let (buckets, first_symbol, bloom_words) = (word(0)?, word(1)?, word(2)?);
        let hash = u64::from(elf::gnu_hash(name.as_bytes()));
        let first_bucket = 4 + 2 * bloom_words;
        let first = word(first_bucket + hash.checked_rem(buckets)?)?;
        for index in first..first + MAX_ENTRIES {
            let link = word(first_bucket + buckets + index.checked_sub(first_symbol)?)?;
            if link | 1 == hash | 1 {
                let size = size_of::<elf::Sym64<Native>>();
                let symbol = memory.bytes(self.symbols.wrapping_add(index * size as u64), size)?;
                let (symbol, _) = object::from_bytes::<elf::Sym64<Native>>(&symbol).ok()?;
                let text = self.strings.wrapping_add(symbol.st_name.get(Native).into());
                if symbol.st_shndx.get(Native) != elf::SHN_UNDEF && memory.name(text)? == name {
                    let start = self.bias.wrapping_add(symbol.st_value.get(Native));
                    return Some(start..start.saturating_add(symbol.st_size.get(Native)));
                }
            }
            if link & 1 == 1 {
                break;
            }
        }
        None
    }

    /// Its stretches of code.
    pub fn code(&self) -> impl Iterator<Item = &Range<u64>> {
        let segments = self.segments.iter();
        segments.filter_map(|(range, is_code)| is_code.then_some(range))
    }

    /// The unused ends of the last pages of its code.
    pub fn padding(&self) -> impl Iterator<Item = Range<u64>> {
        self.code().filter_map(|code| {
            let gap = code.end..code.end.checked_next_multiple_of(PAGE)?;
            let is_used =
                |(other, _): &(Range<u64>, bool)| other.start < gap.end && gap.start < other.end;
            (!self.segments.iter().any(is_used)).then_some(gap)
        })
    }
}

pub struct Modules<'a> {
    pub memory: &'a Memory,
    pub all: Vec<Module>,
    /// Whether the program itself replaces `malloc`, so that any of its code may be the allocator.
    pub program_allocates: bool,
    maps: Vec<MemoryMap>,
}

impl<'a> Modules<'a> {
    pub fn survey(pid: u32, memory: &'a Memory) -> Result<Self> {
        let gone = || format!("process {pid} has exited");
        let process = Process::new(pid as i32).with_context(gone)?;
        let entry = process
            .auxv()
            .with_context(gone)?
            .get(&libc::AT_ENTRY)
            .copied();
        // Paths need not be UTF-8, and the parser takes nothing else.
        let maps = std::fs::read(format!("/proc/{pid}/maps")).with_context(gone)?;
        let maps = MemoryMaps::from_buf_read(String::from_utf8_lossy(&maps).as_bytes())?.0;
        let file = |map: &MemoryMap| (map.dev, map.inode);
        let code = maps
            .iter()
            .filter(|map| map.perms.contains(MMPermissions::EXECUTE));
        // Reading a device's mapping could have effects, so only files with code are looked at.
        let files: rustc_hash::FxHashSet<_> = code.map(file).collect();
        let starts = maps.iter().filter(|map| {
            map.pathname == MMapPath::Vdso
                || (map.inode != 0 && map.offset == 0 && files.contains(&file(map)))
        });
        let all = starts
            .filter_map(|map| Module::read(memory, map.address.0))
            .collect();
        let mut modules = Self {
            memory,
            all,
            program_allocates: false,
            maps,
        };

        let program = entry.and_then(|entry| modules.index_of(entry));
        // A program may be started as the loader's argument.
        let program = program.filter(|&it| modules.all[it].role != Role::Loader);
        if let Some(program) = program.or_else(|| Some(modules.linked().next()?.0)) {
            modules.all[program].is_program = true;
        }
        if let Some((index, _)) = modules.resolve("calloc", |_| true) {
            let module = &mut modules.all[index];
            match module.role {
                Role::Job if module.is_program => modules.program_allocates = true,
                Role::Job => module.role = Role::Allocator,
                _ => {}
            }
        }
        Ok(modules)
    }

    fn index_of(&self, code: u64) -> Option<usize> {
        let has = |module: &Module| module.code().any(|range| range.contains(&code));
        self.all.iter().position(has)
    }

    pub fn containing(&self, code: u64) -> Option<&Module> {
        self.index_of(code).map(|index| &self.all[index])
    }

    pub fn mapping(&self, address: u64) -> Option<&MemoryMap> {
        self.maps
            .iter()
            .find(|map| (map.address.0..map.address.1).contains(&address))
    }

    /// The program's own libraries in the loader's order. An auditor's second libc is not among them.
    pub fn linked(&self) -> impl Iterator<Item = (usize, &Module)> {
        let mut loaders = self.all.iter().filter(|module| module.role == Role::Loader);
        let debug = loaders.find_map(|loader| loader.symbol(self.memory, "_r_debug"));
        // Of `r_debug` and `link_map`, only the fields that debuggers rely on are read.
        let first = debug.and_then(|debug| self.memory.read::<[u64; 2]>(debug));
        let link = |address| self.memory.read::<[u64; 4]>(address);
        std::iter::successors(first.and_then(|[_, map]| link(map)), move |&[.., next]| {
            link(next)
        })
        .take(MAX_ENTRIES as usize)
        .filter_map(|[_, _, dynamic, _]| {
            self.all
                .iter()
                .enumerate()
                .find(|(_, module)| module.dynamic == dynamic)
        })
    }

    fn resolve(&self, name: &str, among: impl Fn(&Module) -> bool) -> Option<(usize, u64)> {
        self.linked()
            .filter(|(_, module)| among(module))
            .find_map(|(index, module)| Some((index, module.symbol(self.memory, name)?)))
    }

    /// glibc's own definition, whoever may have interposed another.
    pub fn glibc_function(&self, name: &str) -> Option<u64> {
        let (_, address) = self.resolve(name, |module| module.role == Role::Glibc)?;
        Some(address)
    }
}
