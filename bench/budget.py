"""Whether `--budget` keeps to its budget, and still gives kernels the right ops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import Any

from bench.audit import LOSSES, require_tier
from bench.bootstrap import change
from bench.pair import Pair
from bench.plan import STANDARD
from bench.report import Row, judged
from bench.rounds import scratch_path, traced_window
from bench.systrace import Systrace
from jobs.failure import require

LEAST_NAMED = 0.99
# A budget that fits may still leave out the steps in which the sources come and go.
LEAST_PROBED = 0.95
# The untraced time on each side, as a share of the capture.
UNTRACED_SHARE = 1 / 4


@dataclass(frozen=True)
class Budget:
    option: str
    target: float  # The most that the capture may add.
    fits: bool  # Whether full detail costs less, so that there must be no bursts.
    length: float = 1  # As a share of `--budget-seconds`.


BUDGETS = [Budget("1%", 0.015, fits=False), Budget("25%", 0.25, fits=True, length=1 / 8)]

# How often each op stands at each place in a step's sequence of kernels.
PLACES = """
SELECT place, op, count(*) AS total FROM (
    SELECT {op} AS op,
           row_number() OVER (PARTITION BY k.step ORDER BY k.correlation_id) AS place
    FROM kernels k JOIN steps s ON s.step = k.step LEFT JOIN ops o ON o.id = k.op_id
) GROUP BY place, op
"""
TOTALS = """
SELECT count(*) AS kernels, count(op_name) AS named,
       count(CASE WHEN op_inferred THEN 1 END) AS inferred
FROM kernels
"""
STEPS = "SELECT probed FROM steps ORDER BY step"


def bursts(probed: Sequence[bool]) -> int:
    """The number of unbroken runs of probed steps."""
    return sum(is_probed for is_probed, _ in groupby(probed))


def is_full_detail(probed: Sequence[bool], inferred: int) -> bool:
    return bursts(probed) == 1 and fmean(probed) >= LEAST_PROBED and not inferred


def misnamed(places: Sequence[Mapping[str, Any]], right: Mapping[int, str]) -> int:
    return sum(row["total"] for row in places if row["op"] not in (None, right.get(row["place"])))


def fully_probed_names(systrace: Systrace, pair: Pair) -> dict[int, str]:
    with scratch_path("trace") as trace:
        traced_window(systrace, pair.job, 0.5, trace)
        places = systrace.sql(trace, PLACES.format(op="o.name"))
    names = {row["place"]: row["op"] for row in places}
    require(len(names) == len(places), "fully probed steps differ in their kernels' ops")
    return names


def measure(systrace: Systrace, pair: Pair, budget: Budget, seconds: float) -> tuple[Row, str]:
    """The row, and a note on what was recorded."""
    seconds, options = seconds * budget.length, ["--budget", budget.option]
    with scratch_path("trace") as trace:
        with pair.training() as runs:
            before = pair.watch(seconds * UNTRACED_SHARE)
            with systrace.attached(pair.job.pid, trace, options, baseline=True):
                during = pair.watch(seconds)
            after = pair.watch(seconds * UNTRACED_SHARE)
        require_tier(systrace, trace, STANDARD.tier)
        losses = systrace.sql(trace, LOSSES)
        probed = [bool(row["probed"]) for row in systrace.sql(trace, STEPS)]
        [totals] = systrace.sql(trace, TOTALS)
        places = systrace.sql(trace, PLACES.format(op="k.op_name"))
    require(not losses, f"the trace under a budget has losses: {losses}")
    require(totals["kernels"], "the trace under a budget holds no kernels")
    right = fully_probed_names(systrace, pair)
    wrong = misnamed(places, right)
    require(not wrong, f"{wrong} kernels have another op than in a fully probed run")

    # Means, since a budget is spent in bursts that a median would not see.
    added = change(runs.relative(before), runs.relative(during), fmean)
    residue = change(runs.relative(before), runs.relative(after), fmean)
    row = Row(
        pair.name,
        f"budget {budget.option}, {seconds:.3g} s",
        f"{runs.step_ms(before):.1f} ms",
        f"{added:+.1%}",
        after_detach=f"{residue:+.1%}",
        target=judged(added, budget.target, ".1%"),
    )
    if budget.fits:
        is_whole = is_full_detail(probed, totals["inferred"])
        row.target += f"; no bursts or inference: {'met' if is_whole else 'MISSED'}"
    ran = len(right) * len(runs.job.durations(during[0][0], during[-1][1]))
    named = totals["named"] / totals["kernels"]
    return row, (
        f"{pair.name}, budget {budget.option}: {sum(probed)} of {len(probed)} steps were probed,"
        f" in {bursts(probed)} runs, and {min(totals['kernels'] / ran, 1):.0%} of the job's kernels"
        f" were recorded. Of those, {named:.2%} have an op's name"
        f" (target {LEAST_NAMED:.0%}: {'met' if named >= LEAST_NAMED else 'MISSED'}) and"
        f" {totals['inferred'] / totals['kernels']:.2%} an inferred one."
        " None differs from a fully probed run."
    )
