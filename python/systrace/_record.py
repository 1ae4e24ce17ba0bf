"""Records this process. tracer-process/src/job/invitation.rs has the other end, and the reasons."""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Literal

from systrace._binary import Error, Messages, binary, flags, warn
from systrace._trace import Trace

LONGEST_MESSAGE = 4096
# The trace keeps these notes, for the report and for queries of the tables that they concern.
NEEDS_ROOT = "with sudo"


@contextlib.contextmanager
def record(
    output: str | os.PathLike[str] | None = None,
    *,
    level: Literal["minimal", "standard", "full"] = "standard",
    shapes: bool = False,
    memory: bool = False,
    stacks: bool = False,
    steps: str | None = None,
    step_on: str | None = None,
    max_size: str | None = None,
) -> Iterator[Trace]:
    """Records this process for the length of the block. It needs no root.

    `output` is a new folder or a URL. Without it, the trace is temporary and goes with the Trace.
    The other options are the command line's.

    If recording cannot start, this raises Error before the block runs. A capture that fails later
    only warns, so that your code goes on.
    """
    trace = Trace("recording" if output is None else output)
    if output is None:
        trace.path = trace._temporary_path()
    options = flags(output=trace.path, level=level, shapes=shapes, memory=memory, stacks=stacks)
    options += flags(steps=steps, step_on=step_on, max_size=max_size)
    with contextlib.closing(Tracer(options)) as tracer:
        try:
            tracer.begin()
            yield trace
        finally:
            tracer.end()


class Tracer:
    def __init__(self, options: list[str]) -> None:
        self.pid, self.has_begun = os.getpid(), False
        self.stderr = tempfile.TemporaryFile()
        self.socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # Whatever `socket.setdefaulttimeout` says.
        self.socket.setblocking(True)
        theirs.setblocking(True)
        with theirs, open("/proc/self/mem", "rb") as memory:
            socket.send_fds(self.socket, [b"memory"], [memory.fileno()])
            # The job stands still before and after the block, so there is no baseline to time.
            fixed = flags(pid=self.pid, invited=True, baseline=0)
            # In a session of its own, so that Ctrl-C is the job's alone.
            self.process = subprocess.Popen(
                [binary(), "record", *fixed, *options],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=self.stderr,
                start_new_session=True,
            )

    def begin(self) -> None:
        while not self.has_begun:
            try:
                message, files, _, _ = socket.recv_fds(self.socket, LONGEST_MESSAGE, 2)
            except ConnectionResetError:
                message = b""
            if not message:
                status = self.process.wait()
                raise Messages(self.stderr).error(status)
            word, *rest = message.decode().split()
            if word == "load":
                load(rest[0], rest[1], *files)
            self.has_begun = word == "recording"

    def end(self) -> None:
        # A forked child leaves the block too.
        if os.getpid() != self.pid:
            return
        with contextlib.suppress(OSError):
            self.socket.send(b"end", socket.MSG_NOSIGNAL)
        status = self.process.wait()
        if self.has_begun:
            messages = Messages(self.stderr)
            if status != 0:
                warn([f"the capture failed: {messages.error(status)}"])
            else:
                warn([it for it in messages.warnings if NEEDS_ROOT not in it])

    def close(self) -> None:
        self.socket.close()
        self.stderr.close()


def load(soname: str, folder: str, library: int, channel: int) -> None:
    """Starts the sidecar, which takes over `channel`."""
    with contextlib.ExitStack() as failure, open(library, "rb"):
        failure.callback(os.close, channel)
        os.set_inheritable(channel, False)
        try:
            sidecar = find(soname) or ctypes.CDLL(f"{folder}{library}")
        except OSError as error:
            raise Error(f"this process could not load the sidecar: {error}") from None
        if not sidecar.systrace_invited(channel):
            raise Error("this process cannot start another thread; raise its limit")
        failure.pop_all()


def find(soname: str) -> ctypes.CDLL | None:
    """An earlier capture may have loaded it."""
    with contextlib.suppress(OSError):
        return ctypes.CDLL(soname, os.RTLD_NOLOAD)
    return None
