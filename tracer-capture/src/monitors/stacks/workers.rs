//! Names the stacks of the job's descendants, to keep those of its DataLoader workers.

use std::sync::Arc;

use aya::maps::{HashMap, MapData};
use rustc_hash::FxHashMap;
use tracer_common::stacks::PythonFrame;
use tracer_process::job::Job;
use tracer_store::sites::{Activity, Site};

use crate::python::StackNamer;

const MAX_KNOWN: usize = 256;
/// One that shows no Python frames may have started another program, and is looked at again.
const RETRY_NS: u64 = 500_000_000;

pub struct Workers {
    job: Arc<Job>,
    /// Here and below, pids are those of the job's namespace.
    pub job_pid: u32,
    /// Tells the sampler where the threads of a process are listed.
    first_states: HashMap<MapData, u32, u64>,
    /// Each with when it was looked at.
    known: FxHashMap<u32, (Option<StackNamer>, u64)>,
}

impl Workers {
    pub fn new(job: Arc<Job>, job_pid: u32, first_states: HashMap<MapData, u32, u64>) -> Self {
        Self {
            job,
            job_pid,
            first_states,
            known: FxHashMap::default(),
        }
    }

    /// `None` unless the process fetches data.
    pub fn site(
        &mut self,
        pid: u32,
        time_ns: u64,
        (frames, is_cut): (&[PythonFrame], bool),
    ) -> Option<Site> {
        let known = self.known.get_mut(&pid);
        let (namer, looked_ns) = known.map(|it| (it.0.as_mut(), it.1)).unzip();
        let mut site = namer.flatten().map(|it| it.site(frames, is_cut, true));
        if site.as_ref().is_none_or(|it| it.source_line.is_none())
            && looked_ns.is_none_or(|it| time_ns.saturating_sub(it) >= RETRY_NS)
        {
            if self.known.len() >= MAX_KNOWN {
                self.known.clear();
            }
            let mut namer = self.look_at(pid);
            site = namer.as_mut().map(|it| it.site(frames, is_cut, true));
            self.known.insert(pid, (namer, time_ns));
        }
        site.filter(|it| it.activity == Some(Activity::Input))
    }

    fn look_at(&mut self, pid: u32) -> Option<StackNamer> {
        let namer = StackNamer::of_descendant(&self.job, pid)?;
        (self.first_states)
            .insert(pid, namer.objects.layout.walk.first_state, 0)
            .ok()?;
        Some(namer)
    }
}
