//! Collecting CUPTI's activity records for one capture.

mod api;
mod buffers;
mod clock;
mod correlation;
mod driver;
mod forward;
mod graphs;
mod library;
pub mod rivals;
mod subscription;

use std::thread;
use std::time::{Duration, Instant};

use cudarc::cupti::sys::CUpti_ActivityKind as Kind;

use self::api::{Api, CALL_KINDS, Flush};
use self::buffers::POOL;
pub use self::driver::cuda_is_initialised;
use self::forward::Forwarder;
pub use self::forward::pause_at;
pub use self::library::Library;
use self::rivals::Hold;
use self::subscription::Subscription;
use crate::process;
use crate::writer::Writer;

const FLUSH_PERIOD: Duration = Duration::from_millis(250);
/// Flushes that bring nothing slow down to this: under a rival, each one costs it a buffer.
const SLOWEST_FLUSH_PERIOD: Duration = Duration::from_secs(2);
/// How long launched work gets to finish when the capture ends.
const SETTLE_LIMIT: Duration = Duration::from_secs(3);

const OTHER_KINDS: [Kind; 4] = [
    Kind::CUPTI_ACTIVITY_KIND_DEVICE,
    Kind::CUPTI_ACTIVITY_KIND_MEMCPY,
    Kind::CUPTI_ACTIVITY_KIND_MEMCPY2,
    Kind::CUPTI_ACTIVITY_KIND_MEMSET,
];
const KERNEL_KIND: Kind = Kind::CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;

pub const RIVAL_NOTE: &str = "another profiler in the job, such as torch.profiler, used CUPTI during \
    the capture, so device activity is missing and CUPTI stays attached; run one profiler at a time";

const RIVAL_RECORDS: &str = "another profiler in the job, such as torch.profiler, is recording \
    kernels, and keeps CUPTI; attach once it has finished";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arrival {
    /// While the driver initialises.
    WithCuda,
    /// In a job that already uses CUDA.
    Late,
}

pub fn is_loaded() -> bool {
    Api::loaded().is_some()
}

/// Finds CUPTI, and does not start it.
pub fn version() -> Result<u32, String> {
    Api::load().map(|api| api.version)
}

pub struct Collection {
    api: &'static Api,
    subscription: Subscription,
    devices_listed: bool,
    flushed_at: Instant,
    flush_period: Duration,
    callbacks_seen: u64,
    _hold: Hold,
}

impl Collection {
    /// May take many seconds. The error is worded for the user.
    pub fn start(writer: Writer, arrival: Arrival) -> Result<Self, String> {
        let api = Api::load()?;
        if arrival == Arrival::Late && api.is_cuda_11 {
            return Err(
                "the CUPTI of CUDA 11 can hang a job that it joins late; start the job \
                        with `systrace -- COMMAND`"
                    .into(),
            );
        }
        let hold = Hold::take()?;
        let subscription = Subscription::take(api)?;
        // Newer releases of torch.profiler record without a subscription.
        if api.is_recording_kernels() {
            subscription.release();
            return Err(RIVAL_RECORDS.into());
        }
        let collection = Self {
            api,
            subscription,
            devices_listed: false,
            flushed_at: Instant::now(),
            flush_period: FLUSH_PERIOD,
            callbacks_seen: 0,
            _hold: hold,
        };
        POOL.open();
        correlation::resume(writer.header());
        forward::install(Forwarder::new(writer));
        match collection.enable() {
            Ok(()) => Ok(collection),
            Err(reason) => {
                collection.leave();
                Err(reason)
            }
        }
    }

    pub fn can_restart(&self) -> bool {
        !self.api.is_cuda_11
    }

    fn enable(&self) -> Result<(), String> {
        self.api.use_system_thread_ids()?;
        self.api.share_buffers();
        self.api
            .register(buffers::on_request, buffers::on_complete)?;
        self.subscription.watch_graphs(true);
        // Calls first, so that every kernel that is recorded has its call.
        self.api.record_calls()?;
        OTHER_KINDS
            .into_iter()
            .try_for_each(|kind| self.api.enable(kind))?;
        self.api.enable(KERNEL_KIND)
    }

    /// Hands over the buffers whose records are all complete, a few times a second.
    pub fn tick(&mut self) {
        self.list_devices();
        forward::new_nodes();
        if POOL.callbacks() != self.callbacks_seen {
            self.callbacks_seen = POOL.callbacks();
            self.flush_period = FLUSH_PERIOD;
        }
        if self.flushed_at.elapsed() >= self.flush_period {
            buffers::flush(self.api, Flush::Complete);
            forward::count_dropped(self.api);
            self.flushed_at = Instant::now();
            self.flush_period = SLOWEST_FLUSH_PERIOD.min(self.flush_period * 2);
        }
    }

    fn list_devices(&mut self) {
        if !self.devices_listed
            && let Some(devices) = driver::devices()
        {
            self.devices_listed = true;
            forward::devices(&devices);
            // CUPTI's own records of them serve to tell whether its callbacks are ours.
            self.api.dump_devices();
        }
    }

    /// Sends the last records and lets go of CUPTI. Returns what the user should know of that.
    pub fn leave(mut self) -> Option<String> {
        self.list_devices();
        self.settle();
        forward::expect_unfinished();
        let api = self.api;
        let is_alone = buffers::flush_and_check_ownership(api);
        // Whatever we switched off now, a rival would lose too.
        if is_alone && !process::is_exiting() {
            self.disable();
            buffers::flush(api, Flush::Forced);
        }
        forward::count_dropped(api);
        forward::finish();
        self.subscription.watch_graphs(false);
        POOL.close();

        if process::is_exiting() {
            return (!is_alone).then(|| RIVAL_NOTE.into());
        }
        if !is_alone {
            self.subscription.release();
            return Some(RIVAL_NOTE.into());
        }
        let cause = if !api.can_finalize() {
            self.subscription.release();
            "unloading it can crash a job before CUDA 12.6"
        } else if self.subscription.finalize_at_next_call() {
            return None;
        } else {
            api.disable(KERNEL_KIND);
            "it refused the callback from which it is unloaded"
        };
        Some(format!(
            "CUPTI is switched off but stays attached, because {cause}; launches may stay a \
             little slower until the job restarts"
        ))
    }

    /// Waits for the buffers that hold the work launched so far.
    fn settle(&self) {
        let (start, mark) = (Instant::now(), POOL.mark());
        let mut pause = Duration::from_millis(10);
        loop {
            buffers::flush(self.api, Flush::Complete);
            let left = SETTLE_LIMIT.saturating_sub(start.elapsed());
            if !POOL.has_lent_before(mark) || left.is_zero() {
                return;
            }
            thread::sleep(pause.min(left));
            pause = Duration::from_millis(500).min(pause * 2);
        }
    }

    fn disable(&self) {
        // Where switching kernels off can deadlock, finalizing ends them instead.
        if self.api.can_disable_kernels() || !self.api.can_finalize() {
            self.api.disable(KERNEL_KIND);
        }
        OTHER_KINDS
            .into_iter()
            .chain(CALL_KINDS)
            .for_each(|kind| self.api.disable(kind));
    }
}
