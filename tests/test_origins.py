"""Kernels that no eager aten op launches are still accounted for."""

import pytest
from harness import gpu, systrace
from harness.trace import during


@pytest.mark.parametrize(
    ("workload", "typical"),
    [
        ("compiled", "origin = 'compiled' AND k.name LIKE 'triton%'"),
        ("custom_op", "parent.name = 'workload::cube'"),
        ("fsdp2", "k.name LIKE '%nccl%'"),
        ("graph_replay", "origin = 'graph' AND graph_id IS NOT NULL AND class = 'graph_launch'"),
    ],
    ids=["compiled", "custom_op", "fsdp2", "graph_replay"],
)
def test_kernel_time_has_an_op_or_an_origin(workload, typical, gpu_job, trace):
    gpu_job.load(f"device.{workload}")
    log = systrace.record(gpu_job, trace, 5)
    [(kernels, typical_kernels, gpu_ns, explained_ns)] = trace.rows(f"""
        SELECT count(*), count(*) FILTER (WHERE {typical}), sum(k.dur_ns),
               sum(k.dur_ns) FILTER (WHERE op.kind = 'op' OR origin != 'none')
        FROM kernels k JOIN runtime_calls call ON call.id = k.call_id
        LEFT JOIN ops op ON op.id = k.op_id LEFT JOIN ops parent ON parent.id = op.parent_id
        WHERE {during(log, "call.start_ns")}""")
    assert kernels == gpu.total(log, "kernels")
    assert typical_kernels >= len(log)
    assert explained_ns >= 0.99 * gpu_ns
    assert trace.losses() == []
    assert gpu_job.run(1)[0]["kernels"] == log[0]["kernels"]
