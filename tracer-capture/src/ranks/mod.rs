//! Runs a session for each rank of a process tree, and decides when the capture is over.

mod alignment;
mod assignment;
pub mod output;
pub mod status;
mod step_sharing;
pub mod tree;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow};
use tracer_join::Recorder;
use tracer_process::job::{Hint, Job};
use tracer_store::Process;
use tracer_store::writer::Attempt;

use self::alignment::Numbering;
use self::output::Output;
use self::status::{RankStatus, Seen};
use self::step_sharing::StepSharing;
use self::tree::Tree;
use crate::console::say;
use crate::interrupt::Interrupt;
use crate::options::Options;
use crate::probes::Probes;
use crate::session::Start;
use crate::session::mailbox::{Instructions, Mailbox, Work};
use crate::session::thread::{Outcome, SessionSetup};

const POLL: Duration = Duration::from_millis(10);
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// The same, while every process that is recorded is at work.
const CALM_LOOK_EVERY: Duration = Duration::from_millis(500);
/// How long a worker is waited for once all the others have been recorded.
const LATE_LIMIT: Duration = Duration::from_secs(60);
/// For how long a process that `--ranks` leaves out may still turn out to be a launcher.
const DOUBT: Duration = Duration::from_secs(30);

/// The coordinator's end of a session that runs.
struct SessionHandle<'scope> {
    job: Arc<Job>,
    /// As of the last look that found it.
    seen: Seen,
    status: RankStatus,
    /// Set for the command that we started, until it has loaded libtorch or CUDA.
    is_presumed: bool,
    mailbox: Mailbox,
    numbering: Numbering,
    started: Instant,
    /// Since when its rank has seemed to be another capture's.
    contested: Option<Instant>,
    interrupt: Interrupt,
    thread: ScopedJoinHandle<'scope, Result<Outcome>>,
}

impl SessionHandle<'_> {
    fn dismiss(&self) {
        self.interrupt.dismiss();
        self.mailbox.messages().instructions.is_refused = true;
    }
}

/// What is known of a rank that has been recorded.
struct Recorded {
    next: Attempt,
    /// Whether its capture has run its course, so that another process of it is not wanted.
    is_over: bool,
}

struct Coordinator<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    options: &'env Options,
    interrupt: &'env Interrupt,
    tree: Tree,
    output: Output<'env>,
    /// Loaded before the job was touched, for whoever comes first.
    probes: Option<Result<Probes>>,
    sessions: Vec<SessionHandle<'scope>>,
    sharing: StepSharing,
    recorded: BTreeMap<u32, Recorded>,
    /// The processes that have had a session, each with whether it was a rank's.
    tried: BTreeMap<u32, bool>,
    /// The processes whose rank has been said to be another's.
    warned: BTreeSet<u32>,
    /// The steps of scripts that ran before the job, after which all of its ranks count on.
    prologue_steps: i64,
    /// What each process that has been on trial must show.
    needs: BTreeMap<u32, Work>,
    /// The variable in which the launcher gives the ranks.
    variable: Option<&'static str>,
    /// The ranks that `--ranks` has left out.
    unselected: BTreeSet<u32>,
    refusal: Option<Error>,
    /// Whether a rank's capture has ended while it still runs, so that waiting would not help.
    is_done: bool,
    failure: Option<Error>,
}

/// `start` is how the tree's processes are met, unless they are all still to come. Returns whether
/// anything was recorded. It is no error if `--ranks` left nothing to.
pub fn record<'a>(
    tree: Tree,
    start: Option<Start>,
    (options, interrupt): (&'a Options, &'a Interrupt),
    probes: Result<Probes>,
    output: Output<'a>,
) -> Result<bool> {
    thread::scope(|scope| {
        let mut coordinator = Coordinator {
            scope,
            options,
            interrupt,
            tree,
            output,
            probes: Some(probes),
            sessions: Vec::new(),
            sharing: StepSharing::default(),
            recorded: BTreeMap::new(),
            tried: BTreeMap::new(),
            warned: BTreeSet::new(),
            prologue_steps: 0,
            needs: BTreeMap::new(),
            variable: None,
            unselected: BTreeSet::new(),
            refusal: None,
            is_done: false,
            failure: None,
        };
        match start {
            Some(Start::Running) => coordinator.arrange(true),
            Some(start) => coordinator.presume(start),
            None => {}
        }
        coordinator.follow();
        coordinator.conclude()
    })
}

impl Coordinator<'_, '_> {
    fn follow(&mut self) {
        let (mut looked, mut idle_since, mut done_since) = (Instant::now(), None, None);
        loop {
            self.collect();
            let has_ranks = self.sessions.iter().any(|it| it.status.number().is_some());
            let since =
                |since: Option<_>, holds: bool| holds.then(|| since.unwrap_or_else(Instant::now));
            idle_since = since(
                idle_since,
                !has_ranks && self.recorded.is_empty() && !self.unselected.is_empty(),
            );
            done_since = since(done_since, !has_ranks && self.is_done);
            let is_over = self.is_over()
                || idle_since.is_some_and(|it| it.elapsed() > DOUBT)
                || done_since.is_some_and(|it| !self.awaits(it));
            if is_over && self.sessions.is_empty() {
                return;
            }
            if is_over && !self.is_over() {
                self.sessions.iter().for_each(SessionHandle::dismiss);
            } else {
                let is_calm = has_ranks
                    && self
                        .sessions
                        .iter()
                        .all(|it| it.seen.work == Work::StepsOrKernels);
                if looked.elapsed() >= if is_calm { CALM_LOOK_EVERY } else { LOOK_EVERY } {
                    self.tree.look();
                    looked = Instant::now();
                }
                self.arrange(false);
            }
            let stayed = self
                .align_steps()
                .and_then(|()| self.output.registration.stay());
            if let Err(error) = stayed {
                self.failure.get_or_insert(error.into());
            }
            thread::sleep(POLL);
        }
    }

    /// Whether no session may start any more.
    fn is_over(&self) -> bool {
        self.interrupt.is_raised() || self.failure.is_some() || self.tree.has_exited()
    }

    /// Whether a worker is still on its way, although the others have been done with `since` then.
    fn awaits(&self, since: Instant) -> bool {
        let is_due = |it: &&Hint| {
            Some(it.variable) == self.variable
                && self.options.selects(it.number)
                && !self.recorded.contains_key(&it.number)
        };
        let may_be_one = |it: &SessionHandle<'_>| {
            matches!(
                it.status,
                RankStatus::Trial {
                    needs: Work::Operators,
                    ..
                }
            ) && !it.seen.is_asleep
        };
        (self.tree.starting.iter().any(|it| is_due(&it)) || self.sessions.iter().any(may_be_one))
            && since.elapsed() < LATE_LIMIT
    }

    fn conclude(self) -> Result<bool> {
        if let Some(failure) = self.failure {
            return Err(failure);
        }
        let is_late =
            |it: &&Hint| Some(it.variable) == self.variable && self.options.selects(it.number);
        for Hint { number, .. } in self.tree.starting.iter().filter(is_late) {
            if !self.recorded.contains_key(number) && !self.tree.has_exited() {
                say(&format!(
                    "warning: rank {number} is not in the trace: it has loaded none of libtorch, TensorFlow, JAX and CUDA"
                ));
            }
        }
        if !self.recorded.is_empty() {
            return Ok(self.output.registration.finish().map(|()| true)?);
        }
        let is_guest = self.output.is_guest;
        self.output.withdraw();
        match self.refusal {
            Some(refusal) => Err(refusal),
            None if !self.unselected.is_empty() => Ok(false),
            None if is_guest => Err(anyhow!(
                "nothing was recorded: another capture writes {}, and no process here has a \
                 rank. Choose another path with -o",
                self.options.shown_output()
            )),
            None => Err(anyhow!(
                "nothing was recorded: none of the job's processes loaded libtorch or used CUDA"
            )),
        }
    }

    /// The command is traced from its first kernel, in case it is the job itself.
    fn presume(&mut self, start: Start) {
        let root = Arc::clone(&self.tree.roots[0]);
        let hint = root.hint().map(|it| it.number);
        let seen = Seen {
            is_given: true,
            hint,
            ..Seen::default()
        };
        let status = hint.map_or(RankStatus::Guess(0), RankStatus::Rank);
        self.start(root, (seen, status), start);
    }

    fn start(&mut self, job: Arc<Job>, (seen, status): (Seen, RankStatus), start: Start) {
        let pid = job.pid();
        let is_sole_root = seen.is_given && self.tree.roots.len() == 1;
        if matches!(status, RankStatus::Rank(_)) && !seen.is_given {
            self.variable = self.variable.or(job.hint().map(|it| it.variable));
        }
        let process = Process {
            rank: 0,
            pid,
            host: self.output.host.clone(),
            command: job.command(),
            tool: "systrace",
            level: self.options.level.name(),
        };
        let registration = &self.output.registration;
        let was_running = matches!(start, Start::Running);
        let is_aligned = was_running && seen.is_in_lockstep(status);
        let mailbox = Mailbox::new(Instructions {
            place: status.number().and_then(|it| self.free_place(it, None)),
            shift: Some(0).filter(|_| !is_aligned),
            must_wait: was_running,
            ..Instructions::default()
        });
        let setup = SessionSetup {
            job: Arc::clone(&job),
            recorder: Recorder::aside(
                Arc::clone(&registration.trace),
                process,
                registration.tag.clone(),
            ),
            is_sole_root,
            probes: self.probes.take(),
            interrupt: self.interrupt.for_one_session(),
            mailbox: mailbox.clone(),
        };
        let (options, interrupt) = (self.options, setup.interrupt.clone());
        self.sessions.push(SessionHandle {
            is_presumed: matches!(start, Start::Launched(..)),
            numbering: Numbering {
                was_running,
                ..Numbering::default()
            },
            thread: self.scope.spawn(move || setup.run(start, options)),
            started: Instant::now(),
            contested: None,
            job,
            seen,
            status,
            mailbox,
            interrupt,
        });
    }

    /// Takes in the outcomes of the sessions that have ended.
    fn collect(&mut self) {
        let ended: Vec<_> = self
            .sessions
            .extract_if(.., |it| it.thread.is_finished())
            .collect();
        for session in ended {
            let (pid, number) = (session.job.pid(), session.status.number());
            let is_alone =
                self.sessions.is_empty() && session.seen.is_given && self.tree.roots.len() == 1;
            let who = number.map_or(format!("process {pid}"), |it| format!("rank {it}"));
            let outcome = session.thread.join();
            let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("{who}'s capture failed")));
            let instructions = session.mailbox.messages().instructions.clone();
            let is_spent = !instructions.must_end && !matches!(outcome, Ok(Outcome::Dismissed));
            self.tried.insert(pid, number.is_some() && is_spent);
            match outcome {
                Ok(Outcome::Recorded {
                    rank,
                    mut next,
                    has_exited,
                }) => {
                    let is_own = matches!(session.status, RankStatus::Rank(_));
                    let runs_on = !has_exited && is_spent;
                    let is_over = runs_on && (is_own || session.seen.work > Work::Little);
                    self.is_done |= runs_on;
                    if session.mailbox.messages().work < Work::StepsOrKernels {
                        next.first_step = instructions.place.map_or(0, |it| it.attempt.first_step);
                    }
                    if !is_own && has_exited {
                        self.prologue_steps = self.prologue_steps.max(next.first_step);
                    }
                    self.recorded.insert(rank, Recorded { next, is_over });
                    self.sharing.keep(session.numbering);
                }
                Ok(Outcome::Nothing(reason)) if number.is_some() => {
                    self.is_done |= !session.job.has_exited();
                    if !is_alone {
                        say(&format!("warning: {who} is not in the trace: {reason:#}"));
                    }
                    self.refusal.get_or_insert(reason);
                }
                Ok(Outcome::Nothing(_) | Outcome::Dismissed) => {}
                Err(error) => {
                    if !self.sessions.is_empty() {
                        say(&format!(
                            "error: {who}'s capture has failed, and the others go on: {error:#}"
                        ));
                    }
                    self.failure.get_or_insert(error);
                }
            }
        }
    }
}
