//! The collector's end of the sidecar.

mod channel;
mod decode;
mod launch;

use std::process::Command;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tracer_common::sidecar::{INJECTED_ENTRY, Loss, Phase};
use tracer_store::event::DeviceEvent;
use tracer_store::names::Names;

use self::channel::Channel;
use self::decode::Decoder;
use crate::inject::{self, Library};

const LIBRARY: Library = Library {
    image: include_bytes!(env!("SIDECAR_LIBRARY")),
    soname: env!("SIDECAR_SONAME"),
    entry: INJECTED_ENTRY,
};

/// Loading waits for the loader's lock, which the job holds while it loads a large library.
const LOAD_LIMIT: Duration = Duration::from_secs(15);
/// About 50,000 events.
const BATCH_WORDS: usize = 1 << 18;

const BUSY: &str =
    "another systrace capture holds this job; wait for it to end, or pass --no-inject";
const VANISHED: &str = "the job ended or replaced itself without running its exit handlers, so \
                        its last device activity is missing";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    /// The sidecar is not loaded, or the job has not initialised CUDA yet.
    Waiting,
    /// CUPTI is starting, which can take many seconds.
    Starting,
    /// Work launched from `since_ns`, in Unix time, is recorded.
    Live { since_ns: i64 },
    /// There will be no records, for this reason. Final.
    Unavailable(String),
    /// Every record has been drained. The note says what is missing or stays behind. Final.
    Left { note: Option<String> },
}

/// One capture's source of device activity. Dropping it tells the sidecar to leave.
pub struct Sidecar {
    channel: Channel,
    decoder: Decoder,
    batch: Vec<u64>,
    reported: [u64; Loss::ALL.len()],
}

impl Sidecar {
    fn new(channel: Channel) -> Self {
        Self {
            channel,
            decoder: Decoder::default(),
            batch: Vec::new(),
            reported: [0; _],
        }
    }

    /// Loads the sidecar into a running process. Returns without waiting for CUPTI.
    pub fn inject(pid: u32) -> Result<Self> {
        let guest = inject::enter(pid)?;
        let sidecar = Self::new(Channel::create(guest.shared.try_clone()?)?);
        guest.load(&LIBRARY)?;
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

    /// Makes `command` load the sidecar when it initialises CUDA. Call [`Self::launched`] next.
    pub fn for_launch(command: &mut Command) -> Result<Self> {
        launch::prepare(command, &LIBRARY).map(Self::new)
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
        let note = || {
            let note = String::from_utf8_lossy(&header.note().collect::<Vec<_>>()).into_owned();
            note.replace(char::is_control, " ")
        };
        let is_stopped = header.stop_ns.load(Ordering::Relaxed) != 0;
        let live = State::Live {
            since_ns: header.live_since_ns.load(Ordering::Relaxed),
        };
        let note = match phase {
            None => return State::Unavailable("the job overwrote the sidecar's memory".into()),
            Some(Phase::Busy) => return State::Unavailable(BUSY.into()),
            Some(Phase::Unavailable) => return State::Unavailable(note()),
            Some(Phase::Absent | Phase::Loaded) if !is_stopped && !has_vanished => {
                return State::Waiting;
            }
            Some(Phase::Starting) if !has_vanished => return State::Starting,
            Some(Phase::Live) if !has_vanished => return live,
            Some(Phase::Absent | Phase::Loaded | Phase::Starting) => None,
            Some(Phase::Live) => Some(VANISHED.into()),
            Some(Phase::Left) => Some(note()).filter(|note| !note.is_empty()),
        };
        if self.channel.is_drained() {
            State::Left { note }
        } else {
            live
        }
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
            .zip(&mut self.reported)
            .map(|(total, reported)| {
                let count = total.load(Ordering::Relaxed).saturating_sub(*reported);
                *reported += count;
                count
            });
        let malformed = std::mem::take(&mut self.decoder.malformed);
        (Loss::ALL.map(Loss::reason).into_iter().zip(counts))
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
