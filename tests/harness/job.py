"""The test's side of workloads/job.py."""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

from harness.process import Process
from harness.profile import Profile

SCRIPT = Path(__file__).parents[1] / "workloads" / "job.py"


def environment():
    """Keeps a job on one core, repeatable, and quick to start."""
    cache = Path(os.environ.get("SYSTRACE_CACHE") or Path.home() / ".cache" / "systrace")
    env = os.environ | {
        "OMP_NUM_THREADS": "1",
        "PYTHONPYCACHEPREFIX": str(cache / "pycache"),
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    return env


def command(python=sys.executable):
    return [python, SCRIPT]


class Job:
    """Talks through `process`, which is the job itself or a systrace that launched it."""

    def __init__(self, process):
        self.process = process
        self._answers = 0
        self.pid = self._answer()

    def _answer(self):
        line = self.process.stdout.wait_for("job: ", self._answers)
        assert line is not None, f"the job does not answer: {self.process}"
        self._answers += 1
        return json.loads(line)

    def _ask(self, *words):
        assert self.process.is_running(), f"the job has died: {self.process}"
        self.process.send(json.dumps(words))
        return self._answer()

    def load(self, workload):
        return self._ask("load", workload)

    def run(self, count):
        """Runs `count` iterations, then idles. Returns their log, with `start_ns` and `end_ns`."""
        return self._ask("run", count)

    def spin(self, pause=0):
        """Keeps the job busy until the next command, with `pause` seconds between iterations."""
        self._ask("spin", pause)

    def history(self):
        """The log of every iteration since `load`."""
        return self._ask("history")

    def call(self, function, *arguments):
        return self._ask("call", function, arguments)

    def mapped_code(self):
        """The files that the job has mapped executable, as it names them."""
        return set(self._ask("mapped_code"))

    def start_profiler(self, **options):
        self._ask("start_profiler", options)

    def stop_profiler(self):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "profile.json"
            self._ask("stop_profiler", str(path))
            return Profile(path)

    def profile(self, count, **options):
        """torch.profiler's view of `count` iterations."""
        self.start_profiler(**options)
        self.run(count)
        return self.stop_profiler()

    def exit(self, status=0):
        """Returns the status of `process`."""
        self.process.send(json.dumps(["exit", status]))
        return self.process.wait()


@contextlib.contextmanager
def start(python=sys.executable, env=None, wrapper=()):
    with Process([*wrapper, *command(python)], env or environment()) as process:
        yield Job(process)
