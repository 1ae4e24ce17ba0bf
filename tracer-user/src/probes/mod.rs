//! The eBPF half of a capture: plans sites, attaches to them, and reads their hits.

mod frames;
mod groups;
mod multi;
pub(crate) mod operators;
pub mod plan;
mod program;
mod ranges;

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use tracer_common::probe::{Cookie, Hit, Tag};
use tracer_store::Recorder;
use tracer_store::event::{CallClass, HostEvent, Tid};
use tracer_store::names::Names;

use self::frames::{Frames, Sink};
use self::groups::{Group, Groups};
use self::plan::{Plan, Scope};
use self::program::Program;
use crate::clock::{Clock, Window};
use crate::job::{Job, Namespace};

const LOSS_SOURCE: &str = "ebpf";
const HITS_A_DRAIN: usize = 32 << 10;
/// A thread may be held up between stamping a hit and placing it in the ring.
const LATENESS_NS: i64 = 20_000_000;

/// How far a drain got.
pub struct Drained {
    /// Hits before this time have been handed over.
    pub watermark_ns: i64,
    /// The drain stopped at its limit.
    pub more: bool,
    /// When hits were being dropped.
    pub gap: Option<Range<i64>>,
}

/// Dropping this removes every probe from the job.
pub struct Probes {
    program: Program,
    frames: Frames,
    groups: Groups,
    pid: u32,
    /// Dropped hits in all, and those before the latest hit that was read.
    dropped: u64,
    dropped_before: u64,
    latest_ns: i64,
}

impl Probes {
    pub fn load(force_single_links: bool) -> Result<Self> {
        Ok(Self {
            program: Program::load(force_single_links)?,
            frames: Frames::default(),
            groups: Groups::default(),
            pid: 0,
            dropped: 0,
            dropped_before: 0,
            latest_ns: 0,
        })
    }

    pub fn scope(&self) -> Scope {
        if self.program.attaches_in_bulk() {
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
            let sites = function.sites.iter().map(|site| {
                let cookie = Cookie::new(Tag::new(site.action, number), site.condition);
                (site.file_offset, cookie)
            });
            groups.entry(Group::of(&role)).or_default().extend(sites);
        }
        let file = Arc::new(file);
        for (group, sites) in groups {
            self.groups.add(group, Arc::clone(&file), sites);
        }
        self.pid = job.pid();
        self.arrange(true)
    }

    /// A launch takes at most one trap, once the driver's probes are known to see them all.
    pub fn arrange(&mut self, launches: bool) -> Result<()> {
        let runtime_launches = launches && !self.frames.driver_sees_launches();
        self.groups
            .arrange(&mut self.program, self.pid, |group| match group {
                Group::Lasting => true,
                Group::Submissions => launches,
                Group::RuntimeLaunches => runtime_launches,
            })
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
        window: Window,
        recorder: &mut Recorder,
        on_launch: impl FnMut(Tid, i64),
    ) -> Result<Drained> {
        let out = &mut Output {
            recorder,
            on_launch,
        };
        let (now_ns, mut count, mut gap) = (clock.now(), 0, None::<Range<i64>>);
        let emptied = self.program.drain(HITS_A_DRAIN, |record| {
            count += 1;
            let Some((hit, name)) = record.split_at_checked(size_of::<Hit>()) else {
                return out.lost("unknown probe");
            };
            let hit: Hit = bytemuck::pod_read_unaligned(hit);
            let time_ns = clock.since_epoch(hit.time_ns);
            if window.contains(time_ns) {
                if hit.dropped > self.dropped_before {
                    self.dropped_before = hit.dropped;
                    self.frames.abandon(self.latest_ns, out);
                    gap = Some(gap.as_ref().map_or(self.latest_ns, |gap| gap.start)..time_ns);
                }
                self.frames.feed(&hit, time_ns, name, out);
            }
            self.latest_ns = time_ns;
        });
        let more = count == HITS_A_DRAIN;

        let dropped = self.program.dropped()?;
        out.recorder
            .lost(LOSS_SOURCE, "ring full", dropped - self.dropped);
        self.dropped = dropped;
        let watermark_ns = if emptied { now_ns } else { self.latest_ns } - LATENESS_NS;
        Ok(Drained {
            watermark_ns,
            more,
            gap,
        })
    }
}

/// Passes what the hits mean to the recorder, and launches to an onlooker as well.
struct Output<'a, F> {
    recorder: &'a mut Recorder,
    on_launch: F,
}

impl<F: FnMut(Tid, i64)> Sink for Output<'_, F> {
    fn names(&mut self) -> &mut Names {
        self.recorder.names()
    }

    fn event(&mut self, event: HostEvent) {
        if let HostEvent::Call {
            tid,
            time_ns,
            class: CallClass::Launch,
            ..
        } = event
        {
            (self.on_launch)(tid, time_ns);
        }
        self.recorder.host(event);
    }

    fn lost(&mut self, reason: &'static str) {
        self.recorder.lost(LOSS_SOURCE, reason, 1);
    }
}
