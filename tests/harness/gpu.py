"""Puts jobs on the simulated GPU."""

import sys
from collections import Counter
from pathlib import Path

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


def can_run(python):
    """The simulator needs the wheels of CUDA 13."""
    return any(Path(python).parents[1].glob("lib/*/site-packages/nvidia/cu13"))
