//! Switches CUPTI on and off as the collector orders.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use tracer_common::sidecar::{Dropped, Phase, order};

use crate::cupti::rivals::{self, GAVE_WAY, Watch};
use crate::cupti::{self, Arrival, Collection, RIVAL_NOTE};
use crate::process::{self, contain};
use crate::session::{FLUSH_PATIENCE, INTERNAL_ERROR, Session, TICK};
use crate::writer::Writer;

/// How long the job's exit may wait for a CUPTI that is still starting, which can take 15 s.
const START_PATIENCE: Duration = Duration::from_secs(20);

/// Dropping it leaves CUPTI, also after a panic.
pub struct Device {
    /// Ends before the session, so before the next capture's begins.
    watch: Watch,
    session: Arc<Session>,
    collection: Option<Collection>,
    has_started: bool,
    is_unavailable: bool,
    /// It was ordered off, but could not have come back.
    is_kept_on: bool,
}

impl Device {
    pub fn new(session: Arc<Session>) -> Self {
        Self {
            watch: Watch::new(),
            session,
            collection: None,
            has_started: false,
            is_unavailable: false,
            is_kept_on: false,
        }
    }

    pub fn run(mut self) {
        while !self.is_unavailable && self.session.goes_on() {
            self.obey(Arrival::Late);
            // Nothing has started CUPTI, but an order would, so the collector may wait for that.
            let header = self.session.channel.header();
            if header.phase() == Some(Phase::Loaded) {
                header.publish(Phase::Paused, "");
            }
            if let Some(collection) = &mut self.collection {
                collection.tick();
            }
            thread::sleep(TICK);
        }
    }

    pub fn obey(&mut self, arrival: Arrival) {
        self.watch.arrange();
        let header = self.session.channel.header();
        let outcome = match (header.is_ordered(order::DEVICE), self.collection.is_some()) {
            (true, false) if self.session.goes_on() => {
                contain(|| self.start(arrival)).unwrap_or(Err(INTERNAL_ERROR.into()))
            }
            (_, true) if rivals::has_come() => self.give_way(),
            (false, true) => self.pause(),
            (false, false) if header.is_ordered(order::CUPTI_VERSION) => {
                cupti::version().map(|version| header.cupti_version.store(version, Relaxed))
            }
            _ => Ok(()),
        };
        if let Err(reason) = outcome {
            self.is_unavailable = true;
            let header = self.session.channel.header();
            header.publish(Phase::Unavailable, &reason);
        }
    }

    fn start(&mut self, arrival: Arrival) -> Result<(), String> {
        let channel = &self.session.channel;
        let header = channel.header();
        let follows_exec = !self.has_started && header.phase() == Some(Phase::Live);
        process::delay_exit(START_PATIENCE);
        header.publish(Phase::Starting, "");
        self.collection = Some(Collection::start(
            Writer::new(Arc::clone(channel)),
            arrival,
        )?);
        self.has_started = true;
        process::watch_exit_again();
        if !process::is_exiting() {
            process::delay_exit(FLUSH_PATIENCE);
        }
        // After an exec, the first program's start stands.
        if follows_exec {
            header.count_loss(Dropped::Exec, 1);
        } else {
            header.live_since_ns.store(process::now_ns(), Relaxed);
        }
        header.publish(Phase::Live, "");
        Ok(())
    }

    fn pause(&mut self) -> Result<(), String> {
        if self.collection.as_ref().is_some_and(|it| !it.can_restart()) {
            if !std::mem::replace(&mut self.is_kept_on, true) {
                let header = self.session.channel.header();
                header.cupti_lingers.store(1, Relaxed);
                self.session.note("the CUPTI of CUDA 11 cannot be restarted, so it was on throughout, at its usual cost");
            }
            return Ok(());
        }
        let since_ns = process::now_ns();
        cupti::pause_at(since_ns);
        let note = self.leave();
        let header = self.session.channel.header();
        header
            .cupti_lingers
            .fetch_or(note.is_some().into(), Relaxed);
        match note {
            // Starting again would take CUPTI from the rival.
            Some(note) if note == RIVAL_NOTE => return Err(note),
            Some(note) => self.session.note(&note),
            None => {}
        }
        header.paused_since_ns.store(since_ns, Relaxed);
        header.publish(Phase::Paused, "");
        Ok(())
    }

    /// For good: nothing tells when the job's profiler is done with CUPTI.
    fn give_way(&mut self) -> Result<(), String> {
        let since_ns = process::now_ns();
        cupti::pause_at(since_ns);
        self.leave();
        let header = self.session.channel.header();
        header.paused_since_ns.store(since_ns, Relaxed);
        Err(GAVE_WAY.into())
    }

    fn leave(&mut self) -> Option<String> {
        let collection = self.collection.take()?;
        contain(|| collection.leave()).unwrap_or(Some(INTERNAL_ERROR.into()))
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if thread::panicking() {
            self.session
                .note("the sidecar's thread failed, so it left early");
        }
        if let Some(note) = self.leave() {
            self.session.note(&note);
        }
    }
}
