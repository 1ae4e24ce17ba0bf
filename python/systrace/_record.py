"""Records this process. tracer-process/src/job/invitation.rs has the other end, and the reasons."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Literal

from systrace._binary import Error, Messages, binary, environment, flags, warn
from systrace._trace import Trace

LONGEST_MESSAGE = 4096
# The job is never to wait for long. CUPTI gets a minute to start, and 20 s to leave.
BEGIN_SECONDS, END_SECONDS = 120, 30
# Every capture without root lacks these. The report says so, as does a query that they concern.
USUAL_WARNING = "no thread states"

# The process that is being recorded. A fork of it is not.
recorded: set[int] = set()
unnamed = itertools.count(1)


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
    trace = Trace(f"recording {next(unnamed)}" if output is None else output)
    if output is None:
        trace.path = trace._temporary_path()
    options = flags(output=trace.path, level=level, shapes=shapes, memory=memory, stacks=stacks)
    options += flags(steps=steps, step_on=step_on, max_size=max_size)
    if os.getpid() in recorded:
        raise Error("this process is being recorded already: leave that block first")
    tracer = Tracer()
    recorded.add(tracer.pid)
    try:
        tracer.begin(options)
        yield trace
    except GeneratorExit:
        warn(["the recording has ended, as nothing holds it: use `with`, or an ExitStack"])
        raise
    finally:
        recorded.discard(tracer.pid)
        tracer.end()


class Tracer:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.undo = contextlib.ExitStack()
        self.has_begun = False

    def begin(self, options: list[str]) -> None:
        with contextlib.ExitStack() as stack:
            # If the job has closed stdout, what it prints must not go to one of our files.
            for _ in ("stdin", "stdout", "stderr"):
                stack.enter_context(open(os.devnull, "rb"))
            self._start(options)
            while (words := self._receive()) != ["recording"]:
                if not words:
                    status = self.process.wait()
                    raise Messages(self.stderr).error(status)
        self.has_begun = True

    def end(self) -> None:
        self.undo.close()

    def _start(self, options: list[str]) -> None:
        self.stderr = self.undo.enter_context(tempfile.TemporaryFile())
        self.socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.undo.enter_context(self.socket)
        self.socket.settimeout(BEGIN_SECONDS)
        # Whatever `socket.setdefaulttimeout` says.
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
                env=environment(),
                start_new_session=True,
            )
            self.undo.callback(self._stop)

    def _receive(self) -> list[str]:
        """Nothing, once the tracer has ended."""
        try:
            message, files, _, _ = socket.recv_fds(self.socket, LONGEST_MESSAGE, 2)
        except ConnectionResetError:
            return []
        except socket.timeout:
            raise Error(f"recording did not begin within {BEGIN_SECONDS} s") from None
        words = message.decode().split()
        if files:
            load(words[1], words[2], *files)
        return words

    def _stop(self) -> None:
        # A forked child leaves the block too.
        if os.getpid() != self.pid:
            return
        with contextlib.suppress(OSError):
            self.socket.send(b"end", socket.MSG_NOSIGNAL)
        try:
            status = self.process.wait(END_SECONDS)
        except subprocess.TimeoutExpired:
            return warn([f"the trace is incomplete until process {self.process.pid} has ended"])
        if self.has_begun:
            messages = Messages(self.stderr)
            if messages.has_failed(status):
                return warn([f"the capture failed: {messages.error(status)}"])
            warn([it for it in messages.warnings if not it.startswith(USUAL_WARNING)])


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
