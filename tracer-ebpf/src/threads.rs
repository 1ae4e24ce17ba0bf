//! The scheduler and system-call programs. They run for every task on the machine, so each first
//! finds out, as cheaply as it can, that a task is none of the job's.

use aya_ebpf::bindings::{BPF_RB_NO_WAKEUP, pt_regs};
use aya_ebpf::helpers::{
    bpf_get_current_comm, bpf_get_current_pid_tgid, bpf_probe_read_kernel, generated as helpers,
};
use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::{Array, HashMap, LruHashMap, RingBuf};
use aya_ebpf::programs::BtfTracePointContext;
use tracer_common::threads::{
    KernelLayout, LEAST_FILE_CALL_NS, MAX_PROCESSES, RING_BYTES, Record, Settings, Subject,
    subject_of,
};

use crate::kernel::{ROOT_PID_NAMESPACE, count};

#[map]
static THREADS_SETTINGS: Array<Settings> = Array::with_max_entries(1, 0);

/// The job and its descendants. The collector enters those that exist already.
#[map]
static THREADS_PROCESSES: HashMap<u32, u8> = HashMap::with_max_entries(MAX_PROCESSES, 0);

#[map]
static THREADS_RECORDS: RingBuf = RingBuf::with_byte_size(RING_BYTES, 0);

/// Records and processes that there was no room for.
#[map]
static THREADS_DROPPED: Array<u64> = Array::with_max_entries(1, 0);

/// When each thread's running call on a file began.
#[map]
static THREADS_CALLS: LruHashMap<u64, u64> = LruHashMap::with_max_entries(4096, 0);

const PF_EXITING: u32 = 4;
const SYS_FUTEX: u64 = 202;
const S_IFMT: u16 = 0o170_000;
const S_IFREG: u16 = 0o100_000;

/// The address of a `task_struct`.
#[derive(Clone, Copy)]
struct Task(u64);

#[btf_tracepoint(function = "sched_switch")]
pub fn threads_sched_switch(context: BtfTracePointContext) -> u32 {
    let Some(settings) = THREADS_SETTINGS.get(0) else {
        return 0;
    };
    let (previous, next) = (Task(context.arg(1)), Task(context.arg(2)));
    if let Some(mut record) = previous.living_record(settings) {
        record.kind = reason_to_leave(previous, context.arg::<u64>(0) != 0, settings);
        record.name = bpf_get_current_comm().unwrap_or_default();
        emit(record);
    }
    if let Some(mut record) = next.living_record(settings) {
        let was_idle = bpf_get_current_pid_tgid() == 0;
        record.kind = if was_idle {
            Record::RUNS_ON_IDLE_CORE
        } else {
            Record::RUNS
        };
        emit(record);
    }
    0
}

#[btf_tracepoint(function = "sched_wakeup")]
pub fn threads_sched_wakeup(context: BtfTracePointContext) -> u32 {
    let settings = THREADS_SETTINGS.get(0);
    if let Some(record) = settings.and_then(|it| Task(context.arg(0)).living_record(it)) {
        let kind = Record::READY;
        emit(Record { kind, ..record });
    }
    0
}

#[btf_tracepoint(function = "sched_process_fork")]
pub fn threads_sched_process_fork(context: BtfTracePointContext) -> u32 {
    adopt(Task(context.arg(0)), Task(context.arg(1)));
    0
}

#[btf_tracepoint(function = "sched_process_exit")]
pub fn threads_sched_process_exit(context: BtfTracePointContext) -> u32 {
    let task = Task(context.arg(0));
    if let Some(settings) = THREADS_SETTINGS.get(0)
        && let Some(mut record) = task.record(settings)
    {
        record.kind = Record::EXITS;
        record.call = read(task.field(settings.kernel.task_exit_code));
        record.name = bpf_get_current_comm().unwrap_or_default();
        emit(record);
        // Or a stranger that is given this pid would pass for one of the job's.
        if record.pid == record.tid {
            let _ = THREADS_PROCESSES.remove(record.pid);
        }
    }
    0
}

#[btf_tracepoint(function = "sys_enter")]
pub fn threads_sys_enter(context: BtfTracePointContext) -> u32 {
    begin_call(context.arg(0), context.arg(1));
    0
}

#[btf_tracepoint(function = "sys_exit")]
pub fn threads_sys_exit(context: BtfTracePointContext) -> u32 {
    end_call(context.arg(0), context.arg(1));
    0
}

#[inline(always)]
fn reason_to_leave(task: Task, is_preempted: bool, settings: &Settings) -> u16 {
    let kernel = &settings.kernel;
    if is_preempted || read::<u32>(task.field(kernel.task_state)) == 0 {
        return Record::PREEMPTED;
    }
    let in_iowait =
        read::<u8>(task.field(kernel.task_in_iowait / 8)) >> (kernel.task_in_iowait % 8);
    if in_iowait & 1 != 0 {
        return Record::AWAITS_IO;
    }
    // SAFETY: the task is the current one, whose saved registers the helper finds.
    let registers = unsafe {
        &*(helpers::bpf_task_pt_regs(helpers::bpf_get_current_task_btf()) as *const pt_regs)
    };
    let futex = registers.rdi;
    if registers.orig_rax == SYS_FUTEX && (settings.gil_start..settings.gil_end).contains(&futex) {
        Record::AWAITS_GIL
    } else {
        Record::SLEEPS
    }
}

#[inline(always)]
fn adopt(parent: Task, child: Task) -> Option<()> {
    let settings = THREADS_SETTINGS.get(0)?;
    parent.record(settings)?;
    let pid = child.pid(settings);
    if THREADS_PROCESSES.insert(pid, 0, 0).is_err() {
        count(&THREADS_DROPPED);
    }
    let kind = Record::READY;
    emit(Record {
        kind,
        ..child.record(settings)?
    });
    Some(())
}

#[inline(always)]
fn begin_call(registers: *const pt_regs, call: u64) -> Option<()> {
    let subject = subject_of(call)?;
    let (task, settings) = (Task::current(), THREADS_SETTINGS.get(0)?);
    task.record(settings)?;
    // SAFETY: the tracepoint passes the caller's registers.
    let descriptor = unsafe { (*registers).rdi };
    if subject == Subject::FirstArgument && !task.has_file(descriptor, &settings.kernel) {
        return None;
    }
    THREADS_CALLS.insert(task.0, now(), 0).ok()
}

#[inline(always)]
fn end_call(registers: *const pt_regs, result: u64) -> Option<()> {
    // SAFETY: the tracepoint passes the caller's registers.
    let call = unsafe { (*registers).orig_rax };
    let subject = subject_of(call)?;
    let task = Task::current();
    // SAFETY: only this thread writes its entry.
    let since_ns = *unsafe { THREADS_CALLS.get(task.0) }?;
    let _ = THREADS_CALLS.remove(task.0);
    let settings = THREADS_SETTINGS.get(0)?;
    if now() - since_ns < LEAST_FILE_CALL_NS
        || subject == Subject::Result && !task.has_file(result, &settings.kernel)
    {
        return None;
    }
    emit(Record {
        kind: Record::USED_FILE,
        call: call as u16,
        since_ns,
        ..task.record(settings)?
    });
    Some(())
}

impl Task {
    #[inline(always)]
    fn current() -> Self {
        // SAFETY: the helper has no arguments.
        Self(unsafe { helpers::bpf_get_current_task() })
    }

    /// The verifier lets only a bounded number be added to a tracepoint's argument.
    #[inline(always)]
    fn field(self, offset: u64) -> u64 {
        self.0 + (offset & 0xffff)
    }

    /// A record with its ids, if it is one of the job's.
    #[inline(always)]
    fn record(self, settings: &Settings) -> Option<Record> {
        let pid = self.pid(settings);
        THREADS_PROCESSES.get_ptr(pid)?;
        let tid = match settings.namespace_inode {
            ROOT_PID_NAMESPACE => read(self.field(settings.kernel.task_pid)),
            _ => self.id_in_namespace(settings),
        };
        Some(Record {
            pid,
            tid,
            ..Record::default()
        })
    }

    /// A thread runs on for a little after it has said that it exits.
    #[inline(always)]
    fn living_record(self, settings: &Settings) -> Option<Record> {
        let record = self.record(settings)?;
        (read::<u32>(self.field(settings.kernel.task_flags)) & PF_EXITING == 0).then_some(record)
    }

    #[inline(always)]
    fn pid(self, settings: &Settings) -> u32 {
        let kernel = &settings.kernel;
        match settings.namespace_inode {
            ROOT_PID_NAMESPACE => read(self.field(kernel.task_tgid)),
            _ => Self(read(self.field(kernel.task_group_leader))).id_in_namespace(settings),
        }
    }

    /// An id that no task has, unless its own namespace is the job's.
    #[inline(always)]
    fn id_in_namespace(self, settings: &Settings) -> u32 {
        let kernel = &settings.kernel;
        let ids = read::<u64>(self.field(kernel.task_thread_pid));
        let level = u64::from(read::<u32>(ids + kernel.pid_level));
        let innermost = ids + kernel.pid_numbers + level * kernel.upid_size;
        let namespace = read::<u64>(innermost + kernel.upid_ns);
        if u64::from(read::<u32>(namespace + kernel.namespace_inum)) == settings.namespace_inode {
            read(innermost)
        } else {
            u32::MAX
        }
    }

    /// Whether the descriptor is that of a regular file.
    #[inline(always)]
    fn has_file(self, descriptor: u64, kernel: &KernelLayout) -> bool {
        let table = read::<u64>(read::<u64>(self.field(kernel.task_files)) + kernel.files_fdt);
        // The table starts with its length.
        if descriptor as u32 >= read::<u32>(table) {
            return false;
        }
        let files = read::<u64>(table + kernel.fdtable_fd);
        let file = read::<u64>(files + 8 * u64::from(descriptor as u32));
        read::<u16>(read::<u64>(file + kernel.file_inode) + kernel.inode_mode) & S_IFMT == S_IFREG
    }
}

/// For integers. Zero if the address is bad.
#[inline(always)]
fn read<T: Default>(address: u64) -> T {
    // SAFETY: the helper checks the address, and any bits are an integer.
    unsafe { bpf_probe_read_kernel(address as *const T) }.unwrap_or_default()
}

#[inline(always)]
fn now() -> u64 {
    // SAFETY: the helper has no arguments.
    unsafe { helpers::bpf_ktime_get_ns() }
}

#[inline(always)]
fn emit(record: Record) {
    let Some(mut slot) = THREADS_RECORDS.reserve::<Record>(0) else {
        return count(&THREADS_DROPPED);
    };
    slot.write(Record {
        time_ns: now(),
        dropped: THREADS_DROPPED.get(0).map_or(0, |&it| it as u32),
        ..record
    });
    slot.submit(BPF_RB_NO_WAKEUP.into());
}
