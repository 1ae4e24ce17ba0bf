//! Follows a clock's offset from the middle of a trace to its ends.

use super::attendances::Attendance;
use super::clocks::Ends;
use crate::parts::Offsets;

/// A crystal is off by up to 100 parts in a million, so two differ by at most one part in this.
const STEADIEST: i64 = 5_000;
/// The median of this many offsets foretells the next.
const RECENT: usize = 5;
/// One knot takes at least this many samples, and this long.
const KNOT_SAMPLES: usize = 16;
const KNOT_NS: i64 = 100_000_000;

/// An end on its own clock, and how far that is ahead of its counterpart's.
type Sample = (i64, i64);

/// `attendances` are in order of end, and so are the samples.
pub fn follow(
    reference: &Ends,
    attendances: &[&Attendance],
    middle_ns: i64,
    spread_ns: i64,
) -> Vec<Sample> {
    let (earlier, later) = attendances.split_at(attendances.len() / 2);
    let Some(start) = later.first().map(|it| (it.times.end, middle_ns)) else {
        return Vec::new();
    };
    let outward = |attendances: &mut dyn Iterator<Item = &&Attendance>| {
        let mut samples = Vec::new();
        for attendance in attendances {
            let recent = &samples[samples.len().saturating_sub(RECENT)..];
            let (then_ns, offset_ns) = median(recent).unwrap_or(start);
            let own_ns = attendance.times.end;
            let counterpart = nearest(&reference[&attendance.kind], own_ns - offset_ns);
            let room_ns = 2 * spread_ns + (own_ns - then_ns).abs() / STEADIEST;
            let sample = counterpart.map(|ns| (own_ns, own_ns - ns));
            samples.extend(sample.filter(|it| (it.1 - offset_ns).abs() <= room_ns));
        }
        samples
    };
    let mut samples = outward(&mut earlier.iter().rev());
    samples.reverse();
    samples.extend(outward(&mut later.iter()));
    samples
}

/// `None` unless the offset changes by more than `least_ns`.
pub fn offsets(samples: &[Sample], least_ns: i64) -> Option<Offsets> {
    let (mut knots, mut first) = (Vec::<Sample>::new(), 0);
    let least_samples = KNOT_SAMPLES.min(samples.len() / 3).max(RECENT);
    for (last, sample) in samples.iter().enumerate() {
        let chunk = &samples[first..=last];
        if chunk.len() >= least_samples && sample.0 - chunk[0].0 >= KNOT_NS {
            knots.extend(median(chunk).map(|it| (chunk[chunk.len() / 2].0, it.1)));
            first = last + 1;
        }
    }
    knots.dedup_by(|next, kept| next.0 - kept.0 < KNOT_NS / 2);
    let offsets = knots.iter().map(|it| it.1);
    (offsets.clone().max()? - offsets.min()? > least_ns).then_some(Offsets(knots))
}

/// `sorted` is in order.
pub fn nearest(sorted: &[i64], wanted: i64) -> Option<i64> {
    let next = sorted.partition_point(|&it| it < wanted);
    let around = sorted[next.saturating_sub(1)..].iter().take(2);
    around.copied().min_by_key(|it| it.abs_diff(wanted))
}

fn median(samples: &[Sample]) -> Option<Sample> {
    let mut sorted = samples.to_vec();
    sorted.sort_unstable_by_key(|it| it.1);
    sorted.get(sorted.len() / 2).copied()
}
