//! Which steps, times and ranks to export.

use std::fmt;
use std::ops::{Range, RangeInclusive};

use crate::ranges::{Ranges, times};

/// Which rows to export: those that pass each list that is given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selection {
    pub steps: Option<Vec<RangeInclusive<u32>>>,
    /// Nanoseconds from the start of the trace's first step, or of its first row if it has none.
    pub durations: Option<Vec<Range<i64>>>,
    pub ranks: Option<Vec<RangeInclusive<u32>>>,
}

/// As the options that make it.
impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbers = |option, ranges: &Option<Vec<_>>| {
            Some(format!("{option} {}", Ranges::of_numbers(ranges.as_ref()?)))
        };
        let durations = self.durations.as_ref().map(|ranges| {
            let items: Vec<_> = ranges.iter().map(times).collect();
            format!("--durations {}", items.join(","))
        });
        let options = [
            numbers("--steps", &self.steps),
            durations,
            numbers("--ranks", &self.ranks),
        ];
        f.write_str(&options.into_iter().flatten().collect::<Vec<_>>().join(" "))
    }
}
