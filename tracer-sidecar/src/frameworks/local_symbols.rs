//! Finds symbols that a library does not export, in the symbol table of its file.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::ops::{ControlFlow, Range};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::{ptr, slice};

use rustc_hash::FxHashMap;

use crate::cupti::Library;
use crate::{image, process};

const SHT_SYMTAB: u32 = 2;
/// The tables take 100 MB, of which the job holds this much at a time.
const PIECE_BYTES: usize = size_of::<libc::Elf64_Sym>() << 12;
const MAX_NAME_BYTES: usize = 256;

/// A library that stays loaded.
pub struct Loaded {
    path: PathBuf,
    base: usize,
    segments: Vec<Range<usize>>,
}

impl Loaded {
    /// The first that has one of these file names. Waits until its constructors have run.
    pub fn find(names: &[&[u8]]) -> Option<Self> {
        let visit = |image: image::Image| match names.contains(&image.file_name()) {
            false => ControlFlow::Continue(()),
            true => ControlFlow::Break(Self {
                path: Path::new(OsStr::from_bytes(image.path())).into(),
                base: image.base(),
                segments: image.segments(libc::PF_R).collect(),
            }),
        };
        let found = process::without_forks(|| image::visit(visit))?;
        found.open().map(|_| found)
    }

    pub fn open(&self) -> Option<Library> {
        Library::open(&self.path, libc::RTLD_NOLOAD)
    }

    /// Where each lies in memory. None is found in a file that is stripped or has been replaced.
    pub fn symbols<const COUNT: usize>(
        &self,
        names: [&CStr; COUNT],
    ) -> [Option<Range<usize>>; COUNT] {
        let mut found = [const { None }; COUNT];
        self.search(&names, &mut found);
        found
    }

    fn search(&self, names: &[&CStr], found: &mut [Option<Range<usize>>]) -> Option<()> {
        let file = File::open(&self.path).ok()?;
        let (symbols, strings) = self.tables(&file)?;
        let mut places = FxHashMap::default();
        for_each_piece(&file, &strings, MAX_NAME_BYTES, |offset, piece| {
            for (index, name) in names.iter().enumerate() {
                let all = occurrences(piece, name.to_bytes_with_nul());
                places.extend(all.map(|at| (offset + at as u64, index)));
            }
        })?;
        for_each_piece(&file, &symbols, 0, |_, piece| {
            for entry in piece.as_chunks::<{ size_of::<libc::Elf64_Sym>() }>().0 {
                // SAFETY: plain data of that size.
                let symbol: libc::Elf64_Sym = unsafe { ptr::read_unaligned(entry.as_ptr().cast()) };
                if let Some(&index) = places.get(&symbol.st_name.into()) {
                    let start = self.base.wrapping_add(symbol.st_value as usize);
                    let end = start.saturating_add(symbol.st_size as usize);
                    let holds = |it: &Range<usize>| it.start <= start && end <= it.end;
                    if symbol.st_shndx != 0 && self.segments.iter().any(holds) {
                        found[index] = Some(start..end);
                    }
                }
            }
        })
    }

    /// The sections of the symbols and of their names, if this is the file that was loaded.
    fn tables(&self, file: &File) -> Option<(libc::Elf64_Shdr, libc::Elf64_Shdr)> {
        // The first page has the offsets of all else, and the build id.
        let first = self.segments.first()?;
        // SAFETY: part of a readable segment, of a library that stays loaded.
        let loaded = unsafe {
            slice::from_raw_parts(first.start as *const u8, first.len().min(image::PAGE))
        };
        let stored: [u8; image::PAGE] = read(file, 0)?;
        stored.starts_with(loaded).then_some(())?;
        let header: libc::Elf64_Ehdr = read(file, 0)?;
        let section = |index: u32| {
            let offset = u64::from(index) * size_of::<libc::Elf64_Shdr>() as u64;
            read::<libc::Elf64_Shdr>(file, header.e_shoff.checked_add(offset)?)
        };
        let mut sections = (0..header.e_shnum.into()).map_while(section);
        let symbols = sections.find(|it| it.sh_type == SHT_SYMTAB)?;
        Some((symbols, section(symbols.sh_link)?))
    }
}

/// Only for types of which any bytes are a value.
fn read<T: Copy>(file: &File, offset: u64) -> Option<T> {
    let mut bytes = vec![0; size_of::<T>()];
    file.read_exact_at(&mut bytes, offset).ok()?;
    // SAFETY: plain data of that size.
    Some(unsafe { ptr::read_unaligned(bytes.as_ptr().cast()) })
}

/// Each piece comes with its offset in the section, and with `overlap` bytes of the next.
fn for_each_piece(
    file: &File,
    section: &libc::Elf64_Shdr,
    overlap: usize,
    mut visit: impl FnMut(u64, &[u8]),
) -> Option<()> {
    let mut buffer = vec![0; PIECE_BYTES + overlap];
    for offset in (0..section.sh_size).step_by(PIECE_BYTES) {
        let length = buffer.len().min((section.sh_size - offset) as usize);
        let piece = &mut buffer[..length];
        (file.read_exact_at(piece, section.sh_offset.checked_add(offset)?)).ok()?;
        visit(offset, piece);
    }
    Some(())
}

fn occurrences(text: &[u8], word: &[u8]) -> impl Iterator<Item = usize> {
    let next = |from: usize| {
        let rest = &text[from..];
        // SAFETY: both slices come with their lengths.
        let at = unsafe {
            libc::memmem(
                rest.as_ptr().cast(),
                rest.len(),
                word.as_ptr().cast(),
                word.len(),
            )
        };
        (!at.is_null()).then(|| at.addr() - text.as_ptr().addr())
    };
    std::iter::successors(next(0), move |at| next(at + 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[used]
    #[unsafe(no_mangle)]
    static A_SYMBOL_TO_FIND: [u8; 5] = [1; 5];

    #[test]
    fn finds_a_symbol_only_in_the_file_that_was_loaded() {
        let program = |path: &str| {
            image::visit(|first| {
                ControlFlow::Break(Loaded {
                    path: path.into(),
                    base: first.base(),
                    segments: first.segments(libc::PF_R).collect(),
                })
            })
        };
        let names = [c"A_SYMBOL_TO_FIND", c"A_SYMBOL"];
        let start = A_SYMBOL_TO_FIND.as_ptr().addr();
        let found = |path| program(path).unwrap().symbols(names);
        assert_eq!(found("/proc/self/exe"), [Some(start..start + 5), None]);
        assert_eq!(found("/bin/sh"), [None, None]);
    }
}
