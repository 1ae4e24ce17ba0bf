"""The benchmark's side of worker.py."""

import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import jobs.job
from bench.plan import Workload
from jobs.failure import require
from jobs.process import Process

# `python -m bench.worker` works from here.
FOLDER = Path(__file__).resolve().parent.parent
# The first steps after a pause, or after a tracer starts, run on cold caches.
SETTLE_SECONDS = 0.05


@dataclass
class Run:
    """A stretch of training: each step's start and duration, and what a tool in the job counted."""

    steps: list[tuple[int, int]] = field(default_factory=list)
    cpu_ns: list[int] = field(default_factory=list)  # Of each step that was trained freely.
    threads: int = 0  # That ran ops.
    kernels: int = 0

    def durations(self, start_ns: int, end_ns: float = float("inf")) -> list[int]:
        """Of the steps that lie wholly inside the window."""
        return [took for at, took in self.steps if start_ns <= at and at + took <= end_ns]

    def step_cpu_ns(self, start_ns: int, end_ns: int) -> float:
        """The mean CPU time of the job's own threads, over the steps that began in the window."""
        steps = zip(self.steps, self.cpu_ns, strict=True)
        used = [cpu for (at, _), cpu in steps if start_ns <= at < end_ns]
        require(used, "no step began inside the window; the job stalled")
        return fmean(used)

    def step_ms(self, start_ns: int = 0, end_ns: float = float("inf")) -> float:
        """The mean, since a median would hide a tracer that stalls the job now and then."""
        require(self.steps, "the job finished no step; use a longer window")
        settled = max(start_ns, self.steps[0][0]) + int(SETTLE_SECONDS * 1e9)
        durations = self.durations(settled, end_ns)
        require(durations, "no whole step fell inside the window; use a longer one")
        return fmean(durations) / 1e6


def threads_of(pid: int) -> set[int]:
    return {int(tid) for tid in os.listdir(f"/proc/{pid}/task")}


class Job(jobs.job.Job):
    """A warmed-up job in a process of its own, which ends with the `with` block."""

    # What runs a job that has no launcher. A run that judges no timing may put a fork server here.
    python: Sequence[str] = (sys.executable,)

    def __init__(
        self,
        workload: Workload,
        launcher: Sequence[object] = (),
        settings: Mapping[str, str] | None = None,
    ) -> None:
        python = [*launcher, sys.executable] if launcher else self.python
        command = [*python, "-m", "bench.worker", workload.model, workload.device]
        super().__init__(Process(command, {**os.environ, **(settings or {})}, FOLDER))
        self.workload = workload
        self.about: dict[str, str] = {}

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *failure: object) -> None:
        self.process.__exit__(*failure)

    def finish(self) -> None:
        """Lets the job, and so its launcher, exit by itself."""
        self.process.stdin.close()
        status = self.process.wait()
        require(status == 0, f"the job ended with status {status}")

    def wait_until_warm(self) -> None:
        """Apart from starting, so that several jobs can import PyTorch at once."""
        self.about = self.about or self.listen()

    @contextmanager
    def training(
        self,
        profiler: Mapping[str, bool] | None = None,
        export: Path | None = None,
        freely: bool = True,
        cupti: bool = False,
    ) -> Iterator[Run]:
        """Trains for the length of the block, freely or by `take_turn`, then fills in the `Run`.

        With `profiler` options, torch.profiler starts before the first step and stops after the
        last, so neither its start nor its processing is timed. So does a plain client of CUPTI,
        with `cupti`.
        """
        self.wait_until_warm()
        tools = {"profiler": profiler, "export": export and str(export), "cupti": cupti}
        self.ask("train", {**tools, "freely": freely})
        run = Run()
        yield run
        vars(run).update(self.ask("stop"))

    def take_turn(self, steps: int) -> list[int]:
        """Runs some steps, and returns their durations."""
        return [took for _, took in self.ask("turn", steps)]

    def train(
        self, seconds: float, profiler: Mapping[str, bool] | None = None, export: Path | None = None
    ) -> Run:
        with self.training(profiler, export) as run:
            time.sleep(SETTLE_SECONDS + seconds)
        return run
