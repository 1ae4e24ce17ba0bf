"""Starts worker.py."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from jobs.job import Job
from jobs.process import Process

# It gives its pid first, so that a fault can come while it imports PyTorch.
PROGRAM = """\
import sys
from jobs import commands
commands.announce()
from soak import worker
worker.main(sys.argv[1])
"""


def command(kind: str) -> list[str]:
    return [sys.executable, "-c", PROGRAM, kind]


@contextmanager
def start(kind: str) -> Iterator[Job]:
    with Process(command(kind)) as process:
        yield Job(process)
