//! Two runs of Nsight Compute side by side, kernel by kernel.

mod gate;
mod page;

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use tracer_query::Trace;
use tracer_query::engine::{Budget, Engine};

use super::change::{Judgement, Presence};
use super::{FLOOR, Gate};
use crate::kernels::{Figures, Group, Holds, Identity, Limit, Measured, Metrics, pair};

/// Two runs of one launch may differ by this share of its time, and by this much more. It stands
/// in for the noise that one launch cannot show.
const RESOLUTION: (f64, f64) = (0.02, 300.0);
const STANDARD_ERRORS: f64 = 3.0;

/// What changed from A to B.
#[derive(Debug, Serialize)]
pub struct KernelDiff {
    conclusion: String,
    pub gate: Option<Gate>,
    pub warnings: Vec<String>,
    a: Side,
    b: Side,
    per: &'static str,
    /// Of all kernels. One that is on both sides counts as often as A launched it.
    kernel_time: Option<Time>,
    /// The largest changes first.
    kernels: Vec<KernelChange>,
}

#[derive(Debug, Serialize)]
struct Side {
    name: String,
    devices: BTreeSet<String>,
    launches: usize,
    total_ns: f64,
    losses: Vec<String>,
}

#[derive(Debug, Serialize)]
struct KernelChange {
    name: String,
    presence: Presence,
    /// Of one launch, if both sides have it.
    #[serde(flatten)]
    time: Option<Time>,
    a: Option<Kernel>,
    b: Option<Kernel>,
}

/// One side of a [`KernelChange`].
#[derive(Debug, Serialize)]
struct Kernel {
    #[serde(flatten)]
    identity: Identity,
    launches: usize,
    mean_ns: Option<f64>,
    #[serde(flatten)]
    figures: Figures,
    limit: Option<Limit>,
}

#[derive(Clone, Copy, Debug, Serialize)]
struct Time {
    a_ns: f64,
    b_ns: f64,
    change_ns: f64,
    /// As a share of `a_ns`.
    change: f64,
    noise_ns: f64,
    verdict: Judgement,
    /// The part of the noise that the launches themselves show.
    #[serde(skip)]
    scatter_ns: f64,
}

impl KernelDiff {
    /// `None` if both have timelines, which [`super::Diff`] compares. The arguments are as its.
    pub fn of(a: (&Trace, &Path), b: (&Trace, &Path), limit: Option<f64>) -> Result<Option<Self>> {
        let holds = |(trace, name): (&Trace, &Path)| {
            Holds::of(trace).with_context(|| format!("cannot compare {name:?}"))
        };
        let (metrics, timeline) = match (holds(a)?, holds(b)?) {
            (Holds::Metrics, Holds::Timeline) => (a.1, b.1),
            (Holds::Timeline, Holds::Metrics) => (b.1, a.1),
            (Holds::Metrics, _) | (_, Holds::Metrics) => {
                let read =
                    |trace: &Trace| Measured::of(&Engine::new(&trace.snapshot()?, Budget::FRUGAL)?);
                return Ok(Some(Self::compare(
                    (read(a.0)?, a.1),
                    (read(b.0)?, b.1),
                    limit,
                )));
            }
            _ => return Ok(None),
        };
        bail!(
            "{metrics:?} is Nsight Compute's and {timeline:?} is a timeline, and their times cannot \
             be compared: ncu runs each kernel alone, with cold caches and locked clocks. Give two \
             files of one kind"
        )
    }

    fn compare(a: (Measured, &Path), b: (Measured, &Path), limit: Option<f64>) -> Self {
        let [side_a, side_b] = [&a, &b].map(|(it, name)| Side {
            name: name.to_string_lossy().into(),
            devices: it.devices.clone(),
            launches: it.launches(),
            total_ns: it.groups.iter().filter_map(Group::total_ns).sum(),
            losses: it.losses.clone(),
        });
        let floor_ns = FLOOR * side_a.total_ns.max(side_b.total_ns);
        let pairs = pairs(&a.0.groups, &b.0.groups).into_iter();
        let mut kernels: Vec<_> = pairs.map(|it| KernelChange::new(it, floor_ns)).collect();
        kernels.sort_by(|x, y| {
            let [of_x, of_y] = [x, y].map(|it| it.totals_ns()).map(|[a, b]| (b - a).abs());
            y.is_clear().cmp(&x.is_clear()).then(of_y.total_cmp(&of_x))
        });
        let sum = |side: usize| kernels.iter().map(|it| it.totals_ns()[side]).sum();
        let squares = kernels
            .iter()
            .filter_map(|it| Some((it.time?.scatter_ns * it.a.as_ref()?.launches as f64).powi(2)));
        let mut diff = Self {
            conclusion: String::new(),
            gate: None,
            warnings: Vec::new(),
            a: side_a,
            b: side_b,
            per: "launch",
            kernel_time: Time::new(sum(0), sum(1), squares.sum::<f64>().sqrt(), floor_ns),
            kernels,
        };
        diff.gate = limit.map(|limit| gate::of(&diff, limit));
        (diff.conclusion, diff.warnings) = (page::conclusion(&diff), page::warnings(&diff));
        diff
    }

    pub fn write_json(&self, out: &mut impl Write) -> Result<()> {
        crate::write_json(self, out)
    }
}

/// By name and geometry. Tuning a kernel changes its geometry, so what is left pairs by name alone,
/// where that leaves no choice.
fn pairs<'a>(a: &'a [Group], b: &'a [Group]) -> Vec<[Option<&'a Group>; 2]> {
    let mut pairs = Vec::new();
    let [mut a, mut b] = [a, b].map(Vec::from_iter);
    for by_geometry in [true, false] {
        let key = |it: &&Group| Identity {
            name: it.identity.name.clone(),
            grid: it.identity.grid.filter(|_| by_geometry),
            block: it.identity.block.filter(|_| by_geometry),
        };
        let [ours, theirs] = [&a, &b].map(|it| Vec::from_iter(it.iter().map(key)));
        let mut found = pair(&Vec::from_iter(&ours), &Vec::from_iter(&theirs)).into_iter();
        let mut unpaired = Vec::from_iter(b.into_iter().map(Some));
        a.retain(|&it| {
            let twin = found.next().and_then(|at| unpaired[at.ok()?].take());
            pairs.extend(twin.map(|twin| [Some(it), Some(twin)]));
            twin.is_none()
        });
        b = unpaired.into_iter().flatten().collect();
    }
    pairs.extend(a.into_iter().map(|it| [Some(it), None]));
    pairs.extend(b.into_iter().map(|it| [None, Some(it)]));
    pairs
}

impl KernelChange {
    fn new([a, b]: [Option<&Group>; 2], floor_ns: f64) -> Self {
        let time = a.zip(b).and_then(|(a, b)| {
            let floor_ns = floor_ns / a.launches.len() as f64;
            Time::new(a.mean_ns()?, b.mean_ns()?, scatter_ns(a, b), floor_ns)
        });
        let kernel = |group: &Group| {
            let metrics = Metrics::of(group);
            Kernel {
                identity: group.identity.clone(),
                launches: metrics.launches,
                mean_ns: metrics.mean_ns,
                figures: metrics.figures,
                limit: metrics.finding.limit,
            }
        };
        Self {
            name: a
                .or(b)
                .map(|it| it.identity.name.clone())
                .unwrap_or_default(),
            presence: match (a, b) {
                (None, _) => Presence::New,
                (_, None) => Presence::Vanished,
                _ => Presence::Both,
            },
            time,
            a: a.map(kernel),
            b: b.map(kernel),
        }
    }

    /// What it adds to each side of `kernel_time`.
    fn totals_ns(&self) -> [f64; 2] {
        let launches = self
            .a
            .iter()
            .chain(&self.b)
            .next()
            .map_or(0, |it| it.launches) as f64;
        let means = [&self.a, &self.b].map(|it| it.as_ref().and_then(|it| it.mean_ns));
        let counts = self.time.is_some() || self.presence != Presence::Both;
        means.map(|ns| launches * ns.filter(|_| counts).unwrap_or(0.0))
    }

    fn is_clear(&self) -> bool {
        let is_clear = |it: Time| matches!(it.verdict, Judgement::Slower | Judgement::Faster);
        self.presence != Presence::Both || self.time.is_some_and(is_clear)
    }
}

/// One geometry may serve several shapes in turn. With as many launches on each side, each is
/// therefore compared with the one in its place, so that the shapes do not pass for noise.
fn scatter_ns(a: &Group, b: &Group) -> f64 {
    let variance_of_mean = |values: &[f64]| {
        let count = values.len() as f64;
        let mean = values.iter().sum::<f64>() / count;
        let squares: f64 = values.iter().map(|it| (it - mean).powi(2)).sum();
        squares / (count - 1.0).max(1.0) / count
    };
    let [a, b] = [a, b].map(|it| Vec::from_iter(it.times_ns()));
    let variance = match a.len() == b.len() {
        true => {
            // What is left of each difference if all launches changed by the same factor.
            let factor = b.iter().sum::<f64>() / a.iter().sum::<f64>().max(1.0);
            variance_of_mean(&Vec::from_iter(
                a.iter().zip(&b).map(|(a, b)| b - factor * a),
            ))
        }
        false => variance_of_mean(&a) + variance_of_mean(&b),
    };
    STANDARD_ERRORS * variance.sqrt()
}

impl Time {
    /// `None` unless both sides took some.
    fn new(a_ns: f64, b_ns: f64, scatter_ns: f64, floor_ns: f64) -> Option<Self> {
        let (change_ns, noise_ns) = (
            b_ns - a_ns,
            scatter_ns.max(RESOLUTION.0 * a_ns + RESOLUTION.1),
        );
        (a_ns > 0.0 && b_ns > 0.0).then(|| Self {
            a_ns,
            b_ns,
            change_ns,
            change: change_ns / a_ns,
            noise_ns,
            scatter_ns,
            verdict: match change_ns {
                ns if ns.abs() <= noise_ns => Judgement::WithinNoise,
                ns if ns.abs() <= floor_ns => Judgement::Negligible,
                0.0.. => Judgement::Slower,
                _ => Judgement::Faster,
            },
        })
    }
}
