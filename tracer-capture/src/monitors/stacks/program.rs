//! The loaded sampler, and the CPU clocks that drive it.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result, anyhow, bail};
use aya::maps::{Array, HashMap, MapData, RingBuf};
use aya::programs::{PerfEvent, ProgramFd};
use aya::{Ebpf, EbpfLoader};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use perf_event::events::Software;
use perf_event::{Builder, Counter};
use tracer_common::stacks::Settings;
use tracer_process::job::{Job, NEEDS_ROOT};

use crate::{perf, ring};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/stacks.o"));

/// Of a thread's own CPU time. It is no round figure, so that it keeps in step with no timer.
pub const PERIOD_NS: i64 = 4_003_000;

type SettingsWords = [u64; size_of::<Settings>() / 8];
/// With the ring of samples, and the map of descendants.
type Loaded = (Program, RingBuf<MapData>, HashMap<MapData, u32, u64>);

pub struct Program {
    sampler: ProgramFd,
    dropped: Array<MapData, u64>,
    /// One for each thread that there was. Later threads and processes inherit them.
    clocks: Vec<Counter>,
}

impl Program {
    pub fn load(settings: Settings) -> Result<Loaded> {
        Self::try_load(settings).map_err(|error| match ring::lacks_rights(&error) {
            true => anyhow!(NEEDS_ROOT),
            false => anyhow!("the kernel refused the sampler: {}", ring::reason(&error)),
        })
    }

    fn try_load(settings: Settings) -> Result<Loaded> {
        let mut ebpf = EbpfLoader::new().btf(None).load(OBJECT)?;
        let sampler = load(&mut ebpf, "stacks_sample");
        let sampler = sampler.or_else(|_| load(&mut ebpf, "stacks_sample_without_btf"))?;
        let mut take = |name| ebpf.take_map(name).context("a map is missing");
        let mut slot = Array::<_, SettingsWords>::try_from(take("STACKS_SETTINGS")?)?;
        slot.set(0, bytemuck::cast::<_, SettingsWords>(settings), 0)?;
        let program = Self {
            sampler,
            dropped: take("STACKS_DROPPED")?.try_into()?,
            clocks: Vec::new(),
        };
        let children = take("STACKS_CHILDREN")?.try_into()?;
        Ok((program, take("STACKS_RECORDS")?.try_into()?, children))
    }

    /// Returns whether every thread is sure to have a clock. One that starts meanwhile may or may
    /// not have inherited one, so then all are made again.
    pub fn start(&mut self, job: &Job) -> Result<bool> {
        perf::check_paranoia()?;
        if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
            // If this fails, opening a clock says what is wrong.
            let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
        }
        for _ in 0..5 {
            self.stop();
            let older = job.descendants();
            let threads: Vec<i32> = job.threads().map(|it| it.tid).collect();
            for &tid in &threads {
                match self.clock(tid) {
                    Ok(clock) => self.clocks.push(clock),
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                    Err(error) => bail!(
                        "perf events cannot be opened ({error}). They need CONFIG_PERF_EVENTS, and \
                         in a container CAP_PERFMON"
                    ),
                }
            }
            if job.threads().all(|it| threads.contains(&it.tid)) {
                // A worker fetches on its first thread. One that has ended meanwhile gets no clock.
                let clocks = older
                    .iter()
                    .filter_map(|it| self.clock(it.pid() as i32).ok());
                self.clocks.extend(Vec::from_iter(clocks));
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn stop(&mut self) {
        self.clocks.clear();
    }

    pub fn dropped(&self) -> u64 {
        self.dropped.get(&0, 0).unwrap_or(0)
    }

    fn clock(&self, tid: i32) -> io::Result<Counter> {
        let mut clock = Builder::new(Software::CPU_CLOCK)
            .observe_pid(tid)
            .sample_period(PERIOD_NS as u64)
            .exclude_kernel(false)
            .inherit(true)
            .build()?;
        clock.set_bpf(self.sampler.as_fd().as_raw_fd())?;
        clock.enable()?;
        Ok(clock)
    }
}

fn load(ebpf: &mut Ebpf, name: &str) -> Result<ProgramFd> {
    let program = ebpf.program_mut(name).context("a program is missing")?;
    let program: &mut PerfEvent = program.try_into()?;
    program.load()?;
    Ok(program.fd()?.try_clone()?)
}
