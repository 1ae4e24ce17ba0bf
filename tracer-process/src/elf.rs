//! Reads a shared library's functions and code.
//!
//! libtorch is half a gigabyte with 80 MB of symbol names. It is read in pieces and never mapped,
//! which keeps the collector small, and alive if the file is cut short under it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use object::elf::{self, FileHeader64, Rela64, Sym64};
use object::read::elf::{FileHeader, NoteIterator, ProgramHeader, SectionHeader};
use object::{LittleEndian as LE, ReadCache};

const NAME_WINDOW: u64 = 1 << 20;
const MAX_NAME_BYTES: usize = 8 << 10;
const MAX_TABLE_BYTES: u64 = 256 << 20;

/// A function's place in its library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub address: u64,
    pub size: u64,
}

#[derive(Clone, Copy)]
struct Region {
    offset: u64,
    size: u64,
}

#[derive(Clone, Copy)]
struct SymbolTable {
    symbols: Region,
    names: Region,
}

pub struct Elf<'a> {
    file: &'a File,
    /// The loaded segments, by address.
    segments: Vec<(u64, Region)>,
    full_symbols: Option<SymbolTable>,
    dynamic_symbols: Option<SymbolTable>,
    plt_relocations: Option<Region>,
    marker_notes: Option<Region>,
}

/// A USDT marker: a `nop` that the code reaches only while its semaphore is raised.
pub struct Marker {
    pub address: u64,
    pub semaphore: u64,
}

/// A library's functions by address. Their names stay in the file.
pub struct FunctionIndex {
    /// Each with where its name is in `names`.
    functions: Vec<(u32, Extent)>,
    names: Region,
}

impl FunctionIndex {
    /// The mangled name of the function that holds `address`.
    pub fn name_at(&self, file: &File, address: u64) -> Option<String> {
        let after = (self.functions).partition_point(|(_, it)| it.address <= address);
        let &(name, extent) = self.functions[..after].last()?;
        if address - extent.address >= extent.size {
            return None;
        }
        let mut bytes = vec![0; MAX_NAME_BYTES];
        let offset = self.names.offset.saturating_add(name.into());
        let length = file.read_at(&mut bytes, offset).ok()?;
        let name = bytes[..length].split(|byte| b"\0@".contains(byte)).next()?;
        Some(String::from_utf8_lossy(name).into_owned())
    }
}

impl<'a> Elf<'a> {
    pub fn open(file: &'a File) -> Result<Self> {
        let data = &ReadCache::new(file);
        let header = FileHeader64::<LE>::parse(data).context("it is not a 64-bit ELF file")?;
        ensure!(header.e_machine(LE) == elf::EM_X86_64, "it is not x86-64");
        // Counts that do not fit the header have no bound, and a sparse file can be of any size.
        let is_extended = header.e_phnum(LE) == elf::PN_XNUM
            || header.e_shnum(LE) == 0 && header.e_shoff(LE) != 0;
        ensure!(!is_extended, "it has too many segments or sections");

        let segments = header.program_headers(LE, data)?.iter();
        let segments = segments.filter(|segment| segment.p_type(LE) == elf::PT_LOAD);
        let segments = segments.map(|segment| {
            let (offset, size) = segment.file_range(LE);
            (segment.p_vaddr(LE), Region { offset, size })
        });

        let sections = header.sections(LE, data)?;
        let region = |section: &elf::SectionHeader64<LE>| Region {
            offset: section.sh_offset(LE),
            size: section.sh_size(LE),
        };
        let table = |kind| {
            let symbols = sections.iter().find(|it| it.sh_type(LE) == kind)?;
            Some(SymbolTable {
                symbols: region(symbols),
                names: region(sections.section(symbols.link(LE)).ok()?),
            })
        };
        let named = |name: &[u8]| Some(region(sections.section_by_name(LE, name)?.1));
        Ok(Self {
            file,
            segments: segments.collect(),
            full_symbols: table(elf::SHT_SYMTAB),
            dynamic_symbols: table(elf::SHT_DYNSYM),
            plt_relocations: named(b".rela.plt"),
            marker_notes: named(b".note.stapsdt"),
        })
    }

    /// Passes over local symbols from now on, which is much quicker.
    pub fn keep_to_exports(&mut self) {
        self.full_symbols = None;
    }

    /// Where an address lies in the file, which is how the kernel names a site.
    pub fn file_offset(&self, address: u64) -> Option<u64> {
        self.rest_of_segment(address).map(|rest| rest.offset)
    }

    /// Up to `size` bytes at an address: fewer where the segment ends.
    pub fn read(&self, address: u64, size: u64) -> Option<Vec<u8>> {
        let mut region = self.rest_of_segment(address)?;
        region.size = region.size.min(size);
        self.read_region(region).ok()
    }

    /// Visits every defined function, local ones too unless the library is stripped.
    pub fn for_each_function(&self, mut visit: impl FnMut(&[u8], Extent)) -> Result<()> {
        let (names, functions) = self.functions()?;
        self.for_each_name(names, functions, &mut visit)
    }

    pub fn function_index(&self) -> Result<FunctionIndex> {
        let (names, mut functions) = self.functions()?;
        functions.sort_unstable_by_key(|&(name, extent)| (extent.address, name));
        functions.dedup_by_key(|(_, extent)| extent.address);
        functions.shrink_to_fit();
        Ok(FunctionIndex { functions, names })
    }

    /// Every place of the marker `provider:name`.
    pub fn markers(&self, provider: &str, name: &str) -> Result<Vec<Marker>> {
        let Some(region) = self.marker_notes else {
            return Ok(Vec::new());
        };
        let (bytes, label) = (self.read_region(region)?, format!("{provider}\0{name}\0"));
        let mut markers = Vec::new();
        for note in NoteIterator::<FileHeader64<LE>>::new(LE, 4, &bytes)? {
            if let Some((addresses, text)) = note?.desc().split_first_chunk::<24>()
                && text.starts_with(label.as_bytes())
            {
                let [address, _, semaphore] = bytemuck::pod_read_unaligned::<[u64; 3]>(addresses);
                markers.push(Marker { address, semaphore });
            }
        }
        Ok(markers)
    }

    /// The table of names, and each function with where its name is in that.
    fn functions(&self) -> Result<(Region, Vec<(u32, Extent)>)> {
        let table = self.full_symbols.or(self.dynamic_symbols);
        let table = table.context("it has no symbols")?;
        let functions = self
            .read_table::<Sym64<LE>>(table.symbols)?
            .into_iter()
            .filter(|symbol| symbol.st_type() == elf::STT_FUNC && symbol.st_size.get(LE) != 0)
            .filter(|symbol| symbol.st_shndx.get(LE) != elf::SHN_UNDEF)
            .map(|symbol| {
                let (address, size) = (symbol.st_value.get(LE), symbol.st_size.get(LE));
                (symbol.st_name.get(LE), Extent { address, size })
            });
        Ok((table.names, functions.collect()))
    }

    /// Visits every function that is called through the PLT, with the address of its GOT slot.
    pub fn for_each_import(&self, mut visit: impl FnMut(&[u8], u64)) -> Result<()> {
        let (Some(relocations), Some(table)) = (self.plt_relocations, self.dynamic_symbols) else {
            return Ok(());
        };
        let symbols = self.read_table::<Sym64<LE>>(table.symbols)?;
        let relocations = self.read_table::<Rela64<LE>>(relocations)?;
        let slots = relocations.iter().filter_map(|relocation| {
            let symbol = symbols.get(relocation.r_sym(LE, false) as usize)?;
            Some((symbol.st_name.get(LE), relocation.r_offset.get(LE)))
        });
        self.for_each_name(table.names, slots.collect(), &mut visit)
    }

    /// Resolves names in one pass over a string table, without their symbol versions.
    fn for_each_name<T: Copy>(
        &self,
        names: Region,
        mut items: Vec<(u32, T)>,
        visit: &mut impl FnMut(&[u8], T),
    ) -> Result<()> {
        items.sort_unstable_by_key(|&(name, _)| name);
        let (mut window, mut window_start) = (Vec::new(), 0);
        let name_in = |window: &[u8], start: u64| {
            let rest = window.get(start as usize..)?;
            Some(start as usize..start as usize + memchr::memchr2(0, b'@', rest)?)
        };
        for (name, item) in items {
            let name = u64::from(name);
            let mut found = name_in(&window, name - window_start);
            if found.is_none() && name < names.size {
                window_start = name;
                window = self.read_region(Region {
                    offset: names.offset.saturating_add(name),
                    size: NAME_WINDOW.min(names.size - name),
                })?;
                found = name_in(&window, 0);
            }
            if let Some(found) = found {
                visit(&window[found], item);
            }
        }
        Ok(())
    }

    fn rest_of_segment(&self, address: u64) -> Option<Region> {
        self.segments.iter().find_map(|&(start, segment)| {
            let skipped = address.checked_sub(start).filter(|&it| it < segment.size)?;
            Some(Region {
                offset: segment.offset.checked_add(skipped)?,
                size: segment.size - skipped,
            })
        })
    }

    fn read_table<T: object::Pod>(&self, region: Region) -> Result<Vec<T>> {
        let bytes = self.read_region(region)?;
        let table = object::pod::slice_from_all_bytes::<T>(&bytes);
        Ok(table.ok().context("one of its tables is damaged")?.to_vec())
    }

    fn read_region(&self, region: Region) -> Result<Vec<u8>> {
        ensure!(region.size <= MAX_TABLE_BYTES, "a table is too large");
        let mut bytes = vec![0; region.size as usize];
        self.file
            .read_exact_at(&mut bytes, region.offset)
            .context("it is cut short")?;
        Ok(bytes)
    }
}
