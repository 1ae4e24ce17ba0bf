//! Unwinds the copy of a native stack that a sample carries, and names its frames.

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use gimli::{UnwindContext, X86_64};
use rustc_hash::FxHashMap;
use tracer_common::stacks::{Header, PAGE};
use tracer_join::demangle::demangle_function;
use tracer_process::elf::{Elf, FunctionIndex};
use tracer_process::job::Mapped;
use tracer_process::job::memory::Memory;
use tracer_process::job::modules::Modules;
use tracer_process::job::unwind::{Entry, Registers};

use super::{CUT, UNKNOWN, as_frame};

const MAX_FRAMES: usize = 256;
const MAX_CACHED: usize = 1 << 16;
/// Reading the mappings contends with the job's own `mmap`, and compiled code is in no library.
const SURVEY_PAUSE: Duration = Duration::from_secs(2);
/// From here outwards, the Python frames say more.
const INTERPRETER_LOOP: &str = "_PyEval_EvalFrameDefault";

struct Library {
    code: Vec<Range<u64>>,
    bias: u64,
    unwind_index: Option<u64>,
    path: PathBuf,
    file: Option<Mapped>,
    /// Read when a sample first falls in it.
    symbols: Option<Option<(File, FunctionIndex)>>,
}

/// What is known of one address.
struct Place {
    name: Rc<str>,
    entry: Option<Entry>,
}

pub struct NativeNames {
    pid: u32,
    memory: Memory,
    libraries: Vec<Library>,
    surveyed: Option<Instant>,
    places: FxHashMap<u64, Rc<Place>>,
    context: UnwindContext<usize>,
}

impl NativeNames {
    pub fn new(pid: u32, memory: Memory) -> Self {
        Self {
            pid,
            memory,
            libraries: Vec::new(),
            surveyed: None,
            places: FxHashMap::default(),
            context: UnwindContext::new(),
        }
    }

    /// Outermost first. With `has_python`, only those inside the innermost Python frame.
    pub fn name(&mut self, header: &Header, stack: &[u8], has_python: bool) -> Vec<Rc<str>> {
        if self.places.len() > MAX_CACHED {
            self.places.clear();
        }
        let mut frames = Vec::from_iter((header.is_in_kernel != 0).then(|| "[kernel]".into()));
        let first_page = header.stack_pointer & !(PAGE - 1);
        let word_at = |address: u64| {
            let rest = stack.get(address.checked_sub(first_page)? as usize..)?;
            Some(u64::from_le_bytes(*rest.first_chunk()?))
        };
        let mut registers = Registers::default();
        registers[usize::from(X86_64::RSP.0)] = header.stack_pointer;
        registers[usize::from(X86_64::RBP.0)] = header.frame_pointer;
        let mut code = header.instruction_pointer;
        let is_whole = (0..MAX_FRAMES).find_map(|_| {
            let Some(place) = self.place(code) else {
                frames.extend((code != 0).then(|| UNKNOWN.into()));
                return Some(false);
            };
            if has_python && place.name.starts_with(INTERPRETER_LOOP) {
                return Some(true);
            }
            frames.push(Rc::clone(&place.name));
            let entry = place.entry.as_ref();
            match entry.and_then(|it| it.unwind(&word_at, &mut self.context, code, &registers)) {
                Some((_, Some(caller))) => registers = caller,
                stepped => return Some(stepped.is_some()),
            }
            // A return address may lie past the end of a function that never returns.
            code = registers[usize::from(X86_64::RA.0)].saturating_sub(1);
            None
        });
        frames.extend((is_whole != Some(true)).then(|| CUT.into()));
        frames.reverse();
        frames
    }

    fn place(&mut self, code: u64) -> Option<Rc<Place>> {
        if let Some(place) = self.places.get(&code) {
            return Some(Rc::clone(place));
        }
        let holds = |it: &Library| it.code.iter().any(|range| range.contains(&code));
        let is_due = self.surveyed.is_none_or(|it| it.elapsed() > SURVEY_PAUSE);
        if is_due && !self.libraries.iter().any(holds) {
            self.survey();
        }
        let library = self.libraries.iter_mut().find(|it| holds(it))?;
        let entry = |index| Entry::find(&self.memory, index, code);
        let place = Rc::new(Place {
            name: library.name_at(code),
            entry: library.unwind_index.and_then(entry),
        });
        self.places.insert(code, Rc::clone(&place));
        Some(place)
    }

    fn survey(&mut self) {
        self.surveyed = Some(Instant::now());
        let Ok(modules) = Modules::survey(self.pid, &self.memory) else {
            return;
        };
        let found = modules.all.iter().filter_map(|module| {
            let map = modules.mapping(module.code().next()?.start)?;
            let file = Mapped::of(self.pid, map);
            let path = file.as_ref().map(|it| it.path.clone());
            let known = self.libraries.iter_mut().find(|it| it.file == file);
            Some(Library {
                code: module.code().cloned().collect(),
                bias: module.bias,
                unwind_index: module.unwind_index,
                symbols: known.and_then(|it| it.symbols.take()),
                path: path.unwrap_or_else(|| module.soname.clone().into()),
                file,
            })
        });
        self.libraries = found.collect();
    }
}

impl Library {
    /// The function's name, or without a symbol the library's in brackets.
    fn name_at(&mut self, code: u64) -> Rc<str> {
        let symbols = self.symbols.get_or_insert_with(|| {
            let file = self.file.as_ref()?.open().ok()?;
            let index = Elf::open(&file).ok()?.function_index().ok()?;
            Some((file, index))
        });
        let address = code.wrapping_sub(self.bias);
        let symbol = (symbols.as_ref()).and_then(|(file, index)| index.name_at(file, address));
        as_frame(&match symbol {
            // The compiler's copies of a function carry suffixes such as `.isra.0`.
            Some(symbol) => {
                let symbol = symbol.split('.').next().unwrap_or_default();
                demangle_function(symbol).unwrap_or_else(|| symbol.to_owned())
            }
            None => format!("[{}]", self.path.file_name().unwrap_or_default().display()),
        })
    }
}
