"""Checks that a trace is whole, since a tracer that records nothing inflates nothing."""

from dataclasses import dataclass
from pathlib import Path

from bench.plan import STANDARD, Traced
from bench.systrace import Systrace
from jobs.failure import Failure, require

LEAST_ATTRIBUTED = 0.999

TOTALS = """
SELECT (SELECT max(end_ns) FROM processes) AS closed_ns,
       (SELECT count(*) FROM ops) + (SELECT count(*) FROM runtime_calls)
     + (SELECT count(*) FROM kernels) + (SELECT count(*) FROM copies) AS events,
       (SELECT count(DISTINCT tid) FROM ops WHERE kind = 'op') AS threads
"""
STEPS = """
SELECT s.step, coalesce(o.total, 0) AS ops, coalesce(k.total, 0) AS kernels,
       coalesce(k.attributed, 0) AS attributed
FROM steps s
LEFT JOIN (SELECT step, count(*) AS total FROM ops WHERE kind = 'op' GROUP BY step) o
       ON o.step = s.step
LEFT JOIN (SELECT step, count(*) AS total,
                  count(CASE WHEN call_id IS NOT NULL THEN op_id END) AS attributed
           FROM kernels GROUP BY step) k
       ON k.step = s.step
ORDER BY s.step
"""
MISSING = "SELECT source, note FROM sources WHERE start_ns IS NULL"
TIERS = "SELECT DISTINCT tier FROM sources WHERE source = 'ops' AND start_ns IS NOT NULL"
LOSSES = 'SELECT source, reason, sum("count") AS total FROM losses GROUP BY source, reason'


class MissingSource(Failure):
    """systrace recorded, but says that it had to go without a source."""


@dataclass(frozen=True)
class Contents:
    closed_ns: int
    steps: int
    ops_per_step: int
    kernels_per_step: int
    events: int  # Rows of ops, calls, kernels and copies.
    bytes: int
    threads: int  # That ran ops.


def audit(
    systrace: Systrace, trace: Path, device: str, skip_steps: int = 0, variant: Traced = STANDARD
) -> Contents:
    """Requires every source, the variant's tier, no loss, and steps that are whole and alike."""
    needed = variant.sources if device == "cuda" else variant.sources & {"ops"}
    if missing := [row for row in systrace.sql(trace, MISSING) if row["source"] in needed]:
        raise MissingSource(f"the trace lacks sources: {missing}")
    if variant.tier:
        require_tier(systrace, trace, variant.tier)
    losses = systrace.sql(trace, LOSSES)
    require(not losses, f"the trace has losses: {losses}")
    steps = systrace.sql(trace, STEPS)[skip_steps:]
    ops, kernels = uniform_counts(steps, device, "ops" in needed)
    [totals] = systrace.sql(trace, TOTALS)
    size = sum(file.stat().st_size for file in trace.rglob("*") if file.is_file())
    return Contents(
        totals["closed_ns"], len(steps), ops, kernels, totals["events"], size, totals["threads"]
    )


def require_tier(systrace: Systrace, trace: Path, tier: str | None) -> None:
    """systrace falls back to another tier by itself, which must not pass for the one under test."""
    tiers = [row.get("tier") for row in systrace.sql(trace, TIERS)]
    require(tiers == [tier], f"the ops were recorded through {tiers}, and not through {tier}")


def uniform_counts(
    steps: list[dict[str, int]], device: str, with_ops: bool = True
) -> tuple[int, int]:
    """The ops and kernels of one step. The workloads do the same work in each."""
    require(steps, "the trace holds no whole step")
    counts = {(step["ops"], step["kernels"]): step["step"] for step in steps}
    require(len(counts) == 1, f"steps differ; (ops, kernels) and a step that has them: {counts}")
    [(ops, kernels)] = counts
    require(kernels or device != "cuda", "the trace's steps hold no kernels")
    if not with_ops:
        require(not ops, "the trace holds ops that were not asked for")
        return ops, kernels
    require(ops, "the trace's steps hold no ops")
    attributed, total = sum(step["attributed"] for step in steps), kernels * len(steps)
    require(
        attributed >= LEAST_ATTRIBUTED * total,
        f"only {attributed} of {total} kernels have their call and op",
    )
    return ops, kernels
