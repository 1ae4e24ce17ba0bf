//! Where CPython starts and ends a garbage collection.

use anyhow::Result;
use tracer_common::probe::{Action, Condition};
use tracer_process::elf::{Elf, Extent};

use super::Site;

/// The function that runs every collection is the first of these that a release has.
const COLLECTORS: [&[u8]; 3] = [b"gc_collect_main", b"_PyGC_Collect", b"collect"];
const NOP: u8 = 0x90;

/// The compiler's copies and pieces of that function, each with whether no call starts there.
pub fn collector(elf: &Elf) -> Result<Vec<(Extent, bool)>> {
    let mut found = Vec::new();
    elf.for_each_function(|symbol, extent| {
        let mut parts = symbol.split(|&byte| byte == b'.');
        let name = parts.next().unwrap_or_default();
        if let Some(rank) = COLLECTORS.iter().position(|it| *it == name) {
            found.push((rank, extent, parts.any(|it| it == b"cold" || it == b"warm")));
        }
    })?;
    let best = found.iter().map(|it| it.0).min();
    let pieces = found.into_iter().filter(|it| Some(it.0) == best);
    Ok(pieces
        .map(|(_, extent, is_cold)| (extent, is_cold))
        .collect())
}

/// Distributions strip their Python, but build it with DTrace markers.
pub fn marked_sites(elf: &Elf) -> Result<Option<Vec<Site>>> {
    let mut sites = Vec::new();
    for (name, action) in [("gc__done", Action::Exit), ("gc__start", Action::Enter)] {
        let markers = elf.markers("python", name)?;
        let located = markers.iter().map(|marker| {
            // A tool that has rearranged the code may have left the notes behind.
            elf.read(marker.address, 1).filter(|it| *it == [NOP])?;
            Some(Site {
                file_offset: elf.file_offset(marker.address)?,
                action,
                condition: Condition::ALWAYS,
                emulated: true,
                semaphore: elf.file_offset(marker.semaphore)?,
            })
        });
        match located.collect::<Option<Vec<_>>>() {
            Some(located) if !located.is_empty() => sites.extend(located),
            _ => return Ok(None),
        }
    }
    Ok(Some(sites))
}
