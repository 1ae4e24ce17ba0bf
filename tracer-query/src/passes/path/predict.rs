//! What each change would gain, and what the critical path is made of, from a sample of steps.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::Serialize;

use super::MOST_ROWS;
use super::change::Change;
use super::job::{Member, length};
use super::lacks::{Evidence, NO_STEPS, TOO_LARGE, UNLINKED, UNRECORDED};
use super::pieces::path;
use super::replay::{StepTime, replay};
use super::sample::Sample;
use super::window::Window;

/// About how many stored rows are replayed.
const ROWS: usize = 150_000;
/// Requests that overlap are read one at a time, so more than this many are sampled.
const MOST_ALONE: usize = 48;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Replay {
    /// How many steps were timed, of how many.
    pub steps: usize,
    pub of_steps: usize,
    /// Their mean time as it was recorded, and replayed with nothing changed.
    pub recorded_ns: Option<f64>,
    pub replayed_ns: Option<f64>,
    /// What makes every prediction less sure.
    pub caveats: Vec<String>,
    /// The largest first.
    #[serde(skip)]
    pub path: Vec<PathPart>,
    #[serde(skip)]
    pub predictions: Vec<Prediction>,
}

/// The pieces of the critical path that have one kind and name.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct PathPart {
    pub kind: &'static str,
    /// The operator of a kernel or a copy, or failing that its own name. Otherwise the cause.
    pub name: String,
    pub share: f64,
    pub step_ns: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Prediction {
    /// How many are made together.
    #[serde(skip)]
    pub changes: usize,
    /// Completes "with …".
    pub with: String,
    /// What a mean step would gain, the share of it that this is, and what would be left.
    pub gain_ns: Option<f64>,
    pub gain_share: Option<f64>,
    pub step_ns: Option<f64>,
    /// Why there is no prediction. Completes "since …".
    pub lacks: Option<String>,
}

/// For usual steps and slow ones, a sum and the time of the steps that it is of.
#[derive(Clone, Copy, Default)]
struct Tally([[f64; 2]; 2]);

impl Tally {
    fn add(&mut self, kind: usize, part_ns: i64, whole_ns: i64) {
        self.0[kind][0] += part_ns as f64;
        self.0[kind][1] += whole_ns as f64;
    }

    /// Over the whole trace, of whose time each kind has `total_ns`.
    fn share(&self, total_ns: [f64; 2]) -> Option<f64> {
        let kinds = self.0.iter().zip(total_ns).filter(|(it, _)| it[1] > 0.0);
        let (part, whole) = kinds.fold((0.0, 0.0), |sum, (it, ns)| {
            (sum.0 + ns * it[0] / it[1], sum.1 + ns)
        });
        (whole > 0.0).then(|| part / whole)
    }
}

struct Question {
    changes: Vec<Change>,
    gain: Tally,
    found: Vec<bool>,
}

/// Each question is some changes that are made together.
pub(super) fn predict(members: &[&Member], questions: &[Vec<Change>]) -> Result<Replay> {
    let mut asked = Vec::from_iter(questions.iter().map(|changes| Question {
        changes: changes.clone(),
        gain: Tally::default(),
        found: vec![false; changes.len()],
    }));
    let refuse = |why: &str| {
        let predictions = questions
            .iter()
            .map(|it| Prediction::new(it, Err(why.to_owned())));
        let predictions = predictions.collect();
        Ok(Replay {
            predictions,
            ..Replay::default()
        })
    };
    let usable = members.iter().map(|it| (it, it.usable()));
    let most = usable
        .rev()
        .max_by_key(|it| it.1.iter().filter(|&&it| it).count());
    let Some((guide, usable)) = most else {
        return refuse(NO_STEPS);
    };
    if guide.rows_per_step() > MOST_ROWS {
        return refuse(TOO_LARGE);
    }
    let rows: usize = members.iter().map(|it| it.rows_per_step()).sum();
    let most = match guide.is_crowded.contains(&true) {
        true => (ROWS / rows).min(MOST_ALONE),
        false => ROWS / rows,
    };
    let sample = Sample::of(&guide.steps, &usable, |it| guide.follows(it), most.max(2));

    let (mut evidence, mut timed) = (Evidence::default(), BTreeSet::new());
    let (mut as_recorded, mut wholes) = (Tally::default(), Tally::default());
    let mut parts = BTreeMap::<(&'static str, String), Tally>::new();
    for places in &sample.windows {
        // The step after them shows which of their work the job waits for.
        let read = places.start..places.end + usize::from(guide.follows(places.end));
        let window = Window::read(members.iter().map(|&it| (it, it.beside(guide, &read))))?;
        if window.ranks.iter().any(|it| it.is_unlinked) {
            return refuse(UNLINKED);
        }
        evidence.ranks_left_out |= window.ranks.len() < members.len();
        // For each rank, the steps that count: their places in its slice, and their kinds.
        let counted = Vec::from_iter(window.ranks.iter().map(|rank| {
            let steps = rank.slice.steps.clone().zip(places.clone()).enumerate();
            let steps = steps.filter(|(_, it)| rank.slice.member.is_recorded[it.0]);
            Vec::from_iter(steps.filter_map(|(at, it)| Some((at, sample.counts(it.1)?))))
        }));
        let before = replay(&window, &[]).steps;
        for (rank, steps) in counted.iter().enumerate() {
            let slice = &window.ranks[rank].slice;
            evidence.add(slice);
            for &(at, kind) in steps {
                let step = &slice.member.steps[slice.steps.start + at];
                timed.insert(places.start + at);
                as_recorded.add(kind, before[rank][at].ns, length(&step.span));
                wholes.add(kind, 0, length(&step.span));
                add_path(&window, rank, at, kind, &mut parts);
            }
        }
        for question in &mut asked {
            let after = replay(&window, &question.changes);
            (question.found.iter_mut().zip(after.found)).for_each(|(all, it)| *all |= it);
            for (rank, steps) in counted.iter().enumerate() {
                if question.times(window.ranks[rank].slice.rank.rank) {
                    question.add(steps, &before[rank], &after.steps[rank]);
                }
            }
        }
    }

    let steps = members
        .iter()
        .flat_map(|it| it.steps.iter().zip(it.usable()));
    let lengths = Vec::from_iter(steps.filter(|it| it.1).map(|it| length(&it.0.span) as f64));
    let step_ns = lengths.iter().sum::<f64>() / lengths.len() as f64;
    let Some(replayed) = as_recorded.share(sample.total_ns) else {
        return refuse(UNRECORDED);
    };
    let mut path = Vec::from_iter(parts.into_iter().map(|((kind, name), mut tally)| {
        (0..2).for_each(|it| tally.0[it][1] = wholes.0[it][1]);
        let share = tally.share(sample.total_ns).unwrap_or(0.0);
        PathPart {
            kind,
            name,
            share,
            step_ns: share * step_ns,
        }
    }));
    path.sort_by(|a, b| b.share.total_cmp(&a.share));
    let predictions = asked.iter().map(|it| {
        let mut missing = it.changes.iter().zip(&it.found).filter(|it| !it.1);
        let share = match missing.find_map(|it| evidence.lacks(it.0)) {
            Some(why) => Err(why),
            None => (it.gain.share(sample.total_ns))
                .ok_or_else(|| "no other rank is left to time".to_owned()),
        };
        Prediction::new(&it.changes, share.map(|share| (share, step_ns)))
    });
    Ok(Replay {
        steps: timed.len(),
        of_steps: sample.steps,
        recorded_ns: Some(step_ns),
        replayed_ns: Some(replayed * step_ns),
        caveats: evidence.caveats(),
        predictions: predictions.collect(),
        path,
    })
}

fn add_path(
    window: &Window<'_>,
    rank: usize,
    step: usize,
    kind: usize,
    parts: &mut BTreeMap<(&'static str, String), Tally>,
) {
    let mut sums = BTreeMap::<_, i64>::new();
    for piece in path(window, rank, step) {
        let slice = &window.ranks[piece.rank].slice;
        let work = piece
            .work
            .map(|it| &slice.work[it as usize])
            .filter(|it| !it.is_collective());
        let op = piece
            .op
            .map(|it| slice.ops[it as usize].name)
            .or(work.and_then(|it| it.op_name));
        let name = work.and(op).map(|it| slice.names.text(it)).or(piece.name);
        let key = (
            piece.kind,
            piece.cause,
            name.filter(|_| piece.cause.is_none()),
        );
        *sums.entry(key).or_default() += length(&piece.times);
    }
    for ((piece, cause, name), ns) in sums {
        let name = cause.map_or_else(|| name.unwrap_or_default().to_owned(), |it| it.label());
        parts.entry((piece, name)).or_default().add(kind, ns, 0);
    }
}

impl Question {
    /// A rank that no other waits for any more is itself as slow as it was.
    fn times(&self, rank: i32) -> bool {
        !self
            .changes
            .iter()
            .any(|it| it.late_ranks().contains(&rank))
    }

    /// A host that is far ahead keeps up for a window's length even if it could not for ever, and a
    /// device with time in hand likewise. So neither may be left with less time than it needs.
    fn add(&mut self, counted: &[(usize, usize)], before: &[StepTime], after: &[StepTime]) {
        let replayed = |at: usize| after[at].ns;
        let host = |at: usize| after[at].busy_ns[0].min(before[at].ns);
        let device = |at: usize| after[at].busy_ns[1].min(before[at].ns);
        let limits: [&dyn Fn(usize) -> i64; 3] = [&host, &device, &replayed];
        let total = |ns: &&dyn Fn(usize) -> i64| counted.iter().map(|it| ns(it.0)).sum::<i64>();
        let ns = limits.into_iter().max_by_key(total).unwrap_or(&replayed);
        for &(at, kind) in counted {
            self.gain.add(kind, before[at].ns - ns(at), before[at].ns);
        }
    }
}

impl Prediction {
    pub fn lacking(why: &str) -> Self {
        Self::new(&[], Err(why.to_owned()))
    }

    /// `outcome` is the share that is gained, and the step that it is of.
    fn new(changes: &[Change], outcome: Result<(f64, f64), String>) -> Self {
        let known = outcome
            .as_ref()
            .ok()
            .map(|&(share, ns)| (share.max(0.0), ns));
        Self {
            changes: changes.len(),
            with: Vec::from_iter(changes.iter().map(Change::to_string)).join(" and "),
            gain_ns: known.map(|(share, ns)| share * ns),
            gain_share: known.map(|it| it.0),
            step_ns: known.map(|(share, ns)| (1.0 - share) * ns),
            lacks: outcome.err(),
        }
    }
}
