"""Whether the inflation that a capture states is the inflation that the job met."""

from statistics import fmean

from bench.audit import audit
from bench.bootstrap import change, median_of
from bench.pair import Pair
from bench.report import Row
from bench.rounds import scratch_path
from bench.systrace import Systrace

CAPTURE_SECONDS, UNTRACED_SECONDS = 2, 1
TARGET_GAP = 0.03

STATED = "SELECT share, low, high FROM inflation WHERE part = 'total' AND share IS NOT NULL"


def measure(systrace: Systrace, pair: Pair, captures: int) -> tuple[list[Row], str]:
    """The benchmark's row and the captures' own, and a note on their intervals."""
    with scratch_path("traces") as folder:
        folder.mkdir()
        traces = [folder / str(number) for number in range(captures)]
        with pair.training() as runs:
            untraced, traced = [pair.watch(2 * UNTRACED_SECONDS)], []
            for trace in traces:
                with systrace.attached(pair.job.pid, trace, baseline=True):
                    traced.append(pair.watch(CAPTURE_SECONDS))
                untraced.append(pair.watch(UNTRACED_SECONDS))
        for trace in traces:
            audit(systrace, trace, pair.job.workload.device)
        stated = [row for trace in traces for row in systrace.sql(trace, STATED)]

    fresh, *later = (runs.relative(slices) for slices in untraced)
    added = median_of(
        [
            fmean(runs.relative(during)) / fmean(runs.relative(before)) - 1
            for before, during in zip(untraced, traced, strict=False)
        ]
    )
    residue = change(fresh, [each for slices in later for each in slices], fmean)
    step = f"{runs.step_ms(untraced[0]):.1f} ms"
    ours = Row(pair.name, "standard, no pauses", step, f"{added:+.1%}", "", f"{residue:+.1%}")
    theirs = Row(pair.name, "standard, as it states", added="too few steps")
    met = False
    if stated:
        claim = median_of([row["share"] for row in stated])
        theirs.added, met = f"{claim:+.1%}", abs(claim.value - added.value) <= TARGET_GAP
    theirs.target = f"within {100 * TARGET_GAP:g} points: {'met' if met else 'MISSED'}"
    intervals = [row for row in stated if None not in (row["low"], row["high"])]
    held = sum(row["low"] <= added.value <= row["high"] for row in intervals)
    each = ", ".join(f"{r['share']:+.0%} [{r['low']:+.0%}, {r['high']:+.0%}]" for r in intervals)
    return [ours, theirs], (
        f"{pair.name}: {len(intervals)} of {captures} captures stated an interval, and {held} of"
        f" those held the benchmark's {added.value:+.1%}: {each or 'none'}."
    )
