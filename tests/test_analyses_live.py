"""The analyses of whole and partial captures, against the summary's views, which SQL computes."""

import pytest
from harness import job, systrace

from jobs.process import wait_until

CAPTURES = {
    "standard": [],
    "minimal": ["--level", "minimal"],
    "budget": ["--budget", "5%", "--baseline", "500ms"],
}


@pytest.mark.parametrize("kind", CAPTURES)
def test_the_breakdowns_of_a_capture_add_up(kind, gpu_job, trace):
    gpu_job.load("device.train_with_odd_steps")
    # With pauses, everything would fit the budget.
    gpu_job.spin(0 if kind == "budget" else job.PAUSE)
    with systrace.attach(gpu_job.pid, trace, *CAPTURES[kind]):
        wait_until(lambda: trace.count("kernels") >= 1000, "there are kernels enough")
    gpu_job.run(1)

    [device] = trace.sql("SELECT * FROM device_breakdown")
    assert device["busy_ns"] == trace.value("SELECT sum(busy_ns) FROM gpu_busy") > 0
    assert 0 <= device["idle_ns"] == device["span_ns"] - device["busy_ns"]
    by_name = "SELECT name, calls, total_ns, max_ns FROM {} ORDER BY name"
    assert trace.rows(by_name.format("kernel_stats")) == trace.rows(by_name.format("kernel_totals"))
    ours = "SELECT name, self_device_ns FROM operators WHERE kind = 'op' AND self_device_ns > 0"
    seen = "SELECT name, gpu_ns - coalesce(inferred_gpu_ns, 0) AS ns FROM op_totals"
    assert dict(trace.rows(ours)) == dict(trace.rows(f"SELECT * FROM ({seen}) WHERE ns > 0"))
    assert trace.count("step_breakdown WHERE ops_ns IS NOT NULL") == trace.count(
        "steps WHERE probed"
    )
    assert trace.count("step_breakdown WHERE starved_ns > idle_ns OR outside_ns < 0") == 0
