//! The sources that watch a job through the system: thread states, stacks and counters.

mod counters;
pub mod stacks;
pub mod threads;

use std::sync::Arc;

use tracer_process::job::Job;

use crate::options::Options;
use crate::source_log::SourceLog;

/// One such source. It never fails a capture: it tells the log when it is live, and why not.
pub trait Monitor {
    /// Follows the operators as they are switched on and off. Once off, it has handed over all that
    /// it saw, and takes none of the job's time.
    fn switch(&mut self, is_on: bool, log: &mut SourceLog);

    /// Hands over what it has seen. This comes about every 10 ms, and holds up the other sources.
    fn poll(&mut self, log: &mut SourceLog);

    /// The window has closed.
    fn finish(&mut self, log: &mut SourceLog) {
        self.switch(false, log);
    }
}

/// Each starts when it is first switched on, or says why it cannot.
type Start = fn(&Arc<Job>, &mut SourceLog) -> Option<Box<dyn Monitor>>;

pub struct Monitors {
    job: Arc<Job>,
    unstarted: Vec<Start>,
    all: Vec<Box<dyn Monitor>>,
    is_on: bool,
}

impl Monitors {
    pub fn new(job: &Arc<Job>, options: &Options) -> Self {
        let wanted: [(bool, Start); 3] = [
            (options.watches_system(), counters::monitor),
            (options.watches_system(), threads::monitor),
            (options.stacks, stacks::monitor),
        ];
        let unstarted = wanted.into_iter().filter(|it| it.0).map(|it| it.1);
        Self {
            job: Arc::clone(job),
            unstarted: unstarted.collect(),
            all: Vec::new(),
            is_on: false,
        }
    }

    /// Returns whether that is a change.
    pub fn switch(&mut self, is_on: bool, log: &mut SourceLog) -> bool {
        if std::mem::replace(&mut self.is_on, is_on) == is_on {
            return false;
        }
        let started = self.unstarted.drain(..);
        self.all
            .extend(started.filter_map(|start| start(&self.job, log)));
        self.all.iter_mut().for_each(|it| it.switch(is_on, log));
        true
    }

    pub fn poll(&mut self, log: &mut SourceLog) {
        self.all.iter_mut().for_each(|it| it.poll(log));
    }

    pub fn finish(&mut self, log: &mut SourceLog) {
        self.unstarted.clear();
        self.all.drain(..).for_each(|mut it| it.finish(log));
    }
}
