"""The systrace binary under test."""

import contextlib
import os
from pathlib import Path

from harness import job
from jobs.systrace import Capture, CommandLine


def binary():
    assert "SYSTRACE" in os.environ, "set SYSTRACE to the binary, or run `cargo xtask test`"
    return os.environ["SYSTRACE"]


def run(*arguments, **options):
    return CommandLine(Path(binary())).run(*arguments, **options)


def output(*arguments):
    result = run(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def start(pid, trace, *options):
    """Attaches, with no baseline unless the options ask for one."""
    return CommandLine(Path(binary())).start(pid, trace.path, options, "--baseline" in options)


@contextlib.contextmanager
def attach(pid, trace, *options):
    """Records for the length of the `with` block, unless the capture ends by itself."""
    with start(pid, trace, *options) as capture:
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


def record(running, trace, count, *options, pause=job.PAUSE):
    """Attaches to a job while it trains, and returns the log of `count` recorded iterations."""
    running.spin(pause)
    with attach(running.pid, trace, *options):
        return running.run(count)
