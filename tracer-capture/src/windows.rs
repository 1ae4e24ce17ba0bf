//! The parts of a job that a user asks for: by step, by time, or on a schedule.

use std::ops::{Range, RangeInclusive};
use std::time::Duration;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Windows {
    Steps(Steps),
    /// In order, as nanoseconds from the start of step 0.
    Durations(Vec<Range<i64>>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Steps {
    /// In order.
    Listed(Vec<RangeInclusive<u32>>),
    /// As `torch.profiler.schedule`. Only its active steps are kept, so `idle` is wait plus warmup.
    Scheduled {
        skip_first: u64,
        idle: u64,
        active: u64,
        repeat: u64,
    },
}

impl Steps {
    /// The first wanted step from `step` on.
    pub fn next_from(&self, step: u32) -> Option<u32> {
        match *self {
            Self::Listed(ref ranges) => {
                let range = ranges.iter().find(|range| step <= *range.end())?;
                Some(step.max(*range.start()))
            }
            Self::Scheduled {
                skip_first,
                idle,
                active,
                repeat,
            } => {
                let since = u64::from(step).saturating_sub(skip_first);
                let cycle = since / (idle + active);
                let next = skip_first + since.max(cycle * (idle + active) + idle);
                u32::try_from(next)
                    .ok()
                    .filter(|_| repeat == 0 || cycle < repeat)
            }
        }
    }

    pub fn contains(&self, step: u32) -> bool {
        self.next_from(step) == Some(step)
    }

    pub fn is_endless(&self) -> bool {
        matches!(self, Self::Scheduled { repeat: 0, .. })
    }
}

/// Parses `10-15,20,25-30`. Both ends count.
pub fn parse_steps(text: &str) -> Result<Windows, String> {
    parse_numbers(text, "step number").map(|it| Windows::Steps(Steps::Listed(it)))
}

/// The same for anything that is numbered. An error calls one of them a `noun`.
pub fn parse_numbers(text: &str, noun: &str) -> Result<Vec<RangeInclusive<u32>>, String> {
    let number = |text: &str| {
        text.parse::<u32>()
            .map_err(|_| format!("`{text}` is not a {noun}: write ranges such as 10-15,20-25"))
    };
    let ranges = ranges(text, |start, end| {
        Ok(i64::from(number(start)?)..i64::from(number(end.unwrap_or(start))?) + 1)
    })?;
    let ranges = ranges
        .iter()
        .map(|it| it.start as u32..=(it.end - 1) as u32);
    Ok(ranges.collect())
}

/// Parses `30-40,1m-70s`.
pub fn parse_durations(text: &str) -> Result<Windows, String> {
    let time = |text: &str| {
        let ns = parse_time(text).and_then(|time| i64::try_from(time.as_nanos()).ok());
        ns.filter(|&ns| ns < i64::MAX / 2).ok_or(format!(
            "`{text}` is not a time: write 10s, 2m or bare seconds"
        ))
    };
    let ranges = ranges(text, |start, end| {
        let end = end.ok_or(format!("`{start}` has no end: write ranges such as 30-40"))?;
        Ok(time(start)?..time(end)?)
    });
    ranges.map(Windows::Durations)
}

/// Parses `wait=1,warmup=1,active=2,repeat=2,skip_first=10`.
pub fn parse_schedule(text: &str) -> Result<Windows, String> {
    const KEYS: [&str; 5] = ["wait", "warmup", "active", "repeat", "skip_first"];
    let mut values = [None; KEYS.len()];
    for setting in text.split(',').map(str::trim) {
        let (key, value) = setting.split_once('=').unwrap_or((setting, ""));
        let (key, value) = (key.trim(), value.trim());
        let index = KEYS.iter().position(|&known| known == key);
        let index = index.ok_or(format!("`{key}` is not one of {}", KEYS.join(", ")))?;
        let count = value.parse::<u32>();
        let count = count.map_err(|_| format!("{key} needs a count of steps, not `{value}`"))?;
        if values[index].replace(u64::from(count)).is_some() {
            return Err(format!("{key} is given twice"));
        }
    }
    let [wait, warmup, active, repeat, skip_first] = values.map(|it| it.unwrap_or(0));
    if active == 0 {
        return Err("active must be at least 1, or nothing is recorded".into());
    }
    let idle = wait + warmup;
    Ok(Windows::Steps(Steps::Scheduled {
        skip_first,
        idle,
        active,
        repeat,
    }))
}

/// `10s`, `2m`, `1m 30s` or bare seconds.
pub fn parse_time(text: &str) -> Option<Duration> {
    match text.trim().parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text.trim()).ok(),
    }
}

/// Parses a list of `start-end`, and puts it in order.
fn ranges(
    text: &str,
    parse: impl Fn(&str, Option<&str>) -> Result<Range<i64>, String>,
) -> Result<Vec<Range<i64>>, String> {
    let mut ranges = Vec::new();
    for item in text.split(',').map(str::trim) {
        let (start, end) = item.split_once('-').map_or((item, None), |(start, end)| {
            (start.trim(), Some(end.trim()))
        });
        if start.is_empty() || end == Some("") {
            return Err(format!(
                "`{item}` lacks a start or an end: write ranges such as 10-15,20-25"
            ));
        }
        let range = parse(start, end)?;
        if range.is_empty() {
            return Err(format!(
                "`{item}` does not end after it starts: put the smaller number first"
            ));
        }
        ranges.push((range, item));
    }
    ranges.sort_by_key(|(range, _)| range.start);
    match ranges
        .windows(2)
        .find(|pair| pair[0].0.end > pair[1].0.start)
    {
        Some([(_, first), (_, second)]) => Err(format!(
            "`{first}` and `{second}` overlap: join them into one range"
        )),
        _ => Ok(ranges.into_iter().map(|(range, _)| range).collect()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selected(windows: Result<Windows, String>) -> Vec<u32> {
        let Ok(Windows::Steps(steps)) = windows else {
            panic!("{windows:?}");
        };
        (0..20).filter(|&step| steps.contains(step)).collect()
    }

    #[test]
    fn steps_are_inclusive_in_any_order_and_spacing() {
        assert_eq!(selected(parse_steps(" 7 , 2 - 4,5")), [2, 3, 4, 5, 7]);
    }

    #[test]
    fn a_schedule_keeps_the_active_steps_of_each_cycle() {
        let schedule = "wait=1, warmup=1, active=2, repeat=2, skip_first=10";
        assert_eq!(selected(parse_schedule(schedule)), [12, 13, 16, 17]);
        assert_eq!(selected(parse_schedule("wait=5,active=1")), [5, 11, 17]);
    }

    #[test]
    fn durations_take_units_or_bare_seconds() {
        let expected = [0..500_000_000, 60_000_000_000..70_000_000_000];
        assert_eq!(
            parse_durations("1m - 70s, 0-0.5"),
            Ok(Windows::Durations(expected.into()))
        );
    }

    #[test]
    fn each_refusal_names_its_cause() {
        for (parsed, cause) in [
            (parse_steps("15-10"), "smaller number first"),
            (parse_steps("1-5,5-8"), "overlap"),
            (parse_steps("1-,4"), "lacks a start or an end"),
            (parse_steps("1.5-3"), "not a step number"),
            (parse_durations("30"), "has no end"),
            (parse_durations("1-soon"), "not a time"),
            (parse_schedule("wait=1"), "active must be"),
            (parse_schedule("active=1,active=2"), "twice"),
            (parse_schedule("activ=1"), "not one of"),
        ] {
            assert!(parsed.unwrap_err().contains(cause), "{cause}");
        }
    }
}
