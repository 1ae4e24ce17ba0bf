//! The one subscription that CUPTI allows. It tells us of a profiler that came first and of the
//! making of graphs, and after a capture gives us the only place from which CUPTI can be unloaded:
//! the exit of a CUDA call.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use cudarc::cupti::sys::{CUpti_ApiCallbackSite, CUpti_CallbackDomain as Domain};

use super::api::{Api, Subscriber};
use super::{buffers, correlation, driver, graphs, rivals};
use crate::process;

/// No finalize is due.
const QUIET: u8 = 0;
/// The next CUDA call finalizes. Whoever moves the state on from here owns `PARKED`.
const ARMED: u8 = 1;
const FINALIZING: u8 = 2;

static STATE: AtomicU8 = AtomicU8::new(QUIET);
static PARKED: AtomicUsize = AtomicUsize::new(0);

const FINALIZE_LIMIT: Duration = Duration::from_secs(20);

pub struct Subscription {
    api: &'static Api,
    subscriber: Subscriber,
}

impl Subscription {
    /// Subscribes, or takes back the last capture's subscription if the job has been idle since.
    pub fn take(api: &'static Api) -> Result<Self, String> {
        let start = Instant::now();
        let subscriber = loop {
            match STATE.compare_exchange(ARMED, QUIET, SeqCst, SeqCst) {
                Ok(_) => {
                    let subscriber = Subscriber(PARKED.load(SeqCst));
                    api.watch_calls(subscriber, false);
                    break subscriber;
                }
                Err(QUIET) => break api.subscribe(on_call)?,
                Err(_) if start.elapsed() > FINALIZE_LIMIT => {
                    return Err("CUPTI is still leaving after the last capture; try again".into());
                }
                Err(_) => thread::sleep(Duration::from_millis(5)),
            }
        };
        Ok(Self { api, subscriber })
    }

    pub fn watch_graphs(&self, on: bool) {
        graphs::watch(self.api, self.subscriber, on);
    }

    pub fn release(self) {
        self.api.unsubscribe(self.subscriber);
    }

    /// If that cannot be arranged, releases the subscription and returns false.
    pub fn finalize_at_next_call(self) -> bool {
        if !self.api.watch_calls(self.subscriber, true) {
            self.release();
            return false;
        }
        // Armed last, so that no thread of ours is inside CUPTI when it goes.
        PARKED.store(self.subscriber.0, SeqCst);
        STATE.store(ARMED, SeqCst);
        true
    }
}

/// Whether a finalize is due or under way.
pub fn is_parked() -> bool {
    STATE.load(SeqCst) != QUIET
}

/// Makes the CUDA call that a finalize waits for. Only for a thread of the job's, outside CUDA.
pub fn end_parked() {
    if STATE.load(SeqCst) == ARMED {
        driver::make_a_call();
    }
    // If that has set nothing off, CUPTI stays attached, but is free.
    if let Some(api) = Api::loaded()
        && (STATE.compare_exchange(ARMED, FINALIZING, SeqCst, SeqCst)).is_ok()
    {
        api.unsubscribe(Subscriber(PARKED.load(SeqCst)));
        end();
    }
    let start = Instant::now();
    while STATE.load(SeqCst) == FINALIZING && start.elapsed() < FINALIZE_LIMIT {
        thread::sleep(Duration::from_millis(1));
    }
}

fn end() {
    STATE.store(QUIET, SeqCst);
    process::contain(rivals::restore_left_slots);
}

/// Runs on the job's threads: for graphs during a capture, and then for every call until the
/// finalize. It never waits for another thread's CUDA call, since that deadlocks CUPTI.
unsafe extern "C" fn on_call(_: *mut c_void, domain: u32, id: u32, data: *const c_void) {
    if !process::is_fork() {
        // SAFETY: the arguments are CUPTI's.
        process::contain(|| unsafe { graphs::on_event(domain, id, data) });
    }
    let is_call = domain == Domain::CUPTI_CB_DOMAIN_RUNTIME_API as u32
        || domain == Domain::CUPTI_CB_DOMAIN_DRIVER_API as u32;
    // SAFETY: in these domains the data is a `CUpti_CallbackData`, which starts with the site.
    let is_exit =
        is_call && unsafe { *data.cast::<u32>() } == CUpti_ApiCallbackSite::CUPTI_API_EXIT as u32;
    if !is_exit || process::is_fork() || process::is_exiting() {
        return;
    }
    let Some(api) = Api::loaded() else { return };
    if STATE
        .compare_exchange(ARMED, FINALIZING, SeqCst, SeqCst)
        .is_err()
    {
        return;
    }
    process::contain(|| {
        // An idle job may have started a profiler of its own since we left.
        let is_alone = buffers::flush_and_check_ownership(api);
        api.unsubscribe(Subscriber(PARKED.load(SeqCst)));
        if is_alone {
            // SAFETY: this is the exit of a CUDA call, and everything has been flushed.
            unsafe { api.finalize() };
            correlation::cupti_was_finalized();
        }
        buffers::POOL.close();
    });
    end();
}
