//! The last few seconds of a running job, in words and figures, for `systrace top`.

use std::collections::BTreeMap;

use tracer_join::live::{Glance, Place, Requests};
use tracer_query::text::{count, duration, metric, printable, share, shorten};
use tracer_store::rows::Label;

use crate::verdict::causes::remedy;

/// Figures are normally a little over a second old.
const STALE_NS: i64 = 3_000_000_000;

/// All of its text is safe for a terminal.
pub struct GlancePage {
    /// Each with its label.
    pub facts: Vec<(String, String)>,
    pub cause_title: &'static str,
    /// The cause, its share of the time and its remedy. The most time first.
    pub causes: Vec<[String; 3]>,
    /// The kernel, its share of the devices' time, its runs a second and its mean time.
    pub kernels: Vec<[String; 4]>,
    pub notes: Vec<String>,
}

impl GlancePage {
    /// Kernels' names are cut to `name_columns`.
    pub fn of(glance: &Glance, untraced_step_ns: Option<i64>, name_columns: usize) -> Self {
        const MOST_KERNELS: usize = 50;
        let mut facts = vec![
            ("Steps".to_owned(), steps(glance, untraced_step_ns)),
            ("CPU".to_owned(), cpu(glance)),
        ];
        if glance.age_ns > STALE_NS {
            let text = format!(
                "by {}: the device has unfinished work, or steps are undecided",
                duration(glance.age_ns as f64)
            );
            facts.insert(0, ("Stale".to_owned(), text));
        }
        let mut causes = BTreeMap::<_, i64>::new();
        for (&device, place) in &glance.places {
            facts.extend(device.map(|it| (format!("GPU {it}"), gpu(glance, it, place))));
            for (cause, ns) in &place.causes {
                *causes.entry(cause.label()).or_default() += ns;
            }
        }
        let whole_ns: i64 = glance.places.values().map(|it| it.watched_ns).sum();
        let mut causes = Vec::from_iter(causes.into_iter().filter(|it| 1000 * it.1 >= whole_ns));
        causes.sort_by_key(|(_, ns)| -ns);
        let causes = causes.into_iter().map(|(label, ns)| {
            let remedy = remedy(&label).to_owned();
            [label, share(ns, whole_ns), remedy]
        });

        let seconds = (glance.window.end - glance.window.start) as f64 / 1e9;
        let kernels = &glance.kernels[..glance.kernels.len().min(MOST_KERNELS)];
        let names: Vec<_> = kernels.iter().map(|it| printable(&it.name)).collect();
        let kernels = kernels.iter().zip(shorten(&names, name_columns));
        let kernels = kernels.map(|(it, name)| {
            let rate = count((it.calls as f64 / seconds).round() as i64);
            let mean = duration(it.total_ns as f64 / it.calls as f64);
            [name, share(it.total_ns, whole_ns), rate, mean]
        });
        let lost = (glance.lost > 0).then(|| {
            format!(
                "{} events were lost, and may look like idle time",
                count(glance.lost as i64)
            )
        });
        let notes = glance.notes.iter().map(|it| printable(it).into_owned());
        Self {
            facts,
            cause_title: match glance.places.contains_key(&None) {
                true => "Where the time goes",
                false => "Causes of idle time",
            },
            causes: causes.collect(),
            kernels: kernels.collect(),
            notes: lost.into_iter().chain(notes).collect(),
        }
    }
}

fn steps(glance: &Glance, untraced_ns: Option<i64>) -> String {
    if let Some(requests) = &glance.requests {
        return served(glance, requests);
    }
    let Some(ns) = glance.step_ns else {
        return "none seen".to_owned();
    };
    let is_overdue = |&since_ns: &i64| since_ns as f64 > (2.0 * ns).max(1e9);
    if let Some(since_ns) = glance.since_step_ns.filter(is_overdue) {
        return format!("none for {}", duration(since_ns as f64));
    }
    let untraced = untraced_ns.map(|ns| format!(" ({} before tracing)", duration(ns as f64)));
    format!(
        "{:.2} a second, {} each{}",
        1e9 / ns,
        duration(ns),
        untraced.unwrap_or_default()
    )
}

fn served(glance: &Glance, requests: &Requests) -> String {
    let seconds = (glance.window.end - glance.window.start) as f64 / 1e9;
    let phases = requests.phases.iter().map(|&(phase, steps, total_ns)| {
        format!(
            "{}{:.2} a second, {} each",
            phase.map_or(String::new(), |it| format!("{} ", it.text())),
            steps as f64 / seconds,
            duration(total_ns as f64 / steps as f64)
        )
    });
    let since = duration(glance.since_step_ns.unwrap_or(0).max(0) as f64);
    match (requests.phases.is_empty(), requests.is_busy) {
        (true, true) => format!("none has ended for {since}, and one is under way"),
        (true, false) => format!("none for {since}: the server waits for work"),
        (false, _) => Vec::from_iter(phases).join("; "),
    }
}

fn cpu(glance: &Glance) -> String {
    let reading = |name| glance.counters.get(&(None, name));
    match reading("cpu_cores").zip(reading("resident_bytes")) {
        Some((cores, &bytes)) => {
            format!(
                "{:.0}% of a core, {} resident",
                100.0 * cores,
                metric(bytes, "B")
            )
        }
        None => "not read".to_owned(),
    }
}

fn gpu(glance: &Glance, device: u32, place: &Place) -> String {
    let reading = |name| glance.counters.get(&(Some(device), name)).copied();
    let busy_ns = place.watched_ns - place.causes.values().sum::<i64>();
    let throttled = ["power", "heat", "hardware"].map(|reason| {
        let mut counters = glance.counters.iter();
        let is_throttled = counters.any(|(&(of, name), &mean)| {
            of == Some(device)
                && name.strip_prefix("gpu_throttled_by_") == Some(reason)
                && mean > 0.0
        });
        is_throttled.then(|| format!("throttled by {reason}"))
    });
    let parts = [
        (place.watched_ns > 0).then(|| format!("{} busy", share(busy_ns, place.watched_ns))),
        reading("gpu_memory_bytes").map(|it| format!("{} used", metric(it, "B"))),
        reading("gpu_power_watts").map(|it| format!("{it:.0} W")),
        reading("gpu_sm_clock_mhz").map(|it| format!("{it:.0} MHz")),
    ];
    let name = place.name.as_ref().map(|it| printable(it).into_owned());
    let parts = parts.into_iter().chain(throttled).chain([name]).flatten();
    parts.collect::<Vec<_>>().join(", ")
}
