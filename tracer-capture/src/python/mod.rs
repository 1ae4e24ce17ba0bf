//! The job's Python stacks as the trace's sites, whether the sidecar sends them or we read them.

mod layers;
mod namer;
mod process;

use std::sync::Arc;

use anyhow::Result;
use rustc_hash::FxHashMap;
use tracer_common::stacks::{PythonFrame, PythonLayout};
use tracer_join::{CallStack, Recorder, Whereabouts};
use tracer_process::job::Job;
use tracer_store::sites::{Activity, Site, SiteId};
use tracer_store::system::Thread;

pub use self::namer::{StackNamer, UNKNOWN};
use self::process::Process;

/// With this many keys, the sidecar is asked to start again.
const MAX_KEYS: usize = 1 << 16;
const MAX_EARLY: usize = 1 << 13;
const MAX_CHILDREN: usize = 256;
const RETRY_NS: i64 = 100_000_000;
/// A Python that is starting, or whose threads come and go, may not be readable at once.
const TRIES_TO_FAIL: u32 = 4;
const QUICK_TRIES: u32 = 50;

/// What one of the sidecar's keys stands for.
pub struct Stack {
    /// `None` if the trace has no room for it.
    pub site: Option<Whereabouts>,
    pub calls: Arc<CallStack>,
}

#[derive(Default)]
pub struct Sites {
    job: Option<Process>,
    tries: u32,
    tried_ns: i64,
    /// What the sidecar has yet to be told.
    news: Option<PythonLayout>,
    /// The sidecar's keys since it was last told, and from before that.
    keys: [FxHashMap<u64, Stack>; 2],
    /// What `--step-on` names.
    pub step_on: Option<String>,
    /// Stacks that are named again with the next model. A capture that begins in the backward pass
    /// meets checkpointed layers before their model.
    early: Vec<(u64, Vec<PythonFrame>)>,
    /// By pid, and when one was last looked for.
    children: FxHashMap<u32, Option<Process>>,
    searched_ns: i64,
}

impl Sites {
    /// Looks for the job's interpreter. To be repeated. Fails once, if that cannot be read.
    pub fn prepare(&mut self, job: &Job, now_ns: i64) -> Result<()> {
        let is_slow = self.job.is_none() && self.tries >= QUICK_TRIES;
        if now_ns - self.tried_ns < RETRY_NS * if is_slow { 50 } else { 1 } {
            return Ok(());
        }
        self.tried_ns = now_ns;
        let is_stale = match &mut self.job {
            Some(job) => job.namer.take_renamed() || self.keys[0].len() >= MAX_KEYS,
            None => {
                self.tries = self.tries.saturating_add(1);
                let found = match StackNamer::of(job) {
                    Err(error) if self.tries == TRIES_TO_FAIL && !job.has_exited() => {
                        return Err(error);
                    }
                    found => found.ok().flatten(),
                };
                self.job = found
                    .filter(|it| it.objects.proves_layout())
                    .map(Process::new);
                true
            }
        };
        if let Some(Process { namer, .. }) = self.job.as_ref().filter(|_| is_stale) {
            self.news = Some(namer.objects.layout.walk);
            self.keys[1] = std::mem::take(&mut self.keys[0]);
        }
        Ok(())
    }

    /// Telling the sidecar the layout has it describe its stacks anew.
    pub fn take_news(&mut self) -> Option<PythonLayout> {
        self.news.take()
    }

    /// `frames` come outermost first.
    pub fn define(
        &mut self,
        key: u64,
        frames: &[PythonFrame],
        is_cut: bool,
        recorder: &mut Recorder,
    ) {
        let is_new = !self.keys[0].contains_key(&key) && self.keys[0].len() < 2 * MAX_KEYS;
        let Some(Process { namer, .. }) = self.job.as_mut().filter(|_| is_new) else {
            return;
        };
        let calls = Arc::new(namer.call_stack(frames, self.step_on.as_deref()));
        let site = store(namer.site(frames, is_cut, false), recorder);
        self.keys[0].insert(key, Stack { site, calls });
        if namer.lacks_model && self.early.len() < MAX_EARLY {
            self.early.push((key, frames.to_vec()));
        } else if namer.take_new_model() {
            for (key, frames) in std::mem::take(&mut self.early) {
                self.keys[0].remove(&key);
                self.define(key, &frames, false, recorder);
            }
        }
    }

    #[inline]
    pub fn get(&self, key: u64) -> Option<Whereabouts> {
        self.stack(key)?.site
    }

    #[inline]
    pub fn stack(&self, key: u64) -> Option<&Stack> {
        self.keys.iter().find_map(|it| it.get(&key))
    }

    /// The names of the job's functions that stacks have shown.
    pub fn functions(&self) -> impl Iterator<Item = &str> {
        self.job.iter().flat_map(|it| it.namer.functions())
    }

    /// Whether a thread is known to run Python. A descendant's are known only if `job` is given.
    pub fn knows(&mut self, Thread { child, tid }: Thread, job: Option<&Job>, now_ns: i64) -> bool {
        if let Some((pid, job)) = child.zip(job)
            && self.job.is_some()
            && !self.children.contains_key(&pid)
            && now_ns - self.searched_ns >= RETRY_NS
        {
            if self.children.len() >= MAX_CHILDREN {
                self.children.clear();
            }
            self.searched_ns = now_ns;
            self.children
                .insert(pid, StackNamer::of_descendant(job, pid).map(Process::new));
        }
        self.process(child).is_some_and(|it| it.knows(tid, now_ns))
    }

    /// Where a thread that it [knows](Self::knows) is just now. Of descendants, only the workers
    /// of a DataLoader are of interest.
    pub fn read(
        &mut self,
        Thread { child, tid }: Thread,
        recorder: &mut Recorder,
    ) -> Option<SiteId> {
        let process = self.process(child)?;
        let frames = process.stack(tid)?;
        let site = process.namer.site(&frames, false, false);
        let is_wanted = child.is_none() || site.activity == Some(Activity::Input);
        store(Some(site).filter(|_| is_wanted)?, recorder).map(|it| it.site)
    }

    fn process(&mut self, child: Option<u32>) -> Option<&mut Process> {
        match child {
            Some(pid) => self.children.get_mut(&pid)?.as_mut(),
            None => self.job.as_mut(),
        }
    }
}

fn store(site: Site, recorder: &mut Recorder) -> Option<Whereabouts> {
    let has_layer = !site.layers.is_empty();
    site.source_line.as_ref()?;
    let site = recorder.site(site)?;
    Some(Whereabouts { site, has_layer })
}
