"""The kinds of cycle. Each attaches, lets its fault happen, and raises if the result is wrong."""

import random
import shutil
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from jobs.failure import Failure, require
from jobs.job import Job
from jobs.process import wait_until
from soak import debuggers, residue
from soak.linkage import Linkage, Protections
from soak.tracer import Tracer, attach

MINIMAL = ("--level", "minimal")
# The tier that each set of options records operators through.
TIERS: dict[tuple[str, ...], str | None] = {
    (): "stubs",
    ("--level", "full"): "stubs",
    ("--stacks", "--keep", "1m"): "stubs",
    MINIMAL: None,
    ("--ops", "ebpf"): "uprobes",
    ("--ops", "observer"): "observer",
    ("--level", "full", "--shapes", "--memory"): "observer",
}
OPTIONS = [(), *TIERS]
# More operators than each tier's ring holds. The sidecar's has 32 MB, at 16 bytes an operator.
FLOODS: dict[tuple[str, ...], int] = {(): 2_200_000, ("--ops", "ebpf"): 300_000}
ENDINGS = ["exit", "_exit", "kill"]
# A stopped tracer wakes itself after 50 ms. The rest is for a busy machine.
LET_GO_SECONDS = 5


@dataclass(frozen=True)
class Untraced:
    """What a job that systrace never touched has."""

    result: str
    protections: Protections


@dataclass
class Cycle:
    job: Job
    chance: random.Random
    folder: Path  # Empty.
    untraced: Untraced
    notes: Counter[str] = field(default_factory=Counter)

    def attach(
        self, name: str = "trace", pid: int = 0, options: Sequence[str] | None = None
    ) -> AbstractContextManager[Tracer]:
        if options is None:
            duration = f"{self.chance.randrange(20, 300)}ms"
            options = [*self.chance.choice(OPTIONS), "--duration", duration]
        return attach(pid or self.job.pid, self.folder / name, options)

    def pause(self, longest: float = 1.2) -> None:
        """By default, until any moment from a capture's start to its end."""
        time.sleep(self.chance.uniform(0, longest))

    def check(self, results: dict[str, int]) -> None:
        is_same = set(results) == {self.untraced.result}
        require(is_same, f"results differ from untraced ones: {results}")

    def check_job(self, pid: int = 0) -> None:
        def goes_on() -> bool:
            return not residue.is_stopped(pid or self.job.pid)

        wait_until(goes_on, "no thread of the job is stopped", LET_GO_SECONDS)
        if not pid:
            self.check(self.job.ask("results"))

    def check_linkage(self) -> None:
        """A killed tracer's sidecar takes a moment to notice."""

        def changes() -> list[object]:
            now, before = Linkage(self.job.pid), self.untraced.protections
            pages = now.protections()
            names = sorted(it for it in {*pages, *before} if pages.get(it) != before.get(it))
            return [*now.switched(), *((it, before.get(it), pages.get(it)) for it in names)]

        def is_restored() -> bool:
            # This one stays until the job's next CUDA call, which an idle job has to be asked for.
            if any(
                it.symbol.startswith("cuptiSubscribe") for it in Linkage(self.job.pid).switched()
            ):
                self.check_job()
            return not changes()

        try:
            wait_until(is_restored, "slots and pages are as they were")
        except Failure as failure:
            raise Failure(f"{failure}: {changes()[:5]}") from None


def plain(cycle: Cycle) -> None:
    """Whatever the last cycle did, this one has every source, and loses nothing."""
    options = cycle.chance.choice(OPTIONS)
    with cycle.attach(options=options) as tracer:
        work_while_recorded(cycle, tracer, options)
        tracer.send(signal.SIGINT)
        tracer.end(0)
        check_whole(tracer, options)


def work_while_recorded(cycle: Cycle, tracer: Tracer, options: tuple[str, ...]) -> None:
    wait_until(tracer.has_begun, "systrace records")
    if TIERS[options] == "stubs" or options == MINIMAL:
        # Otherwise `check_linkage` would prove nothing.
        wait_until(lambda: Linkage(cycle.job.pid).switched(), "slots point into the sidecar")
    cycle.check_job()


def check_whole(tracer: Tracer, options: tuple[str, ...]) -> None:
    require(tracer.is_complete(), "the trace is incomplete")
    require("warning" not in tracer.said().replace("warning: no GPU counters", ""), "a warning")
    require(tracer.value("SELECT count(*) FROM kernels") >= 8, "kernels are missing")
    require(not tracer.value("SELECT count(*) FROM losses"), "there are losses")
    if tier := TIERS[options]:
        require(tracer.tiers() == {tier}, f"operators did not come through {tier} alone")


def debug(cycle: Cycle) -> None:
    """Debuggers come after a capture, while its sidecar may still be leaving."""
    with cycle.attach() as tracer:
        tracer.end(0)
    debuggers.attach_gdb(cycle.job.pid)
    debuggers.attach_py_spy(cycle.job.pid)


def kill(cycle: Cycle) -> None:
    with cycle.attach(options=cycle.chance.choice(OPTIONS)) as tracer:
        # Sometimes after its first parts have been written.
        cycle.pause(cycle.chance.choice([1.2, 1.2, 5]))
        tracer.send(signal.SIGKILL)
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
        tracer.send(signal.SIGSTOP)
        go_on_while_stopped(cycle, tracer)


def stop_injecting(cycle: Cycle) -> None:
    with cycle.attach() as tracer:
        is_held = tracer.signal_when_injecting(cycle.job.pid, signal.SIGSTOP)
        cycle.notes["stops while a thread was held"] += is_held
        go_on_while_stopped(cycle, tracer)


def go_on_while_stopped(cycle: Cycle, tracer: Tracer) -> None:
    cycle.pause(0.2)
    cycle.check_job()
    tracer.send(cycle.chance.choice([signal.SIGCONT] * 3 + [signal.SIGKILL]))
    tracer.end(0, -signal.SIGKILL)


def two_tracers(cycle: Cycle) -> None:
    with cycle.attach("first") as first:
        cycle.pause(cycle.chance.choice([0, 0.5]))
        with cycle.attach("second") as second:
            second.end(0)
        first.end(0)


@contextmanager
def small_disk(folder: Path) -> Iterator[Path]:
    disk = folder / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "soak", disk], check=True)
    try:
        yield disk
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def full_disk(cycle: Cycle) -> None:
    with small_disk(cycle.folder) as disk, cycle.attach("disk/trace", options=[]) as tracer:
        fill_and_detach(cycle, tracer, disk)
        tracer.end(1)


def fill_and_detach(cycle: Cycle, tracer: Tracer, disk: Path) -> None:
    wait_until(tracer.has_begun, "systrace records")
    cycle.pause(0.3)
    with suppress(OSError), open("/dev/zero", "rb") as zeros:
        with (disk / "filler").open("wb") as filler:
            shutil.copyfileobj(zeros, filler)
    tracer.send(signal.SIGINT)
    wait_until(lambda: "free some space" in tracer.said(), "the full disk is explained")


def full_ring(cycle: Cycle) -> None:
    """For a job that does nothing else, so that all it has produced is known."""
    options = cycle.chance.choice(list(FLOODS))
    with cycle.attach(options=options) as tracer:
        flood_and_detach(cycle, tracer, FLOODS[options])
        tracer.end(0)
        check_flood(tracer, FLOODS[options])


def flood_and_detach(cycle: Cycle, tracer: Tracer, count: int) -> None:
    wait_until(tracer.has_begun, "systrace records")
    tracer.send(signal.SIGSTOP)
    cycle.job.ask("flood", count)
    tracer.send(signal.SIGCONT)
    tracer.send(signal.SIGINT)


def check_flood(tracer: Tracer, count: int) -> None:
    recorded = tracer.value("SELECT count(*) FROM ops WHERE name = 'aten::sin_'")
    lost = tracer.value("SELECT sum(count) FROM losses WHERE reason LIKE '%ring full'")
    require(lost and recorded + lost == count, f"{recorded} + {lost} lost is not {count}")


def death(cycle: Cycle) -> None:
    """The job ends at any moment of the capture, as it would have without one."""
    ending = cycle.chance.choice(ENDINGS)
    pid = cycle.job.ask("fork", cycle.chance.uniform(0, 1.2), ending)
    fault = cycle.chance.choice([None, None, signal.SIGKILL, signal.SIGSTOP])
    with cycle.attach(pid=pid, options=cycle.chance.choice(OPTIONS)) as tracer:
        if fault:
            cycle.pause()
            tracer.send(fault)
        cycle.check(cycle.job.listen())
        status = cycle.job.listen()
        require(
            status == (-signal.SIGKILL if ending == "kill" else 0), f"the job ended with {status}"
        )
        tracer.send(signal.SIGCONT)
        tracer.end(0, 1, *([-fault] if fault == signal.SIGKILL else []))
        cycle.notes["deaths while recording"] += tracer.has_recorded() and not fault
        is_explained = tracer.process.wait() != 1 or not tracer.trace.exists()
        require(is_explained, "the job's end made a capture fail")


# A long soak that never met these moments has not tested them.
AIMS: dict[Callable[[Cycle], None], str] = {
    kill: "kills while recording",
    kill_injecting: "kills while a thread was held",
    stop_injecting: "stops while a thread was held",
    death: "deaths while recording",
}
Kind = Callable[[Cycle], None]
FAULTS: list[Kind] = [kill, kill_injecting, stop_injecting, two_tracers, stop, full_disk]
ANY_JOB: list[Kind] = [plain, *FAULTS, debug]
# Every plan starts with the first.
BY_JOB: dict[str, list[Kind]] = {
    "busy": ANY_JOB,
    "idle": [*ANY_JOB, full_ring],
    "allocating": ANY_JOB,
    "forking": ANY_JOB,
    "churning": ANY_JOB,
    "exiting": [death] * 5,
}
