//! Finds out where sleeping threads are, without stopping them.

use std::fs;

use anyhow::Result;
use gimli::X86_64;

use super::memory::Memory;
use super::modules::Modules;
use super::{Job, unwind};

impl Job {
    /// Each sleeping thread that is inside one of `functions`, which are addresses in the library
    /// `soname`: its id as the job sees it, and the place of the function.
    pub fn asleep_in(&self, soname: &str, functions: &[u64]) -> Result<Vec<(u32, usize)>> {
        let memory = Memory::open(self)?;
        let modules = Modules::survey(self.pid, &memory)?;
        let found = self.threads().filter_map(|thread| {
            let path = format!("/proc/{}/task/{}/syscall", self.pid, thread.tid);
            let call = fs::read_to_string(path).ok()?;
            let hex = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
            let mut words = call.split_whitespace().rev().map(hex);
            let mut registers = unwind::Registers::default();
            for register in [X86_64::RA, X86_64::RSP] {
                registers[usize::from(register.0)] = words.next()??;
            }
            let place = unwind::stack(&modules, registers)?
                .iter()
                .find_map(|frame| {
                    let address = frame.function.wrapping_sub(frame.module.bias);
                    let place = functions.iter().position(|&it| it == address);
                    place.filter(|_| frame.module.soname == soname)
                })?;
            let own_id = thread
                .status()
                .ok()?
                .nspid
                .and_then(|it| it.last().copied());
            Some((own_id.unwrap_or(thread.tid) as u32, place))
        });
        Ok(found.collect())
    }
}
