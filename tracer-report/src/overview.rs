//! What the text and the page both say before their tables.

use tracer_query::text::{count, duration, elide, percent, share};

use crate::facts::{Basis, DeviceTime, HostTime, Report, StepPoint, inflation};
use crate::verdict::Advice;

/// The most processes, devices or ranks' inflation that one fact lists.
const MOST_ITEMS: usize = 3;

/// A part of some time.
#[derive(Clone, Copy)]
pub(crate) struct Segment {
    /// A colour of the page's style sheet.
    pub class: &'static str,
    pub name: &'static str,
    pub ns: f64,
}

/// The parts of a device's or a host's time.
pub(crate) struct Split {
    pub title: String,
    pub segments: Vec<Segment>,
    pub notes: Vec<String>,
}

impl Split {
    /// The share of the whole that `segment` is.
    pub fn share(&self, segment: &Segment) -> String {
        share(segment.ns.ceil() as i64, self.total_ns().ceil() as i64)
    }

    pub fn total_ns(&self) -> f64 {
        self.segments.iter().map(|segment| segment.ns).sum()
    }
}

const DEVICE_PARTS: [(&str, &str); 4] = [
    ("compute", "compute"),
    ("communication", "communication only"),
    ("memory", "copies only"),
    ("idle", "idle"),
];
const HOST_PARTS: [(&str, &str); 5] = [
    ("compute", "ops"),
    ("memory", "calls outside ops"),
    ("communication", "blocking syncs"),
    ("idle", "DataLoader"),
    ("other", "Python or other code"),
];

/// Those of `parts` that took any time.
fn segments<const N: usize>(
    parts: [(&'static str, &'static str); N],
    times: [Option<f64>; N],
) -> Vec<Segment> {
    let known = parts.into_iter().zip(times);
    let known = known.filter_map(|((class, name), ns)| {
        Some(Segment {
            class,
            name,
            ns: ns?,
        })
    });
    known.filter(|segment| segment.ns > 0.0).collect()
}

impl DeviceTime {
    pub(crate) fn segments(&self, scale: f64) -> Vec<Segment> {
        let times = [
            self.compute_ns,
            self.exposed_communication_ns,
            self.exposed_memory_ns,
            self.idle_ns,
        ];
        segments(DEVICE_PARTS, times.map(|ns| Some(ns as f64 * scale)))
    }
}

impl HostTime {
    fn segments(&self, scale: f64) -> Vec<Segment> {
        let times = [
            self.ops_ns,
            self.calls_ns,
            self.sync_ns,
            self.dataloader_ns,
            Some(self.outside_ns),
        ];
        segments(HOST_PARTS, times.map(|ns| Some(ns? as f64 * scale)))
    }
}

impl StepPoint {
    pub(crate) fn device_segments(&self) -> Vec<Segment> {
        let times = [
            self.compute_ns,
            self.exposed_communication_ns,
            self.exposed_memory_ns,
            self.idle_ns,
        ];
        segments(DEVICE_PARTS, times)
    }

    pub(crate) fn host_segments(&self) -> Vec<Segment> {
        let times = [
            self.ops_ns,
            self.calls_ns,
            self.sync_ns,
            self.dataloader_ns,
            self.outside_ns,
        ];
        segments(HOST_PARTS, times)
    }
}

impl Advice {
    /// What it would gain or, failing a prediction, how much time it concerns.
    pub(crate) fn stake(&self) -> Option<String> {
        let predicted = self.prediction.as_ref();
        if let Some(it) = predicted
            && let Some((ns, share)) = it.gain_ns.zip(it.gain_share)
        {
            let gain = match share < 0.001 {
                true => "none by itself".to_owned(),
                false => format!("{} a step, {}", duration(ns), percent(share)),
            };
            return Some(format!("predicted gain: {gain}, with {}", it.with));
        }
        let share = percent(self.share?);
        let why = predicted.and_then(|it| it.lacks.as_ref());
        let why = why.map_or(String::new(), |it| format!("; no prediction, since {it}"));
        Some(match self.step_ns {
            Some(ns) => format!("at stake: {} a step, {share}{why}", duration(ns)),
            None => format!("at stake: {share} of the time{why}"),
        })
    }
}

impl Report {
    /// The same time as the verdict speaks of.
    pub(crate) fn device_split(&self) -> Option<Split> {
        let basis = Basis::of(self)?;
        let (period, scale) = match self.mean_step_ns().filter(|_| basis.of_steps) {
            Some(ns) => ("in a mean step", ns / basis.time.span_ns as f64),
            None => ("from first work to last", 1.0 / basis.devices.len() as f64),
        };
        let of = match basis.devices.len() {
            1 => String::new(),
            many => format!(", averaged over {many}"),
        };
        Some(Split {
            title: format!("{} time {period}{of}", self.unit()),
            segments: basis.time.segments(scale),
            notes: self.device_caveats(),
        })
    }

    pub(crate) fn host_split(&self) -> Option<Split> {
        let host = self.host.as_ref().filter(|host| host.covered_ns > 0)?;
        let (period, parts) = match host.steps {
            0 => ("in the whole trace", self.rank_count().max(1)),
            steps => ("in a mean step", steps),
        };
        let segments = match self.device.is_some() || host.sync_ns.or(host.calls_ns).is_some() {
            true => host.segments(1.0 / parts as f64),
            false => {
                self.cpu_segments(host.covered_ns as f64 / parts as f64 + self.mean_between_ns())
            }
        };
        Some(Split {
            title: format!("Host time {period}"),
            segments,
            notes: self.host_caveats(),
        })
    }

    /// The same parts as the verdict on a job without a device has.
    fn cpu_segments(&self, whole_ns: f64) -> Vec<Segment> {
        let mut parts = HOST_PARTS;
        (parts[1].1, parts[2].1) = ("waiting or held up", "collectives");
        let mut times = [0.0; HOST_PARTS.len()];
        for (label, share) in self.cpu_shares() {
            let known = ["host_ops", "", "communication", "dataloader", "python"];
            let label = if label == "between_steps" {
                "python"
            } else {
                &label
            };
            times[known.iter().position(|it| *it == label).unwrap_or(1)] += share * whole_ns;
        }
        segments(parts, times.map(Some))
    }

    /// Labelled lines about the trace itself.
    pub(crate) fn facts(&self) -> Vec<(&'static str, Vec<String>)> {
        let mut devices: Vec<&str> = Vec::new();
        devices.extend(self.devices.rows.iter().filter_map(|it| it.name.as_deref()));
        devices.sort_unstable();
        let devices = devices
            .chunk_by(|a, b| a == b)
            .map(|same| match same.len() {
                1 => same[0].to_owned(),
                many => format!("{many} × {}", same[0]),
            });
        let ranks = self.inflation.rows.chunk_by(|a, b| a.rank == b.rank);
        let inflation = ranks.take(MOST_ITEMS).flat_map(|parts| {
            let lines = inflation::describe(parts).into_iter();
            lines.map(|line| match self.rank_count() {
                ..=1 => line,
                _ => format!("rank {}: {line}", parts[0].rank),
            })
        });
        let losses = self.listed_losses(|_| true);
        let none = if self.complete { "none" } else { "none so far" };
        let facts = [
            ("Trace", vec![self.recording()]),
            ("Devices", devices.take(MOST_ITEMS).collect()),
            (
                "Steps",
                [self.step_times()]
                    .into_iter()
                    .chain(self.usual_step())
                    .collect(),
            ),
            ("MFU", self.utilization_lines()),
            ("Inflation", inflation.collect()),
            ("Losses", vec![losses.unwrap_or_else(|| none.to_owned())]),
        ];
        facts
            .into_iter()
            .filter(|(_, lines)| !lines.is_empty())
            .collect()
    }

    /// What was recorded, by what, and for how long.
    pub(crate) fn recording(&self) -> String {
        let processes = &self.processes.rows;
        let level = processes.first().and_then(|it| it.level.as_deref());
        let tool = match (self.tool(), level) {
            ("systrace", Some(level)) => &format!("systrace at level {level}"),
            ("pytorch", _) => "torch.profiler",
            ("ascend", _) => "the Ascend profiler",
            ("xla", _) => "the JAX or TensorFlow profiler",
            ("nsys", _) => "Nsight Systems",
            ("rocprof", _) => "rocprofv3",
            (other, _) => other,
        };
        // A rank has a row for each cycle or restart.
        let ranks = processes.chunk_by(|a, b| a.rank == b.rank);
        let lengths = ranks.filter_map(|rows| rows.iter().map(|it| it.dur_ns).sum::<Option<i64>>());
        let longest = lengths.max();
        let length = longest.map_or("An unknown time".to_owned(), |ns| duration(ns as f64));
        let subject = match (&processes[..], self.rank_count()) {
            (_, many @ 2..) => format!(" of {} ranks", count(many)),
            ([only], _) if self.tool() == "systrace" => {
                format!(" of {}", elide(&only.command, 50))
            }
            ([only], _) if only.rank > 0 => format!(" of rank {}", only.rank),
            _ => String::new(),
        };
        format!("{length}{subject}, recorded by {tool}")
    }

    fn step_times(&self) -> String {
        let Some(steps) = &self.steps else {
            return "none are marked".to_owned();
        };
        let [min, median, max] = [steps.min_ns, steps.median_ns, steps.max_ns].map(duration);
        let [p95, p99] = [steps.p95_ns, steps.p99_ns].map(duration);
        let ranks = if self.rank_count() > 1 {
            " over all ranks"
        } else {
            ""
        };
        match steps.steps {
            1 => format!("1 of {median}"),
            many => format!(
                "{}{ranks}: median {median}, p95 {p95}, p99 {p99}, range {min} to {max}",
                count(many)
            ),
        }
    }
}
