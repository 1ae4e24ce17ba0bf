//! Samples the Python and native stacks of a job's running threads, and of its DataLoader workers.
//!
//! Naming a first frame in libtorch reads its whole symbol table, so a thread of its own does that.

mod namer;
mod native;
mod program;
mod workers;

use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use aya::maps::{MapData, RingBuf};
use tracer_common::stacks::Settings;
use tracer_process::job::Job;
use tracer_process::job::memory::Memory;
use tracer_process::python::{Interpreter, Layout, Objects};
use tracer_store::Source;
use tracer_store::losses::Loss;
use tracer_store::sites::CUT;
use tracer_store::system::{Sample, SystemEvent};

use self::namer::Namer;
use self::native::NativeNames;
use self::program::Program;
use self::workers::Workers;
use super::Monitor;
use crate::python::{StackNamer, UNKNOWN};
use crate::ring;
use crate::source_log::SourceLog;

const POLL: Duration = Duration::from_millis(10);

struct Stacks {
    job: Arc<Job>,
    program: Program,
    samples: Receiver<Sample>,
    /// Dropping it has the namer hand over the last samples, and end.
    running: Option<Sender<()>>,
    dropped: u64,
}

pub fn monitor(job: &Arc<Job>, log: &mut SourceLog) -> Option<Box<dyn Monitor>> {
    match Stacks::start(job, log) {
        Ok(stacks) => return Some(Box::new(stacks)),
        Err(_) if job.has_exited() => {}
        Err(error) => log.warn(Source::Stacks, &format!("no stacks: {error:#}")),
    }
    None
}

/// Starts the sampler on ourselves.
pub fn try_out() -> Result<()> {
    let (mut program, ..) = Program::load(bytemuck::Zeroable::zeroed())?;
    program.start(&Job::open(std::process::id())?).map(drop)
}

impl Stacks {
    fn start(job: &Arc<Job>, log: &mut SourceLog) -> Result<Self> {
        let (pid, namespace, clock) = (job.pid(), job.namespace()?, log.clock);
        let python = Interpreter::find(job)?.map(|python| -> Result<_> {
            let (layout, memory) = (Layout::of(&python)?, python.memory);
            Ok(Objects { memory, layout })
        });
        let walk = python.iter().flatten().next().map(|it| it.layout.walk);
        let (program, ring, children) = Program::load(Settings {
            namespace_device: namespace.device,
            namespace_inode: namespace.inode,
            python: walk.unwrap_or_default(),
        })?;
        let python = python.transpose().unwrap_or_else(|error| {
            log.warn(Source::Stacks, &format!("no Python frames: {error}"));
            None
        });
        let memory = Memory::open(job)?;
        let ((running, stopped), (out, samples)) = (channel(), channel());
        let parent = Arc::clone(job);
        thread::spawn(move || {
            let (python, native) = (python.map(StackNamer::new), NativeNames::new(pid, memory));
            let workers = Workers::new(parent, namespace.pid, children);
            name_samples(
                ring,
                Namer::new(clock, (python, native), workers),
                &stopped,
                &out,
            );
        });
        Ok(Self {
            job: Arc::clone(job),
            program,
            samples,
            running: Some(running),
            dropped: 0,
        })
    }
}

fn name_samples(
    mut ring: RingBuf<MapData>,
    mut namer: Namer,
    stopped: &Receiver<()>,
    out: &Sender<Sample>,
) {
    let mut is_running = true;
    while is_running {
        is_running = stopped.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout);
        ring::drain(&mut ring, usize::MAX, |record| {
            // The capture may have failed, and have no more use for samples.
            let _ = namer.sample(record).map(|sample| out.send(sample));
        });
    }
}

/// A stack's text has `;` between its frames, and so none in them.
fn as_frame(text: &str) -> Rc<str> {
    text.replace(';', ",").into()
}

impl Monitor for Stacks {
    fn switch(&mut self, is_on: bool, log: &mut SourceLog) {
        if !is_on {
            log.ended(Source::Stacks, log.clock.now());
            return self.program.stop();
        }
        match self.program.start(&self.job) {
            Ok(has_every_thread) => {
                log.live(Source::Stacks, log.clock.now());
                if !has_every_thread {
                    let note = "threads kept starting while the sampler attached, so the stacks \
                        of some may be missing";
                    log.warn(Source::Stacks, note);
                }
            }
            Err(error) => {
                self.program.stop();
                log.warn(Source::Stacks, &format!("no stacks: {error}"));
            }
        }
    }

    fn poll(&mut self, log: &mut SourceLog) {
        let samples = self.samples.try_iter();
        samples.for_each(|sample| log.recorder.system(SystemEvent::Sample(sample)));
        let dropped = self.program.dropped();
        let new = dropped.saturating_sub(std::mem::replace(&mut self.dropped, dropped));
        log.recorder.lost(Loss::StacksDropped, new);
    }

    fn finish(&mut self, log: &mut SourceLog) {
        self.switch(false, log);
        self.running = None;
        let samples = self.samples.iter();
        samples.for_each(|sample| log.recorder.system(SystemEvent::Sample(sample)));
        self.poll(log);
    }
}
