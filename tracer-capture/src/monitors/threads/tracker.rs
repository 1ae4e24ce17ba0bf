//! Turns the scheduler's records into stretches of one state, and into stalls.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tracer_common::threads::{Record, name_of};
use tracer_store::event::Tid;
use tracer_store::sites::SiteId;
use tracer_store::system::{
    Basis, Stall, StallCause, State, Stay, SystemEvent, Thread, ThreadState,
};

/// Waking an idle core takes up to this long, which is no wait for a core, and counts as sleep.
const WAKING_NS: i64 = 200_000;

/// Everything of a thread before `since_ns` has been handed over.
struct Tracked {
    thread: Thread,
    name: Option<Arc<str>>,
    /// `None` until a record tells. The record that does also tells what it was.
    state: Option<State>,
    /// What `/proc` said, for a thread of which no record comes.
    presumed: Option<State>,
    since_ns: i64,
    /// When it was woken, if it has not run since.
    woken_ns: Option<i64>,
    awaits_gil: bool,
    /// If its stack has been read in this sleep: when, and what that showed.
    asleep_at: Option<(i64, Option<SiteId>)>,
}

pub struct Tracker {
    job: u32,
    threads: FxHashMap<u32, Tracked>,
}

impl Tracker {
    pub fn new(job: u32) -> Self {
        let threads = FxHashMap::default();
        Self { job, threads }
    }

    /// A thread that exists already, and whose records come from `time_ns` on.
    pub fn add(&mut self, (pid, tid): (u32, u32), name: &str, is_running: bool, time_ns: i64) {
        let tracked = self.tracked(pid, tid, time_ns);
        tracked.name = Some(name.into());
        tracked.presumed = Some(match is_running {
            true => State::Running,
            false => State::Sleeping,
        });
    }

    pub fn feed(&mut self, record: &Record, time_ns: i64, out: &mut impl FnMut(SystemEvent)) {
        let tracked = self.tracked(record.pid, record.tid, time_ns);
        let time_ns = time_ns.max(tracked.since_ns);
        tracked.rename(&record.name);
        match record.kind {
            Record::USED_FILE => {
                let took_ns = record.time_ns.saturating_sub(record.since_ns) as i64;
                out(SystemEvent::Stall(Stall {
                    thread: tracked.thread,
                    cause: StallCause::Io,
                    detail: name_of(record.call),
                    times: time_ns - took_ns..time_ns,
                }));
            }
            Record::READY => {
                // A thread may be woken before it has left its core.
                let state = *tracked.state.get_or_insert(State::Sleeping);
                if matches!(state, State::Sleeping | State::Io) {
                    tracked.woken_ns.get_or_insert(time_ns);
                }
            }
            Record::RUNS | Record::RUNS_ON_IDLE_CORE => {
                if record.kind == Record::RUNS_ON_IDLE_CORE {
                    tracked.woken_ns.take_if(|ns| time_ns - *ns <= WAKING_NS);
                }
                tracked.state.get_or_insert(State::Preempted);
                // It had woken by the time that its stack was read.
                tracked.asleep_at.take_if(|it| it.0 > time_ns);
                tracked.cut(time_ns, out);
                tracked.asleep_at = None;
                (tracked.state, tracked.awaits_gil) = (Some(State::Running), false);
            }
            kind => {
                (tracked.state, tracked.woken_ns) = (Some(State::Running), None);
                (tracked.awaits_gil, tracked.asleep_at) = (false, None);
                tracked.cut(time_ns, out);
                tracked.awaits_gil = kind == Record::AWAITS_GIL;
                tracked.state = Some(match kind {
                    Record::PREEMPTED => State::Preempted,
                    Record::AWAITS_IO => State::Io,
                    _ => State::Sleeping,
                });
                if kind == Record::EXITS {
                    self.exit(record, time_ns, out);
                }
            }
        }
    }

    /// The threads that sleep at a place which has not been looked up.
    pub fn unplaced_sleepers(&self) -> impl Iterator<Item = Thread> {
        let sleepers = self
            .threads
            .values()
            .filter(|it| it.is_asleep() && it.asleep_at.is_none());
        sleepers.map(|it| it.thread)
    }

    /// `read_ns` is when the reading of its stack had ended.
    pub fn sleeps_at(&mut self, tid: Tid, site: Option<SiteId>, read_ns: i64) {
        if let Some(tracked) = self.threads.get_mut(&tid.0) {
            tracked.asleep_at = Some((read_ns, site));
        }
    }

    /// `None` for a thread that is not known.
    pub fn is_asleep(&self, tid: Tid) -> Option<bool> {
        self.threads.get(&tid.0).map(Tracked::is_asleep)
    }

    /// Hands over all that lies before `time_ns`, as every record before it has come.
    pub fn flush(&mut self, time_ns: i64, out: &mut impl FnMut(SystemEvent)) {
        (self.threads.values_mut()).for_each(|tracked| tracked.cut(time_ns, out));
    }

    /// Ends what is known, as records are missing after `time_ns`.
    pub fn forget(&mut self, time_ns: i64, out: &mut impl FnMut(SystemEvent)) {
        self.flush(time_ns, out);
        self.threads.clear();
    }

    /// A process is followed for as long as its first thread lives.
    fn exit(&mut self, record: &Record, time_ns: i64, out: &mut impl FnMut(SystemEvent)) {
        let thread = self.threads.remove(&record.tid).map(|it| it.thread);
        if let Some(Thread { child, .. }) = thread.filter(|_| record.pid == record.tid) {
            let others = self.threads.extract_if(|_, it| it.thread.child == child);
            others.for_each(|(_, mut tracked)| tracked.cut(time_ns, out));
        }
    }

    fn tracked(&mut self, pid: u32, tid: u32, time_ns: i64) -> &mut Tracked {
        self.threads.entry(tid).or_insert_with(|| Tracked {
            thread: Thread {
                child: (pid != self.job).then_some(pid),
                tid: Tid(tid),
            },
            name: None,
            state: None,
            presumed: None,
            since_ns: time_ns,
            woken_ns: None,
            awaits_gil: false,
            asleep_at: None,
        })
    }
}

impl Tracked {
    fn is_asleep(&self) -> bool {
        matches!(
            self.state.or(self.presumed),
            Some(State::Sleeping | State::Io)
        )
    }

    fn rename(&mut self, padded: &[u8]) {
        let name = padded.split(|&byte| byte == 0).next().unwrap_or_default();
        if !name.is_empty() && self.name.as_deref().map(str::as_bytes) != Some(name) {
            self.name = Some(String::from_utf8_lossy(name).into());
        }
    }

    /// Hands over the time up to `end_ns`.
    fn cut(&mut self, end_ns: i64, out: &mut impl FnMut(SystemEvent)) {
        if self.awaits_gil && self.since_ns < end_ns {
            out(SystemEvent::Stall(Stall {
                thread: self.thread,
                cause: StallCause::Gil,
                detail: None,
                times: self.since_ns..end_ns,
            }));
        }
        if let Some(woken_ns) = self.woken_ns.take_if(|ns| *ns <= end_ns) {
            self.hand_over(woken_ns, out);
            self.state = Some(State::Preempted);
        }
        self.hand_over(end_ns, out);
    }

    fn hand_over(&mut self, end_ns: i64, out: &mut impl FnMut(SystemEvent)) {
        if self.since_ns >= end_ns {
            return;
        }
        let times = std::mem::replace(&mut self.since_ns, end_ns)..end_ns;
        if self.is_asleep()
            && let Some((_, Some(site))) = self.asleep_at
        {
            out(SystemEvent::Stay(Stay {
                thread: self.thread,
                site,
                basis: Basis::Asleep,
                times: times.clone(),
            }));
        }
        if let Some(state) = self.state.or(self.presumed) {
            out(SystemEvent::State(ThreadState {
                thread: self.thread,
                name: self.name.clone(),
                state,
                times,
            }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const JOB: u32 = 7;
    const FLUSH: u16 = u16::MAX;

    /// Of a thread that `/proc` showed asleep at time 0. Times are in milliseconds.
    fn replay(records: &[(u16, f64)]) -> String {
        let (mut tracker, mut lines) = (Tracker::new(JOB), Vec::new());
        tracker.add((JOB, JOB), "python", false, 0);
        let mut out = |event| {
            let (what, times) = match event {
                SystemEvent::State(it) => (format!("{:?}", it.state), it.times),
                SystemEvent::Stall(it) => (format!("{:?}", it.cause), it.times),
                _ => unreachable!(),
            };
            let [start, end] = [times.start, times.end].map(|ns| ns as f64 / 1e6);
            lines.push(format!("{what} {start}-{end}"));
        };
        for &(kind, ms) in records {
            let (pid, tid, time_ns) = (JOB, JOB, (ms * 1e6) as i64);
            let record = Record {
                pid,
                tid,
                kind,
                ..Record::default()
            };
            match kind {
                FLUSH => tracker.flush(time_ns, &mut out),
                _ => tracker.feed(&record, time_ns, &mut out),
            }
        }
        lines.join(", ")
    }

    #[test]
    fn the_first_record_overrules_what_proc_said() {
        assert_eq!(replay(&[(FLUSH, 2.0)]), "Sleeping 0-2");
        assert_eq!(replay(&[(Record::SLEEPS, 2.0)]), "Running 0-2");
        assert_eq!(replay(&[(Record::RUNS, 2.0)]), "Preempted 0-2");
    }

    #[test]
    fn only_a_quick_start_on_an_idle_core_is_no_wait() {
        let woken = |kind, ms| replay(&[(Record::READY, 1.0), (kind, ms)]);
        let idle = Record::RUNS_ON_IDLE_CORE;
        assert_eq!(woken(idle, 1.125), "Sleeping 0-1.125");
        assert_eq!(woken(idle, 5.0), "Sleeping 0-1, Preempted 1-5");
        assert_eq!(
            woken(Record::RUNS, 1.125),
            "Sleeping 0-1, Preempted 1-1.125"
        );
    }

    #[test]
    fn a_wait_for_the_gil_lasts_until_the_thread_runs_across_a_flush() {
        let records = [
            (Record::AWAITS_GIL, 1.0),
            (Record::READY, 3.0),
            (FLUSH, 2.0),
            (Record::RUNS, 4.0),
            (Record::READY, 5.0),
            (Record::EXITS, 6.0),
            (FLUSH, 9.0),
        ];
        assert_eq!(
            replay(&records),
            "Running 0-1, Gil 1-2, Sleeping 1-2, Gil 2-4, Sleeping 2-3, Preempted 3-4, Running 4-6"
        );
    }
}
