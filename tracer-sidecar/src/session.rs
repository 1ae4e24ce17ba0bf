//! One capture, from taking the channel to giving it up.

use std::ffi::c_int;
use std::mem;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use tracer_common::sidecar::{CHANNEL_VARIABLE, Phase};

use crate::channel::Channel;
use crate::cupti::{self, Arrival, Collection};
use crate::process::{self, contain};
use crate::writer::Writer;

const TICK: Duration = Duration::from_millis(20);
/// How long the job's exit may wait for a CUPTI that is still starting, which can take 15 s.
const START_PATIENCE: Duration = Duration::from_secs(20);
/// How long the job's exit may wait for the last flush.
const FLUSH_PATIENCE: Duration = Duration::from_secs(5);
/// How long a launched job waits to hear whether it is the one to be traced.
const LAUNCH_PATIENCE: Duration = Duration::from_secs(5);

const INTERNAL_ERROR: &str = "the sidecar met an internal error; please report it";

/// The channel of the capture that holds the job.
static HOLDER: Mutex<Option<Arc<Channel>>> = Mutex::new(None);

pub fn injected(fd: c_int) {
    process::name_this_thread();
    let Some(channel) = Channel::open(fd) else {
        // SAFETY: the injector made the descriptor for us alone.
        unsafe { libc::close(fd) };
        return;
    };
    let Some(mut session) = Session::claim(channel) else {
        return;
    };
    // Starting CUPTI could initialise CUDA, and a job that forks later would then break.
    while session.goes_on() && !cupti::cuda_is_initialised() {
        session.channel.header().publish(Phase::Loaded, "");
        thread::sleep(TICK);
    }
    if session.start(Arrival::Late) {
        session.run();
    }
}

pub fn launched() {
    let fd = std::env::var(CHANNEL_VARIABLE).ok();
    let Some(channel) = fd.and_then(|fd| Channel::open(fd.parse().ok()?)) else {
        return;
    };
    if !is_meant_for_us(&channel) {
        return;
    }
    // CUPTI starts on the driver's own thread, so that it is live before the first kernel.
    process::without_signals(|| {
        let Some(mut session) = Session::claim(channel) else {
            return;
        };
        if session.start(Arrival::WithCuda) {
            // If there is no thread to be had, the session is dropped, which leaves CUPTI.
            let _ = thread::Builder::new().spawn(move || {
                process::name_this_thread();
                session.run();
            });
        }
    });
}

/// The launched process's children inherit the variables too.
fn is_meant_for_us(channel: &Channel) -> bool {
    let start = Instant::now();
    while channel.is_wanted() && start.elapsed() < LAUNCH_PATIENCE {
        match channel.header().launched_pid.load(Ordering::Relaxed) {
            0 => thread::sleep(Duration::from_millis(1)),
            pid => return pid == std::process::id(),
        }
    }
    false
}

/// The hold on the job. Dropping it leaves CUPTI and tells the collector, also after a panic.
struct Session {
    channel: Arc<Channel>,
    collection: Option<Collection>,
    /// What the collector is told at the end.
    outcome: (Phase, String),
}

impl Session {
    fn claim(channel: Channel) -> Option<Self> {
        let channel = Arc::new(channel);
        let header = channel.header();
        channel.announce();
        if !process::settle() {
            let note = "this process is a fork of one that has been traced, so CUPTI cannot run \
                        in it; trace its parent, or start it with the `spawn` method";
            header.publish(Phase::Unavailable, note);
            return None;
        }
        loop {
            let mut holder = HOLDER.lock().unwrap_or_else(PoisonError::into_inner);
            match holder.as_deref().map(Channel::is_wanted) {
                None => {
                    *holder = Some(Arc::clone(&channel));
                    break;
                }
                Some(true) => {
                    header.publish(Phase::Busy, "");
                    return None;
                }
                // The previous capture is still leaving.
                Some(false) if channel.is_wanted() => {}
                Some(false) => {
                    header.publish(Phase::Left, "");
                    return None;
                }
            }
            drop(holder);
            thread::sleep(TICK);
        }
        process::delay_exit(START_PATIENCE);
        let outcome = (Phase::Unavailable, INTERNAL_ERROR.into());
        Some(Self {
            channel,
            collection: None,
            outcome,
        })
    }

    fn goes_on(&self) -> bool {
        !process::is_exiting() && self.channel.is_wanted()
    }

    fn start(&mut self, arrival: Arrival) -> bool {
        if !self.goes_on() {
            self.outcome = (Phase::Left, String::new());
            return false;
        }
        let header = self.channel.header();
        header.publish(Phase::Starting, "");
        match Collection::start(Writer::new(Arc::clone(&self.channel)), arrival) {
            Ok(collection) => self.collection = Some(collection),
            Err(reason) => {
                self.outcome = (Phase::Unavailable, reason);
                return false;
            }
        }
        process::watch_exit_again();
        if !process::is_exiting() {
            process::delay_exit(FLUSH_PATIENCE);
        }
        // After an exec, the first program's start stands.
        if header.live_since_ns.load(Ordering::Relaxed) == 0 {
            header
                .live_since_ns
                .store(process::now_ns(), Ordering::Relaxed);
        }
        header.publish(Phase::Live, "");
        self.outcome = (
            Phase::Left,
            "the sidecar's thread failed, so it left early".into(),
        );
        true
    }

    fn run(mut self) {
        while self.goes_on() {
            if let Some(collection) = &mut self.collection {
                collection.tick();
            }
            thread::sleep(TICK);
        }
        self.outcome.1 = match self.channel.has_descriptor() {
            true => String::new(),
            false => "the job closed the sidecar's descriptor, so it left early".into(),
        };
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let (phase, mut note) = mem::replace(&mut self.outcome, (Phase::Left, String::new()));
        if let Some(collection) = self.collection.take() {
            let parting = contain(|| collection.leave()).unwrap_or(Some(INTERNAL_ERROR.into()));
            if let Some(parting) = parting {
                note += if note.is_empty() { "" } else { "; " };
                note += &parting;
            }
        }
        let mut holder = HOLDER.lock().unwrap_or_else(PoisonError::into_inner);
        *holder = None;
        self.channel.header().publish(phase, &note);
        process::delay_exit(Duration::ZERO);
    }
}
