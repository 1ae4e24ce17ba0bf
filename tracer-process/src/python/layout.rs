//! Where each release of CPython keeps what a stack is read from, on x86-64.
//!
//! The figures are `offsetof` in the release's own headers. From 3.13 an interpreter states its
//! offsets at the start of `_PyRuntime`, and the figures say where in there each is.

use anyhow::{Context, Result, bail, ensure};
use tracer_common::stacks::PythonLayout;

use super::Interpreter;

const NONE: u64 = PythonLayout::NONE;
const FREE_THREADED_AT: u64 = 16;

pub struct Layout {
    pub minor: u8,
    pub walk: PythonLayout,
    pub code_file: u64,
    pub code_first_line: u64,
    /// Where the instructions are in a code object, from 3.11.
    pub code_instructions: u64,
}

/// Each row is a field, and each column a release from 3.9 on.
#[rustfmt::skip]
mod offsets {
    use super::NONE;

    pub const RUNTIME_INTERPRETERS: [u64; 6] = [  32,   32,   40,  40,   40,   40];
    pub const INTERPRETER_STATES:   [u64; 6] = [   8,    8,   16,  72,   72,   72];
    pub const STATE_NEXT:           [u64; 6] = [   8,    8,    8,   8,  168,  192];
    pub const STATE_INTERPRETER:    [u64; 6] = [  16,   16,   16,  16,  176,  200];
    pub const STATE_THREAD:         [u64; 6] = [ 176,  176,  152, 136,  192,  216];
    pub const STATE_FRAME:          [u64; 6] = [  24,   24,   56,  56,  184,  208];
    pub const CFRAME_FRAME:         [u64; 6] = [NONE, NONE,    8,   0, NONE, NONE];
    pub const FRAME_PREVIOUS:       [u64; 6] = [  24,   24,   48,   8,  232,  256];
    pub const FRAME_CODE:           [u64; 6] = [  32,   32,   32,   0,  240,  264];
    pub const FRAME_INSTRUCTION:    [u64; 6] = [ 104,   96,   56,  56,  248,  272];
    pub const FRAME_OWNER:          [u64; 6] = [NONE, NONE, NONE,  70,  264,  288];
    pub const FRAME_LOCALS:         [u64; 6] = [ 360,  352,   72,  72,  256,  280];
    pub const CODE_FILE:            [u64; 6] = [ 104,  104,  112, 112,  280,  320];
    /// From 3.11, the qualified name.
    pub const CODE_NAME:            [u64; 6] = [ 112,  112,  128, 128,  296,  336];
    pub const CODE_LINES:           [u64; 6] = [ 120,  120,  136, 136,  304,  344];
    pub const CODE_FIRST_LINE:      [u64; 6] = [  40,   40,   72,  68,  312,  352];
    pub const CODE_INSTRUCTIONS:    [u64; 6] = [NONE, NONE,  184, 192,  344,  384];
}

impl Layout {
    /// The error completes "no Python frames: ".
    pub fn of(python: &Interpreter) -> Result<Self> {
        use offsets::*;
        const KNOWN: &str = "systrace knows CPython 3.9 to 3.14";
        let minor = match python.version {
            Some((3, minor @ 9..=14)) => minor,
            Some((major, minor)) => bail!("this is Python {major}.{minor}, and {KNOWN}"),
            None => bail!("this Python does not show its version, and {KNOWN}"),
        };
        let strange = || format!("this is no ordinary build of Python 3.{minor}");
        let word = |base: u64, offset: u64| {
            (python.memory.read::<u64>(base.wrapping_add(offset))).with_context(strange)
        };
        let runtime = python.runtime.start;
        ensure!(
            minor < 13 || word(runtime, FREE_THREADED_AT)? == 0,
            "this Python is free-threaded, and {KNOWN} with the GIL"
        );
        let field = |row: [u64; 6]| match row[usize::from(minor - 9)] {
            offset if minor < 13 || offset == NONE => Ok(offset),
            stated_at => word(runtime, stated_at),
        };
        // The main interpreter comes after the head of the list.
        let interpreter = word(runtime, field(RUNTIME_INTERPRETERS)?.wrapping_add(8))?;
        let first_state = interpreter.wrapping_add(field(INTERPRETER_STATES)?);
        // A thread state may be freed between two reads, so one success is enough.
        let points_back = |_| {
            let owner = word(first_state, 0).and_then(|it| word(it, field(STATE_INTERPRETER)?));
            owner.is_ok_and(|it| it == interpreter)
        };
        ensure!((0..3).any(points_back), strange());
        Ok(Self {
            minor,
            walk: PythonLayout {
                runtime,
                first_state,
                state_next: field(STATE_NEXT)?,
                state_thread: field(STATE_THREAD)?,
                state_frame: field(STATE_FRAME)?,
                cframe_frame: field(CFRAME_FRAME)?,
                frame_previous: field(FRAME_PREVIOUS)?,
                frame_code: field(FRAME_CODE)?,
                frame_instruction: field(FRAME_INSTRUCTION)?,
                frame_owner: field(FRAME_OWNER)?,
                frame_locals: field(FRAME_LOCALS)?,
                code_name: field(CODE_NAME)?,
                code_lines: field(CODE_LINES)?,
                string_data: if minor < 12 { 48 } else { 40 },
            },
            code_file: field(CODE_FILE)?,
            code_first_line: field(CODE_FIRST_LINE)?,
            code_instructions: field(CODE_INSTRUCTIONS)?,
        })
    }
}
