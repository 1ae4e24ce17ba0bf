"""A private network with only a loopback interface. Its ports are free, and it leads nowhere."""

import contextlib
import os
import sys

from jobs.process import Process

# SIOCSIFFLAGS, with IFF_UP.
HOLD = """
import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
print("up", flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def private_network():
    """Yields the words that put a command on it."""
    with Process(["unshare", "--net", sys.executable, "-c", HOLD], os.environ) as holder:
        assert holder.stdout.wait_for("up") is not None, str(holder)
        yield ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
