//! Tells which of a library's calls only release something, and so may follow an exit site.

use anyhow::Result;
use iced_x86::FlowControl;
use rustc_hash::{FxHashMap, FxHashSet};
use tracer_process::elf::Elf;

use super::sites::Body;

const PLT_STUB_BYTES: u64 = 16;

#[derive(Default)]
pub struct Cleanups {
    /// The verdict on each call target met so far.
    targets: FxHashMap<u64, bool>,
    got_slots: FxHashSet<u64>,
}

impl Cleanups {
    pub fn add_function(&mut self, name: &[u8], address: u64) {
        if names_cleanup(name) {
            self.targets.insert(address, true);
        }
    }

    pub fn add_imports(&mut self, elf: &Elf) -> Result<()> {
        elf.for_each_import(|name, slot| {
            if names_cleanup(name) {
                self.got_slots.insert(slot);
            }
        })
    }

    pub fn contains(&mut self, elf: &Elf, target: u64) -> bool {
        *self.targets.entry(target).or_insert_with(|| {
            got_slot(elf, target).is_some_and(|slot| self.got_slots.contains(&slot))
        })
    }
}

/// The slot through which the code at `target` jumps, if it is a PLT stub.
fn got_slot(elf: &Elf, target: u64) -> Option<u64> {
    let stub = Body::decode(&elf.read(target, PLT_STUB_BYTES)?, target);
    let mut instructions = stub.instructions().iter();
    let jump = instructions.find(|it| it.flow_control() != FlowControl::Next)?;
    (jump.is_jmp_near_indirect() && jump.is_ip_rel_memory_operand())
        .then(|| jump.ip_rel_memory_address())
}

/// `free`, `operator delete`, destructors, and the release of a counted reference.
fn names_cleanup(name: &[u8]) -> bool {
    const ENDINGS: [&[u8]; 5] = [
        b"D1Ev",
        b"D2Ev",
        b"6reset_Ev",
        b"release_Ev",
        b"_M_releaseEv",
    ];
    // The compiler's copies of a function carry suffixes such as `.isra.0`.
    let name = &name[..memchr::memchr(b'.', name).unwrap_or(name.len())];
    name == b"free" || name.starts_with(b"_ZdlPv") || ENDINGS.iter().any(|it| name.ends_with(it))
}
