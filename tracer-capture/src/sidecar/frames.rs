//! Decodes a Python stack that the sidecar has sent.

use tracer_common::sidecar::ops::MODULE_FRAME;
use tracer_common::stacks::PythonFrame;

/// The frames, outermost first, and whether there were more.
pub fn decode(words: &[u64]) -> Option<(Vec<PythonFrame>, bool)> {
    let (pairs, rest) = words.as_chunks();
    let (mut pairs, mut frames) = (pairs.iter(), Vec::new());
    while let Some(&[code, instruction]) = pairs.next() {
        let [first, first_type] = match code & MODULE_FRAME {
            0 => [0; 2],
            _ => *pairs.next()?,
        };
        frames.push(PythonFrame {
            code: code & !MODULE_FRAME,
            first,
            first_type,
            instruction: instruction as u32,
            fingerprint: (instruction >> 32) as u32,
        });
    }
    frames.reverse();
    Some((frames, !rest.is_empty()))
}
