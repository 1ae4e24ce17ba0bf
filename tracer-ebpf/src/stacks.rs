//! The sampler. It runs in the timer's interrupt, on the thread that it samples, so it sees that
//! thread's frames at rest without stopping the job. The collector gives them their names.

use core::mem::size_of;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_NO_WAKEUP, bpf_pidns_info, pt_regs};
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::macros::{map, perf_event};
use aya_ebpf::maps::{Array, LruHashMap, PerCpuArray, RingBuf};
use aya_ebpf::programs::PerfEventContext;
use tracer_common::stacks::{
    Header, MAX_PYTHON_FRAMES, MAX_STACK_BYTES, PAGE, PythonFrame, PythonLayout, RING_BYTES,
    Settings, fingerprint,
};

use crate::kernel::{count, word_at};

#[map]
static STACKS_SETTINGS: Array<Settings> = Array::with_max_entries(1, 0);

/// By pid, the `first_state` of each descendant that has its own. A fork has that of the job.
#[map]
static STACKS_CHILDREN: LruHashMap<u32, u64> = LruHashMap::with_max_entries(1024, 0);

#[map]
static STACKS_RECORDS: RingBuf = RingBuf::with_byte_size(RING_BYTES, 0);

#[map]
static STACKS_DROPPED: Array<u64> = Array::with_max_entries(1, 0);

#[map]
static STACKS_DRAFT: PerCpuArray<Draft> = PerCpuArray::with_max_entries(1, 0);

/// The longest record. In a shorter one, the stack starts where the frames end.
#[repr(C)]
struct Draft {
    header: Header,
    frames: [PythonFrame; MAX_PYTHON_FRAMES],
    stack: [u8; MAX_STACK_BYTES],
}

const MAX_THREAD_STATES: usize = 512;

#[perf_event]
pub fn stacks_sample(context: PerfEventContext) -> u32 {
    // SAFETY: the helpers find the registers with which the current task last left its own code.
    let registers = unsafe {
        &*(helpers::bpf_task_pt_regs(helpers::bpf_get_current_task_btf()) as *const pt_regs)
    };
    sample(&context, [registers.rip, registers.rsp, registers.rbp]);
    0
}

/// For a kernel without BTF, where a thread in a system call shows no native frames.
#[perf_event]
pub fn stacks_sample_without_btf(context: PerfEventContext) -> u32 {
    let registers = interrupted(&context);
    let own = [registers.rip, registers.rsp, registers.rbp];
    sample(&context, if is_in_kernel(registers) { [0; 3] } else { own });
    0
}

#[inline(always)]
fn interrupted(context: &PerfEventContext) -> &pt_regs {
    // SAFETY: the context starts with the registers.
    unsafe { &*context.as_ptr().cast() }
}

#[inline(always)]
fn is_in_kernel(registers: &pt_regs) -> bool {
    (registers.rip as i64) < 0
}

#[inline(always)]
fn sample(context: &PerfEventContext, registers: [u64; 3]) -> Option<()> {
    let [instruction_pointer, stack_pointer, frame_pointer] = registers;
    let settings = STACKS_SETTINGS.get(0)?;
    let bpf_pidns_info { pid: tid, tgid } = ids(settings)?;
    // SAFETY: the value is this core's own, and the program does not interrupt itself.
    let draft = unsafe { &mut *STACKS_DRAFT.get_ptr_mut(0)? };
    draft.header = Header {
        // SAFETY: the helper has no arguments.
        time_ns: unsafe { helpers::bpf_ktime_get_ns() },
        instruction_pointer,
        stack_pointer,
        frame_pointer,
        pid: tgid.into(),
        tid,
        python_frames: 0,
        is_in_kernel: is_in_kernel(interrupted(context)).into(),
        is_cut: 0,
    };
    // SAFETY: the value is a plain number, which is copied at once.
    let own = unsafe { STACKS_CHILDREN.get(tgid) }.copied();
    let first_state = own.unwrap_or(settings.python.first_state);
    if let Some(frame) = innermost_frame(&settings.python, first_state, tid) {
        walk(&settings.python, frame, draft);
    }

    // SAFETY: the pointer comes from a reference. The verifier forgets what a map holds, so
    // reading the count back lets it check what follows once, and not once for each count.
    let frames = usize::from(unsafe { (&raw const draft.header.python_frames).read_volatile() });
    if frames > MAX_PYTHON_FRAMES {
        return None;
    }
    let start = size_of::<Header>() + frames * size_of::<PythonFrame>();
    let record = (&raw mut *draft).cast::<u8>();
    // When the collector falls behind, samples lose their native callers before any is dropped.
    let has_room = STACKS_RECORDS.query(BPF_RB_AVAIL_DATA.into()) < u64::from(RING_BYTES / 2);
    // SAFETY: the draft has room for the most frames and the largest stack together.
    unsafe {
        let copied = match has_room {
            true => copy_stack(stack_pointer, record.add(start)),
            false => 0,
        };
        let (ring, size) = (
            (&raw const STACKS_RECORDS).cast_mut(),
            start as u64 + copied,
        );
        let flags = BPF_RB_NO_WAKEUP.into();
        if helpers::bpf_ringbuf_output(ring.cast(), record.cast(), size, flags) != 0 {
            count(&STACKS_DROPPED);
        }
    }
    Some(())
}

#[inline(always)]
fn ids(settings: &Settings) -> Option<bpf_pidns_info> {
    let mut ids = bpf_pidns_info { pid: 0, tgid: 0 };
    // SAFETY: the size is that of `ids`.
    let failed = unsafe {
        helpers::bpf_get_ns_current_pid_tgid(
            settings.namespace_device,
            settings.namespace_inode,
            &raw mut ids,
            size_of::<bpf_pidns_info>() as u32,
        )
    };
    (failed == 0).then_some(ids)
}

#[inline(always)]
fn innermost_frame(python: &PythonLayout, first_state: u64, tid: u32) -> Option<u64> {
    let mut state = word_at(first_state);
    for _ in 0..MAX_THREAD_STATES {
        if state == 0 {
            break;
        }
        if word_at(word_at(state + python.state_thread) + PythonLayout::PTHREAD_TID) as u32 == tid {
            let frame = word_at(state + python.state_frame);
            return Some(match python.cframe_frame {
                PythonLayout::NONE => frame,
                within => word_at(frame + within),
            });
        }
        state = word_at(state + python.state_next);
    }
    None
}

/// A frame of the interpreter's own is sent without its code.
#[inline(always)]
fn walk(python: &PythonLayout, mut frame: u64, draft: &mut Draft) {
    for (depth, slot) in draft.frames.iter_mut().enumerate() {
        if frame == 0 {
            return;
        }
        let is_internal = python.frame_owner != PythonLayout::NONE
            && word_or_zero(frame + python.frame_owner) as u8 >= PythonLayout::FIRST_INTERNAL_OWNER;
        let code = word_or_zero(frame + python.frame_code) & PythonLayout::ADDRESS_BITS;
        let first = word_or_zero(frame + python.frame_locals) & PythonLayout::ADDRESS_BITS;
        *slot = PythonFrame {
            code: if is_internal { 0 } else { code },
            first,
            first_type: word_or_zero(first + PythonLayout::OBJECT_TYPE),
            instruction: word_or_zero(frame + python.frame_instruction) as u32,
            fingerprint: fingerprint(
                word_or_zero(code + python.code_name),
                word_or_zero(code + python.code_lines),
            ),
        };
        draft.header.python_frames = depth as u16 + 1;
        if code == 0 && !is_internal {
            break;
        }
        frame = word_or_zero(frame + python.frame_previous);
    }
    draft.header.is_cut = (frame != 0).into();
}

/// As [`word_at`], without a branch for the verifier to follow: a failed read leaves zeroes.
#[inline(always)]
fn word_or_zero(address: u64) -> u64 {
    let mut word = 0_u64;
    // SAFETY: the size is that of `word`, and the helper checks the address.
    unsafe { helpers::bpf_probe_read_user((&raw mut word).cast(), 8, address as *const _) };
    word
}

/// Copies from the start of the stack pointer's page, up to the first page that cannot be read.
///
/// # Safety
/// `to` must have room for [`MAX_STACK_BYTES`].
#[inline(always)]
unsafe fn copy_stack(stack_pointer: u64, to: *mut u8) -> u64 {
    let (first_page, mut copied) = (stack_pointer & !(PAGE - 1), 0);
    while copied < MAX_STACK_BYTES as u64 {
        // SAFETY: whole pages fill the room exactly.
        let failed = unsafe {
            let from = (first_page + copied) as *const _;
            helpers::bpf_probe_read_user(to.add(copied as usize).cast(), PAGE as u32, from)
        };
        if failed != 0 {
            break;
        }
        copied += PAGE;
    }
    copied
}
