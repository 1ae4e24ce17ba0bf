"""The driver's side of fork_server.py."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from jobs import fork_server
from jobs.failure import require
from jobs.process import Process


@contextmanager
def forking_python(env: Mapping[str, str] | None = None) -> Iterator[list[str]]:
    """Yields the words that start a job in place of `python`."""
    with tempfile.TemporaryDirectory(prefix="systrace-") as folder:
        address = f"{folder}/socket"
        with Process(fork_server.server(address), env) as server:
            is_ready = server.stdout.wait_for(fork_server.READY) is not None
            require(is_ready, "the fork server does not start")
            yield fork_server.stand_in(address)
