"""Starts jobs from a process that has imported PyTorch already, which saves seconds for each.

A job is started by a stand-in, which lends it its arguments, folder, environment and standard
streams. Each ends when the other does, and the stand-in has the job's status. What was read before
the fork stays the server's: its interpreter, the loader's variables, and /proc/PID/environ.

This file is the script of both, so it imports nothing from its package.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

READY = "serving"
# Every optimizer imports the second.
IMPORTS = ("torch", "torch._dynamo")


def server(address: str) -> list[str]:
    """The command that serves at this path until its input closes."""
    return [sys.executable, __file__, "serve", address]


def stand_in(address: str) -> list[str]:
    """The words to put in place of `python`, before a script or `-m MODULE`."""
    return [sys.executable, "-I", "-S", __file__, "ask", address]


def ask(address: str, arguments: list[str]) -> int:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(address)
        request = {"arguments": arguments, "folder": os.getcwd(), "env": dict(os.environ)}
        socket.send_fds(connection, [json.dumps(request).encode()], [0, 1, 2])
        status = int(connection.recv(16))
    return status if status >= 0 else 128 - status


def serve(address: str) -> None:
    gc.disable()
    for name in IMPORTS:
        importlib.import_module(name)
    gc.enable()
    # Otherwise each job would collect all that the imports have made, at its first allocation.
    gc.collect()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        print(READY, flush=True)
        while True:
            if 0 in select.select([0, listener.fileno()], [], [])[0]:
                return
            connection, _ = listener.accept()
            if os.fork() == 0:
                break
            connection.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, streams, _, _ = socket.recv_fds(connection, 1 << 20, 3)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    # The server's own end must not take the watcher with it.
    os.setsid()
    if job := os.fork():
        watch(job, connection)
    connection.close()
    become(json.loads(message))


def watch(job: int, connection: socket.socket) -> None:
    ready, _, _ = select.select([connection.fileno(), os.pidfd_open(job)], [], [])
    if connection.fileno() not in ready:
        with suppress(OSError):
            connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(job, 0)[1]))
    # Itself, the job, and the job's children.
    os.killpg(0, signal.SIGKILL)


def become(request: dict[str, Any]) -> None:
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["env"])
    if request["arguments"][0] == "-m":
        sys.argv, sys.path[0] = request["arguments"][1:], request["folder"]
        runpy.run_module(sys.argv[0], run_name="__main__")
    else:
        sys.argv = request["arguments"]
        sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "ask":
        sys.exit(ask(sys.argv[2], sys.argv[3:]))
    serve(sys.argv[2])
