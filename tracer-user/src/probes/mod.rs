//! The eBPF half of a capture: plans sites, attaches to them, and reads their hits.

mod frames;
mod multi;
mod operators;
pub mod plan;
mod program;
mod ranges;

use std::fs::File;
use std::thread::{self, JoinHandle};

use anyhow::Result;
use tracer_common::probe::{Cookie, Hit, Tag};
use tracer_store::Recorder;
use tracer_store::event::{CallClass, HostEvent};
use tracer_store::names::Names;

use self::frames::{Frames, Sink};
use self::plan::{Plan, Role, Scope};
use self::program::{Link, Program};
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
}

/// Dropping this removes every probe from the job.
pub struct Probes {
    program: Program,
    frames: Frames,
    links: Vec<Link>,
    /// These go once the driver's probes are seen to cover them, for one trap a launch.
    runtime_launch_links: Vec<Link>,
    closing: Vec<JoinHandle<()>>,
    dropped: u64,
    latest_ns: i64,
}

impl Probes {
    pub fn load(force_single_links: bool) -> Result<Self> {
        Ok(Self {
            program: Program::load(force_single_links)?,
            frames: Frames::default(),
            links: Vec::new(),
            runtime_launch_links: Vec::new(),
            closing: Vec::new(),
            dropped: 0,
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

    pub fn attach(&mut self, job: &Job, file: &File, plan: &Plan, names: &mut Names) -> Result<()> {
        let (mut lasting, mut runtime_launches) = (Vec::new(), Vec::new());
        for function in &plan.functions {
            let number = self
                .frames
                .add_function(function.role.map_name(|it| names.intern(it)));
            let sites = match function.role {
                Role::Call {
                    class: CallClass::Launch,
                    is_driver: false,
                    ..
                } => &mut runtime_launches,
                _ => &mut lasting,
            };
            sites.extend(function.sites.iter().map(|site| {
                let cookie = Cookie::new(Tag::new(site.action, number), site.condition);
                (site.file_offset, cookie)
            }));
        }
        for (sites, links) in [
            (lasting, &mut self.links),
            (runtime_launches, &mut self.runtime_launch_links),
        ] {
            if !sites.is_empty() {
                links.extend(self.program.attach(file, &sites, job.pid())?);
            }
        }
        Ok(())
    }

    pub fn start(&mut self, job: Namespace) -> Result<()> {
        self.program.record(Some(job))
    }

    /// Stops recording, and starts to remove the probes.
    pub fn stop(&mut self) -> Result<()> {
        let stopped = self.program.record(None);
        self.close_all();
        stopped
    }

    pub fn drain(
        &mut self,
        clock: &Clock,
        window: Window,
        recorder: &mut Recorder,
    ) -> Result<Drained> {
        let (now_ns, mut count) = (clock.now(), 0);
        let emptied = self.program.drain(HITS_A_DRAIN, |record| {
            count += 1;
            let Some((hit, name)) = record.split_at_checked(size_of::<Hit>()) else {
                return recorder.lost(LOSS_SOURCE, "unknown probe", 1);
            };
            let hit: Hit = bytemuck::pod_read_unaligned(hit);
            self.latest_ns = clock.since_epoch(hit.time_ns);
            if window.contains(self.latest_ns) {
                self.frames.feed(&hit, self.latest_ns, name, recorder);
            }
        });
        let more = count == HITS_A_DRAIN;

        let dropped = self.program.dropped()?;
        if dropped > self.dropped {
            recorder.lost(LOSS_SOURCE, "ring full", dropped - self.dropped);
            self.frames
                .abandon_ranges(self.latest_ns.min(window.end_ns), recorder);
            self.dropped = dropped;
        }
        if self.frames.driver_sees_launches() {
            close(&mut self.runtime_launch_links, &mut self.closing);
        }
        let watermark_ns = if emptied { now_ns } else { self.latest_ns } - LATENESS_NS;
        Ok(Drained { watermark_ns, more })
    }

    fn close_all(&mut self) {
        close(&mut self.links, &mut self.closing);
        close(&mut self.runtime_launch_links, &mut self.closing);
    }
}

impl Drop for Probes {
    fn drop(&mut self) {
        self.close_all();
        for closer in self.closing.drain(..) {
            let _ = closer.join();
        }
    }
}

/// Closing a link mostly waits for the kernel, so each gets a thread.
fn close(links: &mut Vec<Link>, closing: &mut Vec<JoinHandle<()>>) {
    // Where no thread can be had, the link is dropped here.
    let closers = links
        .drain(..)
        .map(|link| thread::Builder::new().spawn(move || drop(link)));
    closing.extend(closers.flatten());
}

impl Sink for Recorder {
    fn names(&mut self) -> &mut Names {
        Recorder::names(self)
    }

    fn event(&mut self, event: HostEvent) {
        self.host(event);
    }

    fn lost(&mut self, reason: &'static str) {
        Recorder::lost(self, LOSS_SOURCE, reason, 1);
    }
}
