//! The CPython interpreter of a process, seen from outside.

use std::ops::Range;

use anyhow::Result;

use crate::job::memory::Memory;
use crate::job::modules::Modules;

pub struct Interpreter {
    pub memory: Memory,
    /// Where `_PyRuntime` lies.
    pub runtime: Range<u64>,
    /// What is added to the addresses in the interpreter's file.
    pub bias: u64,
    /// The mapping that holds its code, which names its file in `/proc/PID/map_files`.
    pub code: Range<u64>,
    /// Major and minor, where it shows them.
    pub version: Option<(u8, u8)>,
}

impl Interpreter {
    /// `None` for a process that is not Python, or not yet. This takes some milliseconds.
    pub fn find(pid: u32) -> Result<Option<Self>> {
        let memory = Memory::open(pid)?;
        let modules = Modules::survey(pid, &memory)?;
        let found = modules.all.iter().find_map(|module| {
            let runtime = module.extent(&memory, "_PyRuntime")?;
            let mapping = modules.mapping(module.symbol(&memory, "Py_GetVersion")?)?;
            // Only from 3.11. Before that, the file's name tells.
            let stated = module.symbol(&memory, "Py_Version");
            let stated = stated.and_then(|at| memory.read::<[u8; 4]>(at));
            let version = stated.map(|[_, _, minor, major]| (major, minor));
            let version = version.or_else(|| version_in(&format!("{:?}", mapping.pathname)));
            let code = mapping.address.0..mapping.address.1;
            Some((runtime, module.bias, code, version))
        });
        Ok(found.map(|(runtime, bias, code, version)| Self {
            memory,
            runtime,
            bias,
            code,
            version,
        }))
    }
}

fn version_in(path: &str) -> Option<(u8, u8)> {
    let (_, rest) = path.rsplit_once("python3.")?;
    let minor = rest.split(|it: char| !it.is_ascii_digit()).next()?;
    Some((3, minor.parse().ok()?))
}
