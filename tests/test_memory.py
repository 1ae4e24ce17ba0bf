"""`--memory` records each allocation and its free."""

import pytest
from harness import systrace
from harness.trace import during


def assert_recorded(running, trace, device):
    running.load("costs.allocations")
    running.spin(pause=0.001)
    with systrace.attach(running.pid, trace, "--level", "full", "--memory"):
        log = running.run(4)
    rows = trace.sql(f"""
        SELECT m.*, o.name AS op FROM memory m LEFT JOIN ops o ON o.id = m.op_id
        WHERE {during(log, "m.time_ns")} ORDER BY m.time_ns""")
    assert [(row["address"], row["bytes"], row["device"]) for row in rows] == [
        (entry["address"], sign * entry["bytes"], device) for entry in log for sign in (1, -1)
    ]
    for allocation, free in zip(rows[::2], rows[1::2], strict=True):
        assert allocation["op"] == "aten::empty"
        assert allocation["allocated_bytes"] - free["allocated_bytes"] == allocation["bytes"]
    return rows


@pytest.mark.each_torch
def test_on_the_host(traced_job, trace):
    assert_recorded(traced_job, trace, device=None)


def test_on_the_device(gpu_job, trace):
    rows = assert_recorded(gpu_job, trace, device=0)
    assert all(row["reserved_bytes"] >= row["allocated_bytes"] for row in rows)
