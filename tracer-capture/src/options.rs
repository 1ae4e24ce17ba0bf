//! What a capture is asked to do.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tracer_remote::Store;

use crate::controller::Budget;
use crate::sidecar::Detail;
use crate::windows::Windows;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Level {
    /// Steps and device activity
    Minimal,
    /// Also working operators, annotations and the backward pass
    Standard,
    /// Every operator and autograd node
    Full,
}

impl Level {
    pub fn name(self) -> &'static str {
        match self {
            Self::Minimal => "minimal",
            Self::Standard => "standard",
            Self::Full => "full",
        }
    }
}

pub struct Options {
    pub output: PathBuf,
    /// Where `output` is uploaded to, if it is only a spool.
    pub store: Option<Arc<Store>>,
    /// `None` is all.
    pub ranks: Option<Vec<RangeInclusive<u32>>>,
    pub level: Level,
    /// Whether uprobes record steps and operators, though the sidecar could.
    pub ebpf: bool,
    /// Whether the observer records operators, though stubs could.
    pub observer: bool,
    pub shapes: bool,
    pub memory: bool,
    pub stacks: bool,
    /// Whether thread states, stalls and counters are recorded, above `minimal`.
    pub system: bool,
    pub duration: Option<Duration>,
    pub windows: Option<Windows>,
    /// What tracing may add to the step time, shared by all ranks.
    pub budget: Option<Budget>,
    pub step_on: Option<String>,
    pub max_bytes: u64,
    pub keep: Option<Duration>,
    /// Whether the windows around incidents are saved from what `keep` drops.
    pub saves: bool,
    /// For how long untraced steps are timed. By default that depends on the job's pace.
    pub baseline: Option<Duration>,
    /// Whether the sidecar may enter the job.
    pub inject: bool,
}

impl Options {
    /// Whether the observer is asked for, outright or through something that needs it.
    fn observes(&self) -> bool {
        self.observer || self.shapes || self.memory
    }

    /// Whether more is asked for than uprobes can give.
    pub fn needs_sidecar(&self) -> bool {
        self.level == Level::Full || self.observes()
    }

    /// The trace, as the user knows it.
    pub fn shown_output(&self) -> String {
        match &self.store {
            Some(store) => store.url.to_string(),
            None => self.output.display().to_string(),
        }
    }

    /// For how long a process is recorded, in words.
    pub(crate) fn extent(&self) -> String {
        match (self.duration, &self.windows) {
            (Some(duration), _) => format!("for {}", humantime::format_duration(duration)),
            (None, Some(_)) => "until its last window ends".into(),
            (None, None) => "until it exits or you press Ctrl-C".into(),
        }
    }

    pub(crate) fn selects(&self, rank: u32) -> bool {
        (self.ranks.as_ref()).is_none_or(|all| all.iter().any(|it| it.contains(&rank)))
    }

    pub(crate) fn watches_system(&self) -> bool {
        self.system && self.level != Level::Minimal
    }

    pub(crate) fn detail(&self, has_probes: bool) -> Detail {
        Detail {
            every_op: self.level == Level::Full,
            shapes: self.shapes,
            memory: self.memory,
            observer: self.observes(),
            slots_only: has_probes && !self.needs_sidecar(),
            step_on: self.step_on.clone(),
        }
    }
}

/// Level `standard`, with no limits, and as yet no `output`.
impl Default for Options {
    fn default() -> Self {
        Self {
            output: PathBuf::new(),
            store: None,
            ranks: None,
            level: Level::Standard,
            ebpf: false,
            observer: false,
            shapes: false,
            memory: false,
            stacks: false,
            system: true,
            duration: None,
            windows: None,
            budget: None,
            step_on: None,
            max_bytes: u64::MAX,
            keep: None,
            saves: false,
            baseline: None,
            inject: true,
        }
    }
}
