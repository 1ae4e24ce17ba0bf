"""A child process whose output can be waited for."""

import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, TypeVar

from jobs.failure import Failure, require

# Bounds every wait so that a hang fails with the output so far. Nothing is measured against it.
PATIENCE_S = 300

AnyProcess = TypeVar("AnyProcess", bound="Process")


def wait_until(condition: Callable[[], object], what: str, seconds: float | None = None) -> None:
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        require(waited < (seconds or PATIENCE_S), f"gave up waiting until {what}")
        # Ever more rarely, since a condition may run a query.
        time.sleep(min(0.005 + waited / 8, 0.25))


class Lines:
    """Everything that a pipe has carried, drained on a thread so that the writer never blocks."""

    def __init__(self, pipe: IO[str]) -> None:
        self.has_ended = False
        self._lines: list[str] = []
        self._by_prefix: dict[str, list[str]] = {}
        self._changed = threading.Condition()
        self._reader = threading.Thread(target=self._drain, args=[pipe], daemon=True)
        self._reader.start()

    def _drain(self, pipe: IO[str]) -> None:
        with pipe:
            for line in pipe:
                with self._changed:
                    self._lines.append(line)
                    for prefix, matches in self._by_prefix.items():
                        if line.startswith(prefix):
                            matches.append(line)
                    self._changed.notify_all()
        with self._changed:
            self.has_ended = True
            self._changed.notify_all()

    def wait_for(self, prefix: str, index: int = 0) -> str | None:
        """The rest of the line at `index` among those with `prefix`; None if it never comes."""
        with self._changed:
            if prefix not in self._by_prefix:
                self._by_prefix[prefix] = [it for it in self._lines if it.startswith(prefix)]
            matches = self._by_prefix[prefix]
            self._changed.wait_for(lambda: len(matches) > index or self.has_ended, PATIENCE_S)
            return matches[index].removeprefix(prefix) if len(matches) > index else None

    def finish(self) -> None:
        self._reader.join(PATIENCE_S)

    def __str__(self) -> str:
        return "".join(self._lines)


class Process:
    """Runs in a process group of its own, which ends with the `with` block."""

    def __init__(
        self,
        command: Iterable[object],
        env: Mapping[str, str] | None = None,
        folder: Path | None = None,
    ) -> None:
        self.command = [str(word) for word in command]
        self.popen = subprocess.Popen(
            self.command,
            env=env,
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="backslashreplace",
            start_new_session=True,
        )
        assert self.popen.stdin and self.popen.stdout and self.popen.stderr
        self.pid = self.popen.pid
        self.stdin = self.popen.stdin
        self.stdout = Lines(self.popen.stdout)
        self.stderr = Lines(self.popen.stderr)

    def send(self, line: str) -> None:
        print(line, file=self.stdin, flush=True)

    def press_ctrl_c(self) -> None:
        """Signals the whole group, as a terminal does."""
        os.killpg(self.pid, signal.SIGINT)

    def is_running(self) -> bool:
        return self.popen.poll() is None

    def wait(self) -> int:
        """Returns the status, once all of the output has been read."""
        try:
            status = self.popen.wait(PATIENCE_S)
        except subprocess.TimeoutExpired:
            raise Failure(f"gave up waiting until {self.command} ends") from None
        self.stdout.finish()
        self.stderr.finish()
        return status

    def __str__(self) -> str:
        return f"{self.command} (status {self.popen.poll()}) wrote:\n{self.stderr}"

    def __enter__(self: AnyProcess) -> AnyProcess:
        return self

    def __exit__(self, _kind: object = None, error: object = None, _trace: object = None) -> None:
        if self.is_running():
            os.killpg(self.pid, signal.SIGKILL)
        # This also ends a launched job that has outlived systrace.
        with suppress(BrokenPipeError):
            self.stdin.close()
        self.wait()
        if isinstance(error, Failure) and str(self.stderr):
            error.stderr += f"\n{self}"
        # pytest shows this beside a failure.
        logging.getLogger(__name__).info("%s", self)
