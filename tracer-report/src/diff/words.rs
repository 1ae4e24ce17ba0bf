//! The conclusion, in sentences.

use tracer_query::text::{duration, elide, printable, shorten};

use super::change::{Change, Judgement, Presence};
use super::{Diff, Unit};
use crate::verdict::causes::Wording;

const NAME_COLUMNS: usize = 60;
/// An operator, or stalls, with less of a clear change than this are not its explanation.
const LEAST_SHARE: f64 = 0.1;
/// Stalls are worth a sentence if their time changes by this share of a step.
const LEAST_STALL: f64 = 0.02;

pub(super) fn conclusion(diff: &Diff) -> String {
    let mut sentences = Vec::new();
    sentences.extend(diff.step_time.as_ref().map(|time| of_steps(diff, time)));
    sentences.extend(
        diff.recorded_time
            .as_ref()
            .map(|time| of_traces(diff, time)),
    );

    let each = if diff.per == Unit::Step {
        " a step"
    } else {
        ""
    };
    let lists = &diff.lists;
    let time = diff.step_time.as_ref().filter(|time| time.is_clear());
    if let Some(busy) = diff.busy_time.as_ref().filter(|it| stands_out(it)) {
        let (a, b) = (duration(busy.a_ns), duration(busy.b_ns));
        sentences.push(format!("The device is busy for {b}{each} instead of {a}."));
    }
    let part = time.and_then(|time| {
        let along = |it: &&Change| it.change_ns / time.change_ns;
        let parts = lists.parts.iter().flatten();
        parts.max_by(|a, b| along(a).total_cmp(&along(b)))
    });
    sentences.extend(part.map(|it| {
        let (what, change) = (meaning(&it.name), signed(it.change_ns));
        format!("The largest part of the change is {what}: {change} a step.")
    }));
    let explains =
        |it: &&Change| time.is_none_or(|time| it.change_ns / time.change_ns >= LEAST_SHARE);
    let largest = |list| largest(list, explains);
    let before = sentences.len();
    let on_device = [
        (largest(&lists.ops_on_device), "", false),
        (largest(&lists.kernels), "the kernel ", true),
        (largest(&lists.categories), "the category ", false),
    ];
    let is_named = |it: &Change| it.name != super::sweep::NO_OPERATOR;
    let mut on_device = on_device
        .into_iter()
        .filter_map(|(change, what, is_kernel)| {
            Some(("device", change.filter(|it| is_named(it))?, what, is_kernel))
        });
    let on_host = largest(&lists.ops_on_host).map(|change| ("host", change, "", false));
    for (place, change, what, is_kernel) in on_device.next().into_iter().chain(on_host) {
        let name = printable(&change.name);
        let name = match is_kernel {
            true => shorten(&[name], NAME_COLUMNS).remove(0),
            false => elide(&name, NAME_COLUMNS),
        };
        let state = match change.presence {
            Presence::Both => "",
            Presence::New => ", which is new",
            Presence::Vanished => ", which has vanished",
        };
        let clear = if change.is_clear() { "clear " } else { "" };
        sentences.push(format!(
            "The largest {clear}change on the {place} is in {what}{name}{state}: {}{each}.",
            signed(change.change_ns)
        ));
    }

    let details = [&lists.ops_on_host, &lists.categories];
    let is_judged = |it: &Change| it.verdict != Judgement::NoiseUnknown;
    if !details.into_iter().flatten().flatten().any(is_judged) {
        return sentences.join(" ");
    }
    if sentences.len() == before {
        sentences.push(match time {
            Some(_) => "No single operator or kernel explains it.".to_owned(),
            None => "No operator or kernel changed by more than its noise.".to_owned(),
        });
    }
    if let (Some(time), Some(ops)) = (time, &lists.ops_on_host) {
        let on_host: f64 = ops.iter().map(|op| op.change_ns).sum();
        let on_device = diff.busy_time.as_ref().map_or(0.0, |busy| busy.change_ns);
        if (on_host / time.change_ns).max(0.0) + (on_device / time.change_ns).max(0.0) < 0.5 {
            sentences.push("Most of the change is outside the operators.".to_owned());
        }
    }
    sentences.join(" ")
}

fn of_steps(diff: &Diff, time: &Change) -> String {
    let (a, b) = (duration(time.a_ns), duration(time.b_ns));
    let change = percent(time.change.unwrap_or_default());
    let Some((low, high)) = time.interval() else {
        let who = match (diff.a.steps, diff.b.steps) {
            (1, 1) => "Each side has",
            (1, _) => "A has",
            _ => "B has",
        };
        return format!(
            "A step takes {b} in B and {a} in A ({change}). {who} only one whole step, so the \
             noise is unknown, and any difference may be chance."
        );
    };
    let figures = format!("({change}; {})", interval(low, high));
    let stalls = stalls(diff, time);
    let sentence = match time.verdict {
        Judgement::Slower => {
            format!("B is slower than A: a step takes {b} instead of {a} {figures}.")
        }
        Judgement::Faster => {
            format!("B is faster than A: a step takes {b} instead of {a} {figures}.")
        }
        _ if stalls.is_some() => format!("The mean step takes {b} in B and {a} in A {figures}."),
        _ => format!("Step time shows no clear change: {b} in B and {a} in A {figures}."),
    };
    match stalls {
        Some(stalls) if time.is_clear() => format!("{sentence} {stalls}"),
        Some(stalls) => format!("{stalls} {sentence}"),
        None => sentence,
    }
}

fn stalls(diff: &Diff, time: &Change) -> Option<String> {
    let (a, b) = diff.a.tail.zip(diff.b.tail)?;
    let change_ns = b.stall_ns - a.stall_ns;
    let is_beside_the_point = time.is_clear() && change_ns / time.change_ns < LEAST_SHARE;
    let is_notable = change_ns.abs() >= LEAST_STALL * time.a_ns.max(time.b_ns);
    (is_notable && !is_beside_the_point).then(|| {
        format!(
            "B loses {} time to long stalls ({} a step). Steps of over twice the median number \
             {} of {} in B, and {} of {} in A. The median is {} in B and {} in A.",
            if change_ns < 0.0 { "less" } else { "more" },
            signed(change_ns),
            b.stalls.ceil(),
            diff.b.steps,
            a.stalls.ceil(),
            diff.a.steps,
            duration(b.median_ns() as f64),
            duration(a.median_ns() as f64)
        )
    })
}

fn meaning(part: &str) -> String {
    match (part.strip_prefix("device: "), Wording::of(part).doing) {
        (Some(work), _) => format!("the device's {work}"),
        (None, "") => format!("time that the trace does not explain ({part})"),
        (None, _) if part == "host_ops" => "the host's time in ops (host_ops)".to_owned(),
        (None, doing) => format!("the time in which the host {doing} ({part})"),
    }
}

fn of_traces(diff: &Diff, time: &Change) -> String {
    let who = match (diff.a.steps, diff.b.steps) {
        (0, 0) => "Neither side has",
        (0, _) => "Only B has",
        _ => "Only A has",
    };
    format!(
        "{who} whole steps, so the noise is unknown, and the totals of the whole traces are \
         compared instead. That is fair only if both hold the same work. B covers {} and A {}.",
        duration(time.b_ns),
        duration(time.a_ns)
    )
}

/// Where noise is unknown, any difference is all that there is to go by.
fn stands_out(change: &Change) -> bool {
    change.is_clear()
        || (change.verdict == Judgement::NoiseUnknown && change.change_ns.abs() >= 1.0)
}

fn largest(list: &Option<Vec<Change>>, explains: impl Fn(&&Change) -> bool) -> Option<&Change> {
    list.as_ref()?
        .iter()
        .find(|it| stands_out(it) && explains(it))
}

pub(super) fn percent(share: f64) -> String {
    match share {
        ..9.995 => format!("{:+.1}%", 100.0 * share),
        _ => format!("×{:.0}", 1.0 + share),
    }
}

pub(super) fn interval(low: f64, high: f64) -> String {
    format!("95% interval {} to {}", percent(low), percent(high))
}

pub(super) fn signed(ns: f64) -> String {
    format!("{}{}", if ns < 0.0 { '-' } else { '+' }, duration(ns.abs()))
}
