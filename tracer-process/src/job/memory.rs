//! Another process's memory.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use anyhow::{Result, anyhow};
use bytemuck::Pod;

use super::Job;

/// One address space. After an `exec` or an exit every access fails, so it also guards against a
/// process id that has come to mean something else.
pub struct Memory(File);

impl Memory {
    /// Needs an invitation, or the same rights as ptrace.
    pub fn open(job: &Job) -> Result<Self> {
        let (pid, invitation) = (job.pid(), job.invitation.as_ref());
        let file = invitation.map_or_else(|| job.file("mem"), |it| it.memory.try_clone());
        file.map(Self).map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => {
                let yama = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
                anyhow!(
                    "cannot attach to process {pid}: {}",
                    refusal(&yama.unwrap_or_default())
                )
            }
            _ if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => {
                anyhow!("there is no running process {pid}; check the pid")
            }
            _ => anyhow!("cannot open the memory of process {pid}: {error}"),
        })
    }

    pub fn read<T: Pod>(&self, address: u64) -> Option<T> {
        let mut value = T::zeroed();
        self.0
            .read_exact_at(bytemuck::bytes_of_mut(&mut value), address)
            .ok()?;
        Some(value)
    }

    pub fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.0.read_exact_at(&mut bytes, address).ok()?;
        Some(bytes)
    }

    /// A C string, cut at 128 bytes.
    pub fn name(&self, address: u64) -> Option<String> {
        let mut bytes = [0; 128];
        self.0.read_at(&mut bytes, address).ok()?;
        let name = bytes.split(|&byte| byte == 0).next()?;
        Some(String::from_utf8_lossy(name).into_owned())
    }
}

/// Any file can stand for an address space, in which an address is an offset.
impl From<File> for Memory {
    fn from(file: File) -> Self {
        Self(file)
    }
}

fn refusal(ptrace_scope: &str) -> &'static str {
    match ptrace_scope.trim() {
        "3" => {
            "Yama forbids ptrace until the next boot (kernel.yama.ptrace_scope is 3); start the \
             job with `systrace -- COMMAND`, or pass --no-inject"
        }
        "1" | "2" => {
            "Yama restricts ptrace (kernel.yama.ptrace_scope); run systrace with sudo or \
             CAP_SYS_PTRACE"
        }
        _ => {
            "permission denied; run systrace with sudo, or with CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH"
        }
    }
}
