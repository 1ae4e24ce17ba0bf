//! Finds the running kernel's fields in its BTF. aya parses BTF too, but keeps the members private.

use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;
use tracer_common::threads::KernelLayout;

const MAGIC_AND_VERSION: u32 = 0x01_eb9f;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const MAX_NESTING: u32 = 8;

pub fn kernel_layout(btf: &[u8]) -> Result<KernelLayout> {
    let types = Types::parse(btf)?;
    let bits = |structure: &str, field: &str| {
        let found = types
            .named(structure)
            .find_map(|it| types.find(it, field, 0));
        found.with_context(|| format!("it has no {structure}.{field}"))
    };
    let bytes = |structure, field| bits(structure, field).map(|bits| bits / 8);
    ensure!(
        bytes("upid", "nr")? == 0 && bytes("fdtable", "max_fds")? == 0,
        "its structures have an unknown order"
    );
    Ok(KernelLayout {
        task_state: bytes("task_struct", "__state")?,
        task_flags: bytes("task_struct", "flags")?,
        task_pid: bytes("task_struct", "pid")?,
        task_tgid: bytes("task_struct", "tgid")?,
        task_group_leader: bytes("task_struct", "group_leader")?,
        task_thread_pid: bytes("task_struct", "thread_pid")?,
        task_files: bytes("task_struct", "files")?,
        task_in_iowait: bits("task_struct", "in_iowait")?,
        pid_level: bytes("pid", "level")?,
        pid_numbers: bytes("pid", "numbers")?,
        upid_ns: bytes("upid", "ns")?,
        upid_size: types.named("upid").next().map_or(0, |it| it.size.into()),
        namespace_inum: bytes("pid_namespace", "ns")? + bytes("ns_common", "inum")?,
        files_fdt: bytes("files_struct", "fdt")?,
        fdtable_fd: bytes("fdtable", "fd")?,
        file_inode: bytes("file", "f_inode")?,
        inode_mode: bytes("inode", "i_mode")?,
    })
}

/// The structures and unions, by type id.
struct Types<'a> {
    composites: FxHashMap<u32, Composite<'a>>,
    strings: &'a [u8],
}

struct Composite<'a> {
    name: u32,
    size: u32,
    /// Whether each member's offset has its width in the top byte.
    has_widths: bool,
    /// Three words each: name, type and offset.
    members: &'a [u8],
}

impl<'a> Types<'a> {
    fn parse(btf: &'a [u8]) -> Result<Self> {
        const DAMAGED: &str = "it is damaged";
        let [
            magic,
            header,
            types_at,
            types_size,
            strings_at,
            strings_size,
        ] = words(btf).context(DAMAGED)?;
        ensure!(magic & 0xff_ffff == MAGIC_AND_VERSION, DAMAGED);
        let section = |at: u32, size: u32| {
            let rest = btf.get(header as usize + at as usize..);
            rest.and_then(|it| it.get(..size as usize)).context(DAMAGED)
        };
        let (mut rest, mut composites, mut id) =
            (section(types_at, types_size)?, FxHashMap::default(), 0);
        while let Some([name, info, size]) = words(rest) {
            let (kind, count) = (info >> 24 & 0x7f, (info & 0xff_ffff) as usize);
            let length = trailing_bytes(kind, count).context("it has an unknown kind of type")?;
            let members;
            (members, rest) = rest[12..].split_at_checked(length).context(DAMAGED)?;
            id += 1;
            if matches!(kind, STRUCT | UNION) {
                let has_widths = info >> 31 == 1;
                let composite = Composite {
                    name,
                    size,
                    has_widths,
                    members,
                };
                composites.insert(id, composite);
            }
        }
        let strings = section(strings_at, strings_size)?;
        Ok(Self {
            composites,
            strings,
        })
    }

    fn named(&self, name: &str) -> impl Iterator<Item = &Composite<'a>> {
        (self.composites.values()).filter(move |it| self.spells(it.name, name))
    }

    /// The offset in bits of a field, which may be in a member that has no name.
    fn find(&self, composite: &Composite, field: &str, depth: u32) -> Option<u64> {
        composite.members.chunks(12).find_map(|member| {
            let [name, id, offset] = words(member)?;
            let mask = if composite.has_widths { 0xff_ffff } else { !0 };
            let within = match name {
                0 if depth < MAX_NESTING => self.find(self.composites.get(&id)?, field, depth + 1),
                _ => self.spells(name, field).then_some(0),
            };
            Some(u64::from(offset & mask) + within?)
        })
    }

    fn spells(&self, at: u32, name: &str) -> bool {
        let text = self.strings.get(at as usize..).unwrap_or_default();
        text.strip_prefix(name.as_bytes())
            .is_some_and(|rest| rest.first() == Some(&0))
    }
}

/// What follows a type's three words, by the kinds of `linux/btf.h`.
fn trailing_bytes(kind: u32, count: usize) -> Option<usize> {
    Some(match kind {
        // Pointers, forward declarations, typedefs, qualifiers, functions, floats and type tags.
        2 | 7..=12 | 16 | 18 => 0,
        // Integers, variables and declaration tags.
        1 | 14 | 17 => 4,
        // Arrays.
        3 => 12,
        // Enums and prototypes.
        6 | 13 => 8 * count,
        // Also data sections and 64-bit enums.
        STRUCT | UNION | 15 | 19 => 12 * count,
        _ => return None,
    })
}

fn words<const N: usize>(bytes: &[u8]) -> Option<[u32; N]> {
    bytemuck::try_pod_read_unaligned(bytes.get(..4 * N)?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bit_field_is_found_inside_a_nameless_union() {
        #[rustfmt::skip]
        let types = [
            1, 1 << 24, 4, 32,                                          // 1: int
            0, 1 << 31 | UNION << 24 | 1, 4, 11, 1, 1 << 24 | 3,        // 2: union { int bit: 1 }
            5, STRUCT << 24 | 2, 8, 1, 1, 0, 0, 2, 32,                  // 3: struct outer
        ];
        let (strings, size) = (b"\0int\0outer\0bit\0", size_of_val(&types) as u32);
        let header = [MAGIC_AND_VERSION, 24, 0, size, size, strings.len() as u32];
        let btf = [
            bytemuck::cast_slice(&[&header[..], &types].concat()),
            &strings[..],
        ]
        .concat();

        let types = Types::parse(&btf).unwrap();
        let outer = types.named("outer").next().unwrap();
        let found = ["int", "bit", "bi"].map(|field| types.find(outer, field, 0));
        assert_eq!(found, [Some(0), Some(35), None]);
        for length in 0..btf.len() {
            assert!(Types::parse(&btf[..length]).is_err());
        }
    }
}
