"""The soak's side of worker.py."""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bench.failure import require

HANG_SECONDS = 60


class Job:
    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin and process.stdout
        self.pid, self._commands, self._answers = process.pid, process.stdin, process.stdout
        self._process = process

    def ask(self, *command: object) -> Any:
        require(self._process.poll() is None, f"the job died: status {self._process.poll()}")
        self._commands.write(json.dumps(command).encode() + b"\n")
        return self.listen()

    def listen(self) -> Any:
        require(select.select([self._answers], [], [], HANG_SECONDS)[0], "the job hangs")
        line = self._answers.readline()
        require(line, "the job died")
        return json.loads(line)


@contextmanager
def start(kind: str) -> Iterator[Job]:
    with subprocess.Popen(
        [sys.executable, "-m", "soak.worker", kind],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,
    ) as process:
        try:
            yield Job(process)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
