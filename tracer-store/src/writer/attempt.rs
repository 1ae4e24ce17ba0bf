//! Keeps apart the processes that hold one rank in turn, as when a launcher restarts its workers.

use std::fs;
use std::path::Path;

use crate::Table;

/// Where the steps of an attempt start, for each attempt before it, unless it knows the last.
const STEPS_AN_ATTEMPT: i64 = 1_000_000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attempt {
    /// From 0.
    pub number: u32,
    /// What its step 0 is stored as.
    pub first_step: i64,
    /// The devices that the rank has rows of.
    pub devices: Vec<u32>,
    /// The writer's, for the names of its parts. Empty for one that has the trace to itself.
    pub tag: String,
}

impl Attempt {
    /// Moves past the attempts that have made these parts, on any host.
    pub fn after<'a>(mut self, part_names: impl IntoIterator<Item = &'a str>) -> Self {
        let numbers = part_names.into_iter().filter(|it| !it.starts_with('.'));
        let numbers = numbers.map(|it| it.split_once('-').map_or(Ok(0u32), |it| it.0.parse()));
        let next = numbers.flatten().max().map_or(0, |it| it.saturating_add(1));
        if next > self.number {
            self.number = next;
            self.first_step = self.first_step.max(i64::from(next) * STEPS_AN_ATTEMPT);
        }
        self
    }

    /// The folder, within a trace, whose parts tell of a rank's attempts.
    pub fn folder(rank: i32) -> String {
        format!("{}/rank={rank}", Table::Processes.name())
    }

    pub fn part_names(trace: &Path, rank: i32) -> Vec<String> {
        let parts = fs::read_dir(trace.join(Self::folder(rank)));
        let parts = parts.into_iter().flatten().flatten();
        parts.flat_map(|it| it.file_name().into_string()).collect()
    }

    pub(super) fn prefix(&self) -> String {
        match self.tag.as_str() {
            "" => String::new(),
            tag => format!("{}-{tag}-", self.number),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_attempt_follows_those_of_other_hosts_and_counts_on_after_its_own() {
        let own = Attempt {
            number: 1,
            first_step: 40,
            ..Attempt::default()
        };
        assert_eq!(own.clone().after(["0-ab-000000.parquet"]), own);
        let moved = own.after(["0-ab-000000.parquet", "1-cd-000000.parquet", ".9-tmp"]);
        assert_eq!((moved.number, moved.first_step), (2, 2_000_000));
    }
}
