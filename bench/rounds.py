"""Interleaved, paired timing.

Each variant has a process to itself: torch.profiler keeps CUPTI's only subscription once it has
run, and a cost that one tracer leaves behind must not be charged to another. The processes take
turns with a yardstick that is never traced, which cancels the machine's drift. They also differ in
speed, so each is measured against the yardstick untraced, just before and just after its window.
"""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.audit import Contents, audit
from bench.job import Job
from bench.plan import STANDARD, Compared, PlainCupti, Profiled, Traced, Variant, Workload
from bench.systrace import Systrace, Usage
from bench.turns import Turn, Turns, overall, step_ms, typical
from jobs.failure import Failure, require

# Untimed, once the tools are on. Operators reach their stubs only after their first calls, and
# launches are probed until CUPTI's first buffers have come.
SETTLE_SECONDS = 0.5


@dataclass
class Seen:
    """What a tool recorded. It is filled in when the tool has gone."""

    kernels_per_step: float = 0
    threads: int = 0


@dataclass(frozen=True)
class Sample:
    """One variant's turns in one round."""

    before: list[Turn]
    during: list[Turn]
    after: list[Turn]

    @property
    def untraced_ms(self) -> float:
        return step_ms(self.before + self.after)

    @property
    def added(self) -> float:
        return typical(self.during) / typical(self.before + self.after) - 1

    @property
    def added_overall(self) -> float:
        return overall(self.during) / overall(self.before + self.after) - 1


Round = dict[str, Sample]  # By the variant's name.


@dataclass(frozen=True)
class Experiment:
    systrace: Systrace
    jobs: dict[str, Job]  # By the variant's name.
    yardstick: Job
    turns: Turns

    def round(self, variants: Sequence[Variant], cycles: int) -> Round:
        """The window has `cycles`, and the untraced time on its two sides as many again."""
        half = (cycles + 1) // 2
        before = self.untraced(variants, half)
        with ExitStack() as stack:
            stack.enter_context(self.yardstick.training(freely=False))
            seen = {each.name: stack.enter_context(self.tool(each)) for each in variants}
            during = self.settled_turns(variants, cycles, SETTLE_SECONDS)
        after = self.untraced(variants, half)
        for variant in variants:
            if isinstance(variant, Compared):
                ours, theirs = (seen[it.name].kernels_per_step for it in (variant, variant.peer))
                require(
                    ours == theirs,
                    f"{variant.name} saw {ours} kernels a step, and {variant.peer.name} {theirs}",
                )
        return {name: Sample(before[name], during[name], after[name]) for name in seen}

    def untraced(self, variants: Sequence[Variant], cycles: int) -> dict[str, list[Turn]]:
        with ExitStack() as stack:
            for job in [self.yardstick, *(self.jobs[each.name] for each in variants)]:
                stack.enter_context(job.training(freely=False))
            return self.settled_turns(variants, cycles, 0)

    def settled_turns(
        self, variants: Sequence[Variant], cycles: int, settle_seconds: float
    ) -> dict[str, list[Turn]]:
        """Each job first has an untimed turn at least, in which a tool finishes coming or going."""
        names = [each.name for each in variants]
        self.turns.take(names, 1)
        settled = time.monotonic() + settle_seconds
        while time.monotonic() < settled:
            self.turns.take(names, 1)
        return self.turns.take([it.name for it in variants for _ in range(it.turns)], cycles)

    @contextmanager
    def tool(self, variant: Variant) -> Iterator[Seen]:
        """Has the variant's tool on for the block, and then checks what it recorded."""
        job, seen = self.jobs[variant.name], Seen()
        workload = job.workload
        if isinstance(variant, Traced):
            with scratch_path("trace") as trace, job.training(freely=False):
                with self.systrace.attached(job.pid, trace, variant.options) as capture:
                    self.turns.keep_away(capture.pid)
                    yield seen
                contents = audit(self.systrace, trace, workload.device, variant=variant)
            seen.kernels_per_step = contents.kernels_per_step
            if variant.tier:
                require_threads(variant, contents.threads, workload)
        elif isinstance(variant, Profiled):
            options = {**variant.options, "all_threads": workload.threads > 1}
            with job.training(options, freely=False) as run:
                yield seen
            require_threads(variant, run.threads, workload)
            require(run.kernels or workload.device != "cuda", f"{variant.name} saw no kernels")
            seen.kernels_per_step = run.kernels / len(run.steps)
        else:
            with job.training(freely=False, cupti=isinstance(variant, PlainCupti)) as run:
                yield seen
            seen.kernels_per_step = run.kernels / len(run.steps)


def require_threads(variant: Variant, threads: int, workload: Workload) -> None:
    complaint = f"{variant.name} saw ops on {threads} threads, and not on {workload.threads}"
    require(threads >= workload.threads, complaint)


@contextmanager
def experiment(
    systrace: Systrace, workload: Workload, variants: Sequence[Variant]
) -> Iterator[Experiment]:
    with ExitStack() as stack:
        if workload.fills_cache:
            # It is not timed, since a process that has compiled has another heap than the rest.
            with Job(workload) as first:
                first.wait_until_warm()
        yardstick = stack.enter_context(Job(workload))
        jobs = {variant.name: stack.enter_context(Job(workload)) for variant in variants}
        for job in [yardstick, *jobs.values()]:
            job.wait_until_warm()
        yield Experiment(systrace, jobs, yardstick, Turns(jobs, yardstick))


@contextmanager
def scratch_path(name: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="systrace-") as folder:
        yield Path(folder, name)


@dataclass(frozen=True)
class Window:
    """A capture of a job that trains freely."""

    step_ms: float
    capture: Usage
    contents: Contents


def traced_window(
    systrace: Systrace, job: Job, seconds: float, trace: Path, variant: Traced = STANDARD
) -> Window:
    """The job trains all through the attach and the detach, but only the window is timed."""
    with job.training() as run:
        capture = systrace.attach(job.pid, seconds, trace, variant.options)
    try:
        contents = audit(systrace, trace, job.workload.device, variant=variant)
        # The job and the trace cut steps at different points, which can cost one at each end.
        taken = len(run.durations(capture.opened_ns, contents.closed_ns))
        require(contents.steps >= taken - 2, f"the trace has {contents.steps} of {taken} steps")
    except Failure as failure:
        failure.stderr += capture.stderr
        raise
    return Window(run.step_ms(capture.opened_ns, contents.closed_ns), capture, contents)
