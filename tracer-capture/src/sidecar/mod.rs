//! The collector's end of the sidecar.

mod channel;
pub mod chunks;
pub mod decode;
mod frames;
mod inputs;
mod launch;
pub mod observed;
mod programs;
mod ticks;

use std::process::Command;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use tracer_common::sidecar::{Dropped, INJECTED_ENTRY, Phase, order, tier};
use tracer_common::stacks::PythonLayout;
use tracer_process::job::Job;
use tracer_process::payload::Payload;
use tracer_store::Tier;
use tracer_store::event::DeviceEvent;
use tracer_store::losses::Loss;
use tracer_store::names::Names;

use self::channel::Channel;
use self::chunks::Reader;
use self::decode::Decoder;
pub(crate) use self::launch::NVTX_VARIABLE;
pub use self::observed::Observed;
use self::observed::{Decoding, Spans};
use self::ticks::Reading;

const SIDECAR: Payload = Payload {
    image: include_bytes!(env!("SIDECAR_LIBRARY")),
    soname: env!("SIDECAR_SONAME"),
    entry: INJECTED_ENTRY,
};

/// Loading waits for the loader's lock, which the job holds while it loads a large library.
const LOAD_LIMIT: Duration = Duration::from_secs(15);
/// About 50,000 events.
const BATCH_WORDS: usize = 1 << 18;

/// What each of the sidecar's counters is stored as, in the order of [`Dropped`].
const DROPPED_AS: [Loss; Dropped::COUNT] = [
    Loss::CuptiFull,
    Loss::DroppedByCupti,
    Loss::InvalidRecord,
    Loss::UnknownClock,
    Loss::Unfinished,
    Loss::Exec,
];

const BUSY: &str =
    "another systrace capture holds this job; wait for it to end, or pass --no-inject";
const VANISHED: &str = "the job ended or replaced itself without running its exit handlers, so \
                        its last device activity is missing";

/// What the sidecar is to record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Orders {
    pub device: bool,
    /// Without this, it leaves PyTorch alone for the rest of the capture.
    pub steps: bool,
    pub ops: bool,
}

/// How PyTorch is recorded. Fixed for a capture.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Detail {
    pub every_op: bool,
    pub shapes: bool,
    pub memory: bool,
    /// Whether the observer records every operator, and no stub does.
    pub observer: bool,
    /// Whether a libtorch without slots is left to the uprobes.
    pub slots_only: bool,
    pub step_on: Option<String>,
}

/// What the sidecar sees of PyTorch. Times are Unix time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Torch {
    /// Nothing yet.
    Awaited,
    /// Steps alone. `since_ns` is when operators went off, or zero.
    Steps {
        tier: Tier,
        since_ns: i64,
    },
    Ops {
        tier: Tier,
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
    /// There will be no more device records, for this reason. Final, but host events go on.
    Unavailable(String),
    /// Every record has been drained. The note says what is missing or stays behind. Final.
    Left { note: Option<String> },
}

/// One capture's source of device activity and host events. Dropping it tells the sidecar to leave.
pub struct Sidecar {
    channel: Channel,
    decoder: Decoder,
    spans: Spans,
    reader: Reader,
    /// The orders that are fixed for the capture.
    fixed_orders: u32,
    batch: Vec<u64>,
    reported: [u64; Dropped::COUNT],
    reported_dropped: u64,
    warned_bytes: usize,
}

/// The bits of those orders that are given.
fn bits<const COUNT: usize>(orders: [(bool, u32); COUNT]) -> u32 {
    orders.iter().filter(|bit| bit.0).map(|bit| bit.1).sum()
}

impl Sidecar {
    fn new(channel: Channel, orders: Orders, detail: &Detail, is_invited: bool) -> Self {
        let uses_cycles = ticks::cycles_are_sound();
        let step_on = detail.step_on.as_deref().unwrap_or_default();
        channel.header().set_step_on(step_on);
        let mut sidecar = Self {
            spans: Spans::default(),
            reader: Reader::new(channel.ops(), Reading::now(uses_cycles)),
            fixed_orders: bits([
                (detail.every_op, order::EVERY_OP),
                (detail.shapes, order::SHAPES),
                (detail.memory, order::MEMORY),
                (detail.observer, order::OBSERVER),
                (detail.slots_only, order::SLOTS_ONLY),
                (uses_cycles, order::CYCLES),
                (is_invited, order::AT_ONCE),
            ]),
            channel,
            decoder: Decoder::default(),
            batch: Vec::new(),
            reported: [0; _],
            reported_dropped: 0,
            warned_bytes: 0,
        };
        sidecar.order(orders);
        sidecar
    }

    /// Never waits.
    pub fn order(&mut self, orders: Orders) {
        let bits = bits([
            (orders.device, order::DEVICE),
            (orders.steps, order::STEPS),
            (orders.ops, order::OPS),
        ]);
        let header = self.channel.header();
        header
            .orders
            .store(self.fixed_orders | bits, Ordering::Release);
    }

    /// Has the next `ops` operators send their inputs.
    pub fn sample_shapes(&mut self, ops: u64) {
        self.channel.ops().begin_sample(ops);
    }

    /// From now on it notes Python stacks, and describes each anew.
    pub fn set_python(&mut self, layout: PythonLayout) {
        self.channel.header().set_python(layout);
    }

    /// Loads the sidecar into a running process. Returns without waiting for CUPTI.
    pub fn inject(pid: u32, orders: Orders) -> Result<Self> {
        Self::inject_into(&Job::open(pid)?, orders, &Detail::default())
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub fn inject_into(_: &Job, _: Orders, _: &Detail) -> Result<Self> {
        Err(tracer_process::platform::check().expect_err("this is not x86-64"))
    }

    /// As [`Self::inject`], for a process that is held already.
    #[cfg(target_arch = "x86_64")]
    pub fn inject_into(job: &Job, orders: Orders, detail: &Detail) -> Result<Self> {
        let new = |channel| Self::new(channel, orders, detail, job.invitation.is_some());
        if let Some(invitation) = &job.invitation {
            let (channel, files) = launch::make(&SIDECAR)?;
            let sidecar = new(channel);
            invitation.ask_to_load(&SIDECAR, files)?;
            return sidecar.await_arrival(job, || {
                ensure!(
                    !invitation.is_withdrawn(),
                    "the job ended the capture first"
                );
                Ok(())
            });
        }
        let guest = tracer_process::inject::enter(job)?;
        let sidecar = new(Channel::create(guest.shared.try_clone()?)?);
        guest.load(&SIDECAR)?;
        sidecar.await_arrival(job, || guest.failure())
    }

    /// `failure` tells if it will not come.
    fn await_arrival(self, job: &Job, failure: impl Fn() -> Result<()>) -> Result<Self> {
        let (pid, start) = (job.pid(), Instant::now());
        loop {
            match self.channel.header().phase() {
                Some(Phase::Absent) => failure()?,
                Some(Phase::Busy) => bail!(BUSY),
                _ => return Ok(self),
            }
            ensure!(
                start.elapsed() < LOAD_LIMIT,
                "process {pid} did not load the sidecar in time; if it still runs, try again"
            );
            thread::sleep(Duration::from_millis(1) + start.elapsed() / 8);
        }
    }

    /// Makes `command` load the sidecar when it initialises CUDA or, if steps are ordered, as it
    /// starts. Call [`Self::launched`] next.
    pub fn for_launch(command: &mut Command, orders: Orders, detail: &Detail) -> Result<Self> {
        launch::prepare(command, &SIDECAR, orders.steps)
            .map(|channel| Self::new(channel, orders, detail, false))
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
            && !self.reader.is_waiting(self.channel.ops())
    }

    /// Whether it has taken the channel.
    pub fn has_arrived(&self) -> bool {
        self.channel.header().phase() != Some(Phase::Absent)
    }

    pub fn job_exits(&self) -> bool {
        self.channel.header().job_exits.load(Ordering::Relaxed) != 0
    }

    pub fn torch(&self) -> Torch {
        let header = self.channel.header();
        if header.phase() == Some(Phase::Busy) {
            return Torch::Unavailable(BUSY.into());
        }
        if let Some(reason) = header.torch_refusal() {
            return Torch::Unavailable(printable(reason));
        }
        let tier = match header.tier.load(Ordering::Acquire) {
            tier::STUBS => Tier::Stubs,
            tier::OBSERVER => Tier::Observer,
            _ => return Torch::Awaited,
        };
        match header.ops_ns.load(Ordering::Acquire) {
            since_ns @ 1.. => Torch::Ops { tier, since_ns },
            negated => Torch::Steps {
                tier,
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

    /// How many spans the stubs have begun, and how many the callback has.
    pub fn span_counts(&self) -> (u64, u64) {
        (
            self.spans.stubbed,
            self.spans.observed + self.spans.programs.count,
        )
    }

    /// Appends the host events from before `until_ns`, in order. `out` must be empty. Returns how
    /// far it has come, and whether more are waiting. All times are by `CLOCK_MONOTONIC`.
    pub fn drain_ops(
        &mut self,
        until_ns: i64,
        names: &mut Names,
        out: &mut Vec<Observed>,
    ) -> (i64, bool) {
        let expects_more = self.channel.header().has_late_spans.load(Ordering::Acquire) != 0;
        self.spans.programs.wall_offset_ns = crate::clock::measure_offset();
        let (spans, now) = (
            &mut self.spans,
            Reading::now(self.fixed_orders & order::CYCLES != 0),
        );
        let decoding = &mut Decoding { spans, names, out };
        let behind = (self.reader).read(self.channel.ops(), (now, until_ns), decoding);
        // A job that has been killed has not said so.
        let expects_more = expects_more && self.channel.has_sidecar();
        let (merger, read_ns) = (&mut self.spans.programs.merger, behind.unwrap_or(until_ns));
        (merger.merge(read_ns, expects_more, out), behind.is_some())
    }

    /// Appends the events that wait for late spans, when none can come any more.
    pub fn flush_ops(&mut self, out: &mut Vec<Observed>) {
        self.spans.programs.merger.flush(out);
    }

    /// Since when some operators are missing or, negated, no longer. Zero if none ever were.
    pub fn interrupted_ns(&self) -> i64 {
        self.channel.header().interrupted_ns.load(Ordering::Acquire)
    }

    /// What it has said is missing of a framework, since the last call.
    pub fn take_warnings(&mut self) -> Vec<String> {
        let news: Vec<_> = self
            .channel
            .header()
            .warnings()
            .skip(self.warned_bytes)
            .collect();
        self.warned_bytes += news.len();
        let lines = news.split(|&it| it == b'\n').filter(|it| !it.is_empty());
        lines.map(|it| printable(it.iter().copied())).collect()
    }

    /// Appends the ends of the spans that are open, as lost.
    pub fn abandon_ops(&mut self, time_ns: i64, out: &mut Vec<Observed>) {
        self.flush_ops(out);
        self.spans.abandon(|_| true, time_ns, out);
    }

    /// How many host records have made no sense since the last call.
    pub fn take_malformed(&mut self) -> u64 {
        std::mem::take(&mut self.spans.malformed)
    }

    /// How many host events have found the ring full since the last call.
    pub fn take_dropped(&mut self) -> u64 {
        let total = self.channel.ops().dropped.load(Ordering::Relaxed);
        let count = total.saturating_sub(self.reported_dropped);
        self.reported_dropped += count;
        if count > 0 {
            self.spans.forget_host_blocks();
        }
        count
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

    /// What has been lost of the device's records since the last call, by reason.
    pub fn take_losses(&mut self) -> Vec<(Loss, u64)> {
        let totals = &self.channel.header().losses;
        let counts = totals
            .iter()
            .zip(&mut self.reported)
            .map(|(total, reported)| {
                let count = total.load(Ordering::Relaxed).saturating_sub(*reported);
                *reported += count;
                count
            });
        let malformed = std::mem::take(&mut self.decoder.malformed);
        (DROPPED_AS.into_iter().zip(counts))
            .chain([(Loss::CuptiMalformed, malformed)])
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
