//! The sources that watch a job through the system: thread states, stacks and counters.

use std::sync::Arc;

use super::ledger::Ledger;
use super::options::{Level, Options};
use crate::job::Job;
use crate::{counters, stacks, threads};

/// One such source. It never fails a capture: it tells the ledger when it is live, and why not.
pub trait Monitor {
    /// Follows the operators as they are switched on and off. Once off, it has handed over all that
    /// it saw, and costs the job nothing.
    fn switch(&mut self, is_on: bool, ledger: &mut Ledger);

    /// Hands over what it has seen. This comes about every 10 ms, and holds up the other sources.
    fn poll(&mut self, ledger: &mut Ledger);

    /// The window has closed.
    fn finish(&mut self, ledger: &mut Ledger) {
        self.switch(false, ledger);
    }
}

pub struct Monitors {
    all: Vec<Box<dyn Monitor>>,
    is_on: bool,
}

impl Monitors {
    pub fn new(job: &Arc<Job>, options: &Options, ledger: &mut Ledger) -> Self {
        let mut all = Vec::new();
        if options.system && options.level != Level::Minimal {
            all.extend(threads::monitor(job, ledger));
            all.extend(counters::monitor(job, ledger));
        }
        if options.stacks {
            all.extend(stacks::monitor(job, ledger));
        }
        Self { all, is_on: false }
    }

    pub fn switch(&mut self, is_on: bool, ledger: &mut Ledger) {
        if std::mem::replace(&mut self.is_on, is_on) != is_on {
            self.all.iter_mut().for_each(|it| it.switch(is_on, ledger));
        }
    }

    pub fn poll(&mut self, ledger: &mut Ledger) {
        self.all.iter_mut().for_each(|it| it.poll(ledger));
    }

    pub fn finish(&mut self, ledger: &mut Ledger) {
        self.all.drain(..).for_each(|mut it| it.finish(ledger));
    }
}
