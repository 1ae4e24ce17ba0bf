//! Finds the running kernel's fields in its BTF. aya parses BTF too, but keeps the members private.
//!
//! Other crates copy every type, at ten times the file's size, and refuse a kind that is new to them.

use std::iter;

use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;
use tracer_common::threads::KernelLayout;

const MAGIC_AND_VERSION: u32 = 0x01_eb9f;
const POINTER: u32 = 2;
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
        task_exit_code: bytes("task_struct", "exit_code")?,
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

/// The same BTF with `void *` for each type of an unknown kind, any of which aya would refuse.
pub fn with_known_kinds(btf: &[u8]) -> Result<Vec<u8>> {
    let sections = Sections::parse(btf)?;
    let mut types = Vec::new();
    for bytes in sections.types() {
        let is_known = words(bytes).is_some_and(|[_, info]| shape(kind(info)).is_some());
        let stand_in = bytemuck::cast_slice(&[0, POINTER << 24, 0]);
        types.extend_from_slice(if is_known { bytes } else { stand_in });
    }
    let (size, strings) = (types.len() as u32, sections.strings);
    let header = [MAGIC_AND_VERSION, 24, 0, size, size, strings.len() as u32];
    Ok([bytemuck::cast_slice(&header), &types[..], strings].concat())
}

struct Sections<'a> {
    types: &'a [u8],
    strings: &'a [u8],
    /// Four bytes for each kind, of which the first two are its [`shape`]. Linux 7.1 added it.
    layout: &'a [u8],
}

impl<'a> Sections<'a> {
    fn parse(btf: &'a [u8]) -> Result<Self> {
        const DAMAGED: &str = "it is damaged";
        let [magic, length] = words(btf).context(DAMAGED)?;
        ensure!(magic & 0xff_ffff == MAGIC_AND_VERSION, DAMAGED);
        let (header, body) = btf.split_at_checked(length as usize).context(DAMAGED)?;
        let section = |index: usize| {
            let [at, size] = words(header.get(8 + 8 * index..)?)?;
            body.get(at as usize..)?.get(..size as usize)
        };
        Ok(Self {
            types: section(0).context(DAMAGED)?,
            strings: section(1).context(DAMAGED)?,
            layout: section(2).unwrap_or_default(),
        })
    }

    /// Each type's bytes in order of id, up to the first whose length nothing tells.
    fn types(&self) -> impl Iterator<Item = &'a [u8]> {
        let mut rest = self.types;
        iter::from_fn(move || {
            let [_, info] = words(rest)?;
            let told = || self.layout.get(4 * kind(info) as usize..)?.first_chunk();
            let [once, each] = shape(kind(info)).or_else(|| told().copied())?;
            let count = (info & 0xff_ffff) as usize;
            rest.split_off(..12 + usize::from(once) + usize::from(each) * count)
        })
    }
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
        let sections = Sections::parse(btf)?;
        let composites = sections.types().zip(1..).filter_map(|(bytes, id)| {
            let [name, info, size] = words(bytes)?;
            let composite = Composite {
                name,
                size,
                has_widths: info >> 31 == 1,
                members: &bytes[12..],
            };
            matches!(kind(info), STRUCT | UNION).then_some((id, composite))
        });
        Ok(Self {
            composites: composites.collect(),
            strings: sections.strings,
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

fn kind(info: u32) -> u32 {
    info >> 24 & 0x7f
}

/// The bytes that follow a type's three words, once and for each member, by the kinds of `linux/btf.h`.
fn shape(kind: u32) -> Option<[u8; 2]> {
    Some(match kind {
        // Also forward declarations, typedefs, qualifiers, functions, floats and type tags.
        POINTER | 7..=12 | 16 | 18 => [0, 0],
        // Integers, variables and declaration tags.
        1 | 14 | 17 => [4, 0],
        // Arrays.
        3 => [12, 0],
        // Enums and prototypes.
        6 | 13 => [0, 8],
        // Also data sections and 64-bit enums.
        STRUCT | UNION | 15 | 19 => [0, 12],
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
    fn types_after_an_unknown_kind_keep_their_ids() {
        #[rustfmt::skip]
        let types = [
            0, 21 << 24 | 2, 0, 7, 7, 7,        // 1: a word, and two members of a word each
            1, STRUCT << 24 | 1, 8, 7, 1, 32,   // 2: struct outer
        ];
        let mut layout = [0; 22];
        layout[21] = 4 | 4 << 8;
        let (strings, size) = (b"\0outer\0field\0", size_of_val(&types) as u32);
        let header = [MAGIC_AND_VERSION, 32, 0, size, size + 88, 13, size, 88];
        let words = [&header[..], &types, &layout].concat();
        let btf = with_known_kinds(&[bytemuck::cast_slice(&words), &strings[..]].concat()).unwrap();

        let types = Types::parse(&btf).unwrap();
        assert_eq!(types.find(&types.composites[&2], "field", 0), Some(32));
        let theirs = aya::Btf::parse(&btf, aya::Endianness::default()).unwrap();
        let id = theirs.id_by_type_name_kind("outer", aya_obj::btf::BtfKind::Struct);
        assert_eq!(id.unwrap(), 2);
    }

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
