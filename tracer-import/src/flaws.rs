//! What an import repaired or left out.

use std::collections::BTreeMap;

use tracer_store::losses::{Description, Loss};

/// A count for each flaw, and a detail of the first.
#[derive(Default)]
pub struct Flaws(BTreeMap<Loss, (u64, Option<String>)>);

impl Flaws {
    pub fn add(&mut self, flaw: Loss, count: u64) {
        if count > 0 {
            self.0.entry(flaw).or_default().0 += count;
        }
    }

    pub fn note(&mut self, flaw: Loss, detail: impl FnOnce() -> String) {
        self.0.entry(flaw).or_insert_with(|| (0, Some(detail()))).0 += 1;
    }

    pub fn append(&mut self, other: Self) {
        for (flaw, (count, detail)) in other.0 {
            self.0.entry(flaw).or_insert((0, detail)).0 += count;
        }
    }

    pub fn losses(&self) -> impl Iterator<Item = (Loss, u64)> {
        self.0.iter().map(|(&flaw, (count, _))| (flaw, *count))
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(&flaw, (count, detail))| {
            let Description {
                reason, outcome, ..
            } = flaw.describe();
            match detail {
                Some(detail) if *count == 1 => format!("{reason} ({detail}): {outcome}"),
                Some(detail) => format!("{reason} ({count} times; {detail}): {outcome}"),
                None if *count == 1 => format!("{reason} (once): {outcome}"),
                None => format!("{reason} ({count} times): {outcome}"),
            }
        })
    }
}
