//! Reads code objects and the names of types from a running interpreter. Any address may be stale.

use tracer_common::stacks::{PythonFrame, PythonLayout, fingerprint};

use super::layout::Layout;
use super::lines;
use crate::job::memory::Memory;

const MAX_TEXT: u64 = 4096;
const MAX_TABLE_BYTES: u64 = 1 << 20;
const CELL_CONTENT: u64 = 16;
const STRING_STATE: u64 = 32;
const BYTES_DATA: u64 = 32;
const TYPE_NAME: u64 = 24;

pub struct Code {
    pub name: String,
    pub file: String,
    pub first_line: i32,
    table: Vec<u8>,
}

pub struct Objects {
    pub memory: Memory,
    pub layout: Layout,
}

impl Objects {
    /// `None` if the code that the frame ran is no longer there.
    pub fn code(&self, frame: &PythonFrame) -> Option<Code> {
        let (layout, at) = (&self.layout, |offset| frame.code.wrapping_add(offset));
        let name = self.memory.read(at(layout.walk.code_name))?;
        let table: u64 = self.memory.read(at(layout.walk.code_lines))?;
        if fingerprint(name, table) != frame.fingerprint {
            return None;
        }
        let length = self.length(table, MAX_TABLE_BYTES)?;
        Some(Code {
            name: self.string(name)?,
            file: self.string(self.memory.read(at(layout.code_file))?)?,
            first_line: self.memory.read(at(layout.code_first_line))?,
            table: self.memory.bytes(table.wrapping_add(BYTES_DATA), length)?,
        })
    }

    /// A frame that is between two lines, or has not begun, is at its function's first.
    pub fn line(&self, code: &Code, frame: &PythonFrame) -> i32 {
        let offset = match self.layout.minor {
            ..=9 => frame.instruction,
            10 => frame.instruction.wrapping_mul(2),
            _ => {
                let first = frame.code.wrapping_add(self.layout.code_instructions);
                frame.instruction.wrapping_sub(first as u32)
            }
        };
        let line = || lines::line_at(self.layout.minor, &code.table, code.first_line, offset);
        let has_begun = offset.cast_signed() >= 0;
        has_begun.then(line).flatten().unwrap_or(code.first_line)
    }

    /// The code that a local variable holds, also through a cell.
    pub fn code_in(&self, local: u64) -> Option<Code> {
        let class = |object| self.type_name(self.type_of(object)?);
        let code = match class(local)? == "cell" {
            true => self.word(local, CELL_CONTENT)?,
            false => local,
        };
        class(code).filter(|it| it == "code")?;
        self.code(&PythonFrame {
            code,
            fingerprint: self.fingerprint(code)?,
            ..bytemuck::Zeroable::zeroed()
        })
    }

    pub(super) fn fingerprint(&self, code: u64) -> Option<u32> {
        let walk = &self.layout.walk;
        Some(fingerprint(
            self.word(code, walk.code_name)?,
            self.word(code, walk.code_lines)?,
        ))
    }

    pub(super) fn word(&self, object: u64, offset: u64) -> Option<u64> {
        self.memory.read(object.wrapping_add(offset))
    }

    /// Whether anything refers to it, as far as memory that may have been freed tells.
    pub fn is_alive(&self, object: u64) -> bool {
        self.word(object, 0)
            .is_some_and(|references| references != 0)
    }

    pub fn type_of(&self, object: u64) -> Option<u64> {
        self.word(object, PythonLayout::OBJECT_TYPE)
    }

    pub fn type_name(&self, address: u64) -> Option<String> {
        (self.memory).name(self.memory.read(address.wrapping_add(TYPE_NAME))?)
    }

    /// Names in code are compact: their characters follow the object's head.
    pub(super) fn string(&self, address: u64) -> Option<String> {
        let state: u8 = self.memory.read(address.wrapping_add(STRING_STATE))?;
        let (width, is_compact, is_ascii) = (state >> 2 & 7, state & 32 != 0, state & 64 != 0);
        let head = match (self.layout.minor >= 12, is_ascii) {
            _ if !is_compact || ![1, 2, 4].contains(&width) => return None,
            (_, true) => self.layout.walk.string_data,
            (false, false) => 72,
            (true, false) => 56,
        };
        let size = self.length(address, MAX_TEXT)? * usize::from(width);
        let bytes = self.memory.bytes(address.wrapping_add(head), size)?;
        let characters = bytes.chunks(width.into()).map(|unit| {
            let point = (unit.iter().rev()).fold(0, |point, &byte| point << 8 | u32::from(byte));
            char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)
        });
        Some(characters.collect())
    }

    pub(super) fn length(&self, object: u64, most: u64) -> Option<usize> {
        let length: u64 = self
            .memory
            .read(object.wrapping_add(PythonLayout::OBJECT_LENGTH))?;
        (length <= most).then_some(length as usize)
    }
}
