"""A job with one planted fault gets that fault as the cause of its idle time."""

import json

import pytest
from harness import gpu, job, samples, systrace
from harness.reports import report, write_profile
from harness.trace import Trace, during

from jobs.process import wait_until

KERNEL_NS = 400_000
# Far shorter than a launch, which takes about 2 µs on the simulator.
TINY_KERNEL_NS = 200
LEAST_SHARE = 0.8


@pytest.fixture(scope="module")
def slow_gpu_job():
    with job.start(env=gpu.environment(SIMGPU_KERNEL_NS=str(KERNEL_NS))) as running:
        yield running


def record(running, trace, workload, iterations):
    running.load(workload)
    # Idle time counts up to the device's last work, which the last fault comes after.
    log = systrace.record(running, trace, iterations + 1, pause=0)[:-1]
    # This ends the workload's helpers.
    running.load("faults.train")
    running.call("faults.drain")
    return log


def assert_is_blamed(trace, log, kernel_ns, cause):
    """The planted time is what the job's clock and the simulator's tally leave for the fault."""
    planted_ns = log[-1]["end_ns"] - log[0]["start_ns"] - kernel_ns * gpu.total(log, "kernels")
    causes = trace.rows(f"""
        SELECT cause, sum(least(start_ns + dur_ns, {log[-1]["end_ns"]})
                          - greatest(start_ns, {log[0]["start_ns"]})) AS ns
        FROM gpu_idle
        WHERE start_ns + dur_ns > {log[0]["start_ns"]} AND start_ns < {log[-1]["end_ns"]}
        GROUP BY cause ORDER BY ns DESC""")
    print({name: round(ns / planted_ns, 3) for name, ns in causes})
    assert causes[0][0] == cause
    assert LEAST_SHARE <= causes[0][1] / planted_ns <= 1.1


@pytest.mark.parametrize(
    ("fault", "iterations", "cause", "bound"),
    [
        ("slow_dataloader", 20, "dataloader", "input"),
        ("item", 10, "sync", None),
        ("pure_python", 20, "python", "python"),
        ("collections", 10, "gc", "gc"),
        ("gil_hog", 6, "gil", "gil"),
        ("cpu_hog", 30, "preempted", "preempted"),
        ("checkpoint", 10, "io", "io"),
    ],
)
@pytest.mark.timed
def test_a_planted_fault_is_the_top_cause(slow_gpu_job, trace, fault, iterations, cause, bound):
    log = record(slow_gpu_job, trace, f"faults.{fault}", iterations)
    assert_is_blamed(trace, log, KERNEL_NS, cause)
    found = report(trace.path)
    assert found["idle_causes"][0]["cause"] == cause
    # Beside such long kernels, `.item()` costs too little for a complaint.
    if bound:
        assert found["verdict"]["bound"] == bound
        assert found["idle_causes"][0]["remedy"] in systrace.output("report", trace.path)
    assert trace.losses() == []


@pytest.mark.timed
def test_tiny_kernels_are_launch_bound(trace):
    with job.start(env=gpu.environment(SIMGPU_KERNEL_NS=str(TINY_KERNEL_NS))) as running:
        log = record(running, trace, "faults.tiny_kernels", 20)
    assert_is_blamed(trace, log, TINY_KERNEL_NS, "launch_bound")
    assert report(trace.path)["verdict"]["bound"] == "launches"


@pytest.mark.timed
def test_a_healthy_job_gets_no_complaint(slow_gpu_job, trace):
    slow_gpu_job.load("faults.train")
    slow_gpu_job.spin()
    with systrace.attach(slow_gpu_job.pid, trace, "--duration", "2s") as capture:
        capture.wait()
    slow_gpu_job.call("faults.drain")
    found = report(trace.path)
    assert found["verdict"]["bound"] == "compute"
    assert "as it should be" in found["verdict"]["headline"]
    # The work that was queued when the capture began has no rows, and is no idle time.
    assert trace.value("SELECT busy_share FROM gpu_busy") > 0.95
    assert "Causes of idle time" not in systrace.output("report", trace.path)


def test_the_causes_of_a_step_add_up_to_its_idle_time(attached_gpu_capture):
    trace, _ = attached_gpu_capture
    causes = "SELECT step, sum(dur_ns) FROM gpu_idle WHERE step IS NOT NULL GROUP BY step"
    idle = dict(trace.rows("SELECT step, idle_ns FROM step_breakdown"))
    assert dict(trace.rows(causes)) == idle != {}
    totals = trace.rows("SELECT cause, sum(dur_ns) FROM gpu_idle GROUP BY cause")
    assert dict(trace.rows("SELECT cause, total_ns FROM idle_causes")) == dict(totals)


@pytest.mark.timed
def test_a_job_without_a_device_gets_the_causes_of_its_steps(cpu_job, trace):
    cpu_job.load("faults.on_the_cpu")
    log = systrace.record(cpu_job, trace, 9, pause=0)[1:]
    # A step starts just before an iteration does.
    steps = f"SELECT step FROM steps WHERE {during(log, 'start_ns + dur_ns')}"
    causes = f"SELECT cause, sum(total_ns) FROM step_causes WHERE step IN ({steps}) GROUP BY cause"
    causes = dict(trace.rows(causes))
    for cause in log[0]["took"]:
        assert causes[cause] == pytest.approx(sum(it["took"][cause] for it in log), rel=0.2), cause
    assert sum(causes.values()) == trace.value(
        f"SELECT sum(dur_ns) FROM steps WHERE step IN ({steps})"
    )
    assert trace.count("gpu_idle") == 0
    assert "Where a step's time goes" in systrace.output("report", trace.path)


def test_an_imported_trace_gets_the_causes_that_it_supports(tmp_path):
    path = write_profile(tmp_path / "profile.json", ["a", "b"], loader_us=1000)
    query = "SELECT cause, total_ns FROM idle_causes ORDER BY total_ns DESC LIMIT 1"
    assert Trace(tmp_path, path.name).rows(query) == [("dataloader", 4 * 1000 * 1000)]
    assert "There are no thread states" in systrace.output("report", path)


def test_a_gap_is_split_among_what_the_launching_thread_did(tmp_path):
    """The other thread's op covers all of the gap, and explains none of it."""
    base = 1_700_000_000_000_000

    def span(category, name, start, end, tid=1, **args):
        event = {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": tid, "args": args}
        return {**event, "ts": base + start, "dur": end - start}

    def launch(number, call, ran):
        return [
            span("cuda_runtime", "cudaLaunchKernel", call, call + 10, correlation=number),
            span("kernel", "k", ran, ran + 100, tid=7, device=0, stream=7, correlation=number),
        ]

    events = [
        *launch(1, 0, 0),
        span("user_annotation", "enumerate(DataLoader)#It.__next__", 50, 1000),
        span("cpu_op", "aten::sort", 3000, 4000),
        *launch(2, 4000, 5000),
        span("cpu_op", "aten::mm", 0, 5000, tid=2),
    ]
    (tmp_path / "gap.json").write_text(json.dumps({"traceEvents": events}))
    pieces = "SELECT cause, detail, dur_ns / 1000 FROM gpu_idle ORDER BY start_ns"
    assert Trace(tmp_path, "gap.json").rows(pieces) == [
        ("dataloader", None, 900),
        ("python", None, 2000),
        ("host_ops", None, 1000),
        ("launch_bound", None, 35),
        ("unknown", "queued", 965),
    ]


@pytest.mark.timed
def test_under_a_budget_the_probed_steps_give_the_cause(gpu_job, trace):
    gpu_job.load("faults.short_collections")
    gpu_job.spin()
    with systrace.attach(gpu_job.pid, trace, "--budget", "0.1%"):
        probed = "steps WHERE probed"
        wait_until(lambda: 0 < 3 * trace.count(probed) < trace.count("steps"), "most steps rest")
    gpu_job.load("device.small")
    found = report(trace.path)
    assert 0 < 2 * found["steps"]["probed"] < found["steps"]["steps"]
    assert (found["verdict"]["bound"], found["idle_causes"][0]["cause"]) == ("gc", "gc")


def test_a_wait_for_gloo_in_a_real_trace_is_communication():
    assert report(samples.real("cpu-only-rank34.json.gz"))["idle_causes"][0]["cause"] == (
        "communication"
    )


def test_a_task_queue_does_not_turn_ops_into_python():
    found = report(samples.real("ascend-level1-rank0.json.gz"))
    [python] = [it for it in found["idle_causes"] if it["cause"] == "python"]
    assert python["total_ns"] <= found["host"]["outside_ns"]
