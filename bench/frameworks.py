"""Starts framework_job.py, and measures what systrace adds to it beside its own profiler."""

import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.bootstrap import median_of
from bench.systrace import Systrace
from jobs.failure import require
from jobs.job import Job
from jobs.process import Process
from jobs.systrace import off_the_simulator

FOLDER = Path(__file__).resolve().parent.parent
# On the CPU, and with no look for a cloud's metadata.
SETTINGS = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
    "TF_CPP_MIN_LOG_LEVEL": "2",
}
HEADINGS = ["Workload", "Step", "systrace adds", "Its own profiler adds", "No more than that"]
WORKLOADS = ["keras-tensorflow", "keras-jax", "jax"]
ROUNDS, WINDOW_SECONDS = 9, 1.0
# So narrow that a step is all dispatch, where a tracer weighs most.
WIDTH = "32"


def python(variable: str = "SYSTRACE_TEST_XLA") -> str:
    require(variable in os.environ, f"{variable} does not name a Python; `cargo xtask` sets it")
    return os.environ[variable]


@contextmanager
def start(
    workload: str,
    interpreter: Sequence[object] = (),
    settings: Mapping[str, str] | None = None,
    kind: type[Process] = Process,
) -> Iterator[Job]:
    """Yields once it has trained for an epoch. `interpreter` may start with a launcher."""
    command = [*(interpreter or [python()]), "-m", "bench.framework_job", workload]
    with TemporaryDirectory() as home:
        env = {**off_the_simulator(), **SETTINGS, "KERAS_HOME": home, **(settings or {})}
        with kind(command, env, FOLDER) as process:
            job = Job(process)
            job.listen()
            yield job


def step_ms(job: Job) -> float:
    """The mean over a window of free training."""
    from_ns = time.time_ns()
    time.sleep(WINDOW_SECONDS)
    starts: list[int] = job.ask("starts", from_ns, time.time_ns())
    require(len(starts) > 1, "no whole step fell inside the window")
    return (starts[-1] - starts[0]) / (len(starts) - 1) / 1e6


def measure(systrace: Systrace, workload: str, rounds: int) -> list[str]:
    """Each window lies between two untraced ones. Neither tool's start or stop is timed."""
    with start(workload, settings={"WIDTH": WIDTH}) as job:
        job.ask("set", "pause", 0)
        untraced, ours, theirs = [step_ms(job)], [], []

        def added(traced_ms: float) -> float:
            untraced.append(step_ms(job))
            return 2 * traced_ms / (untraced[-2] + untraced[-1]) - 1

        for number in range(rounds):
            with TemporaryDirectory() as folder:
                with systrace.attached(job.pid, trace := Path(folder, "trace")):
                    traced_ms = step_ms(job)
                [found] = systrace.sql(trace, "SELECT count(*) AS steps FROM steps WHERE probed")
                require(found["steps"] > 0, "the trace has no steps with operators")
                require(not systrace.sql(trace, "SELECT * FROM losses"), "the trace has losses")
            ours.append(added(traced_ms))
            job.ask("start_profiler")
            traced_ms = step_ms(job)
            job.ask("stop_profiler")
            theirs.append(added(traced_ms))
            shares = f"systrace {ours[-1]:+.1%}, its profiler {theirs[-1]:+.1%}"
            print(f"{workload}, round {number + 1} of {rounds}: {shares}", file=sys.stderr)
    excess = median_of([a - b for a, b in zip(ours, theirs, strict=True)])
    verdict = "met" if excess.high <= 0 else "missed" if excess.low > 0 else "within noise"
    shown = [f"{median_of(it):+.1%}" for it in (ours, theirs)]
    return [workload, f"{median_of(untraced).value:.2f} ms", *shown, verdict]
