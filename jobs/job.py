"""Steers a job that takes its commands through commands.py."""

import json
from functools import cached_property
from typing import Any

from jobs.commands import ANSWER
from jobs.failure import Failure, require
from jobs.process import Process


class Ended(Failure):
    """The job, or its launcher, exited or was killed."""


class Job:
    """Talks through `process`, which is the job itself or whatever started it."""

    def __init__(self, process: Process) -> None:
        self.process = process
        # The first one is the pid.
        self._answers = 1

    @cached_property
    def pid(self) -> int:
        """Waits until the job runs."""
        return int(self._answer(0))

    def tell(self, *command: object) -> None:
        if not self.process.is_running():
            raise self._ended()
        try:
            self.process.send(json.dumps(command))
        except BrokenPipeError:
            raise self._ended() from None

    def listen(self) -> Any:
        self._answers += 1
        return self._answer(self._answers - 1)

    def ask(self, *command: object) -> Any:
        self.tell(*command)
        return self.listen()

    def _answer(self, index: int) -> Any:
        line = self.process.stdout.wait_for(ANSWER, index)
        if line is None:
            require(self.process.stdout.has_ended, "the job hangs")
            raise self._ended()
        return json.loads(line)

    def _ended(self) -> Ended:
        return Ended(f"the job ended with status {self.process.wait()}")
