"""Puts jobs on the simulated GPU."""

import sys
from collections import Counter
from pathlib import Path

import pytest

from harness import job

sys.path.append(str(Path(__file__).parents[1] / "sim-gpu"))
import simgpu  # noqa: E402

# The op and the call of each kernel in one iteration of `device.small`.
SMALL = Counter([("aten::mm", "cuLaunchKernel"), ("aten::neg", "cudaLaunchKernel")])


def environment(**settings):
    """`settings` are the simulator's, such as SIMGPU_CUPTI_START_MS."""
    return {**job.environment(), **simgpu.environment(), **settings}


def total(log, counter):
    """What the simulator counted during a log of iterations."""
    return sum(entry[counter] for entry in log)


def start(python=sys.executable, **settings):
    """A job on the simulator for that release's own CUDA wheels."""
    if python == sys.executable:
        return job.fork(environment(**settings))
    if not any(Path(python).parents[1].glob("lib/*/site-packages/nvidia/cu13")):
        pytest.skip("the simulated GPU needs CUDA 13")
    return job.start(python, job.environment() | settings, [python, simgpu.__file__, "--"])
