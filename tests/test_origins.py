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


def test_a_graph_that_a_launched_job_captures_has_its_ops_and_layers(trace):
    with systrace.launch(trace, env=gpu.environment()) as (capture, running):
        running.load("device.train")
        capture.wait_until_recording()
        trace.wait_until_live("ops", "cupti")
        running.run(3)
        running.load("device.graph_replay")
        running.run(5)
        assert running.exit(0) == 0
    nodes = trace.rows("SELECT op_name, layer, calls FROM graph_kernels ORDER BY position")
    [(*_, calls), *_] = nodes
    assert calls >= 5
    ops = [("aten::addmm", "0"), ("aten::gelu", "1"), ("aten::addmm", "2")]
    assert nodes == [(*it, calls) for it in ops]
    replayed = "kernels JOIN kernel_sources USING (id) WHERE origin = 'graph' AND layer = '1'"
    assert trace.count(replayed) == calls
    assert trace.losses() == []
