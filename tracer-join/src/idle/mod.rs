//! Why a device is idle: each gap is split among causes by what the launching thread was doing.
//!
//! This is pure, and serves a stored trace and a live view alike. Rows of the host go into a
//! [`HostLog`], and a device's work then goes through [`Gaps`]. A server's [`Pauses`] rename what
//! lies between its steps. `docs/idle.md` gives the rules.

mod gaps;
mod host;
mod launchers;
mod layer;
mod log;
mod pauses;

pub use self::gaps::{Gaps, LATENCY_NS, Launch};
pub use self::host::Host;
pub use self::log::{HostLog, ThreadId, call_blocks, copy_blocks, is_slow};
pub use self::pauses::{Pause, PauseLog, Pauses, Request, polls};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    DataLoader,
    /// In a call that waits for the device.
    Blocked,
    /// Dispatching that the queue would have hidden, had a sync not emptied it.
    Refilling,
    /// In a call that took long, though it does not wait for the device.
    SlowCall,
    LaunchBound,
    Python,
    HostOps,
    /// Running, where there are no ops to say in what.
    HostCode,
    Compilation,
    Gc,
    Gil,
    Preempted,
    Io,
    Communication,
    Asleep,
    /// A server works, outside any of its steps.
    BetweenSteps,
    /// A server has no work.
    Waiting,
    /// The next work had been launched.
    Queued,
    /// The next work's launch is not known.
    Unlinked,
    /// Nothing was recorded of the thread.
    Unrecorded,
}

impl Cause {
    /// The columns `cause` and `detail`.
    pub fn names(self) -> (&'static str, Option<&'static str>) {
        match self {
            Self::DataLoader => ("dataloader", None),
            Self::Blocked => ("sync", Some("blocked")),
            Self::Refilling => ("sync", Some("refilling")),
            Self::SlowCall => ("slow_call", None),
            Self::LaunchBound => ("launch_bound", None),
            Self::Python => ("python", None),
            Self::HostOps => ("host_ops", None),
            Self::HostCode => ("host_code", None),
            Self::Compilation => ("compilation", None),
            Self::Gc => ("gc", None),
            Self::Gil => ("gil", None),
            Self::Preempted => ("preempted", None),
            Self::Io => ("io", None),
            Self::Communication => ("communication", None),
            Self::BetweenSteps => ("between_steps", None),
            Self::Waiting => ("waiting", None),
            Self::Asleep => ("unknown", Some("asleep")),
            Self::Queued => ("unknown", Some("queued")),
            Self::Unlinked => ("unknown", Some("no launch")),
            Self::Unrecorded => ("unknown", Some("not recorded")),
        }
    }

    /// As a ranking shows it: the parts of `sync` are one, and those of `unknown` are not.
    pub fn label(self) -> String {
        match self.names() {
            ("unknown", Some(detail)) => format!("unknown: {detail}"),
            (name, _) => name.to_owned(),
        }
    }
}
