//! The loaded scheduler programs: their maps, and the links that attach them.

use std::ops::Range;

use anyhow::{Context, Result, anyhow};
use aya::maps::{Array, HashMap, MapData, RingBuf};
use aya::programs::BtfTracePoint;
use aya::programs::tp_btf::BtfTracePointLink;
use aya::{Btf, Ebpf, EbpfLoader, Endianness};
use tracer_common::threads::{Record, Settings};
use tracer_process::job::NEEDS_ROOT;

use super::btf;
use crate::ring;

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/threads.o"));
const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";
/// What ends a stretch is attached before what starts one.
const TRACEPOINTS: [&str; 6] = [
    "sched_process_exit",
    "sched_process_fork",
    "sched_wakeup",
    "sched_switch",
    "sys_exit",
    "sys_enter",
];

type SettingsWords = [u64; size_of::<Settings>() / 8];

pub struct Program {
    ebpf: Ebpf,
    processes: HashMap<MapData, u32, u8>,
    calls: HashMap<MapData, u64, u64>,
    dropped: Array<MapData, u64>,
    records: RingBuf<MapData>,
    links: Vec<BtfTracePointLink>,
}

impl Program {
    /// `gil` holds the addresses of the GIL's futexes.
    pub fn load(namespace_inode: u64, gil: Range<u64>) -> Result<Self> {
        let bytes = std::fs::read(KERNEL_BTF).map_err(|_| {
            anyhow!("there is no {KERNEL_BTF}, which a kernel with CONFIG_DEBUG_INFO_BTF has")
        })?;
        let unusable = |error| anyhow!("the kernel's BTF cannot be used, as {error}");
        let bytes = btf::with_known_kinds(&bytes).map_err(unusable)?;
        let kernel = btf::kernel_layout(&bytes).map_err(unusable)?;
        let settings = Settings {
            namespace_inode,
            gil_start: gil.start,
            gil_end: gil.end,
            kernel,
        };
        Self::try_load(&bytes, settings).map_err(|error| match ring::lacks_rights(&error) {
            true => anyhow!(NEEDS_ROOT),
            false => anyhow!("the kernel refused the programs: {}", ring::reason(&error)),
        })
    }

    fn try_load(btf: &[u8], settings: Settings) -> Result<Self> {
        let mut ebpf = EbpfLoader::new().btf(None).load(OBJECT)?;
        let btf = Btf::parse(btf, Endianness::default())?;
        for name in TRACEPOINTS {
            tracepoint(&mut ebpf, name)?.load(name, &btf)?;
        }
        let mut take = |name| ebpf.take_map(name).context("a map is missing");
        let mut slot = Array::<_, SettingsWords>::try_from(take("THREADS_SETTINGS")?)?;
        slot.set(0, bytemuck::cast::<_, SettingsWords>(settings), 0)?;
        Ok(Self {
            processes: take("THREADS_PROCESSES")?.try_into()?,
            calls: take("THREADS_CALLS")?.try_into()?,
            dropped: take("THREADS_DROPPED")?.try_into()?,
            records: take("THREADS_RECORDS")?.try_into()?,
            links: Vec::new(),
            ebpf,
        })
    }

    pub fn attach(&mut self) -> Result<()> {
        for name in TRACEPOINTS {
            let program = tracepoint(&mut self.ebpf, name)?;
            let link = program.attach()?;
            self.links.push(program.take_link(link)?);
        }
        Ok(())
    }

    /// Also forgets the processes and calls, since their ends would go unseen.
    pub fn detach(&mut self) {
        self.links.clear();
        clear(&mut self.processes);
        clear(&mut self.calls);
    }

    /// Follows a process, by its pid in the job's namespace, and the children that it will have.
    pub fn follow(&mut self, pid: u32) -> Result<()> {
        Ok(self.processes.insert(pid, 0, 0)?)
    }

    /// Hands over up to `limit` records, and tells whether that left the ring empty.
    pub fn drain(&mut self, limit: usize, mut take: impl FnMut(Record)) -> bool {
        ring::drain(&mut self.records, limit, |bytes| {
            take(bytemuck::pod_read_unaligned(bytes));
        })
    }

    pub fn dropped(&self) -> u64 {
        self.dropped.get(&0, 0).unwrap_or(0)
    }
}

fn tracepoint<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut BtfTracePoint> {
    let program = ebpf.program_mut(&format!("threads_{name}"));
    Ok(program.context("a program is missing")?.try_into()?)
}

fn clear<K: aya::Pod, V: aya::Pod>(map: &mut HashMap<MapData, K, V>) {
    for key in map.keys().flatten().collect::<Vec<_>>() {
        let _ = map.remove(&key);
    }
}
