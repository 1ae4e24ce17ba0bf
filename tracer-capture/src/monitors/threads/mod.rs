//! The states of the threads of a job and its descendants, and their waits for the GIL and files.

mod btf;
mod polled;
mod program;
mod stays;
mod tracker;

use std::sync::Arc;

use anyhow::Result;
use tracer_common::threads::Record;
use tracer_process::job::{Job, Namespace};
use tracer_process::python::Interpreter;
use tracer_store::Source;
use tracer_store::losses::Loss;

use self::polled::Polled;
use self::program::Program;
use self::stays::Stays;
use self::tracker::Tracker;
use super::Monitor;
use crate::ring;
use crate::source_log::SourceLog;

const RECORDS_A_POLL: usize = 32 << 10;
/// A stretch that goes on is cut this often, so that it reaches the disk.
const FLUSH_NS: i64 = 1_000_000_000;
/// A record is in the ring within this long of its time.
const LATENESS_NS: i64 = 20_000_000;

struct Threads {
    job: Arc<Job>,
    namespace: Namespace,
    program: Program,
    tracker: Tracker,
    stays: Stays,
    sources: Vec<Source>,
    is_on: bool,
    flushed_ns: i64,
    latest_ns: i64,
    /// Dropped records in all, and those before the latest that was read.
    dropped: u64,
    dropped_before: u32,
}

pub fn monitor(job: &Arc<Job>, log: &mut SourceLog) -> Option<Box<dyn Monitor>> {
    let namespace = job.namespace().ok()?;
    let mut sources = vec![Source::ThreadStates, Source::FileIo];
    // In every release, the GIL holds the only futexes in `_PyRuntime`.
    let gil = Interpreter::find(job).map(|it| it.map(|python| python.runtime));
    let futexes = gil.as_ref().ok().cloned().flatten();
    sources.extend(futexes.is_some().then_some(Source::Gil));
    let program = Program::load(namespace.inode, futexes.unwrap_or_default());
    let Ok(program) = program.inspect_err(|error| warn(&sources, &error.to_string(), log)) else {
        // In another namespace, `/proc` knows the threads by other ids than their spans have.
        return (namespace.pid == job.pid()).then(|| Box::new(Polled::new(job)) as _);
    };
    if let Err(error) = gil
        && !job.has_exited()
    {
        log.warn(Source::Gil, &format!("no GIL waits: {error:#}"));
    }
    Some(Box::new(Threads {
        job: Arc::clone(job),
        namespace,
        program,
        tracker: Tracker::new(namespace.pid),
        stays: Stays::default(),
        sources,
        is_on: false,
        flushed_ns: 0,
        latest_ns: 0,
        dropped: 0,
        dropped_before: 0,
    }))
}

/// Loads and attaches the programs, to follow nobody.
pub fn try_out() -> Result<()> {
    Program::load(0, 0..0)?.attach()
}

fn warn(sources: &[Source], reason: &str, log: &mut SourceLog) {
    let note = format!("no thread states, GIL waits or file I/O: {reason}");
    sources.iter().for_each(|&it| log.warn(it, &note));
}

impl Threads {
    fn start(&mut self, log: &mut SourceLog) -> Result<()> {
        self.program.attach()?;
        self.survey(&Arc::clone(&self.job), log)?;
        self.flushed_ns = log.clock.now();
        (self.sources.iter()).for_each(|&source| log.live(source, self.flushed_ns));
        Ok(())
    }

    /// A process is followed before its threads and children are listed, so none slips between.
    fn survey(&mut self, process: &Job, log: &SourceLog) -> Result<()> {
        let namespace = process.namespace().ok();
        let Some(Namespace { pid, .. }) = namespace.filter(|it| it.inode == self.namespace.inode)
        else {
            return Ok(());
        };
        self.program.follow(pid)?;
        let since_ns = log.clock.now();
        for status in process.threads().filter_map(|it| it.status().ok()) {
            let tid = status.nspid.and_then(|it| it.last().copied());
            let ids = (pid, tid.unwrap_or(status.pid) as u32);
            if !status.state.starts_with(['Z', 'X']) {
                let is_running = status.state.starts_with('R');
                self.tracker.add(ids, &status.name, is_running, since_ns);
            }
        }
        (process.children()).try_for_each(|child| self.survey(&child, log))
    }

    /// Returns whether every record so far has been read.
    fn drain(&mut self, limit: usize, log: &mut SourceLog) -> bool {
        let is_empty = self.program.drain(limit, |record| {
            let time_ns = log.clock.since_epoch(record.time_ns);
            if record.dropped > self.dropped_before {
                self.dropped_before = record.dropped;
                let out = &mut |event| log.recorder.system(event);
                self.tracker.forget(self.latest_ns, out);
                log.missed(&self.sources, self.latest_ns..time_ns);
            }
            if record.kind == Record::EXITS && record.tid == self.namespace.pid {
                log.exit.wait_status = Some(record.call.into());
            }
            let out = &mut |event| log.recorder.system(event);
            self.tracker.feed(&record, time_ns, out);
            self.latest_ns = time_ns;
        });
        let dropped = self.program.dropped();
        let new = dropped.saturating_sub(std::mem::replace(&mut self.dropped, dropped));
        log.recorder.lost(Loss::StatesDropped, new);
        is_empty && dropped as u32 == self.dropped_before
    }

    fn stop(&mut self, log: &mut SourceLog) {
        let end_ns = log.clock.now();
        self.program.detach();
        let is_whole = self.drain(usize::MAX, log);
        let end_ns = if is_whole { end_ns } else { self.latest_ns };
        self.dropped_before = self.dropped as u32;
        let out = &mut |event| log.recorder.system(event);
        self.tracker.forget(end_ns, out);
        (self.sources.iter()).for_each(|&source| log.ended(source, end_ns));
    }
}

impl Monitor for Threads {
    fn switch(&mut self, is_on: bool, log: &mut SourceLog) {
        if std::mem::replace(&mut self.is_on, is_on) == is_on {
            return;
        }
        if !is_on {
            self.stop(log);
        } else if let Err(error) = self.start(log) {
            self.switch(false, log);
            let reason = format!("the kernel refused: {}", ring::reason(&error));
            warn(&self.sources, &reason, log);
        }
    }

    fn poll(&mut self, log: &mut SourceLog) {
        let whole_ns = log.clock.now() - LATENESS_NS;
        if !self.is_on || !self.drain(RECORDS_A_POLL, log) {
            return;
        }
        let job = log.has_started(Source::Stacks).then_some(&*self.job);
        self.stays.look(&mut self.tracker, job, log);
        if whole_ns - self.flushed_ns >= FLUSH_NS {
            self.flushed_ns = whole_ns;
            let out = &mut |event| log.recorder.system(event);
            self.tracker.flush(whole_ns, out);
        }
    }
}
