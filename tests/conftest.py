"""End-to-end tests. They need root, and these variables, which `cargo xtask test` sets:

SYSTRACE               the binary
SYSTRACE_TEST_PYTHONS  the interpreters that CPU jobs run on, colon-separated (default: pytest's)
"""

import os
import signal
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import gpu, job, systrace  # noqa: E402
from harness.trace import Trace  # noqa: E402

PYTHONS = os.environ.get("SYSTRACE_TEST_PYTHONS", sys.executable).split(":")

# A shell starts its background commands with SIGINT ignored. Our children would inherit that, and
# the tests of Ctrl-C would wait for ever. A handler is not inherited.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def trace(tmp_path):
    """A place for a trace. Nothing is there yet."""
    return Trace(tmp_path)


@pytest.fixture(scope="session", params=PYTHONS, ids=lambda path: Path(path).parents[1].name)
def python(request):
    return request.param


# Importing torch takes seconds, so tests share jobs, and each loads the workload that it needs.


@pytest.fixture(scope="session")
def traced_job(python):
    with job.start(python) as running:
        yield running


@pytest.fixture(scope="session")
def reference_job(python):
    """The twin of `traced_job` that systrace never touches."""
    with job.start(python) as running:
        yield running


@pytest.fixture(scope="session")
def cpu_job():
    """A job for tests to which the version of torch does not matter."""
    with job.start() as running:
        yield running


@pytest.fixture(scope="session")
def gpu_job():
    with job.start(env=gpu.environment()) as running:
        yield running


@pytest.fixture(scope="session")
def gpu_profile():
    """torch.profiler's view of one iteration of `device.train`, never traced."""
    with job.start(env=gpu.environment()) as running:
        running.load("device.train")
        return running.profile(1)


@pytest.fixture(scope="session")
def attached_gpu_capture(gpu_job, tmp_path_factory):
    """A trace of `device.train`, attached mid-run, and the log of some of its iterations."""
    trace = Trace(tmp_path_factory.mktemp("attached"))
    gpu_job.load("device.train")
    return trace, systrace.record(gpu_job, trace, 6)


@pytest.fixture(scope="session")
def plain_job():
    """A job with CUDA's driver but without torch, for the workloads of `plain`."""
    with job.start(env=gpu.environment()) as running:
        running.call("plain.load_cuda")
        yield running
