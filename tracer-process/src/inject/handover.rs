//! Gives the library to the new thread, through memfds that the thread has made. Those need no
//! path, socket or right that the job's namespaces or user could lack.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};

use super::REMEDY;
use super::trampoline::{
    GUEST_PATIENCE, Glibc, LIBRARY_TAG, MESSAGE_BYTES, Nonce, Orders, SHARED_TAG,
};
use crate::job::memory::Memory;
use crate::payload::Payload;

/// A thread in the job that waits for a library, and ends by itself if none comes.
pub struct Guest {
    /// An empty memfd that the job holds too. Its first page is the injector's.
    pub shared: File,
    library: File,
    /// The job's number for `library`.
    library_fd: String,
    glibc: Glibc,
    memory: Memory,
}

impl Guest {
    pub(super) fn meet(pid: u32, memory: Memory, nonce: Nonce, glibc: Glibc) -> Result<Self> {
        let start = Instant::now();
        while start.elapsed() < GUEST_PATIENCE / 2 {
            let find = |tag| {
                find_memfd(pid, &nonce.memfd_name(tag))
                    .with_context(|| format!("process {pid} has exited"))
            };
            if let Some((library, library_fd)) = find(LIBRARY_TAG)?
                && let Some((shared, _)) = find(SHARED_TAG)?
            {
                return Ok(Self {
                    shared,
                    library,
                    library_fd,
                    glibc,
                    memory,
                });
            }
            check_alive(&memory, glibc)?;
            thread::sleep(Duration::from_millis(1) + start.elapsed() / 8);
        }
        bail!(
            "process {pid} did not start a thread for the sidecar; it may be at its \
             limit of threads or open files"
        )
    }

    /// Returns at once. The thread calls the entry function, or else reports a [`Self::failure`].
    pub fn load(&self, library: &Payload) -> Result<()> {
        let orders = Orders {
            no_message: 0,
            dlopen: self.glibc.dlopen,
            dlsym: self.glibc.dlsym,
            dlerror: self.glibc.dlerror,
            soname: c_string(library.soname.as_bytes()),
            path: c_string(library.path(&self.library_fd).as_bytes()),
            entry: c_string(library.entry.to_bytes()),
        };
        let send = || -> Result<()> {
            self.shared.write_all_at(bytemuck::bytes_of(&orders), 0)?;
            self.library.write_all_at(library.image, 0)?;
            let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW;
            fcntl(&self.library, FcntlArg::F_ADD_SEALS(seals))?;
            Ok(())
        };
        send().context("cannot pass the sidecar to the job")
    }

    /// An error if the job is gone, or its loader has refused the library.
    pub fn failure(&self) -> Result<()> {
        check_alive(&self.memory, self.glibc)?;
        let mut bytes = [0; MESSAGE_BYTES];
        self.shared.read_exact_at(&mut bytes, 0)?;
        let message = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
        if !message.is_empty() {
            let message = String::from_utf8_lossy(message).replace(char::is_control, " ");
            bail!(
                "the job could not load the sidecar ({message}); it needs /proc, libgcc_s and \
                 glibc 2.28 or later where it runs; {REMEDY}"
            );
        }
        Ok(())
    }
}

fn check_alive(memory: &Memory, glibc: Glibc) -> Result<()> {
    let byte = memory.read::<u8>(glibc.dlopen);
    byte.map(drop)
        .context("the job exited or replaced itself before the sidecar was loaded")
}

/// The empty memfd of that name, and its number in the process.
fn find_memfd(pid: u32, name: &str) -> std::io::Result<Option<(File, String)>> {
    let target = format!("/memfd:{name} (deleted)");
    let is_it = |link: &Path| fs::read_link(link).is_ok_and(|to| to.as_os_str() == &*target);
    let open = |link: &Path| {
        // The job could swap the descriptor at any moment, so it is pinned and then checked.
        let pinned = File::options()
            .read(true)
            .custom_flags(libc::O_PATH)
            .open(link)
            .ok()?;
        let link = format!("/proc/self/fd/{}", pinned.as_raw_fd());
        let status = pinned.metadata().ok()?;
        if !(is_it(link.as_ref()) && status.is_file() && status.nlink() == 0 && status.len() == 0) {
            return None;
        }
        let file = File::options().read(true).write(true).open(link).ok()?;
        // Only files that live in memory have seals.
        fcntl(&file, FcntlArg::F_GET_SEALS).is_ok().then_some(file)
    };
    let mut entries = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten();
    Ok(entries.find_map(|entry| {
        let file = is_it(&entry.path()).then(|| open(&entry.path()))??;
        Some((file, entry.file_name().into_string().ok()?))
    }))
}

fn c_string<const N: usize>(text: &[u8]) -> [u8; N] {
    let mut bytes = [0; N];
    bytes[..N - 1][..text.len()].copy_from_slice(text);
    bytes
}
