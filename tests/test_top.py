"""`systrace top`, on a terminal and off one."""

import contextlib
import os
import pty
import re
import select
import subprocess
import termios

import pyte
import pytest
from harness import gpu, job, systrace

from jobs.process import PATIENCE_S, wait_until

ROWS, COLUMNS = 40, 130
IS_TRACED = ("driver.count", "cupti_active")
DOWN, ENTER = b"\x1b[B", b"\r"


class Terminal:
    def __init__(self, ours):
        self.fd = ours
        self.screen = pyte.Screen(COLUMNS, ROWS)
        self.stream = pyte.ByteStream(self.screen)

    def text(self):
        while select.select([self.fd], [], [], 0)[0]:
            self.stream.feed(os.read(self.fd, 1 << 16))
        return "\n".join(self.screen.display)

    def wait_for(self, pattern):
        wait_until(lambda: re.search(pattern, self.text()), f"the screen shows {pattern}")

    def chosen_line(self):
        lines = self.text().splitlines()
        return "".join(it for row, it in enumerate(lines) if self.screen.buffer[row][0].reverse)

    def press(self, keys):
        os.write(self.fd, keys)


@contextlib.contextmanager
def on_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (ROWS, COLUMNS))
    modes = termios.tcgetattr(theirs)
    command = ["setsid", "--ctty", systrace.binary(), "top", *map(str, arguments)]
    top, terminal = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs), None
    try:
        yield (terminal := Terminal(ours))
        terminal.press(b"q")
        wait_until(lambda: terminal.text() and top.poll() is not None, "top ends")
        assert top.returncode == 0
        assert termios.tcgetattr(theirs) == modes
    finally:
        print(terminal and terminal.text())
        top.kill()
        top.wait()
        os.close(ours)
        os.close(theirs)


@pytest.mark.timed
def test_a_chosen_job_is_shown_live():
    with job.start(env=gpu.environment()) as running:
        running.load("faults.slow_dataloader")
        running.spin()
        with on_a_terminal() as terminal:
            terminal.wait_for(rf"{running.pid}  PyTorch, CUDA +\(\+1 forked\)")
            while (line := terminal.chosen_line()).split()[0] != str(running.pid):
                terminal.press(DOWN)
                wait_until(lambda: terminal.chosen_line() not in (line, ""), "the choice moves")
            terminal.press(ENTER)
            terminal.wait_for(r"Steps +[\d.]+ a second")
            terminal.wait_for(r"CPU +\d+% of a core")
            terminal.wait_for(r"GPU 0 +[\d.]+% busy")
            terminal.wait_for(r"Remedy *\ndataloader +[\d.]+% +More workers")
            terminal.wait_for(r"Kernels.*Mean *\n(.*\n)*simulated_sgemm")
            running.load("faults.pure_python")
            running.spin()
            terminal.wait_for(r"Remedy *\npython ")
            running.call("faults.drain")
            terminal.wait_for(r"Steps +none for (.*\n)*unknown: asleep +(99|100)")
        # CUPTI leaves an idle job at its next call.
        wait_until(lambda: running.run(1) and not running.call(*IS_TRACED), "CUPTI has left")


@pytest.mark.timed
def test_without_a_terminal_it_prints_and_needs_no_writable_disk(gpu_job):
    gpu_job.load("faults.slow_dataloader")
    gpu_job.spin()
    freeze = """
        for place in $(findmnt -rno TARGET -t noproc,sysfs); do
            mount -o remount,bind,ro "$place"
        done
        [ ! -w /tmp ] && [ ! -w . ] && exec "$@"
    """
    top = [systrace.binary(), "top", "--pid", str(gpu_job.pid), "--duration", "5s"]
    command = ["unshare", "--mount", "sh", "-c", freeze, "sh", *top]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    log = gpu_job.history()
    gpu_job.load("device.small")
    assert done.returncode == 0, done.stderr
    assert "\x1b" not in done.stdout
    assert "Causes of idle time: dataloader" in done.stdout
    rate = 1e9 * len(log) / (log[-1]["end_ns"] - log[0]["start_ns"])
    assert 0.8 * rate < float(re.findall(r"Steps +([\d.]+) a second", done.stdout)[-1]) < 1.2 * rate


def test_without_a_pid_or_a_terminal_it_lists_the_jobs(plain_job):
    # A forked job is listed as part of its parent.
    with job.start(env=gpu.environment()) as gpu_job, job.start() as cpu_job:
        gpu_job.load("device.small")
        cpu_job.load("loops.no_steps")
        listed = dict(re.findall(r"^ *(\d+)  (.{13})", systrace.output("top"), re.MULTILINE))
    uses = [listed[str(it.pid)].strip() for it in (gpu_job, cpu_job, plain_job)]
    assert uses == ["PyTorch, CUDA", "PyTorch", "CUDA"]
    assert str(os.getppid()) not in listed
