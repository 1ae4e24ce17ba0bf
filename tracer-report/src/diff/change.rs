//! One quantity on both sides, and lists of them in order of effect.

use std::collections::BTreeSet;

use serde::Serialize;

use super::noise::{Batches, Estimate};
use super::sweep::{ByName, Tally};

/// How often a comparison, or a whole family of them, may alarm by chance.
pub(super) const CHANCE: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Judgement {
    Slower,
    Faster,
    WithinNoise,
    Negligible,
    NoiseUnknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Presence {
    Both,
    New,
    Vanished,
}

/// Times and calls are those of one step on one rank.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Change {
    pub(super) name: String,
    pub(super) a_ns: f64,
    pub(super) b_ns: f64,
    pub(super) change_ns: f64,
    /// As a share of `a_ns`.
    pub(super) change: Option<f64>,
    pub(super) noise_ns: Option<f64>,
    pub(super) verdict: Judgement,
    pub(super) presence: Presence,
    pub(super) a_calls: Option<f64>,
    pub(super) b_calls: Option<f64>,
    #[serde(skip)]
    estimates: [Estimate; 2],
}

impl Change {
    /// It has no verdict until it is judged.
    pub(super) fn new(name: &str, sums: [&Batches; 2], steps: [&Batches; 2]) -> Self {
        let [a, b] = [0, 1].map(|side| Estimate::of(sums[side], steps[side]));
        Self {
            name: name.to_owned(),
            a_ns: a.mean,
            b_ns: b.mean,
            change_ns: b.mean - a.mean,
            change: (a.mean > 0.0).then(|| (b.mean - a.mean) / a.mean),
            noise_ns: None,
            verdict: Judgement::NoiseUnknown,
            presence: Presence::Both,
            a_calls: None,
            b_calls: None,
            estimates: [a, b],
        }
    }

    /// One for each name on either side.
    pub(super) fn by_name(sides: [&ByName; 2], steps: [&Batches; 2]) -> Vec<Self> {
        let sides = sides.map(ByName::seen);
        let names: BTreeSet<_> = sides.iter().flat_map(|side| side.keys()).collect();
        let nothing = Tally::default();
        let compare = |name: &&str| {
            let found = [0, 1].map(|side| sides[side].get(name).copied());
            let [a, b] = found.map(|tally| tally.unwrap_or(&nothing));
            let has_calls = a.calls + b.calls > 0.0;
            Self {
                presence: match found {
                    [None, _] => Presence::New,
                    [_, None] => Presence::Vanished,
                    _ => Presence::Both,
                },
                a_calls: has_calls.then(|| a.calls / steps[0].iter().sum::<f64>()),
                b_calls: has_calls.then(|| b.calls / steps[1].iter().sum::<f64>()),
                ..Self::new(name, [&a.ns, &b.ns], steps)
            }
        };
        names.into_iter().map(compare).collect()
    }

    /// A change of less than `floor_ns` is not worth a word, however steady it is.
    pub(super) fn judge(&mut self, chance: f64, floor_ns: f64) {
        self.noise_ns = self.estimates[0].margin(&self.estimates[1], chance);
        self.verdict = match self.noise_ns {
            None => Judgement::NoiseUnknown,
            Some(noise) if noise > 0.0 && self.change_ns.abs() <= noise => Judgement::WithinNoise,
            Some(_) if self.change_ns.abs() <= floor_ns => Judgement::Negligible,
            Some(_) if self.change_ns > 0.0 => Judgement::Slower,
            Some(_) => Judgement::Faster,
        };
    }

    pub(super) fn is_clear(&self) -> bool {
        matches!(self.verdict, Judgement::Slower | Judgement::Faster)
    }

    /// The change's bounds, as shares of A. At the lower, A is as much longer as its part of the
    /// noise allows, so that nothing gets faster by more than all of its time.
    pub(super) fn interval(&self) -> Option<(f64, f64)> {
        let (change, noise) = (self.change?, self.noise_ns? / self.a_ns);
        let of_a = self.estimates[0].share_of_noise(&self.estimates[1]);
        let low = (change - noise) / (1.0 + of_a * noise);
        Some((low.max(-1.0), change + noise))
    }
}

/// Judges `lists` as one family, and sorts each: clear changes first, the largest first.
pub(super) fn rank(lists: &mut [&mut Vec<Change>], floor_ns: f64) {
    // Bonferroni's rule. A row under the floor on both sides cannot alarm, so it costs nothing.
    let all = lists.iter().flat_map(|list| list.iter());
    let tests = all.filter(|it| it.a_ns.max(it.b_ns) > floor_ns).count();
    for list in lists {
        for change in list.iter_mut() {
            change.judge(CHANCE / tests.max(1) as f64, floor_ns);
        }
        list.sort_by(|a, b| {
            let larger = b.change_ns.abs().total_cmp(&a.change_ns.abs());
            b.is_clear().cmp(&a.is_clear()).then(larger)
        });
    }
}
