//! Reads the stack of a thread of a running interpreter, without stopping it.

use std::iter::successors;

use tracer_common::stacks::{PythonFrame, PythonLayout};

use super::Objects;

const MAX_THREADS: usize = 1024;
const MAX_FRAMES: usize = 1024;
/// The fields that are needed lie within this many bytes of a frame.
const MAX_FRAME_BYTES: u64 = 512;

impl Objects {
    /// Each thread's id, with the address of its state.
    pub fn threads(&self) -> Vec<(u32, u64)> {
        let walk = &self.layout.walk;
        let next = |&state: &u64| self.word(state, walk.state_next);
        let states = successors(self.word(walk.first_state, 0), next).take_while(|&it| it != 0);
        let with_id = |state| Some((self.thread_of(state)?, state));
        states.take(MAX_THREADS).filter_map(with_id).collect()
    }

    pub fn thread_of(&self, state: u64) -> Option<u32> {
        let thread = self.word(state, self.layout.walk.state_thread)?;
        self.word(thread, PythonLayout::PTHREAD_TID)
            .map(|it| it as u32)
    }

    /// Outermost first. Of a thread that runs, only the frames that two readings agree on.
    pub fn stack(&self, state: u64) -> Option<Vec<PythonFrame>> {
        let (first, second) = (self.frames(state)?, self.frames(state)?);
        let mut stack = Vec::new();
        for (a, b) in first
            .iter()
            .zip(second)
            .take_while(|(a, b)| a.code == b.code)
        {
            let fingerprint = self.fingerprint(b.code)?;
            stack.push(PythonFrame { fingerprint, ..b });
            if a.instruction != b.instruction {
                break;
            }
        }
        Some(stack).filter(|it| !it.is_empty())
    }

    /// Whether some thread's frames lead, through code alone, to their end.
    pub fn proves_layout(&self) -> bool {
        let is_code = |it: &PythonFrame| self.code_in(it.code).is_some();
        let mut stacks = self.threads().into_iter().filter_map(|it| self.stack(it.1));
        stacks.any(|it| it.iter().all(is_code))
    }

    fn frames(&self, state: u64) -> Option<Vec<PythonFrame>> {
        let walk = &self.layout.walk;
        let mut at = self.word(state, walk.state_frame)?;
        if walk.cframe_frame != PythonLayout::NONE {
            at = self.word(at, walk.cframe_frame)?;
        }
        let mut frames = Vec::new();
        for _ in 0..MAX_FRAMES {
            if at == 0 {
                frames.reverse();
                return Some(frames);
            }
            let length = walk.frame_locals.min(MAX_FRAME_BYTES) + 8;
            let bytes = self.memory.bytes(at, length as usize)?;
            let word = |offset: u64| {
                let field = bytes.get(offset as usize..)?.first_chunk()?;
                Some(u64::from_le_bytes(*field))
            };
            let owner = word(walk.frame_owner).map_or(0, |it| it as u8);
            if owner < PythonLayout::FIRST_INTERNAL_OWNER {
                frames.push(PythonFrame {
                    code: word(walk.frame_code)? & PythonLayout::ADDRESS_BITS,
                    first: word(walk.frame_locals)? & PythonLayout::ADDRESS_BITS,
                    instruction: word(walk.frame_instruction)? as u32,
                    ..bytemuck::Zeroable::zeroed()
                });
            }
            at = word(walk.frame_previous)?;
        }
        None
    }
}
