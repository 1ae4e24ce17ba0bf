"""Runs the binary, and turns its messages into exceptions and warnings."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Container, Sequence
from pathlib import Path
from typing import IO

PACKAGE = Path(__file__).parent


class Error(Exception):
    """systrace has refused or failed. The text is what the command line prints."""


class TraceWarning(UserWarning):
    """An answer lacks something, or may mislead."""


@functools.cache
def binary() -> str:
    """The one that was installed with this package, and otherwise the PATH's."""
    installed = importlib.metadata.distributions(name="systrace", path=[str(PACKAGE.parent)])
    files = [file for it in installed for file in it.files or [] if file.name == "systrace"]
    # `pip install --target` puts it in `bin`, and lists it elsewhere.
    folders = [PACKAGE.parent / "bin", *(Path(it.locate()).parent for it in files)]
    found = shutil.which(
        "systrace", path=os.pathsep.join([*map(str, folders), *os.get_exec_path()])
    )
    if found is None:
        raise Error("the systrace binary is missing: install the systrace wheel again")
    return os.path.abspath(found)


def flags(**options: object) -> list[str]:
    """`step_on="f"` is `--step-on=f`. True gives a bare flag, None and False nothing, and a
    sequence the flag for each of its items."""
    words = []
    for key, value in options.items():
        flag = "--" + key.replace("_", "-")
        items = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
        for it in items:
            if it is not None and it is not False:
                words.append(flag if it is True else f"{flag}={it}")
    return words


def environment(**settings: str) -> dict[str, str]:
    """Under `sudo python` the binary is to write as we do, and not as whoever ran sudo."""
    return {name: it for name, it in os.environ.items() if name != "SUDO_UID"} | settings


def run(
    arguments: Sequence[str], fine: Container[int] = (0,), stdout: int = subprocess.PIPE
) -> tuple[bytes, Messages]:
    """Any exception, Ctrl-C's too, kills the command. So its temporary files are ours to remove."""
    with tempfile.TemporaryDirectory(prefix="systrace-") as scratch:
        with tempfile.TemporaryFile() as stderr:
            done = subprocess.run(
                [binary(), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=environment(TMPDIR=scratch),
            )
            messages = Messages(stderr)
    if messages.has_failed(done.returncode, fine):
        raise messages.error(done.returncode)
    return done.stdout, messages


class Messages:
    """What a command that has ended wrote to `stderr`."""

    def __init__(self, stderr: IO[bytes]) -> None:
        stderr.seek(0)
        messages = re.split(
            "^systrace: ", stderr.read().decode(errors="replace"), flags=re.MULTILINE
        )
        self._all = [it.strip() for it in messages if it.strip()]
        self.warnings = self._of_kind("warning: ")
        self.remarks = [it for it in self._all if not it.startswith(("warning: ", "error: "))]

    def _of_kind(self, prefix: str) -> list[str]:
        return [it.removeprefix(prefix) for it in self._all if it.startswith(prefix)]

    def has_failed(self, status: int, fine: Container[int] = (0,)) -> bool:
        # A process that ignores SIGCHLD learns no status.
        return status not in fine or bool(self._of_kind("error: "))

    def error(self, status: int) -> Error:
        ending = f"signal {-status}" if status < 0 else f"status {status}"
        errors = self._of_kind("error: ")
        if not errors:
            return Error("\n".join([f"systrace ended with {ending}", *self._all]))
        # A warning often has the cause.
        return Error("\n".join([*errors, *(f"warning: {it}" for it in self.warnings)]))


def warn(messages: Sequence[str]) -> None:
    """At the user's own line, since Python shows a warning once for each line."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals["__name__"].startswith(("systrace.", "contextlib")):
        frame, level = frame.f_back, level + 1
    for message in messages:
        warnings.warn(message, TraceWarning, stacklevel=level)
