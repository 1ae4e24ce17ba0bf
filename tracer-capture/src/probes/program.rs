//! The loaded eBPF program: its maps, and the links that attach it.

use std::fs::File;
use std::num::NonZeroU32;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use aya::maps::{Array, Map, MapData, RingBuf};
use aya::programs::UProbe;
use aya::programs::uprobe::{UProbeAttachLocation, UProbeAttachPoint, UProbeScope};
use aya::{Ebpf, EbpfLoader};
use aya_log::EbpfLogger;
use tracer_common::probe::{Cookie, Settings};
use tracer_process::job::{NEEDS_ROOT, Namespace};

use super::multi::MultiProgram;
use crate::{perf, ring};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/probes.o"));
const PROGRAM: &str = "on_hit";

/// Attached probes. Dropping this removes them, which takes about 100 ms.
pub type Link = Box<dyn Send>;

/// A site, as the kernel takes it.
#[derive(Clone, Copy)]
pub struct Point {
    pub file_offset: u64,
    pub semaphore: u64,
    pub cookie: Cookie,
}

pub struct Program {
    ebpf: Ebpf,
    /// Absent where each site needs a link of its own.
    multi: Option<Arc<MultiProgram>>,
    settings: Array<MapData, [u64; 3]>,
    dropped: Array<MapData, u64>,
    dropped_starts: Array<MapData, u64>,
    hits: RingBuf<MapData>,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
}

impl Program {
    pub fn load() -> Result<Self> {
        let program = Self::try_load().map_err(|error| {
            if ring::lacks_rights(&error) {
                anyhow!("no permission to load eBPF programs: {NEEDS_ROOT}")
            } else {
                error.context("eBPF probes need Linux 5.15 or later with CONFIG_UPROBE_EVENTS")
            }
        })?;
        if program.multi.is_none() {
            perf::check_paranoia()?;
        }
        Ok(program)
    }

    fn try_load() -> Result<Self> {
        let mut ebpf = EbpfLoader::new().btf(None).load(OBJECT)?;
        let map_fds = ebpf.maps().filter_map(|(name, map)| match map {
            Map::Array(data) | Map::LruHashMap(data) | Map::RingBuf(data) => {
                Some((name.to_owned(), data.fd().as_fd().as_raw_fd()))
            }
            _ => None,
        });
        let multi = MultiProgram::load(OBJECT, PROGRAM, &map_fds.collect::<Vec<_>>());
        let multi = multi.ok().filter(MultiProgram::is_usable);
        if multi.is_none() {
            single_program(&mut ebpf)?.load()?;
        }
        let logger = EbpfLogger::init(&mut ebpf).ok();
        let mut take = |name| ebpf.take_map(name).context("a map is missing");
        Ok(Self {
            settings: take("SETTINGS")?.try_into()?,
            dropped: take("DROPPED")?.try_into()?,
            dropped_starts: take("DROPPED_STARTS")?.try_into()?,
            hits: take("HITS")?.try_into()?,
            multi: multi.map(Arc::new),
            logger,
            ebpf,
        })
    }

    pub fn multi(&self) -> Option<Arc<MultiProgram>> {
        self.multi.clone()
    }

    /// Probes `sites` in the one process.
    pub fn attach(&mut self, file: &File, sites: &[Point], pid: u32) -> Result<Vec<Link>> {
        // To the kernel, zero would mean every process on the machine.
        let pid = NonZeroU32::new(pid).context("pid 0 is no process")?;
        let path = path_of(file);
        if let Some(multi) = &self.multi {
            return Ok(vec![Box::new(multi.attach(&path, sites, pid.get())?)]);
        }
        let program = single_program(&mut self.ebpf)?;
        let links = sites.iter().map(|site| {
            let point = UProbeAttachPoint {
                location: UProbeAttachLocation::AbsoluteOffset(site.file_offset),
                cookie: Some(site.cookie.0),
            };
            let id = program.attach(point, &path, UProbeScope::OneProcess(pid))?;
            Ok(Box::new(program.take_link(id)?) as Link)
        });
        links.collect()
    }

    /// Starts or stops recording at once, which attaching and detaching cannot.
    pub fn record(&mut self, job: Option<Namespace>) -> Result<()> {
        let settings = job.map_or_else(Settings::default, |job| Settings {
            namespace_device: job.device,
            namespace_inode: job.inode,
            recorded_pid: job.pid.into(),
        });
        Ok(self
            .settings
            .set(0, bytemuck::cast::<_, [u64; 3]>(settings), 0)?)
    }

    /// Hands over up to `limit` records, and tells whether that left the ring empty.
    pub fn drain(&mut self, limit: usize, take: impl FnMut(&[u8])) -> bool {
        if let Some(logger) = &mut self.logger {
            logger.flush();
        }
        ring::drain(&mut self.hits, limit, take)
    }

    /// How many hits have found the ring full so far.
    pub fn dropped(&self) -> Result<u64> {
        Ok(self.dropped.get(&0, 0)?)
    }

    /// How many of those were starts of one function.
    pub fn dropped_starts(&self, function: u32) -> u64 {
        self.dropped_starts.get(&function, 0).unwrap_or(0)
    }
}

pub fn path_of(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn single_program(ebpf: &mut Ebpf) -> Result<&mut UProbe> {
    let program = ebpf
        .program_mut(PROGRAM)
        .context("the program is missing")?;
    Ok(program.try_into()?)
}
