"""Exceptions pass through probed operators: the job is unharmed, and the spans stay right."""

from collections import Counter
from types import SimpleNamespace

import pytest
from harness import systrace
from harness.trace import Trace, during, times

ITERATIONS = 5

# The ops that an exception leaves in one iteration of each workload.
UNWOUND = {
    "caught_error": Counter({"aten::dot": 2, "aten::mv": 2, "aten::addmv_": 2, "aten::addmm": 2}),
    "reentrant_checkpoint": Counter(),
    "checkpoint_with_early_stop": Counter({"aten::addmm": 2}),
}


@pytest.fixture(scope="module", params=UNWOUND)
def capture(request, traced_job, tmp_path_factory):
    trace = Trace(tmp_path_factory.mktemp(request.param))
    workload = f"exceptions.{request.param}"
    traced_job.load(workload)
    log = systrace.record(traced_job, trace, ITERATIONS)
    traced_job.run(2)
    return SimpleNamespace(
        workload=workload,
        trace=trace,
        log=log,
        history=traced_job.history(),
        unwound=UNWOUND[request.param],
    )


@pytest.mark.each_torch("caught_error")
def test_loss_is_bit_identical_before_during_and_after_the_capture(capture, reference_job):
    warm_up = reference_job.load(capture.workload)
    untraced = warm_up + reference_job.run(len(capture.history) - len(warm_up))
    assert [entry["loss"] for entry in capture.history] == [entry["loss"] for entry in untraced]


@pytest.mark.each_torch("caught_error")
def test_parents_agree_with_the_profiler(capture, reference_job):
    reference_job.load(capture.workload)
    assert capture.trace.paths(capture.log) == reference_job.profile(ITERATIONS).paths()


@pytest.mark.each_torch("caught_error")
def test_only_the_ops_that_an_exception_left_are_unwound(capture):
    rows = capture.trace.rows(f"""
        SELECT name, status, dur_ns FROM ops WHERE status != 'ok' AND {during(capture.log)}""")
    assert Counter(name for name, _, _ in rows) == times(ITERATIONS, capture.unwound)
    assert all(status == "unwound" and dur_ns > 0 for _, status, dur_ns in rows)


def test_a_nested_backward_pass_is_no_step_or_microbatch_of_its_own(capture):
    steps = capture.trace.rows(f"""
        SELECT source, microbatches FROM steps
        WHERE {during(capture.log)} AND {during(capture.log, "start_ns + dur_ns")}""")
    assert steps == [("optimizer", 1)] * (ITERATIONS - 1)
