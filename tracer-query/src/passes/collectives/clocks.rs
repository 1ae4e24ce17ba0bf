//! Estimates how far each clock is ahead of the first rank's, from the ends of collectives.
//!
//! A symmetric collective ends on all ranks at nearly the same instant. Unless it has a sequence
//! number, its counterpart is unknown, so each candidate votes, and the true offset is where the
//! votes crowd: the jitter between steps scatters the others.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tracer_store::collectives::Backend;

use super::attendances::{Attendance, Kind, Member};
use super::drift;
use crate::parts::Offsets;

/// How many consecutive collectives vote, and how many if the clock drifts too far during those.
const VOTERS: usize = 64;
const FEW_VOTERS: usize = 8;
/// How many counterparts on either side each votes for.
const REACH: usize = 256;
const MAX_OFFSET_NS: i64 = 10_000_000_000;
const LEAST_VOTES: usize = 3;
/// How far apart the ends of one collective may be, on a device and on the host.
const DEVICE_SPREAD_NS: i64 = 40_000;
const HOST_SPREAD_NS: i64 = 1_000_000;
/// A smaller offset cannot be told from the order in which a ring finishes.
const LEAST_DEVICE_OFFSET_NS: i64 = 20_000;
const LEAST_HOST_OFFSET_NS: i64 = 200_000;
/// How many clocks that are known another is held against.
const REFERENCES: usize = 4;

#[derive(Clone, Debug, Default)]
pub struct Fit {
    pub offsets: Offsets,
    /// At the middle of the trace.
    pub offset_ns: i64,
    pub error_ns: i64,
    pub matches: i64,
}

/// For each member. `None` where nothing ties its clock to the first.
pub fn fit(members: &[Member]) -> Vec<Option<Fit>> {
    let mut speakers = BTreeMap::new();
    for member in members
        .iter()
        .filter(|it| it.attendances.iter().any(Attendance::is_symmetric))
    {
        speakers.entry(&member.clock).or_insert(member);
    }
    let mut waiting: Vec<&Member> = speakers.into_values().collect();
    waiting.sort_by_key(|it| it.rank);
    let Some(first) = waiting.first().copied().or(members.first()) else {
        return Vec::new();
    };
    let mut fits = BTreeMap::from([(&first.clock, Fit::default())]);
    let mut known = vec![first];
    for next in 0..REFERENCES {
        let Some(&reference) = known.get(next) else {
            break;
        };
        let base = fits[&reference.clock].clone();
        let ends = ends_by_kind(reference, &base.offsets);
        for member in &waiting {
            if !fits.contains_key(&member.clock)
                && let Some(mut fit) = between(&ends, member)
            {
                fit.error_ns += base.error_ns;
                fits.insert(&member.clock, fit);
                known.push(member);
            }
        }
    }
    members
        .iter()
        .map(|it| fits.get(&it.clock).cloned())
        .collect()
}

/// On the first rank's clock.
pub type Ends = FxHashMap<Kind, Vec<i64>>;

fn ends_by_kind(member: &Member, offsets: &Offsets) -> Ends {
    let mut ends = FxHashMap::<_, Vec<_>>::default();
    for attendance in member.attendances.iter().filter(|it| it.is_symmetric()) {
        ends.entry(attendance.kind)
            .or_default()
            .push(offsets.correct(attendance.times.end));
    }
    ends
}

fn between(reference: &Ends, member: &Member) -> Option<Fit> {
    let shared = member
        .attendances
        .iter()
        .filter(|it| reference.contains_key(&it.kind));
    let mut voters: Vec<_> = shared.collect();
    // The largest groups are the likeliest to hold both ranks, and a device's times the sharpest.
    let merit = |it: &&Attendance| (it.kind.backend != Backend::Gloo, it.kind.size);
    let best = voters.iter().map(merit).max()?;
    voters.retain(|it| merit(it) == best);
    let (spread_ns, least_ns) = match best.0 {
        true => (DEVICE_SPREAD_NS, LEAST_DEVICE_OFFSET_NS),
        false => (HOST_SPREAD_NS, LEAST_HOST_OFFSET_NS),
    };
    [VOTERS, FEW_VOTERS].into_iter().find_map(|count| {
        let middle = &voters[voters.len().saturating_sub(count) / 2..];
        let mut fit = vote(
            reference,
            &middle[..middle.len().min(count)],
            spread_ns,
            least_ns,
        )?;
        let samples = drift::follow(reference, &voters, fit.offset_ns, spread_ns);
        let drifting = drift::offsets(&samples, spread_ns + least_ns);
        // A few votes crowd by chance too, but then the rest do not follow them.
        let is_sure = count == VOTERS || (drifting.is_some() && 2 * samples.len() > voters.len());
        fit.offsets = drifting.unwrap_or(Offsets(vec![(0, fit.offset_ns)]));
        is_sure.then_some(fit)
    })
}

fn vote(reference: &Ends, voters: &[&Attendance], spread_ns: i64, least_ns: i64) -> Option<Fit> {
    let mut votes = Vec::new();
    for voter in voters {
        let (ends, own_ns) = (&reference[&voter.kind], voter.times.end);
        let near = ends.partition_point(|&it| it < own_ns);
        let offsets = ends[near.saturating_sub(REACH)..]
            .iter()
            .take(2 * REACH)
            .map(|it| own_ns - it);
        votes.extend(
            offsets.filter(|it| it.abs() <= MAX_OFFSET_NS || voter.kind.sequence.is_some()),
        );
    }
    votes.sort_unstable();
    // Groups of one size count alike, and a number then has several counterparts.
    let is_numbered =
        (voters.iter()).all(|it| it.kind.sequence.is_some() && reference[&it.kind].len() == 1);
    let crowd = if is_numbered {
        &votes[..]
    } else {
        densest(&votes, spread_ns)?
    };
    if crowd.len() < LEAST_VOTES.max(voters.len() / 3) {
        return None;
    }
    let quantile = |quarters: usize| crowd[(crowd.len() - 1) * quarters / 4];
    // About the 95% interval of a median.
    let error_ns = (2.0 * (quantile(3) - quantile(1)) as f64 / (crowd.len() as f64).sqrt()) as i64;
    if error_ns > 10 * spread_ns {
        return None;
    }
    let is_clear = quantile(2).abs() > error_ns.max(least_ns);
    Some(Fit {
        offsets: Offsets::default(),
        offset_ns: if is_clear { quantile(2) } else { 0 },
        error_ns: if is_clear {
            error_ns
        } else {
            error_ns + quantile(2).abs()
        },
        matches: crowd.len() as i64,
    })
}

/// The most votes within `spread_ns`. Steps that are all alike give several crowds of about that
/// size, and the smallest offset is then the likeliest.
fn densest(votes: &[i64], spread_ns: i64) -> Option<&[i64]> {
    let from = |first: usize| {
        let rest = &votes[first..];
        &rest[..rest.partition_point(|it| it - rest[0] <= spread_ns)]
    };
    let most = (0..votes.len()).map(from).map(<[i64]>::len).max()?;
    let rivals = (0..votes.len())
        .map(from)
        .filter(|it| 10 * it.len() >= 9 * most);
    rivals.min_by_key(|it| it[it.len() / 2].abs())
}
