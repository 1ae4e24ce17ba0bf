"""Runs the systrace binary as a user does."""

import json
import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jobs.commands import ANSWER
from jobs.failure import Failure, require
from jobs.process import PATIENCE_S, Process

RECORDING = "systrace: recording"


class Refusal(Failure):
    """systrace exited by itself without recording."""


class Capture(Process):
    def has_recorded(self) -> bool:
        return RECORDING in str(self.stderr)

    def wait_until_recording(self) -> None:
        if self.stderr.wait_for(RECORDING) is None:
            require(self.stderr.has_ended, "systrace does not begin to record")
            status = self.wait()
            kind = Failure if status < 0 else Refusal
            raise kind(f"systrace ended with status {status} before it recorded")

    def finish(self) -> None:
        status = self.wait()
        require(status == 0, f"systrace ended with status {status}")

    @property
    def summary(self) -> str:
        lines = str(self.stdout).splitlines(keepends=True)
        return "".join(line for line in lines if not line.startswith(ANSWER))

    def summary_says(self, text: str) -> bool:
        """Whether `text` is in the summary, however its lines are wrapped."""
        return text in " ".join(self.summary.split())


@dataclass(frozen=True)
class CommandLine:
    binary: Path

    def run(self, *arguments: object, **options: Any) -> "subprocess.CompletedProcess[str]":
        """`options` are those of `subprocess.run`."""
        return subprocess.run(
            [str(self.binary), *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
            **{"env": off_the_simulator(), **options},
        )

    def sql(self, trace: Path, query: str) -> list[dict[str, Any]]:
        done = self.run("sql", trace, query, "--format", "json", errors="replace")
        require(done.returncode == 0, f"systrace could not answer `{query}`", done.stderr)
        rows: list[dict[str, Any]] = json.loads(done.stdout)
        return rows

    def start(
        self, pid: int, trace: Path, options: Sequence[object] = (), baseline: bool = False
    ) -> Capture:
        """Attaches. A baseline needs a busy job and takes time, so it has to be asked for."""
        options = options if baseline else [*options, "--baseline", 0]
        return Capture([self.binary, "--pid", pid, *options, "-o", trace], off_the_simulator())


def off_the_simulator() -> dict[str, str]:
    """The simulated GPU's loader is for the job, and must not weigh on the tracer's figures."""
    return {name: value for name, value in os.environ.items() if name != "LD_AUDIT"}
