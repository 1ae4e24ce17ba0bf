"""Captures for a set time, and watches what systrace itself costs."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.job import Job
from bench.plan import Workload
from jobs.failure import require
from jobs.job import Ended
from jobs.process import Process
from jobs.systrace import RECORDING, CommandLine, Refusal

ERROR = "systrace: error:"


@dataclass
class Usage:
    pid: int
    opened_ns: int
    seconds_to_open: float
    cpu_share: float = 0  # Of one core, while the window was open.
    peak_rss_mb: float = 0  # From start to exit, so with the summary and mapped files.
    stderr: str = ""


class Systrace(CommandLine):
    def attach(self, pid: int, seconds: float, trace: Path, options: Sequence[str] = ()) -> Usage:
        with self.attached(pid, trace, options) as usage:
            time.sleep(seconds)
        return usage

    def attach_and_kill(self, pid: int, seconds: float, trace: Path) -> None:
        with self.start(pid, trace) as capture:
            capture.wait_until_recording()
            time.sleep(seconds)

    @contextmanager
    def attached(
        self, pid: int, trace: Path, options: Sequence[str] = (), baseline: bool = False
    ) -> Iterator[Usage]:
        """Records for the length of the block, and then fills in the `Usage`."""
        began = time.perf_counter()
        with self.start(pid, trace, options, baseline) as capture:
            capture.wait_until_recording()
            opened, cpu = time.perf_counter(), cpu_seconds(capture.pid)
            usage = Usage(capture.pid, time.time_ns(), opened - began)
            yield usage
            usage.cpu_share = (cpu_seconds(capture.pid) - cpu) / (time.perf_counter() - opened)
            capture.press_ctrl_c()
            usage.peak_rss_mb = reap(capture)
            capture.finish()
            usage.stderr = str(capture.stderr)

    def launch(self, workload: Workload, seconds: float, trace: Path) -> str:
        """Traces a job from start to exit, and returns the standard error of both."""
        with Job(workload, [self.binary, "-o", trace, "--"]) as job:
            said = job.process.stderr
            try:
                job.wait_until_warm()
            except Ended as ended:
                if ERROR in str(said):
                    raise Refusal("systrace did not run the job") from ended
                raise
            while RECORDING not in str(said):
                job.train(seconds)
            job.train(seconds)
            job.finish()
            return str(said)


def reap(process: Process) -> float:
    """Returns its peak resident megabytes, which `Popen` would discard."""
    process.stderr.finish()
    require(process.stderr.has_ended, "systrace does not end")
    _, status, usage = os.wait4(process.pid, 0)
    process.popen.returncode = os.waitstatus_to_exitcode(status)
    return usage.ru_maxrss * 1024 / 1e6


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user, system = fields[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
