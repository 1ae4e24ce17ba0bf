"""End-to-end tests. They need root, and SYSTRACE, which `cargo xtask test` sets to the binary."""

import signal
import sys

import pytest

pytest.register_assert_rewrite("harness")

from harness import gpu, job, systrace  # noqa: E402
from harness.scheduling import PYTHONS, pytest_collection_modifyitems, release  # noqa: E402, F401
from harness.trace import Trace  # noqa: E402

# A shell starts its background commands with SIGINT ignored. Our children would inherit that, and
# the tests of Ctrl-C would wait for ever. A handler is not inherited.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def trace(tmp_path):
    """A place for a trace. Nothing is there yet."""
    return Trace(tmp_path)


@pytest.fixture(scope="session", params=PYTHONS, ids=release)
def python(request):
    return request.param


# Tests share jobs, and each loads the workload that it needs.


def start_on(python):
    return job.fork() if python == sys.executable else job.start(python)


@pytest.fixture(scope="session")
def traced_job(python):
    with start_on(python) as running:
        yield running


@pytest.fixture(scope="session")
def reference_job(python):
    """The twin of `traced_job` that systrace never touches."""
    with start_on(python) as running:
        yield running


@pytest.fixture(scope="module")
def cpu_job():
    """A job for tests to which the version of torch does not matter."""
    with job.fork() as running:
        yield running


@pytest.fixture(scope="module")
def gpu_job():
    with gpu.start() as running:
        yield running


@pytest.fixture(scope="session")
def gpu_profile():
    """torch.profiler's view of one iteration of `device.train`, never traced."""
    with gpu.start() as running:
        running.load("device.train")
        return running.profile(1)


@pytest.fixture(scope="session")
def attached_gpu_capture(tmp_path_factory):
    """A trace of `device.train`, attached mid-run, and the log of some of its iterations."""
    trace = Trace(tmp_path_factory.mktemp("attached"))
    with gpu.start() as running:
        running.load("device.train")
        return trace, systrace.record(running, trace, 6)


@pytest.fixture(scope="module")
def plain_job():
    """A job with CUDA's driver but without torch, for the workloads of `plain`."""
    with job.start(env=gpu.environment()) as running:
        running.call("plain.load_cuda")
        yield running
