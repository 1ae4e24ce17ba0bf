//! A verdict: the bound, its one partition of the time, and the advice on its parts.
//!
//! Invariant: the parts add up to 1, and the advice on a part has no more at stake than the part.

use serde::Serialize;
use tracer_query::passes::path::{Change, Prediction};
use tracer_query::text::{elide, printable};

use super::gains::change_of;

/// From this share of the time, a loss is worth advice.
pub(super) const NOTABLE: f64 = 0.10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    Compute,
    Communication,
    /// The other ranks wait for one.
    Straggler,
    /// A collective does not end.
    Hang,
    Copies,
    /// The devices of one process take turns.
    Turns,
    /// Work that had been launched did not start.
    Gaps,
    Input,
    Syncs,
    Launches,
    /// A call that neither waits nor is quick.
    SlowCall,
    HostOps,
    Python,
    /// A server's own work between its steps.
    BetweenSteps,
    Compilation,
    Gc,
    Gil,
    Preempted,
    Io,
    /// The host, for a reason that the trace does not show.
    Host,
    Cpu,
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Verdict {
    /// What matters more than speed: a death, a standstill, or memory that grows.
    pub alerts: Vec<String>,
    pub bound: Bound,
    pub headline: String,
    pub evidence: Vec<String>,
    /// What makes the evidence less sure.
    pub caveats: Vec<String>,
    /// All of the time, once. The largest first.
    pub parts: Vec<Part>,
    /// The largest predicted gain first or, where there is none, the most time at stake.
    pub advice: Vec<Advice>,
    pub hottest_kernel: Option<Inspection>,
}

/// One way in which time goes.
pub(super) struct Finding {
    pub bound: Bound,
    pub share: f64,
    pub headline: String,
    pub evidence: Vec<String>,
    /// They add up to `share`.
    pub parts: Vec<Part>,
    pub advice: Vec<Advice>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Inspection {
    pub name: String,
    /// Of the time of all kernels.
    pub share: f64,
    /// Which tool applies.
    pub text: String,
    /// For a POSIX shell.
    pub command: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Part {
    pub name: String,
    pub share: f64,
    /// That share of a mean step.
    pub step_ns: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Advice {
    pub text: String,
    /// The name of the part that it concerns. `None` if it is on getting a better trace.
    pub part: Option<String>,
    /// The share of the time that it concerns.
    pub share: Option<f64>,
    /// That share of a mean step.
    pub step_ns: Option<f64>,
    /// What following it is to a replay. `None` where the report cannot tell.
    #[serde(skip)]
    pub change: Option<Change>,
    /// `None` if it is on getting a better trace.
    pub prediction: Option<Prediction>,
}

impl Bound {
    /// Whether it blames the host, which tracing itself slows.
    pub(super) fn is_host(self) -> bool {
        use Bound::*;
        match self {
            Compute | Communication | Copies | Turns | Gaps | Cpu | Unknown => false,
            Straggler | Hang | Input | Syncs | Launches | SlowCall | HostOps | Python
            | BetweenSteps | Compilation | Gc | Gil | Preempted | Io | Host => true,
        }
    }
}

impl Part {
    pub(super) fn new(name: &str, share: f64) -> Self {
        Self {
            name: name.to_owned(),
            share,
            step_ns: None,
        }
    }

    /// The name of the part that a cause of idle time makes.
    pub(super) fn name_of(label: &str) -> &str {
        match label {
            // `communication` is the device's.
            "communication" => "collectives",
            "unknown: asleep" => "asleep",
            _ if label.starts_with("unknown") => "unknown",
            _ => label,
        }
    }
}

impl Advice {
    pub(super) fn new(part: &str, share: f64, text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            part: Some(part.to_owned()),
            share: Some(share),
            step_ns: None,
            change: change_of(part),
            prediction: None,
        }
    }

    pub(super) fn making(self, change: Change) -> Self {
        let change = Some(change);
        Self { change, ..self }
    }

    /// How to get a better trace, which saves no time by itself.
    pub(super) fn for_data(text: &str) -> Self {
        Self {
            text: text.to_owned(),
            part: None,
            share: None,
            step_ns: None,
            change: None,
            prediction: None,
        }
    }
}

impl Verdict {
    pub(super) fn unknown(why: &str, evidence: Vec<String>, remedy: &str) -> Self {
        Self {
            alerts: Vec::new(),
            bound: Bound::Unknown,
            headline: format!("Cannot tell what bounds this job: {why}."),
            evidence,
            caveats: Vec::new(),
            parts: vec![Part::new("unknown", 1.0)],
            advice: vec![Advice::for_data(remedy)],
            hottest_kernel: None,
        }
    }

    /// Takes up to `most` out of a part, and returns how much. Advice on it shrinks, or goes.
    pub(super) fn take(&mut self, name: &str, most: f64) -> f64 {
        let Some(part) = self.parts.iter_mut().find(|it| it.name == name) else {
            return 0.0;
        };
        let taken = part.share.min(most);
        if taken <= 0.0 {
            return 0.0;
        }
        let kept = 1.0 - taken / part.share;
        part.share -= taken;
        self.advice.retain_mut(|it| {
            let share = it
                .share
                .as_mut()
                .filter(|_| it.part.as_deref() == Some(name));
            share.is_none_or(|share| {
                *share *= kept;
                *share >= NOTABLE
            })
        });
        taken
    }

    /// Joins the parts of one name, and gives each share its time.
    pub(super) fn settle(&mut self, step_ns: Option<f64>) {
        let parts = &mut self.parts;
        parts.sort_by(|a, b| a.name.cmp(&b.name));
        parts.dedup_by(|next, kept| {
            let is_same = next.name == kept.name;
            kept.share += if is_same { next.share } else { 0.0 };
            is_same
        });
        parts.retain(|it| it.share > 1e-12);
        parts.sort_by(|a, b| b.share.total_cmp(&a.share));
        for part in parts {
            part.step_ns = step_ns.map(|ns| ns * part.share);
        }
        for advice in &mut self.advice {
            advice.step_ns = step_ns.zip(advice.share).map(|(ns, share)| ns * share);
        }
    }
}

/// A name from the trace, short enough for a sentence.
pub(super) fn named(name: &str) -> String {
    elide(&printable(name), 60)
}
