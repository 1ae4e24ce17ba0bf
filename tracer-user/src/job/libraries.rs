//! Finds libraries through the job's own mappings, since its paths may mean nothing to us: it can
//! be in a container, and a file can have been deleted or replaced since it was loaded.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

/// In the order of probing: a library comes after those that complete what it shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LibraryKind {
    /// The interpreter, or the program that only starts it.
    Python,
    /// Where exceptions are caught.
    CxxRuntime,
    /// It has its own copy of the boxed dispatch, which may stand in for libtorch's.
    TorchBindings,
    TorchCuda,
    /// NVTX as a shared library, as PyTorch 2.4 has it, or the sidecar's hooks for it.
    Nvtx,
    Torch,
    CudaDriver,
    CudaRuntime,
    Nccl,
}

impl LibraryKind {
    /// Whether a job with this library has anything to record.
    pub fn is_traceable(self) -> bool {
        matches!(self, Self::Torch | Self::CudaDriver | Self::CudaRuntime)
    }

    pub fn of(path: &Path) -> Option<Self> {
        Some(match stem(path) {
            b"libtorch_cpu" => Self::Torch,
            b"libtorch_python" => Self::TorchBindings,
            b"libtorch_cuda" => Self::TorchCuda,
            b"libnvToolsExt" => Self::Nvtx,
            b"libcudart" => Self::CudaRuntime,
            b"libnccl" => Self::Nccl,
            b"libcuda" => Self::CudaDriver,
            b"libstdc++" | b"libc++abi" => Self::CxxRuntime,
            b"python" | b"python3" | b"libpython3" => Self::Python,
            _ => return None,
        })
    }
}

/// Wheels that bundle a library put a hash in its name: `libcudart-9335f6a2.so.12`.
fn stem(path: &Path) -> &[u8] {
    let name = path.file_name().unwrap_or_default().as_bytes();
    name.split(|byte| b".-".contains(byte))
        .next()
        .unwrap_or_default()
}

#[derive(Clone, Debug)]
pub struct Library {
    pub kind: LibraryKind,
    pub file: Mapped,
}

/// A file of which the job has mapped code.
#[derive(Clone, Debug)]
pub struct Mapped {
    /// As the job sees it.
    pub path: PathBuf,
    /// The file's device, as `maps` spells it, and inode.
    pub identity: (String, u64),
    pid: u32,
    addresses: (u64, u64),
}

impl Mapped {
    pub fn stem(&self) -> &[u8] {
        stem(&self.path)
    }

    /// Opens the very file that is mapped.
    pub fn open(&self) -> Result<File> {
        open_mapped(self.pid, self.addresses, &self.path, self.identity.1)
    }
}

/// Opens the file of the mapping at `start..end`, whose path is as the job sees it.
pub fn open_mapped(pid: u32, (start, end): (u64, u64), path: &Path, inode: u64) -> Result<File> {
    let file = open_regular(format!("/proc/{pid}/map_files/{start:x}-{end:x}").as_ref());
    // `map_files` needs CAP_SYS_ADMIN. The path will do if it still leads to the same file.
    let file = file.or_else(|_| {
        let relative = path.strip_prefix("/").unwrap_or(path);
        open_regular(&Path::new(&format!("/proc/{pid}/root")).join(relative))
    })?;
    ensure!(file.metadata()?.ino() == inode, "it has been replaced");
    Ok(file)
}

/// The job decides where the path leads. Opening a pipe would wait, and a device could do anything.
pub fn open_regular(path: &Path) -> Result<File> {
    let pinned = File::options()
        .read(true)
        .custom_flags(libc::O_PATH)
        .open(path)?;
    ensure!(pinned.metadata()?.is_file(), "it is not a regular file");
    // Nor may the job keep us waiting with a lease.
    let mut options = File::options();
    let options = options.read(true).custom_flags(libc::O_NONBLOCK);
    Ok(options.open(format!("/proc/self/fd/{}", pinned.as_raw_fd()))?)
}

/// Parses `/proc/PID/maps` as bytes, since one path that is not UTF-8 must not hide the rest.
pub fn code(pid: u32, maps: &[u8]) -> impl Iterator<Item = Mapped> {
    let lines = maps.split(|&byte| byte == b'\n');
    lines.filter_map(move |line| parse_line(pid, line))
}

pub fn parse(pid: u32, maps: &[u8]) -> Vec<Library> {
    let mut libraries: Vec<Library> = Vec::new();
    let known = |file: Mapped| {
        Some(Library {
            kind: LibraryKind::of(&file.path)?,
            file,
        })
    };
    for library in code(pid, maps).filter_map(known) {
        if libraries
            .iter()
            .all(|it| it.file.identity != library.file.identity)
        {
            libraries.push(library);
        }
    }
    libraries.sort_by_key(|it| it.kind);
    libraries
}

fn parse_line(pid: u32, line: &[u8]) -> Option<Mapped> {
    let (fields, path) = line.split_at(memchr::memchr(b'/', line)?);
    let path = Path::new(OsStr::from_bytes(
        path.strip_suffix(b" (deleted)").unwrap_or(path),
    ));
    let fields: Vec<&str> = str::from_utf8(fields).ok()?.split_whitespace().collect();
    let [addresses, permissions, _, device, inode] = fields[..] else {
        return None;
    };
    let (start, end) = addresses.split_once('-')?;
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let file = Mapped {
        path: path.to_owned(),
        identity: (device.to_owned(), inode.parse().ok()?),
        pid,
        addresses: (hex(start)?, hex(end)?),
    };
    permissions.contains('x').then_some(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_each_library_once_whatever_its_path() {
        let maps = b"1000-2000 r--p 00000000 fe:00 7   /a b/libtorch_cpu.so (deleted)\n\
            2000-3000 r-xp 00001000 fe:00 7   /a b/libtorch_cpu.so (deleted)\n\
            3000-4000 r-xp 00002000 fe:00 7   /a b/libtorch_cpu.so (deleted)\n\
            4000-5000 r-xp 00000000 fe:00 8   /\xff/libcudart-9335f6a2.so.12\n\
            5000-6000 r-xp 00000000 fe:00 9   /lib/libcudadebugger.so.1\n\
            6000-7000 r-xp 00000000 00:00 0   [vdso]\n";
        let found = parse(1, maps);
        let kinds: Vec<_> = found
            .iter()
            .map(|it| (it.kind, it.file.addresses.0))
            .collect();
        assert_eq!(
            kinds,
            [
                (LibraryKind::Torch, 0x2000),
                (LibraryKind::CudaRuntime, 0x4000)
            ]
        );
        assert_eq!(found[0].file.path, Path::new("/a b/libtorch_cpu.so"));
    }
}
