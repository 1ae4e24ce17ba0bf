"""Attached to a busy eager job, systrace sees the working ops that torch.profiler sees."""

from collections import Counter

import pytest
from harness import systrace
from harness.trace import Trace, during, times

ITERATIONS = 6


@pytest.fixture(scope="module")
def profile(reference_job):
    reference_job.load("eager.broad_mix")
    return reference_job.profile(1)


@pytest.fixture(scope="module")
def capture(traced_job, tmp_path_factory):
    trace = Trace(tmp_path_factory.mktemp("ops"))
    traced_job.load("eager.broad_mix")
    return trace, systrace.record(traced_job, trace, ITERATIONS)


@pytest.mark.each_torch
def test_the_ops_that_do_the_work_are_not_skipped(profile):
    assert profile.op_counts().keys() >= {
        "aten::addmm",
        "aten::mm",
        "aten::native_layer_norm",
        "aten::convolution_backward",
        "aten::_foreach_addcdiv_",
        "aten::tanh",
        "aten::topk",
        "c10d::allreduce_",
        "workload::cube",
    }


@pytest.mark.each_torch
def test_every_whole_step_has_the_profilers_op_counts(capture, profile):
    trace, _ = capture
    steps = {step: Counter() for step in trace.column("SELECT step FROM steps")}
    query = "SELECT step, name FROM ops JOIN steps USING (step) WHERE kind = 'op'"
    for step, name in trace.rows(query):
        steps[step][name] += 1
    assert len(steps) >= ITERATIONS - 1
    for counts in steps.values():
        assert counts == profile.op_counts()


@pytest.mark.each_torch
def test_parents_agree_with_the_profiler(capture, profile):
    trace, log = capture
    assert trace.paths(log) == times(ITERATIONS, profile.paths())


@pytest.mark.each_torch
def test_ops_carry_their_own_thread(capture, traced_job):
    trace, log = capture
    where = "SELECT DISTINCT pid, tid FROM ops WHERE name = '{}'"
    assert trace.rows(where.format("aten::addmm")) == [(traced_job.pid, log[0]["tid"])]
    assert trace.rows(where.format("aten::topk")) == [(traced_job.pid, log[0]["second_tid"])]


@pytest.mark.each_torch
def test_the_backward_pass_is_the_parent_of_its_ops(capture):
    trace, log = capture
    parents = trace.rows(f"""
        SELECT parent.kind, parent.name FROM ops op LEFT JOIN ops parent ON parent.id = op.parent_id
        WHERE op.name = 'aten::convolution_backward' AND {during(log, "op.start_ns")}""")
    assert parents == [("autograd", "backward")] * ITERATIONS


@pytest.mark.each_torch
def test_spans_end_within_their_parents(capture):
    trace, log = capture
    assert trace.column(f"SELECT DISTINCT status FROM ops WHERE {during(log)}") == ["ok"]
    assert trace.value("SELECT min(dur_ns) FROM ops") >= 0
    assert not trace.sql("""
        SELECT child.name FROM ops child JOIN ops parent ON parent.id = child.parent_id
        WHERE child.start_ns < parent.start_ns
           OR child.start_ns + child.dur_ns > parent.start_ns + parent.dur_ns""")


@pytest.mark.each_torch
def test_nothing_is_lost(capture):
    trace, _ = capture
    assert trace.losses() == []


@pytest.mark.each_torch
def test_the_trace_says_why_a_cpu_job_has_no_kernels(capture):
    trace, _ = capture
    assert trace.count("kernels") == 0
    assert trace.source("cupti")["start_ns"] is None
    assert trace.source("cupti")["note"]
