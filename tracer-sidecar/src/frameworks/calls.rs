//! Records Python's calls into a framework that runs whole programs, as they happen. They give
//! steps, lines and the kernels' operators, and need no knowledge of the framework's memory.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Release};

use tracer_common::sidecar::ops::{NO_STACK, call, kind};

use super::Level;
use crate::sink::Thread;
use crate::{process, stacks};

const MAX_NAME_BYTES: usize = 256;

static LEVEL: AtomicU8 = AtomicU8::new(Level::Off as u8);

pub fn set_level(level: Level) {
    LEVEL.store(level as u8, Release);
}

#[derive(Default)]
pub struct Call<'a> {
    /// The span's name, in parts.
    pub name: [&'a [u8]; 3],
    /// A set of [`call`].
    pub facts: u64,
    pub inputs: u32,
    /// Since when its function was traced for this call, in Unix time.
    pub traced_ns: Option<i64>,
}

impl Call<'_> {
    /// Returns whether it has to be ended.
    pub fn begin(&self) -> bool {
        let level = LEVEL.load(Acquire);
        let facts = match level > Level::Steps as u8 {
            true => self.facts | call::IS_ROW,
            false if level == Level::Off as u8 || self.facts == 0 => return false,
            false => self.facts,
        };
        let (mut name, mut length) = ([0; MAX_NAME_BYTES], 0);
        for part in self.name {
            let part = &part[..part.len().min(MAX_NAME_BYTES - length)];
            name[length..][..part.len()].copy_from_slice(part);
            length += part.len();
        }
        let thread = Thread::current();
        let stack = stacks::key(thread);
        let traced_ns = self.traced_ns.unwrap_or(0) as u64;
        let body = [facts | u64::from(self.inputs) << 32, traced_ns];
        let has_begun = thread.named_after(kind::CALL, body, &name[..length]);
        if has_begun && stack != NO_STACK {
            thread.remark(kind::SITE, [stack]);
        }
        has_begun
    }
}

/// Runs the job's call, after `begin` has said whether it has begun a span. Python ends a daemon
/// thread by unwinding it, so nothing here or in a caller may catch that or have a destructor.
#[inline(always)]
pub fn around<T>(begin: impl FnOnce() -> bool, run: impl FnOnce() -> T) -> T {
    let is_on = LEVEL.load(Acquire) != Level::Off as u8;
    let has_begun = is_on && process::contain(begin) == Some(true);
    let result = run();
    if has_begun {
        Thread::current().end(kind::RETURN, []);
    }
    result
}
