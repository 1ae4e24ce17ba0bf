//! Finds libraries through the job's own mappings, since its paths may mean nothing to us: it can
//! be in a container, and a file can have been deleted or replaced since it was loaded.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use memmap2::MmapOptions;
use procfs::process::{MMapPath, MemoryMap};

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
    TensorFlow,
    Jax,
    CudaDriver,
    CudaRuntime,
    Nccl,
}

impl LibraryKind {
    /// Whether a job with this library has anything to record.
    pub fn is_traceable(self) -> bool {
        self.framework().is_some() || matches!(self, Self::CudaDriver | Self::CudaRuntime)
    }

    /// The name of the framework that this library is the core of.
    pub fn framework(self) -> Option<&'static str> {
        match self {
            Self::Torch => Some("PyTorch"),
            Self::TensorFlow => Some("TensorFlow"),
            Self::Jax => Some("JAX"),
            _ => None,
        }
    }

    pub fn of(path: &Path) -> Option<Self> {
        Some(match stem(path) {
            b"libtorch_cpu" => Self::Torch,
            b"libtorch_python" => Self::TorchBindings,
            b"libtorch_cuda" => Self::TorchCuda,
            b"libtensorflow_cc" | b"_pywrap_tensorflow_internal" => Self::TensorFlow,
            b"libjax_common" | b"xla_extension" => Self::Jax,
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

/// A file that the job has mapped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapped {
    /// As the job sees it.
    pub path: PathBuf,
    pub identity: Identity,
    pid: u32,
    addresses: (u64, u64),
}

/// A file's device and inode, as `maps` shows them. On btrfs, and on overlayfs before Linux 6.8,
/// `stat` shows others.
pub type Identity = ((i32, i32), u64);

impl Mapped {
    /// `None` if the mapping is of no file.
    pub fn of(pid: u32, map: &MemoryMap) -> Option<Self> {
        let MMapPath::Path(path) = &map.pathname else {
            return None;
        };
        Some(Self {
            path: path.clone(),
            identity: (map.dev, map.inode),
            pid,
            addresses: map.address,
        })
    }

    pub fn stem(&self) -> &[u8] {
        stem(&self.path)
    }

    /// Opens the very file that is mapped.
    pub fn open(&self) -> Result<File> {
        let (pid, (start, end)) = (self.pid, self.addresses);
        let file = open_regular(format!("/proc/{pid}/map_files/{start:x}-{end:x}").as_ref());
        // `map_files` needs CAP_SYS_ADMIN. The path will do if it still leads to the same file.
        let file = file.or_else(|_| {
            let relative = self.path.strip_prefix("/").unwrap_or(&self.path);
            open_regular(&Path::new(&format!("/proc/{pid}/root")).join(relative))
        })?;
        ensure!(identity_of(&file)? == self.identity, "it has been replaced");
        Ok(file)
    }
}

/// Maps a page of the file, which is never touched, to see what `maps` calls it.
fn identity_of(file: &File) -> Result<Identity> {
    // SAFETY: the memory is not read, so it does not matter what happens to the file.
    let page = unsafe { MmapOptions::new().len(1).map_copy_read_only(file)? };
    let (maps, address) = (fs::read("/proc/self/maps")?, page.as_ptr() as u64);
    let ours = files(0, &maps).find(|(it, _)| (it.addresses.0..it.addresses.1).contains(&address));
    Ok(ours.context("it cannot be mapped")?.0.identity)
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

pub fn code(pid: u32, maps: &[u8]) -> impl Iterator<Item = Mapped> {
    files(pid, maps).filter_map(|(file, is_code)| is_code.then_some(file))
}

/// Parses `/proc/PID/maps` as bytes, since one path that is not UTF-8 must not hide the rest.
fn files(pid: u32, maps: &[u8]) -> impl Iterator<Item = (Mapped, bool)> {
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

fn parse_line(pid: u32, line: &[u8]) -> Option<(Mapped, bool)> {
    let (fields, path) = line.split_at(memchr::memchr(b'/', line)?);
    let path = Path::new(OsStr::from_bytes(
        path.strip_suffix(b" (deleted)").unwrap_or(path),
    ));
    let fields: Vec<&str> = str::from_utf8(fields).ok()?.split_whitespace().collect();
    let [addresses, permissions, _, device, inode] = fields[..] else {
        return None;
    };
    let (start, end) = addresses.split_once('-')?;
    let (major, minor) = device.split_once(':')?;
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let device = (hex(major)? as i32, hex(minor)? as i32);
    let file = Mapped {
        path: path.to_owned(),
        identity: (device, inode.parse().ok()?),
        pid,
        addresses: (hex(start)?, hex(end)?),
    };
    Some((file, permissions.contains('x')))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_serves_only_while_it_leads_to_the_mapped_file() {
        let folder = tempfile::tempdir().unwrap();
        let [path, other] = ["library", "other"].map(|it| folder.path().join(it));
        fs::write(&path, "old").unwrap();
        fs::write(&other, "new").unwrap();
        let old = File::open(&path).unwrap();
        let mapped = Mapped {
            path: path.clone(),
            identity: identity_of(&old).unwrap(),
            pid: std::process::id(),
            addresses: (0, 0),
        };
        assert!(mapped.open().is_ok());
        fs::rename(other, path).unwrap();
        assert!(mapped.open().unwrap_err().to_string().contains("replaced"));
    }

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
