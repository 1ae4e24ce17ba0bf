//! The CPython interpreter of a process, seen from outside.

mod dicts;
mod layout;
mod lines;
mod objects;
mod threads;

use std::ops::Range;

use anyhow::Result;

pub use self::layout::Layout;
pub use self::objects::{Code, Objects};
use crate::job::Job;
use crate::job::memory::Memory;
use crate::job::modules::Modules;

pub struct Interpreter {
    pub memory: Memory,
    /// Where `_PyRuntime` lies.
    pub runtime: Range<u64>,
    /// Major and minor, where it shows them.
    pub version: Option<(u8, u8)>,
}

impl Interpreter {
    /// `None` for a process that is not Python. This takes some milliseconds.
    pub fn find(job: &Job) -> Result<Option<Self>> {
        let memory = Memory::open(job)?;
        let modules = Modules::survey(job.pid(), &memory)?;
        let found = modules.linked().find_map(|(_, module)| {
            let runtime = module.extent(&memory, "_PyRuntime")?;
            // Only from 3.11. Before that, the file's name tells.
            let stated = module.symbol(&memory, "Py_Version");
            let stated = stated.and_then(|at| memory.read::<[u8; 4]>(at));
            let version = stated.map(|[_, _, minor, major]| (major, minor));
            let file = || modules.mapping(module.code().next()?.start);
            let named = || version_in(&format!("{:?}", file()?.pathname));
            Some((runtime, version.or_else(named)))
        });
        Ok(found.map(|(runtime, version)| Self {
            memory,
            runtime,
            version,
        }))
    }
}

fn version_in(path: &str) -> Option<(u8, u8)> {
    let (_, rest) = path.rsplit('/').next()?.rsplit_once("python3.")?;
    let minor = rest.split(|it: char| !it.is_ascii_digit()).next()?;
    Some((3, minor.parse().ok()?))
}
