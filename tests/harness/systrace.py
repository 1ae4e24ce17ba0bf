"""Runs the systrace binary as a user does."""

import contextlib
import os
import subprocess

from harness import job
from harness.process import PATIENCE_S, Process


def binary():
    assert "SYSTRACE" in os.environ, "set SYSTRACE to the binary, or run `cargo xtask test`"
    return os.environ["SYSTRACE"]


def run(*arguments, **options):
    return subprocess.run(
        [binary(), *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
        **options,
    )


def output(*arguments):
    result = run(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


class Capture(Process):
    def wait_until_recording(self):
        assert self.stderr.wait_for("systrace: recording") is not None, str(self)

    def finish(self):
        assert self.wait() == 0, str(self)

    @property
    def summary(self):
        lines = str(self.stdout).splitlines(keepends=True)
        return "".join(line for line in lines if not line.startswith("job: "))

    def summary_says(self, text):
        """Whether `text` is in the summary, however its lines are wrapped."""
        return text in " ".join(self.summary.split())


@contextlib.contextmanager
def attach(pid, trace, *options):
    """Records for the length of the `with` block, unless the capture ends by itself."""
    # A baseline needs a busy job and takes time, so a test that wants one asks for it.
    if "--baseline" not in options:
        options = (*options, "--baseline", "0")
    with Capture([binary(), "--pid", pid, *options, "-o", trace.path], os.environ) as capture:
        capture.wait_until_recording()
        yield capture
        if capture.is_running():
            capture.press_ctrl_c()
        capture.finish()


@contextlib.contextmanager
def launch(trace, *options, env=None):
    """Starts a job under systrace, and yields the capture and the job."""
    command = [binary(), *options, "-o", trace.path, "--", *job.command()]
    with Capture(command, env or job.environment()) as capture:
        yield capture, job.Job(capture)


def record(running, trace, count, *options):
    """Attaches to a job while it is busy, and returns the log of `count` recorded iterations."""
    running.spin()
    with attach(running.process.pid, trace, *options):
        return running.run(count)
