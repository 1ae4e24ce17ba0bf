"""Interleaved, paired timing.

Each variant has a process to itself: torch.profiler keeps CUPTI's only subscription once it has
run, and a cost that one tracer leaves behind must not be charged to another. The processes take
turns with a yardstick that is never traced, which cancels the machine's drift. They also differ in
speed, so each is measured against the yardstick untraced, just before and just after its window.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.audit import Contents, audit
from bench.failure import Failure, require
from bench.job import Job
from bench.plan import Profiled, Traced, Variant, Workload
from bench.systrace import Capture, Systrace
from bench.turns import Turns

YARDSTICK = "yardstick"
# A trace holds a whole step only once it has seen two of them end.
LEAST_TURNS = 2


@dataclass
class Window:
    """One variant's timed steps, and what it recorded."""

    step_ms: float = 0
    kernels_per_step: float = 0
    capture: Capture | None = None
    contents: Contents | None = None


@dataclass(frozen=True)
class Sample:
    untraced_ms: float
    window: Window
    relative_after: float  # The step time once the tool has gone, over the yardstick's.

    @property
    def added(self) -> float:
        return self.window.step_ms / self.untraced_ms - 1


Round = dict[str, Sample]  # By the variant's name.


@dataclass(frozen=True)
class Experiment:
    systrace: Systrace
    variants: Sequence[Variant]
    jobs: dict[str, Job]  # By the variant's name, and the yardstick.
    turns: Turns

    def round(self, seconds: float) -> Round:
        before = self.untraced(seconds / 2)
        with ExitStack() as stack:
            stack.enter_context(self.jobs[YARDSTICK].training(freely=False))
            tools = {each.name: stack.enter_context(self.tool(each)) for each in self.variants}
            timed = self.turns.take(seconds, LEAST_TURNS)
        after = self.untraced(seconds / 2)

        samples = {}
        for name, window in tools.items():
            relative = (before[name] + after[name]) / (before[YARDSTICK] + after[YARDSTICK])
            window.step_ms = timed[name]
            samples[name] = Sample(
                relative * timed[YARDSTICK], window, after[name] / after[YARDSTICK]
            )
        for variant in self.variants:
            if isinstance(variant, Traced):
                ours = samples[variant.name].window.kernels_per_step
                theirs = samples[variant.peer.name].window.kernels_per_step
                require(
                    ours == theirs,
                    f"{variant.name} saw {ours} kernels a step, and {variant.peer.name} {theirs}",
                )
        return samples

    def untraced(self, seconds: float) -> dict[str, float]:
        with ExitStack() as stack:
            for job in self.jobs.values():
                stack.enter_context(job.training(freely=False))
            return self.turns.take(seconds)

    def relative(self, seconds: float) -> dict[str, float]:
        """Each job's untraced step time, over the yardstick's."""
        timed = self.untraced(seconds)
        return {name: each / timed[YARDSTICK] for name, each in timed.items()}

    @contextmanager
    def tool(self, variant: Variant) -> Iterator[Window]:
        """Has the variant's tool on for the block, and then checks what it recorded."""
        job, window = self.jobs[variant.name], Window()
        if isinstance(variant, Traced):
            with scratch_path("trace") as trace, job.training(freely=False):
                with self.systrace.attached(job.pid, trace, variant.options) as window.capture:
                    yield window
                window.contents = audit(self.systrace, trace, job.workload.device, variant=variant)
                window.kernels_per_step = window.contents.kernels_per_step
        elif isinstance(variant, Profiled):
            with job.training(variant.options, freely=False) as run:
                yield window
            require(run.ops, f"{variant.name} recorded no ops")
            require(run.kernels or job.workload.device != "cuda", f"{variant.name} saw no kernels")
            window.kernels_per_step = run.kernels / len(run.steps)
        else:
            with job.training(freely=False):
                yield window


@contextmanager
def experiment(
    systrace: Systrace, workload: Workload, variants: Sequence[Variant]
) -> Iterator[Experiment]:
    with ExitStack() as stack:
        names = [YARDSTICK, *(variant.name for variant in variants)]
        jobs = {name: stack.enter_context(Job(workload)) for name in names}
        for job in jobs.values():
            job.wait_until_warm()
        yield Experiment(systrace, variants, jobs, Turns(jobs))


@contextmanager
def scratch_path(name: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="systrace-") as folder:
        yield Path(folder, name)


def traced_window(systrace: Systrace, job: Job, seconds: float, trace: Path) -> Window:
    """The job trains all through the attach and the detach, but only the window is timed."""
    with job.training() as run:
        capture = systrace.attach(job.pid, seconds, trace)
    try:
        contents = audit(systrace, trace, job.workload.device)
        # The job and the trace cut steps at different points, which can cost one at each end.
        taken = len(run.durations(capture.opened_ns, contents.closed_ns))
        require(contents.steps >= taken - 2, f"the trace has {contents.steps} of {taken} steps")
    except Failure as failure:
        failure.stderr += capture.stderr
        raise
    step_ms = run.step_ms(capture.opened_ns, contents.closed_ns)
    return Window(step_ms, contents.kernels_per_step, capture, contents)
