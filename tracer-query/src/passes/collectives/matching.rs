//! Finds the ranks' attendances of one collective, and who waited for whom in it.
//!
//! Ranks have no common name for a communicator, and captures begin at different collectives. But
//! the attendances of one are alike, are under way together, and end together.

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_store::collectives::{Backend, Operation};

use super::attendances::{Attendance, Kind, Member};

/// What is left of the clocks' errors.
const SLACK_NS: i64 = 50_000;
/// Where there may be several groups, attendances end within this and a tenth of the shorter's length.
const END_SPREAD_NS: i64 = 200_000;
/// How many attendances that do not belong are passed over, for each rank of the job.
const PATIENCE: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct Meeting {
    /// The same on each rank.
    pub instance: i64,
    pub ranks: i64,
    /// Until the last rank came.
    pub wait_ns: i64,
    /// How long after the median of the others this rank came.
    pub late_ns: i64,
    pub is_last: bool,
}

/// The place of a member, and of an attendance in it.
type Place = (u32, u32);

/// For each attendance of each member.
pub fn meetings(members: &[Member]) -> Vec<Vec<Option<Meeting>>> {
    let attendance = |(member, index): Place| &members[member as usize].attendances[index as usize];
    let mut alike = FxHashMap::<Kind, Vec<Place>>::default();
    for (member, place) in members.iter().zip(0..) {
        for (it, index) in member.attendances.iter().zip(0..) {
            if it.kind.backend != Backend::C10d {
                alike
                    .entry(common_kind(it))
                    .or_default()
                    .push((place, index));
            }
        }
    }
    let mut groups = Vec::new();
    for mut places in alike.into_values() {
        places.sort_unstable_by_key(|&it| (attendance(it).times.end, it));
        gather(&places, &attendance, members.len(), &mut groups);
    }
    groups.sort_unstable_by_key(|group| (attendance(group[0]).times.end, group[0]));

    let mut meetings: Vec<_> = members
        .iter()
        .map(|it| vec![None; it.attendances.len()])
        .collect();
    for (group, instance) in groups.iter_mut().zip(0..) {
        group.sort_unstable_by_key(|&it| (attendance(it).times.start, it));
        let start_ns = |order: usize| attendance(group[order]).times.start;
        let (last, middle) = (group.len() - 1, (group.len() - 2) / 2);
        for (order, &place) in group.iter().enumerate() {
            let times = &attendance(place).times;
            meetings[place.0 as usize][place.1 as usize] = Some(Meeting {
                instance,
                ranks: group.len() as i64,
                wait_ns: start_ns(last).min(times.end) - times.start,
                late_ns: (times.start - start_ns(middle)).max(0),
                is_last: order == last,
            });
        }
    }
    meetings
}

/// A send and its receive are a collective of two.
fn common_kind(attendance: &Attendance) -> Kind {
    match attendance.kind.operation.is_point_to_point() {
        true => Kind {
            operation: Operation::Send,
            size: Some(2),
            sequence: None,
            bytes: attendance.bytes,
            ..attendance.kind
        },
        false => attendance.kind,
    }
}

/// No two attendances of one collective have the same.
fn role(attendance: &Attendance) -> Option<i64> {
    match attendance.kind.operation {
        Operation::Send => Some(0),
        Operation::Recv => Some(1),
        _ => attendance.group_rank,
    }
}

/// `places` are of one kind, in order of end.
fn gather<'a>(
    places: &[Place],
    attendance: &impl Fn(Place) -> &'a Attendance,
    world: usize,
    groups: &mut Vec<Vec<Place>>,
) {
    let mut is_taken = vec![false; places.len()];
    let (mut ranks, mut roles) = (FxHashSet::default(), FxHashSet::default());
    for first in 0..places.len() {
        if is_taken[first] {
            continue;
        }
        let (kind, times) = (
            common_kind(attendance(places[first])),
            &attendance(places[first]).times,
        );
        let size = kind.size.map_or(world, |it| it as usize);
        // Any two ranks of a group may send to each other.
        let is_unique = !matches!(kind.operation, Operation::Send | Operation::SendRecv)
            && (kind.sequence.or(kind.group).is_some() || kind.size.is_some() && size >= world);
        let mut group = Vec::new();
        ranks.clear();
        roles.clear();
        for index in (first..places.len()).take(PATIENCE * world) {
            let (place, other) = (places[index], attendance(places[index]));
            let length_ns = times.end - times.start;
            if group.len() >= size
                || !is_unique && other.times.end - times.end > END_SPREAD_NS + length_ns / 10
            {
                break;
            }
            let is_together = other.times.start <= times.end + SLACK_NS;
            if !is_taken[index]
                && is_together
                && !ranks.contains(&place.0)
                && role(other).is_none_or(|it| roles.insert(it))
            {
                ranks.insert(place.0);
                is_taken[index] = true;
                group.push(place);
            }
        }
        if group.len() > 1 {
            groups.push(group);
        }
    }
}
