//! Makes step N the same step on every rank. It is a pure function of their latest steps.

use tracer_store::lockstep::Track;

/// A rank's numbers may be corrected for this long, and for this many steps.
const SETTLING_NS: i64 = 10_000_000_000;
const SETTLING_STEPS: usize = 16;
/// A rank that has no step when another has had this many is not waited for.
const PATIENCE_STEPS: usize = 4;

#[derive(Clone, Default)]
pub struct Numbering {
    /// By the numbers that its steps have without a shift.
    pub track: Track,
    /// Whether it was at work before the capture, so that its own count means nothing.
    pub was_running: bool,
    /// Whether its rank has earlier steps, whose numbers another capture's could repeat.
    pub is_restarted: bool,
    pub shift: Option<i64>,
    pub is_settled: bool,
    /// Whether its numbers are those of another capture.
    pub follows_foreign: bool,
}

/// Sets the shifts of those that are not settled. `foreign` has the tracks of the trace's other
/// captures, each with whether it is on this host's clock.
pub fn align(all: &mut [&mut Numbering], foreign: &[(Track, bool)], now_ns: i64) {
    let has_step = |it: &Numbering| it.track.starts.len() > 1;
    let leaders = all.iter().filter(|it| has_step(it));
    let Some(leader) = leaders
        .min_by_key(|it| !it.is_settled)
        .map(|it| Numbering::clone(it))
    else {
        return;
    };
    // A worker that we saw start counts rightly, unless its collectives prove otherwise.
    let shift_to = |it: &Numbering, other: &Track, shares_clock| {
        let shift = it.track.shift_to(other, shares_clock);
        Some(
            shift
                .filter(|shift| shift.is_proved || it.was_running)?
                .steps,
        )
    };
    let shifts: Vec<_> = all
        .iter()
        .map(|it| (!it.is_settled).then(|| shift_to(it, &leader.track, true))?)
        .collect();
    let earlier = foreign
        .iter()
        .filter(|it| it.0.since_ns < leader.track.since_ns);
    let mut earlier = earlier.filter(|_| !leader.is_settled && !leader.is_restarted);
    let abroad = earlier.find_map(|(track, is_near)| shift_to(&leader, track, *is_near));

    let awaits_own =
        leader.track.starts.len() <= PATIENCE_STEPS && !all.iter().all(|it| has_step(it));
    let known = shifts.iter().flatten().copied();
    let base = match abroad {
        Some(shift) => shift,
        None if leader.is_settled || leader.follows_foreign => leader.shift.unwrap_or(0),
        None if leader.was_running && awaits_own => return,
        // Step 0 is the first that all have seen.
        None if leader.was_running => -known.max().unwrap_or(0),
        None => -known.min().unwrap_or(0),
    };
    for (it, shift) in all.iter_mut().zip(shifts).filter(|it| !it.0.is_settled) {
        it.shift = shift.map(|it| it + base).or(it.shift).or(Some(0));
        it.follows_foreign |= shift.is_some() && (abroad.is_some() || leader.follows_foreign);
        it.is_settled =
            it.track.starts.len() >= SETTLING_STEPS && now_ns - it.track.since_ns > SETTLING_NS;
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    const STEP_NS: i64 = 100_000_000;

    /// One that has seen these of the job's steps.
    fn numbering(steps: Range<u32>, was_running: bool) -> Numbering {
        let time_ns = |step: u32| i64::from(step) * STEP_NS;
        let mut track = Track {
            since_ns: time_ns(steps.start),
            ..Track::default()
        };
        for (own, step) in (0..).zip(steps) {
            track.starts.note(own, time_ns(step));
            track.meetings.note(own, time_ns(step + 1) - 1);
        }
        Numbering {
            track,
            was_running,
            ..Numbering::default()
        }
    }

    fn shifts<const N: usize>(
        mut all: [Numbering; N],
        foreign: &[(Track, bool)],
    ) -> [Option<i64>; N] {
        align(&mut all.each_mut(), foreign, 20 * STEP_NS);
        all.map(|it| it.shift)
    }

    #[test]
    fn ranks_that_were_running_start_at_the_first_step_that_all_saw() {
        let all = [10, 11, 10].map(|first| numbering(first..20, true));
        assert_eq!(shifts(all, &[]), [-1, 0, -1].map(Some));
        let slow = [numbering(10..12, true), numbering(11..11, true)];
        assert_eq!(shifts(slow, &[]), [None; 2]);
    }

    #[test]
    fn a_worker_that_was_found_late_counts_from_the_jobs_first_step() {
        let all = [3, 0].map(|first| numbering(first..20, false));
        assert_eq!(shifts(all, &[]), [3, 0].map(Some));
    }

    #[test]
    fn a_later_capture_takes_the_numbers_of_an_earlier_one() {
        for was_running in [true, false] {
            let all = || [12, 13].map(|first| numbering(first..20, was_running));
            let with = |steps| shifts(all(), &[(numbering(steps, true).track, true)]);
            assert_eq!(with(5..18), [7, 8].map(Some));
            assert_eq!(with(14..18), shifts(all(), &[]));
        }
    }
}
