//! One capture, from taking the channel to giving it up. CUPTI and the frameworks have a thread
//! each, since CUPTI can take seconds to obey. The session ends with the last of them.

use std::ffi::c_int;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

use tracer_common::sidecar::{CHANNEL_VARIABLE, Phase};

use crate::channel::Channel;
use crate::cupti::{self, Arrival};
use crate::device::Device;
use crate::{frameworks, process};

pub const TICK: Duration = Duration::from_millis(20);
/// How long the job's exit may wait for the last flush.
pub const FLUSH_PATIENCE: Duration = Duration::from_secs(5);
/// How long a launched job waits to hear whether it is the one to be traced.
const LAUNCH_PATIENCE: Duration = Duration::from_secs(5);

pub const INTERNAL_ERROR: &str = "the sidecar met an internal error; please report it";

/// The channel of the capture that holds the job.
static HOLDER: Mutex<Option<Arc<Channel>>> = Mutex::new(None);

fn with_holder<T>(work: impl FnOnce(&mut Option<Arc<Channel>>) -> T) -> T {
    process::without_forks(|| work(&mut HOLDER.lock().unwrap_or_else(PoisonError::into_inner)))
}

/// Runs in a forked child, which has neither the capture's threads nor its channel's mapping.
pub fn leave_child() {
    std::mem::forget(HOLDER.try_lock().ok().and_then(|mut holder| holder.take()));
    process::delay_exit(Duration::ZERO);
    frameworks::leave_child();
    cupti::rivals::restore_slots();
}

pub fn injected(fd: c_int) {
    process::name_this_thread();
    let Some(channel) = Channel::open(fd) else {
        // SAFETY: the injector made the descriptor for us alone.
        unsafe { libc::close(fd) };
        return;
    };
    let Some(session) = Session::claim(channel) else {
        return;
    };
    // Starting CUPTI could initialise CUDA, and a job that forks later would then break.
    while session.goes_on() && !cupti::cuda_is_initialised() {
        thread::sleep(TICK);
    }
    Device::new(session).run();
}

/// The launched job is initialising CUDA.
pub fn with_cuda() {
    let Some(session) = launched() else { return };
    // CUPTI starts on the driver's own thread, so that it is live before the first kernel.
    process::without_signals(|| {
        let mut device = Device::new(session);
        device.obey(Arrival::WithCuda);
        // If there is no thread to be had, the device is dropped, which leaves CUPTI.
        spawn(move || device.run());
    });
}

/// The session of a launched job, which the first call begins.
pub fn launched() -> Option<Arc<Session>> {
    static LAUNCHED: OnceLock<Weak<Session>> = OnceLock::new();
    if process::has_forked() {
        return None;
    }
    let mut first = None;
    let session = LAUNCHED.get_or_init(|| {
        first = inherited_channel().and_then(Session::claim);
        first.as_ref().map_or_else(Weak::new, Arc::downgrade)
    });
    session.upgrade()
}

/// If so, the descriptor stays open for the program that takes this one's place.
pub fn is_launched_process() -> bool {
    inherited_channel().map(std::mem::forget).is_some()
}

fn inherited_channel() -> Option<Channel> {
    let fd = std::env::var(CHANNEL_VARIABLE).ok()?.parse().ok()?;
    Channel::open(fd).filter(is_meant_for_us)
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

pub fn spawn(work: impl FnOnce() + Send + 'static) -> bool {
    let thread = thread::Builder::new().spawn(move || {
        process::name_this_thread();
        work();
    });
    thread.is_ok()
}

/// The hold on the job. Dropping it tells the collector, also after a panic.
pub struct Session {
    pub channel: Arc<Channel>,
    /// What the collector is told at the end.
    notes: Mutex<Vec<String>>,
}

impl Session {
    fn claim(channel: Channel) -> Option<Arc<Self>> {
        let channel = Arc::new(channel);
        let header = channel.header();
        channel.announce();
        if !process::settle() {
            let note = "this process is a fork of one that has used CUPTI, so the sidecar cannot \
                        run in it; trace its parent, or start it with the `spawn` method";
            header.refuse_torch(note);
            header.publish(Phase::Unavailable, note);
            return None;
        }
        loop {
            let is_held = with_holder(|holder| {
                let is_held = holder.as_deref().map(Channel::is_wanted);
                holder.get_or_insert_with(|| Arc::clone(&channel));
                is_held
            });
            match is_held {
                None => break,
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
            thread::sleep(TICK);
        }
        process::delay_exit(FLUSH_PATIENCE);
        if header.phase() == Some(Phase::Absent) {
            header.publish(Phase::Loaded, "");
        }
        let session = Arc::new(Self {
            channel,
            notes: Mutex::default(),
        });
        let shared = Arc::clone(&session);
        let watch = move || frameworks::run(&shared);
        if process::without_signals(|| spawn(watch)) != Some(true) {
            let header = session.channel.header();
            header.refuse_torch("the job cannot start another thread; raise its limit");
        }
        Some(session)
    }

    pub fn goes_on(&self) -> bool {
        !process::is_exiting() && self.channel.is_wanted()
    }

    pub fn note(&self, note: &str) {
        let mut notes = self.notes.lock().unwrap_or_else(PoisonError::into_inner);
        if !notes.iter().any(|known| known == note) {
            notes.push(note.into());
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if !self.channel.has_descriptor() {
            self.note("the job closed the sidecar's descriptor, so it left early");
        }
        let notes = self.notes.get_mut().unwrap_or_else(PoisonError::into_inner);
        let header = self.channel.header();
        (header.job_exits).store(process::is_exiting().into(), Ordering::Relaxed);
        with_holder(|holder| {
            *holder = None;
            if header.phase() != Some(Phase::Unavailable) {
                header.publish(Phase::Left, &notes.join("; "));
            }
            process::delay_exit(Duration::ZERO);
        });
    }
}
