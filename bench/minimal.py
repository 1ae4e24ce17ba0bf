"""`minimal` once more, beside a yardstick on its core: its target is finer than rounds resolve."""

from statistics import fmean

from bench.audit import audit
from bench.bootstrap import change
from bench.pair import Pair
from bench.plan import MINIMAL
from bench.report import Row, judged
from bench.rounds import scratch_path
from bench.systrace import Systrace

SECONDS = 4


def measure(systrace: Systrace, pair: Pair) -> Row:
    with scratch_path("trace") as trace:
        with pair.training() as runs:
            before = pair.watch(SECONDS)
            with systrace.attached(pair.job.pid, trace, MINIMAL.options):
                during = pair.watch(SECONDS)
            after = pair.watch(SECONDS)
        audit(systrace, trace, pair.job.workload.device, variant=MINIMAL)
    added = change(runs.relative(before), runs.relative(during), fmean)
    residue = change(runs.relative(before), runs.relative(after), fmean)
    return Row(
        pair.name,
        f"{MINIMAL.name}, no pauses",
        f"{runs.step_ms(before):.1f} ms",
        f"{added:+.1%}",
        after_detach=f"{residue:+.1%}",
        target=judged(added, MINIMAL.target, ".0%"),
    )
