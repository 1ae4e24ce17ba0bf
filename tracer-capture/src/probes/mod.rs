//! The eBPF half of a capture: plans sites, attaches to them, and reads their hits.

pub mod collectives;
pub mod frames;
mod groups;
mod multi;
mod operators;
pub mod plan;
mod program;
mod ranges;
mod trial;

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use tracer_common::probe::{Action, Cookie, Hit, Tag};
use tracer_join::Recorder;
use tracer_process::job::memory::Memory;
use tracer_process::job::{Job, Namespace};
use tracer_store::collectives::{Call, Course};
use tracer_store::event::{HostEvent, Tid};
use tracer_store::losses::Loss;
use tracer_store::names::Names;
use tracer_store::system::{Stall, SystemEvent};

use self::collectives::Collectives;
use self::frames::{Frames, Sink};
use self::groups::{Group, Groups};
use self::plan::{Part, Plan, Role, Scope};
use self::program::{Point, Program};
use crate::clock::Clock;

const HITS_A_DRAIN: usize = 32 << 10;
const FORK_SEARCH_NS: i64 = 400_000_000;

/// How far a drain got.
pub struct Drained {
    /// Hits before this time have been handed over, but for any that a thread was still writing.
    pub reached_ns: i64,
    /// The drain stopped at its limit.
    pub more: bool,
    /// When hits were being dropped.
    pub gap: Option<Range<i64>>,
}

#[derive(Clone, Copy, Default)]
pub struct Wanted {
    /// Whether uprobes also serve for what the sidecar would see: PyTorch's steps and operators.
    pub torch: bool,
    pub ops: bool,
    /// Whether launches and copies are probed along with the ops.
    pub launches: bool,
}

struct Probed {
    group: Group,
    part: Option<Part>,
    /// What its dropped starts are counted as, and how many have been.
    loss: Loss,
    dropped: u64,
}

/// Dropping this removes every probe from the job.
pub struct Probes {
    program: Program,
    frames: Frames,
    collectives: Collectives,
    groups: Groups,
    /// By function number.
    functions: Vec<Probed>,
    pid: u32,
    wanted: Wanted,
    /// Attaching and removing take time, so hits of operators and calls count from here.
    ops_from_ns: i64,
    /// The same for the probes of stalls, and of collectives.
    stalls_from_ns: i64,
    collectives_from_ns: i64,
    hits: u64,
    /// Dropped hits in all, and those before the latest hit that was read.
    dropped: u64,
    dropped_before: u64,
    latest_ns: i64,
    latest_collective_ns: i64,
    /// The job's children, as of the last search.
    children: Vec<u32>,
    searched_ns: i64,
}

impl Probes {
    pub fn load() -> Result<Self> {
        Ok(Self {
            program: Program::load()?,
            frames: Frames::default(),
            collectives: Collectives::default(),
            groups: Groups::default(),
            functions: Vec::new(),
            pid: 0,
            wanted: Wanted::default(),
            ops_from_ns: i64::MAX,
            stalls_from_ns: i64::MAX,
            collectives_from_ns: i64::MAX,
            hits: 0,
            dropped: 0,
            dropped_before: 0,
            latest_ns: 0,
            latest_collective_ns: 0,
            children: Vec::new(),
            searched_ns: 0,
        })
    }

    /// Whether some probes are still being removed.
    pub fn is_closing(&self) -> bool {
        self.groups.is_closing()
    }

    pub fn hits(&self) -> u64 {
        self.hits
    }

    /// The time of the last hit that was read.
    pub fn latest_ns(&self) -> i64 {
        self.latest_ns
    }

    pub fn scope(&self) -> Scope {
        if self.program.multi().is_some() {
            Scope::Everything
        } else {
            Scope::Common
        }
    }

    pub fn attach(&mut self, job: &Job, file: File, plan: &Plan, names: &mut Names) -> Result<()> {
        let mut groups = BTreeMap::<Group, Vec<_>>::new();
        for function in &plan.functions {
            let role = function.role.map_name(|name| names.intern(name));
            let number = self.frames.add_function(role);
            self.functions.push(Probed {
                group: Group::of(function),
                part: match role {
                    Role::Collective(part) => Some(part),
                    _ => None,
                },
                loss: match role {
                    Role::Span { .. } | Role::Other => Loss::ProbeSpanDropped,
                    Role::Call { .. } => Loss::ProbeCallDropped,
                    Role::Stall { .. } => Loss::ProbeStallDropped,
                    Role::Collective(_) => Loss::ProbeCollectiveDropped,
                },
                dropped: 0,
            });
            let sites = function.sites.iter().map(|site| Point {
                file_offset: site.file_offset,
                semaphore: site.semaphore,
                cookie: Cookie::new(Tag::new(site.action, number), site.condition),
            });
            groups.entry(Group::of(function)).or_default().extend(sites);
        }
        let file = Arc::new(file);
        for (group, sites) in groups {
            self.groups.add(group, Arc::clone(&file), sites);
        }
        self.pid = job.pid();
        // Afresh, as the job may have replaced itself.
        self.collectives.memory = Memory::open(job).ok();
        self.apply()
    }

    pub fn arrange(&mut self, wanted: Wanted, clock: &Clock) -> Result<()> {
        self.wanted = wanted;
        let applied = self.apply();
        self.ops_from_ns = if wanted.ops {
            self.ops_from_ns.min(clock.now())
        } else {
            i64::MAX
        };
        applied
    }

    /// Switches the probes of stalls, which do not depend on what records the operators.
    pub fn watch_stalls(&mut self, is_on: bool, clock: &Clock) -> Result<()> {
        self.frames.forget_stalls();
        self.stalls_from_ns = if is_on { clock.now() } else { i64::MAX };
        self.apply()
    }

    /// The same for the probes of collectives.
    pub fn watch_collectives(&mut self, is_on: bool, clock: &Clock) -> Result<()> {
        self.collectives.take_running();
        self.collectives_from_ns = if is_on { clock.now() } else { i64::MAX };
        self.apply()
    }

    /// The collectives that gloo is in. Those of a job that hung before we came had no hit, and
    /// show only on its threads' stacks. Call it when every hit has been read.
    pub fn unfinished_collectives(&mut self, job: &Job, now_ns: i64) -> Vec<Call> {
        const SILENCE_NS: i64 = 500_000_000;
        let mut calls = self.collectives.take_running();
        if !calls.is_empty()
            || now_ns - SILENCE_NS < self.collectives_from_ns.max(self.latest_collective_ns)
        {
            return calls;
        }
        let algorithms = self.functions.iter().filter_map(|it| match it.part? {
            Part::Gloo {
                operation, address, ..
            } => Some((operation, address)),
            _ => None,
        });
        let (operations, addresses): (Vec<_>, Vec<_>) = algorithms.unzip();
        let asleep = job
            .asleep_in("libtorch_cpu.so", &addresses)
            .unwrap_or_default();
        calls.extend(asleep.into_iter().map(|(tid, place)| Call {
            tid: Tid(tid),
            start_ns: self.collectives_from_ns.max(self.latest_collective_ns),
            detail: operations[place].into(),
            course: Course::Open,
        }));
        calls
    }

    /// Gives up the operators that are open, before their probes go.
    pub fn abandon_ops(
        &mut self,
        time_ns: i64,
        recorder: &mut Recorder,
        route: impl FnMut(HostEvent),
    ) {
        let is_gone = |function: u32| !self.functions[function as usize].group.is_for_steps();
        self.frames
            .abandon_functions(is_gone, time_ns, &mut Output { recorder, route });
    }

    /// A launch takes at most one trap, once the driver's probes are known to see them all.
    fn apply(&mut self) -> Result<()> {
        let Wanted {
            torch,
            ops,
            launches,
        } = self.wanted;
        let runtime_launches = launches && !self.frames.driver_sees_launches();
        let stalls = self.stalls_from_ns != i64::MAX;
        let collectives = self.collectives_from_ns != i64::MAX;
        let is_wanted = |group| match group {
            Group::Steps { has_stub } => torch || !has_stub,
            Group::Ops { has_stub } => ops && (torch || !has_stub),
            Group::Catches => torch || stalls || collectives,
            Group::Stalls => stalls,
            Group::Collectives => collectives,
            Group::Syncs => ops,
            Group::Submissions => ops && launches,
            Group::RuntimeLaunches => ops && runtime_launches,
        };
        self.groups.arrange(&mut self.program, self.pid, is_wanted)
    }

    /// To be repeated. Clears from the job's new children the breakpoints that they have inherited.
    pub fn spare_children(&mut self, job: &Job, now_ns: i64) {
        let is_due = now_ns - self.searched_ns >= FORK_SEARCH_NS;
        if is_due && self.groups.is_attached() && !self.groups.is_sweeping() {
            let children: Vec<_> = job.children().map(|it| it.pid()).collect();
            if children.iter().any(|it| !self.children.contains(it)) {
                self.groups.sweep(&self.program, self.pid);
            }
            (self.children, self.searched_ns) = (children, now_ns);
        }
    }

    pub fn start(&mut self, job: Namespace) -> Result<()> {
        self.program.record(Some(job))
    }

    /// Stops recording, and starts to remove the probes.
    pub fn stop(&mut self) -> Result<()> {
        let stopped = self.program.record(None);
        self.groups.close(|_| true);
        stopped
    }

    pub fn drain(
        &mut self,
        clock: &Clock,
        recorder: &mut Recorder,
        route: impl FnMut(HostEvent),
    ) -> Result<Drained> {
        let out = &mut Output { recorder, route };
        let (now_ns, mut count, mut gap) = (clock.now(), 0, None::<Range<i64>>);
        let dropped = self.program.dropped()?;
        let emptied = self.program.drain(HITS_A_DRAIN, |record| {
            count += 1;
            let Some((hit, name)) = record.split_at_checked(size_of::<Hit>()) else {
                return out.lost(Loss::UnknownProbe);
            };
            let hit: Hit = bytemuck::pod_read_unaligned(hit);
            let time_ns = clock.since_epoch(hit.time_ns);
            if hit.dropped > self.dropped_before {
                self.dropped_before = hit.dropped;
                self.frames.abandon(self.latest_ns, out);
                self.collectives.take_running();
                gap = Some(gap.as_ref().map_or(self.latest_ns, |gap| gap.start)..time_ns);
            }
            let Some(function) = self.functions.get_mut(hit.tag.function() as usize) else {
                return out.lost(Loss::UnknownProbe);
            };
            let from_ns = match function.group {
                group if group.is_for_steps() => 0,
                Group::Stalls => self.stalls_from_ns,
                Group::Collectives => self.collectives_from_ns,
                _ => self.ops_from_ns,
            };
            let collective = match function.part {
                _ if time_ns < from_ns => None,
                Some(part) => {
                    self.latest_collective_ns = time_ns;
                    self.collectives.feed(part, &hit, time_ns, name)
                }
                None => {
                    self.frames.feed(&hit, time_ns, name, out);
                    let is_catch = hit.tag.action() == Some(Action::Catch);
                    is_catch
                        .then(|| self.collectives.catch(&hit, time_ns))
                        .flatten()
                }
            };
            collective
                .into_iter()
                .for_each(|it| out.recorder.collective(it));
            self.latest_ns = time_ns;
        });
        let more = count == HITS_A_DRAIN;
        self.hits += count as u64;

        // A job that fell idle with the ring full has no later hit to tell of the gap.
        if emptied && dropped > self.dropped_before {
            self.dropped_before = dropped;
            self.frames.abandon(self.latest_ns, out);
            self.collectives.take_running();
            gap = Some(gap.map_or(self.latest_ns, |gap| gap.start)..now_ns.max(self.latest_ns));
        }
        self.count_dropped(dropped, out.recorder);
        let reached_ns = if emptied { now_ns } else { self.latest_ns };
        Ok(Drained {
            reached_ns,
            more,
            gap,
        })
    }

    /// Counts what would have been a row. A dropped end shows as a span whose end was not seen.
    fn count_dropped(&mut self, dropped: u64, recorder: &mut Recorder) {
        if std::mem::replace(&mut self.dropped, dropped) == dropped {
            return;
        }
        for (number, function) in (0..).zip(&mut self.functions) {
            let total = self.program.dropped_starts(number).max(function.dropped);
            recorder.lost(function.loss, total - function.dropped);
            function.dropped = total;
        }
    }
}

/// Hands what the hits mean to the caller, and their losses to the recorder.
struct Output<'a, F> {
    recorder: &'a mut Recorder,
    route: F,
}

impl<F: FnMut(HostEvent)> Sink for Output<'_, F> {
    fn names(&mut self) -> &mut Names {
        self.recorder.names()
    }

    fn event(&mut self, event: HostEvent) {
        (self.route)(event);
    }

    fn stall(&mut self, stall: Stall) {
        self.recorder.system(SystemEvent::Stall(stall));
    }

    fn lost(&mut self, loss: Loss) {
        self.recorder.lost(loss, 1);
    }
}
