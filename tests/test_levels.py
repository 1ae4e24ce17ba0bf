"""`minimal` leaves the ops out, and the observer gives what the probes give at `standard`."""

from collections import Counter

from harness import gpu, systrace
from harness.trace import times

ITERATIONS = 5


def test_minimal_has_steps_and_kernels_but_no_ops(gpu_job, trace):
    gpu_job.load("device.train")
    log = systrace.record(gpu_job, trace, ITERATIONS, "--level", "minimal")
    steps = trace.rows("""
        SELECT probed, count(k.id) FROM steps s LEFT JOIN kernels k ON k.step = s.step
        GROUP BY s.step, probed""")
    assert len(steps) >= ITERATIONS - 1
    assert set(steps) == {(False, log[0]["kernels"])}
    assert trace.count("copies") > 0
    assert trace.count("ops") == 0
    assert trace.losses() == []


def test_the_observer_sees_the_working_ops(traced_job, reference_job, trace):
    reference_job.load("eager.broad_mix")
    traced_job.load("eager.broad_mix")
    log = systrace.record(traced_job, trace, ITERATIONS, "--ops", "observer")
    # A process group opens its range for an observer, but not for the probes.
    expected = times(ITERATIONS, reference_job.profile(1).paths() + Counter([("gloo:all_reduce",)]))
    paths = trace.paths(log)
    # The observer cannot tell the CPU's scalar reads, which are skipped, from the GPU's.
    paths = Counter({path: n for path, n in paths.items() if "_local_scalar_dense" not in path[-1]})
    assert (paths - expected, expected - paths) == ({}, {})
    # The probes would have given this row.
    assert trace.count("ops WHERE name = 'backward'") == 0
    assert trace.count("steps WHERE probed") >= ITERATIONS - 1
    assert trace.losses() == []


def test_the_observer_ties_kernels_to_ops(gpu_job, gpu_profile, trace):
    gpu_job.load("device.train")
    log = systrace.record(gpu_job, trace, ITERATIONS, "--ops", "observer")
    assert trace.kernels(log) == times(ITERATIONS, gpu_profile.kernels())
    assert trace.kernels(log).total() == gpu.total(log, "kernels")
