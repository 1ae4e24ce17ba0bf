//! The time that a verdict divides up.

use std::ops::Add;

use tracer_query::passes::step_parts::BYSTANDER;
use tracer_query::text::{count, duration, percent, ratio};

use super::{Device, DeviceTime, Report};

pub(crate) struct Basis<'a> {
    pub report: &'a Report,
    /// The sum over `devices`.
    pub time: DeviceTime,
    pub devices: Vec<&'a Device>,
    /// Whether `time` is of the steps, and not from the first work to the last.
    pub of_steps: bool,
}

impl<'a> Basis<'a> {
    /// `None` if no device ran anything.
    pub fn of(report: &'a Report) -> Option<Self> {
        let all = &report.devices.rows;
        let busiest = all.iter().map(|device| device.time.busy_ns).max()?;
        let is_used = |device: &&Device| ratio(device.time.busy_ns, busiest) >= BYSTANDER;
        let devices: Vec<_> = all.iter().filter(is_used).collect();
        let whole = sum(devices.iter().map(|device| &device.time));
        let in_steps = sum(devices.iter().filter_map(|it| it.in_steps.as_ref()));
        // A device that trails the host does a short trace's work after its steps have ended.
        let trails = (report.launches.as_ref().zip(report.mean_step_ns()))
            .is_some_and(|(launches, step_ns)| launches.median_latency_ns > step_ns);
        let of_steps = in_steps.busy_ns > 0
            && (report.steps.as_ref()).is_some_and(|steps| {
                2 * in_steps.busy_ns >= whole.busy_ns
                    || (!trails && steps.steps >= 3 * report.rank_count())
            });
        let time = if of_steps { in_steps } else { whole };
        (time.span_ns > 0).then_some(Self {
            report,
            time,
            devices,
            of_steps,
        })
    }

    pub fn share(&self, ns: i64) -> f64 {
        ratio(ns, self.time.span_ns)
    }

    pub(crate) fn steps(&self) -> i64 {
        self.report.steps.as_ref().map_or(0, |steps| steps.steps)
    }

    /// What shares are of.
    pub fn whole(&self) -> &'static str {
        if self.of_steps {
            "the step"
        } else {
            "the time"
        }
    }

    /// The share of the time that goes with a share of the kernels' summed time.
    pub(crate) fn share_of_kernels(&self, kernel_ns: i64) -> f64 {
        let computing = (self.report.categories.iter()).filter(|it| it.category != "communication");
        ratio(kernel_ns, computing.map(|it| it.total_ns).sum()) * self.share(self.time.compute_ns)
    }

    pub(crate) fn breakdown(&self) -> String {
        let (time, unit) = (&self.time, self.report.unit());
        let span = duration(time.span_ns as f64 / self.devices.len() as f64);
        let period = match self.report.mean_step_ns() {
            Some(ns) if self.of_steps && self.report.mean_between_ns() > 0.0 => {
                format!(
                    "In the {} of a mean step and the host's work before it",
                    duration(ns)
                )
            }
            Some(ns) if self.of_steps => format!("In a mean step of {}", duration(ns)),
            _ => format!("In the {span} from first work to last"),
        };
        let subject = match self.devices.len() {
            1 => format!("the {unit}"),
            many => format!("the average of {} {unit}s", count(many as i64)),
        };
        let others = [
            ("only communicates", time.exposed_communication_ns),
            ("only copies", time.exposed_memory_ns),
        ];
        let others = others.iter().filter(|(_, ns)| self.share(*ns) >= 0.005);
        let others = others.map(|(verb, ns)| format!(", {verb} for {}", percent(self.share(*ns))));
        format!(
            "{period}, {subject} computes for {}{} and is idle for {}.",
            percent(self.share(time.compute_ns)),
            others.collect::<String>(),
            percent(self.share(time.idle_ns))
        )
    }

    pub(crate) fn caveats(&self) -> Vec<String> {
        let (report, unit) = (self.report, self.report.unit());
        let mut notes = Vec::new();
        match &report.steps {
            None => {
                let traced_ns = report
                    .processes
                    .rows
                    .iter()
                    .filter_map(|it| it.dur_ns)
                    .max();
                let span_ns = self.time.span_ns / self.devices.len() as i64;
                notes.push(match traced_ns.filter(|ns| *ns > 2 * span_ns) {
                    Some(ns) => format!(
                        "The trace has no steps, and lasts {}: this is only of the {} in which the \
                         {unit} was in use.",
                        duration(ns as f64),
                        duration(span_ns as f64)
                    ),
                    None => "The trace has no steps, so start-up and pauses count too.".to_owned(),
                });
            }
            Some(_) if report.serving.rows.iter().any(|it| it.phase.is_some()) => {}
            Some(steps) if steps.total_ns as f64 > 1.25 * steps.median_ns * steps.steps as f64 => {
                notes.push(format!(
                    "Slow steps weigh on the mean: the median takes {} and the slowest {}.",
                    duration(steps.median_ns),
                    duration(steps.max_ns)
                ));
            }
            Some(_) => {}
        }
        if let Some(steps) = report
            .steps
            .as_ref()
            .filter(|it| 4 * it.host_total_ns < 3 * it.total_ns)
        {
            notes.push(format!(
                "The host runs ahead, and queues a step in {}. Steps are timed by the {unit}.",
                duration(steps.host_total_ns as f64 / steps.steps as f64)
            ));
        }
        let ignored = report.devices.rows.len() - self.devices.len();
        if ignored > 0 {
            notes.push(format!(
                "{unit}s that ran almost nothing are left out: {ignored}."
            ));
        }
        if report.devices.left_out > 0 {
            notes.push(format!(
                "This is of the first {} {unit}s.",
                report.devices.rows.len()
            ));
        }
        notes
    }
}

fn sum<'a>(times: impl Iterator<Item = &'a DeviceTime>) -> DeviceTime {
    times.cloned().fold(DeviceTime::default(), Add::add)
}
