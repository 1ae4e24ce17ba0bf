"""Under a budget, kernels of unprobed steps get their ops' names from a probed step like them."""

from collections import Counter, defaultdict

import pytest
from harness import systrace
from harness.process import wait_until
from harness.profile import function_name
from harness.trace import Trace


@pytest.fixture(scope="module")
def steps(gpu_job, gpu_profile, tmp_path_factory):
    """Each step's kernels, by whether it was probed and whether it is like the profiled one."""
    trace = Trace(tmp_path_factory.mktemp("budget"))
    gpu_job.load("device.train_with_odd_steps")
    gpu_job.spin()
    with systrace.attach(gpu_job.pid, trace, "--budget", "5%", "--baseline", "500ms"):
        wait_until(lambda: trace.count("steps") >= 1000, "there are steps enough")
    gpu_job.run(1)
    assert trace.losses() == []

    by_step, groups = defaultdict(list), defaultdict(list)
    query = "SELECT step, probed, name, op_name, op_inferred FROM kernels JOIN steps USING (step)"
    for kernel in trace.sql(query):
        by_step[kernel["step"]].append(kernel)
    for kernels in by_step.values():
        usual = len(kernels) == gpu_profile.kernels().total()
        groups["probed" if kernels[0]["probed"] else "unprobed", usual].append(kernels)
    return groups


def names(kernels):
    return Counter((each["op_name"], function_name(each["name"])) for each in kernels)


@pytest.mark.parametrize("kind", ["probed", "unprobed"])
def test_seen_and_inferred_names_are_the_profilers(kind, steps, gpu_profile):
    right = Counter((op, kernel) for op, _, kernel in gpu_profile.kernels().elements())
    named = [step for step in steps[kind, True] if any(each["op_name"] for each in step)]
    assert len(named) > len(steps[kind, True]) / 2
    for step in named:
        assert names(step) == right
        # Probes come and go inside the steps next to a probed one.
        if kind == "probed":
            assert not any(each["op_inferred"] for each in step)


def test_a_step_that_differs_gets_no_inferred_names(steps):
    odd = steps["unprobed", False]
    assert any(all(each["op_name"] is None for each in step) for step in odd)
    assert not [each for step in odd for each in step if each["op_inferred"]]
