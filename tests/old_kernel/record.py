"""Makes the captures, in the folder that it is given.

Importing PyTorch takes long, so two processes serve for all: each alone, and then as ranks.
"""

import contextlib
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from operator import methodcaller
from pathlib import Path

from harness import gpu, job, systrace
from harness.users import as_nobody

from jobs import process

STEPS = 4
WITH_CAPABILITIES = as_nobody("bpf", "perfmon", "sys_ptrace", "dac_override")
IS_GUEST = "SYSTRACE_TEST_IS_GUEST"
START = time.monotonic()


def on_overlayfs(folder):
    """A wrapper that gives a command its packages as a container has them.

    With `xino`, stat shows other inode numbers than the lower layer has.
    """
    folder.mkdir()
    script = """
        mount -t tmpfs upper "$1" && mkdir "$1/upper" "$1/work" &&
        mount -t overlay -o "xino=on,lowerdir=$0,upperdir=$1/upper,workdir=$1/work" image "$0" &&
        shift && exec "$@"
    """
    return ["unshare", "--mount", "sh", "-c", script, gpu.simgpu.site_packages(), folder]


def together(jobs, action):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(action, jobs))


class Results:
    def __init__(self, folder):
        self.folder = folder

    def save(self, name, value):
        (self.folder / f"{name}.json").write_text(json.dumps(value))
        print(f"{time.monotonic() - START:4.0f} s: {name}", flush=True)

    def doctor(self, name, *options, wrapper=()):
        command = [*wrapper, systrace.binary(), "doctor", "--format", "json", *map(str, options)]
        self.save(name, json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout))

    def capture(self, name, pid, jobs, *options, wrapper=()):
        options = "--pid", pid, "--baseline", 0, "-o", self.folder / name, *options
        with systrace.Capture([*wrapper, systrace.binary(), *options], os.environ) as capture:
            assert capture.stderr.wait_for("systrace: recording", len(jobs) - 1), str(capture)
            # Operators get their stubs in their first calls, and the last step has no end.
            _, logs, _ = [together(jobs, methodcaller("run", it)) for it in (3, STEPS, 1)]
            capture.press_ctrl_c()
            capture.finish()
        (self.folder / f"{name}.txt").write_text(capture.summary)
        self.save(name, logs)


def main(results, scratch, stack):
    def start(rank, wrapper=()):
        env = gpu.environment(RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
        return stack.enter_context(job.start(env=env, wrapper=wrapper))

    results.save("release", platform.release())
    results.doctor("doctor")
    results.doctor("doctor-with-capabilities", wrapper=WITH_CAPABILITIES)

    ranks = plain, contained = start(0), start(1, on_overlayfs(scratch / "layers"))
    for running in ranks:
        running.load("light.train")
    results.doctor("doctor-of-job", "--pid", contained.pid)
    results.capture("default", plain.pid, [plain])
    results.capture("capabilities", plain.pid, [plain], wrapper=WITH_CAPABILITIES)
    results.capture("uprobes", plain.pid, [plain], "--ops", "ebpf")
    results.capture("overlayfs", contained.pid, [contained], "--stacks")
    together(ranks, methodcaller("call", "light.join", str(scratch / "store")))
    together(ranks, methodcaller("load", "light.train_together"))
    results.capture("ranks", os.getpid(), ranks)

    if IS_GUEST in os.environ:
        # Until the next boot no process may trace another, or open its memory.
        Path("/proc/sys/kernel/yama/ptrace_scope").write_text("3")
        results.doctor("doctor-under-yama", "--pid", plain.pid)
    plain.load("light.train")
    assert plain.call("recording.enter", str(results.folder / "invited")) is None
    _, log, _ = [plain.run(it) for it in (3, STEPS, 1)]
    plain.call("recording.leave")
    results.save("invited", [log])


if __name__ == "__main__":
    # Emulation on a busy machine is a hundred times slower.
    process.PATIENCE_S = 600
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        main(Results(Path(sys.argv[1])), Path(folder), stack)
