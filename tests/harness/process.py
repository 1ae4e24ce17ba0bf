"""A child process whose output a test can wait for."""

import contextlib
import os
import signal
import subprocess
import threading
import time

# Bounds every wait so that a hang fails with the output so far. No test measures against it.
PATIENCE_S = 180


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.1)


class Lines:
    """Everything that a pipe has carried, drained on a thread so that the writer never blocks."""

    def __init__(self, pipe):
        self._lines = []
        self._ended = False
        self._changed = threading.Condition()
        self._reader = threading.Thread(target=self._drain, args=[pipe], daemon=True)
        self._reader.start()

    def _drain(self, pipe):
        with pipe:
            for line in pipe:
                with self._changed:
                    self._lines.append(line)
                    self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def wait_for(self, prefix, index=0):
        """The rest of the line at `index` among those with `prefix`; None if it never comes."""

        def matches():
            return [line for line in self._lines if line.startswith(prefix)][index:]

        with self._changed:
            self._changed.wait_for(lambda: matches() or self._ended, PATIENCE_S)
            return next((line.removeprefix(prefix) for line in matches()), None)

    def finish(self):
        self._reader.join(PATIENCE_S)

    def __str__(self):
        return "".join(self._lines)


class Process:
    """Runs in a process group of its own, which ends with the `with` block."""

    def __init__(self, command, env):
        self.popen = subprocess.Popen(
            [str(word) for word in command],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="backslashreplace",
            start_new_session=True,
        )
        self.pid = self.popen.pid
        self.stdout = Lines(self.popen.stdout)
        self.stderr = Lines(self.popen.stderr)

    def send(self, line):
        print(line, file=self.popen.stdin, flush=True)

    def press_ctrl_c(self):
        """Signals the whole group, as a terminal does."""
        os.killpg(self.pid, signal.SIGINT)

    def is_running(self):
        return self.popen.poll() is None

    def wait(self):
        wait_until(lambda: not self.is_running(), f"{self.popen.args} ends")
        self.stdout.finish()
        self.stderr.finish()
        return self.popen.returncode

    def __str__(self):
        return f"{self.popen.args} (status {self.popen.poll()}) wrote:\n{self.stderr}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.is_running():
            os.killpg(self.pid, signal.SIGKILL)
        # This also ends a launched job that has outlived systrace.
        with contextlib.suppress(BrokenPipeError):
            self.popen.stdin.close()
        self.wait()
        # pytest shows this only beside a failure.
        print(self)
