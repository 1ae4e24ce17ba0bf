//! Walks a thread's stack by its `.eh_frame` tables, reading only the entries it needs.

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameOffset, EndianSlice, EvaluationResult, LittleEndian,
    Location, Register, RegisterRule, UnwindContext, UnwindExpression, UnwindSection, Value,
    X86_64,
};

use super::memory::Memory;
use super::modules::{Module, Modules};

const MAX_FRAMES: usize = 4096;
const MAX_ENTRY_BYTES: u32 = 1 << 20;
/// Version 1, with the only encodings that linkers write.
const INDEX_HEADER: u32 = u32::from_le_bytes([1, 0x1b, 0x03, 0x3b]);

/// By DWARF number. The last is the instruction pointer.
pub type Registers = [u64; 17];
type Section<'a> = EhFrame<EndianSlice<'a, LittleEndian>>;

pub struct Frame<'a> {
    pub module: &'a Module,
    /// The address at which the frame's function starts.
    pub function: u64,
}

/// The whole stack of a stopped thread, innermost first. `None` if it has a signal frame, or code without tables.
pub fn stack<'a>(modules: &'a Modules, mut registers: Registers) -> Option<Vec<Frame<'a>>> {
    let mut frames = Vec::new();
    let mut context = UnwindContext::new();
    while frames.len() < MAX_FRAMES {
        // A return address may lie past the end of a function that never returns.
        let code = registers[16].checked_sub(u64::from(!frames.is_empty()))?;
        let module = modules.containing(code)?;
        let entry = Entry::find(modules.memory, module.unwind_index?, code)?;
        let word_at = |address| modules.memory.read(address);
        let (function, caller) = entry.unwind(&word_at, &mut context, code, &registers)?;
        frames.push(Frame { module, function });
        match caller {
            Some(caller) => registers = caller,
            None => return Some(frames),
        }
    }
    None
}

/// A function's description and the common one that it extends, as a little section of their own.
pub struct Entry {
    bytes: Vec<u8>,
    offset: usize,
    /// Where the section would start for the function's description to be at its true address.
    base: u64,
}

impl Entry {
    /// `index` is the address of `.eh_frame_hdr`.
    pub fn find(memory: &Memory, index: u64, code: u64) -> Option<Self> {
        let [header, _, count] = memory.read::<[u32; 3]>(index)?;
        if header != INDEX_HEADER {
            return None;
        }
        let row = |row: u32| {
            let fields = memory.read::<[i32; 2]>(index.wrapping_add(12 + 8 * u64::from(row)))?;
            Some(fields.map(|field| index.wrapping_add_signed(field.into())))
        };
        let (mut low, mut high) = (0, count);
        while high - low > 1 {
            let middle = low.midpoint(high);
            if row(middle)?[0] <= code {
                low = middle
            } else {
                high = middle
            }
        }
        let [_, address] = row(low)?;

        let read = |address| {
            let length = memory
                .read::<u32>(address)
                .filter(|n| (4..MAX_ENTRY_BYTES).contains(n))?;
            memory.bytes(address, 4 + length as usize)
        };
        let mut own = read(address)?;
        let distance = u32::from_le_bytes(own[4..8].try_into().ok()?);
        let mut bytes = read((address + 4).checked_sub(distance.into())?)?;
        let offset = bytes.len();
        own[4..8].copy_from_slice(&(offset as u32 + 4).to_le_bytes());
        bytes.extend(own);
        Some(Self {
            bytes,
            offset,
            base: address.wrapping_sub(offset as u64),
        })
    }

    /// The function's start, and its caller's registers unless it is the outermost.
    pub fn unwind(
        &self,
        word_at: &dyn Fn(u64) -> Option<u64>,
        context: &mut UnwindContext<usize>,
        code: u64,
        registers: &Registers,
    ) -> Option<(u64, Option<Registers>)> {
        let section = EhFrame::new(&self.bytes, LittleEndian);
        let bases = BaseAddresses::default().set_eh_frame(self.base);
        let offset = EhFrameOffset(self.offset);
        let function = section
            .fde_from_offset(&bases, offset, EhFrame::cie_from_offset)
            .ok()?;
        if function.is_signal_trampoline() {
            return None;
        }
        let row = function
            .unwind_info_for_address(&section, &bases, context, code)
            .ok()?;
        if matches!(
            row.register(X86_64::RA),
            None | Some(RegisterRule::Undefined)
        ) {
            return Some((function.initial_address(), None));
        }

        let get = |register: Register| registers.get(usize::from(register.0)).copied();
        let run = |expression, frame| evaluate(&section, expression, frame, word_at, get);
        let frame = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                get(register)?.wrapping_add_signed(offset)
            }
            CfaRule::Expression(expression) => run(expression, None)?,
        };
        let mut caller = *registers;
        caller[usize::from(X86_64::RSP.0)] = frame;
        for (register, rule) in row.registers() {
            let Some(slot) = caller.get_mut(usize::from(register.0)) else {
                continue;
            };
            *slot = match *rule {
                RegisterRule::Undefined | RegisterRule::SameValue => continue,
                RegisterRule::Offset(offset) => word_at(frame.wrapping_add_signed(offset))?,
                RegisterRule::ValOffset(offset) => frame.wrapping_add_signed(offset),
                RegisterRule::Register(other) => get(other)?,
                RegisterRule::Expression(expression) => word_at(run(expression, Some(frame))?)?,
                RegisterRule::ValExpression(expression) => run(expression, Some(frame))?,
                _ => return None,
            };
        }
        Some((function.initial_address(), Some(caller)))
    }
}

/// Functions that realign the stack for AVX describe their frames with expressions.
fn evaluate(
    section: &Section,
    expression: UnwindExpression<usize>,
    frame: Option<u64>,
    word_at: &dyn Fn(u64) -> Option<u64>,
    register_value: impl Fn(Register) -> Option<u64>,
) -> Option<u64> {
    let encoding = gimli::Encoding {
        address_size: 8,
        format: gimli::Format::Dwarf32,
        version: 4,
    };
    let mut evaluation = expression.get(section).ok()?.evaluation(encoding);
    evaluation.set_max_iterations(100);
    if let Some(frame) = frame {
        evaluation.set_initial_value(frame);
    }
    let mut result = evaluation.evaluate();
    loop {
        result = match result.ok()? {
            EvaluationResult::Complete => break,
            EvaluationResult::RequiresMemory {
                address, size: 8, ..
            } => evaluation.resume_with_memory(Value::Generic(word_at(address)?)),
            EvaluationResult::RequiresRegister { register, .. } => {
                evaluation.resume_with_register(Value::Generic(register_value(register)?))
            }
            _ => return None,
        };
    }
    match evaluation.result().first()?.location {
        Location::Address { address } => Some(address),
        _ => None,
    }
}
