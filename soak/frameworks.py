"""Cycles on TensorFlow and JAX, whose TraceMe has buffers without a limit and only one owner."""

import random
import signal
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from bench import frameworks
from jobs.failure import Failure, require
from jobs.job import Job
from jobs.process import wait_until
from soak import residue
from soak.linkage import Linkage
from soak.tracer import Tracer, attach

JOBS = ["keras-tensorflow", "jax"]
OPTIONS = [(), (), ("--level", "full"), ("--level", "minimal"), ("--stacks", "--keep", "1m")]


@dataclass
class Cycle:
    job: Job
    tracer: Tracer
    chance: random.Random

    def pause(self) -> None:
        """Until any moment from a capture's start to well into it."""
        time.sleep(self.chance.uniform(0, 1.2))

    def finish(self) -> None:
        wait_until(self.tracer.has_begun, "systrace records")
        self.job.ask("results")
        self.tracer.send(signal.SIGINT)
        self.tracer.end(0)
        require(self.tracer.value("SELECT count(*) FROM steps") > 0, "the trace has no steps")


def plain(cycle: Cycle) -> None:
    cycle.finish()
    require(not cycle.tracer.value("SELECT count(*) FROM losses"), "there are losses")
    require("warning" not in str(cycle.tracer.process.stderr), "a warning")


def kill(cycle: Cycle) -> None:
    cycle.pause()
    cycle.tracer.send(signal.SIGKILL)
    cycle.tracer.end(-signal.SIGKILL)


def stop(cycle: Cycle) -> None:
    cycle.pause()
    cycle.tracer.send(signal.SIGSTOP)
    cycle.job.ask("results")
    cycle.tracer.send(signal.SIGCONT)
    cycle.finish()


def own_profiler(cycle: Cycle) -> None:
    """It finds TraceMe free at any moment, so also after whatever the last cycle did."""
    cycle.pause()
    cycle.job.ask("start_profiler")
    cycle.job.ask("steps", 3)
    names = cycle.job.ask("stop_profiler")
    has_calls = any(it.startswith(("PjitFunction", "FunctionRun")) for it in names)
    require(has_calls, "the job's own profiler has seen nothing")
    cycle.finish()


KINDS: list[Callable[[Cycle], None]] = [plain, kill, stop, own_profiler]


def soak(name: str, cycles: int | None, seed: int) -> tuple[Counter[str], bool]:
    notes: Counter[str] = Counter()
    chance, where = random.Random(f"{seed} {name}"), "at its start"
    plan = KINDS if cycles is None else chance.choices(KINDS, k=cycles)
    try:
        with frameworks.start(name) as job:
            [untraced] = job.ask("results")
            job.ask("set", "pause", 0.002)
            for number, kind in enumerate(plan):
                where = f"in cycle {number}, {kind.__name__}"
                with TemporaryDirectory(prefix="systrace-soak-") as folder:
                    with attach(job.pid, Path(folder, "trace"), chance.choice(OPTIONS)) as tracer:
                        kind(Cycle(job, tracer, chance))
                results = job.ask("results")
                require(set(results) == {untraced}, f"results differ: {results}")
                notes[kind.__name__] += 1
            where = "at its end"
            wait_until(lambda: not residue.has_sidecar(job.pid), "the sidecar has left")
            require(not Linkage(job.pid).switched(), "slots still lead to the sidecar")
            print(f"{name}: {results[untraced]} identical runs", flush=True)
    except Failure as failure:
        print(f"{name} FAILED {where}: {failure}\n{failure.stderr}", flush=True)
        return notes, False
    return notes, True
