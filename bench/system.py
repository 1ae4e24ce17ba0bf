"""What thread states, counters and stacks add. Their targets are finer than rounds resolve."""

import sys
from collections.abc import Iterator, Mapping
from statistics import fmean

from bench.audit import audit
from bench.bootstrap import median_of
from bench.pair import Pair, Runs, Slices
from bench.report import Row, judged
from bench.rounds import scratch_path
from bench.systrace import Systrace
from jobs.failure import require

SECONDS = 1
# systrace's options, and the tables that must then have rows.
CAPTURES = {
    "bare": (["--no-system"], []),
    "system": ([], ["thread_states", "counters"]),
    "stacks": (["--stacks"], ["thread_states", "counters", "samples"]),
}
# A row's name, the captures that it compares, and its target.
ROWS = [
    ("thread states and counters", "system", "bare", 0.01),
    ("--stacks", "stacks", "system", 0.03),
]


def measure(systrace: Systrace, pair: Pair, count: int) -> Iterator[Row]:
    """Each figure is a difference between two tools, as a share of the untraced step."""
    with pair.training() as runs:
        watched = [one_round(systrace, pair, number, count) for number in range(count)]
    rounds = [{name: fmean(runs.relative(it)) for name, it in each.items()} for each in watched]
    step = f"{runs.step_ms(watched[0]['untraced']):.1f} ms"
    for name, more, less, target in ROWS:
        added = median_of([(it[more] - it[less]) / it["untraced"] for it in rounds])
        yield Row(pair.name, name, step, f"{added:+.1%}", target=judged(added, target, ".0%"))

    # Last, since torch.profiler never gives CUPTI back.
    untraced = fmean(it["untraced"] for it in rounds)
    extra = [profiled(pair, {"with_stack": True}) - profiled(pair, {}) for _ in range(6)]
    added = median_of([it / untraced for it in extra])
    yield Row(pair.name, "torch.profiler's with_stack", step, f"{added:+.1%}")


def one_round(systrace: Systrace, pair: Pair, number: int, count: int) -> dict[str, Slices]:
    print(f"{pair.name}: system, round {number + 1} of {count}", file=sys.stderr)
    watched = {"untraced": pair.watch(SECONDS)}
    for name in list(CAPTURES)[:: 1 if number % 2 else -1]:
        options, tables = CAPTURES[name]
        with scratch_path("trace") as trace:
            with systrace.attached(pair.job.pid, trace, options):
                watched[name] = pair.watch(SECONDS)
            audit(systrace, trace, pair.job.workload.device)
            for table in tables:
                require(systrace.sql(trace, f"SELECT 1 FROM {table} LIMIT 1"), f"no {table}")
    return watched


def profiled(pair: Pair, options: Mapping[str, bool]) -> float:
    """The job's step time under torch.profiler, over the yardstick's."""
    with pair.job.training(options) as ours, pair.yardstick.training() as theirs:
        slices = pair.watch(SECONDS)[1:]
    return fmean(Runs(ours, theirs).relative(slices))
