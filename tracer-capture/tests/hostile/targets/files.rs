//! The job's libraries, memory and entries in /proc.

use std::fs::File;
use std::io::Write;

use gimli::UnwindContext;
use nix::sys::memfd::{MFdFlags, memfd_create};
use tracer_capture::probes::plan::{Brief, Scope, plan};
use tracer_common::stacks::{PythonFrame, fingerprint};
use tracer_process::elf::Elf;
use tracer_process::job::memory::Memory;
use tracer_process::job::modules::Module;
use tracer_process::job::unwind::Entry;
use tracer_process::job::{Hint, LibraryKind, libraries};
use tracer_process::python::{Interpreter, Layout, Objects};

use super::Bytes;

fn file_of(bytes: &[u8]) -> File {
    let mut file = File::from(memfd_create("fuzz", MFdFlags::MFD_CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    file
}

pub fn library(bytes: &[u8]) -> usize {
    use LibraryKind::*;
    let (file, scope, step_on) = (file_of(bytes), Scope::Everything, None);
    let brief = Brief { scope, step_on };
    if let Ok(index) = Elf::open(&file).and_then(|it| it.function_index()) {
        (0..16).for_each(|it| drop(index.name_at(&file, it << 8)));
    }
    let kinds = [
        Python,
        CxxRuntime,
        TorchBindings,
        TorchCuda,
        Nvtx,
        Torch,
        CudaDriver,
        Nccl,
    ];
    let plans = kinds.into_iter().flat_map(|kind| plan(&file, kind, &brief));
    let sites = plans.flat_map(|it| it.functions).flat_map(|it| it.sites);
    let check = |offset| assert!(offset < bytes.len() as u64, "a site lies outside the file");
    sites.map(|site| check(site.file_offset)).count()
}

pub fn mapped_library(bytes: &[u8]) -> usize {
    let memory = Memory::from(file_of(bytes));
    let Some(module) = Module::read(&memory, 0) else {
        return 0;
    };
    module.padding().for_each(|it| assert!(it.start <= it.end));
    let unwind = |name| {
        let code = module.symbol(&memory, name)?.wrapping_add(2);
        let entry = Entry::find(&memory, module.unwind_index?, code)?;
        entry.unwind(
            &|it| memory.read(it),
            &mut UnwindContext::new(),
            code,
            &[64; 17],
        )
    };
    let names = ["cuLaunchKernel", "ncclAllReduce", "calloc"];
    names.into_iter().filter_map(unwind).count()
}

pub fn python(bytes: &[u8]) -> usize {
    let mut bytes = Bytes(bytes);
    let (minor, instruction) = (9 + bytes.byte() % 6, bytes.word() as u32);
    // Mostly addresses within the image, and heads of compact strings.
    let mut word = || match bytes.byte() {
        0..128 => 8 * (bytes.word() % 8),
        128..224 => 0x64,
        _ => bytes.word(),
    };
    let image: Vec<u64> = (0..128).map(|_| word()).collect();
    let python = Interpreter {
        memory: Memory::from(file_of(bytemuck::cast_slice(&image))),
        runtime: 0..0,
        version: Some((3, minor)),
    };
    let Ok(layout) = Layout::of(&python) else {
        return 0;
    };
    let (memory, walk) = (python.memory, layout.walk);
    let [name, lines] = [walk.code_name, walk.code_lines].map(|at| memory.read(at).unwrap_or(0));
    let frame = PythonFrame {
        instruction,
        fingerprint: fingerprint(name, lines),
        ..bytemuck::Zeroable::zeroed()
    };
    let objects = Objects { memory, layout };
    let line = objects.code(&frame).map(|code| objects.line(&code, &frame));
    let stacks = objects
        .threads()
        .into_iter()
        .filter_map(|it| objects.stack(it.1));
    let found =
        stacks.count() + objects.items(name).len() + objects.attribute(name, "d").iter().count();
    found + usize::from(line.is_some()) + usize::from(objects.type_name(name).is_some())
}

pub fn text(bytes: &[u8]) -> usize {
    let rank = Hint::in_environment(bytes);
    libraries::parse(0, bytes).len() + rank.iter().count()
}
