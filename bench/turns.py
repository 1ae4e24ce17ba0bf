"""Has jobs take short turns on one core, so that all of them meet the same machine.

On a shared host, one core's speed can halve and recover within a second.
"""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from statistics import fmean

from bench.job import Job


class Turns:
    def __init__(self, jobs: Mapping[str, Job]) -> None:
        self._jobs = jobs
        self._own_threads = {tid for job in jobs.values() for tid in job.threads()}
        *self._spare_cores, self._core = sorted(os.sched_getaffinity(0))

    def take(self, seconds: float, least_turns: int = 1) -> dict[str, float]:
        """Gives each job about `seconds`, and returns its mean step time in milliseconds."""
        self.place_threads()
        names = list(self._jobs)
        durations: dict[str, list[int]] = {name: [] for name in names}
        end = time.monotonic() + seconds * len(names)
        while time.monotonic() < end or least_turns > 0:
            for name in names:
                job = self._jobs[name]
                cold = job.workload.cold_steps
                durations[name] += job.take_turn(cold + job.workload.timed_steps)[cold:]
            least_turns -= 1
            names = [*names[1:], names[0]]
        return {name: fmean(each) / 1e6 for name, each in durations.items()}

    def place_threads(self) -> None:
        """A tool's threads get the other cores, or they would run in other jobs' turns."""
        for job in self._jobs.values():
            for tid in job.threads():
                cores = [] if tid in self._own_threads else self._spare_cores
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(tid, cores or [self._core])
