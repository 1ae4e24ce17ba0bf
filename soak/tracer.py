"""One run of systrace, which the soak may stop or kill."""

import json
import os
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from jobs.failure import require
from jobs.job import Job
from jobs.systrace import Capture, CommandLine
from soak import job, residue

SYSTRACE = CommandLine(Path(os.environ.get("SYSTRACE", "systrace")))
EVERY_ROW = "SELECT (SELECT count(name) FROM ops) AS ops, (SELECT count(name) FROM kernels) AS k"


class Tracer:
    """Under launch `process` is the job's keeper, and `pid` its child that traces."""

    def __init__(self, process: Capture, pid: int, trace: Path) -> None:
        self.process, self.trace = process, trace
        self._handle = os.pidfd_open(pid)

    def close(self) -> None:
        os.close(self._handle)

    def send(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._handle, number)

    def said(self) -> str:
        return f"{self.process.stderr}{self.process.summary}"

    def has_recorded(self) -> bool:
        return self.process.has_recorded()

    def has_begun(self) -> bool:
        return self.has_recorded() or not self.process.is_running()

    def signal_when_injecting(self, pid: int, number: signal.Signals) -> bool:
        """Returns whether it was seen to hold a thread. Otherwise the signal comes afterwards."""
        with ExitStack() as stack:
            files = []
            for path in Path(f"/proc/{pid}/task").glob("*/status"):
                with suppress(OSError):
                    files.append(stack.enter_context(open(path, "rb")).fileno())
            # The hold lasts about a millisecond, and other processes want the cores.
            with suppress(PermissionError):
                os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
            while not (is_held := any(map(is_traced, files))) and not self.has_begun():
                time.sleep(0.0001)
            self.send(number)
        return is_held

    def end(self, *statuses: int) -> None:
        """Requires one of these, and a trace that opens and is complete only after success."""
        status = self.process.wait()
        require(status in statuses and "panicked" not in self.said(), f"status {status}")
        if not (self.trace / "manifest.json").exists():
            return require(status != 0 and not self.has_recorded(), "there is no trace")
        SYSTRACE.sql(self.trace, EVERY_ROW)
        # A kill may come after the last write, and a full disk may fail only the summary.
        if self.is_complete():
            require(self.value("SELECT max(end_ns) FROM processes"), "a cut trace is complete")
        else:
            require(status != 0, "the trace is incomplete")

    def is_complete(self) -> bool:
        manifest = self.trace / "manifest.json"
        return manifest.exists() and bool(json.loads(manifest.read_text())["complete"])

    def tiers(self) -> set[str]:
        query = "SELECT tier FROM sources WHERE source = 'ops' AND start_ns IS NOT NULL"
        return {row["tier"] for row in SYSTRACE.sql(self.trace, query)}

    def value(self, query: str) -> int:
        [row] = SYSTRACE.sql(self.trace, query)
        return int(next(iter(row.values()), None) or 0)


def is_traced(status: int) -> bool:
    try:
        return b"TracerPid:\t0\n" not in os.pread(status, 512, 0)
    except OSError:
        return False


@contextmanager
def attach(pid: int, trace: Path, options: Sequence[str]) -> Iterator[Tracer]:
    with (
        SYSTRACE.start(pid, trace, options) as capture,
        closing(Tracer(capture, capture.pid, trace)) as tracer,
    ):
        yield tracer


@contextmanager
def launch(kind: str, trace: Path, options: Sequence[str]) -> Iterator[tuple[Job, Tracer]]:
    """Yields as soon as the job's interpreter runs."""
    command = [SYSTRACE.binary, "--baseline", 0, "-o", trace, *options, "--", *job.command(kind)]
    with Capture(command) as capture:
        launched = Job(capture)
        parent = int(residue.thread_fields(launched.pid, "PPid")[0])
        with closing(Tracer(capture, parent, trace)) as tracer:
            yield launched, tracer
