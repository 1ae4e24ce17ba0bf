"""The kinds of cycle in which systrace starts the job, which must then end as it chose to."""

import itertools
import random
import signal
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from jobs.failure import require
from jobs.process import wait_until
from soak import cycles, residue
from soak.cycles import ENDINGS, FLOODS, OPTIONS, Cycle, Untraced
from soak.tracer import Tracer, launch

JOBS = ("busy", "idle", "allocating", "forking")
# Not one of systrace's own.
STATUS = 7
# About as long as a job takes to import PyTorch.
START_SECONDS = 3


@dataclass
class Launch:
    chance: random.Random
    folder: Path  # Empty.
    untraced: Untraced
    notes: Counter[str]

    @contextmanager
    def start(
        self, options: Sequence[str], name: str = "trace", jobs: Sequence[str] = JOBS
    ) -> Iterator[tuple[Cycle, Tracer]]:
        with launch(self.chance.choice(jobs), self.folder / name, options) as (job, tracer):
            yield Cycle(job, self.chance, self.folder, self.untraced, self.notes), tracer


def end(cycle: Cycle, tracer: Tracer, endings: Sequence[str] = ENDINGS) -> None:
    ending = cycle.chance.choice(endings)
    cycle.job.tell("end", ending, STATUS)
    tracer.end(128 + signal.SIGKILL if ending == "kill" else STATUS)


def run_on_and_end(cycle: Cycle, tracer: Tracer) -> None:
    """For a job whose capture is over."""
    cycle.check_job()
    cycle.check_linkage()
    wait_until(lambda: not residue.probed_pages(cycle.job.pid), "the job's code has no probes")
    cycle.check_job()
    end(cycle, tracer)


def pause_in_start_or_capture(cycle: Cycle, tracer: Tracer) -> None:
    if cycle.chance.random() < 0.5:
        cycle.pause(START_SECONDS)
    else:
        cycle.check_job()
        wait_until(tracer.has_begun, "systrace records")
        cycle.pause()


def launch_plain(setting: Launch) -> None:
    """The job ends in mid-capture."""
    options = setting.chance.choice(OPTIONS)
    with setting.start(options) as (cycle, tracer):
        cycle.check_job()
        cycles.work_while_recorded(cycle, tracer, options)
        # The other endings lose what CUPTI holds.
        end(cycle, tracer, ["exit"])
        cycles.check_whole(tracer, options)


def launch_kill(setting: Launch) -> None:
    with setting.start(setting.chance.choice(OPTIONS)) as (cycle, tracer):
        pause_in_start_or_capture(cycle, tracer)
        tracer.send(signal.SIGKILL)
        cycle.notes["kills while recording a launch"] += tracer.has_recorded()
        run_on_and_end(cycle, tracer)


def launch_stop(setting: Launch) -> None:
    with setting.start(setting.chance.choice(OPTIONS)) as (cycle, tracer):
        pause_in_start_or_capture(cycle, tracer)
        tracer.send(signal.SIGSTOP)
        cycle.check_job()
        if cycle.chance.random() < 0.25:
            tracer.send(signal.SIGKILL)
            return run_on_and_end(cycle, tracer)
        tracer.send(signal.SIGCONT)
        wait_until(tracer.has_begun, "systrace records")
        cycle.check_job()
        end(cycle, tracer)
        require(tracer.is_complete(), "the trace is incomplete")


def launch_two_tracers(setting: Launch) -> None:
    with setting.start(setting.chance.choice(OPTIONS)) as (cycle, first):
        cycle.check_job()
        wait_until(first.has_begun, "systrace records")
        with cycle.attach("second") as second:
            cycle.pause()
            first.send(signal.SIGINT)
            second.end(0)
        wait_until(first.is_complete, "the first trace is complete")
        run_on_and_end(cycle, first)


def launch_full_disk(setting: Launch) -> None:
    with (
        cycles.small_disk(setting.folder) as disk,
        setting.start([], "disk/trace") as (cycle, tracer),
    ):
        cycle.check_job()
        cycles.fill_and_detach(cycle, tracer, disk)
        run_on_and_end(cycle, tracer)


def launch_full_ring(setting: Launch) -> None:
    with setting.start([], jobs=["idle"]) as (cycle, tracer):
        cycle.check_job()
        cycles.work_while_recorded(cycle, tracer, ())
        cycles.flood_and_detach(cycle, tracer, FLOODS[()])
        wait_until(tracer.is_complete, "the trace is complete")
        run_on_and_end(cycle, tracer)
        cycles.check_flood(tracer, FLOODS[()])


def plan(count: int | None) -> list[Callable[[Launch], None]]:
    """In turn, since there are too few for chance to cover them. None gives the short plan."""
    usual = [launch_plain, launch_kill, launch_stop]
    rare = [launch_two_tracers, launch_kill, launch_full_disk, launch_stop, launch_full_ring]
    return list(itertools.islice(itertools.cycle([*usual, *rare]), count or len(usual)))
