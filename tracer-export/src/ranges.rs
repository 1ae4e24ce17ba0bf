//! Sets of steps, times and ids, and how the command line spells them.

use std::fmt;
use std::ops::{Range, RangeInclusive};

use tracer_join::intervals::Union;

/// A set of integers. Invariant: its ranges are in order, and neither empty nor touching.
#[derive(Clone, Debug, Default)]
pub(crate) struct Ranges(Vec<Range<i64>>);

impl FromIterator<Range<i64>> for Ranges {
    fn from_iter<T: IntoIterator<Item = Range<i64>>>(ranges: T) -> Self {
        let mut union = Union::default();
        ranges.into_iter().for_each(|it| union.add(it));
        Self(union.finish())
    }
}

impl From<Range<i64>> for Ranges {
    fn from(range: Range<i64>) -> Self {
        std::iter::once(range).collect()
    }
}

impl FromIterator<i64> for Ranges {
    fn from_iter<T: IntoIterator<Item = i64>>(numbers: T) -> Self {
        let single = |number: i64| number..number.saturating_add(1);
        numbers.into_iter().map(single).collect()
    }
}

impl Ranges {
    pub(crate) fn of_numbers(ranges: &[RangeInclusive<u32>]) -> Self {
        let open = |it: &RangeInclusive<u32>| i64::from(*it.start())..i64::from(*it.end()) + 1;
        ranges.iter().map(open).collect()
    }

    pub(crate) fn ranges(&self) -> &[Range<i64>] {
        &self.0
    }

    /// The members from `first` to the next gap.
    pub(crate) fn run_from(&self, first: i64) -> Option<Range<i64>> {
        let range = self.0.get(self.0.partition_point(|it| it.end <= first))?;
        Some(range.start.max(first)..range.end)
    }

    /// Whether any member lies from `first` to `last`.
    pub(crate) fn meets(&self, first: i64, last: i64) -> bool {
        self.run_from(first).is_some_and(|run| run.start <= last)
    }

    pub(crate) fn contains(&self, number: i64) -> bool {
        self.meets(number, number)
    }

    pub(crate) fn and(&self, other: &Self) -> Self {
        let pairs = (self.0.iter()).flat_map(|a| other.0.iter().map(move |b| (a, b)));
        let common = pairs.map(|(a, b)| a.start.max(b.start)..a.end.min(b.end));
        common.collect()
    }

    pub(crate) fn hull(&self) -> Option<Range<i64>> {
        Some(self.0.first()?.start..self.0.last()?.end)
    }

    /// For a message: `steps 3-5,9`, `step 3` or `no steps`.
    pub(crate) fn counted(&self, noun: &str) -> String {
        const SHOWN: usize = 8;
        match &self.0[..] {
            [] => format!("no {noun}s"),
            [only] if only.end - only.start == 1 => format!("{noun} {}", only.start),
            [first @ .., last] if first.len() > SHOWN => {
                let first = Self(first[..SHOWN].to_vec());
                format!("{noun}s {first} and others up to {}", last.end - 1)
            }
            _ => format!("{noun}s {self}"),
        }
    }
}

impl fmt::Display for Ranges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let items = self.0.iter().map(|range| match range.end - 1 {
            last if last == range.start => last.to_string(),
            last => format!("{}-{last}", range.start),
        });
        f.write_str(&items.collect::<Vec<_>>().join(","))
    }
}

/// Exactly, as `--durations` reads it.
pub(crate) fn times(range: &Range<i64>) -> String {
    let time = |ns: i64| {
        let units = [(1_000_000_000, "s"), (1_000_000, "ms"), (1_000, "us")];
        let whole = units.into_iter().find(|(size, _)| ns % size == 0);
        let (size, unit) = whole.unwrap_or((1, "ns"));
        format!("{}{unit}", ns / size)
    };
    format!("{}-{}", time(range.start), time(range.end))
}

/// The power of ten that leaves `ns` two or three digits.
pub(crate) fn round_unit(ns: i64) -> i64 {
    10_i64.pow(ns.max(1).ilog10().saturating_sub(2))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_agrees_with_a_plain_list() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let list: Vec<_> = (0..random.usize(0..6))
                .map(|_| random.i64(0..30)..random.i64(0..30))
                .collect();
            let set: Ranges = list.iter().cloned().collect();
            for (first, last) in (0..30).flat_map(|a| (a..30).map(move |b| (a, b))) {
                let expected = (first..=last).any(|n| list.iter().any(|it| it.contains(&n)));
                assert_eq!(set.meets(first, last), expected, "seed {seed}");
            }
        }
    }

    #[test]
    fn messages_stay_short() {
        let counted = |numbers: &[i64]| Ranges::from_iter(numbers.iter().copied()).counted("step");
        assert_eq!(counted(&[]), "no steps");
        assert_eq!(counted(&[4]), "step 4");
        assert_eq!(counted(&[9, 3, 4, 5]), "steps 3-5,9");
        let odd: Vec<_> = (1..100).step_by(2).collect();
        let expected = "steps 1,3,5,7,9,11,13,15 and others up to 99";
        assert_eq!(counted(&odd), expected);
    }
}
