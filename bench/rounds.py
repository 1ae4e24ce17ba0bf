"""Interleaved, paired timing.

Each variant has a process to itself: torch.profiler keeps CUPTI's only subscription once it has
run, and a cost that one tracer leaves behind must not be charged to another. Processes differ in
speed and machines drift, so each window is compared with untraced steps of the same process,
taken just before and just after it.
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


@dataclass(frozen=True)
class Window:
    """One variant's timed steps, and what it recorded."""

    step_ms: float
    kernels_per_step: float = 0
    capture: Capture | None = None
    contents: Contents | None = None


@dataclass(frozen=True)
class Sample:
    untraced_ms: float
    window: Window

    @property
    def added(self) -> float:
        return self.window.step_ms / self.untraced_ms - 1


Round = dict[str, Sample]  # By the variant's name.


@dataclass(frozen=True)
class Experiment:
    systrace: Systrace
    variants: Sequence[Variant]
    jobs: dict[str, Job]

    def round(self, number: int, seconds: float) -> Round:
        # Rotated, so that no variant always runs in the same place.
        first = number % len(self.variants)
        order = [*self.variants[first:], *self.variants[:first]]
        samples = {variant.name: self.sample(variant, seconds) for variant in order}
        for variant in self.variants:
            if isinstance(variant, Traced):
                ours = samples[variant.name].window.kernels_per_step
                theirs = samples[variant.peer.name].window.kernels_per_step
                require(
                    ours == theirs,
                    f"{variant.name} saw {ours} kernels a step, and {variant.peer.name} {theirs}",
                )
        return samples

    def sample(self, variant: Variant, seconds: float) -> Sample:
        job = self.jobs[variant.name]
        before = job.train(seconds / 2).step_ms()
        if isinstance(variant, Traced):
            with scratch_path("trace") as trace:
                window = traced_window(self.systrace, job, seconds, trace, variant.options)
        elif isinstance(variant, Profiled):
            window = profiled_window(job, seconds, variant)
        else:
            window = Window(job.train(seconds).step_ms())
        after = job.train(seconds / 2).step_ms()
        return Sample((before + after) / 2, window)


@contextmanager
def experiment(
    systrace: Systrace, workload: Workload, variants: Sequence[Variant]
) -> Iterator[Experiment]:
    with ExitStack() as stack:
        jobs = {variant.name: stack.enter_context(Job(workload)) for variant in variants}
        for job in jobs.values():
            job.wait_until_warm()
        yield Experiment(systrace, variants, jobs)


@contextmanager
def scratch_path(name: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="systrace-") as folder:
        yield Path(folder, name)


def profiled_window(job: Job, seconds: float, variant: Profiled) -> Window:
    run = job.train(seconds, variant.options)
    require(run.ops, f"{variant.name} recorded no ops")
    require(run.kernels or job.workload.device != "cuda", f"{variant.name} recorded no kernels")
    return Window(run.step_ms(), run.kernels / len(run.steps))


def traced_window(
    systrace: Systrace, job: Job, seconds: float, trace: Path, options: Sequence[str] = ()
) -> Window:
    """The job trains all through the attach and the detach, but only the window is timed."""
    with job.training() as run:
        capture = systrace.attach(job.pid, seconds, trace, options)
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
