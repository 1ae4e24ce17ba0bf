//! What the scheduler programs and the collector share.

use bytemuck::{Pod, Zeroable};

/// About a second of a job that switches 100,000 times in it.
pub const RING_BYTES: u32 = 8 << 20;
pub const MAX_PROCESSES: u32 = 16 << 10;
/// A shorter call on a file was served from memory, and is not reported.
pub const LEAST_FILE_CALL_NS: u64 = 20_000;

/// The one entry of the `THREADS_SETTINGS` map.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Settings {
    /// Identifies the job's pid namespace, in which all ids are given.
    pub namespace_inode: u64,
    /// A wait on a futex between these two addresses is a wait for the GIL.
    pub gil_start: u64,
    pub gil_end: u64,
    pub kernel: KernelLayout,
}

/// Where the running kernel keeps each field, named as `structure_field`, in bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct KernelLayout {
    pub task_state: u64,
    pub task_flags: u64,
    pub task_exit_code: u64,
    pub task_pid: u64,
    pub task_tgid: u64,
    pub task_group_leader: u64,
    pub task_thread_pid: u64,
    pub task_files: u64,
    /// In bits.
    pub task_in_iowait: u64,
    pub pid_level: u64,
    pub pid_numbers: u64,
    pub upid_ns: u64,
    pub upid_size: u64,
    pub namespace_inum: u64,
    pub files_fdt: u64,
    pub fdtable_fd: u64,
    pub file_inode: u64,
    pub inode_mode: u64,
}

/// Every record in the ring.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Record {
    /// `CLOCK_MONOTONIC`.
    pub time_ns: u64,
    /// When a call on a file began.
    pub since_ns: u64,
    pub pid: u32,
    pub tid: u32,
    /// How many records had been dropped by then. A change marks a gap in the stream.
    pub dropped: u32,
    /// One of the constants below.
    pub kind: u16,
    /// The number of a call on a file or, as a thread exits, its wait status.
    pub call: u16,
    /// The thread's name, when it leaves a core.
    pub name: [u8; 16],
}

impl Record {
    /// It takes a core from another thread.
    pub const RUNS: u16 = 0;
    pub const RUNS_ON_IDLE_CORE: u16 = 1;
    pub const PREEMPTED: u16 = 2;
    pub const SLEEPS: u16 = 3;
    pub const AWAITS_IO: u16 = 4;
    pub const AWAITS_GIL: u16 = 5;
    /// It has been woken, or made.
    pub const READY: u16 = 6;
    pub const EXITS: u16 = 7;
    pub const USED_FILE: u16 = 8;
}

/// How a system call names the file that it works on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Subject {
    FirstArgument,
    Result,
    /// By a path, or not at all.
    Implied,
}

macro_rules! file_calls {
    ($($number:literal $name:ident $subject:ident,)*) => {
        /// `None` unless this x86-64 system call may work on a file.
        #[inline(always)]
        pub const fn subject_of(call: u64) -> Option<Subject> {
            match call {
                $($number => Some(Subject::$subject),)*
                _ => None,
            }
        }

        pub const fn name_of(call: u16) -> Option<&'static str> {
            match call {
                $($number => Some(stringify!($name)),)*
                _ => None,
            }
        }
    };
}

file_calls! {
    0 read FirstArgument,
    1 write FirstArgument,
    2 open Result,
    3 close FirstArgument,
    17 pread FirstArgument,
    18 pwrite FirstArgument,
    19 readv FirstArgument,
    20 writev FirstArgument,
    26 msync Implied,
    40 sendfile FirstArgument,
    74 fsync FirstArgument,
    75 fdatasync FirstArgument,
    77 ftruncate FirstArgument,
    82 rename Implied,
    87 unlink Implied,
    162 sync Implied,
    257 openat Result,
    263 unlinkat Implied,
    264 renameat Implied,
    277 sync_file_range FirstArgument,
    285 fallocate FirstArgument,
    295 preadv FirstArgument,
    296 pwritev FirstArgument,
    306 syncfs Implied,
    316 renameat2 Implied,
    326 copy_file_range FirstArgument,
    327 preadv2 FirstArgument,
    328 pwritev2 FirstArgument,
}
