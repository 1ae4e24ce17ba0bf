"""A budget records everything if that fits, and else in bursts.

The jobs pause between steps, so that what tracing is priced at hardly depends on the machine. On a
busy one the steps get longer, though, and more fits.
"""

from collections import Counter, defaultdict

import pytest
from harness import gpu, systrace
from harness.profile import function_name
from harness.trace import Trace

from jobs.process import wait_until

PAUSE = 0.02


def record(gpu_job, trace, workload, steps, *options):
    gpu_job.load(workload)
    gpu_job.spin(PAUSE)
    with systrace.attach(gpu_job.pid, trace, *options) as capture:
        wait_until(lambda: trace.count("steps") >= steps, "there are steps enough")
    gpu_job.run(1)
    assert trace.losses() == []
    return capture


def test_what_fits_has_no_bursts_and_no_inference(gpu_job, gpu_profile, trace):
    record(gpu_job, trace, "device.train", 80, "--budget", "10%")
    assert trace.count("steps WHERE NOT probed") == 0
    assert trace.count("sources WHERE source IN ('ops', 'cupti')") == 2
    named = trace.column("""
        SELECT count(*) FROM kernels JOIN steps USING (step)
        WHERE op_name IS NOT NULL AND NOT op_inferred GROUP BY step""")
    assert set(named) == {gpu_profile.kernels().total()}
    assert len(named) == trace.count("steps")


@pytest.mark.timed
def test_a_cupti_that_does_not_fit_is_sampled(gpu_job, gpu_profile, trace):
    capture = record(gpu_job, trace, "device.train", 80, "--budget", "1%")
    assert "sampled too" in str(capture.stderr)
    counts = trace.column("SELECT count(*) FROM kernels JOIN steps USING (step) GROUP BY step")
    assert set(counts) == {gpu_profile.kernels().total()}
    assert len(counts) < trace.count("steps") / 2


@pytest.mark.timed
def test_a_cupti_that_stays_attached_ends_the_bursts(trace):
    with gpu.start(SIMGPU_CUPTI_VERSION="22") as running:
        capture = record(running, trace, "device.train", 80, "--budget", "1%")
    assert "cannot be unloaded" in str(capture.stderr)
    assert trace.count("sources WHERE source = 'cupti'") == 1


@pytest.fixture(scope="module")
def steps(gpu_job, gpu_profile, tmp_path_factory):
    """Each step's kernels, by whether it was probed and whether it is like the profiled one."""
    trace = Trace(tmp_path_factory.mktemp("budget"))
    # This pays for CUPTI throughout, but not for uprobes.
    record(gpu_job, trace, "device.train_with_odd_steps", 150, "--budget", "5%", "--ops", "ebpf")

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
@pytest.mark.timed
def test_seen_and_inferred_names_are_the_profilers(kind, steps, gpu_profile):
    right = Counter((op, kernel) for op, _, kernel in gpu_profile.kernels().elements())
    named = [step for step in steps[kind, True] if any(each["op_name"] for each in step)]
    assert len(named) > len(steps[kind, True]) / 2
    for step in named:
        assert names(step) == right
        # Probes come and go inside the steps next to a probed one.
        if kind == "probed":
            assert not any(each["op_inferred"] for each in step)


@pytest.mark.timed
def test_a_step_that_differs_gets_no_inferred_names(steps):
    odd = steps["unprobed", False]
    assert any(all(each["op_name"] is None for each in step) for step in odd)
    assert not [each for step in odd for each in step if each["op_inferred"]]
