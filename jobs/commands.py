"""The job's side of job.py: a JSON list a line on stdin, and `job: JSON` answers on stdout.

The prefix tells answers from what a systrace that launched the job prints. Jobs on Python 3.9
import this too.
"""

import json
import os
import select
from typing import Any

ANSWER = "job: "


def announce() -> None:
    """The first answer, since the process that was started may be a wrapper around the job."""
    answer(os.getpid())


def answer(value: object) -> None:
    with open(1, "w", closefd=False) as output:
        output.write(f"{ANSWER}{json.dumps(value)}\n")


def is_waiting(seconds: float = 0) -> bool:
    """Whether a command, or the end of the input, comes within that time."""
    return bool(select.select([0], [], [], seconds)[0])


def receive() -> list[Any]:
    """The next command. It is empty once the input has closed."""
    # Unbuffered, so that a line is never waiting where `is_waiting` cannot see it.
    with open(0, "rb", buffering=0, closefd=False) as commands:
        command: list[Any] = json.loads(commands.readline() or "[]")
    return command
