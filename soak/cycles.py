"""The kinds of cycle. Each attaches, lets its fault happen, and raises if the result is wrong."""

import random
import shutil
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from bench.failure import require
from soak import residue
from soak.job import Job
from soak.tracer import Tracer, attach, wait_until

OPTIONS = [
    [],
    ["--level", "minimal"],
    ["--ops", "observer"],
    ["--level", "full", "--shapes", "--memory"],
    ["--stacks"],
]
# More than the probes' ring holds.
FLOOD = 300_000
# A stopped tracer wakes itself after 50 ms. The rest is for a busy machine.
LET_GO_SECONDS = 5


@dataclass
class Cycle:
    job: Job
    chance: random.Random
    folder: Path  # Empty.
    reference: str
    notes: Counter[str] = field(default_factory=Counter)

    def attach(
        self, name: str = "trace", pid: int = 0, options: list[str] | None = None
    ) -> AbstractContextManager[Tracer]:
        if options is None:
            duration = f"{self.chance.randrange(20, 300)}ms"
            options = [*self.chance.choice(OPTIONS), "--duration", duration]
        log = self.folder / f"{Path(name).name}.log"
        return attach(pid or self.job.pid, self.folder / name, log, options)

    def pause(self, longest: float = 1.2) -> None:
        """By default, until any moment from a capture's start to its end."""
        time.sleep(self.chance.uniform(0, longest))

    def check(self, results: dict[str, int]) -> None:
        require(set(results) == {self.reference}, f"results differ from untraced ones: {results}")

    def check_job(self, pid: int = 0) -> None:
        def goes_on() -> bool:
            return not residue.is_stopped(pid or self.job.pid)

        wait_until(goes_on, "no thread of the job is stopped", LET_GO_SECONDS)
        if not pid:
            self.check(self.job.ask("results"))


def plain(cycle: Cycle) -> None:
    """Whatever the last cycle did, this one has every source, and loses nothing."""
    options = [*cycle.chance.choice(OPTIONS)]
    with cycle.attach(options=options) as tracer:
        wait_until(tracer.has_begun, "systrace records")
        cycle.check_job()
        tracer.process.send_signal(signal.SIGINT)
        tracer.end(0)
        require("warning" not in tracer.said().replace("warning: no GPU counters", ""), "a warning")
        require(tracer.value("SELECT count(*) FROM kernels") >= 8, "kernels are missing")
        require(not tracer.value("SELECT count(*) FROM losses"), "there are losses")


def kill(cycle: Cycle) -> None:
    with cycle.attach(options=cycle.chance.choice(OPTIONS)) as tracer:
        # Sometimes after its first parts have been written.
        cycle.pause(cycle.chance.choice([1.2, 1.2, 5]))
        tracer.process.kill()
        tracer.end(-signal.SIGKILL)
        cycle.notes["kills while recording"] += tracer.has_recorded()


def kill_injecting(cycle: Cycle) -> None:
    with cycle.attach() as tracer:
        is_held = tracer.signal_when_injecting(cycle.job.pid, signal.SIGKILL)
        cycle.notes["kills while a thread was held"] += is_held
        tracer.end(0, -signal.SIGKILL)


def stop(cycle: Cycle) -> None:
    with cycle.attach() as tracer:
        cycle.pause()
        tracer.process.send_signal(signal.SIGSTOP)
        go_on_while_stopped(cycle, tracer)


def stop_injecting(cycle: Cycle) -> None:
    with cycle.attach() as tracer:
        is_held = tracer.signal_when_injecting(cycle.job.pid, signal.SIGSTOP)
        cycle.notes["stops while a thread was held"] += is_held
        go_on_while_stopped(cycle, tracer)


def go_on_while_stopped(cycle: Cycle, tracer: Tracer) -> None:
    cycle.pause(0.2)
    cycle.check_job()
    tracer.process.send_signal(cycle.chance.choice([signal.SIGCONT] * 3 + [signal.SIGKILL]))
    tracer.end(0, -signal.SIGKILL)


def two_tracers(cycle: Cycle) -> None:
    with cycle.attach("first") as first:
        cycle.pause(cycle.chance.choice([0, 0.5]))
        with cycle.attach("second") as second:
            second.end(0)
        first.end(0)


def full_disk(cycle: Cycle) -> None:
    disk = cycle.folder / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "soak", disk], check=True)
    try:
        with cycle.attach("disk/trace", options=[]) as tracer:
            wait_until(tracer.has_begun, "systrace records")
            cycle.pause(0.3)
            with suppress(OSError), open("/dev/zero", "rb") as zeros:
                with (disk / "filler").open("wb") as filler:
                    shutil.copyfileobj(zeros, filler)
            tracer.process.send_signal(signal.SIGINT)
            tracer.end(1)
            require("free some space" in tracer.said(), "the full disk is not explained")
    finally:
        subprocess.run(["umount", disk], check=True)


def full_ring(cycle: Cycle) -> None:
    """For a job that does nothing else, so that all it has produced is known."""
    with cycle.attach(options=[]) as tracer:
        wait_until(tracer.has_begun, "systrace records")
        tracer.process.send_signal(signal.SIGSTOP)
        cycle.job.ask("flood", FLOOD)
        tracer.process.send_signal(signal.SIGCONT)
        tracer.process.send_signal(signal.SIGINT)
        tracer.end(0)
        recorded = tracer.value("SELECT count(*) FROM ops WHERE name = 'aten::sin_'")
        lost = tracer.value("SELECT sum(count) FROM losses WHERE reason = 'ring full'")
        require(lost and recorded + lost == FLOOD, f"{recorded} + {lost} lost is not {FLOOD}")


def death(cycle: Cycle) -> None:
    """The job ends at any moment of the capture, as it would have without one."""
    ending = cycle.chance.choice(["exit", "_exit", "kill"])
    pid = cycle.job.ask("fork", cycle.chance.uniform(0, 1.2), ending)
    fault = cycle.chance.choice([None, None, signal.SIGKILL, signal.SIGSTOP])
    with cycle.attach(pid=pid, options=cycle.chance.choice(OPTIONS)) as tracer:
        if fault:
            cycle.pause()
            tracer.process.send_signal(fault)
        cycle.check(cycle.job.listen())
        status = cycle.job.listen()
        require(
            status == (-signal.SIGKILL if ending == "kill" else 0), f"the job ended with {status}"
        )
        tracer.process.send_signal(signal.SIGCONT)
        tracer.end(0, 1, *([-fault] if fault == signal.SIGKILL else []))
        cycle.notes["deaths while recording"] += tracer.has_recorded() and not fault
        is_explained = tracer.process.returncode != 1 or not tracer.trace.exists()
        require(is_explained, "the job's end made a capture fail")


# A long soak that never met these moments has not tested them.
AIMS: dict[Callable[[Cycle], None], str] = {
    kill: "kills while recording",
    kill_injecting: "kills while a thread was held",
    stop_injecting: "stops while a thread was held",
    death: "deaths while recording",
}
Kind = Callable[[Cycle], None]
ANY_JOB: list[Kind] = [plain, kill, kill_injecting, stop_injecting, two_tracers, stop, full_disk]
# Every plan starts with the first.
BY_JOB: dict[str, list[Kind]] = {
    "busy": ANY_JOB,
    "idle": [*ANY_JOB, full_ring],
    "allocating": ANY_JOB,
    "forking": ANY_JOB,
    "exiting": [death] * 5,
}
