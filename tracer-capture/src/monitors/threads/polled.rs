//! Finds where threads are between operators when the scheduler cannot be watched, as without root.
//! Each look stands for the time since the last, and `/proc` says whether the thread sleeps.

use std::cmp::Reverse;
use std::sync::Arc;

use tracer_process::job::Job;
use tracer_store::event::Tid;
use tracer_store::system::{Basis, Stay, SystemEvent, Thread};

use super::FLUSH_NS;
use super::stays::{LONGEST_NS, QUIET_NS, READS_A_POLL};
use crate::monitors::Monitor;
use crate::source_log::SourceLog;

/// As many as have their turn before a look would stand for too long.
const MOST_THREADS: usize = 16;

struct Watched {
    tid: Tid,
    /// When it last began a span.
    active_ns: i64,
    /// The time up to which it is accounted for.
    known_ns: i64,
    /// It grows for as long as the looks agree.
    stay: Option<Stay>,
}

pub struct Polled {
    job: Arc<Job>,
    /// The Python threads that have last run operators.
    threads: Vec<Watched>,
    is_on: bool,
}

impl Polled {
    pub fn new(job: &Arc<Job>) -> Self {
        Self {
            job: Arc::clone(job),
            threads: Vec::new(),
            is_on: false,
        }
    }

    fn keep(&mut self, is_kept: impl Fn(usize, &Watched) -> bool, log: &mut SourceLog) {
        for (place, mut thread) in std::mem::take(&mut self.threads).into_iter().enumerate() {
            match is_kept(place, &thread) {
                true => self.threads.push(thread),
                false => thread.hand_over(log),
            }
        }
    }
}

impl Monitor for Polled {
    fn switch(&mut self, is_on: bool, log: &mut SourceLog) {
        self.is_on = is_on;
        self.keep(|_, _| is_on, log);
    }

    fn poll(&mut self, log: &mut SourceLog) {
        if !self.is_on {
            return;
        }
        let (now_ns, mut active) = (log.clock.now(), std::mem::take(&mut log.active_ns));
        active.retain(|&tid, _| log.sites.knows(Thread { child: None, tid }, None, now_ns));
        self.keep(|_, it| !active.contains_key(&it.tid), log);
        self.threads
            .extend(active.iter().map(|(&tid, &ns)| Watched {
                tid,
                active_ns: ns,
                known_ns: ns,
                stay: None,
            }));
        self.threads.sort_by_key(|it| Reverse(it.active_ns));
        self.keep(|place, _| place < MOST_THREADS, log);

        // They take turns.
        self.threads.sort_by_key(|it| it.known_ns);
        let mut gone = Vec::new();
        let is_quiet = |it: &&mut Watched| now_ns - it.known_ns >= QUIET_NS;
        for thread in self.threads.iter_mut().filter(is_quiet).take(READS_A_POLL) {
            match self.job.is_running(thread.tid.0) {
                Some(true) => thread.look(Basis::Sampled, now_ns, log),
                Some(false) => thread.look(Basis::Asleep, now_ns, log),
                None => gone.push(thread.tid),
            }
        }
        self.keep(|_, it| !gone.contains(&it.tid), log);
    }
}

impl Watched {
    fn look(&mut self, basis: Basis, now_ns: i64, log: &mut SourceLog) {
        let (child, tid) = (None, self.tid);
        let thread = Thread { child, tid };
        let since_ns = std::mem::replace(&mut self.known_ns, now_ns).max(now_ns - LONGEST_NS);
        let Some(site) = log.sites.read(thread, &mut log.recorder) else {
            return;
        };
        match &mut self.stay {
            Some(it)
                if (it.site, it.basis, it.times.end) == (site, basis, since_ns)
                    && now_ns - it.times.start < FLUSH_NS =>
            {
                it.times.end = now_ns;
            }
            _ => {
                self.hand_over(log);
                self.stay = Some(Stay {
                    thread,
                    site,
                    basis,
                    times: since_ns..now_ns,
                });
            }
        }
    }

    fn hand_over(&mut self, log: &mut SourceLog) {
        if let Some(stay) = self.stay.take() {
            log.recorder.system(SystemEvent::Stay(stay));
        }
    }
}
