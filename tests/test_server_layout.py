"""Which processes of a server become ranks. test_vllm.py has a real one."""

import contextlib
import os
import signal
import sys

from harness import cluster, job, systrace
from harness.network import private_network

from jobs.process import Process, wait_until


def test_the_schedulers_of_each_replica_are_ranks_and_the_front_ends_are_left_alone(
    trace, tmp_path
):
    script = job.SCRIPT.with_name("sglang_layout.py")
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(private_network())
        command = [*network, sys.executable, script, tmp_path]
        server = stack.enter_context(Process(command, cluster.environment()))
        stack.callback(os.killpg, server.pid, signal.SIGKILL)
        lines = [server.stdout.wait_for("ready: ", it) for it in range(4)]
        assert None not in lines, str(server)
        with systrace.attach(server.pid, trace):
            wait_until(lambda: trace.count("processes") >= 4, "all ranks are recorded")
    pids = dict(map(int, line.split()) for line in lines)
    assert sorted(trace.rows("SELECT rank, pid FROM processes")) == sorted(pids.items())
