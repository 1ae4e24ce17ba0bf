"""What every check is given."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from bench import report
from bench.job import Job
from bench.plan import TRANSFORMER
from bench.systrace import Systrace
from jobs.failure import require

WINDOW_SECONDS = 1.0


@dataclass
class Context:
    systrace: Systrace
    short: bool
    deadline: float
    figures: dict[str, Any] = field(default_factory=dict)

    def rounds(self, most: int) -> Iterator[int]:
        """Stops early sooner than time out, since CUPTI can take many seconds for each start."""
        longest = 0.0
        for number in range(2 if self.short else most):
            began = time.monotonic()
            if began + 1.5 * longest > self.deadline:
                return
            yield number
            longest = max(longest, time.monotonic() - began)

    def judge(self, rounds: int, met: bool, complaint: str) -> None:
        """For timings, which the short form only reports."""
        self.figures.update(rounds=rounds, timing_judged=not self.short)
        if not self.short:
            require(rounds >= report.LEAST_ROUNDS, f"there was time for only {rounds} rounds")
            require(met, complaint)


def job_of(launcher: str) -> Job:
    """One that runs a function of launchers.py."""
    return Job(replace(TRANSFORMER, model=f"launchers:{launcher}"))
