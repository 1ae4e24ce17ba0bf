//! The collector's end of the sidecar.

mod channel;
mod decode;
pub(crate) mod fuzz;
mod inputs;
mod launch;
mod library;
mod observed;

use std::process::Command;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tracer_common::sidecar::{Loss, Phase, order};
use tracer_store::event::DeviceEvent;
use tracer_store::names::Names;

use self::channel::Channel;
use self::decode::Decoder;
pub(crate) use self::launch::{NVTX_VARIABLE, setting};
pub(crate) use self::library::Library;
pub use self::observed::Observed;
use self::observed::Spans;
use crate::job::Job;

/// Loading waits for the loader's lock, which the job holds while it loads a large library.
const LOAD_LIMIT: Duration = Duration::from_secs(15);
/// About 50,000 events.
const BATCH_WORDS: usize = 1 << 18;

/// The one reason for a loss that concerns operators, and not device activity.
pub const OBSERVER_LOSS: &str = "observer's ring full";

const BUSY: &str =
    "another systrace capture holds this job; wait for it to end, or pass --no-inject";
const VANISHED: &str = "the job ended or replaced itself without running its exit handlers, so \
                        its last device activity is missing";

/// What the sidecar is to record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Orders {
    pub device: bool,
    pub ops: bool,
    pub detail: Detail,
}

/// What the observer delivers. Fixed for a capture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Detail {
    pub every_op: bool,
    pub shapes: bool,
    pub memory: bool,
}

/// Times are Unix time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Observer {
    /// `since_ns` is zero if it has never been on.
    Off {
        since_ns: i64,
    },
    On {
        since_ns: i64,
    },
    /// Final.
    Unavailable(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    /// The sidecar is not loaded, or the job has not initialised CUDA yet.
    Waiting,
    /// CUPTI is starting, which can take many seconds.
    Starting,
    /// Work launched from `since_ns`, in Unix time, is recorded.
    Live { since_ns: i64 },
    /// CUPTI is off. Work launched before `since_ns` was recorded; zero if it was never on.
    Paused { since_ns: i64 },
    /// There will be no more device records, for this reason. Final, but the observer goes on.
    Unavailable(String),
    /// Every record has been drained. The note says what is missing or stays behind. Final.
    Left { note: Option<String> },
}

/// One capture's source of device activity and observed operators. Dropping it tells the sidecar to leave.
pub struct Sidecar {
    channel: Channel,
    decoder: Decoder,
    spans: Spans,
    detail: Detail,
    batch: Vec<u64>,
    reported: [u64; Loss::ALL.len() + 1],
}

impl Sidecar {
    fn new(channel: Channel, orders: Orders) -> Self {
        let mut sidecar = Self {
            spans: Spans::default(),
            detail: orders.detail,
            channel,
            decoder: Decoder::default(),
            batch: Vec::new(),
            reported: [0; _],
        };
        sidecar.order(orders);
        sidecar
    }

    /// Never waits. The detail stays as it was first ordered.
    pub fn order(&mut self, orders: Orders) {
        let bits = [
            (orders.device, order::DEVICE),
            (orders.ops, order::OPS),
            (self.detail.every_op, order::EVERY_OP),
            (self.detail.shapes, order::SHAPES),
            (self.detail.memory, order::MEMORY),
        ];
        let bits = bits.iter().filter(|bit| bit.0).map(|bit| bit.1).sum();
        self.channel.header().orders.store(bits, Ordering::Relaxed);
    }

    /// Loads the sidecar into a running process. Returns without waiting for CUPTI.
    pub fn inject(pid: u32, orders: Orders) -> Result<Self> {
        Self::inject_into(&Job::open(pid)?, orders)
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub fn inject_into(_: &Job, _: Orders) -> Result<Self> {
        Err(crate::platform::check().expect_err("this is not x86-64"))
    }

    /// As [`Self::inject`], for a process that is held already.
    #[cfg(target_arch = "x86_64")]
    pub fn inject_into(job: &Job, orders: Orders) -> Result<Self> {
        let (pid, guest) = (job.pid(), crate::inject::enter(job)?);
        let sidecar = Self::new(Channel::create(guest.shared.try_clone()?)?, orders);
        guest.load(&library::SIDECAR)?;
        let start = Instant::now();
        loop {
            match sidecar.channel.header().phase() {
                Some(Phase::Absent) => guest.failure()?,
                Some(Phase::Busy) => bail!(BUSY),
                _ => return Ok(sidecar),
            }
            if start.elapsed() > LOAD_LIMIT {
                bail!(
                    "process {pid} did not load the sidecar in time; if it still runs, try again"
                );
            }
            thread::sleep(Duration::from_millis(1) + start.elapsed() / 8);
        }
    }

    /// Makes `command` load the sidecar when it initialises CUDA or, with `observe`, as it starts.
    /// Call [`Self::launched`] next.
    pub fn for_launch(command: &mut Command, orders: Orders, observe: bool) -> Result<Self> {
        launch::prepare(command, &library::SIDECAR, observe)
            .map(|channel| Self::new(channel, orders))
    }

    /// Names the one process that may take the channel. Its children stay untraced.
    pub fn launched(&mut self, pid: u32) {
        self.channel
            .header()
            .launched_pid
            .store(pid, Ordering::Relaxed);
    }

    pub fn state(&mut self) -> State {
        let header = self.channel.header();
        let mut phase = header.phase();
        let has_vanished = phase != Some(Phase::Absent) && !self.channel.has_sidecar();
        if has_vanished {
            // It may have said goodbye since we looked.
            phase = header.phase();
        }
        let note = || printable(header.note());
        let paused_ns = header.paused_since_ns.load(Ordering::Relaxed);
        let paused = State::Paused {
            since_ns: paused_ns,
        };
        let is_stopped = header.stop_ns.load(Ordering::Relaxed) != 0;
        let live = State::Live {
            since_ns: header.live_since_ns.load(Ordering::Relaxed),
        };
        let note = match phase {
            None => return State::Unavailable("the job overwrote the sidecar's memory".into()),
            Some(Phase::Busy) => return State::Unavailable(BUSY.into()),
            Some(Phase::Unavailable) => return State::Unavailable(note()),
            Some(Phase::Paused) if !has_vanished => return paused,
            Some(Phase::Loaded) if !has_vanished && !header.is_ordered(order::DEVICE) => {
                return paused;
            }
            Some(Phase::Absent | Phase::Loaded) if !is_stopped && !has_vanished => {
                return State::Waiting;
            }
            Some(Phase::Starting) if !has_vanished => return State::Starting,
            Some(Phase::Live) if !has_vanished => return live,
            Some(Phase::Absent | Phase::Loaded | Phase::Starting | Phase::Paused) => None,
            Some(Phase::Live) => Some(VANISHED.into()),
            Some(Phase::Left) => Some(note()).filter(|note| !note.is_empty()),
        };
        if self.channel.is_drained() {
            State::Left { note }
        } else if paused_ns > header.live_since_ns.load(Ordering::Relaxed) {
            paused
        } else {
            live
        }
    }

    /// Whether the sidecar is gone, or will not come, and everything has been drained.
    pub fn has_left(&mut self) -> bool {
        let header = self.channel.header();
        let is_expected =
            header.phase() == Some(Phase::Absent) && header.stop_ns.load(Ordering::Relaxed) == 0;
        !is_expected
            && !self.channel.has_sidecar()
            && self.channel.is_drained()
            && !self.spans.is_waiting(self.channel.ops())
    }

    pub fn observer(&mut self) -> Observer {
        let header = self.channel.header();
        if header.phase() == Some(Phase::Busy) {
            return Observer::Unavailable(BUSY.into());
        }
        if let Some(reason) = header.observer_refusal() {
            return Observer::Unavailable(printable(reason));
        }
        match header.observer_ns.load(Ordering::Acquire) {
            since_ns @ 1.. => Observer::On { since_ns },
            negated => Observer::Off {
                since_ns: negated.saturating_neg(),
            },
        }
    }

    /// When CUPTI was last paused, or zero.
    pub fn paused_ns(&self) -> i64 {
        self.channel
            .header()
            .paused_since_ns
            .load(Ordering::Relaxed)
    }

    /// Once CUPTI has described the device.
    pub fn uuid_of(&self, device: u32) -> Option<[u8; 16]> {
        self.decoder.devices.get(&device).copied()
    }

    /// Has the sidecar find CUPTI without starting it, until the next [`Self::order`].
    pub fn ask_for_cupti_version(&mut self) {
        let orders = &self.channel.header().orders;
        orders.fetch_or(order::CUPTI_VERSION, Ordering::Relaxed);
    }

    /// `CUPTI_API_VERSION`, once it has been asked for and the job has initialised CUDA.
    pub fn cupti_version(&self) -> Option<u32> {
        Some(self.channel.header().cupti_version.load(Ordering::Relaxed)).filter(|&it| it != 0)
    }

    /// Whether a pause has left CUPTI attached.
    pub fn cupti_lingers(&self) -> bool {
        let header = self.channel.header();
        header.cupti_lingers.load(Ordering::Relaxed) != 0
    }

    pub fn forget_host_blocks(&mut self) {
        self.spans.forget_host_blocks();
    }

    /// Appends what the observer has seen, timed by `CLOCK_MONOTONIC`. True if more is waiting.
    pub fn drain_ops(&mut self, recorder_names: &mut Names, out: &mut Vec<Observed>) -> bool {
        self.spans.drain(self.channel.ops(), recorder_names, out)
    }

    /// Appends the events that have arrived, or a large batch of them. Never waits.
    pub fn drain(&mut self, names: &mut Names, out: &mut Vec<DeviceEvent>) {
        let is_sound = self.channel.peek(&mut self.batch, BATCH_WORDS).is_ok();
        let is_all = self.batch.len() < BATCH_WORDS;
        match self.decoder.decode(&self.batch, names, out) {
            // Records are written whole, so only the end of a batch can cut one.
            Some(words) if is_sound && (words == self.batch.len() || !is_all) => {
                self.channel.advance(words);
            }
            _ => {
                self.decoder.malformed += 1;
                self.channel.skip_to_end();
            }
        }
    }

    /// What has been lost since the last call, by reason.
    pub fn take_losses(&mut self) -> Vec<(&'static str, u64)> {
        let totals = &self.channel.header().losses;
        let counts = totals
            .iter()
            .chain([&self.channel.ops().dropped])
            .zip(&mut self.reported)
            .map(|(total, reported)| {
                let count = total.load(Ordering::Relaxed).saturating_sub(*reported);
                *reported += count;
                count
            });
        let malformed =
            std::mem::take(&mut self.decoder.malformed) + std::mem::take(&mut self.spans.malformed);
        (Loss::ALL
            .map(Loss::reason)
            .into_iter()
            .chain([OBSERVER_LOSS])
            .zip(counts))
        .chain([("malformed data from the job", malformed)])
        .filter(|&(_, count)| count != 0)
        .collect()
    }

    /// Asks the sidecar to let launched work finish, send the rest, and leave. Never waits: drain
    /// until the state is final, which takes it at most about three seconds once it is live.
    pub fn stop(&mut self) {
        self.channel.ask_to_leave();
    }
}

fn printable(note: impl Iterator<Item = u8>) -> String {
    String::from_utf8_lossy(&note.collect::<Vec<_>>()).replace(char::is_control, " ")
}
