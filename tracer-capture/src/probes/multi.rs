//! `uprobe_multi` links, which aya 0.14 lacks. An aya that has them makes this file unnecessary.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use anyhow::{Context, Result};
use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_type};
use tracer_common::probe::Cookie;

use super::program::Point;

const ATTACH_TYPE: u32 = bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32;

pub struct MultiProgram(OwnedFd);

impl MultiProgram {
    /// Loads a program of `object` against maps that aya has made already.
    pub fn load(object: &[u8], name: &str, map_fds: &[(String, RawFd)]) -> Result<Self> {
        let mut object = aya_obj::Object::parse(object)?;
        let maps = std::mem::take(&mut object.maps);
        let maps = map_fds
            .iter()
            .filter_map(|(name, fd)| Some((&**name, *fd, maps.get(name)?)));
        let text = object
            .functions
            .keys()
            .map(|&(section, _)| section)
            .collect();
        object.relocate_maps(maps, &text)?;
        object.relocate_calls(&text)?;
        let program = object
            .programs
            .get(name)
            .context("the program is missing")?;
        let instructions = &object.functions[&program.function_key()].instructions;

        let mut attributes = zeroed_attributes();
        attributes.__bindgen_anon_3.prog_type = bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32;
        attributes.__bindgen_anon_3.expected_attach_type = ATTACH_TYPE;
        attributes.__bindgen_anon_3.insns = instructions.as_ptr() as u64;
        attributes.__bindgen_anon_3.insn_cnt = instructions.len() as u32;
        attributes.__bindgen_anon_3.license = object.license.as_ptr() as u64;
        Ok(Self(bpf(bpf_cmd::BPF_PROG_LOAD, &attributes)?))
    }

    /// Whether this kernel has these links, and applies their pid to every thread.
    ///
    /// Linux 6.6 to 6.9 first matched one thread only, which would lose the backward pass. The
    /// commit that fixed it, 46ba0e49b642, also began to reject a negative pid before the path.
    pub fn is_usable(&self) -> bool {
        let nowhere = [Point {
            file_offset: 0,
            semaphore: 0,
            cookie: Cookie(0),
        }];
        let error = |pid| self.attach("/", &nowhere, pid).err()?.raw_os_error();
        error(0) == Some(libc::EBADF) && error(u32::MAX) == Some(libc::EINVAL)
    }

    /// Closing the result removes the probes.
    pub fn attach(&self, path: &str, sites: &[Point], pid: u32) -> io::Result<OwnedFd> {
        let column = |field: fn(&Point) -> u64| sites.iter().map(field).collect::<Vec<_>>();
        let (offsets, cookies) = (column(|it| it.file_offset), column(|it| it.cookie.0));
        let semaphores = column(|it| it.semaphore);
        let path = CString::new(path)?;
        let mut attributes = zeroed_attributes();
        attributes.link_create.__bindgen_anon_1.prog_fd = self.0.as_raw_fd() as u32;
        attributes.link_create.attach_type = ATTACH_TYPE;
        // SAFETY: all zeroes are a valid value of every member of the union.
        let link = unsafe { &mut attributes.link_create.__bindgen_anon_3.uprobe_multi };
        link.path = path.as_ptr() as u64;
        link.offsets = offsets.as_ptr() as u64;
        link.ref_ctr_offsets = semaphores.as_ptr() as u64;
        link.cookies = cookies.as_ptr() as u64;
        link.cnt = offsets.len() as u32;
        link.pid = pid;
        bpf(bpf_cmd::BPF_LINK_CREATE, &attributes)
    }
}

fn zeroed_attributes() -> bpf_attr {
    // SAFETY: the union holds only integers.
    unsafe { std::mem::zeroed() }
}

/// For the commands that return a descriptor.
fn bpf(command: bpf_cmd, attributes: &bpf_attr) -> io::Result<OwnedFd> {
    let size = size_of::<bpf_attr>();
    // SAFETY: these commands only read the attributes and what they point to, and check both.
    let fd = unsafe { libc::syscall(libc::SYS_bpf, command as u32, attributes, size) };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the kernel has just given us this descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}
