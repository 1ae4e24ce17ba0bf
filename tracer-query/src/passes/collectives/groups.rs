//! Tells apart groups of one size that run side by side, which a capture's ranks name differently.
//!
//! One collective may end closer to another group's than to its own. Over many, a communicator's
//! ends keep closest to those of its own group.

use std::collections::{BTreeMap, BTreeSet};

use super::attendances::{Attendance, Member};
use super::drift::nearest;

/// How many of a communicator's collectives are compared.
const SAMPLES: usize = 64;
/// Ends that are usually further apart are not of one group.
const MAX_DISTANCE_NS: i64 = 2_000_000;

/// One rank's end of a communicator.
struct Endpoint {
    member: usize,
    communicator: i64,
    size: i64,
    role: i64,
    ends: Vec<i64>,
}

/// Gives a `group` to the attendances of each group whose ranks are all found. Clocks must be aligned.
pub fn name(members: &mut [Member]) {
    let endpoints = endpoints(members);
    let mut names = BTreeMap::new();
    for alike in endpoints.chunk_by(|a, b| a.size == b.size) {
        let (roots, others): (Vec<_>, Vec<_>) = alike.iter().partition(|it| it.role == 0);
        if roots.len() < 2 {
            continue;
        }
        for group in join(&roots, &others) {
            if group.len() as i64 == group[0].size {
                let name = names.len() as i64;
                names.extend(group.iter().map(|it| ((it.member, it.communicator), name)));
            }
        }
    }
    for (place, member) in members.iter_mut().enumerate() {
        for attendance in &mut member.attendances {
            let name = attendance
                .communicator
                .and_then(|it| names.get(&(place, it)));
            attendance.kind.group = attendance.kind.group.or(name.copied());
        }
    }
}

/// In order of size.
fn endpoints(members: &[Member]) -> Vec<Endpoint> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for (place, member) in members.iter().enumerate() {
        let key = |it: &Attendance| Some((it.kind.size?, place, it.communicator?, it.group_rank?));
        for attendance in member.attendances.iter().filter(|it| it.is_symmetric()) {
            if let Some(key) = key(attendance).filter(|_| attendance.kind.group.is_none()) {
                all.entry(key).or_default().push(attendance.times.end);
            }
        }
    }
    let endpoint = |((size, member, communicator, role), ends)| Endpoint {
        member,
        communicator,
        size,
        role,
        ends,
    };
    all.into_iter().map(endpoint).collect()
}

/// Each root with the endpoints that keep closest to it, one for each role.
fn join<'a>(roots: &[&'a Endpoint], others: &[&'a Endpoint]) -> Vec<Vec<&'a Endpoint>> {
    let mut pairs = Vec::new();
    for (other, endpoint) in others.iter().enumerate() {
        let candidates = roots.iter().enumerate();
        for (root, it) in candidates.filter(|(_, it)| it.member != endpoint.member) {
            pairs.extend(distance(endpoint, it).map(|ns| (ns, other, root)));
        }
    }
    pairs.sort_unstable();
    let mut groups: Vec<_> = roots.iter().map(|&root| vec![root]).collect();
    let (mut placed, mut roles) = (BTreeSet::new(), BTreeSet::new());
    for (_, other, root) in pairs {
        if !placed.contains(&other) && roles.insert((root, others[other].role)) {
            placed.insert(other);
            groups[root].push(others[other]);
        }
    }
    groups
}

/// The median, between its ends and the root's nearest.
fn distance(endpoint: &Endpoint, root: &Endpoint) -> Option<i64> {
    let ends = endpoint
        .ends
        .iter()
        .step_by(endpoint.ends.len().div_ceil(SAMPLES));
    let distances = ends.filter_map(|&ns| Some((nearest(&root.ends, ns)? - ns).abs()));
    let mut distances: Vec<_> = distances.collect();
    let middle = distances.len() / 2;
    Some(*distances.select_nth_unstable(middle).1).filter(|&ns| ns <= MAX_DISTANCE_NS)
}

#[cfg(test)]
mod tests {
    use tracer_store::collectives::{Backend, Operation};

    use super::super::attendances::{Clock, Kind};
    use super::*;

    #[test]
    fn groups_whose_ends_interleave_are_told_apart() {
        let mut rng = fastrand::Rng::with_seed(1);
        // Ranks 0 and 3 are a pair, and so are 1 and 2. The pairs end within 60 µs of each other.
        let ends =
            [0; 2].map(|_| Vec::from_iter((1..200).map(|n| n * 1_000_000 + rng.i64(0..60_000))));
        let places = [(0, 0), (1, 0), (1, 1), (0, 1)].into_iter().zip(0..);
        let members = places.map(|((pair, role), rank): ((usize, _), _)| {
            let attendances = ends[pair].iter().map(|end_ns| Attendance {
                kind: Kind {
                    backend: Backend::Nccl,
                    operation: Operation::AllReduce,
                    size: Some(2),
                    sequence: None,
                    group: None,
                    bytes: None,
                },
                times: end_ns - 300_000..end_ns + rng.i64(0..15_000),
                step: None,
                bytes: None,
                communicator: Some(1),
                group_rank: Some(role),
            });
            Member {
                rank,
                clock: Clock::Own(0),
                pid: 0,
                end_ns: None,
                attendances: attendances.collect(),
            }
        });
        let mut members: Vec<_> = members.collect();
        name(&mut members);
        let meetings = super::super::matching::meetings(&members);
        let instances =
            |rank: usize| Vec::from_iter(meetings[rank].iter().map(|it| it.unwrap().instance));
        assert_eq!((instances(0), instances(1)), (instances(3), instances(2)));
    }
}
