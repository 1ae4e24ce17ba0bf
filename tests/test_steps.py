"""Inferred steps agree with the job's own log of its iterations."""

from itertools import pairwise

import pytest
from harness import systrace
from harness.trace import during


def end_ns(step):
    return step["start_ns"] + step["dur_ns"]


@pytest.mark.parametrize(
    "loop",
    [
        "accumulation",
        "scaler_overflows",
        "several_optimizers",
        "optimizer_subclass",
        "no_optimizer",
        "dataloader_inference",
    ],
)
@pytest.mark.each_torch("scaler_overflows", "dataloader_inference")
def test_each_iteration_is_one_step(loop, traced_job, trace):
    traced_job.load(f"loops.{loop}")
    # The first and last iterations may lack a boundary inside the capture.
    iterations = systrace.record(traced_job, trace, 14)[1:-1]

    steps = trace.sql("SELECT * FROM steps ORDER BY start_ns")
    assert [step["step"] for step in steps] == list(range(len(steps)))
    assert all(end_ns(step) == after["start_ns"] for step, after in pairwise(steps))

    steps = [step for step in steps if end_ns(step) > iterations[0]["start_ns"]]
    assert len(steps) >= len(iterations)
    for iteration, step in zip(iterations, steps, strict=False):
        assert step["start_ns"] <= iteration["start_ns"]
        assert iteration["inside_ns"] <= end_ns(step) <= iteration["end_ns"]
        assert step["source"] == iteration["source"]
        assert (step["microbatches"] or None) == iteration.get("microbatches")
        assert step["probed"]

    assert not trace.sql("""
        SELECT ops.name, ops.step AS given, steps.step AS right_one FROM ops JOIN steps
        ON ops.start_ns > steps.start_ns AND ops.start_ns < steps.start_ns + steps.dur_ns
        WHERE ops.step IS DISTINCT FROM steps.step""")


def test_a_job_without_steps_still_traces(traced_job, trace):
    traced_job.load("loops.no_steps")
    with systrace.attach(traced_job.pid, trace) as capture:
        # Back to back, they could be ten layers.
        log = traced_job.run(10)
    assert trace.count("steps") == 0
    assert (
        trace.rows(f"SELECT name, step FROM ops WHERE {during(log)}") == [("aten::mm", None)] * 10
    )
    assert "aten::mm" in capture.summary


def test_a_mistyped_step_on_is_answered_with_the_nearest_name(cpu_job, trace):
    cpu_job.load("eager.mlp")
    with systrace.attach(cpu_job.pid, trace, "--step-on", "Forwards") as capture:
        cpu_job.run(3)
    assert trace.count("steps") == 0
    assert 'the nearest were "forward"' in trace.source("ops")["note"]
    assert "--step-on gave no steps" in str(capture.stderr)
