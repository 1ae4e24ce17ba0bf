"""The test's side of workloads/job.py."""

import atexit
import contextlib
import os
import sys
import tempfile
from pathlib import Path

import jobs.job
from harness.profile import Profile
from jobs.forking import forking_python
from jobs.process import Process

SCRIPT = Path(__file__).parents[1] / "workloads" / "job.py"
STARTUP = Path(__file__).with_name("startup")
# Between the iterations of a job that only has to keep training. Tests share the machine.
PAUSE = 0.01


def environment():
    """Keeps a job on one core, repeatable, and quick to start."""
    cache = Path(os.environ.get("SYSTRACE_CACHE") or Path.home() / ".cache" / "systrace")
    env = os.environ | {
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(STARTUP),
        "PYTHONPYCACHEPREFIX": str(cache / "pycache"),
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    return env


def command(python=sys.executable):
    return [python, SCRIPT]


class Job(jobs.job.Job):
    def __init__(self, process):
        """Returns once the job runs."""
        super().__init__(process)
        assert self.pid

    def load(self, workload):
        return self.ask("load", workload)

    def run(self, count):
        """Runs `count` iterations, then idles. Returns their log, with `start_ns` and `end_ns`."""
        return self.ask("run", count)

    def spin(self, pause=0):
        """Keeps the job busy until the next command, with `pause` seconds between iterations."""
        self.ask("spin", pause)

    def history(self):
        """The log of every iteration since `load`."""
        return self.ask("history")

    def call(self, function, *arguments):
        return self.ask("call", function, arguments)

    def mapped_code(self):
        """The files that the job has mapped executable, as it names them."""
        return set(self.ask("mapped_code"))

    def start_profiler(self, **options):
        self.ask("start_profiler", options)

    def stop_profiler(self):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "profile.json"
            self.ask("stop_profiler", str(path))
            return Profile(path)

    def profile(self, count, **options):
        """torch.profiler's view of `count` iterations."""
        self.start_profiler(**options)
        self.run(count)
        return self.stop_profiler()

    def exit(self, status=0):
        """Returns the status of `process`."""
        self.tell("exit", status)
        return self.process.wait()


@contextlib.contextmanager
def start(python=sys.executable, env=None, wrapper=()):
    """A fresh process, which has not yet imported PyTorch."""
    with Process([*wrapper, *command(python)], env or environment()) as process:
        yield Job(process)


# By the simulated GPU's loader, or None.
fork_servers = {}


@contextlib.contextmanager
def fork(env=None):
    """Seconds quicker than `start`. Only the simulator's variables may differ from the usual."""
    env = env or environment()
    loader = env.get("LD_AUDIT")
    if loader not in fork_servers:
        usual = {name: value for name, value in env.items() if not name.startswith("SIMGPU_")}
        server = forking_python(usual)
        fork_servers[loader] = server.__enter__()
        atexit.register(server.__exit__, None, None, None)
    with Process([*fork_servers[loader], SCRIPT], env) as process:
        yield Job(process)
